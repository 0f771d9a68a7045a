//! Turns the decoded messages into a [`Document`], consuming them so that no weight is held twice.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use bytes::Bytes;
use ferrule_graph::{Dim, Origin, Port, Result};

use super::external::Storage;
use super::{
    Attribute, Body, Declared, Document, Function, Node, Opsets, StoredTensor, inlining, maps, order, proto, tensors,
};
use crate::error::{ensure, invalid};
use crate::ops;

struct Reader {
    storage: Storage,
    weight_bytes: u64,
    /// Whether attributes may refer to those of a call.
    is_in_function: bool,
    is_random: bool,
}

pub(super) fn read(model: proto::Model, bytes: Bytes, storage: Storage) -> Result<Document> {
    let graph = model.graph.ok_or_else(|| invalid!("it holds no graph: it is truncated, or not an ONNX model"))?;
    ensure!(!model.opset_import.is_empty(), "it names no opset: it is truncated, or older than opsets are");
    let header = [
        ("producer_name", text(&model.producer_name)),
        ("domain", text(&model.domain)),
        ("model_version", model.model_version.to_string()),
        ("doc_string", text(&model.doc_string)),
        ("graph.name", text(&graph.name)),
        ("graph.doc_string", text(&graph.doc_string)),
    ];
    let mut reader = Reader { storage, weight_bytes: 0, is_in_function: false, is_random: false };
    let mut main = reader.body(graph)?;
    order::check_is_closed(&main)?;
    for input in &mut main.inputs {
        input.port.optional |= main.weights.contains_key(&input.port.name);
    }
    maps::resolve(&mut main)?;
    let functions = reader.functions(model.functions)?;
    let document = Document {
        producer: format!("{} {}", text(&model.producer_name), text(&model.producer_version)).trim().into(),
        header: header.into_iter().map(|(field, value)| (field.into(), value)).collect(),
        properties: model.metadata_props.iter().map(|entry| (text(&entry.key), text(&entry.value))).collect(),
        opsets: opsets(model.opset_import),
        main,
        bytes,
        files: reader.storage.files(),
        edited: BTreeSet::new(),
        registered: BTreeMap::new(),
        functions,
        weight_bytes: reader.weight_bytes,
        external_files: reader.storage.locations(),
        given: reader.storage.given,
        is_random: reader.is_random,
    };
    document.check_unchanged()?;
    inlining::check(&document)?;
    Ok(document)
}

impl Reader {
    fn body(&mut self, graph: proto::Graph) -> Result<Body> {
        let mut weights = HashMap::new();
        for tensor in graph.initializer {
            weights.insert(tensor.name.clone(), self.tensor(tensor)?);
        }
        for sparse in graph.sparse_initializer {
            let (name, tensor) = self.sparse(sparse)?;
            weights.insert(name, tensor);
        }
        order::arrange(Body {
            inputs: graph.input.into_iter().map(declared).collect(),
            outputs: graph.output.into_iter().map(declared).collect(),
            weights,
            nodes: graph.node.into_iter().map(|node| self.node(node)).collect::<Result<_>>()?,
            constants: HashMap::new(),
            captures: Vec::new(),
        })
    }

    /// Some exporters write a function once for each call, which is harmless if the copies are equal.
    fn functions(&mut self, functions: Vec<proto::Function>) -> Result<HashMap<String, Function>> {
        let mut distinct = BTreeMap::new();
        for function in functions {
            let name = callee(&domain(function.domain.clone()), &function.name, &function.overload);
            ensure!(
                distinct.get(&name).is_none_or(|other| *other == function),
                "the function {name:?} is defined twice"
            );
            distinct.insert(name, function);
        }
        self.is_in_function = true;
        distinct.into_iter().map(|(name, function)| Ok((name, self.function(function)?))).collect()
    }

    fn function(&mut self, function: proto::Function) -> Result<Function> {
        let untyped = |names: Vec<String>| names.into_iter().map(|name| proto::ValueInfo { name, ty: None }).collect();
        let input = untyped(function.input);
        let output = untyped(function.output);
        let body = self.body(proto::Graph { node: function.node, input, output, ..Default::default() })?;
        order::check_is_closed(&body)?;
        let defaults = self.attributes(function.defaults)?;
        Ok(Function { body, opsets: opsets(function.opset_import), defaults })
    }

    fn node(&mut self, node: proto::Node) -> Result<Node> {
        let name = std::iter::once(&node.name).chain(&node.output).find(|name| !name.is_empty());
        let origin = Origin::new(name.unwrap_or(&node.op_type), &node.op_type);
        let domain = domain(node.domain);
        self.is_random |= ops::is_random_op(&node.op_type, &node.input);
        Ok(Node {
            callee: callee(&domain, &node.op_type, &node.overload),
            attributes: self.attributes(node.attribute).map_err(|error| error.at(&origin))?,
            inputs: node.input,
            outputs: node.output,
            origin,
            domain,
        })
    }

