//! Writes a model back with its edits. It works on the encoded fields, so that those which we never decode survive.

use std::collections::{BTreeSet, HashMap, HashSet};

use bytes::{Buf, Bytes};
use ferrule_graph::{DType, Dim, Port, Result, Tensor};
use prost::Message;
use prost::encoding::{self, DecodeContext, WireType};

use super::{Document, diagnose, encode_tensor, external, proto, tensors};
use crate::error::{ensure, invalid, unsupported};

/// The number of `ModelProto.graph`.
const GRAPH: u32 = 7;
/// That of `NodeProto.input`.
const NODE_INPUT: u32 = 1;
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

/// The first version of the format in which an initialiser need not be an input.
const MIN_IR_VERSION: i64 = 4;

/// Weights of more bytes than this go to a second file, which leaves room for the graph within ONNX's 2 GiB.
const MAX_INLINE_BYTES: usize = 1900 << 20;

/// In that file, weights start at multiples of this, and smaller ones stay out of it.
pub(crate) const ALIGNMENT: usize = 4096;

/// Changes to the main graph. A node is known by its first output.
#[derive(Default)]
pub(crate) struct Patch {
    /// Nodes to put before the first one.
    pub(crate) first: Vec<proto::Node>,
    /// Nodes to put before the one with this name.
    pub(crate) before: HashMap<String, Vec<proto::Node>>,
    /// New inputs for a node.
    pub(crate) inputs: HashMap<String, Vec<String>>,
    pub(crate) dropped_nodes: HashSet<String>,
    pub(crate) dropped_weights: HashSet<String>,
    pub(crate) weights: Vec<(String, Tensor)>,
    /// The name of a second file, in case the weights are too large for one.
    pub(crate) data_file: Option<String>,
}

/// Where the weights go.
struct Placer<'a> {
    data_file: Option<&'a str>,
    /// Those in that file, each padded to the alignment.
    external: Vec<Tensor>,
    end: usize,
}

impl Placer<'_> {
    fn encode(&mut self, name: &str, tensor: &Tensor) -> Bytes {
        let len = tensor.bytes().len();
        let Some(location) = self.data_file.filter(|_| len >= ALIGNMENT && tensor.dtype() != DType::String) else {
            return encode_tensor(name, tensor).into();
        };
        let entries = [("location", location.into()), ("offset", self.end.to_string()), ("length", len.to_string())];
        let external_data = entries.map(|(key, value)| proto::Entry { key: key.into(), value }).into();
        self.external.push(tensor.clone());
        self.end += len.next_multiple_of(ALIGNMENT);
        proto::Tensor { external_data, is_external: true, ..tensors::header(name, tensor) }.encode_to_vec().into()
    }
}

/// The file of `document`, with its present weights and inputs, these outputs and a `patch`, and the weights of a second file.
pub(crate) fn rewrite(document: &Document, outputs: &[Port], patch: &Patch) -> Result<(Bytes, Vec<Tensor>)> {
    if !document.given.is_empty() {
        return Err(unsupported!("saving a model that was given as values"));
    }
    let kept = document.main.weights.iter().filter(|(name, _)| !patch.dropped_weights.contains(*name));
    let kept = kept.filter_map(|(_, stored)| stored.tensor().ok());
    let all = kept.chain(patch.weights.iter().map(|(_, tensor)| tensor.clone()));
    let is_large = all.map(|tensor| tensor.bytes().len()).sum::<usize>() > MAX_INLINE_BYTES;
    let mut placer =
        Placer { data_file: patch.data_file.as_deref().filter(|_| is_large), external: Vec::new(), end: 0 };
    let new_graph = |_, old| Ok(Some((GRAPH, graph(document, outputs, patch, &mut placer, old)?)));
    let model = edit(document.bytes.clone(), &[GRAPH], new_graph)?;
    let model = Bytes::from([model, header_changes(document, patch)?].concat());
    ensure!(i32::try_from(model.len()).is_ok(), "it would have {} bytes, and ONNX allows 2 GiB", model.len());
    let mut outside = BTreeSet::new();
    external::collect_locations(&diagnose::decode(model.clone(), "model")?, &mut outside);
    match outside.iter().find(|file| Some(file.as_str()) != placer.data_file) {
        Some(file) => Err(unsupported!("saving a subgraph or an attribute with data in {file:?}")),
        None => Ok((model, placer.external)),
    }
}

