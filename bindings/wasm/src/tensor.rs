//! Tensors to and from JavaScript's `{ type, shape, data }`.

use ferrule_api::tensor_core::{Bytes, HostBuffer};
use ferrule_api::{DType, Tensor};
use js_sys::{
    Array, ArrayBuffer, BigInt64Array, BigUint64Array, Float32Array, Float64Array, Int8Array, Int16Array, Int32Array,
    Object, Reflect, Symbol, Uint8Array, Uint16Array, Uint32Array,
};
use wasm_bindgen::prelude::*;

#[wasm_bindgen(typescript_custom_section)]
const TYPES: &str = r#"
/** A dense, row-major array. Its `type`, such as "f32" or "bool", is by default that of its data. */
export interface Tensor {
    type?: string;
    shape: number[];
    data:
        | Float64Array | Float32Array | BigInt64Array | Int32Array | Int16Array | Int8Array
        | BigUint64Array | Uint32Array | Uint16Array | Uint8Array | Uint8ClampedArray | string[];
}
"#;

/// Why a value is not a tensor.
type Reason = Box<dyn std::error::Error>;

/// The classes of typed arrays, with the types of their elements.
const TYPED_ARRAYS: [(&str, DType); 12] = [
    ("Float64Array", DType::F64),
    ("Float32Array", DType::F32),
    ("Float16Array", DType::F16),
    ("BigInt64Array", DType::I64),
    ("Int32Array", DType::I32),
    ("Int16Array", DType::I16),
    ("Int8Array", DType::I8),
    ("BigUint64Array", DType::U64),
    ("Uint32Array", DType::U32),
    ("Uint16Array", DType::U16),
    ("Uint8Array", DType::U8),
    ("Uint8ClampedArray", DType::U8),
];

/// Reads one `TensorProto` of ONNX, such as the inputs and outputs that come with the models of its zoo.
#[wasm_bindgen(js_name = decodeTensor, unchecked_return_type = "Required<Tensor>")]
pub fn decode_tensor(
    #[wasm_bindgen(unchecked_param_type = "ArrayBuffer | Uint8Array")] bytes: &JsValue,
) -> Result<Object, JsError> {
    let (_, tensor) = ferrule_api::onnx::decode_tensor(file_content(bytes, "an encoded tensor")?)?;
    to_js(&tensor)
}

/// A copy of the bytes of `what`.
pub(crate) fn file_content(value: &JsValue, what: &str) -> Result<Bytes, JsError> {
    let bytes = match class_of(value).as_deref() {
        Some("ArrayBuffer" | "Uint8Array") => bytes_of(value),
        _ => return Err(JsError::new(&format!("{what} must be an ArrayBuffer or a Uint8Array"))),
    };
    Ok(copy_of(&bytes)?.into())
}

pub(crate) fn from_js(value: &JsValue) -> Result<Tensor, Reason> {
    let shape = shape_of(&property(value, "shape")).ok_or("its `shape` must be an array of whole numbers")?;
    let data = property(value, "data");
    let own_type = element_type(&data).ok_or("its `data` must be a typed array, or an array of strings")?;
    let name = property(value, "type");
    let dtype = if name.is_undefined() { own_type } else { type_named(&name)? };
    if dtype != own_type && array_type(dtype) != own_type {
        return Err(format!("its `data` must be an array of {}, to hold {dtype}", array_type(dtype)).into());
    }
    if dtype == DType::String {
        let strings: Option<Vec<String>> = data.unchecked_ref::<Array>().iter().map(|item| item.as_string()).collect();
        let strings = strings.ok_or("a plain array may hold only strings: put numbers in a typed array")?;
        return Ok(Tensor::from_strings(shape, strings)?);
    }
    Ok(Tensor::from_buffer(dtype, shape, copy_of(&bytes_of(&data))?)?)
}

