//! The dynamic loss scale of mixed precision (Micikevicius et al., "Mixed precision training", 2018).
//!
//! The backward pass starts from the scale instead of from 1, so that small gradients are within the range of `f16`. The
//! update divides by it again. It is a power of two, so neither rounds. A step whose gradient overflows halves it, and a
//! trainer then tries the batch again.

use ferrule_runtime::graph::{Result, Var};

/// The state tensor that holds it, as an `F32` with no axes.
pub(crate) const LOSS_SCALE: &str = "ferrule.loss_scale";

pub(crate) const FIRST_SCALE: f32 = 65_536.0;
const MAX_SCALE: f64 = (1u32 << 24) as f64;

/// The batches after which a larger scale is tried.
const GROWTH_INTERVAL: i64 = 2000;

/// The scale after a step. `batches` counts this one, unless it is skipped.
pub(crate) fn next_scale<'g>(scale: Var<'g>, loss: Var<'g>, is_finite: Var<'g>, batches: Var<'g>) -> Result<Var<'g>> {
    let scale = scale.array();
    let after_success = (batches.array() % GROWTH_INTERVAL).equal(0).select((scale * 2).minimum(MAX_SCALE), scale);
    let after_failure = loss.array().abs().less(f64::INFINITY).select((scale * 0.5).maximum(1), scale);
    is_finite.array().select(after_success, after_failure).var()
}