/// The fields that a model needs for a patch's weights and operators. Of two equal fields, the later one counts.
fn header_changes(document: &Document, patch: &Patch) -> Result<Bytes> {
    let mut changes = proto::Model::default();
    let old: proto::Model = diagnose::decode(document.bytes.clone(), "model")?;
    if !patch.weights.is_empty() && old.ir_version < MIN_IR_VERSION {
        changes.ir_version = MIN_IR_VERSION;
    }
    let nodes = patch.first.iter().chain(patch.before.values().flatten());
    for domain in nodes.map(|node| &node.domain).collect::<BTreeSet<_>>() {
        if !domain.is_empty() && old.opset_import.iter().all(|opset| opset.domain != *domain) {
            changes.opset_import.push(proto::Opset { domain: domain.clone(), version: 1 });
        }
    }
    Ok(changes.encode_to_vec().into())
}

fn graph(document: &Document, outputs: &[Port], patch: &Patch, placer: &mut Placer<'_>, old: Bytes) -> Result<Bytes> {
    let mut nodes = Vec::new();
    encoding::message::encode_repeated(NODE, &patch.first, &mut nodes);
    let mut declarations = HashMap::new();
    let numbers = [NODE, INITIALIZER, SPARSE_INITIALIZER, INPUT, OUTPUT, VALUE_INFO];
    let rest = edit(old, &numbers, |number, field| match number {
        NODE => patched_node(document, patch, field, &mut nodes).map(|()| None),
        INITIALIZER | SPARSE_INITIALIZER => initializer(document, patch, placer, number, field),
        _ => {
            let name = diagnose::decode::<proto::ValueInfo>(field.clone(), "value")?.name;
            declarations.insert((number, name), field.clone());
            Ok((number == VALUE_INFO).then_some((number, field)))
        }
    })?;
    let mut ports = Vec::new();
    for (name, tensor) in &patch.weights {
        encoding::bytes::encode(INITIALIZER, &placer.encode(name, tensor), &mut ports);
    }
    let inputs = document.main.inputs.iter().map(|input| (INPUT, &input.port));
    let inputs = inputs.filter(|(_, port)| !patch.dropped_weights.contains(&port.name));
    for (number, port) in inputs.chain(outputs.iter().map(|port| (OUTPUT, port))) {
        let known = declarations.get(&(number, port.name.clone())).cloned();
        encoding::bytes::encode(number, &known.unwrap_or_else(|| declaration(port)), &mut ports);
    }
    Ok([&nodes, &rest[..], &ports].concat().into())
}

/// Appends what takes a node's place to `nodes`.
fn patched_node(document: &Document, patch: &Patch, old: Bytes, nodes: &mut Vec<u8>) -> Result<()> {
    let name = diagnose::decode::<proto::Node>(old.clone(), "node")?.output.first().cloned().unwrap_or_default();
    encoding::message::encode_repeated(NODE, patch.before.get(&name).map_or(&[], Vec::as_slice), nodes);
    if patch.dropped_nodes.contains(&name) || patch.dropped_weights.contains(&name) {
        return Ok(());
    }
    let Some(mut new) = node(document, old)? else { return Ok(()) };
    if let Some(inputs) = patch.inputs.get(&name) {
        let mut inputs = inputs.iter().map(|input| (NODE_INPUT, Bytes::from(input.clone())));
        new = edit(new, &[NODE_INPUT], |_, _| Ok(inputs.next()))?;
    }
    encoding::bytes::encode(NODE, &new, nodes);
    Ok(())
}

/// The field that takes an initialiser's place. One that has become an input has none.
fn initializer(
    document: &Document,
    patch: &Patch,
    placer: &mut Placer<'_>,
    number: u32,
    old: Bytes,
) -> Result<Option<(u32, Bytes)>> {
    let name = if number == INITIALIZER {
        diagnose::decode::<proto::Tensor>(old.clone(), "tensor")?.name
    } else {
        diagnose::decode::<proto::SparseTensor>(old.clone(), "tensor")?.values.unwrap_or_default().name
    };
    let Some(stored) = document.main.stored(&name).filter(|_| !patch.dropped_weights.contains(&name)) else {
        return Ok(None);
    };
    match stored.tensor() {
        Ok(tensor) if number == INITIALIZER || document.edited.contains(&name) => {
            Ok(Some((INITIALIZER, placer.encode(&name, &tensor))))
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
        Dim::Fixed(size) => proto::Dimension { value: Some(*size as i64), ..Default::default() },
        Dim::Free(label) => proto::Dimension { label: label.clone(), ..Default::default() },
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
