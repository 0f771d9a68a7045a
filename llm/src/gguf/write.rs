//! Writing a file of version 3, one tensor at a time.

use std::collections::BTreeMap;
use std::io::Write;
use std::path::Path;

use ferrule_runtime::graph::{Shape, Tensor};
use ferrule_runtime::tensor_core::replace_file;
use ferrule_runtime::{Error, Result};

use super::{ALIGNMENT_KEY, ARRAY, DEFAULT_ALIGNMENT, MAGIC, STRING, TENSOR_TYPES, TensorType, VALUE_TYPES, Value};

const VERSION: u32 = 3;

/// A tensor that is to be written.
#[derive(Clone, Debug)]
pub struct TensorInfo {
    /// Its name.
    pub name: String,
    /// The shape of its weights, in row-major order.
    pub shape: Shape,
    /// Its type.
    pub tensor_type: TensorType,
}

/// Replaces the file at `path` atomically. `data` is asked for the stored form of each of the `tensors` in turn.
pub fn write(
    path: &Path,
    metadata: &BTreeMap<String, Value>,
    tensors: &[TensorInfo],
    mut data: impl FnMut(usize) -> Result<Tensor>,
) -> Result<()> {
    let header = header(metadata, tensors)?;
    let mut failure = None;
    let written = replace_file(path, |out| {
        let mut padded = |bytes: &[u8]| {
            out.write_all(bytes)?;
            out.write_all(&[0; DEFAULT_ALIGNMENT][..bytes.len().next_multiple_of(DEFAULT_ALIGNMENT) - bytes.len()])
        };
        padded(&header)?;
        for (number, TensorInfo { name, shape, tensor_type }) in tensors.iter().enumerate() {
            let tensor = data(number).map_err(|error| failure.insert(error).to_string())?;
            if tensor.bytes().len() != tensor_type.bytes(shape.elements()) {
                return Err(format!("the data of {name:?} is not {tensor_type} {shape}").into());
            }
            padded(tensor.bytes())?;
        }
        Ok(())
    });
    failure.map_or(written.map_err(Error::from), Err)
}

#[derive(Default)]
struct Header(Vec<u8>);

impl Header {
    fn u32(&mut self, number: u32) {
        self.0.extend(number.to_le_bytes());
    }

    fn size(&mut self, size: usize) {
        self.0.extend((size as u64).to_le_bytes());
    }

    fn text(&mut self, text: &str) {
        self.size(text.len());
        self.0.extend(text.as_bytes());
    }

    fn kind(&mut self, kind: u32, count: Option<usize>) {
        match count {
            Some(count) => {
                self.u32(ARRAY);
                self.u32(kind);
                self.size(count);
            }
            None => self.u32(kind),
        }
    }
}

fn header(metadata: &BTreeMap<String, Value>, tensors: &[TensorInfo]) -> Result<Vec<u8>> {
    let unsupported = |name: &str| Error::Unsupported(format!("GGUF has no type for {name:?}"));
    let entries = || metadata.iter().filter(|(key, _)| *key != ALIGNMENT_KEY);
    let mut header = Header(MAGIC.to_vec());
    header.u32(VERSION);
    header.size(tensors.len());
    header.size(entries().count());
    for (key, value) in entries() {
        header.text(key);
        match value {
            Value::Text(text) => {
                header.kind(STRING, None);
                header.text(text);
            }
            Value::Texts(texts) => {
                header.kind(STRING, Some(texts.len()));
                for text in texts {
                    header.text(text);
                }
            }
            Value::Numbers(numbers) => {
                let kind = VALUE_TYPES.iter().find(|(_, dtype)| *dtype == numbers.dtype());
                header.kind(kind.ok_or_else(|| unsupported(key))?.0, numbers.shape().first().map(|_| numbers.len()));
                header.0.extend(numbers.bytes());
            }
        }
    }
    let mut offset = 0;
    for TensorInfo { name, shape, tensor_type } in tensors {
        header.text(name);
        header.u32(shape.rank() as u32);
        for &size in shape.iter().rev() {
            header.size(size);
        }
        let number = TENSOR_TYPES.iter().position(|own| TensorType::named(own) == Some(*tensor_type));
        header.u32(number.ok_or_else(|| unsupported(name))? as u32);
        header.size(offset);
        offset += tensor_type.bytes(shape.elements()).next_multiple_of(DEFAULT_ALIGNMENT);
    }
    Ok(header.0)
}
