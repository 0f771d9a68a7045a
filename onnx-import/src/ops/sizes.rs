//! Symbolic shape arithmetic: applies operators to tensors of symbolic sizes at import, so that a model's computations
//! on shapes leave no node behind.
//!
//! Each rule may decline, and the operator then runs on tensors as usual.

use std::rc::Rc;

use ferrule_graph::tensor_core::Layout;
use ferrule_graph::{Builder, DType, Result, Shape, Size, Tensor};

use super::Lowering;
use crate::lower::{Call, Sizes, Value};

/// Longer expressions are left to tensors, so that repeated arithmetic stays far within the limit on them.
const MAX_COMPLEXITY: usize = 500;

/// How an operator applies to symbolic sizes.
#[derive(Clone, Copy)]
pub(super) enum Tracking {
    /// The operator only rearranges the elements of its first input. Quantised ones stay so, too.
    Moves,
    /// The operator only rearranges the elements of all its inputs.
    Joins,
    /// Each element comes from the broadcast inputs' elements. The type is that of the last input.
    Computes(Rule),
    /// Like `Computes`, with a `Bool` result.
    Tests(Rule),
    /// The operator looks at its first input as a whole.
    Whole(fn(&Call<'_, '_>, &Sizes) -> Result<Option<Sizes>>),
}

pub(super) type Rule = fn(&Call<'_, '_>, &[Fraction]) -> Option<Fraction>;

/// A size over a positive number.
#[derive(Clone)]
pub(super) struct Fraction(Size, i64);

impl Tracking {
    pub(super) fn is_elementwise(self) -> bool {
        matches!(self, Self::Computes(_) | Self::Tests(_))
    }

    pub(super) fn apply<'g>(self, c: &Call<'_, 'g>, lowering: Lowering) -> Result<Option<Vec<Value<'g>>>> {
        let count = if matches!(self, Self::Moves | Self::Whole(_)) { 1 } else { usize::MAX };
        let data = || c.values().iter().take(count);
        if let (Self::Moves, Some(quantized)) = (self, c.quantized(0).filter(|quantized| quantized.is_uniform())) {
            let codes = [&[Some(quantized.codes.into())], &c.values()[1..]].concat();
            let wrap = |moved: &Value<'g>| Ok(quantized.with_codes(moved.var(c.g)?).into());
            return lowering.apply(&c.with_inputs(codes))?.iter().map(wrap).collect::<Result<_>>().map(Some);
        }
        if !data().any(|value| matches!(value, Some(Value::Sizes(_)))) {
            return Ok(None);
        }
        let Some(inputs) = data().map(|value| value.as_ref()?.as_sizes()).collect::<Option<Vec<_>>>() else {
            return Ok(None);
        };
        let results = match self {
            Self::Moves | Self::Joins => rearranged(c, &inputs, lowering)?,
            Self::Computes(rule) => each(c, &inputs, rule, inputs[inputs.len() - 1].dtype).map(|result| vec![result]),
            Self::Tests(rule) => each(c, &inputs, rule, DType::Bool).map(|result| vec![result]),
            Self::Whole(rule) => rule(c, &inputs[0])?.map(|result| vec![result]),
        };
        results.map(|results| results.into_iter().map(|sizes| sizes.into_value(c.g)).collect()).transpose()
    }
}

/// Runs the operator on constant tensors of element numbers, and reads off where each element lands.
fn rearranged(c: &Call<'_, '_>, inputs: &[Rc<Sizes>], lowering: Lowering) -> Result<Option<Vec<Sizes>>> {
    let mut pool = Vec::new();
    let mut numbered = c.values().to_vec();
    for (slot, input) in numbered.iter_mut().zip(inputs) {
        *slot = Some(c.g.constant(Tensor::from_fn(DType::I64, &input.shape, |i| (pool.len() + i) as i64)?).into());
        pool.extend(fractions(input));
    }
    let landed = |value: &Value<'_>| {
        let Value::Tensor(_) = value else { return None };
        let numbers = value.as_sizes()?;
        let elements = numbers.elements.iter().map(|number| pool.get(number.known()? as usize).cloned());
        gathered(inputs[0].dtype, numbers.shape.clone(), elements.collect::<Option<_>>()?)
    };
    Ok(lowering.apply(&c.with_inputs(numbered))?.iter().map(landed).collect())
}

