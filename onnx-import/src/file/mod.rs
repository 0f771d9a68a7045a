//! From bytes to a checked [`Document`]: decoding, tensors, external data and the order of nodes.

mod diagnose;
mod document;
mod external;
mod order;
pub(crate) mod proto;
mod reader;
mod tensors;

use std::collections::BTreeSet;
use std::path::Path;

use bytes::Bytes;
use ferrule_graph::Tensor;
use ferrule_graph::tensor_core::{self, MappedFile};

pub(crate) use document::{Attribute, Body, Declared, Document, Function, Node, Opsets, Stored};
pub(crate) use tensors::dtype;

use crate::error::unsupported;
use crate::{Error, Result};
use external::Storage;

/// Reads the model at `path`.
pub(crate) fn open(path: &Path) -> Result<Document> {
    let file = map(path)?;
    let read = |model| reader::read(model, Storage::beside(path, &file));
    diagnose::decode(file.bytes(), "model").and_then(read).map_err(|cause| Error::in_file(Some(path), &cause))
}

/// Reads a model that has no file.
pub(crate) fn parse(bytes: Bytes) -> Result<Document> {
    let read = |model| reader::read(model, Storage::default());
    diagnose::decode(bytes, "model").and_then(read).map_err(|cause| Error::in_file(None, &cause))
}

/// Reads a `.pb` file that holds one `TensorProto`, or an `OptionalProto` with one in it, and gives the name inside
/// it, which may be empty.
pub fn read_tensor(path: impl AsRef<Path>) -> Result<(String, Tensor)> {
    let path = path.as_ref();
    let file = map(path)?;
    let read = || {
        // A copy, because an input file may be overwritten while its tensor is in use.
        let bytes = Bytes::copy_from_slice(file.as_ref());
        let proto = match diagnose::decode(bytes.clone(), "optional") {
            Ok(proto::Optional { name, tensor: Some(tensor), .. }) => proto::Tensor { name, ..tensor },
            Ok(proto::Optional { kind: 0, .. }) => return Err(unsupported!("an empty optional")),
            _ => diagnose::decode(bytes, "tensor")?,
        };
        Ok((proto.name.clone(), tensors::read(proto, &mut Storage::beside(path, &file))?.tensor()?))
    };
    read().map_err(|cause| Error::in_file(Some(path), &cause))
}

/// The files in which the model at `path` keeps its weights, relative to its folder. They need not exist yet.
pub fn external_files(path: impl AsRef<Path>) -> Result<Vec<String>> {
    let path = path.as_ref();
    let list = |model: proto::Model| {
        let mut locations = BTreeSet::new();
        external::collect_locations(&model, &mut locations);
        locations.iter().try_for_each(|location| external::check_is_below(location))?;
        Ok(locations.into_iter().collect())
    };
    diagnose::decode(map(path)?.bytes(), "model").and_then(list).map_err(|cause| Error::in_file(Some(path), &cause))
}

fn map(path: &Path) -> Result<MappedFile> {
    MappedFile::open(path).map_err(|error| Error::Broken { path: Some(path.into()), reason: without_path(error) })
}

fn without_path(error: tensor_core::Error) -> String {
    match error {
        tensor_core::Error::File { reason, .. } => reason,
        other => other.to_string(),
    }
}
