//! Inputs for a model: made up, or read from files.

#[cfg(feature = "onnx")]
mod data_set;
#[cfg(all(feature = "onnx", feature = "image"))]
mod file;
mod random;

#[cfg(feature = "onnx")]
pub use data_set::from_data_set;
#[cfg(feature = "onnx")]
pub(crate) use data_set::{numbered, read_numbered};
#[cfg(all(feature = "onnx", feature = "image"))]
pub use file::from_file;
pub use random::random;

use crate::graph::{Port, Signature};
use crate::{Error, Result, Tensor};

/// The inputs of one call, with their names. [`Session::run`](crate::Session::run) takes them.
pub type Inputs = Vec<(String, Tensor)>;

/// The input called `name`. An empty name stands for the model's only required input.
pub fn port<'a>(signature: &'a Signature, name: &str) -> Result<&'a Port> {
    let required: Vec<&Port> = signature.inputs.iter().filter(|port| !port.optional).collect();
    let known = || required.iter().map(|port| port.name.as_str()).collect::<Vec<_>>();
    match (name, &required[..]) {
        ("", [only]) => Ok(only),
        ("", _) => Err(Error::Input(format!("say which input is meant: the model's inputs are {:?}", known()))),
        _ => (signature.inputs.iter().find(|port| port.name == name))
            .ok_or_else(|| Error::Input(format!("the model has no input {name:?}; its inputs are {:?}", known()))),
    }
}
