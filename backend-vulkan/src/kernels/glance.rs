//! Attention for a few queries, as in a step of a decoder, where the time goes into waiting.
//!
//! A workgroup has one query. In each step a thread takes one vector of some of the keys and of some of the values, so
//! that neighbours read neighbouring memory. It asks for all of that before it needs any, and so waits only once. The
//! products for a key meet in shared memory, where one thread adds them up.

use cubecl::prelude::*;

use super::attention::{Ending, Rows, ended, weight};
use super::product::has_item;
use crate::access::{Divisor, Fused, snapshot};
use crate::driver::Limits;
use crate::shader::{Kernel, argument, workgroup};

type Quad = Vector<f32, Const<4>>;

/// The vectors of values that a thread holds.
const HELD: usize = 16;

/// How the threads of a workgroup divide a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Gaze {
    threads: usize,
    subgroups: usize,
    /// The vectors of four in a query or a key, and in a value.
    depth: usize,
    width: usize,
}

impl Gaze {
    /// The one for queries and values with so many features, which are whole vectors, if those fit in registers.
    pub(crate) fn new(features: [usize; 2], limits: &Limits) -> Option<Self> {
        let threads = limits.workgroup_threads.min(256);
        let [depth, width] = features.map(|features| features / 4);
        let gaze = Self { threads, subgroups: threads / limits.subgroup, depth, width };
        let fits = || 4 * (gaze.products() + 5 * threads + gaze.subgroups) <= limits.shared_bytes;
        (depth.max(width) <= 2 * HELD && threads.is_multiple_of(limits.subgroup) && fits()).then_some(gaze)
    }

    /// The threads that share each vector of the result.
    fn slices(self) -> usize {
        (self.threads / self.width).min(self.threads / HELD)
    }

    /// The products of a step in shared memory. Those of a key are an odd number apart, and so in different banks.
    fn products(self) -> usize {
        self.step() * (self.depth | 1)
    }

    /// The keys of a step.
    pub(crate) fn step(self) -> usize {
        self.slices() * HELD
    }
}

argument! {
    struct Glance {
        /// All three are read in vectors.
        queries: Rows,
        keys: Rows,
        values: Rows,
        scores: Fused,
        /// The queries and the keys of a group. There is a key.
        rows: Divisor,
        len: usize,
        /// The queries of all groups.
        count: usize,
        output: Fused,
    }
    comptime {
        gaze: Gaze,
        /// Not partial.
        ending: Ending,
    }
}

impl Kernel for Glance {
    const NAME: &'static str = "glance";
    const SUBGROUPS: bool = true;

    fn threads(&self) -> usize {
        self.gaze.threads
    }

    fn expand(scope: &Scope, this: &GlanceExpand) {
        glance::expand(scope, this, this.gaze);
    }
}

#[cube]
fn glance(this: &Glance, #[comptime] gaze: Gaze) {
    // Each thread's score, and then the greatest of each subgroup's.
    let mut scores = Shared::<[f32]>::new_slice(comptime![gaze.threads + gaze.subgroups]);
    let mut parts = Shared::<[Quad]>::new_slice(gaze.threads);
    let mut products = Shared::<[f32]>::new_slice(comptime![gaze.products()]);
    if workgroup() < this.count {
        let unit = UNIT_POS as usize;
        let slices = comptime![gaze.slices()];
        let slice = min(unit / gaze.width, comptime![slices - 1]);
        let vector = unit % gaze.width;
        let (group, _) = this.rows.divide(workgroup());
        let mut greatest = f32::NEG_INFINITY.runtime();
        let mut total = 0.0f32;
        let mut sums = Quad::new(0.0);
        for start in range_stepped(0usize, this.len, comptime![gaze.step()]) {
            let mut values = Array::<Quad>::new(HELD);
            #[unroll]
            for i in 0..HELD {
                let row = group * this.len + min(start + slice + comptime![i * slices], this.len - 1);
                values[i] = this.values.memory.read::<Quad>(this.values.start(row) + 4 * vector);
            }
            multiply(this, group, start, &mut products, gaze);
            sync_cube();
            let own = score(this, start, &products, gaze);
            let best = plane_max(select(own.is_nan(), f32::NEG_INFINITY, own));
            scores[unit] = own;
            if UNIT_POS_PLANE == 0 {
                scores[gaze.threads + PLANE_POS as usize] = best;
            }
            sync_cube();
            let before = snapshot::<f32>(greatest);
            #[unroll]
            for i in 0..gaze.subgroups {
                greatest = max(greatest, scores[comptime![gaze.threads + i]]);
            }
            let fading = weight(before, greatest);
            total *= fading;
            sums *= Quad::new(fading);
            #[unroll]
            for i in 0..HELD {
                let key = slice + comptime![i * slices];
                let share = weight(scores[key], greatest);
                total += share;
                sums = select(start + key < this.len, fma(Quad::new(share), values[i], sums), sums);
            }
            sync_cube();
        }
        parts[unit] = sums;
        scores[unit] = total;
        sync_cube();
        if unit < gaze.width {
            #[unroll]
            for i in 1..slices {
                sums += parts[unit + comptime![i * gaze.width]];
                total += scores[unit + comptime![i * gaze.width]];
            }
            this.output.write::<Quad>(4 * (workgroup() * gaze.width + unit), ended(sums, total, this.ending));
        }
    }
}

/// Multiplies the query with the keys of the step from `start` on, vector by vector.
#[cube]
fn multiply(this: &Glance, group: usize, start: usize, products: &mut Shared<[f32]>, #[comptime] gaze: Gaze) {
    let query_at = this.queries.start(workgroup());
    let items = comptime![gaze.step() * gaze.depth];
    #[unroll]
    for i in 0..comptime![items.div_ceil(gaze.threads)] {
        let item = UNIT_POS as usize + comptime![i * gaze.threads];
        let key = item / gaze.depth;
        let vector = (UNIT_POS as usize + comptime![i * gaze.threads % gaze.depth]) % gaze.depth;
        let key_at = this.keys.start(group * this.len + min(start + key, this.len - 1));
        let product = this.queries.memory.read::<Quad>(query_at + 4 * vector)
            * this.keys.memory.read::<Quad>(key_at + 4 * vector);
        if has_item(i, items, gaze.threads) {
            products[key * comptime![gaze.depth | 1] + vector] = product.vector_sum();
        }
    }
}

/// The score of this thread's key in the step from `start` on, and −∞ if it has none.
#[cube]
fn score(this: &Glance, start: usize, products: &Shared<[f32]>, #[comptime] gaze: Gaze) -> f32 {
    let first = min(UNIT_POS as usize, comptime![gaze.step() - 1]) * comptime![gaze.depth | 1];
    let mut sum = 0.0f32;
    #[unroll]
    for i in 0..gaze.depth {
        sum += products[first + i];
    }
    let key = min(start + UNIT_POS as usize, this.len - 1);
    let score = this.scores.transform::<f32>(workgroup() * this.len + key, sum);
    select(UNIT_POS as usize + start < min(start + comptime![gaze.step()], this.len), score, f32::NEG_INFINITY)
}
