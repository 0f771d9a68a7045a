//! Reading one file. No count in it is trusted: each is held against the bytes that are left, before anything is allocated.

use std::path::Path;

use ferrule_runtime::graph::{DType, Shape, Tensor};
use ferrule_runtime::tensor_core::{Bytes, MappedFile};
use ferrule_runtime::{Error, Result};

use super::{ALIGNMENT_KEY, ARRAY, DEFAULT_ALIGNMENT, Gguf, MAGIC, STRING, TENSOR_TYPES, VALUE_TYPES};
use super::{StoredTensor, TensorType, Value};
use crate::in_file;

/// The most bytes before the tensors' data. The largest vocabularies take a tenth of this.
const MAX_HEADER_BYTES: usize = 1 << 27;

/// The most keys, and the most tensors.
const MAX_ENTRIES: usize = 1 << 18;

const MAX_RANK: u32 = 4;

struct Reader<'a> {
    path: &'a Path,
    file: MappedFile,
    bytes: Bytes,
    position: usize,
}

/// A tensor as the header lists it.
struct Entry {
    name: String,
    shape: Shape,
    tensor_type: TensorType,
    offset: usize,
}

pub(super) fn file(path: &Path) -> Result<Gguf> {
    let file = MappedFile::open(path)?;
    let mut reader = Reader { path, bytes: file.bytes(), file, position: 0 };
    let gguf = reader.gguf();
    reader.file.check_unchanged()?;
    gguf
}

impl Reader<'_> {
    fn damaged(&self, reason: impl ToString) -> Error {
        in_file(self.path, reason)
    }

    fn gguf(&mut self) -> Result<Gguf> {
        if self.bytes.starts_with(b"version https://git-lfs") {
            return Err(self.damaged("it is a Git LFS pointer, and not the model: run `git lfs pull`"));
        }
        if !self.bytes.starts_with(MAGIC) {
            return Err(self.damaged("it is not a GGUF file"));
        }
        self.position = MAGIC.len();
        match self.u32()? {
            2 | 3 => {}
            version if matches!(version.swap_bytes(), 2 | 3) => {
                return Err(self.damaged("it is a big-endian GGUF file"));
            }
            version => return Err(self.damaged(format!("it is of GGUF's version {version}, and not of 2 or 3"))),
        }
        let tensors = self.size()?;
        let keys = self.size()?;
        if tensors.max(keys) > MAX_ENTRIES {
            return Err(self.damaged(format!("it is damaged: it claims {tensors} tensors and {keys} keys")));
        }
        let mut gguf = Gguf { files: vec![self.path.into()], ..Gguf::default() };
        for _ in 0..keys {
            let key = self.text()?;
            let value = self.value(&key)?;
            gguf.metadata.insert(key, value);
        }
        let entries = (0..tensors).map(|_| self.entry()).collect::<Result<Vec<_>>>()?;
        let alignment = gguf.integer(ALIGNMENT_KEY).unwrap_or(DEFAULT_ALIGNMENT);
        if !alignment.is_power_of_two() {
            return Err(self.damaged(format!("its alignment is {alignment}, which is no power of two")));
        }
        let start = self.position.next_multiple_of(alignment);
        for entry in entries {
            let tensor = self.tensor(&entry, start)?;
            if gguf.tensors.insert(entry.name.clone(), tensor).is_some() {
                return Err(self.damaged(format!("it has two tensors called {:?}", entry.name)));
            }
        }
        Ok(gguf)
    }

    fn take(&mut self, len: usize) -> Result<Bytes> {
        let end = self.position.saturating_add(len);
        if end > self.bytes.len().min(MAX_HEADER_BYTES) {
            let reason = format!("it is truncated or damaged: its header needs {len} bytes at {}", self.position);
            return Err(self.damaged(reason));
        }
        let bytes = self.bytes.slice(self.position..end);
        self.position = end;
        Ok(bytes)
    }

    fn array<const LEN: usize>(&mut self) -> Result<[u8; LEN]> {
        Ok(*self.take(LEN)?.first_chunk().expect("so many were taken"))
    }

    fn u32(&mut self) -> Result<u32> {
        Ok(u32::from_le_bytes(self.array()?))
    }

    fn size(&mut self) -> Result<usize> {
        Ok(u64::from_le_bytes(self.array()?).try_into().unwrap_or(usize::MAX))
    }

    fn text(&mut self) -> Result<String> {
        let len = self.size()?;
        Ok(String::from_utf8_lossy(&self.take(len)?).into_owned())
    }

    fn value(&mut self, key: &str) -> Result<Value> {
        let mut kind = self.u32()?;
        let mut count = None;
        if kind == ARRAY {
            kind = self.u32()?;
            count = Some(self.size()?);
        }
        match (kind, count) {
            (STRING, None) => Ok(Value::Text(self.text()?)),
            (STRING, Some(count)) if count <= MAX_HEADER_BYTES / 64 => {
                Ok(Value::Texts((0..count).map(|_| self.text()).collect::<Result<_>>()?))
            }
            _ => {
                let Some(&(_, dtype)) = VALUE_TYPES.iter().find(|(number, _)| *number == kind) else {
                    return Err(self.damaged(format!("the value of {key:?} is damaged, or a list of lists")));
                };
                let bytes = self.take(count.unwrap_or(1).saturating_mul(dtype.bytes()))?.to_vec();
                let numbers = Tensor::from_bytes(dtype, count.as_slice(), bytes);
                Ok(Value::Numbers(numbers.map_err(|error| self.damaged(format!("{key:?}: {error}")))?))
            }
        }
    }

    fn entry(&mut self) -> Result<Entry> {
        let name = self.text()?;
        let rank = self.u32()?;
        if rank > MAX_RANK {
            return Err(self.damaged(format!("it is damaged: the tensor {name:?} has {rank} axes")));
        }
        let mut shape: Shape = (0..rank).map(|_| self.size()).collect::<Result<_>>()?;
        shape.reverse();
        let number = self.u32()?;
        let type_name = TENSOR_TYPES.get(number as usize).filter(|name| !name.is_empty());
        let Some(tensor_type) = type_name.and_then(|name| TensorType::named(name)) else {
            let type_name = type_name.map_or(format!("number {number}"), |&name| name.into());
            let path = self.path.display();
            return Err(Error::Unsupported(format!("{path}: the type {type_name} of {name:?} is not supported")));
        };
        Ok(Entry { name, shape, tensor_type, offset: self.size()? })
    }

    fn tensor(&self, Entry { name, shape, tensor_type, offset }: &Entry, data_start: usize) -> Result<StoredTensor> {
        let mut stored = shape.clone();
        let (dtype, format) = match (*tensor_type, stored.last_mut()) {
            (TensorType::Floats(dtype), _) => (dtype, None),
            (TensorType::Blocks(format), Some(last)) if last.is_multiple_of(format.weights) => {
                *last = tensor_type.bytes(*last);
                (DType::U8, Some(format))
            }
            _ => return Err(self.damaged(format!("the tensor {name:?} of {shape} is not whole {tensor_type} blocks"))),
        };
        let start = data_start.saturating_add(*offset);
        let len = Tensor::bytes_needed(dtype, &stored).unwrap_or(usize::MAX);
        if len == 0 || start.saturating_add(len) > self.bytes.len() {
            let reason = format!("it is truncated or damaged: the tensor {name:?} of {shape} does not lie in it");
            return Err(self.damaged(reason));
        }
        Ok(StoredTensor { data: self.file.tensor(dtype, stored, self.bytes.slice(start..start + len))?, format })
    }
}
