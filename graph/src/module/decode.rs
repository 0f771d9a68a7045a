//! From the stored form to graphs. Every position is looked up, and [`validate`] then checks what the nodes mean.

use std::sync::Arc;

use super::form;
use super::variants::StoredFunction;
use super::words::{Named, parse};
use crate::error::ensure;
use crate::ir::{ControlKind, Input, NodeData};
use crate::size::{Guard, Relation, Symbol};
use crate::validate::validate;
use crate::{
    Algorithm, BlockFormat, Control, DType, Dim, Error, Graph, Instr, Op, Origin, Port, Program, Result, Shape,
    Signature, Size, Source, Tensor, Type, Value, View, WeightFormat, Window, limits,
};

impl form::TensorType {
    /// The element type.
    pub(super) fn dtype(&self) -> Result<DType> {
        DType::named(&self.dtype)
    }

    /// The shape.
    pub(super) fn shape(&self) -> Shape {
        self.shape[..].into()
    }
}

impl form::Function {
    /// A source that has the stored variants and no others. It is an error if one of them is not a sound graph.
    pub(super) fn decode(&self, tensors: &[Tensor]) -> Result<Arc<dyn Source>> {
        ensure!(!self.variants.is_empty(), "a function has no variant");
        let ports = |ports: &[form::Port]| ports.iter().map(|own| port(own, tensors)).collect::<Result<Vec<_>>>();
        Ok(Arc::new(StoredFunction {
            signature: Signature::new(ports(&self.inputs)?, ports(&self.outputs)?),
            has_general: self.general,
            variants: self.variants.iter().map(|graph| validate(decode(graph, tensors)?)).collect::<Result<_>>()?,
        }))
    }
}

fn port(port: &form::Port, tensors: &[Tensor]) -> Result<Port> {
    let dim = |dim: &form::Dim| match dim {
        form::Dim::Fixed(size) => Dim::Fixed(*size),
        form::Dim::Free(label) => Dim::Free(label.clone()),
    };
    let dtype = port.dtype.as_deref().map(DType::named).transpose()?;
    let shape = port.shape.as_ref();
    let required = Port::new(&port.name, dtype, shape.map(|shape| shape.iter().map(dim).collect()));
    let keys = match port.keys {
        Some(id) => Some(look_up(tensors, id, "tensor")?.detached()?),
        None => None,
    };
    Ok(Port { optional: port.optional, sequence: port.sequence, keys, ..required })
}

fn look_up<T: Clone>(table: &[T], position: usize, what: &str) -> Result<T> {
    table.get(position).cloned().ok_or_else(|| Error::Invalid(format!("there is no {what} {position}")))
}

fn decode(stored: &form::Graph, tensors: &[Tensor]) -> Result<Graph> {
    if stored.nodes.len() > limits::MAX_NODES {
        return Err(limits::exceeded("a graph", limits::MAX_NODES, "nodes"));
    }
    let origins = stored.origins.iter().map(|(name, operator)| Origin::new(name, operator)).collect();
    let graph = Graph { symbols: stored.symbols.len(), ..Graph::default() };
    let mut decoder = Decoder { graph, sizes: sizes(stored)?, origins, tensors };
    for (index, node) in stored.nodes.iter().enumerate() {
        decoder.add_node(node).map_err(|error| Error::Invalid(format!("%{index}: {error}")))?;
    }
    let guards = stored.guards.iter().map(|guard| decoder.guard(guard)).collect::<Result<_>>()?;
    let output = |(name, node): &(String, usize)| Ok((name.clone(), decoder.value(*node)?));
    let outputs = stored.outputs.iter().map(output).collect::<Result<_>>()?;
    Ok(Graph { guards, outputs, ..decoder.graph })
}

/// Works each size out with today's arithmetic, which brings it into today's canonical form.
///
/// Sizes refer to each other, so without the limits a few entries could describe one that fills the stack or the
/// memory.
fn sizes(stored: &form::Graph) -> Result<Vec<Size>> {
    let mut table: Vec<Size> = Vec::new();
    let bounded = |size: Size| limits::check_size(&size).map(|()| size);
    for entry in &stored.sizes {
        let earlier = |id: usize| look_up(&table, id, "earlier size");
        let size = match *entry {
            form::Size::Known(value) => value.into(),
            form::Size::Symbol(id) => Size::of_symbol(Symbol::new(id, &look_up(&stored.symbols, id, "symbol")?)),
            form::Size::Div(a, b) => earlier(a)? / earlier(b)?,
            form::Size::Min(a, b) => earlier(a)?.min(earlier(b)?),
            form::Size::Max(a, b) => earlier(a)?.max(earlier(b)?),
            form::Size::Sum(ref terms) => terms.iter().try_fold(Size::ZERO, |sum, (coefficient, factors)| {
                let product = factors.iter().try_fold(Size::ONE, |product, &id| bounded(product * earlier(id)?));
                bounded(sum + product? * coefficient)
            })?,
        };
        table.push(bounded(size)?);
    }
    Ok(table)
}

