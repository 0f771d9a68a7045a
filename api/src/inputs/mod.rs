//! Inputs for a model: made up, or read from files.

#[cfg(feature = "onnx")]
mod data_set;
#[cfg(all(feature = "onnx", feature = "image"))]
mod file;
mod random;
mod sizes;

#[cfg(feature = "onnx")]
pub use data_set::from_data_set;
#[cfg(feature = "onnx")]
pub(crate) use data_set::{numbered, read_numbered};
#[cfg(all(feature = "onnx", feature = "image"))]
pub use file::from_file;
pub use random::random;

use crate::graph::{Port, Signature};
use crate::{DType, Error, Result, Tensor};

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

/// What an input that holds no floats means, by the names that exporters give.
enum Role {
    Mask,
    Positions,
    Lengths,
}

impl Role {
    fn of(name: &str, dtype: DType) -> Option<Self> {
        let roles = [("mask", Self::Mask), ("position", Self::Positions), ("length", Self::Lengths)];
        let name = name.to_lowercase();
        roles.into_iter().find(|(word, _)| !dtype.is_float() && name.contains(word)).map(|(_, role)| role)
    }
}

/// Adds zeros for those of the `wanted` inputs that are required and not given.
pub(crate) fn with_zeros(signature: &Signature, mut given: Inputs, wanted: impl Fn(&str) -> bool) -> Result<Inputs> {
    let known = given.iter().map(|(name, tensor)| (name.as_str(), tensor.shape().clone())).collect();
    let sizes = sizes::OpenSizes::new(&signature.inputs, &known);
    for port in signature.inputs.iter().filter(|port| !port.optional && wanted(&port.name)) {
        if given.iter().all(|(name, _)| *name != port.name) {
            given.push((port.name.clone(), Tensor::zeros(port.dtype.unwrap_or(DType::F32), sizes.shape(port)?)?));
        }
    }
    Ok(given)
}

/// A decoder's input once its cache is longer by `tokens`: a mask gets as many more ones, and positions move on.
pub(crate) fn advance(name: &str, tensor: &Tensor, tokens: usize) -> Result<Tensor> {
    let (dtype, mut shape) = (tensor.dtype(), tensor.shape().clone());
    Ok(match (Role::of(name, dtype), shape.last_mut()) {
        (Some(Role::Mask), Some(length)) => {
            let (old, new) = (*length, *length + tokens);
            *length = new;
            Tensor::from_fn(
                dtype,
                shape,
                |i| if i % new < old { tensor.at(i / new * old + i % new).to_i64() } else { 1 },
            )?
        }
        (Some(Role::Positions), _) => {
            Tensor::from_fn(dtype, shape, |i| tensor.at(i).to_i64().wrapping_add(tokens as i64))?
        }
        _ => tensor.clone(),
    })
}
