//! The graphs that ONNX Runtime shows a provider. They are valid only during the call that shows them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::ptr;

use ferrule_api::graph::{Dim, Port};
use ferrule_api::onnx::AttributeValue;
use ferrule_api::{DType, Shape};
use ort_sys::{ONNXType, OrtGraph, OrtNode, OrtTensorTypeAndShapeInfo, OrtTypeInfo, OrtValueInfo, os_char};

use super::abi::{FusionOptions, SupportInfo};
use super::value::element_type;
use super::{
    API_VERSION, Value, api, attribute, check, ep_api, get, get_code, get_list, get_part, get_string, slice, string,
};
use crate::error::{Error, Result};

#[derive(Clone, Copy)]
pub(crate) struct Graph<'g>(pub(crate) &'g OrtGraph);

#[derive(Clone, Copy)]
pub(crate) struct Node<'g>(pub(crate) &'g OrtNode);

/// What is known about a value before a run.
#[derive(Clone, Copy)]
pub(crate) struct ValueInfo<'g>(&'g OrtValueInfo);

/// Where an initialiser lies in a file of external data.
pub(crate) struct ExternalData {
    /// Relative to the model's folder.
    pub(crate) path: PathBuf,
    pub(crate) offset: i64,
}

fn present(values: Vec<Option<&OrtValueInfo>>) -> Vec<ValueInfo<'_>> {
    values.into_iter().flatten().map(ValueInfo).collect()
}

fn optional(values: Vec<Option<&OrtValueInfo>>) -> Vec<Option<ValueInfo<'_>>> {
    values.into_iter().map(|value| value.map(ValueInfo)).collect()
}

impl<'g> Graph<'g> {
    /// In topological order.
    pub(crate) fn nodes(self) -> Result<Vec<Node<'g>>> {
        Ok(get_list(self.0, api().Graph_GetNumNodes, api().Graph_GetNodes)?.into_iter().flatten().map(Node).collect())
    }

    pub(crate) fn inputs(self) -> Result<Vec<ValueInfo<'g>>> {
        get_list(self.0, api().Graph_GetNumInputs, api().Graph_GetInputs).map(present)
    }

    pub(crate) fn outputs(self) -> Result<Vec<ValueInfo<'g>>> {
        get_list(self.0, api().Graph_GetNumOutputs, api().Graph_GetOutputs).map(present)
    }

    pub(crate) fn initializers(self) -> Result<Vec<ValueInfo<'g>>> {
        get_list(self.0, api().Graph_GetNumInitializers, api().Graph_GetInitializers).map(present)
    }

    /// The node whose body this is.
    pub(crate) fn parent(self) -> Result<Option<Node<'g>>> {
        Ok(get_part(self.0, api().Graph_GetParentNode)?.map(Node))
    }

    /// It is empty for a model that came from memory.
    pub(crate) fn model_path(self) -> Result<PathBuf> {
        // SAFETY: the graph owns the string.
        Ok(unsafe { path(get(self.0, api().Graph_GetModelPath)?) })
    }

    pub(crate) fn opsets(self) -> Result<BTreeMap<String, i64>> {
        let count = get(self.0, api().Graph_GetNumOperatorSets)?;
        let mut domains = vec![ptr::null(); count];
        let mut versions = vec![0; count];
        // SAFETY: both lists have room for all opsets, and the graph owns the strings.
        unsafe {
            check((api().Graph_GetOperatorSets)(self.0, domains.as_mut_ptr(), versions.as_mut_ptr(), count))?;
            Ok(domains.into_iter().map(|domain| string(domain)).zip(versions).collect())
        }
    }
}

impl SupportInfo {
    /// Claims nodes as one partition, whose constants ONNX Runtime need not keep.
    pub(crate) fn claim(&mut self, nodes: &[Node<'_>]) -> Result<()> {
        let nodes: Vec<*const OrtNode> = nodes.iter().map(|node| ptr::from_ref(node.0)).collect();
        let options = FusionOptions { version: API_VERSION, drop_constant_initializers: true };
        // SAFETY: the nodes are alive, and the call copies the list and the options.
        check(unsafe { (ep_api().add_nodes_to_fuse)(self, nodes.as_ptr(), nodes.len(), &options) })
    }
}

impl<'g> Node<'g> {
    pub(crate) fn name(self) -> Result<String> {
        get_string(self.0, api().Node_GetName)
    }

