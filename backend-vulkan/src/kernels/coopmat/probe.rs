//! Asks a device for the [layouts](super::layout) of its fragments. One subgroup loads matrices that hold their own
//! row-major places, and each thread reports what it has got.

use cubecl::prelude::*;

use super::matrix::{Matrix, Role};
use super::{Float4, pack};
use crate::access::{CHUNK, Chunk, Memory};
use crate::driver::Fragment;
use crate::shader::{Kernel, argument};

argument! {
    struct LayoutProbe {
        /// For each of [`PROBED`], `f32` of `[threads, elements]` from a multiple of `stride` on.
        places: Memory,
        stride: usize,
    }
    comptime {
        fragment: Fragment,
    }
}

pub(crate) const PROBED: [Role; 2] = [Role::Left, Role::Sums];
pub(crate) const MAX_ELEMENTS: usize = 256;

/// The rows and the columns of a fragment.
pub(crate) fn sides(role: Role, fragment: Fragment) -> (usize, usize) {
    (fragment.rows, if role == Role::Sums { fragment.columns } else { fragment.k })
}

impl Kernel for LayoutProbe {
    const NAME: &'static str = "layout_probe";
    const SUBGROUPS: bool = true;

    fn threads(&self) -> usize {
        self.fragment.subgroup
    }

    fn expand(scope: &Scope, this: &LayoutProbeExpand) {
        probe::expand(scope, this, this.fragment);
    }
}

#[cube]
#[allow(clippy::needless_range_loop, reason = "a kernel unrolls only ranges")]
fn probe(this: &LayoutProbe, #[comptime] fragment: Fragment) {
    let sums_at = comptime![MAX_ELEMENTS / CHUNK];
    let mut shared = Shared::<[Chunk]>::new_slice(comptime![sums_at + MAX_ELEMENTS / 4]);
    for chunk in range_stepped(UNIT_POS as usize, sums_at, fragment.subgroup) {
        let low = counting(CHUNK * chunk);
        let high = counting(CHUNK * chunk + 4);
        shared[chunk] = pack(low, high, fragment.operands);
        shared[sums_at + 2 * chunk] = Chunk::reinterpret(low);
        shared[sums_at + 2 * chunk + 1] = Chunk::reinterpret(high);
    }
    sync_cube();
    #[unroll]
    for number in 0..comptime![PROBED.len()] {
        let role = comptime![PROBED[number]];
        let (rows, columns) = comptime![sides(role, fragment)];
        let start = comptime![if role == Role::Sums { sums_at } else { 0 }];
        let pitch = comptime![if role == Role::Sums { columns / 4 } else { columns / CHUNK }];
        let matrix = Matrix::load(&shared, start.runtime(), pitch, role, fragment);
        let len = comptime![rows * columns / fragment.subgroup];
        #[unroll]
        for index in 0..len {
            let at = UNIT_POS_PLANE as usize * len + number * this.stride + index;
            this.places.write::<f32>(at, matrix.get(index));
        }
    }
}

#[cube]
fn counting(first: usize) -> Float4 {
    let mut values = Float4::new(0.0);
    #[unroll]
    for lane in 0..4usize {
        values.insert(lane, f32::cast_from(first + lane));
    }
    values
}
