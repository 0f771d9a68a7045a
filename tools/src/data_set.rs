//! A data set of the ONNX test layout: a folder with `input_K.pb` and `output_K.pb`.

use std::fs;
use std::path::{Path, PathBuf};

use ferrule_api::graph::{Port, Signature};
use ferrule_api::inputs::Inputs;
use ferrule_api::onnx::{read_tensor, read_value};
use ferrule_api::{Error, Result, onnx_error};

/// Reads the files `input_K.pb` of a folder. A tensor is matched by the name inside it; failing that, and for a
/// sequence or an optional, the position counts.
pub fn read_data_set(signature: &Signature, folder: impl AsRef<Path>) -> Result<Inputs> {
    let folder = folder.as_ref();
    let values = read_numbered(&signature.inputs, folder, "input")?;
    if values.is_empty() && signature.inputs.iter().any(|port| !port.optional) {
        return Err(Error::file(folder, "it has no input_0.pb: a data set is a test_data_set_N folder"));
    }
    Ok(values.into_iter().flat_map(|(_, tensors)| tensors).collect())
}

/// For each file `{role}_K.pb`, its port and its tensors, named as a session names them.
pub(crate) fn read_numbered<'a>(ports: &'a [Port], folder: &Path, role: &str) -> Result<Vec<(&'a Port, Inputs)>> {
    let files = numbered(folder, &format!("{role}_"), ".pb")?;
    // Inputs with defaults have no position, unless there is a file for every port.
    let positional: Vec<&Port> = ports.iter().filter(|port| !port.optional || files.len() == ports.len()).collect();
    let mut values = Vec::new();
    for (position, path) in &files {
        if let Ok((name, tensor)) = read_tensor(path)
            && let Some(port) = ports.iter().find(|port| port.name == name && !port.sequence)
        {
            values.push((port, vec![(name, tensor)]));
        } else if let Some(&port) = positional.get(*position) {
            values.push((port, read_value(path, port).map_err(onnx_error)?));
        } else {
            return Err(Error::file(path, format!("the model has no {role} of its name or position")));
        }
    }
    Ok(values)
}

/// The entries of a folder that are named `{prefix}N{suffix}`, by ascending `N`.
pub(crate) fn numbered(folder: &Path, prefix: &str, suffix: &str) -> Result<Vec<(usize, PathBuf)>> {
    let number = |path: &Path| path.file_name()?.to_str()?.strip_prefix(prefix)?.strip_suffix(suffix)?.parse().ok();
    let entries = fs::read_dir(folder).map_err(|error| Error::file(folder, error))?.flatten();
    let mut found: Vec<_> = entries.filter_map(|entry| Some((number(&entry.path())?, entry.path()))).collect();
    found.sort();
    Ok(found)
}