struct Decoder<'a> {
    /// With the nodes so far.
    graph: Graph,
    sizes: Vec<Size>,
    origins: Vec<Origin>,
    tensors: &'a [Tensor],
}

impl Decoder<'_> {
    fn add_node(&mut self, node: &form::Node) -> Result<()> {
        ensure!(!node.origins.is_empty(), "it has no origin");
        let ty = Type::new(DType::named(&node.dtype)?, self.shape(&node.shape)?);
        if let form::Op::Input { name, declared, pinned } = &node.op {
            let declared = self.shape(declared)?;
            let pinned = match pinned {
                Some(id) => Some(self.tensor(*id)?.detached()?),
                None => None,
            };
            self.graph.inputs.push(Input { name: name.clone(), value: Value(self.graph.len()), declared, pinned });
        }
        let op = self.op(&node.op, ty.dtype)?;
        let inputs = node.inputs.iter().map(|&input| self.value(input)).collect::<Result<_>>()?;
        let origins = node.origins.iter().map(|&id| look_up(&self.origins, id, "origin")).collect::<Result<_>>()?;
        let mut data = NodeData { op, inputs, ty, origins };
        if let Some(message) = &node.assertion {
            data.origins[0] = data.origins[0].asserting(message);
        }
        self.graph.nodes.push(data);
        Ok(())
    }

    fn op(&self, op: &form::Op, dtype: DType) -> Result<Op> {
        Ok(match op {
            form::Op::Input { .. } => Op::Input,
            form::Op::Constant(id) => Op::Constant(self.tensor(*id)?),
            form::Op::Map { steps, result } => Op::Map(self.program(steps, *result)?),
            form::Op::Reshape => Op::View(View::Reshape),
            form::Op::Broadcast => Op::View(View::Broadcast),
            form::Op::Permute(order) => Op::View(View::Permute(order.clone())),
            &form::Op::Slice { axis, start, step } => Op::View(View::Slice { axis, start: self.size(start)?, step }),
            form::Op::Pad { before, value } => {
                Op::Pad { before: self.shape(before)?.to_vec(), value: parse(value, dtype)? }
            }
            &form::Op::Concat { axis } => Op::Concat { axis },
            form::Op::Reduce { op, axes } => Op::Reduce { op: Named::named(op)?, axes: axes.clone() },
            form::Op::Scan(op) => Op::Scan(Named::named(op)?),
            &form::Op::Sort { descending } => Op::Sort { descending },
            &form::Op::Gather { axis } => Op::Gather { axis },
            form::Op::Scatter { axis, combine } => {
                Op::Scatter { axis: *axis, combine: combine.as_deref().map(Named::named).transpose()? }
            }
            form::Op::Matmul => Op::MatMul,
            form::Op::Conv { windows, groups } => Op::Conv { windows: self.windows(windows)?, groups: *groups },
            form::Op::Pool { op, windows } => Op::Pool { op: Named::named(op)?, windows: self.windows(windows)? },
            form::Op::Softmax => Op::Softmax,
            form::Op::Norm { centered, epsilon } => {
                Op::Norm { centered: *centered, epsilon: parse(epsilon, DType::F64)? }
            }
            &form::Op::PackedMatmul { bits, block, experts, may_round } => {
                Op::QuantizedMatMul { format: WeightFormat::Planar { bits, block }, experts, may_round }
            }
            form::Op::BlockMatmul { format, experts, may_round } => {
                let format = match format {
                    Some(name) => WeightFormat::Blocks(
                        BlockFormat::named(name).ok_or_else(|| Error::Invalid(format!("{name:?} is unknown")))?,
                    ),
                    None => WeightFormat::Floats,
                };
                Op::QuantizedMatMul { format, experts: *experts, may_round: *may_round }
            }
            form::Op::Attention { steps, result, guarded } => Op::Attention {
                scores: self.program(steps, *result)?,
                safe_softmax: *guarded,
                has_key_bounds: false,
                has_slots: false,
            },
            form::Op::Formula { steps, result, tables } => {
                Op::Formula { program: self.program(steps, *result)?, tables: *tables }
            }
            form::Op::Algorithm(algorithm) => Op::Algorithm(self.algorithm(algorithm)?),
            form::Op::Text(op) => Op::Text(super::text::decode(op)?),
            form::Op::Measure(symbol) => Op::BindDim(self.size(*symbol)?),
            form::Op::If(bodies) => {
                Op::Control(Control::new(ControlKind::Branch([self.body(&bodies[0])?, self.body(&bodies[1])?])))
            }
            form::Op::Loop { body, carried, empty } => {
                let empty = empty.iter().map(|&id| self.tensor(id)).collect::<Result<_>>()?;
                Op::Control(Control::new(ControlKind::Loop { body: self.body(body)?, carried: *carried, empty }))
            }
            form::Op::Result { index, shape } => Op::TupleElement { index: *index, shape: self.shape(shape)? },
        })
    }

    fn algorithm(&self, algorithm: &form::Algorithm) -> Result<Algorithm> {
        Ok(match *algorithm {
            form::Algorithm::TopK { descending } => Algorithm::TopK { descending },
            form::Algorithm::Compact => Algorithm::Compact,
            form::Algorithm::FirstOccurrence => Algorithm::FirstOccurrence,
            form::Algorithm::NonMaxSuppression => Algorithm::NonMaxSuppression,
            form::Algorithm::Determinant => Algorithm::Determinant,
            form::Algorithm::LogSoftmax => Algorithm::LogSoftmax,
            form::Algorithm::Inverse => Algorithm::Inverse,
            form::Algorithm::Scan { ref op, axis } => Algorithm::Scan { op: Named::named(op)?, axis },
            form::Algorithm::Pool { ref op, axis, ref window } => {
                Algorithm::Pool { op: Named::named(op)?, axis, window: self.window(window)? }
            }
            form::Algorithm::ArgMaxPool { ref windows } => Algorithm::ArgMaxPool { windows: self.windows(windows)? },
            form::Algorithm::GatherElements { axis } => Algorithm::GatherElements { axis },
            form::Algorithm::Interpolate { ref op, axis } => Algorithm::Interpolate { op: Named::named(op)?, axis },
            form::Algorithm::Recurrent(ref cell) => Algorithm::Recurrent(Named::named(cell)?),
            form::Algorithm::TreeEnsemble { ref combine, depth } => {
                Algorithm::TreeEnsemble { combine: Named::named(combine)?, depth }
            }
        })
    }

    fn body(&self, body: &form::Function) -> Result<Arc<dyn Source>> {
        body.decode(self.tensors)
    }

    fn program(&self, steps: &[(form::Instr, form::Word)], result: usize) -> Result<Program> {
        let mut program = Program::default();
        let mut regs = Vec::new();
        for (step, dtype) in steps {
            let dtype = DType::named(dtype)?;
            let reg = |position: &usize| look_up(&regs, *position, "earlier step");
            let instr = match step {
                form::Instr::Operand(position) => Instr::Operand(*position),
                form::Instr::Produced => Instr::Produced,
                form::Instr::Const(value) => Instr::Const(parse(value, dtype)?),
                form::Instr::Index(axis) => Instr::Index(*axis),
                form::Instr::Size(size) => Instr::Size(self.size(*size)?),
                form::Instr::Cast(a) => Instr::Cast(reg(a)?),
                form::Instr::Unary(op, a) => Instr::Unary(Named::named(op)?, reg(a)?),
                form::Instr::Binary(op, a, b) => Instr::Binary(Named::named(op)?, reg(a)?, reg(b)?),
                form::Instr::Select(a, b, c) => Instr::Select(reg(a)?, reg(b)?, reg(c)?),
                form::Instr::Load { table, index } => Instr::Load { table: *table, index: reg(index)? },
                form::Instr::Counter(level) => Instr::Counter(*level),
                form::Instr::Sum { level, count, term } => {
                    Instr::Sum { level: *level, count: self.size(*count)?, term: reg(term)? }
                }
            };
            regs.push(program.push(instr, dtype));
        }
        program.push_output(look_up(&regs, result, "step")?);
        Ok(program)
    }

    fn windows(&self, windows: &[form::Window]) -> Result<Vec<Window>> {
        windows.iter().map(|window| self.window(window)).collect()
    }

    fn window(&self, &form::Window { size, stride, dilation, before, after }: &form::Window) -> Result<Window> {
        Ok(Window { size, stride, dilation, before: self.size(before)?, after: self.size(after)? })
    }

    fn guard(&self, guard: &form::Guard) -> Result<Guard> {
        let origin = guard.origin.map(|id| look_up(&self.origins, id, "origin")).transpose()?;
        let left = self.size(guard.left)?;
        let right = self.size(guard.right)?;
        Ok(Guard { left, relation: Relation::named(&guard.relation)?, right, origin })
    }

    fn value(&self, node: usize) -> Result<Value> {
        ensure!(node < self.graph.len(), "there is no earlier node {node}");
        Ok(Value(node))
    }

    fn tensor(&self, id: form::TensorId) -> Result<Tensor> {
        look_up(self.tensors, id, "tensor")
    }

    fn size(&self, id: form::SizeId) -> Result<Size> {
        look_up(&self.sizes, id, "size")
    }

    fn shape(&self, ids: &[form::SizeId]) -> Result<Shape<Size>> {
        ids.iter().map(|&id| self.size(id)).collect()
    }
}
