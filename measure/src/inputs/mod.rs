//! Inputs for a model: found by name, and generated where the caller has none.

mod random;
mod sizes;

use std::collections::HashMap;

use ferrule_runtime::graph::{DType, Port, Signature, Tensor};
use ferrule_runtime::{Error, Result, Stream};

pub use random::random;

/// The inputs of one call, with their names. [`Session::run`](ferrule_runtime::Session::run) takes them.
pub type Inputs = Vec<(String, Tensor)>;

/// An index of a model's inputs by name.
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

    /// The input called `name`, or the sequence that has an item of that name. An empty name stands for the only
    /// required input.
    pub fn get(&self, name: &str) -> Result<&'a Port> {
        if name.is_empty() {
            if let [only] = self.required[..] {
                return Ok(only);
            }
            let known = self.required_names();
            return Err(Error::Input(format!("say which input is meant: the model's inputs are {known:?}")));
        }
        if let Some(port) = self.by_name.get(name) {
            return Ok(port);
        }
        if let Some((sequence, _)) = name.rsplit_once('[')
            && let Some(port) = self.by_name.get(sequence)
            && is_item(port, name)
        {
            return Ok(port);
        }
        Err(Error::Input(format!("the model has no input {name:?}; its inputs are {:?}", self.required_names())))
    }

    /// As the function [`full_name`].
    pub fn full_name(&self, name: &str) -> Result<String> {
        let port = self.get(name)?;
        if is_item(port, name) {
            Ok(name.into())
        } else if port.sequence {
            Ok(port.item(0))
        } else {
            Ok(port.name.clone())
        }
    }

    fn required_names(&self) -> Vec<&str> {
        self.required.iter().map(|port| port.name.as_str()).collect()
    }
}

/// Whether `name` is that of a tensor in the sequence `port`, such as `list[2]`.
pub fn is_item(port: &Port, name: &str) -> bool {
    let index = || name.strip_prefix(&port.name)?.strip_prefix('[')?.strip_suffix(']')?.parse::<usize>().ok();
    port.sequence && index().is_some()
}

/// The name under which a session takes the input `name`. An empty name stands for the model's only required input,
/// and that of a sequence for its first item.
pub fn full_name(signature: &Signature, name: &str) -> Result<String> {
    Ports::of(signature).full_name(name)
}

/// The meaning of an integer or boolean input, guessed from the names that exporters use.
enum Role {
    Mask,
    Positions,
    Lengths,
}

impl Role {
    fn of(name: &str, dtype: DType) -> Option<Self> {
        let name = name.to_lowercase();
        if dtype.is_float() {
            None
        } else if name.contains("mask") {
            Some(Self::Mask)
        } else if name.contains("position") {
            Some(Self::Positions)
        } else if name.contains("length") {
            Some(Self::Lengths)
        } else {
            None
        }
    }
}

/// Completes the inputs of a stream's first step. Each state input that is required and not given starts as zeros.
/// An axis that is labelled `past…` gets length 0, which makes an empty KV cache.
pub fn with_initial_state(stream: &Stream, mut given: Inputs) -> Result<Inputs> {
    let signature = stream.session().signature();
    let known = given.iter().map(|(name, tensor)| (name.clone(), tensor.shape().clone())).collect();
    let sizes = sizes::DynamicSizes::new(&signature.inputs, &known);
    for port in &signature.inputs {
        let is_state = stream.state().any(|(name, _)| name == port.name);
        if is_state && !port.optional && given.iter().all(|(name, _)| *name != port.name) {
            given.push((port.name.clone(), Tensor::zeros(port.dtype.unwrap_or(DType::F32), sizes.shape(port)?)?));
        }
    }
    Ok(given)
}

/// A decoder's input after its KV cache has grown by `tokens`: a mask gains that many ones, and positions increase.
pub(crate) fn advance(name: &str, tensor: &Tensor, tokens: usize) -> Result<Tensor> {
    if tokens == 0 {
        return Ok(tensor.clone());
    }
    let dtype = tensor.dtype();
    let mut shape = tensor.shape().clone();
    match (Role::of(name, dtype), shape.last_mut()) {
        (Some(Role::Mask), Some(length)) => {
            let old_length = *length;
            let new_length = old_length + tokens;
            *length = new_length;
            let element = |index: usize| {
                let row = index / new_length;
                let column = index % new_length;
                if column < old_length { tensor.at(row * old_length + column).to_i64() } else { 1 }
            };
            Ok(Tensor::from_fn(dtype, shape, element)?)
        }
        (Some(Role::Positions), _) => {
            Ok(Tensor::from_fn(dtype, shape, |index| tensor.at(index).to_i64().wrapping_add(tokens as i64))?)
        }
        _ => Ok(tensor.clone()),
    }
}
