//! Inputs for a model: found by name, and generated where the caller has none.

mod random;
mod sizes;

use std::collections::HashMap;

use ferrule_runtime::graph::{DType, Port, Signature, Tensor};
use ferrule_runtime::{Error, Result, Stream};

pub use random::random;

/// The inputs of one call, with their names. [`Session::run`](ferrule_runtime::Session::run) takes them.
pub type Inputs = Vec<(String, Tensor)>;

/// A model's inputs, found by name.
pub struct Ports<'a> {
    by_name: HashMap<&'a str, &'a Port>,
    required: Vec<&'a Port>,
}

impl<'a> Ports<'a> {
    /// Indexes the inputs of `signature`.
    pub fn of(signature: &'a Signature) -> Self {
        let by_name = signature.inputs.iter().rev().map(|port| (port.name.as_str(), port)).collect();
        Self { by_name, required: signature.inputs.iter().filter(|port| !port.optional).collect() }
    }

    /// The input called `name`, or the sequence that has an item `name[i]`.
    pub fn get(&self, name: &str) -> Result<&'a Port> {
        let known = || self.required.iter().map(|port| port.name.as_str()).collect::<Vec<_>>();
        let sequence = || self.by_name.get(name.rsplit_once('[')?.0).filter(|port| is_item(port, name));
        match (name, &self.required[..]) {
            ("", [only]) => Ok(only),
            ("", _) => Err(Error::Input(format!("say which input is meant: the model's inputs are {:?}", known()))),
            _ => (self.by_name.get(name).or_else(sequence).copied())
                .ok_or_else(|| Error::Input(format!("the model has no input {name:?}; its inputs are {:?}", known()))),
        }
    }

    /// As the function [`full_name`].
    pub fn full_name(&self, name: &str) -> Result<String> {
        Ok(match self.get(name)? {
            port if is_item(port, name) => name.into(),
            port if port.sequence => port.item(0),
            port => port.name.clone(),
        })
    }
}

/// Whether `name` is that of a tensor in the sequence `port`.
pub fn is_item(port: &Port, name: &str) -> bool {
    let index = || name.strip_prefix(&port.name)?.strip_prefix('[')?.strip_suffix(']')?.parse::<usize>().ok();
    port.sequence && index().is_some()
}

/// The name under which a session takes the input `name`. An empty name stands for the model's only required input,
/// and that of a sequence for its first item.
pub fn full_name(signature: &Signature, name: &str) -> Result<String> {
    Ports::of(signature).full_name(name)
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

/// Completes the inputs of a stream's first step: each tied input that is required and not given starts as zeros,
/// with length 0 along an axis that is labelled `past…`.
pub fn with_initial_state(stream: &Stream<'_>, mut given: Inputs) -> Result<Inputs> {
    let signature = stream.session().signature();
    let wanted = |name: &str| stream.state().any(|(tied, _)| tied == name);
    let known = given.iter().map(|(name, tensor)| (name.clone(), tensor.shape().clone())).collect();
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
    let dtype = tensor.dtype();
    let mut shape = tensor.shape().clone();
    Ok(match (Role::of(name, dtype), shape.last_mut()) {
        _ if tokens == 0 => tensor.clone(),
        (Some(Role::Mask), Some(length)) => {
            let old = *length;
            let new = *length + tokens;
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
