//! Where a partition's weights lie once ONNX Runtime has freed its own.
//!
//! A backend packs the weights, but the model needs the originals again for each further variant. So that they are not
//! in memory twice, the originals stay in a mapped file: the model's external data, or else a scratch file that has no
//! name. The model's own file will not do, because ONNX Runtime rewrites weights, and lets a program overwrite the file.

use std::collections::HashMap;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use ferrule_api::onnx::{AttributeValue, GraphDefinition};
use ferrule_api::tensor_core::{HostBuffer, MappedFile};
use ferrule_api::{DType, Shape, Tensor};
use tempfile::NamedTempFile;

use crate::error::Result;
use crate::ort::{ExternalData, Logger};

/// Fewer bytes of weights are not worth a file.
const MIN_SCRATCH_BYTES: usize = 1 << 20;

/// Of each tensor in a scratch file.
const ALIGNMENT: usize = 64;

/// The files of external data that have been mapped.
pub(crate) struct ExternalFiles {
    /// `None` for a model that came from memory.
    folder: Option<PathBuf>,
    files: HashMap<PathBuf, Option<MappedFile>>,
}

impl ExternalFiles {
    pub(crate) fn beside(model: &Path) -> Self {
        Self { folder: model.parent().map(Path::to_path_buf), files: HashMap::new() }
    }

    /// A tensor over its file. `None` if anything is unusual, and ONNX Runtime's own view of it must serve.
    pub(crate) fn tensor(&mut self, data: &ExternalData, dtype: DType, shape: &Shape) -> Option<Tensor> {
        let path = self.folder.as_ref()?.join(&data.path);
        let file = self.files.entry(path).or_insert_with_key(|path| MappedFile::open(path).ok()).as_ref()?;
        let start = usize::try_from(data.offset).ok()?;
        let end = start.checked_add(Tensor::bytes_needed(dtype, shape).ok()?)?;
        if end > file.as_ref().len() {
            return None;
        }
        file.tensor(dtype, shape, file.bytes().slice(start..end)).ok()
    }

    fn holds(&self, tensor: &Tensor) -> bool {
        self.files.values().flatten().any(|file| file.as_ref().as_ptr_range().contains(&tensor.bytes().as_ptr()))
    }
}

/// Moves all weights but those in `files` out of ONNX Runtime's memory, and says whether they went to a scratch file.
pub(crate) fn take_over(
    graph: &mut GraphDefinition,
    files: &ExternalFiles,
    scratch_dir: &Path,
    logger: Logger,
) -> Result<bool> {
    let mut tensors = Vec::new();
    collect(graph, &mut tensors);
    tensors.retain(|tensor| !files.holds(tensor));
    if tensors.iter().map(|tensor| tensor.bytes().len()).sum::<usize>() >= MIN_SCRATCH_BYTES {
        match write_scratch_file(&tensors, scratch_dir) {
            Ok((file, offsets)) => {
                for (tensor, start) in tensors.into_iter().zip(offsets) {
                    let bytes = file.bytes().slice(start..start + tensor.bytes().len());
                    *tensor = file.tensor(tensor.dtype(), tensor.shape(), bytes)?;
                }
                return Ok(true);
            }
            Err(error) => logger.warn(&format!(
                "the weights are held twice, as they get no file in the scratch_dir {}: {error}",
                scratch_dir.display()
            )),
        }
    }
    for tensor in tensors {
        *tensor = copy(tensor)?;
    }
    Ok(false)
}

/// The tensor in memory of its own.
pub(crate) fn copy(tensor: &Tensor) -> Result<Tensor> {
    Ok(Tensor::from_buffer(tensor.dtype(), tensor.shape(), HostBuffer::copy_of(tensor.bytes())?)?)
}

fn collect<'a>(graph: &'a mut GraphDefinition, tensors: &mut Vec<&'a mut Tensor>) {
    tensors.extend(graph.initializers.values_mut());
    for attribute in graph.nodes.iter_mut().flat_map(|node| node.attributes.values_mut()) {
        match attribute {
            AttributeValue::Tensor(tensor) => tensors.push(tensor),
            AttributeValue::Graph(body) => collect(body, tensors),
            _ => {}
        }
    }
}

/// A mapped file with the tensors, and where each starts.
fn write_scratch_file(tensors: &[&mut Tensor], folder: &Path) -> io::Result<(MappedFile, Vec<usize>)> {
    let mut file = NamedTempFile::with_prefix_in("ferrule-weights-", folder)?;
    let mut offsets = Vec::new();
    let mut end = 0usize;
    for tensor in tensors {
        let start = if tensor.bytes().is_empty() { end } else { end.next_multiple_of(ALIGNMENT) };
        file.seek(SeekFrom::Start(start as u64))?;
        file.write_all(tensor.bytes())?;
        offsets.push(start);
        end = start + tensor.bytes().len();
    }
    // Mapping a file that has just been written would wait for the clock to move on.
    file.as_file().set_modified(SystemTime::UNIX_EPOCH)?;
    let mapped = MappedFile::open(file.path()).map_err(io::Error::other)?;
    file.close()?;
    // With too many files open, one that has lost its name counts as changed.
    mapped.check_unchanged().map_err(io::Error::other)?;
    Ok((mapped, offsets))
}
