//! Decodes a message, and says what is wrong with a file that does not decode.

use bytes::Bytes;
use ferrule_graph::{Result, limits};
use prost::Message;

use super::prescan::{Defect, Prescan};
use crate::error::{ensure, invalid};

/// What other files start with, after any white space and in lower case.
const OTHER_FORMATS: &[(&[u8], &str)] = &[
    (b"version https://git-lfs", "a Git LFS pointer; `git lfs pull` fetches the file that it stands for"),
    (b"<!doctype html", "an HTML page; a download may have saved a web page in its place"),
    (b"<html", "an HTML page; a download may have saved a web page in its place"),
    (b"<?xml", "an XML document"),
    (b"pk\x03\x04", "a zip archive, such as a PyTorch checkpoint, which must be exported to ONNX first"),
    (b"\x80\x02", "a Python pickle, such as a PyTorch checkpoint, which must be exported to ONNX first"),
    (b"\x80\x04\x95", "a Python pickle"),
    (b"\x1f\x8b", "a gzip archive"),
    (b"\x89hdf", "an HDF5 file, such as a Keras model, which must be exported to ONNX first"),
    (b"\x93numpy", "a NumPy array"),
    (b"gguf", "a GGUF model"),
    (b"{\"", "JSON text"),
];

/// Formats whose magic number follows a length or an offset.
const MAGIC_AT_OFFSET: &[(usize, &[u8], &str)] = &[
    (4, b"ORTM", "a model in ONNX Runtime's own .ort format"),
    (4, b"TFL3", "a TensorFlow Lite model"),
    (5, b"\0\0\0{\"", "a safetensors file, which holds weights but no graph"),
];

/// Decodes the message that is an ONNX `kind`. Large fields share `bytes`.
pub(super) fn decode<M: Message + Default + Prescan>(bytes: Bytes, kind: &str) -> Result<M> {
    ensure!(!bytes.is_empty(), "the file is empty");
    let (_charge, defect) = M::reserve_for_decoding(&bytes)?;
    M::decode(bytes.clone()).map_err(|error| match (other_format(&bytes), defect) {
        (Some(what), _) => invalid!("this is not an ONNX {kind} but {what}"),
        (None, Some(Defect::TooDeep)) => {
            limits::exceeded("the nesting of its subgraphs or types", limits::MAX_NESTING, "levels")
        }
        (None, Some(Defect::Truncated)) if bytes[0] == FIRST_FIELD => {
            invalid!("the file is truncated: it ends after {} bytes, in the middle of the {kind}", bytes.len())
        }
        _ => invalid!("this is not an ONNX {kind}, or it is damaged or truncated ({error})"),
    })
}

/// The key that models start with, for their version, and most tensors, for a size.
const FIRST_FIELD: u8 = 0x08;

fn other_format(bytes: &[u8]) -> Option<&'static str> {
    let head = &bytes[..bytes.len().min(256)];
    let text = head.strip_prefix("\u{feff}".as_bytes()).unwrap_or(head).trim_ascii_start().to_ascii_lowercase();
    let at_start = OTHER_FORMATS.iter().find(|(magic, _)| text.starts_with(magic)).map(|(_, what)| *what);
    let has_magic = |at: usize, magic: &[u8]| head.get(at..).is_some_and(|rest| rest.starts_with(magic));
    at_start.or_else(|| MAGIC_AT_OFFSET.iter().find(|(at, magic, _)| has_magic(*at, magic)).map(|(.., what)| *what))
}
