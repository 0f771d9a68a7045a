//! Builds one rank's graph from the placement of each node.

use std::collections::HashMap;

use ferrule_runtime::graph::{Builder, DType, Error, Graph, Node, Op, Result, Shape, Size, Var, View};

use super::{Placement, Sharding, rules, weights_and_views};

/// A collective between two subgraphs of a rank's graph.
///
/// The operand of collective `k` is the graph's output `k`. Its result is the `k`th input after the original ones.
#[derive(Clone)]
pub(crate) enum CollectiveOp {
    /// Adds partial sums.
    AllReduce,
    /// Concatenates the shards of a value whose full shape is `shape`.
    AllGather { sharding: Sharding, shape: Shape<Size> },
}

/// The units of a sharded axis that one rank has.
#[derive(Clone)]
pub(super) struct UnitRange {
    pub(super) start: Size,
    pub(super) len: Size,
}

pub(super) struct ShardBuilder<'g> {
    g: &'g Builder,
    placements: &'g [Placement],
    /// This rank's range, given the total number of units.
    local_units: &'g dyn Fn(&Size) -> UnitRange,
    is_weight: Vec<bool>,
    /// The values so far, by node and sharding. `None` stands for the full value.
    built: HashMap<(usize, Option<Sharding>), Var<'g>>,
    pub(super) collectives: Vec<CollectiveOp>,
}

impl<'g> ShardBuilder<'g> {
    /// Builds all nodes. The caller declares the outputs.
    pub(super) fn new(
        g: &'g Builder,
        graph: &Graph,
        placements: &'g [Placement],
        local_units: &'g dyn Fn(&Size) -> UnitRange,
    ) -> Result<Self> {
        let is_weight = weights_and_views(graph);
        let mut this = Self { g, placements, local_units, is_weight, built: HashMap::new(), collectives: Vec::new() };
        for (name, node) in graph.inputs() {
            let sharding = this.sharding_of(node);
            let input = g.input(name, node.dtype(), this.local_shape(node, sharding.as_ref()))?;
            this.built.insert((node.index(), sharding), input);
        }
        for node in graph.nodes() {
            if *node.op() != Op::Input && !this.is_weight[node.index()] {
                let var = this.build(node, &placements[node.index()])?;
                this.built.insert((node.index(), this.sharding_of(node)), var);
            }
        }
        Ok(this)
    }

    fn sharding_of(&self, node: Node<'_>) -> Option<Sharding> {
        self.placements[node.index()].result_sharding().cloned()
    }

    /// The number of units that this rank has.
    fn local_len(&self, sharding: &Sharding) -> Size {
        (self.local_units)(&sharding.units).len
    }

    fn local_shape(&self, node: Node<'_>, sharding: Option<&Sharding>) -> Shape<Size> {
        match sharding {
            Some(sharding) => sharding.local_shape(node.shape(), &self.local_len(sharding)),
            None => node.shape().clone(),
        }
    }

    /// This rank's shard of a node that has been built, or its full value. Reshards it if it was built in another way.
    pub(super) fn get(&mut self, node: Node<'_>, sharding: Option<Sharding>) -> Result<Var<'g>> {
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
            self.collective(CollectiveOp::AllGather { sharding, shape: node.shape().clone() }, shard, node)?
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
                let stored = match op {
                    Op::Gather { .. } if input_shardings[0].is_some() => 0..1,
                    _ => op.weight_parts(inputs.len()),
                };
                for (position, input) in inputs.iter_mut().enumerate() {
                    if stored.contains(&position) {
                        *input = materialize(*input)?;
                    } else if is_widened && input.dtype().is_half() {
                        *input = input.cast_before_broadcast(dtype)?;
                    }
                }
                self.g.node(op, &inputs, dtype, shape)?
            }
        };
        if is_partial { self.collective(CollectiveOp::AllReduce, var, node)?.cast(node.dtype()) } else { Ok(var) }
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
        let UnitRange { start, len } = (self.local_units)(&sharding.units);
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
        let split_shape =
            |size: Size| [&shape[..axis], &[sharding.outer.clone(), size], &shape[axis + 1..]].concat().into();
        let split = self.view(full, View::Reshape, split_shape(&sharding.units * &inner))?;
        let sliced = self.view(split, View::Slice { axis: axis + 1, start, step: 1 }, split_shape(&len * &inner))?;
        self.view(sliced, View::Reshape, local_shape)
    }

    fn view(&self, x: Var<'g>, view: View, shape: Shape<Size>) -> Result<Var<'g>> {
        self.g.node(Op::View(view), &[x], x.dtype(), shape)
    }

    /// Adds a collective whose result is the full value of `node`, in the type of `operand`.
    fn collective(&mut self, op: CollectiveOp, operand: Var<'g>, node: Node<'_>) -> Result<Var<'g>> {
        let name = format!("collective {}", self.collectives.len());
        self.collectives.push(op);
        self.g.output(&name, operand)?;
        self.g.input(&name, operand.dtype(), node.shape())
    }
}

/// Turns a view of a constant into a constant of its own, which the kernels for quantised weights need. A device would also
/// keep all of a table that it reads through a view.
fn materialize(var: Var<'_>) -> Result<Var<'_>> {
    Ok(if var.is_constant() { var.builder().constant(var.fix_value()?) } else { var })
}
