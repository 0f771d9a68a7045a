//! Builds one rank's graph from the placement of each node.

use std::collections::HashMap;
use std::ops::Range;

use ferrule_runtime::graph::{Builder, DType, Error, Graph, Node, Op, Result, Shape, Size, Type, Var, View};

use super::{Placement, Sharding, rules, weights_and_views};
use crate::channel::Channel;
use crate::shares::Shares;

/// The units of a sharded axis that one rank has.
#[derive(Clone)]
pub(super) struct UnitRange {
    pub(super) start: Size,
    pub(super) len: Size,
}

/// The ranks that share a stage's matmuls, as one of them sees them.
pub(crate) struct TensorGroup<'g> {
    pub(crate) channel: &'g Channel<'g>,
    pub(crate) first_rank: usize,
    /// Its own place in the group.
    pub(crate) shard: usize,
    pub(crate) shares: &'g Shares,
    pub(crate) weights: WeightShards,
}

/// What becomes of the shards of weights that a kernel cannot read through a view.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum WeightShards {
    Copied,
    /// They stay views, in a graph whose cost is only estimated.
    Unread,
}

impl TensorGroup<'_> {
    fn ranks(&self) -> Range<usize> {
        self.first_rank..self.first_rank + self.shares.workers()
    }

    fn ranges(&self, units: &Size) -> Vec<Range<usize>> {
        self.shares.ranges(units.known().unwrap_or(0) as usize, 0)
    }
}

/// What the units of a sharding are divided among.
enum Division<'g> {
    /// Micro-batches, of which this one has these rows. They never need each other's values.
    Rows(UnitRange),
    Ranks(TensorGroup<'g>),
}

/// Takes the inputs, then [builds the nodes](Self::build_nodes). The caller declares the outputs.
pub(crate) struct ShardBuilder<'g> {
    g: &'g Builder,
    placements: &'g [Placement],
    division: Division<'g>,
    is_weight: Vec<bool>,
    /// The values so far, by node and sharding. `None` stands for the full value.
    built: HashMap<(usize, Option<Sharding>), Var<'g>>,
}

impl<'g> ShardBuilder<'g> {
    pub(super) fn of_rows(g: &'g Builder, graph: &Graph, placements: &'g [Placement], rows: UnitRange) -> Self {
        Self::new(g, graph, placements, Division::Rows(rows))
    }

    pub(crate) fn in_group(g: &'g Builder, graph: &Graph, placements: &'g [Placement], group: TensorGroup<'g>) -> Self {
        Self::new(g, graph, placements, Division::Ranks(group))
    }

    fn new(g: &'g Builder, graph: &Graph, placements: &'g [Placement], division: Division<'g>) -> Self {
        Self { g, placements, division, is_weight: weights_and_views(graph), built: HashMap::new() }
    }

    /// Makes this rank's shard of an input an input of the new graph.
    pub(crate) fn declare_input(&mut self, name: &str, input: Node<'_>) -> Result<()> {
        let shape = self.local_shape(input, self.sharding_of(input).as_ref());
        self.set_input(input, self.g.input(name, input.dtype(), shape)?);
        Ok(())
    }

    pub(crate) fn set_input(&mut self, input: Node<'_>, value: Var<'g>) {
        self.built.insert((input.index(), self.sharding_of(input)), value);
    }

    pub(crate) fn build_nodes(&mut self, graph: &Graph) -> Result<()> {
        for node in graph.nodes() {
            if *node.op() != Op::Input && !self.is_weight[node.index()] {
                let var = self.build(node, &self.placements[node.index()])?;
                self.built.insert((node.index(), self.sharding_of(node)), var);
            }
        }
        Ok(())
    }

    /// This rank's range, given the total number of units.
    fn local_units(&self, units: &Size) -> UnitRange {
        match &self.division {
            Division::Rows(rows) => rows.clone(),
            Division::Ranks(group) => {
                let range = group.ranges(units).swap_remove(group.shard);
                UnitRange { start: range.start.into(), len: range.len().into() }
            }
        }
    }