    pub(crate) fn domain(self) -> Result<String> {
        get_string(self.0, api().Node_GetDomain)
    }

    pub(crate) fn operator(self) -> Result<String> {
        get_string(self.0, api().Node_GetOperatorType)
    }

    /// Whether a provider has it already.
    pub(crate) fn is_assigned(self) -> Result<bool> {
        Ok(!get_string(self.0, api().Node_GetEpName)?.is_empty())
    }

    pub(crate) fn inputs(self) -> Result<Vec<Option<ValueInfo<'g>>>> {
        get_list(self.0, api().Node_GetNumInputs, api().Node_GetInputs).map(optional)
    }

    pub(crate) fn outputs(self) -> Result<Vec<Option<ValueInfo<'g>>>> {
        get_list(self.0, api().Node_GetNumOutputs, api().Node_GetOutputs).map(optional)
    }

    /// Its inputs, and the values that its bodies capture.
    pub(crate) fn reads(self) -> Result<Vec<ValueInfo<'g>>> {
        let captured = get_list(self.0, api().Node_GetNumImplicitInputs, api().Node_GetImplicitInputs)?;
        Ok(self.inputs()?.into_iter().flatten().chain(present(captured)).collect())
    }

    /// Those that are graphs are [`AttributeValue::Other`] here: see [`bodies`](Self::bodies).
    pub(crate) fn attributes(self) -> Result<BTreeMap<String, AttributeValue>> {
        let mut attributes = BTreeMap::new();
        for own in get_list(self.0, api().Node_GetNumAttributes, api().Node_GetAttributes)?.into_iter().flatten() {
            attributes.insert(get_string(own, api().OpAttr_GetName)?, attribute::read(own)?);
        }
        Ok(attributes)
    }

    /// The attributes that are graphs, with their names.
    pub(crate) fn bodies(self) -> Result<Vec<(String, Graph<'g>)>> {
        let count = get(self.0, api().Node_GetNumSubgraphs)?;
        if count == 0 {
            return Ok(Vec::new());
        }
        let mut graphs = vec![ptr::null(); count];
        let mut names = vec![ptr::null(); count];
        // SAFETY: both lists have room for all bodies, and the node owns what they then point to.
        unsafe {
            check((api().Node_GetSubgraphs)(self.0, graphs.as_mut_ptr(), count, names.as_mut_ptr()))?;
            Ok(names.into_iter().zip(graphs).map(|(name, graph)| (string(name), Graph(&*graph))).collect())
        }
    }
}

impl<'g> ValueInfo<'g> {
    pub(crate) fn name(self) -> Result<String> {
        get_string(self.0, api().GetValueInfoName)
    }

    /// Its name and type, or `None` for a type that ferrule's graphs lack. What ONNX Runtime does not know is left open.
    pub(crate) fn port(self) -> Result<Option<Port>> {
        let mut port = Port::new(self.name()?, None, None);
        let is_representable = match get_part(self.0, api().GetValueInfoTypeInfo) {
            Ok(Some(info)) => describe(info, &mut port)?,
            Ok(None) | Err(_) => true,
        };
        Ok(is_representable.then_some(port))
    }

    /// Whether it is an initialiser that no run can override.
    pub(crate) fn is_constant(self) -> Result<bool> {
        get(self.0, api().ValueInfo_IsConstantInitializer)
    }

    /// Whether it is an initialiser that a run can override.
    pub(crate) fn has_default(self) -> Result<bool> {
        get(self.0, api().ValueInfo_IsOptionalGraphInput)
    }

