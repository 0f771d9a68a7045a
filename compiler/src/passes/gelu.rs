//! Recognises GELU as `x/2` times a gate, however the factors are grouped and the gate's argument is written.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use ferrule_graph::rewrite::replace;
use ferrule_graph::{BinaryOp, DType, Graph, Node, Result, UnaryOp};

use super::pattern::{Term, binary, commuted, unary};

/// The coefficients of a polynomial, lowest power first.
type Cubic = [f64; 4];

const SLOPE: f64 = FRAC_1_SQRT_2 * FRAC_2_SQRT_PI;

/// How deep a formula is followed.
const MAX_DEPTH: usize = 6;

struct Gelu<'g> {
    input: Node<'g>,
    op: UnaryOp,
    gate: Node<'g>,
}

pub(super) fn recognize(graph: &Graph) -> Result<Graph> {
    replace(graph, gelu, |new, node, gelu| {
        new.set_origins(&[gelu.gate, node]);
        new.var(gelu.input).unary(gelu.op)
    })
}

fn gelu(node: Node<'_>) -> Option<Gelu<'_>> {
    binary(node, BinaryOp::Mul).or_else(|| binary(node, BinaryOp::Div))?;
    let mut near = node.inputs().flat_map(|input| [input].into_iter().chain(input.inputs()));
    near.find_map(|x| {
        let mut factors = Vec::new();
        if x.ty() != node.ty() {
            return None;
        }
        let scale = product(Term::Node(node), x, 2, &mut factors);
        let other = match factors[..] {
            [a, other] | [other, a] if a == x => other,
            _ => return None,
        };
        let gate = gate(other)?;
        // Constants were rounded to the type, and exporters write them with few digits.
        let tolerance = match node.dtype() {
            DType::F64 => 1e-14,
            DType::F32 => 1e-5,
            _ => 4e-3,
        };
        let is_near = |(got, wanted): (f64, f64)| (got - wanted).abs() <= tolerance * wanted;
        let got = polynomial(Term::Node(gate.argument), x, MAX_DEPTH)?.into_iter().chain([scale]);
        let wanted = [0.0, gate.linear, 0.0, gate.cubic, gate.scale];
        got.zip(wanted).all(is_near).then_some(Gelu { input: x, op: gate.form, gate: gate.function })
    })
}

/// The factor by which GELU multiplies `x`.
struct Gate<'g> {
    /// The exact form of GELU, or its approximation by tanh.
    form: UnaryOp,
    /// The node of the erf, tanh or sigmoid, and its operand.
    function: Node<'g>,
    argument: Node<'g>,
    /// The number that must stand beside the gate.
    scale: f64,
    /// The coefficients of `x` and of `x³` that the argument must have.
    linear: f64,
    cubic: f64,
}

fn gate<'g>(node: Node<'g>) -> Option<Gate<'g>> {
    let approximate = |function: Node<'g>, argument: Node<'g>, scale: f64, linear: f64| Gate {
        form: UnaryOp::GeluTanh,
        function,
        argument,
        scale,
        linear,
        cubic: 0.044715 * linear,
    };
    if let Some(argument) = unary(node, UnaryOp::Sigmoid) {
        return Some(approximate(node, argument, 1.0, 2.0 * SLOPE));
    }
    let function =
        commuted(node, BinaryOp::Add, |function, one| if one.number()? == 1.0 { function.node() } else { None })?;
    if let Some(argument) = unary(function, UnaryOp::Erf) {
        return Some(Gate { form: UnaryOp::Gelu, function, argument, scale: 0.5, linear: FRAC_1_SQRT_2, cubic: 0.0 });
    }
    Some(approximate(function, unary(function, UnaryOp::Tanh)?, 0.5, SLOPE))
}

/// The product of the numbers in a product. Its other factors, of which `x` is one, are added to `factors`.
fn product<'g>(term: Term<'g>, x: Node<'g>, depth: usize, factors: &mut Vec<Node<'g>>) -> f64 {
    let node = match term {
        Term::Number(number) => return number,
        Term::Node(node) => node,
    };
    match (binary(node, BinaryOp::Mul), binary(node, BinaryOp::Div)) {
        _ if node == x || depth == 0 => {}
        (Some((a, b)), _) => return product(a, x, depth - 1, factors) * product(b, x, depth - 1, factors),
        (_, Some((a, Term::Number(divisor)))) => return product(a, x, depth - 1, factors) / divisor,
        _ => {}
    }
    factors.push(node);
    1.0
}

fn polynomial<'g>(term: Term<'g>, x: Node<'g>, depth: usize) -> Option<Cubic> {
    let node = match term {
        Term::Number(number) => return Some([number, 0.0, 0.0, 0.0]),
        Term::Node(node) if node == x => return Some([0.0, 1.0, 0.0, 0.0]),
        Term::Node(node) => node,
    };
    let inner = |term| polynomial(term, x, depth.checked_sub(1)?);
    if let Some((a, b)) = binary(node, BinaryOp::Add) {
        let a = inner(a)?;
        let b = inner(b)?;
        return Some(std::array::from_fn(|power| a[power] + b[power]));
    }
    if let Some((a, Term::Number(divisor))) = binary(node, BinaryOp::Div) {
        return Some(inner(a)?.map(|coefficient| coefficient / divisor));
    }
    let (a, b) = binary(node, BinaryOp::Mul)?;
    let a = inner(a)?;
    let b = inner(b)?;
    let degree = |cubic: Cubic| cubic.iter().rposition(|&coefficient| coefficient != 0.0).unwrap_or(0);
    (degree(a) + degree(b) < 4).then(|| std::array::from_fn(|power| (0..=power).map(|i| a[i] * b[power - i]).sum()))
}