    fn attributes(&mut self, attributes: Vec<proto::Attribute>) -> Result<Vec<(String, Attribute)>> {
        attributes.into_iter().map(|attribute| Ok((attribute.name.clone(), self.attribute(attribute)?))).collect()
    }

    /// Old files give no kind, and some writers leave out a value that is zero, so both are looked at.
    fn attribute(&mut self, attribute: proto::Attribute) -> Result<Attribute> {
        let is = |kind: i32, present: bool| attribute.kind == kind || (attribute.kind == 0 && present);
        Ok(match attribute {
            proto::Attribute { reference, .. } if !reference.is_empty() => {
                ensure!(self.is_in_function, "an attribute refers to {reference:?}, but lies in no function");
                Attribute::Reference(reference)
            }
            proto::Attribute { float, .. } if is(1, float.is_some()) => Attribute::Float(float.unwrap_or_default()),
            proto::Attribute { int, .. } if is(2, int.is_some()) => Attribute::Int(int.unwrap_or_default()),
            proto::Attribute { text: s, .. } if is(3, s.is_some()) => Attribute::Text(text(&s.unwrap_or_default())),
            proto::Attribute { floats, .. } if is(6, !floats.is_empty()) => Attribute::Floats(floats),
            proto::Attribute { ints, .. } if is(7, !ints.is_empty()) => Attribute::Ints(ints),
            proto::Attribute { texts, .. } if is(8, !texts.is_empty()) => {
                Attribute::Texts(texts.iter().map(text).collect())
            }
            proto::Attribute { tensor: Some(tensor), .. } => Attribute::Tensor(self.tensor(*tensor)?),
            proto::Attribute { graph: Some(graph), .. } => Attribute::Graph(Arc::new(self.body(*graph)?)),
            proto::Attribute { sparse_tensor: Some(sparse), .. } => Attribute::Tensor(self.sparse(*sparse)?.1),
            _ => Attribute::Other,
        })
    }

    fn tensor(&mut self, tensor: proto::Tensor) -> Result<StoredTensor> {
        let raw = tensor.raw_data.len();
        let stored = tensors::read(tensor, &mut self.storage)?;
        self.weight_bytes += stored.tensor().map_or(raw, |tensor| tensor.bytes().len()) as u64;
        Ok(stored)
    }

    fn sparse(&mut self, sparse: proto::SparseTensor) -> Result<(String, StoredTensor)> {
        let (name, stored) = tensors::read_sparse(sparse, &mut self.storage)?;
        self.weight_bytes += stored.tensor().map_or(0, |tensor| tensor.bytes().len()) as u64;
        Ok((name, stored))
    }
}

fn text(bytes: &Bytes) -> String {
    String::from_utf8_lossy(bytes).into()
}

pub(crate) fn domain(name: String) -> String {
    if name == "ai.onnx" { String::new() } else { name }
}

pub(crate) fn callee(domain: &str, operator: &str, overload: &str) -> String {
    let between = |mark, part: &str| if part.is_empty() { "" } else { mark };
    [domain, between(".", domain), operator, between(":", overload), overload].concat()
}

/// Of several versions of one domain, the highest counts.
fn opsets(mut imports: Vec<proto::Opset>) -> Opsets {
    imports.sort_by_key(|opset| opset.version);
    imports.into_iter().map(|opset| (domain(opset.domain), opset.version)).collect()
}

fn declared(info: proto::ValueInfo) -> Declared {
    let mut port = Port::new(info.name, None, None);
    let mut ty = info.ty.unwrap_or_default();
    if let Some(optional) = ty.optional {
        port.optional = true;
        ty = optional.element.unwrap_or_default();
    }
    if let Some(sequence) = ty.sequence {
        port.sequence = true;
        ty = sequence.element.unwrap_or_default();
    }
    let is_nested = ty.sequence.is_some() || ty.optional.is_some();
    let others = [
        (is_nested, "nested container"),
        (ty.map.is_some(), maps::TYPE_NAME),
        (ty.sparse_tensor.is_some(), "sparse"),
        (ty.opaque.is_some(), "opaque"),
    ];
    let mut unsupported_type = others.iter().find(|(is_it, _)| *is_it).map(|(_, name)| *name);
    if let Some(values) = ty.map.and_then(|map| map.value?.tensor) {
        port.dtype = tensors::element_type(values.element_type.into()).ok();
    } else if let Some(tensor) = ty.tensor {
        let dtype = tensors::element_type(tensor.element_type.into());
        unsupported_type = if tensor.element_type == 0 { None } else { dtype.err() };
        port.dtype = dtype.ok();
        port.shape = tensor.shape.map(|shape| shape.dims.into_iter().map(dim).collect());
    }
    Declared { port, unsupported_type: unsupported_type.map(String::from) }
}

/// Some exporters write −1 for a free size.
fn dim(dimension: proto::Dimension) -> Dim {
    dimension.value.and_then(|size| usize::try_from(size).ok()).map_or(Dim::Free(dimension.label), Dim::Fixed)
}
