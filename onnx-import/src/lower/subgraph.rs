//! Lowers the subgraphs of If, Loop and Scan as sources of their own, for control flow that is decided at run time.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use ferrule_graph::{Builder, DType, Dim, Example, Graph, Port, Result, Signature, Size, Source, Tensor, Var};

use super::scope::{Scope, ScopeSnapshot};
use super::{Call, Context, FreedAxes, Overrides, RandomStreams, Sizes, Value, inputs};
use crate::error::ensure;
use crate::file::{Body, Declared};

/// How deep these may nest. Each level lowers its body a few times, so deeper ones are inlined.
const MAX_DEPTH: usize = 4;

/// How a graph's inputs and outputs become those of the subgraph.
#[derive(Clone, Copy)]
pub(crate) enum BodyKind {
    Branch,
    /// A loop that may be told to ignore the condition that its body gives.
    Loop {
        is_conditional: bool,
    },
    /// A Scan's body takes no iteration number or condition. After its state, it gets one row of each of this many
    /// inputs.
    Scan {
        sequences: usize,
    },
}

/// A value from the graphs around a subgraph.
#[derive(Clone)]
enum Captured {
    /// Held inside, so that a backend can pack it.
    Constant(Tensor),
    /// The next input.
    Tensor,
    ScalarOrVector,
    /// Sizes. Their symbolic elements are passed as the later axes of the next input, an empty tensor.
    Sizes(Sizes),
    EmptyOptional,
}

struct Subgraph {
    body: Arc<Body>,
    kind: BodyKind,
    snapshot: ScopeSnapshot,
    captured: Vec<(String, Captured)>,
    ports: Vec<Port>,
    /// The outputs whose rank is [ambiguous](Value::ScalarOrVector) outside. In a loop, so is that of the next
    /// iteration's inputs.
    ambiguous: BTreeSet<usize>,
    general: OnceLock<Lowered>,
}

struct Lowered {
    graph: Graph,
    /// The outputs that the body itself gives an ambiguous rank.
    ambiguous: BTreeSet<usize>,
}

impl Source for Subgraph {
    fn signature(&self) -> Signature {
        let count = self.general.get().map_or(0, |general| general.graph.outputs().len());
        Signature::new(self.ports.clone(), (0..count).map(|index| Port::new(index.to_string(), None, None)).collect())
    }

    fn graph(&self, example: Option<&Example>) -> Result<Graph> {
        if example.is_none() {
            return Ok(self.general()?.graph.clone());
        }
        let Lowered { graph, ambiguous } = self.lower(example)?;
        ensure!(ambiguous.is_subset(&self.ambiguous), "the rank of a subgraph's result depends on data");
        Ok(graph)
    }
}

impl Subgraph {
    fn general(&self) -> Result<&Lowered> {
        self.general.get().map_or_else(|| self.lower(None).map(|lowered| self.general.get_or_init(|| lowered)), Ok)
    }

    fn lower(&self, example: Option<&Example>) -> Result<Lowered> {
        self.snapshot.document.reading(|| self.build(example))
    }

    fn build(&self, example: Option<&Example>) -> Result<Lowered> {
        let g = example.map_or_else(Builder::new, Builder::for_example);
        let overrides = Overrides::new(&g, &self.body, &FreedAxes::new());
        let declared = inputs::declare(&g, &self.body, &self.ports, &overrides, example)?;
        let mut inputs = declared.iter().flatten().map(|input| input.var(&g)).collect::<Result<Vec<_>>>()?;
        let context = Context::new(&g, &self.snapshot.document, overrides, example, self.snapshot.nesting + 1);
        let context = Context { random_streams: RandomStreams::given(self.random_state(&mut inputs)?), ..context };
        let mut scope = Scope::detached(&context, &self.body, &self.snapshot);
        for (name, captured) in self.captured.iter().rev() {
            scope.define(name, captured.value(&g, &mut inputs)?);
        }
        let is_captured = |input: &Declared| self.captured.iter().any(|(name, _)| *name == input.port.name);
        let mut arguments = self.arguments(inputs)?;
        for (position, _) in self.body.inputs.iter().enumerate().filter(|(_, input)| is_captured(input)) {
            ensure!(position <= arguments.len(), "the body has more inputs than it is given");
            arguments.insert(position, None);
        }
        let is_given = |output: usize| !self.body.inputs.get(output + 1).is_some_and(is_captured);
        let outputs = scope.run(arguments)?.into_iter().enumerate().filter(|(output, _)| is_given(*output));
        let mut outputs: Vec<Value<'_>> = outputs.map(|(_, value)| value).collect();
        let always = g.scalar(DType::Bool, true)?.into();
        match (self.kind, outputs.first_mut()) {
            (BodyKind::Scan { .. }, _) => outputs.insert(0, always),
            (BodyKind::Loop { is_conditional: false }, Some(condition)) => *condition = always,
            (BodyKind::Loop { .. }, Some(condition)) => *condition = condition.elements(&g)?.into(),
            _ => {}
        }
        for (index, output) in outputs.iter().enumerate() {
            let var = output.elements(&g)?;
            g.output(&index.to_string(), if self.ambiguous.contains(&index) { as_vector_of_one(var)? } else { var })?;
        }
        let ambiguous = (0..outputs.len()).filter(|&index| outputs[index].is_scalar_or_vector()).collect();
        Ok(Lowered { graph: g.finish(), ambiguous })
    }