pub(crate) fn to_js(tensor: &Tensor) -> Result<Object, JsError> {
    let buffer = || Uint8Array::from(tensor.bytes()).buffer();
    let data: JsValue = match array_type(tensor.dtype()) {
        DType::String => tensor.strings()?.map(JsValue::from).collect::<Array>().into(),
        DType::F64 => Float64Array::new(&buffer()).into(),
        DType::F32 => Float32Array::new(&buffer()).into(),
        DType::I64 => BigInt64Array::new(&buffer()).into(),
        DType::I32 => Int32Array::new(&buffer()).into(),
        DType::I16 => Int16Array::new(&buffer()).into(),
        DType::I8 => Int8Array::new(&buffer()).into(),
        DType::U64 => BigUint64Array::new(&buffer()).into(),
        DType::U32 => Uint32Array::new(&buffer()).into(),
        DType::U16 => Uint16Array::new(&buffer()).into(),
        _ => Uint8Array::new(&buffer()).into(),
    };
    let shape: Array = tensor.shape().iter().map(|&size| JsValue::from(size)).collect();
    Ok(object([("type", tensor.dtype().to_string().into()), ("shape", shape.into()), ("data", data)]))
}

/// A plain object with these properties.
pub(crate) fn object<'a>(entries: impl IntoIterator<Item = (&'a str, JsValue)>) -> Object {
    let pairs: Array = entries.into_iter().map(|(key, value)| Array::of2(&key.into(), &value)).collect();
    Object::from_entries(&pairs).expect("an array of pairs makes an object")
}

/// A property, or `undefined` if `value` is not an object.
pub(crate) fn property(value: &JsValue, name: &str) -> JsValue {
    Reflect::get(value, &name.into()).unwrap_or(JsValue::UNDEFINED)
}

/// The element type of the array that holds a tensor of `dtype`. Types that JavaScript lacks travel as their bits.
fn array_type(dtype: DType) -> DType {
    match dtype {
        DType::F16 | DType::BF16 => DType::U16,
        DType::Bool => DType::U8,
        _ if DType::STORAGE.contains(&dtype) => DType::U8,
        _ => dtype,
    }
}

fn type_named(name: &JsValue) -> Result<DType, Reason> {
    let name = name.as_string().ok_or("its `type` must be a string")?;
    let all = [DType::ARITHMETIC, DType::STORAGE, &[DType::String]].concat();
    let names: Vec<String> = all.iter().map(DType::to_string).collect();
    match names.iter().position(|known| *known == name) {
        Some(position) => Ok(all[position]),
        None => Err(format!("its `type` is {name:?}, and not one of {}", names.join(", ")).into()),
    }
}

fn shape_of(value: &JsValue) -> Option<Vec<usize>> {
    let size = |size: JsValue| {
        let number = size.as_f64()?;
        if number == number as usize as f64 { Some(number as usize) } else { None }
    };
    value.dyn_ref::<Array>()?.iter().map(size).collect()
}

fn element_type(data: &JsValue) -> Option<DType> {
    if data.is_array() {
        return Some(DType::String);
    }
    let class = class_of(data).filter(|_| ArrayBuffer::is_view(data))?;
    TYPED_ARRAYS.iter().find(|(name, _)| *name == class).map(|&(_, dtype)| dtype)
}

/// The name of a built-in class. Unlike `instanceof`, it also knows objects from another frame.
fn class_of(value: &JsValue) -> Option<String> {
    Reflect::get(value, &Symbol::to_string_tag()).ok()?.as_string()
}

/// The bytes of a buffer, or those that a typed array views.
fn bytes_of(value: &JsValue) -> Uint8Array {
    let number = |name: &str| property(value, name).as_f64().unwrap_or(0.0) as u32;
    let len = number("byteLength");
    // A buffer that was transferred to a worker is empty, and viewing it would throw.
    if len == 0 {
        return Uint8Array::new_with_length(0);
    }
    let buffer = if ArrayBuffer::is_view(value) { property(value, "buffer") } else { value.clone() };
    Uint8Array::new_with_byte_offset_and_length(&buffer, number("byteOffset"), len)
}

fn copy_of(bytes: &Uint8Array) -> ferrule_api::tensor_core::Result<HostBuffer> {
    let mut copy = HostBuffer::zeroed(bytes.length() as usize)?;
    bytes.copy_to(&mut copy);
    Ok(copy)
}