fn each(c: &Call<'_, '_>, inputs: &[Rc<Sizes>], rule: Rule, dtype: DType) -> Option<Sizes> {
    let shapes: Vec<Shape<Size>> = inputs.iter().map(|input| input.shape.iter().map(Size::from).collect()).collect();
    let shape = c.g.broadcast_shapes(&shapes).ok()?;
    let shape: Shape = shape.iter().map(|size| Some(size.known()? as usize)).collect::<Option<_>>()?;
    let element = |i: usize| {
        let operand = |input: &Rc<Sizes>| {
            let position = Layout::dense(&input.shape).broadcast(&shape).position(i);
            Fraction(c.g.simplify(&input.elements[position]), input.denominator)
        };
        rule(c, &inputs.iter().map(operand).collect::<Vec<_>>()).filter(|fraction| is_short(&fraction.0))
    };
    // Floats round a third, and what follows must see that. Only rounding it to an integer is safe.
    let are_exact = inputs.len() == 1 || inputs.iter().all(|input| input.denominator.count_ones() == 1);
    if !are_exact || shape.elements() > Sizes::MAX_ELEMENTS {
        return None;
    }
    gathered(dtype, shape.clone(), (0..shape.elements()).map(element).collect::<Option<_>>()?)
}

fn is_short(size: &Size) -> bool {
    size.complexity() <= MAX_COMPLEXITY
}

fn fractions(sizes: &Sizes) -> impl Iterator<Item = Fraction> {
    sizes.elements.iter().map(|size| Fraction(size.clone(), sizes.denominator))
}

/// The elements over one denominator.
fn gathered(dtype: DType, shape: Shape, elements: Vec<Fraction>) -> Option<Sizes> {
    let denominator = elements.iter().map(|element| element.1).max().unwrap_or(1);
    let scaled = |Fraction(size, own): Fraction| (denominator % own == 0).then(|| size * (denominator / own));
    let elements = elements.into_iter().map(scaled).collect::<Option<_>>()?;
    (denominator < 1 << 24).then_some(Sizes { dtype, shape, elements, denominator })
}

/// Whether `a ≤ b`. Unless that can be proved, the graph assumes what holds for the sizes' estimates.
pub(super) fn is_at_most(g: &Builder, a: impl Into<Size>, b: impl Into<Size>) -> bool {
    let a = a.into();
    let b = b.into();
    if a.estimate() <= b.estimate() { g.assume_at_most(a, b) } else { !g.assume_at_most(b + 1, a) }
}

fn whole(size: Size) -> Option<Fraction> {
    Some(Fraction(size, 1))
}

/// Applies `op` to two numerators over their common denominator, which the result keeps.
fn aligned(x: &[Fraction], op: impl FnOnce(Size, Size) -> Size) -> Option<Fraction> {
    let [Fraction(a, p), Fraction(b, q)] = x else { return None };
    let common = *p.max(q);
    Some(Fraction(op(a * (common / p), b * (common / q)), common))
}

fn is_float(c: &Call<'_, '_>) -> bool {
    c.value(0).ok().and_then(Value::as_sizes).is_some_and(|sizes| sizes.dtype.is_float())
}

pub(super) const ADD: Rule = |_, x| aligned(x, |a, b| a + b);
pub(super) const SUB: Rule = |_, x| aligned(x, |a, b| a - b);
pub(super) const MIN: Rule = |_, x| aligned(x, |a, b| a.min(b));
pub(super) const MAX: Rule = |_, x| aligned(x, |a, b| a.max(b));
pub(super) const NEG: Rule = |_, x| Some(Fraction(-&x[0].0, x[0].1));
pub(super) const ABS: Rule = |_, x| Some(Fraction(x[0].0.max(-&x[0].0), x[0].1));
pub(super) const FLOOR: Rule = |_, x| whole(&x[0].0 / x[0].1);
pub(super) const CEIL: Rule = |_, x| whole(x[0].0.div_ceil(x[0].1));
pub(super) const NOT: Rule = |_, x| whole(-&x[0].0 + 1);
pub(super) const LESS: Rule = |_, x| whole(is_positive(aligned(x, |a, b| b - a)?.0));
pub(super) const GREATER: Rule = |_, x| whole(is_positive(aligned(x, |a, b| a - b)?.0));
pub(super) const AT_MOST: Rule = |_, x| whole(is_positive(aligned(x, |a, b| b - a + 1)?.0));
pub(super) const AT_LEAST: Rule = |_, x| whole(is_positive(aligned(x, |a, b| a - b + 1)?.0));

