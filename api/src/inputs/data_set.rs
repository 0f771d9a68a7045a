//! A data set of the ONNX test layout: a folder with `input_K.pb` and `output_K.pb`.

use std::fs;
use std::path::{Path, PathBuf};

use super::Inputs;
use crate::graph::{Port, Signature};
use crate::onnx::read_tensor;
use crate::{Error, Result, Tensor};

/// Reads the files `input_K.pb` of a folder. Each is matched by the name inside it, or else by its position.
pub fn from_data_set(signature: &Signature, folder: &Path) -> Result<Inputs> {
    let inputs = read_numbered(&signature.inputs, folder, "input")?;
    if inputs.is_empty() && signature.inputs.iter().any(|port| !port.optional) {
        return Err(Error::file(folder, "it has no input_0.pb: a data set is a test_data_set_N folder"));
    }
    Ok(inputs)
}

/// The tensors of the files `{role}_K.pb`, under the names of their ports.
pub(crate) fn read_numbered(ports: &[Port], folder: &Path, role: &str) -> Result<Vec<(String, Tensor)>> {
    let read = |(position, path): (usize, PathBuf)| {
        let (name, tensor) = read_tensor(&path)?;
        let by_position = || ports.iter().filter(|port| !port.optional).nth(position);
        let port = ports.iter().find(|port| port.name == name).or_else(by_position);
        let port = port
            .ok_or_else(|| Error::file(&path, format!("the model has no {role} {name:?}, nor one at this position")))?;
        Ok((port.name.clone(), tensor))
    };
    numbered(folder, &format!("{role}_"), ".pb")?.into_iter().map(read).collect()
}

/// The entries of a folder that are named `{prefix}N{suffix}`, by ascending `N`.
pub(crate) fn numbered(folder: &Path, prefix: &str, suffix: &str) -> Result<Vec<(usize, PathBuf)>> {
    let number = |path: &Path| path.file_name()?.to_str()?.strip_prefix(prefix)?.strip_suffix(suffix)?.parse().ok();
    let entries = fs::read_dir(folder).map_err(|error| Error::file(folder, error))?.flatten();
    let mut found: Vec<_> = entries.filter_map(|entry| Some((number(&entry.path())?, entry.path()))).collect();
    found.sort();
    Ok(found)
}
