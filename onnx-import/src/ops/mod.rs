//! The ONNX operators. Each is one function that lowers it, and one row in the table of its family.

mod activations;
mod arithmetic;
mod attention;
mod blockwise;
mod casts;
mod containers;
mod control;
mod conv_pool;
mod creation;
mod experts;
mod fused_attention;
mod gguf;
mod linear_attention;
mod loops;
mod losses;
mod matmul;
mod ml;
mod ngrams;
mod norms;
mod packing;
mod quantized;
mod random;
mod recurrent;
mod reductions;
mod resize;
mod sampling;
mod selection;
mod shapes;
mod signal;
mod sizes;
mod slicing;
mod strings;
mod withdrawn;

use std::collections::HashMap;
use std::sync::LazyLock;

pub(crate) use random::is_random_op;

use ferrule_graph::tensor_core::sync::NoFork;
use ferrule_graph::{Result, Var};

use crate::file;
use crate::lower::{Call, Value};
use sizes::Tracking;

/// The newest version of the default domain whose changes are known.
pub(crate) const NEWEST_OPSET: i64 = 29;

const FAMILIES: &[&[Operator]] = &[
    activations::OPERATORS,
    arithmetic::OPERATORS,
    attention::OPERATORS,
    blockwise::OPERATORS,
    casts::OPERATORS,
    containers::OPERATORS,
    control::OPERATORS,
    creation::OPERATORS,
    experts::OPERATORS,
    fused_attention::OPERATORS,
    gguf::OPERATORS,
    matmul::OPERATORS,
    losses::OPERATORS,
    norms::OPERATORS,
    packing::OPERATORS,
    quantized::OPERATORS,
    random::OPERATORS,
    recurrent::OPERATORS,
    reductions::OPERATORS,
    resize::OPERATORS,
    sampling::OPERATORS,
    selection::OPERATORS,
    shapes::OPERATORS,
    signal::OPERATORS,
    slicing::OPERATORS,
    linear_attention::OPERATORS,
    conv_pool::OPERATORS,
    withdrawn::OPERATORS,
    strings::OPERATORS,
    ngrams::OPERATORS,
    ml::encoders::OPERATORS,
    ml::linear::OPERATORS,
    ml::preprocessing::OPERATORS,
    ml::trees::OPERATORS,
];

/// Whether ferrule has an operator. It may still refuse a node, for one of its attributes or types.
pub fn has_operator(domain: &str, operator: &str) -> bool {
    find(&file::callee(&file::domain(domain.into()), operator, "")).is_some()
}

/// The operator called `name`, which starts with its domain unless that is the default one.
pub(crate) fn find(name: &str) -> Option<&'static Operator> {
    static BY_NAME: LazyLock<HashMap<&str, &Operator>> =
        LazyLock::new(|| FAMILIES.iter().copied().flatten().map(|operator| (operator.name, operator)).collect());
    // A child that was forked while the table was being made would wait for it for ever.
    let _no_fork = NoFork::new();
    BY_NAME.get(name).copied()
}

pub(crate) struct Operator {
    name: &'static str,
    lowering: Lowering,
    tracking: Option<Tracking>,
}

type One = for<'g> fn(&Call<'_, 'g>) -> Result<Var<'g>>;
type Many = for<'g> fn(&Call<'_, 'g>) -> Result<Vec<Var<'g>>>;
type Values = for<'g> fn(&Call<'_, 'g>) -> Result<Vec<Value<'g>>>;

#[derive(Clone, Copy)]
enum Lowering {
    One(One),
    Many(Many),
    Values(Values),
}

/// An operator that gives one tensor.
const fn one(name: &'static str, lowering: One) -> Operator {
    Operator { name, lowering: Lowering::One(lowering), tracking: None }
}

/// An operator that gives several tensors.
const fn many(name: &'static str, lowering: Many) -> Operator {
    Operator { name, lowering: Lowering::Many(lowering), tracking: None }
}

/// An operator that may give sizes, sequences or optionals.
const fn values(name: &'static str, lowering: Values) -> Operator {
    Operator { name, lowering: Lowering::Values(lowering), tracking: None }
}

impl Operator {
    /// The operator, with a way to apply it to symbolic sizes.
    const fn tracking(self, tracking: Tracking) -> Self {
        Self { tracking: Some(tracking), ..self }
    }

    pub(crate) fn lower<'g>(&self, c: &Call<'_, 'g>) -> Result<Vec<Value<'g>>> {
        if self.tracking.is_some_and(Tracking::is_elementwise)
            && c.values().iter().flatten().any(Value::is_scalar_or_vector)
        {
            return self.lower_with_ambiguous_rank(c);
        }
        if let Some(tracking) = self.tracking
            && let Some(results) = tracking.apply(c, self.lowering)?
        {
            return Ok(results);
        }
        self.lowering.apply(c)
    }

    /// Broadcasting settles the rank if another operand has an axis.
    fn lower_with_ambiguous_rank<'g>(&self, c: &Call<'_, 'g>) -> Result<Vec<Value<'g>>> {
        let mut operands = Vec::new();
        let mut is_settled = false;
        for index in 0..c.values().len() {
            let operand = c.value(index)?.elements(c.g)?;
            is_settled |= operand.rank() > 0 && !c.value(index)?.is_scalar_or_vector();
            operands.push(Some(operand.into()));
        }
        let results = self.lowering.apply(&c.with_inputs(operands))?;
        if is_settled {
            Ok(results)
        } else {
            results.iter().map(|result| result.var(c.g).map(Value::ScalarOrVector)).collect()
        }
    }
}

impl Lowering {
    fn apply<'g>(self, c: &Call<'_, 'g>) -> Result<Vec<Value<'g>>> {
        match self {
            Self::One(lower) => Ok(vec![lower(c)?.into()]),
            Self::Many(lower) => Ok(lower(c)?.into_iter().map(Value::from).collect()),
            Self::Values(lower) => lower(c),
        }
    }
}

/// Applies `steps` to the first input in at least `F32`, and rounds to its type only at the end.
fn formula<'g>(c: &Call<'_, 'g>, steps: impl FnOnce(Var<'g>) -> Result<Var<'g>>) -> Result<Var<'g>> {
    c.input(0)?.in_full_precision(steps)
}

/// Rounds a result that was computed in a wider type to the type of the first input.
fn rounded<'g>(c: &Call<'_, 'g>, wide: Var<'g>) -> Result<Var<'g>> {
    match c.quantized(0) {
        Some(quantized) => wide.cast(quantized.dtype),
        None => wide.cast(c.input(0)?.dtype()),
    }
}

/// A vector with one value for each channel, shaped to broadcast against `[batch, channels, …]` of this rank.
fn per_channel(vector: Var<'_>, rank: usize) -> Result<Var<'_>> {
    vector.reshape((1..rank.max(2)).map(|axis| if axis == 1 { -1 } else { 1 }))
}

/// `x` plus `bias`, if there is one.
fn biased<'g>(x: Var<'g>, bias: Option<Var<'g>>) -> Result<Var<'g>> {
    bias.map_or(Ok(x), |bias| x + bias.cast(x.dtype()))
}

/// The axes of `x` from `first` on.
fn axes_from(x: Var<'_>, first: usize) -> Vec<i64> {
    (first as i64..x.rank() as i64).collect()
}
