//! The bytes of a model, and the file of its external data.

use std::io::Write;
use std::path::{Path, PathBuf};

use ferrule_graph::tensor_core::{self, replace_file};
use ferrule_graph::{Error, Result, Tensor};
use prost::Message;

use crate::{Export, proto, types};

/// The most bytes of a protobuf message.
const MAX_MODEL_BYTES: usize = i32::MAX as usize;

/// A smaller tensor always stays in the model, where shape inference can read it.
const MIN_EXTERNAL_BYTES: usize = 1024;

/// External tensors start at a page, so that a runtime can map them.
const ALIGNMENT: usize = 4096;

fn message(name: &str, tensor: &Tensor) -> proto::Tensor {
    proto::Tensor {
        sizes: tensor.shape().iter().map(|&size| size as i64).collect(),
        element_type: types::code(tensor.dtype()),
        name: name.into(),
        raw_data: tensor.clone().into_bytes(),
        ..proto::Tensor::default()
    }
}

impl Export {
    /// The content of an `.onnx` file that holds all weights.
    ///
    /// # Errors
    /// If that would exceed 2 GiB. [`save`](Self::save) has no such limit.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        self.encode(&self.inline_model())
    }

    /// The files that [`save`](Self::save) writes: `path`, and `path` with `.data` appended if the data is external.
    pub fn files(&self, path: impl AsRef<Path>) -> Vec<PathBuf> {
        let path = path.as_ref();
        let is_external = self.forces_external_data || self.inline_model().encoded_len() > MAX_MODEL_BYTES;
        if is_external { vec![path.into(), path.with_added_extension("data")] } else { vec![path.into()] }
    }

    /// Writes the model. Each of its [files](Self::files) is replaced atomically.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        let path = path.as_ref();
        let mut model = self.inline_model();
        let data = self.files(path).into_iter().nth(1);
        let mut external = Vec::new();
        if let Some(data) = &data {
            let no_name =
                || tensor_core::Error::File { path: path.into(), reason: "ONNX needs a name in UTF-8".into() };
            let location = data.file_name().and_then(|name| name.to_str()).ok_or_else(no_name)?;
            let mut end = 0usize;
            for (stored, (_, tensor)) in model.graph.initializers.iter_mut().zip(&self.initializers) {
                let len = stored.raw_data.len();
                if len >= MIN_EXTERNAL_BYTES {
                    let start = end.next_multiple_of(ALIGNMENT);
                    let entries =
                        [("location", location.into()), ("offset", start.to_string()), ("length", len.to_string())];
                    stored.external_data = entries.map(|(key, value)| proto::Entry { key: key.into(), value }).into();
                    stored.is_external = true;
                    stored.raw_data.clear();
                    external.push((start - end, tensor));
                    end = start + len;
                }
            }
        }
        let bytes = self.encode(&model)?;
        if let Some(data) = data {
            replace_file(&data, |out| {
                for &(gap, tensor) in &external {
                    out.write_all(&[0; ALIGNMENT][..gap])?;
                    out.write_all(tensor.bytes())?;
                    tensor.evict();
                }
                Ok(Tensor::check_all_unchanged(external.iter().map(|&(_, tensor)| tensor))?)
            })?;
        }
        Ok(replace_file(path, |out| Ok(out.write_all(&bytes)?))?)
    }

    fn inline_model(&self) -> proto::Model {
        let mut model = self.model.clone();
        model.graph.initializers = self.initializers.iter().map(|(name, tensor)| message(name, tensor)).collect();
        model
    }

    fn encode(&self, model: &proto::Model) -> Result<Vec<u8>> {
        let len = model.encoded_len();
        if len > MAX_MODEL_BYTES {
            return Err(Error::Unsupported(format!("the model would have {len} bytes, and ONNX allows 2 GiB")));
        }
        let (mut bytes, _counted_until_here) = tensor_core::limits::reserve::<u8>(len)?;
        model.encode(&mut bytes).map_err(|error| Error::Invalid(error.to_string()))?;
        Tensor::check_all_unchanged(self.initializers.iter().map(|(_, tensor)| tensor))?;
        Ok(bytes)
    }
}
