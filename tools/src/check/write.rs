//! Writes the fault that `verify` found as a test case.

use std::fs;
use std::path::Path;

use ferrule_api::verify::Fault;
use ferrule_api::{Error, Module, Result, onnx};

use super::compare::DataJson;
use super::{DATA_SET_PREFIX, MODULE_FILE, TOLERANCE_FILE};

/// Writes the failing part of a graph as a case for [`run`](super::run), into a folder that is new or empty.
///
/// The case fails as long as the device has the fault, and passes on `reference` unless a pass is to blame.
pub fn write_case(fault: &Fault, folder: impl AsRef<Path>) -> Result<()> {
    let folder = folder.as_ref();
    if fs::read_dir(folder).is_ok_and(|mut entries| entries.next().is_some()) {
        return Err(Error::file(folder, "the folder for the case is not empty"));
    }
    let data_set = folder.join(format!("{DATA_SET_PREFIX}0"));
    fs::create_dir_all(&data_set).map_err(|error| Error::file(folder, error))?;
    for (role, tensors) in [("input", &fault.inputs), ("output", &fault.expected)] {
        for (position, (name, tensor)) in tensors.iter().enumerate() {
            let path = data_set.join(format!("{role}_{position}.pb"));
            fs::write(&path, onnx::encode_tensor(name, tensor)).map_err(|error| Error::file(path, error))?;
        }
    }
    let tolerance = DataJson { atol: Some(fault.atol), rtol: Some(fault.rtol), l2: None };
    let tolerance = serde_json::to_vec(&tolerance).map_err(|error| Error::file(folder, error))?;
    fs::write(folder.join(TOLERANCE_FILE), tolerance).map_err(|error| Error::file(folder, error))?;
    let mut module = Module::default();
    module.insert(Module::MAIN, fault.graph.clone());
    Ok(module.save(folder.join(MODULE_FILE))?)
}
