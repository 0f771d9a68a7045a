//! Writes a model back with its edits. It works on the encoded fields, so that those which we never decode survive.

use std::collections::{BTreeSet, HashMap};

use bytes::{Buf, Bytes};
use ferrule_graph::{Dim, Port, Result, Tensor};
use prost::Message;
use prost::encoding::{self, DecodeContext, WireType};

use super::{Document, diagnose, encode_tensor, external, proto, tensors};
use crate::error::{ensure, invalid, unsupported};

/// The number of `ModelProto.graph`.
const GRAPH: u32 = 7;
/// Those of the fields of `GraphProto`.
const NODE: u32 = 1;
const INITIALIZER: u32 = 5;
const INPUT: u32 = 11;
const OUTPUT: u32 = 12;
const VALUE_INFO: u32 = 13;
const SPARSE_INITIALIZER: u32 = 15;
/// That of `NodeProto.attribute`.
const ATTRIBUTE: u32 = 5;
/// The kind of an attribute that is a tensor.
const TENSOR_KIND: i32 = 4;

/// The file of `document`, with its present weights and inputs and with these outputs.
pub(crate) fn rewrite(document: &Document, outputs: &[Port]) -> Result<Bytes> {
    let model = edit(document.bytes.clone(), &[GRAPH], |_, old| Ok(Some((GRAPH, graph(document, outputs, old)?))))?;
    ensure!(i32::try_from(model.len()).is_ok(), "it would have {} bytes, and ONNX allows 2 GiB", model.len());
    let mut outside = BTreeSet::new();
    external::collect_locations(&diagnose::decode(model.clone(), "model")?, &mut outside);
    match outside.first() {
        Some(file) => Err(unsupported!("saving a subgraph or an attribute with data in {file:?}")),
        None => Ok(model),
    }
}

fn graph(document: &Document, outputs: &[Port], old: Bytes) -> Result<Bytes> {
    let mut declarations = HashMap::new();
    let numbers = [NODE, INITIALIZER, SPARSE_INITIALIZER, INPUT, OUTPUT, VALUE_INFO];
    let rest = edit(old, &numbers, |number, field| match number {
        NODE => Ok(node(document, field)?.map(|node| (NODE, node))),
        INITIALIZER | SPARSE_INITIALIZER => initializer(document, number, field),
        _ => {
            let name = diagnose::decode::<proto::ValueInfo>(field.clone(), "value")?.name;
            declarations.insert((number, name), field.clone());
            Ok((number == VALUE_INFO).then_some((number, field)))
        }
    })?;
    let mut ports = Vec::new();
    let inputs = document.main.inputs.iter().map(|input| (INPUT, &input.port));
    for (number, port) in inputs.chain(outputs.iter().map(|port| (OUTPUT, port))) {
        let known = declarations.get(&(number, port.name.clone())).cloned();
        encoding::bytes::encode(number, &known.unwrap_or_else(|| declaration(port)), &mut ports);
    }
    Ok([&rest[..], &ports].concat().into())
}

/// The field that takes an initialiser's place. One that has become an input has none.
fn initializer(document: &Document, number: u32, old: Bytes) -> Result<Option<(u32, Bytes)>> {
    let name = if number == INITIALIZER {
        diagnose::decode::<proto::Tensor>(old.clone(), "tensor")?.name
    } else {
        diagnose::decode::<proto::SparseTensor>(old.clone(), "tensor")?.values.unwrap_or_default().name
    };
    let Some(stored) = document.main.stored(&name) else { return Ok(None) };
    match stored.tensor() {
        Ok(tensor) if number == INITIALIZER || document.edited.contains(&name) => {
            Ok(Some((INITIALIZER, encode_tensor(&name, &tensor).into())))
        }
        _ => Ok(Some((number, old))),
    }
}

/// The node with its present value if it is a constant, or none if that has become an input.
fn node(document: &Document, old: Bytes) -> Result<Option<Bytes>> {
    let node: proto::Node = diagnose::decode(old.clone(), "node")?;
    let [name] = &node.output[..] else { return Ok(Some(old)) };
    let main = &document.main;
    if node.op_type == "Constant" && main.inputs.iter().any(|input| input.port.name == *name) {
        return Ok(None);
    }
    let is_dense = node.attribute.iter().any(|attribute| attribute.tensor.is_some());
    match main.stored(name).and_then(|stored| stored.tensor().ok()) {
        Some(tensor) if is_dense || document.edited.contains(name) => {
            edit(old, &[ATTRIBUTE], |_, _| Ok(Some((ATTRIBUTE, value_attribute(name, &tensor))))).map(Some)
        }
        _ => Ok(Some(old)),
    }
}

fn value_attribute(name: &str, tensor: &Tensor) -> Bytes {
    let tensor = Some(Box::new(tensors::to_message(name, tensor)));
    proto::Attribute { name: "value".into(), kind: TENSOR_KIND, tensor, ..Default::default() }.encode_to_vec().into()
}

fn declaration(port: &Port) -> Bytes {
    let dimension = |dim: &Dim| match dim {
        Dim::Fixed(size) => proto::Dimension { value: Some(*size as i64), label: String::new() },
        Dim::Free(label) => proto::Dimension { value: None, label: label.clone() },
    };
    let shape = port.shape.as_ref().map(|shape| proto::TensorShape { dims: shape.iter().map(dimension).collect() });
    let tensor = port.dtype.map(|dtype| proto::TensorType { element_type: tensors::code(dtype), shape });
    let tensor = if port.sequence { None } else { tensor };
    let ty = tensor.map(|tensor| proto::Type { tensor: Some(tensor), ..Default::default() });
    proto::ValueInfo { name: port.name.clone(), ty }.encode_to_vec().into()
}

/// Copies an encoded message. Each nested message with one of these field `numbers` is replaced by the field that `new`
/// returns for it, or is dropped.
fn edit(
    mut message: Bytes,
    numbers: &[u32],
    mut new: impl FnMut(u32, Bytes) -> Result<Option<(u32, Bytes)>>,
) -> Result<Bytes> {
    let mut written = Vec::with_capacity(message.len());
    let damaged = |error| invalid!("it is damaged ({error})");
    while message.has_remaining() {
        let field = message.clone();
        let (number, wire) = encoding::decode_key(&mut message).map_err(damaged)?;
        if numbers.contains(&number) && wire == WireType::LengthDelimited {
            let mut content = Bytes::new();
            encoding::bytes::merge(wire, &mut content, &mut message, DecodeContext::default()).map_err(damaged)?;
            if let Some((number, content)) = new(number, content)? {
                encoding::bytes::encode(number, &content, &mut written);
            }
        } else {
            encoding::skip_field(wire, number, &mut message, DecodeContext::default()).map_err(damaged)?;
            written.extend_from_slice(&field[..field.len() - message.len()]);
        }
    }
    Ok(written.into())
}
