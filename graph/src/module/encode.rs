//! From graphs to the stored form.

use std::collections::HashMap;

use super::form;
use super::operators::expand_operators;
use super::tensors::Tensors;
use super::words::{Named, literal};
use crate::ir::ControlKind;
use crate::size::{Guard, SizeExpr};
use crate::{
    Algorithm, Dim, Error, Graph, Instr, Node, Op, Origin, Port, Program, Result, Size, Source, Tensor, View,
    WeightFormat, Window,
};

impl form::TensorType {
    /// That of `tensor`.
    pub(super) fn of(tensor: &Tensor) -> Result<Self> {
        Ok(Self { dtype: tensor.dtype().word()?, shape: tensor.shape().to_vec() })
    }
}

impl form::Function {
    /// Stores the [variants](Source::variants) of `source` as they are, and adds their tensors to `tensors`.
    pub(super) fn encode(source: &dyn Source, tensors: &mut Tensors) -> Result<Self> {
        let variants = source.variants()?.iter().map(|graph| encode(graph, tensors)).collect::<Result<Vec<_>>>()?;
        if variants.is_empty() {
            return Err(Error::NeedsExample);
        }
        let signature = source.signature();
        let mut ports = |ports: &[Port]| ports.iter().map(|own| port(own, tensors)).collect::<Result<Vec<_>>>();
        let general = source.graph(None).is_ok();
        Ok(Self { inputs: ports(&signature.inputs)?, outputs: ports(&signature.outputs)?, general, variants })
    }
}

fn port(port: &Port, tensors: &mut Tensors) -> Result<form::Port> {
    let dim = |dim: &Dim| match dim {
        Dim::Fixed(size) => form::Dim::Fixed(*size),
        Dim::Free(label) => form::Dim::Free(label.clone()),
    };
    Ok(form::Port {
        name: port.name.clone(),
        dtype: port.dtype.map(Named::word).transpose()?,
        shape: port.shape.as_ref().map(|shape| shape.iter().map(dim).collect()),
        optional: port.optional,
        sequence: port.sequence,
        keys: port.keys.as_ref().map(|keys| tensors.position(keys)),
    })
}

fn encode(graph: &Graph, tensors: &mut Tensors) -> Result<form::Graph> {
    let graph = &expand_operators(graph)?;
    let stored = form::Graph { symbols: vec![String::new(); graph.symbols], ..form::Graph::default() };
    let mut encoder = Encoder { graph, stored, tensors, sizes: HashMap::new(), origins: HashMap::new() };
    let nodes = graph.nodes().map(|node| encoder.node(node)).collect::<Result<_>>()?;
    let guards = graph.guards.iter().map(|guard| encoder.guard(guard)).collect::<Result<_>>()?;
    let outputs = graph.outputs().map(|(name, node)| (name.into(), node.index())).collect();
    Ok(form::Graph { nodes, guards, outputs, ..encoder.stored })
}

struct Encoder<'a> {
    graph: &'a Graph,
    /// Its tables fill as nodes and guards refer to them.
    stored: form::Graph,
    tensors: &'a mut Tensors,
    sizes: HashMap<Size, form::SizeId>,
    origins: HashMap<Origin, form::OriginId>,
}

