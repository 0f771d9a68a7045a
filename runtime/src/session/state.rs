//! Tensors that stay on the device and are updated where they lie.

use std::collections::HashMap;
use std::sync::Arc;

use ferrule_graph::Tensor;

use super::RunOptions;
use super::arguments::PortKey;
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
#[derive(Debug, Default)]
pub struct State {
    entries: Vec<Entry>,
    /// The position of each entry, by its input.
    positions: HashMap<String, usize>,
}

#[derive(Debug)]
struct Entry {
    input: String,
    output: Option<String>,
    value: Data,
}

impl State {
    /// Gives `input` a value, which each step replaces by that of `output` if there is one.
    pub fn insert(&mut self, input: &str, output: Option<&str>, value: Tensor) {
        let entry = Entry { input: input.into(), output: output.map(Into::into), value: value.into() };
        let position = *self.positions.entry(input.into()).or_insert(self.entries.len());
        match self.entries.get_mut(position) {
            Some(old) => *old = entry,
            None => self.entries.push(entry),
        }
    }

    /// A copy of the present value of `input`.
    pub fn get(&self, input: &str) -> Result<Tensor> {
        let entry = self.positions.get(input).map(|&position| &self.entries[position]);
        entry.ok_or_else(|| Error::Input(format!("the state has no {input:?}")))?.value.to_host()
    }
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
        let mut tied: HashMap<&str, (usize, Option<PortKey>)> = HashMap::new();
        for (position, Entry { input, output, value }) in state.entries.iter().enumerate() {
            let Some(output) = output else { continue };
            self.interface.output(output)?;
            // Two inputs that were given one output share its memory.
            let is_alone = !matches!(value, Data::Device(tensor) if Arc::strong_count(tensor) > 1);
            let key = self.interface.input(input)?;
            let replaced = is_alone.then_some(key);
            if tied.insert(output, (position, replaced)).is_some() {
                return Err(Error::Input(format!("output {output:?} replaces two inputs")));
            }
        }
        let given: Vec<(_, Data)> = inputs.into_iter().map(|(name, data)| (name, data.into())).collect();
        let given = given.iter().map(|(name, data)| (name.as_ref(), data.clone()));
        let arguments =
            self.interface.arrange(given.chain(state.entries.iter().map(|own| (&*own.input, own.value.clone()))))?;
        let run_options =
            RunOptions { keep: &|name| tied.contains_key(name), replaces: &|name| tied.get(name)?.1, profiling: None };
        let outputs = self.limited(|| self.call(&arguments, run_options))?;

        let mut updates = Vec::new();
        let mut names = Vec::new();
        let mut others = Vec::new();
        for (name, value) in outputs.iter() {
            match tied.get(name) {
                Some(&(position, _)) => updates.push((position, value.clone())),
                None => {
                    names.push(name.to_owned());
                    others.push(value.to_host()?);
                }
            }
        }
        for (position, value) in updates {
            state.entries[position].value = value;
        }
        Ok(Outputs::new(names.into(), others))
    }
}
