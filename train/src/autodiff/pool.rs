//! The VJP of pooling, as pads, slices and elementwise maps. A *tap* is one position in the window.

use ferrule_runtime::graph::{PoolOp, Result, Var, Window};

use super::movement::pad_axis;
use super::{accumulate, zeros_like};

/// The largest window or stride along an axis for which the gradient is unrolled tap by tap.
const MAX_TAPS: usize = 32;

pub(super) fn has_small_windows(windows: &[Window]) -> bool {
    windows.iter().all(|window| window.size.max(window.stride) <= MAX_TAPS)
}

/// Pooling is separable, so this treats it as one pool along each axis, the last axis first. In that order, the
/// gradient of a maximum goes to the first of several equal elements.
pub(super) fn vjp<'g>(x: Var<'g>, op: PoolOp, windows: &[Window], mut gradient: Var<'g>) -> Result<Var<'g>> {
    let mut passes = Vec::new();
    let mut input = x;
    for (spatial_axis, window) in windows.iter().enumerate().rev() {
        if *window == Window::new(1) {
            continue;
        }
        let mut one_axis = vec![Window::new(1); windows.len()];
        one_axis[spatial_axis] = window.clone();
        let output = input.pool(op, &one_axis)?;
        passes.push(AxisPool { axis: spatial_axis + 2, window, input, output });
        input = output;
    }
    for pass in passes.iter().rev() {
        let argmax = if op == PoolOp::Max { Some(pass.argmax()?) } else { None };
        gradient = pass.input_gradient(gradient, argmax)?;
    }
    Ok(gradient)
}

/// A pool along one axis.
struct AxisPool<'a, 'g> {
    axis: usize,
    window: &'a Window,
    input: Var<'g>,
    output: Var<'g>,
}

impl<'g> AxisPool<'_, 'g> {
    /// For each window, the first tap that holds its maximum.
    fn argmax(&self) -> Result<Var<'g>> {
        let Self { axis, window, input, output } = *self;
        let g = input.builder();
        let padded_len = &input.shape()[axis] + &window.before + &window.after;
        let padded = pad_axis(input, axis, window.before.clone(), padded_len, f64::NAN)?;
        let mut argmax = g.scalar(output.dtype(), -1)?;
        for tap in (0..window.size).rev() {
            let values =
                padded.slice(axis as i64, tap * window.dilation, &output.shape()[axis], window.stride as i64)?;
            argmax = values.equal(output)?.select(g.scalar(output.dtype(), tap as i64)?, argmax)?;
        }
        Ok(argmax)
    }

    /// Gives each window's gradient to all of its taps, or only to its `argmax`.
    ///
    /// Inputs that are a stride apart (a *phase*) are read by the same taps of neighbouring windows. So each phase is
    /// one elementwise map, the phases are interleaved, and no scatter is needed.
    fn input_gradient(&self, gradient: Var<'g>, argmax: Option<Var<'g>>) -> Result<Var<'g>> {
        let Self { axis, window, input, .. } = *self;
        let along = axis as i64;
        let len = &input.shape()[axis];
        let max_shift = (window.size - 1) * window.dilation / window.stride;
        let phase_len = (&gradient.shape()[axis] + max_shift).max((len + &window.before).div_ceil(window.stride));
        // Moves a value of each window to the place, within its phase, of the input that `tap` reads.
        let shifted = |x: Var<'g>, tap: usize| {
            let shift = tap * window.dilation / window.stride;
            let padded = pad_axis(x, axis, max_shift.into(), &phase_len + max_shift, 0.0)?;
            padded.slice(along, max_shift - shift, &phase_len, 1)
        };
        let mut phases = Vec::new();
        for phase in 0..window.stride {
            let mut total = None;
            for tap in (0..window.size).filter(|tap| tap * window.dilation % window.stride == phase) {
                let term = match argmax {
                    Some(argmax) => shifted(argmax, tap)?.equal(tap as i64)?.select(shifted(gradient, tap)?, 0)?,
                    None => shifted(gradient, tap)?,
                };
                total = Some(accumulate(total, term)?);
            }
            let total = match total {
                Some(total) => total,
                None => zeros_like(shifted(gradient, 0)?)?,
            };
            phases.push(total.unsqueeze(along + 1)?);
        }
        let mut shape = gradient.shape();
        shape[axis] = &phase_len * window.stride;
        gradient.builder().concat(&phases, along + 1)?.reshape(shape)?.slice(along, &window.before, len, 1)
    }
}
