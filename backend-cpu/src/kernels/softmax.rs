//! Softmax, in three passes over a row that stays in cache.

use ferrule_runtime::Result;

use super::{launch, rows};
use crate::launch::{Binder, Launch};
use crate::simd::{Routine, Simd, math};

/// The output may be the input.
pub(crate) struct Row {
    pub(crate) input: *const f32,
    pub(crate) output: *mut f32,
    pub(crate) len: usize,
}

pub(crate) fn bind(binder: Binder<'_>) -> Result<Box<dyn Launch>> {
    let (input, output, (len, count)) = (binder.input(0)?, binder.output()?, binder.rows()?);
    let softmax = binder.engine.level.entry::<Row>();
    Ok(launch(move |frame| {
        let (input, output) = (frame.start(&input), frame.start(&output));
        frame.engine.split(count, 4 * len, |rows, _| {
            // SAFETY: both operands are dense, and each task has rows of its own.
            rows.for_each(|row| unsafe {
                softmax(&Row { input: input.at(row * len), output: output.at(row * len), len })
            });
        });
        Ok(())
    }))
}

impl Routine for Row {
    type Args = Self;

    #[inline(always)]
    unsafe fn run<S: Simd>(&Self { input, output, len }: &Self) {
        // SAFETY: the caller's.
        unsafe {
            let max = S::splat(rows::max::<S>(input, len, 1.0));
            let sum = rows::sum::<S>(
                input,
                len,
                f32::NEG_INFINITY,
                #[inline(always)]
                |x, at| {
                    let power = math::exp(x - max);
                    power.store_up_to(output.add(at), len - at);
                    power
                },
            );
            let scale = S::splat(sum.recip() as f32);
            for at in (0..len.div_ceil(S::LANES)).map(|vector| vector * S::LANES) {
                (S::load_up_to(output.add(at), len - at) * scale).store_up_to(output.add(at), len - at);
            }
        }
    }
}
