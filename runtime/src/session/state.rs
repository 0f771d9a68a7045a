//! State: outputs that stay on the device as the next call's inputs. A [`Stream`](crate::Stream) is built on it too.

use std::collections::{HashMap, HashSet};

use ferrule_graph::Tensor;

use super::arguments::PortKey;
use super::segment::Profiling;
use super::{Donation, RunOptions};
use crate::{Data, Error, Outputs, Result, Session};

/// Inputs of a model that each call replaces by outputs, as a training step does its weights. They stay on the device,
/// and a backend writes the new values over the old ones where it can, so the state takes its memory only once.
///
/// ```
/// use std::sync::Arc;
/// use ferrule_runtime::graph::{Builder, DType, Tensor};
/// use ferrule_runtime::{Options, Reference, Session, State};
///
/// let g = Builder::new();
/// let x = g.input("x", DType::I32, [1])?;
/// let total = g.input("total", DType::I32, [1])?;
/// g.output("new total", (total + x)?)?;
/// let session = Session::new(g.finish(), [Arc::new(Reference) as _], Options::default())?;
///
/// let mut state = State::default();
/// state.insert("total", Some("new total"), Tensor::vector(vec![1]));
/// for _ in 0..2 {
///     session.step(&mut state, [("x", Tensor::vector(vec![3]))])?;
/// }
/// assert_eq!(state.get("total")?, Tensor::vector(vec![7]));
/// # Ok::<(), ferrule_runtime::Error>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct State {
    pub(super) entries: Vec<Entry>,
    /// The position of each entry, by its input.
    positions: HashMap<String, usize>,
}

#[derive(Clone, Debug)]
pub(super) struct Entry {
    pub(super) input: String,
    pub(super) output: Option<String>,
    /// Without one, the next step takes the input from its caller.
    pub(super) value: Option<Data>,
    /// The axis along which the last step made the value longer, if that is all that it changed of its shape.
    pub(super) grown_axis: Option<usize>,
}

impl State {
    /// Gives `input` a value, which each step replaces by that of `output` if there is one.
    pub fn insert(&mut self, input: &str, output: Option<&str>, value: Tensor) {
        self.tie(input, output, Some(value.into()));
    }

    /// A copy of the present value of `input`.
    pub fn get(&self, input: &str) -> Result<Tensor> {
        self.value(input).ok_or_else(|| Error::Input(format!("the state has no {input:?}")))?.to_host()
    }

    /// Adds or replaces the entry of `input`, and says whether it is new.
    pub(super) fn tie(&mut self, input: &str, output: Option<&str>, value: Option<Data>) -> bool {
        let entry = Entry { input: input.into(), output: output.map(Into::into), value, grown_axis: None };
        let position = *self.positions.entry(input.into()).or_insert(self.entries.len());
        let is_new = position == self.entries.len();
        if is_new {
            self.entries.push(entry);
        } else {
            self.entries[position] = entry;
        }
        is_new
    }

    pub(super) fn entry_mut(&mut self, input: &str) -> Option<&mut Entry> {
        Some(&mut self.entries[*self.positions.get(input)?])
    }

    /// The present value of `input`, wherever it lies. A step copies a value that is still held elsewhere.
    pub fn value(&self, input: &str) -> Option<&Data> {
        self.entries[*self.positions.get(input)?].value.as_ref()
    }
}

/// The inputs that one output becomes.
struct Tied {
    /// Their positions in the state.
    entries: Vec<usize>,
    /// The one whose memory the output may take.
    donated: Option<PortKey>,
}

impl Session {
    /// Runs the model on `state` and further inputs, updates the state, and gives the other outputs.
    ///
    /// An error leaves the state as it was, unless it arises after the first update, in the order of the graph.
    pub fn step(
        &self,
        state: &mut State,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Data>)>,
    ) -> Result<Outputs> {
        let outputs = self.advance(state, inputs, &[], Donation::State, None)?;
        let tied: HashSet<&str> = state.entries.iter().filter_map(|entry| entry.output.as_deref()).collect();
        let mut names = Vec::new();
        let mut others = Vec::new();
        for (name, value) in outputs.iter().filter(|(name, _)| !tied.contains(name)) {
            names.push(name.to_owned());
            others.push(value.to_host()?);
        }
        Ok(Outputs::new(names.into(), others))
    }

    /// Runs one step, and gives all outputs. Those in `kept` stay on their device, as the state's own do.
    pub(super) fn advance(
        &self,
        state: &mut State,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Data>)>,
        kept: &[String],
        donation: Donation,
        profiling: Profiling<'_>,
    ) -> Result<Outputs<Data>> {
        let mut tied: HashMap<&str, Tied> = HashMap::new();
        for (position, Entry { input, output, value, .. }) in state.entries.iter().enumerate() {
            let Some(output) = output else { continue };
            self.interface.output(output)?;
            let is_alone = value.as_ref().is_some_and(Data::can_be_donated);
            let donated = is_alone.then_some(self.interface.input(input)?);
            tied.entry(output).or_insert(Tied { entries: Vec::new(), donated }).entries.push(position);
        }
        let given: Vec<(_, Data)> = inputs.into_iter().map(|(name, data)| (name, data.into())).collect();
        let given = given.iter().map(|(name, data)| (name.as_ref(), data.clone()));
        let held = state.entries.iter().filter_map(|entry| Some((&*entry.input, entry.value.clone()?)));
        let arguments = self.interface.arrange(given.chain(held))?;
        let run_options = RunOptions {
            keep: &|name| tied.contains_key(name) || kept.iter().any(|own| own == name),
            replaces: &|name| tied.get(name)?.donated,
            donation,
            profiling,
            ..RunOptions::default()
        };
        let outputs = self.limited(|| self.call(&arguments, run_options))?;

        let mut updates = Vec::new();
        for (name, value) in outputs.iter() {
            for &position in tied.get(name).iter().flat_map(|own| &own.entries) {
                let key = self.interface.input(&state.entries[position].input)?;
                let old = arguments.binary_search_by_key(&key, |(key, _)| *key).ok().map(|at| &arguments[at].1);
                updates.push((position, value.clone(), old.and_then(|old| grown_axis(old.shape(), value.shape()))));
            }
        }
        for (position, value, axis) in updates {
            state.entries[position].value = Some(value);
            state.entries[position].grown_axis = axis;
        }
        Ok(outputs)
    }
}

fn grown_axis(old: &[usize], new: &[usize]) -> Option<usize> {
    let axis = old.iter().zip(new).position(|(old, new)| old != new)?;
    if old[axis] < new[axis] && old[axis + 1..] == new[axis + 1..] { Some(axis) } else { None }
}
