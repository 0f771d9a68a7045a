//! Lowers the subgraphs of If, Loop and Scan as sources of their own, for control flow that is decided at run time.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};

use ferrule_graph::{Builder, DType, Dim, Example, Graph, Port, Result, Signature, Size, Source, Var};

use super::captured::Captured;
use super::list::ListType;
use super::scope::{Scope, ScopeSnapshot};
use super::{Call, Context, FreedAxes, Overrides, RandomStreams, Value, Wanted, copy_example, inputs, variants};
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

/// The outputs that are sequences, with their types unless they are always empty. Each stands for the elements of a
/// [`List`](super::List), whose table is a further output: after the carried values of a loop, or the results of a branch.
type Lists = BTreeMap<usize, Option<ListType>>;

struct Subgraph {
    body: Arc<Body>,
    kind: BodyKind,
    snapshot: ScopeSnapshot,
    captured: Vec<(String, Captured)>,
    ports: Vec<Port>,
    /// The outputs whose rank is [ambiguous](Value::ScalarOrVector) outside. In a loop, so is that of the next
    /// iteration's inputs.
    ambiguous: BTreeSet<usize>,
    lists: Lists,
    /// In a loop, the number of the body's own carried values.
    carried: Option<usize>,
    general: OnceLock<Lowered>,
}

struct Lowered {
    graph: Graph,
    /// The outputs that the body itself gives an ambiguous rank.
    ambiguous: BTreeSet<usize>,
    /// The sequences that the body itself gives.
    lists: Lists,
}

impl Source for Subgraph {
    fn signature(&self) -> Signature {
        let count = self.general.get().map_or(0, |general| general.graph.outputs().len());
        Signature::new(self.ports.clone(), (0..count).map(|index| Port::new(index.to_string(), None, None)).collect())
    }

    fn graph(&self, example: Option<&Example>) -> Result<Graph> {
        // A variant keeps the inputs on which its form depends, and the caller may only have lent their memory.
        let example = example.map(copy_example).transpose()?;
        self.variant(Wanted::of(example.as_ref()))
    }

    fn variants(&self) -> Result<Vec<Graph>> {
        variants(|wanted| self.variant(wanted))
    }
}

impl Subgraph {
    fn variant(&self, wanted: Wanted<'_>) -> Result<Graph> {
        if matches!(wanted, Wanted::General) {
            return Ok(self.general()?.graph.clone());
        }
        let Lowered { graph, ambiguous, lists } = self.lower(wanted)?;
        ensure!(ambiguous.is_subset(&self.ambiguous), "the rank of a subgraph's result depends on data");
        ensure!(common_lists(&self.lists, &lists)? == self.lists, "the shapes in a subgraph's sequence depend on data");
        Ok(graph)
    }

    fn general(&self) -> Result<&Lowered> {
        self.general
            .get()
            .map_or_else(|| self.lower(Wanted::General).map(|lowered| self.general.get_or_init(|| lowered)), Ok)
    }

    fn lower(&self, wanted: Wanted<'_>) -> Result<Lowered> {
        self.snapshot.document.reading(|| self.build(wanted))
    }

    fn build(&self, wanted: Wanted<'_>) -> Result<Lowered> {
        let g = wanted.builder();
        let example = wanted.example();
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
        let mut lists = Lists::new();
        let mut tables = Vec::new();
        for (index, output) in outputs.iter_mut().enumerate().filter(|(_, output)| output.is_sequence()) {
            let (ty, [elements, table]) = list_parts(&g, output, self.lists.get(&index).and_then(Option::as_ref))?;
            lists.insert(index, ty);
            *output = elements.into();
            tables.push(Value::from(table));
        }
        let end = self.carried.map_or(outputs.len(), |carried| outputs.len().min(1 + carried));
        outputs.splice(end..end, tables);
        for (index, output) in outputs.iter().enumerate() {
            let var = output.elements(&g)?;
            g.output(&index.to_string(), if self.ambiguous.contains(&index) { as_vector_of_one(var)? } else { var })?;
        }
        let ambiguous = (0..outputs.len()).filter(|&index| outputs[index].is_scalar_or_vector()).collect();
        Ok(Lowered { graph: g.finish(), ambiguous, lists })
    }

    /// Takes the random state off the end of `inputs`, if the model has one, and makes it that of this iteration.
    fn random_state<'g>(&self, inputs: &mut Vec<Var<'g>>) -> Result<Option<Var<'g>>> {
        match (inputs.pop_if(|_| self.snapshot.document.is_random), self.kind) {
            (Some(state), BodyKind::Loop { .. } | BodyKind::Scan { .. }) => state.hash_combine(inputs[0]).map(Some),
            (state, _) => Ok(state),
        }
    }

    fn arguments<'g>(&self, mut inputs: Vec<Var<'g>>) -> Result<Vec<Option<Value<'g>>>> {
        let carried_lists = if self.carried.is_some() { self.lists.len() } else { 0 };
        let tables = inputs.split_off(inputs.len() - carried_lists);
        let lists: BTreeMap<usize, _> =
            self.lists.iter().zip(tables).map(|((n, ty), table)| (n + 1, (ty, table))).collect();
        let value = |port: usize| match lists.get(&port) {
            Some(&(ty, table)) => list_value(ty.as_ref(), inputs[port], table).map(Some),
            None => Ok(Some(marked(inputs[port], port > 0 && self.ambiguous.contains(&(port - 1))))),
        };
        let BodyKind::Scan { sequences } = self.kind else { return (0..inputs.len()).map(value).collect() };
        let state = 2..inputs.len() - sequences;
        let rows = inputs[state.end..].iter().map(|sequence| Ok(Some(sequence.gather(0, inputs[0])?.into())));
        state.map(value).chain(rows).collect()
    }
}