pub(super) const MUL: Rule = |_, x| match x {
    [Fraction(a, p), Fraction(b, q)] => Some(Fraction(a * b, p * q)),
    _ => None,
};

pub(super) const DIV: Rule = |c, x| {
    let [Fraction(a, p), Fraction(b, q)] = x else { return None };
    if is_float(c) {
        return b.known().filter(|divisor| (1..1 << 24).contains(divisor)).map(|divisor| Fraction(a * *q, p * divisor));
    }
    if !is_at_most(c.g, 1, b) {
        return None;
    }
    whole(a.div_exact(b).unwrap_or_else(|| truncated(c.g, a, b)))
};

pub(super) const MOD: Rule = |c, x| {
    let [Fraction(a, 1), Fraction(b, 1)] = x else { return None };
    let truncates = c.flag("fmod", false).ok()?;
    if !is_at_most(c.g, 1, b) {
        return None;
    }
    whole(a - b * if truncates { truncated(c.g, a, b) } else { a / b })
};

/// Exporters compare sizes with −1, the mark for "keep this size", which a computed size is taken never to be.
pub(super) const EQUAL: Rule = |c, x| {
    let difference = aligned(x, |a, b| a - b)?.0;
    if x.iter().any(|Fraction(size, _)| *size == -1) {
        return whole(i64::from(!c.g.assume_unequal(difference, 0)).into());
    }
    whole(-is_nonzero(&difference) + 1)
};

pub(super) const WHERE: Rule = |_, x| {
    let (Fraction(condition, _), choices) = x.split_first()?;
    aligned(choices, |then, otherwise| condition * then + (-condition + 1) * otherwise)
};

/// The quotient by a positive divisor, rounded towards zero.
fn truncated(g: &Builder, dividend: &Size, divisor: &Size) -> Size {
    if is_at_most(g, 0, dividend) { dividend / divisor } else { -(-dividend / divisor) }
}

fn is_positive(size: Size) -> Size {
    size.max(0).min(1)
}

fn is_nonzero(size: &Size) -> Size {
    is_positive(size.clone()) + is_positive(-size)
}

pub(super) fn cast(c: &Call<'_, '_>, x: &Sizes, dtype: DType) -> Option<Sizes> {
    let convert = |Fraction(size, denominator): Fraction| match dtype {
        DType::Bool => whole(is_nonzero(&size)),
        DType::F32 | DType::F64 => Some(Fraction(size, denominator)),
        DType::I64 if denominator == 1 => whole(size),
        DType::I64 => whole(truncated(c.g, &size, &denominator.into())),
        DType::I32 => {
            let fits = is_at_most(c.g, &size, i32::MAX) && is_at_most(c.g, i32::MIN, &size);
            fits.then(|| Fraction(if denominator == 1 { size } else { truncated(c.g, &size, &denominator.into()) }, 1))
        }
        _ => None,
    };
    let converted = fractions(x).map(|fraction| convert(fraction).filter(|fraction| is_short(&fraction.0)));
    gathered(dtype, x.shape.clone(), converted.collect::<Option<_>>()?)
}

/// Reduces a vector of integers into one.
pub(super) fn reduce(c: &Call<'_, '_>, x: &Sizes, combine: fn(Size, Size) -> Size) -> Result<Option<Sizes>> {
    let axes = c.axes(1)?.unwrap_or_default();
    let reduces_all = matches!(axes[..], [0 | -1]) | (!c.flag("noop_with_empty_axes", false)? && axes.is_empty());
    let shape = vec![1; usize::from(c.flag("keepdims", true)?)];
    if !reduces_all || x.shape.rank() != 1 || x.dtype.is_float() {
        return Ok(None);
    }
    let total = x.elements.iter().cloned().reduce(combine);
    Ok(total.filter(is_short).map(|total| Sizes::new(x.dtype, shape, vec![total])))
}
