//! The attributes of a node, other than graphs.

use std::ptr;

use ferrule_api::onnx::AttributeValue;
use ort_sys::OrtOpAttr;
use ort_sys::OrtOpAttrType::{
    self, ORT_OP_ATTR_FLOAT, ORT_OP_ATTR_FLOATS, ORT_OP_ATTR_INT, ORT_OP_ATTR_INTS, ORT_OP_ATTR_STRING,
    ORT_OP_ATTR_STRINGS, ORT_OP_ATTR_TENSOR,
};

use super::value::into_tensor;
use super::{api, check, get, get_code};
use crate::error::{Error, Result};

pub(super) fn read(attribute: &OrtOpAttr) -> Result<AttributeValue> {
    // ONNX Runtime fails here for a kind that it cannot hand over, such as a type.
    let Ok(code) = get_code(attribute, api().OpAttr_GetType) else { return Ok(AttributeValue::Other) };
    let is = |kind: OrtOpAttrType| code == kind as i32;
    Ok(if is(ORT_OP_ATTR_INT) {
        AttributeValue::Int(scalar(attribute, ORT_OP_ATTR_INT)?)
    } else if is(ORT_OP_ATTR_FLOAT) {
        AttributeValue::Float(scalar(attribute, ORT_OP_ATTR_FLOAT)?)
    } else if is(ORT_OP_ATTR_INTS) {
        AttributeValue::Ints(elements(attribute, ORT_OP_ATTR_INTS)?)
    } else if is(ORT_OP_ATTR_FLOATS) {
        AttributeValue::Floats(elements(attribute, ORT_OP_ATTR_FLOATS)?)
    } else if is(ORT_OP_ATTR_STRING) {
        AttributeValue::String(elements(attribute, ORT_OP_ATTR_STRING)?)
    } else if is(ORT_OP_ATTR_STRINGS) {
        let bytes: Vec<u8> = elements(attribute, ORT_OP_ATTR_STRINGS)?;
        let terminated = bytes.split_inclusive(|&byte| byte == 0);
        AttributeValue::Strings(terminated.map(|text| text.strip_suffix(&[0]).unwrap_or(text).to_vec()).collect())
    } else if is(ORT_OP_ATTR_TENSOR) {
        tensor(attribute)?
    } else {
        AttributeValue::Other
    })
}

fn scalar<T: Copy + Default>(attribute: &OrtOpAttr, kind: OrtOpAttrType) -> Result<T> {
    elements(attribute, kind)?.pop().ok_or_else(|| Error::failure("an attribute has no value"))
}

/// `T` is the plain number that an attribute of this kind consists of.
fn elements<T: Copy + Default>(attribute: &OrtOpAttr, kind: OrtOpAttrType) -> Result<Vec<T>> {
    let mut bytes = 0;
    // SAFETY: without room, the call only says how much it needs.
    let status = check(unsafe { (api().ReadOpAttr)(attribute, kind, ptr::null_mut(), 0, &mut bytes) });
    if bytes == 0 {
        return status.map(|()| Vec::new());
    }
    let mut elements = vec![T::default(); bytes.div_ceil(size_of::<T>())];
    // SAFETY: there is room for so many bytes, and any bits are a number.
    check(unsafe { (api().ReadOpAttr)(attribute, kind, elements.as_mut_ptr().cast(), bytes, &mut bytes) })?;
    Ok(elements)
}

fn tensor(attribute: &OrtOpAttr) -> Result<AttributeValue> {
    let value = get(attribute, api().OpAttr_GetTensorAttributeAsOrtValue)?;
    // SAFETY: the value is ours.
    Ok(AttributeValue::Tensor(unsafe { into_tensor(value) }?))
}
