//! Outputs that stay on the device as the next call's inputs.

use ferrule_tensor_core::system::Instant;

use super::Donation;
use super::arguments::Interface;
use super::segment::Profiling;
use crate::{Data, Error, Outputs, Profile, Result, Session, State};

/// A series of calls in which some outputs become the next call's inputs without leaving the device: a decoder's KV
/// cache, or a streaming model's memory. One session serves any number of streams.
///
/// A KV cache is updated in place. A clone shares it, and the second of the two to go on pays for one copy.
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
pub struct Stream {
    session: Session,
    state: State,
    kept: Vec<String>,
}

impl Stream {
    /// Ties each pair's output to its input. A `*` in both stands for the same text: `("present.*", "past.*")`.
    pub fn new(session: &Session, ties: &[(impl AsRef<str>, impl AsRef<str>)]) -> Result<Self> {
        let mut state = State::default();
        for (output, input) in ties {
            for (output, input) in expand(&session.interface, output.as_ref(), input.as_ref())? {
                if !state.tie(&input, Some(&output), None) {
                    return Err(Error::Input(format!("input {input:?} is tied to two outputs")));
                }
            }
        }
        Ok(Self { session: session.clone(), state, kept: Vec::new() })
    }

    /// Leaves one more output on its device, as for another session to read.
    pub fn keeping(mut self, output: &str) -> Result<Self> {
        self.session.interface.output(output)?;
        self.kept.push(output.into());
        Ok(self)
    }

    /// Runs one step. Tied and [kept](Self::keeping) outputs stay on their device, and the others come to the host.
    ///
    /// The first step takes the tied inputs like any others; later steps ignore them. After an error the stream is
    /// where it was before the step, which has written at most the slots of a preallocated cache that it was to fill.
    pub fn run(
        &mut self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Data>)>,
    ) -> Result<Outputs<Data>> {
        self.step(inputs, None)
    }

    /// Like [`run`](Self::run), and times each kernel and transfer, which slows the step a little.
    pub fn profile(
        &mut self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Data>)>,
    ) -> Result<(Outputs<Data>, Profile)> {
        let mut profiling = (Profile::default(), Instant::now());
        let outputs = self.step(inputs, Some(&mut profiling))?;
        Ok((outputs, Profile { duration: profiling.1.elapsed(), ..profiling.0 }))
    }

    fn step(
        &mut self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Data>)>,
        profiling: Profiling<'_>,
    ) -> Result<Outputs<Data>> {
        let given: Vec<_> = inputs.into_iter().filter(|(name, _)| self.state.value(name.as_ref()).is_none()).collect();
        self.session.advance(&mut self.state, given, &self.kept, Donation::Slots, profiling)
    }

    /// Each tied input, with its value for the next step. Before the first step it has none.
    pub fn state(&self) -> impl Iterator<Item = (&str, Option<&Data>)> {
        self.state.entries.iter().map(|entry| (&*entry.input, entry.value.as_ref()))
    }

    /// Gives a tied input another value for the next step, such as a larger cache, or takes its value away. Returns the
    /// old one.
    pub fn replace(&mut self, input: &str, value: Option<Data>) -> Result<Option<Data>> {
        let entry = self.state.entry_mut(input).ok_or_else(|| Error::Input(format!("{input:?} is no tied input")))?;
        entry.grown_axis = None;
        Ok(std::mem::replace(&mut entry.value, value))
    }

    /// Forgets the last `positions` of each KV cache, as after tokens that were guessed wrong. It copies nothing.
    ///
    /// # Errors
    /// If the last step did not append to some tied value, or that is shorter. Nothing has changed then. To return to
    /// such a state, keep a clone of the stream.
    pub fn rewind(&mut self, positions: usize) -> Result<()> {
        if positions == 0 {
            return Ok(());
        }
        let mut values = Vec::new();
        for entry in &self.state.entries {
            let refuse = |reason: &str| Error::Input(format!("cannot rewind {:?}: {reason}", entry.input));
            let grown = entry.value.as_ref().zip(entry.grown_axis);
            let (value, axis) = grown.ok_or_else(|| refuse("it is no cache that steps have appended to"))?;
            let len = value.shape()[axis];
            let rest = len.checked_sub(positions).ok_or_else(|| refuse(&format!("it has only {len} positions")))?;
            values.push(value.resized(axis, rest)?);
        }
        for (entry, value) in self.state.entries.iter_mut().zip(values) {
            entry.value = Some(value);
        }
        Ok(())
    }

    /// Makes the next step a first one again.
    pub fn reset(&mut self) {
        for entry in &mut self.state.entries {
            entry.value = None;
        }
    }

    /// The session that runs the steps.
    pub fn session(&self) -> &Session {
        &self.session
    }
}

/// The output and the input of each pair that a pattern stands for.
fn expand(interface: &Interface, output: &str, input: &str) -> Result<Vec<(String, String)>> {
    let tie = |output: &str, input: String| {
        interface.output(output)?;
        interface.input(&input)?;
        Ok((output.to_owned(), input))
    };
    let matching = interface.signature.outputs.iter().filter_map(|port| {
        let (start, end) = output.split_once('*')?;
        Some(tie(&port.name, input.replacen('*', port.name.strip_prefix(start)?.strip_suffix(end)?, 1)))
    });
    let ties = matching.collect::<Result<Vec<_>>>()?;
    if ties.is_empty() { Ok(vec![tie(output, input.into())?]) } else { Ok(ties) }
}
