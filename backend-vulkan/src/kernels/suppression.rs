//! Greedy non-maximum suppression over sorted boxes. The bit masks are as in torchvision's `nms_kernel.cu`.
//!
//! A workgroup has one class of one image. It takes the boxes a block at a time, until it meets one that takes no part or
//! has selected enough. Each thread tests its box against those selected so far, and notes which better ones of its
//! block overlap it. One pass over those masks then settles the block.
//!
//! Selected box number `n` is always written and read by thread `n % THREADS`, so no thread reads another's stores.

use cubecl::prelude::*;

use super::Float4;
use crate::access::{Divisor, Fused, Memory, snapshot};
use crate::scalar::divide;
use crate::shader::{Kernel, THREADS, argument, workgroup};

/// A bit for each box of a block.
type Mask = Vector<u32, Const<4>>;
const WORD: usize = 32;

argument! {
    /// The operands are those of [`Algorithm::NonMaxSuppression`](ferrule_runtime::graph::Algorithm::NonMaxSuppression).
    struct Suppress {
        boxes: Fused,
        /// They have no NaN.
        scores: Memory,
        threshold: Fused,
        /// The indices that sort each class, the best first.
        order: Memory,
        classes: Divisor,
        rows: usize,
        len: usize,
        limit: usize,
        /// `[rows, limit]`, which holds −1 throughout.
        selected: Memory,
        offset: usize,
    }
}

impl Kernel for Suppress {
    const NAME: &'static str = "suppress";

    fn expand(scope: &Scope, this: &SuppressExpand) {
        suppress::expand(scope, this);
    }
}

#[cube]
fn suppress(this: &Suppress) {
    let mut boxes = Shared::<[Float4]>::new_slice(THREADS);
    let mut masks = Shared::<[Mask]>::new_slice(THREADS);
    let row = workgroup();
    if row < this.rows {
        let tid = UNIT_POS as usize;
        let (image, _) = this.classes.divide(row);
        let threshold = this.threshold.read::<f32>(0usize);
        let selected = this.offset + row * this.limit;
        let mut count = 0usize;
        let mut start = 0usize;
        while takes_part(this, row, start) && (count < this.limit) {
            let own = box_at(this, image, ranked(this, row, start + tid));
            let mut is_alive = takes_part(this, row, start + tid);
            for first in range_stepped(0usize, count, THREADS) {
                let mut other = Float4::new(0.0);
                if first + tid < count {
                    other = box_at(this, image, this.selected.read::<i32>(selected + first + tid) as usize);
                }
                boxes[tid] = other;
                sync_cube();
                is_alive = is_alive && is_empty(overlapping(&boxes, own, threshold));
                sync_cube();
            }
            boxes[tid] = own;
            sync_cube();
            // A box that is out of the running is marked as its own rival.
            masks[tid] = select(is_alive, overlapping(&boxes, own, threshold) & below(tid), below(tid + 1));
            sync_cube();
            let mut kept = Mask::new(0u32);
            let mut next = snapshot::<usize>(count);
            for place in 0..THREADS {
                let bit = below(place + 1) ^ below(place);
                if is_empty(masks[place] & (kept | bit)) {
                    kept |= bit;
                    if (next % THREADS == tid) && (next < this.limit) {
                        this.selected.write::<i32>(selected + next, ranked(this, row, start + place) as i32);
                    }
                    next += 1;
                }
            }
            sync_cube();
            count = next;
            start += THREADS;
        }
    }
}

/// The index of the box with this `rank` in its class, or of the last.
#[cube]
fn ranked(this: &Suppress, row: usize, rank: usize) -> usize {
    this.order.read::<u32>(row * this.len + min(rank, this.len - 1)) as usize
}

#[cube]
fn takes_part(this: &Suppress, row: usize, rank: usize) -> bool {
    (rank < this.len) && (this.scores.read::<f32>(row * this.len + ranked(this, row, rank)) > f32::NEG_INFINITY)
}

#[cube]
fn box_at(this: &Suppress, image: usize, index: usize) -> Float4 {
    this.boxes.read::<Float4>(4 * (image * this.len + index))
}

/// The bits before a `place`.
#[cube]
fn below(place: usize) -> Mask {
    let mut mask = Mask::new(0u32);
    #[unroll]
    for word in 0..4usize {
        let part = (1u32 << (place % WORD) as u32) - 1;
        mask.insert(word, select(place / WORD > word, u32::MAX, select(place / WORD == word, part, 0u32)));
    }
    mask
}

#[cube]
fn is_empty(mask: Mask) -> bool {
    (mask.extract(0usize) | mask.extract(1usize) | mask.extract(2usize) | mask.extract(3usize)) == 0
}

/// Which of the `boxes` overlap `own` too much.
#[cube]
fn overlapping(boxes: &Shared<[Float4]>, own: Float4, threshold: f32) -> Mask {
    let mut mask = Mask::new(0u32);
    for bit in 0..WORD {
        let mut found = Mask::new(0u32);
        #[unroll]
        for word in 0..4usize {
            let other = boxes[comptime![word * WORD] + bit];
            let common = extent(own, other, 0usize) * extent(own, other, 1usize);
            let is_over = (common > 0.0) && (divide(common, (area(own) + area(other)) - common) > threshold);
            found.insert(word, select(is_over, 1u32 << bit as u32, 0u32));
        }
        mask |= found;
    }
    mask
}

/// The length that two boxes share along an axis.
#[cube]
fn extent(a: Float4, b: Float4, #[comptime] axis: usize) -> f32 {
    let far = comptime![axis + 2];
    max(min(a.extract(far), b.extract(far)) - max(a.extract(axis), b.extract(axis)), 0.0f32)
}

#[cube]
fn area(corners: Float4) -> f32 {
    (corners.extract(2usize) - corners.extract(0usize)) * (corners.extract(3usize) - corners.extract(1usize))
}
