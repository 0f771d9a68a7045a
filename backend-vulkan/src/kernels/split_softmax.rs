//! Softmax of a few long rows, such as a vocabulary's logits, in two dispatches that each fill the device.
//!
//! A workgroup has one split of a row. [`SoftmaxPartials`] gives the maximum of each split and the sum of its exponentials.
//! [`SplitSoftmax`] merges those as in Milakov and Gimelshein, "Online normalizer calculation for softmax" (2018), and applies them.

use cubecl::prelude::*;

use super::reduction_group::{MAX, SUM, WHOLE_WORKGROUP, group_reduce};
use super::{Lanes, Width};
use crate::access::{Divisor, Fused, Memory};
use crate::scalar::{divide, exp};
use crate::shader::{Kernel, THREADS, argument, workgroup};

/// Where a maximum starts. It is finite, so that a split that is wholly masked has a sum of zero and not NaN.
const LOWEST: f32 = f32::MIN;

argument! {
    struct RowSplits {
        input: Fused,
        rows: usize,
        len: usize,
        splits: Divisor,
        /// A multiple of the input's vector width.
        split_len: usize,
    }
}

/// The elements of a split that one thread visits.
#[derive(CubeType)]
struct Part {
    exists: bool,
    row: usize,
    start: usize,
    end: usize,
    step: usize,
}

#[cube]
impl RowSplits {
    fn part(&self) -> Part {
        let (row, split) = self.splits.divide(workgroup());
        let width = self.input.width();
        let exists = row < self.rows;
        Part {
            exists,
            row: min(row, self.rows - 1),
            start: row * self.len + split * self.split_len + UNIT_POS as usize * width,
            end: select(exists, row * self.len + min((split + 1) * self.split_len, self.len), 0usize),
            step: width * THREADS,
        }
    }

    fn exponentials(&self, index: usize, maximum: f32) -> Lanes {
        let mut values = self.input.read::<Lanes>(index);
        #[unroll]
        for lane in 0..self.input.width() {
            let power = exp(values.extract(lane) - maximum);
            values.insert(lane, power);
        }
        values
    }
}

argument! {
    struct SoftmaxPartials {
        rows: RowSplits,
        /// `[rows, splits, 2]`: a maximum, and a sum.
        partials: Memory,
    }
}

impl Kernel for SoftmaxPartials {
    const NAME: &'static str = "softmax_partials";

    fn expand(scope: &Scope, this: &SoftmaxPartialsExpand) {
        scope.register_size::<Width>(this.rows.input.width);
        softmax_partials::expand(scope, &this.rows, &this.partials);
    }
}

#[cube]
fn softmax_partials(rows: &RowSplits, partials: &Memory) {
    let part = rows.part();
    // A NaN that `max` drops still reaches the sum.
    let mut own_maximum = LOWEST.runtime();
    for index in range_stepped(part.start, part.end, part.step) {
        let values = rows.input.read::<Lanes>(index);
        #[unroll]
        for lane in 0..rows.input.width() {
            own_maximum = max(own_maximum, values.extract(lane));
        }
    }
    let maximum = group_reduce::<f32>(own_maximum, WHOLE_WORKGROUP, MAX);
    let mut sums = Lanes::new(0.0);
    for index in range_stepped(part.start, part.end, part.step) {
        sums += rows.exponentials(index, maximum);
    }
    let sum = group_reduce::<f32>(sums.vector_sum(), WHOLE_WORKGROUP, SUM);
    if part.exists && (UNIT_POS == 0) {
        partials.write::<f32>(2 * workgroup(), maximum);
        partials.write::<f32>(2 * workgroup() + 1, sum);
    }
}

argument! {
    struct SplitSoftmax {
        rows: RowSplits,
        partials: Memory,
        output: Fused,
    }
}

impl Kernel for SplitSoftmax {
    const NAME: &'static str = "split_softmax";

    fn expand(scope: &Scope, this: &SplitSoftmaxExpand) {
        scope.register_size::<Width>(this.rows.input.width);
        split_softmax::expand(scope, &this.rows, &this.partials, &this.output);
    }
}

#[cube]
fn split_softmax(rows: &RowSplits, partials: &Memory, output: &Fused) {
    let part = rows.part();
    let first = part.row * rows.splits.value + UNIT_POS as usize;
    let end = (part.row + 1) * rows.splits.value;
    let mut own_maximum = LOWEST.runtime();
    for split in range_stepped(first, end, THREADS) {
        own_maximum = max(own_maximum, partials.read::<f32>(2 * split));
    }
    let maximum = group_reduce::<f32>(own_maximum, WHOLE_WORKGROUP, MAX);
    let mut own_sum = 0.0f32;
    for split in range_stepped(first, end, THREADS) {
        let scale = exp(partials.read::<f32>(2 * split) - maximum);
        own_sum = fma(partials.read::<f32>(2 * split + 1), scale, own_sum);
    }
    let factor = divide(1.0f32, group_reduce::<f32>(own_sum, WHOLE_WORKGROUP, SUM));
    for index in range_stepped(part.start, part.end, part.step) {
        output.write::<Lanes>(index, rows.exponentials(index, maximum) * Lanes::new(factor));
    }
}