impl Encoder<'_> {
    fn node(&mut self, node: Node<'_>) -> Result<form::Node> {
        // The bounds of attention's keys follow from its mask, and a backend works them out again.
        let hints = if matches!(node.op(), Op::Attention { has_key_bounds: true, .. }) { 2 } else { 0 };
        Ok(form::Node {
            op: self.op(node)?,
            inputs: node.inputs().take(node.inputs().len() - hints).map(Node::index).collect(),
            dtype: node.dtype().word()?,
            shape: self.shape(node.shape()),
            origins: node.origins().iter().map(|origin| self.origin(origin)).collect(),
            assertion: node.origins()[0].assertion().map(Into::into),
        })
    }

    fn op(&mut self, node: Node<'_>) -> Result<form::Op> {
        Ok(match node.op() {
            Op::Input => {
                let input = self.graph.input_at(node.value());
                let input = input.ok_or_else(|| Error::Invalid("an input has no name".into()))?;
                let pinned = input.pinned.as_ref().map(|tensor| self.tensors.position(tensor));
                form::Op::Input { name: input.name.clone(), declared: self.shape(&input.declared), pinned }
            }
            Op::Constant(tensor) => form::Op::Constant(self.tensors.position(tensor)),
            Op::Map(program) => form::Op::Map { steps: self.steps(program)?, result: program.outputs()[0].index() },
            Op::View(View::Reshape) => form::Op::Reshape,
            Op::View(View::Broadcast) => form::Op::Broadcast,
            Op::View(View::Permute(order)) => form::Op::Permute(order.clone()),
            Op::View(View::Slice { axis, start, step }) => {
                form::Op::Slice { axis: *axis, start: self.size(start), step: *step }
            }
            Op::Pad { before, value } => form::Op::Pad { before: self.shape(before), value: literal(*value) },
            &Op::Concat { axis } => form::Op::Concat { axis },
            Op::Reduce { op, axes } => form::Op::Reduce { op: op.word()?, axes: axes.clone() },
            Op::Scan(op) => form::Op::Scan(op.word()?),
            &Op::Sort { descending } => form::Op::Sort { descending },
            &Op::Gather { axis } => form::Op::Gather { axis },
            &Op::Scatter { axis, combine } => {
                form::Op::Scatter { axis, combine: combine.map(Named::word).transpose()? }
            }
            Op::MatMul => form::Op::Matmul,
            Op::Conv { windows, groups } => form::Op::Conv { windows: self.windows(windows), groups: *groups },
            Op::Pool { op, windows } => form::Op::Pool { op: op.word()?, windows: self.windows(windows) },
            Op::Softmax => form::Op::Softmax,
            &Op::Norm { centered, epsilon } => form::Op::Norm { centered, epsilon: literal(epsilon) },
            &Op::QuantizedMatMul { format, experts, may_round } => match format {
                WeightFormat::Planar { bits, block } => form::Op::PackedMatmul { bits, block, experts, may_round },
                WeightFormat::Blocks(format) => {
                    form::Op::BlockMatmul { format: Some(format.name.into()), experts, may_round }
                }
                WeightFormat::Floats => form::Op::BlockMatmul { format: None, experts, may_round },
            },
            Op::Attention { has_slots: true, .. } | Op::GroupNorm { .. } => {
                return Err(Error::Unsupported("a backend's own form of an operation cannot be stored".into()));
            }
            Op::Attention { scores, safe_softmax, .. } => form::Op::Attention {
                steps: self.steps(scores)?,
                result: scores.outputs()[0].index(),
                guarded: *safe_softmax,
            },
            Op::Formula { program, tables } => {
                form::Op::Formula { steps: self.steps(program)?, result: program.outputs()[0].index(), tables: *tables }
            }
            Op::Algorithm(algorithm) => form::Op::Algorithm(self.algorithm(algorithm)?),
            Op::Text(op) => form::Op::Text(super::text::encode(op)),
            Op::Custom(operator) => return Err(Error::Unsupported(format!("{operator:?} cannot be stored"))),
            Op::BindDim(symbol) => form::Op::Measure(self.size(symbol)),
            Op::Control(control) => self.control(control.kind())?,
            Op::TupleElement { index, shape } => form::Op::Result { index: *index, shape: self.shape(shape) },
        })
    }

    fn algorithm(&mut self, algorithm: &Algorithm) -> Result<form::Algorithm> {
        Ok(match *algorithm {
            Algorithm::TopK { descending } => form::Algorithm::TopK { descending },
            Algorithm::Compact => form::Algorithm::Compact,
            Algorithm::FirstOccurrence => form::Algorithm::FirstOccurrence,
            Algorithm::NonMaxSuppression => form::Algorithm::NonMaxSuppression,
            Algorithm::Determinant => form::Algorithm::Determinant,
            Algorithm::LogSoftmax => form::Algorithm::LogSoftmax,
            Algorithm::Inverse => form::Algorithm::Inverse,
            Algorithm::Scan { op, axis } => form::Algorithm::Scan { op: op.word()?, axis },
            Algorithm::Pool { op, axis, ref window } => {
                form::Algorithm::Pool { op: op.word()?, axis, window: self.window(window) }
            }
            Algorithm::ArgMaxPool { ref windows } => form::Algorithm::ArgMaxPool { windows: self.windows(windows) },
            Algorithm::GatherElements { axis } => form::Algorithm::GatherElements { axis },
            Algorithm::Interpolate { op, axis } => form::Algorithm::Interpolate { op: op.word()?, axis },
            Algorithm::Recurrent(cell) => form::Algorithm::Recurrent(cell.word()?),
            Algorithm::TreeEnsemble { combine, depth } => {
                form::Algorithm::TreeEnsemble { combine: combine.word()?, depth }
            }
        })
    }

    fn control(&mut self, kind: &ControlKind) -> Result<form::Op> {
        let mut function = |body: &dyn Source| form::Function::encode(body, self.tensors);
        Ok(match kind {
            ControlKind::Branch([then, otherwise]) => form::Op::If(Box::new([function(then)?, function(otherwise)?])),
            ControlKind::Loop { body, carried, empty } => form::Op::Loop {
                body: Box::new(function(body)?),
                carried: *carried,
                empty: empty.iter().map(|tensor| self.tensors.position(tensor)).collect(),
            },
        })
    }

    fn steps(&mut self, program: &Program) -> Result<Vec<(form::Instr, form::Word)>> {
        program.instrs().map(|(instr, dtype)| Ok((self.step(instr)?, dtype.word()?))).collect()
    }

    fn step(&mut self, instr: &Instr) -> Result<form::Instr> {
        Ok(match *instr {
            Instr::Operand(position) => form::Instr::Operand(position),
            Instr::Produced => form::Instr::Produced,
            Instr::Const(value) => form::Instr::Const(literal(value)),
            Instr::Index(axis) => form::Instr::Index(axis),
            Instr::Size(ref size) => form::Instr::Size(self.size(size)),
            Instr::Cast(a) => form::Instr::Cast(a.index()),
            Instr::Unary(op, a) => form::Instr::Unary(op.word()?, a.index()),
            Instr::Binary(op, a, b) => form::Instr::Binary(op.word()?, a.index(), b.index()),
            Instr::Select(a, b, c) => form::Instr::Select(a.index(), b.index(), c.index()),
            Instr::Load { table, index } => form::Instr::Load { table, index: index.index() },
            Instr::Counter(level) => form::Instr::Counter(level),
            Instr::Sum { level, ref count, term } => {
                form::Instr::Sum { level, count: self.size(count), term: term.index() }
            }
        })
    }

    fn windows(&mut self, windows: &[Window]) -> Vec<form::Window> {
        windows.iter().map(|window| self.window(window)).collect()
    }

    fn window(&mut self, &Window { size, stride, dilation, ref before, ref after }: &Window) -> form::Window {
        form::Window { size, stride, dilation, before: self.size(before), after: self.size(after) }
    }

    fn guard(&mut self, Guard { left, relation, right, origin }: &Guard) -> Result<form::Guard> {
        let origin = origin.as_ref().map(|origin| self.origin(origin));
        Ok(form::Guard { left: self.size(left), relation: relation.word()?, right: self.size(right), origin })
    }

    fn origin(&mut self, origin: &Origin) -> form::OriginId {
        *self.origins.entry(origin.clone()).or_insert_with(|| {
            self.stored.origins.push((origin.name().into(), origin.operator().into()));
            self.stored.origins.len() - 1
        })
    }

    fn shape(&mut self, shape: &[Size]) -> Vec<form::SizeId> {
        shape.iter().map(|size| self.size(size)).collect()
    }

    fn size(&mut self, size: &Size) -> form::SizeId {
        if let Some(&known) = self.sizes.get(size) {
            return known;
        }
        let entry = match size.parts() {
            SizeExpr::Known(value) => form::Size::Known(value),
            SizeExpr::Symbol(name) => {
                let id = size.as_symbol().map_or(usize::MAX, |symbol| symbol.id);
                // A symbol of another builder stays without a name, and decoding refuses it.
                if let Some(stored) = self.stored.symbols.get_mut(id) {
                    *stored = name;
                }
                form::Size::Symbol(id)
            }
            SizeExpr::Div(a, b) => form::Size::Div(self.size(&a), self.size(&b)),
            SizeExpr::Min(a, b) => form::Size::Min(self.size(&a), self.size(&b)),
            SizeExpr::Max(a, b) => form::Size::Max(self.size(&a), self.size(&b)),
            SizeExpr::Sum(terms) => form::Size::Sum(terms.iter().map(|term| (term.0, self.shape(&term.1))).collect()),
        };
        self.stored.sizes.push(entry);
        self.sizes.insert(size.clone(), self.stored.sizes.len() - 1);
        self.stored.sizes.len() - 1
    }
}
