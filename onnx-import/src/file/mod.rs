//! From bytes to a checked [`Document`]: decoding, tensors, external data and the order of nodes.

mod defined;
mod diagnose;
mod document;
mod external;
mod inlining;
mod maps;
mod order;
mod prescan;
pub(crate) mod proto;
mod reader;
mod tensors;
mod writer;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use bytes::Bytes;
use ferrule_graph::tensor_core::{self, HostBuffer, MappedFile};
use ferrule_graph::{DType, Port, Tensor};

pub(crate) use document::{Attribute, Body, Declared, Document, Function, Node, Opsets, StoredTensor};
pub use external::ExternalData;
pub(crate) use inlining::check_nesting;
pub(crate) use reader::{callee, domain};
pub use tensors::encode_tensor;
pub(crate) use tensors::{code, dtype};
pub(crate) use writer::{ALIGNMENT, Patch, rewrite};

use crate::error::{ensure, unsupported};
use crate::{Error, GraphDefinition, Result};
use external::Storage;

/// Reads the model at `path`.
pub(crate) fn open(path: &Path, external: ExternalData) -> Result<Document> {
    let file = map(path)?;
    let read = |model| reader::read(model, file.bytes(), Storage::beside(path, &file).with(external));
    diagnose::decode(file.bytes(), "model").and_then(read).map_err(|cause| Error::in_file(Some(path), cause))
}

/// Reads a model that has no file.
pub(crate) fn parse(bytes: Bytes, external: ExternalData) -> Result<Document> {
    let read = |model| reader::read(model, bytes.clone(), Storage::default().with(external));
    diagnose::decode(bytes.clone(), "model").and_then(read).map_err(|cause| Error::in_file(None, cause))
}

/// The input and the axis of each size that has this denotation, whatever its case.
pub(crate) fn denoted_axes(document: &Document, denotation: &str) -> ferrule_graph::Result<Vec<(String, usize)>> {
    let model: proto::Model = document.reading(|| diagnose::decode(document.bytes.clone(), "model"))?;
    let mut axes = Vec::new();
    for input in model.graph.unwrap_or_default().input {
        let shape = input.ty.and_then(|ty| ty.tensor?.shape).unwrap_or_default();
        for (axis, dimension) in shape.dims.iter().enumerate() {
            if dimension.denotation.as_ref().is_some_and(|own| own.eq_ignore_ascii_case(denotation.as_bytes())) {
                axes.push((input.name.clone(), axis));
            }
        }
    }
    Ok(axes)
}

/// Reads a model that is given as values.
pub(crate) fn define(graph: &GraphDefinition, opsets: &BTreeMap<String, i64>) -> Result<Document> {
    let (model, tensors) = defined::to_message(graph, opsets);
    let bytes = prost::Message::encode_to_vec(&model).into();
    reader::read(model, bytes, Storage::of_tensors(tensors)).map_err(|cause| Error::in_file(None, cause))
}

/// The element type that ONNX numbers `code`, unless graphs lack it.
pub fn element_type(code: i32) -> Option<DType> {
    tensors::element_type(code.into()).ok()
}

/// Reads a `.pb` file that holds one `TensorProto`, and gives the name inside it, which may be empty.
pub fn read_tensor(path: impl AsRef<Path>) -> Result<(String, Tensor)> {
    read_pb(path.as_ref(), named_tensor)
}

/// Like [`read_tensor`], for the content of such a file.
pub fn decode_tensor(bytes: impl Into<Bytes>) -> Result<(String, Tensor)> {
    named_tensor(bytes.into(), &mut Storage::default()).map_err(|cause| Error::in_file(None, cause))
}

fn named_tensor(bytes: Bytes, storage: &mut Storage) -> ferrule_graph::Result<(String, Tensor)> {
    let tensor: proto::Tensor = diagnose::decode(bytes, "tensor")?;
    Ok((tensor.name.clone(), tensors::read(tensor, storage)?.tensor()?.detached()?))
}

/// Reads the `.pb` file of a value for `port`: a tensor, a sequence or an optional, which a file does not tell apart
/// by itself. Gives each tensor with the name that a call has for it: the port's own, or that of an [item](Port::item).
pub fn read_value(path: impl AsRef<Path>, port: &Port) -> Result<Vec<(String, Tensor)>> {
    read_pb(path.as_ref(), |bytes, storage| {
        // The default of an optional port may be a weight, whose file is a plain tensor.
        let plain = || diagnose::decode::<proto::Tensor>(bytes.clone(), "tensor");
        let is_plain = !port.sequence && (!port.optional || plain().is_ok_and(|t| tensors::read(t, storage).is_ok()));
        let tensors = if is_plain {
            vec![plain()?]
        } else {
            contents(diagnose::decode(bytes, "sequence or optional")?, port.optional)?
        };
        ensure!(port.sequence || tensors.len() <= 1, "it holds {} tensors, where one is needed", tensors.len());
        let name = |index: usize| if port.sequence { port.item(index) } else { port.name.clone() };
        let read = |(index, tensor)| Ok((name(index), tensors::read(tensor, storage)?.tensor()?.detached()?));
        tensors.into_iter().enumerate().map(read).collect()
    })
}

/// The tensors of a sequence or an optional. Only the latter may hold a sequence.
fn contents(mut container: proto::Container, is_optional: bool) -> ferrule_graph::Result<Vec<proto::Tensor>> {
    let proto::Container { tensors, sparse_tensors, sequences, maps, optionals, .. } = &mut container;
    match (tensors.len(), sequences.len(), sparse_tensors.len() + maps.len() + optionals.len()) {
        (_, 0, 0) => Ok(container.tensors),
        (0, 1, 0) if is_optional => contents(sequences.remove(0), false),
        _ => Err(unsupported!("a container of anything but tensors")),
    }
}

fn read_pb<T>(path: &Path, read: impl FnOnce(Bytes, &mut Storage) -> ferrule_graph::Result<T>) -> Result<T> {
    let file = map(path)?;
    // A copy, because an input file may be overwritten while its tensor is in use.
    let read_copy = || {
        let copy = HostBuffer::copy_of(file.as_ref())?;
        file.check_unchanged()?;
        read(copy.into(), &mut Storage::beside(path, &file))
    };
    read_copy().map_err(|cause| Error::in_file(Some(path), cause))
}

/// The files in which the model at `path` keeps its weights, relative to its folder. They need not exist yet.
pub fn external_files(path: impl AsRef<Path>) -> Result<Vec<String>> {
    let path = path.as_ref();
    let list = |model: proto::Model| {
        let mut locations = BTreeSet::new();
        external::collect_locations(&model, &mut locations);
        for location in &locations {
            external::check_is_below(location)?;
        }
        Ok(locations.into_iter().collect())
    };
    diagnose::decode(map(path)?.bytes(), "model").and_then(list).map_err(|cause| Error::in_file(Some(path), cause))
}

fn map(path: &Path) -> Result<MappedFile> {
    MappedFile::open(path).map_err(|error| match error {
        tensor_core::Error::File { reason, .. } => Error::Broken { path: Some(path.into()), reason },
        other => Error::in_file(Some(path), other.into()),
    })
}

pub(crate) fn without_path(error: tensor_core::Error) -> String {
    match error {
        tensor_core::Error::File { reason, .. } => reason,
        other => other.to_string(),
    }
}