    /// The value of an initialiser. ONNX Runtime loads external data for it.
    pub(crate) fn initializer(self) -> Result<Value<'g>> {
        // SAFETY: the graph owns the value, which lies in host memory.
        unsafe { Value::new(get(self.0, api().ValueInfo_GetInitializerValue)?) }
    }

    pub(crate) fn external_data(self) -> Result<Option<ExternalData>> {
        let info = get(self.0, api().ValueInfo_GetExternalInitializerInfo)?;
        if info.is_null() {
            return Ok(None);
        }
        // SAFETY: the description is ours, and is released once it has been copied.
        unsafe {
            let path = path((api().ExternalInitializerInfo_GetFilePath)(info));
            let offset = (api().ExternalInitializerInfo_GetFileOffset)(info);
            (api().ReleaseExternalInitializerInfo)(info);
            Ok(Some(ExternalData { path, offset }))
        }
    }
}

/// Writes a type to `port`, and says whether a port can have it.
fn describe(info: &OrtTypeInfo, port: &mut Port) -> Result<bool> {
    let code = get_code(info, api().GetOnnxTypeFromTypeInfo)?;
    let missing = || Error::failure("a type lacks its description");
    let element = if code == ONNXType::ONNX_TYPE_TENSOR as i32 {
        let tensor = get_part(info, api().CastTypeInfoToTensorInfo)?.ok_or_else(missing)?;
        port.dtype = dtype(tensor)?;
        port.shape = shape(tensor)?;
        return Ok(port.dtype.is_some());
    } else if code == ONNXType::ONNX_TYPE_OPTIONAL as i32 && !port.optional && !port.sequence {
        port.optional = true;
        let optional = get_part(info, api().CastTypeInfoToOptionalTypeInfo)?.ok_or_else(missing)?;
        get(optional, api().GetOptionalContainedTypeInfo)?
    } else if code == ONNXType::ONNX_TYPE_SEQUENCE as i32 && !port.sequence {
        port.sequence = true;
        let sequence = get_part(info, api().CastTypeInfoToSequenceTypeInfo)?.ok_or_else(missing)?;
        get(sequence, api().GetSequenceElementType)?
    } else {
        return Ok(false);
    };
    // SAFETY: both calls give a copy that is ours.
    unsafe {
        let is_representable = describe(&*element, port);
        (api().ReleaseTypeInfo)(element);
        is_representable
    }
}

fn dtype(info: &OrtTensorTypeAndShapeInfo) -> Result<Option<DType>> {
    Ok(element_type(get_code(info, api().GetTensorElementType)?))
}

fn shape(info: &OrtTensorTypeAndShapeInfo) -> Result<Option<Shape<Dim>>> {
    // SAFETY: the description is alive.
    if !unsafe { (api().TensorTypeAndShape_HasShape)(info) } {
        return Ok(None);
    }
    let rank = get(info, api().GetDimensionsCount)?;
    let mut sizes = vec![0; rank];
    let mut labels = vec![ptr::null(); rank];
    // SAFETY: both lists have room for all axes, and the description owns the strings.
    unsafe {
        check((api().GetDimensions)(info, sizes.as_mut_ptr(), rank))?;
        check((api().GetSymbolicDimensions)(info, labels.as_mut_ptr(), rank))?;
        let dim = |(size, label)| usize::try_from(size).map_or_else(|_| Dim::Free(string(label)), Dim::Fixed);
        Ok(Some(sizes.into_iter().zip(labels).map(dim).collect()))
    }
}

/// # Safety
/// `text` is null, or ends with a zero.
unsafe fn path(text: *const os_char) -> PathBuf {
    if text.is_null() {
        return PathBuf::new();
    }
    // SAFETY: the caller's promise.
    let units = unsafe { slice(text, (0..).take_while(|&at| *text.add(at) != 0).count()) };
    #[cfg(windows)]
    let name: std::ffi::OsString = std::os::windows::ffi::OsStringExt::from_wide(units);
    #[cfg(unix)]
    let name: std::ffi::OsString =
        std::os::unix::ffi::OsStringExt::from_vec(units.iter().map(|unit| unit.to_ne_bytes()[0]).collect());
    name.into()
}