    /// Takes the random state off the end of `inputs`, if the model has one, and makes it that of this iteration.
    fn random_state<'g>(&self, inputs: &mut Vec<Var<'g>>) -> Result<Option<Var<'g>>> {
        match (inputs.pop_if(|_| self.snapshot.document.is_random), self.kind) {
            (Some(state), BodyKind::Loop { .. } | BodyKind::Scan { .. }) => state.hash_combine(inputs[0]).map(Some),
            (state, _) => Ok(state),
        }
    }

    fn arguments<'g>(&self, inputs: Vec<Var<'g>>) -> Result<Vec<Option<Value<'g>>>> {
        let value = |port: usize| Ok(Some(marked(inputs[port], port > 0 && self.ambiguous.contains(&(port - 1)))));
        let BodyKind::Scan { sequences } = self.kind else { return (0..inputs.len()).map(value).collect() };
        let state = 2..inputs.len() - sequences;
        let rows = inputs[state.end..].iter().map(|sequence| Ok(Some(sequence.gather(0, inputs[0])?.into())));
        state.map(value).chain(rows).collect()
    }
}

fn as_vector_of_one(var: Var<'_>) -> Result<Var<'_>> {
    ensure!(var.rank() == 0 || var.shape()[..] == [Size::ONE], "the rank of a subgraph's result depends on data");
    var.reshape([1])
}

fn marked(var: Var<'_>, is_scalar_or_vector: bool) -> Value<'_> {
    if is_scalar_or_vector { Value::ScalarOrVector(var) } else { var.into() }
}

fn is_positive_constant(scalar: Var<'_>) -> bool {
    scalar.is_constant() && scalar.fix_value().is_ok_and(|value| value.at(0).to_i64() > 0)
}

/// Paddle's exporter, for one, does not tell these two shapes apart.
fn are_scalar_and_vector(a: &[Size], b: &[Size]) -> bool {
    a.len() + b.len() == 1 && a.iter().chain(b).all(|size| *size == 1)
}

impl Captured {
    /// Adds to `arguments` what must be handed over in each call.
    fn new<'g>(g: &'g Builder, value: &Value<'g>, arguments: &mut Vec<Var<'g>>) -> Result<Self> {
        let is_a_shape = |sizes: &Sizes| sizes.symbolic().all(|size| *size.bounds().start() >= 0);
        match value {
            Value::EmptyOptional => return Ok(Self::EmptyOptional),
            Value::ScalarOrVector(var) => {
                arguments.push(*var);
                return Ok(Self::ScalarOrVector);
            }
            Value::Sizes(sizes) if is_a_shape(sizes) => {
                arguments.push(g.full(DType::Bool, [&Size::ZERO].into_iter().chain(sizes.symbolic()), false)?);
                return Ok(Self::Sizes(Sizes::clone(sizes)));
            }
            _ => {}
        }
        let var = value.var(g)?;
        if var.is_constant() {
            return var.fix_value().map(Self::Constant);
        }
        arguments.push(var);
        Ok(Self::Tensor)
    }

    /// Takes what it needs off the end of `inputs`.
    fn value<'g>(&self, g: &'g Builder, inputs: &mut Vec<Var<'g>>) -> Result<Value<'g>> {
        match self {
            Self::EmptyOptional => Ok(Value::EmptyOptional),
            Self::Constant(tensor) => Ok(g.constant(tensor.clone()).into()),
            Self::Tensor => Ok(inputs.remove(inputs.len() - 1).into()),
            Self::ScalarOrVector => Ok(Value::ScalarOrVector(inputs.remove(inputs.len() - 1))),
            Self::Sizes(outer) => {
                let mut sizes = outer.clone();
                let carrier = inputs.remove(inputs.len() - 1).shape();
                let symbolic = sizes.elements.iter_mut().filter(|size| size.known().is_none());
                for (size, inner) in symbolic.zip(&carrier[1..]) {
                    *size = inner.clone();
                }
                sizes.into_value(g)
            }
        }
    }
}

/// A port for each argument. Equal sizes get one label, and so stay equal inside.
fn ports(arguments: &[Var<'_>]) -> Vec<Port> {
    let dim = |size: Size| size.known().map_or_else(|| Dim::Free(size.to_string()), |size| Dim::Fixed(size as usize));
    let port = |(index, var): (usize, &Var<'_>)| {
        Port::new(index.to_string(), Some(var.dtype()), Some(var.shape().into_iter().map(dim).collect()))
    };
    arguments.iter().enumerate().map(port).collect()
}

/// Each of these fails if the bodies cannot be graphs of their own, and the node can then still be inlined.
impl<'g> Call<'_, 'g> {
    pub(crate) fn branch(&self, condition: Var<'g>, bodies: [&Arc<Body>; 2]) -> Result<Vec<Value<'g>>> {
        let mut arguments = Vec::new();
        let captured = self.capture(&bodies, &mut arguments)?;
        arguments.extend(self.random_state_for_bodies()?);
        let source =
            |body, ambiguous: &_| self.subgraph(body, BodyKind::Branch, &captured, ports(&arguments), ambiguous);
        let mut sources = bodies.map(|body| source(body, &BTreeSet::new()));
        let then = sources[0].general()?;
        let otherwise = sources[1].general()?;
        let mut ambiguous = &then.ambiguous | &otherwise.ambiguous;
        let pairs = then.graph.outputs().zip(otherwise.graph.outputs()).enumerate();
        ambiguous.extend(
            pairs.filter(|(_, (a, b))| are_scalar_and_vector(a.1.shape(), b.1.shape())).map(|(index, _)| index),
        );
        if !ambiguous.is_empty() {
            sources = bodies.map(|body| source(body, &ambiguous));
        }
        self.results(0, &ambiguous, || {
            self.g.branch(condition, sources.map(|source| Arc::new(source) as _), &arguments)
        })
    }

    /// `bounds` is the iteration limit and the condition, both scalars. Returns the final `carried` values, then the
    /// stacked outputs.
    pub(crate) fn repeat(
        &self,
        body: &Arc<Body>,
        kind: BodyKind,
        bounds: [Var<'g>; 2],
        carried: &[Value<'g>],
        scanned: &[Var<'g>],
    ) -> Result<Vec<Value<'g>>> {
        // Loop-invariant values are captured instead of carried, so that weights stay constants.
        let invariant = |index: usize| {
            let input = &body.inputs.get(2 + index)?.port.name;
            let output = &body.outputs.get(1 + index)?.port.name;
            (matches!(kind, BodyKind::Loop { .. }) && input == output).then_some(input)
        };
        let (changing, kept): (Vec<usize>, Vec<usize>) = (0..carried.len()).partition(|&i| invariant(i).is_none());
        ensure!(
            body.outputs.len() >= carried.len() + usize::from(matches!(kind, BodyKind::Loop { .. })),
            "the body lacks outputs"
        );
        let mut arguments = bounds.to_vec();
        for &index in &changing {
            arguments.push(carried[index].elements(self.g)?);
        }
        arguments.extend(scanned);
        let mut captured = self.capture(&[body], &mut arguments)?;
        for (name, value) in kept.iter().filter_map(|&index| Some((invariant(index)?, &carried[index]))) {
            captured.push((name.clone(), Captured::new(self.g, value, &mut arguments)?));
        }
        arguments.extend(self.random_state_for_bodies()?);

        // Output `n` is the next iteration's input `n + 1`.
        let carried_outputs = 1..1 + changing.len();
        let mut ambiguous: BTreeSet<usize> =
            carried_outputs.clone().filter(|n| carried[changing[n - 1]].is_scalar_or_vector()).collect();
        // Exporters initialise a value that the loop only writes with a placeholder of any type. It is irrelevant if
        // the loop runs at least once.
        let is_overwritten = |n: usize| {
            matches!(kind, BodyKind::Loop { .. })
                && bounds.iter().all(|&x| is_positive_constant(x))
                && body.inputs.get(2 + changing[n - 1]).is_some_and(|input| !body.reads(&input.port.name))
        };
        let mut inputs = ports(&arguments);
        let source = loop {
            let source = self.subgraph(body, kind, &captured, inputs.clone(), &ambiguous);
            let general = source.general()?;
            let mut is_steady = true;
            ensure!(
                general.ambiguous.iter().all(|n| carried_outputs.contains(n)),
                "the rank of a stacked result depends on data"
            );
            for (n, (_, next)) in general.graph.outputs().enumerate().filter(|(n, _)| carried_outputs.contains(n)) {
                let first = arguments[n + 1];
                arguments[n + 1] = if ambiguous.contains(&n) {
                    continue;
                } else if (first.dtype(), first.rank()) != (next.dtype(), next.shape().rank()) && is_overwritten(n) {
                    self.g.full(next.dtype(), next.shape().iter().map(|size| size.known().unwrap_or(0)), 0)?
                } else if general.ambiguous.contains(&n) || are_scalar_and_vector(&first.shape(), next.shape()) {
                    ambiguous.insert(n);
                    as_vector_of_one(first)?
                } else {
                    continue;
                };
                inputs[n + 1] = ports(&arguments).swap_remove(n + 1);
                is_steady = false;
            }
            if is_steady && !free_what_changes(&mut inputs[2..2 + changing.len()], &general.graph) {
                break source;
            }
        };
        let (first, rest) = arguments[2..].split_at(changing.len());
        let mut results =
            self.results(1, &ambiguous, || self.g.repeat(bounds[0], bounds[1], Arc::new(source), first, rest))?;
        for index in kept {
            results.insert(index, carried[index].clone());
        }
        Ok(results)
    }

    /// The results of the node that `add` adds, which stand for the body's outputs from `first` on.
    fn results(
        &self,
        first: usize,
        ambiguous: &BTreeSet<usize>,
        add: impl FnOnce() -> Result<Vec<Var<'g>>>,
    ) -> Result<Vec<Value<'g>>> {
        ensure!(ambiguous.is_empty() || self.scope.context.allows_ambiguous_rank, "the body must be inlined");
        Ok((first..).zip(add()?).map(|(output, var)| marked(var, ambiguous.contains(&output))).collect())
    }

    fn capture(&self, bodies: &[&Arc<Body>], arguments: &mut Vec<Var<'g>>) -> Result<Vec<(String, Captured)>> {
        // The constants of a body that is lowered apart could not follow an override.
        ensure!(self.scope.context.nesting < MAX_DEPTH && self.overrides().is_empty(), "the body must be inlined");
        let mut captured = Vec::new();
        for name in bodies.iter().flat_map(|body| &body.captures).collect::<BTreeSet<_>>() {
            if let Some(value) = self.scope.find(name)? {
                captured.push((name.clone(), Captured::new(self.g, &value, arguments)?));
            }
        }
        Ok(captured)
    }

    fn subgraph(
        &self,
        body: &Arc<Body>,
        kind: BodyKind,
        captured: &[(String, Captured)],
        ports: Vec<Port>,
        ambiguous: &BTreeSet<usize>,
    ) -> Subgraph {
        let snapshot = self.scope.snapshot();
        let ambiguous = ambiguous.clone();
        Subgraph {
            body: body.clone(),
            kind,
            snapshot,
            captured: captured.into(),
            ports,
            ambiguous,
            general: OnceLock::new(),
        }
    }
}

/// Makes each size of a carried value free if an iteration of `body` changes it. Returns whether any was not yet free.
fn free_what_changes(carried: &mut [Port], body: &Graph) -> bool {
    let mut has_freed = false;
    for (port, ((_, before), (_, after))) in carried.iter_mut().zip(body.inputs().skip(2).zip(body.outputs().skip(1))) {
        let sizes = before.shape().iter().zip(after.shape());
        for (dim, (before, after)) in port.shape.iter_mut().flat_map(|shape| shape.iter_mut()).zip(sizes) {
            if before != after {
                has_freed |= std::mem::replace(dim, Dim::Free(String::new())) != Dim::Free(String::new());
            }
        }
    }
    has_freed
}