/// The type of a sequence, and its elements and table. An empty one gets those of the `expected` type.
fn list_parts<'g>(
    g: &'g Builder,
    sequence: &Value<'g>,
    expected: Option<&ListType>,
) -> Result<(Option<ListType>, [Var<'g>; 2])> {
    Ok(match sequence.list(g)? {
        Some(list) => (Some(list.ty()), [list.elements, list.table]),
        None => (None, ListType::empty(expected, g)?),
    })
}

fn list_value<'g>(ty: Option<&ListType>, elements: Var<'g>, table: Var<'g>) -> Result<Value<'g>> {
    ty.map_or_else(|| Value::sequence(Vec::new()), |ty| Ok(ty.list(elements, table, None).into()))
}

/// The types of outputs that may be those of either.
fn common_lists(a: &Lists, b: &Lists) -> Result<Lists> {
    ensure!(a.keys().eq(b.keys()), "whether a subgraph's result is a sequence depends on data");
    let common = |((&output, a), b): ((&usize, &Option<ListType>), &Option<ListType>)| {
        Ok((output, ListType::common(a.as_ref(), b.as_ref())?))
    };
    a.iter().zip(b.values()).map(common).collect()
}

/// Joins the elements among `results`, which stand for the outputs from `first` on, with their tables from `tables` on.
fn join_lists<'g>(
    g: &'g Builder,
    results: &mut Vec<Value<'g>>,
    first: usize,
    tables: usize,
    lists: &Lists,
) -> Result<()> {
    let tables: Vec<Value<'g>> = results.drain(tables..tables + lists.len()).collect();
    for ((output, ty), table) in lists.iter().zip(tables) {
        results[output - first] = list_value(ty.as_ref(), results[output - first].var(g)?, table.var(g)?)?;
    }
    Ok(())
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
        let source = |body, ambiguous: &_, lists: &Lists| Subgraph {
            lists: lists.clone(),
            ..self.subgraph(body, BodyKind::Branch, &captured, ports(&arguments), ambiguous)
        };
        let mut sources = bodies.map(|body| source(body, &BTreeSet::new(), &Lists::new()));
        let then = sources[0].general()?;
        let otherwise = sources[1].general()?;
        let lists = common_lists(&then.lists, &otherwise.lists)?;
        // Outside a loop, inlining gives each tensor of a sequence a shape of its own.
        ensure!(lists.is_empty() || self.scope.context.nesting > 0, "the body must be inlined");
        let mut ambiguous = &then.ambiguous | &otherwise.ambiguous;
        let pairs = then.graph.outputs().zip(otherwise.graph.outputs()).enumerate();
        ambiguous.extend(
            pairs.filter(|(_, (a, b))| are_scalar_and_vector(a.1.shape(), b.1.shape())).map(|(index, _)| index),
        );
        if !ambiguous.is_empty() || !lists.is_empty() {
            sources = bodies.map(|body| source(body, &ambiguous, &lists));
        }
        let mut results = self.results(0, &ambiguous, || {
            self.g.branch(condition, sources.map(|source| Arc::new(source) as _), &arguments)
        })?;
        let tables = results.len() - lists.len();
        join_lists(self.g, &mut results, 0, tables, &lists)?;
        Ok(results)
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
        let mut lists = Lists::new();
        let mut tables = Vec::new();
        for (output, &index) in (1..).zip(&changing) {
            if carried[index].is_sequence() {
                let (ty, [elements, table]) = list_parts(self.g, &carried[index], None)?;
                lists.insert(output, ty);
                arguments.push(elements);
                tables.push(table);
            } else {
                arguments.push(carried[index].elements(self.g)?);
            }
        }
        arguments.extend(tables);
        let all_carried = changing.len() + lists.len();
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
            // A list's length is free from the start, so that a body may read the items of earlier passes.
            for (table, output) in (2 + changing.len()..).zip(lists.keys()) {
                for port in [output + 1, table] {
                    if let Some(shape) = &mut inputs[port].shape {
                        shape[0] = Dim::Free(String::new());
                    }
                }
            }
            let source = Subgraph {
                lists: lists.clone(),
                carried: Some(changing.len()),
                ..self.subgraph(body, kind, &captured, inputs.clone(), &ambiguous)
            };
            let general = source.general()?;
            let common = common_lists(&lists, &general.lists)?;
            if common != lists {
                for (table, (&output, ty)) in (2 + changing.len()..).zip(&common) {
                    let parts = list_parts(self.g, &carried[changing[output - 1]], ty.as_ref())?.1;
                    for (port, part) in [output + 1, table].into_iter().zip(parts) {
                        arguments[port] = part;
                        inputs[port] = ports(&arguments).swap_remove(port);
                    }
                }
                lists = common;
                continue;
            }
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
            if is_steady && !free_what_changes(&mut inputs[2..2 + all_carried], &general.graph) {
                break source;
            }
        };
        let (first, rest) = arguments[2..].split_at(all_carried);
        let mut results =
            self.results(1, &ambiguous, || self.g.repeat(bounds[0], bounds[1], Arc::new(source), first, rest))?;
        join_lists(self.g, &mut results, 1, changing.len(), &lists)?;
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
            lists: Lists::new(),
            carried: None,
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
