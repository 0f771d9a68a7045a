//! Outputs that stay on the device as the next call's inputs.

use crate::graph::Signature;
use crate::inputs::{self, Inputs};
use crate::runtime::Data;
use crate::{Error, Outputs, Result, Session};

/// A series of calls in which some outputs become the next call's inputs without leaving the device: a decoder's
/// cache, or a streaming model's memory. One session serves any number of states.
///
/// ```
/// use ferrule_api::graph::{Builder, shape};
/// use ferrule_api::{DType, Options, Session, State, Tensor, backends};
///
/// let g = Builder::new();
/// let (x, before) = (g.input("x", DType::F32, shape![1])?, g.input("before", DType::F32, shape![1])?);
/// g.output("total", (before + x)?)?;
/// let session = Session::new(g.finish(), backends("reference", None)?, Options::default())?;
///
/// let mut state = State::new(&session, &[("total", "before")])?;
/// let step = || vec![("x".to_string(), Tensor::vector(vec![2.0f32]))];
/// state.run(step())?;
/// assert_eq!(state.run(step())?["total"].to_host()?.to_vec::<f32>()?, [4.0]);
/// # Ok::<(), ferrule_api::Error>(())
/// ```
#[derive(Clone)]
pub struct State<'s> {
    pub(crate) session: &'s Session,
    ties: Vec<Tie>,
}

#[derive(Clone)]
struct Tie {
    output: String,
    input: String,
    /// The output of the last call.
    value: Option<Data>,
}

impl<'s> State<'s> {
    /// Ties each pair's output to its input. A `*` in both stands for the same text: `("present.*", "past.*")`.
    pub fn new(session: &'s Session, ties: &[(impl AsRef<str>, impl AsRef<str>)]) -> Result<Self> {
        let mut state = Self { session, ties: Vec::new() };
        for (output, input) in ties {
            for tie in expand(session.signature(), output.as_ref(), input.as_ref())? {
                if state.is_tied(&tie.input) {
                    return Err(Error::Input(format!("input {:?} is tied to two outputs", tie.input)));
                }
                state.ties.push(tie);
            }
        }
        Ok(state)
    }

    /// Runs one step. Tied outputs stay on their device, and the others come to the host.
    ///
    /// A tied input that is given counts in the first step only. If it is not given, it starts as the model's default
    /// or as zeros, with length 0 along an axis that is labelled `past…`. A step that fails changes nothing.
    pub fn run(&mut self, inputs: Inputs) -> Result<Outputs<Data>> {
        let keep: Vec<&str> = self.ties.iter().map(|tie| &*tie.output).collect();
        let outputs = self.session.run_keeping(self.arguments(inputs)?, &keep)?;
        self.ties.iter_mut().for_each(|tie| tie.value = outputs.get(&tie.output).cloned());
        Ok(outputs)
    }

    /// Makes the next step a first one again.
    pub fn reset(&mut self) {
        self.ties.iter_mut().for_each(|tie| tie.value = None);
    }

    pub(crate) fn is_tied(&self, input: &str) -> bool {
        self.ties.iter().any(|tie| tie.input == input)
    }

    /// All the inputs of the next step.
    pub(crate) fn arguments(&self, mut given: Inputs) -> Result<Vec<(String, Data)>> {
        let held: Vec<_> = self.ties.iter().filter_map(|tie| Some((tie.input.clone(), tie.value.clone()?))).collect();
        if held.len() < self.ties.len() {
            given = inputs::with_zeros(self.session.signature(), given, |name| self.is_tied(name))?;
        } else {
            given.retain(|(name, _)| !self.is_tied(name));
        }
        Ok(given.into_iter().map(|(name, tensor)| (name, tensor.into())).chain(held).collect())
    }
}

fn expand(signature: &Signature, output: &str, input: &str) -> Result<Vec<Tie>> {
    let outputs = || signature.outputs.iter().map(|port| port.name.as_str());
    let matches: Vec<(&str, &str)> = match output.split_once('*') {
        Some((start, end)) => {
            outputs().filter_map(|name| Some((name, name.strip_prefix(start)?.strip_suffix(end)?))).collect()
        }
        None => outputs().filter(|&name| name == output).map(|name| (name, "*")).collect(),
    };
    if matches.is_empty() {
        let known: Vec<&str> = outputs().collect();
        return Err(Error::Input(format!("the model has no output {output:?}; its outputs are {known:?}")));
    }
    let tie = |(output, star): (&str, &str)| {
        let input = inputs::port(signature, &input.replacen('*', star, 1))?.name.clone();
        Ok(Tie { output: output.into(), input, value: None })
    };
    matches.into_iter().map(tie).collect()
}

#[cfg(test)]
mod tests {
    use std::num::NonZeroUsize;

    use super::*;
    use crate::graph::{Builder, shape};
    use crate::{DType, Options, Tensor, backends, measure};

    /// Appends `position_ids` to two caches. Like a decoder, it needs a mask as long as the result.
    fn decoder() -> Session {
        let g = Builder::new();
        let new = g.input("position_ids", DType::I64, shape![1, 1]).unwrap();
        let mask = g.input("mask", DType::I64, shape![1, g.symbol("total")]).unwrap();
        let length = g.symbol("past");
        for layer in 0..2 {
            let past = g.input(&format!("past.{layer}"), DType::I64, shape![1, length.clone()]).unwrap();
            g.output(&format!("present.{layer}"), (g.concat(&[past, new], 1).unwrap() * mask).unwrap()).unwrap();
        }
        Session::new(g.finish(), backends("reference", None).unwrap(), Options::default()).unwrap()
    }

    fn row(values: &[i64]) -> Tensor {
        Tensor::new([1, values.len()], values.to_vec()).unwrap()
    }

    fn step(position: i64, total: usize) -> Inputs {
        vec![("position_ids".into(), row(&[position])), ("mask".into(), row(&vec![1; total]))]
    }

    #[test]
    fn a_cache_grows_survives_an_error_and_is_reset() {
        let session = decoder();
        let mut state = State::new(&session, &[("present.*", "past.*")]).unwrap();
        let cache = |outputs: Result<Outputs<Data>>| outputs.unwrap()["present.1"].to_host().unwrap();
        assert_eq!(cache(state.run(step(7, 1))), row(&[7]));
        assert!(state.run(step(8, 5)).is_err());
        assert_eq!(cache(state.run(step(8, 2))), row(&[7, 8]));

        let start = [step(9, 2), vec![("past.1".into(), row(&[4]))]].concat();
        state.reset();
        assert_eq!(cache(state.run(start)), row(&[4, 9]));
    }

    #[test]
    fn timing_moves_the_mask_and_the_positions_along() {
        let session = decoder();
        let mut state = State::new(&session, &[("present.*", "past.*")]).unwrap();
        let timing = measure::time_steps(&mut state, &step(0, 1), 2, NonZeroUsize::MIN).unwrap();
        assert_eq!(timing.output_shapes[0].1, [1, 3]);
        assert_eq!(state.run(step(9, 4)).unwrap()[0].to_host().unwrap(), row(&[0, 1, 2, 9]));
    }

    #[test]
    fn ties_must_name_ports() {
        let session = decoder();
        for (tie, cause) in [
            (("future.*", "past.*"), r#"no output "future.*""#),
            (("present.*", "cache.*"), r#"no input "cache.0""#),
            (("present.*", "past.0"), "two outputs"),
        ] {
            let error = State::new(&session, &[tie]).err().unwrap().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}
