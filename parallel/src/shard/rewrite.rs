//! Builds one rank's graph from the mode of each node.

use std::collections::HashMap;

use ferrule_runtime::graph::{Builder, Error, Graph, Node, Op, Result, Shape, Size, Var, View};

use super::{Mode, Shard, fixed, rules};

/// What ranks do together between two pieces of their graphs. Exchange `k` takes a graph's output `k`, and gives the
/// `k`th of the inputs that follow the original ones.
#[derive(Clone)]
pub(crate) enum Exchange {
    Sum,
    /// Joins the shares of a value of this shape.
    Gather(Shard, Shape<Size>),
}

/// A rank's first unit and their number, from the number of all units.
type Run<'a> = &'a dyn Fn(&Size) -> [Size; 2];

pub(super) struct Rewrite<'g> {
    g: &'g Builder,
    modes: &'g [Mode],
    run: Run<'g>,
    is_fixed: Vec<bool>,
    /// What there is so far of each node: a share, or all of it.
    built: HashMap<(usize, Option<Shard>), Var<'g>>,
    pub(super) exchanges: Vec<Exchange>,
}

impl<'g> Rewrite<'g> {
    /// Builds all nodes, but no output.
    pub(super) fn new(g: &'g Builder, graph: &Graph, modes: &'g [Mode], run: Run<'g>) -> Result<Self> {
        let mut this = Self { g, modes, run, is_fixed: fixed(graph), built: HashMap::new(), exchanges: Vec::new() };
        for (name, node) in graph.inputs() {
            let shard = this.own_shard(node);
            let input = g.input(name, node.dtype(), this.shape(node, shard.as_ref()))?;
            this.built.insert((node.index(), shard), input);
        }
        for node in graph.nodes().filter(|node| *node.op() != Op::Input) {
            if !this.is_fixed[node.index()] {
                let var = this.build(node, &modes[node.index()])?;
                this.built.insert((node.index(), this.own_shard(node)), var);
            }
        }
        Ok(this)
    }

    fn own_shard(&self, node: Node<'_>) -> Option<Shard> {
        if let Mode::Share(shard) = &self.modes[node.index()] { Some(shard.clone()) } else { None }
    }

    fn len(&self, shard: &Shard) -> Size {
        let [_, len] = (self.run)(&shard.units);
        len
    }

    fn shape(&self, node: Node<'_>, shard: Option<&Shard>) -> Shape<Size> {
        shard.map_or_else(|| node.shape().clone(), |shard| shard.shape(node.shape(), &self.len(shard)))
    }

    /// A share of a node that has been built, or all of it.
    pub(super) fn get(&mut self, node: Node<'_>, wanted: Option<Shard>) -> Result<Var<'g>> {
        let key = (node.index(), wanted);
        if let Some(&var) = self.built.get(&key) {
            return Ok(var);
        }
        let mode = key.1.clone().map_or(Mode::Whole, Mode::Share);
        let var = match (&key.1, self.own_shard(node)) {
            _ if self.is_fixed[node.index()] && mode.needs(node).is_some() => self.build(node, &mode)?,
            (Some(shard), _) => self.get(node, None).and_then(|whole| self.cut(whole, shard))?,
            (None, own) => {
                let own = own.expect("a node that is not there whole has a share");
                let share = self.built[&(node.index(), Some(own.clone()))];
                self.exchange(Exchange::Gather(own, node.shape().clone()), share, node)?
            }
        };
        self.built.insert(key, var);
        Ok(var)
    }

    fn build(&mut self, node: Node<'_>, mode: &Mode) -> Result<Var<'g>> {
        let needs = mode.needs(node).expect("a node is given only a mode that it can run in");
        // A rank without units still asks for its inputs, since all must make the same exchanges.
        let mut inputs = Vec::new();
        for (input, need) in node.inputs().zip(needs) {
            inputs.push(self.get(input, need)?);
        }
        self.g.set_origins(node.origins());
        let (op, shape) = match mode {
            Mode::Share(shard) => (rules::operation(node, shard, &self.len(shard)), self.shape(node, Some(shard))),
            _ => (Some(node.op().clone()), node.shape().clone()),
        };
        let var = match (mode, op) {
            (Mode::Share(shard) | Mode::Term(shard), _) if self.len(shard) == 0 => {
                self.g.full(node.dtype(), shape, 0)?
            }
            (_, Some(op)) => {
                if let Op::QuantizedMatMul { .. } = op {
                    for weights in inputs[1..].iter_mut() {
                        stored(*weights).map(|own| *weights = own)?;
                    }
                }
                self.g.node(op, &inputs, node.dtype(), shape)?
            }
            (_, None) => return Err(Error::Unsupported("its groups cannot vary".into()).at(&node.origins()[0])),
        };
        if let Mode::Term(_) = mode { self.exchange(Exchange::Sum, var, node) } else { Ok(var) }
    }

    /// A share as views of the whole.
    fn cut(&self, whole: Var<'g>, shard: &Shard) -> Result<Var<'g>> {
        let shape = whole.shape();
        let [start, len] = (self.run)(&shard.units);
        let axis = shard.axis;
        let inner = shard.inner(&shape).expect("a shard is given only to values that it fits");
        let view = |x: Var<'g>, view: View, shape| self.g.node(Op::View(view), &[x], x.dtype(), shape);
        let with_outer = |run: Size| [&shape[..axis], &[shard.outer.clone(), run], &shape[axis + 1..]].concat().into();
        let own = shard.shape(&shape, &len);
        let slice = |axis| View::Slice { axis, start: &start * &inner, step: 1 };
        if len == 0 {
            self.g.full(whole.dtype(), own, 0)
        } else if shard.outer == 1 {
            view(whole, slice(axis), own)
        } else {
            let spread = view(whole, View::Reshape, with_outer(&shard.units * &inner))?;
            view(view(spread, slice(axis + 1), with_outer(&len * &inner))?, View::Reshape, own)
        }
    }

    fn exchange(&mut self, exchange: Exchange, operand: Var<'g>, node: Node<'_>) -> Result<Var<'g>> {
        let name = format!("exchange {}", self.exchanges.len());
        self.exchanges.push(exchange);
        self.g.output(&name, operand)?;
        self.g.input(&name, node.dtype(), node.shape())
    }
}

/// A view of a constant as a constant of its own, which is what kernels for packed weights take.
fn stored(var: Var<'_>) -> Result<Var<'_>> {
    Ok(if var.is_constant() { var.builder().constant(var.fix_value()?) } else { var })
}
