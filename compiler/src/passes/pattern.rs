//! Looking at single-step maps, as the builder makes them, in order to recognise formulas.

use ferrule_graph::{BinaryOp, Graph, Instr, Node, Op, Program, ReduceOp, Reg, Result, Scalar, UnaryOp, Var};

/// Who reads each node of a graph.
pub(super) struct Readers<'g> {
    /// By the node's index. `None` stands for an output of the graph.
    readers: Vec<Vec<Option<Node<'g>>>>,
}

impl<'g> Readers<'g> {
    pub(super) fn of(graph: &'g Graph) -> Self {
        let mut readers = vec![Vec::new(); graph.len()];
        for node in graph.nodes() {
            for input in node.inputs() {
                readers[input.index()].push(Some(node));
            }
        }
        for (_, node) in graph.outputs() {
            readers[node.index()].push(None);
        }
        Self { readers }
    }

    pub(super) fn count(&self, node: Node<'_>) -> usize {
        self.readers[node.index()].len()
    }

    pub(super) fn nodes(&self, node: Node<'_>) -> impl Iterator<Item = Node<'g>> {
        self.readers[node.index()].iter().flatten().copied()
    }

    /// The node that reads `node`, if nothing else does.
    pub(super) fn only(&self, node: Node<'_>) -> Option<Node<'g>> {
        if let [reader] = self.readers[node.index()][..] { reader } else { None }
    }
}

/// An operand of a map.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Term<'g> {
    Node(Node<'g>),
    Number(f64),
}

impl<'g> Term<'g> {
    pub(super) fn node(self) -> Option<Node<'g>> {
        if let Self::Node(node) = self { Some(node) } else { None }
    }

    pub(super) fn number(self) -> Option<f64> {
        if let Self::Number(number) = self { Some(number) } else { None }
    }
}

/// The last instruction of a map, and a way to look at its operands.
fn step<'g>(node: Node<'g>) -> Option<(&'g Instr, impl Fn(Reg) -> Option<Term<'g>>)> {
    let Op::Map(program) = node.op() else { return None };
    let term = move |reg: Reg| match program.instr(reg) {
        Instr::Operand(i) => Some(Term::Node(node.input(*i))),
        Instr::Const(value) => Some(Term::Number(value.to_f64())),
        _ => None,
    };
    Some((program.instr(program.outputs()[0]), term))
}

/// The operand, if `node` applies `wanted`.
pub(super) fn unary(node: Node<'_>, wanted: UnaryOp) -> Option<Node<'_>> {
    match step(node)? {
        (&Instr::Unary(op, a), term) if op == wanted => term(a)?.node(),
        _ => None,
    }
}

/// The operands, if `node` applies `wanted`.
pub(super) fn binary(node: Node<'_>, wanted: BinaryOp) -> Option<(Term<'_>, Term<'_>)> {
    match step(node)? {
        (&Instr::Binary(op, a, b), term) if op == wanted => term(a).zip(term(b)),
        _ => None,
    }
}

/// The condition and the two choices, if `node` selects.
pub(super) fn select(node: Node<'_>) -> Option<[Term<'_>; 3]> {
    match step(node)? {
        (&Instr::Select(test, a, b), term) => Some([term(test)?, term(a)?, term(b)?]),
        _ => None,
    }
}

/// The first match among the two orders of the operands, if `node` applies `wanted`.
pub(super) fn commuted<'g, T>(
    node: Node<'g>,
    wanted: BinaryOp,
    matches: impl Fn(Term<'g>, Term<'g>) -> Option<T>,
) -> Option<T> {
    let (a, b) = binary(node, wanted)?;
    matches(a, b).or_else(|| matches(b, a))
}

/// Whether a map's result depends on where an element stands.
pub(super) fn has_index(program: &Program) -> bool {
    program.instrs().any(|(instr, _)| matches!(instr, Instr::Index(_)))
}

/// The operand and the axis, if `node` is a mean along one axis.
pub(super) fn mean(node: Node<'_>) -> Option<(Node<'_>, usize)> {
    match node.op() {
        Op::Reduce { op: ReduceOp::Mean, axes } if axes.len() == 1 => Some((node.input(0), axes[0])),
        _ => None,
    }
}

/// A value as views and paddings, the outermost first, of `source`.
pub(super) struct ViewChain<'g> {
    pub(super) steps: Vec<Node<'g>>,
    pub(super) source: Node<'g>,
}

impl<'g> ViewChain<'g> {
    pub(super) fn of(mut source: Node<'g>) -> Self {
        let mut steps = Vec::new();
        while matches!(source.op(), Op::View(_)) || matches!(source.op(), Op::Pad { value, .. } if value.to_i64() == 0)
        {
            steps.push(source);
            source = source.input(0);
        }
        Self { steps, source }
    }

    pub(super) fn is_padded(&self) -> bool {
        self.steps.iter().any(|step| matches!(step.op(), Op::Pad { .. }))
    }

    /// The same views and paddings of another source, padded with `filling`.
    pub(super) fn apply<'b>(&self, source: Var<'b>, filling: i64) -> Result<Var<'b>> {
        self.steps.iter().rev().try_fold(source, |var, step| {
            let op = match step.op().clone() {
                Op::Pad { before, .. } => Op::Pad { before, value: Scalar::Int(filling).cast(var.dtype()) },
                view => view,
            };
            var.builder().node(op, &[var], var.dtype(), step.shape().clone())
        })
    }
}
