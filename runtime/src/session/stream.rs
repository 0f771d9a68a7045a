//! Outputs that stay on the device as the next call's inputs.

use super::arguments::Interface;
use crate::{Data, Error, Outputs, Result, Session};

/// A series of calls in which some outputs become the next call's inputs without leaving the device: a decoder's KV
/// cache, or a streaming model's memory. One session serves any number of streams.
///
/// ```
/// use std::sync::Arc;
/// use ferrule_runtime::graph::{Builder, DType, Tensor, shape};
/// use ferrule_runtime::{Options, Reference, Session, Stream};
///
/// let g = Builder::new();
/// let x = g.input("x", DType::I32, shape![1])?;
/// let before = g.input("before", DType::I32, shape![1])?;
/// g.output("total", (before + x)?)?;
/// let session = Session::new(g.finish(), [Arc::new(Reference) as _], Options::default())?;
///
/// let mut stream = Stream::new(&session, &[("total", "before")])?;
/// stream.run([("x", Tensor::vector(vec![2])), ("before", Tensor::vector(vec![0]))])?;
/// let outputs = stream.run([("x", Tensor::vector(vec![3]))])?;
/// assert_eq!(outputs["total"].to_host()?, Tensor::vector(vec![5]));
/// # Ok::<(), ferrule_runtime::Error>(())
/// ```
#[derive(Clone)]
pub struct Stream<'s> {
    session: &'s Session,
    ties: Vec<Tie>,
    kept: Vec<String>,
}

#[derive(Clone)]
struct Tie {
    output: String,
    input: String,
    /// The output of the last step.
    value: Option<Data>,
}

impl<'s> Stream<'s> {
    /// Ties each pair's output to its input. A `*` in both stands for the same text: `("present.*", "past.*")`.
    pub fn new(session: &'s Session, ties: &[(impl AsRef<str>, impl AsRef<str>)]) -> Result<Self> {
        let mut all: Vec<Tie> = Vec::new();
        for (output, input) in ties {
            for tie in expand(&session.interface, output.as_ref(), input.as_ref())? {
                if all.iter().any(|other| other.input == tie.input) {
                    return Err(Error::Input(format!("input {:?} is tied to two outputs", tie.input)));
                }
                all.push(tie);
            }
        }
        Ok(Self { session, ties: all, kept: Vec::new() })
    }

    /// Leaves one more output on its device, as for another session to read.
    pub fn keeping(mut self, output: &str) -> Result<Self> {
        self.session.interface.output(output)?;
        self.kept.push(output.into());
        Ok(self)
    }

    /// Runs one step. Tied and [kept](Self::keeping) outputs stay on their device, and the others come to the host.
    ///
    /// The first step takes the tied inputs like any others; later steps ignore them. A step that fails changes nothing.
    pub fn run(
        &mut self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Data>)>,
    ) -> Result<Outputs<Data>> {
        let given: Vec<(_, Data)> = inputs.into_iter().map(|(name, data)| (name, data.into())).collect();
        let held = || self.state().filter_map(|(name, value)| Some((name, value?.clone())));
        let given = given.iter().map(|(name, data)| (name.as_ref(), data.clone()));
        let is_held = |name: &str| self.state().any(|(tied, value)| tied == name && value.is_some());
        let keep: Vec<&str> = self.ties.iter().map(|tie| &tie.output).chain(&self.kept).map(String::as_str).collect();
        let outputs = self.session.run_keeping(given.filter(|(name, _)| !is_held(name)).chain(held()), &keep)?;
        for tie in &mut self.ties {
            tie.value = outputs.get(&tie.output).cloned();
        }
        Ok(outputs)
    }

    /// Each tied input, with its value for the next step. Before the first step it has none.
    pub fn state(&self) -> impl Iterator<Item = (&str, Option<&Data>)> {
        self.ties.iter().map(|tie| (&*tie.input, tie.value.as_ref()))
    }

    /// Makes the next step a first one again.
    pub fn reset(&mut self) {
        for tie in &mut self.ties {
            tie.value = None;
        }
    }

    /// The session that runs the steps.
    pub fn session(&self) -> &'s Session {
        self.session
    }
}

fn expand(interface: &Interface, output: &str, input: &str) -> Result<Vec<Tie>> {
    let tie = |output: &str, input: String| {
        interface.output(output)?;
        interface.input(&input)?;
        Ok(Tie { output: output.into(), input, value: None })
    };
    let matching = interface.signature.outputs.iter().filter_map(|port| {
        let (start, end) = output.split_once('*')?;
        Some(tie(&port.name, input.replacen('*', port.name.strip_prefix(start)?.strip_suffix(end)?, 1)))
    });
    let ties = matching.collect::<Result<Vec<_>>>()?;
    if ties.is_empty() { Ok(vec![tie(output, input.into())?]) } else { Ok(ties) }
}