    fn group(&self) -> Result<&TensorGroup<'g>> {
        match &self.division {
            Division::Ranks(group) => Ok(group),
            Division::Rows(_) => Err(Error::Unsupported("a micro-batch needs the rows of the others".into())),
        }
    }

    fn sharding_of(&self, node: Node<'_>) -> Option<Sharding> {
        self.placements[node.index()].result_sharding().cloned()
    }

    /// The number of units that this rank has.
    fn local_len(&self, sharding: &Sharding) -> Size {
        self.local_units(&sharding.units).len
    }

    fn local_shape(&self, node: Node<'_>, sharding: Option<&Sharding>) -> Shape<Size> {
        match sharding {
            Some(sharding) => sharding.local_shape(node.shape(), &self.local_len(sharding)),
            None => node.shape().clone(),
        }
    }

    /// This rank's shard of a node that has been built, or its full value. Reshards it if it was built in another way.
    pub(crate) fn get(&mut self, node: Node<'_>, sharding: Option<Sharding>) -> Result<Var<'g>> {
        let key = (node.index(), sharding.clone());
        if let Some(&var) = self.built.get(&key) {
            return Ok(var);
        }
        let placement = sharding.map_or(Placement::Replicated, Placement::Sharded);
        let var = if self.is_weight[node.index()] && placement.is_valid_for(node) {
            self.build(node, &placement)?
        } else if let Placement::Sharded(sharding) = &placement {
            let full = self.get(node, None)?;
            self.slice(full, sharding)?
        } else {
            let sharding = self.sharding_of(node).expect("a node whose full value is missing is sharded");
            let shard = self.built[&(node.index(), Some(sharding.clone()))];
            self.all_gather(shard, &sharding, node.shape())?
        };
        self.built.insert(key, var);
        Ok(var)
    }

    fn build(&mut self, node: Node<'_>, placement: &Placement) -> Result<Var<'g>> {
        let input_shardings = placement.input_shardings(node).expect("a node is given only a valid placement");
        // A rank with an empty shard still asks for its inputs, since all ranks must run the same collectives.
        let mut inputs = Vec::new();
        for (input, sharding) in node.inputs().zip(&input_shardings) {
            inputs.push(self.get(input, sharding.clone())?);
        }
        self.g.set_origins(node.origins());
        let shape = self.local_shape(node, placement.result_sharding());
        // Partial sums are rounded only once, after they have been added.
        let is_partial = matches!(placement, Placement::Partial(_));
        let is_widened = is_partial && node.dtype().is_half();
        let dtype = if is_widened { DType::F32 } else { node.dtype() };
        let var = match placement {
            Placement::Sharded(sharding) | Placement::Partial(sharding) if self.local_len(sharding) == 0 => {
                self.g.full(dtype, shape, 0)?
            }
            _ => {
                let op = self.local_op(node, placement)?;
                let stored = if matches!(op, Op::Gather { .. }) { 0..1 } else { op.weight_parts(inputs.len()) };
                let copies = self.group().is_ok_and(|group| group.weights == WeightShards::Copied);
                for (position, input) in inputs.iter_mut().enumerate() {
                    if stored.contains(&position) {
                        if copies && input_shardings[position].is_some() && self.is_weight[node.input(position).index()]
                        {
                            *input = materialize(*input)?;
                        }
                    } else if is_widened && input.dtype().is_half() {
                        *input = input.cast_before_broadcast(dtype)?;
                    }
                }
                self.g.node(op, &inputs, dtype, shape)?
            }
        };
        if !is_partial {
            return Ok(var);
        }
        let group = self.group()?;
        group.channel.all_reduce(group.ranks(), var)?.cast(node.dtype())
    }

    fn local_op(&self, node: Node<'_>, placement: &Placement) -> Result<Op> {
        let Placement::Sharded(sharding) = placement else { return Ok(node.op().clone()) };
        rules::local_op(node, sharding, &self.local_len(sharding))
            .ok_or_else(|| Error::Unsupported("its groups cannot vary".into()).at(&node.origins()[0]))
    }

    /// This rank's shard, as views of the full value.
    fn slice(&self, full: Var<'g>, sharding: &Sharding) -> Result<Var<'g>> {
        let shape = full.shape();
        let axis = sharding.axis;
        let UnitRange { start, len } = self.local_units(&sharding.units);
        let inner = sharding.inner(&shape).expect("a sharding is given only to values that it fits");
        let local_shape = sharding.local_shape(&shape, &len);
        if len == 0 {
            return self.g.full(full.dtype(), local_shape, 0);
        }
        let start = &start * &inner;
        if sharding.outer == 1 {
            return self.view(full, View::Slice { axis, start, step: 1 }, local_shape);
        }
        // Split the axis into `[outer, units · inner]`, slice the second of those, and merge them again.
        let split = self.view(full, View::Reshape, split_shape(&shape, sharding, &sharding.units * &inner))?;
        let part = View::Slice { axis: axis + 1, start, step: 1 };
        let sliced = self.view(split, part, split_shape(&shape, sharding, &len * &inner))?;
        self.view(sliced, View::Reshape, local_shape)
    }

    /// The full value, of this `shape`, from the shards of all ranks.
    fn all_gather(&self, own: Var<'g>, sharding: &Sharding, shape: &Shape<Size>) -> Result<Var<'g>> {
        let group = self.group()?;
        let inner = sharding.inner(shape).expect("a sharding is given only to values that it fits");
        let lens: Vec<Size> = group.ranges(&sharding.units).iter().map(|range| range.len().into()).collect();
        let types: Vec<Type> =
            lens.iter().map(|len| Type::new(own.dtype(), sharding.local_shape(shape, len))).collect();
        let mut parts = Vec::new();
        for (part, len) in group.channel.all_gather(group.ranks(), own, &types)?.into_iter().zip(&lens) {
            if *len != 0 && sharding.outer == 1 {
                parts.push(part);
            } else if *len != 0 {
                parts.push(self.view(part, View::Reshape, split_shape(shape, sharding, len * &inner))?);
            }
        }
        if sharding.outer == 1 {
            return self.g.concat(&parts, sharding.axis as i64);
        }
        self.view(self.g.concat(&parts, sharding.axis as i64 + 1)?, View::Reshape, shape.clone())
    }

    fn view(&self, x: Var<'g>, view: View, shape: Shape<Size>) -> Result<Var<'g>> {
        self.g.node(Op::View(view), &[x], x.dtype(), shape)
    }
}

/// `shape`, with `[outer, rest]` in place of the sharded axis.
fn split_shape(shape: &[Size], sharding: &Sharding, rest: Size) -> Shape<Size> {
    [&shape[..sharding.axis], &[sharding.outer.clone(), rest], &shape[sharding.axis + 1..]].concat().into()
}

/// Turns the views of constants in a weight into constants of their own, which the kernels for quantised weights need. A device
/// would also keep all of a table that it reads through a view. Casts and joins stay for the backend to work out.
fn materialize(weight: Var<'_>) -> Result<Var<'_>> {
    let g = weight.builder();
    let mut source = weight;
    while matches!(source.op(), Op::View(_)) {
        source = source.inputs()[0];
    }
    let is_view = matches!(weight.op(), Op::View(_));
    if matches!(source.op(), Op::Constant(_)) || (is_view && weight.is_constant()) {
        return Ok(g.constant(weight.fix_value()?));
    }
    let inputs = weight.inputs().into_iter().map(materialize).collect::<Result<Vec<_>>>()?;
    g.node(weight.op(), &inputs, weight.dtype(), weight.shape())
}
