//! The tile configurations of [flash attention on tensor cores](super::flash_attention).

use crate::access::CHUNK;
use crate::driver::{Fragment, Limits};

/// The subgroups along the queries and along the keys, and the keys of a step.
const SHAPES: &[(usize, usize, usize)] =
    &[(4, 2, 64), (4, 1, 32), (2, 2, 64), (2, 4, 128), (2, 2, 32), (1, 4, 128), (1, 4, 64), (1, 2, 32)];
/// For few registers. More subgroups share the same work.
const LEAN_SHAPES: &[(usize, usize, usize)] = &[(8, 4, 64), (4, 4, 64), (8, 2, 32)];
/// The largest head, and the smallest subgroup, with which those keep their queries in registers.
const MAX_LEAN_HEAD: usize = 64;
const MIN_LEAN_SUBGROUP: usize = 16;
/// The most elements of keys in a step for subgroups of 64. With more, and over 64 keys, RDNA 3 spills.
const MAX_WIDE_STEP: usize = 64 * 128;

/// The queries and keys that a workgroup takes in one step, and how its subgroups divide them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct CoopmatFlashTile {
    pub(crate) fragment: Fragment,
    /// Subgroups along the queries, each of which has one fragment's rows.
    pub(crate) subgroups_y: usize,
    /// Subgroups along the keys in `Q·Kᵀ`, and along the head dimension in `P·V`.
    pub(crate) subgroups_x: usize,
    /// The keys of a step.
    pub(crate) step: usize,
    /// The head size of queries and keys, and of values.
    pub(crate) qk_dim: usize,
    pub(crate) v_dim: usize,
}

impl CoopmatFlashTile {
    /// The tiles that fit a device and these head sizes, from most reuse to least.
    pub(crate) fn all([qk_dim, v_dim]: [usize; 2], fragment: Fragment, limits: &Limits) -> Vec<Self> {
        let shapes = if limits.is_lean() { LEAN_SHAPES } else { SHAPES };
        let tiles = shapes.iter().map(|&(subgroups_y, subgroups_x, step)| Self {
            fragment,
            subgroups_y,
            subgroups_x,
            step,
            qk_dim,
            v_dim,
        });
        if !qk_dim.is_multiple_of(fragment.k) || !v_dim.is_multiple_of(fragment.columns) {
            return Vec::new();
        }
        let would_spill = qk_dim.max(v_dim) > MAX_LEAN_HEAD || fragment.subgroup < MIN_LEAN_SUBGROUP;
        if limits.is_lean() && would_spill && !limits.software {
            return Vec::new();
        }
        let fits = |tile: &Self| {
            (1..=fragment.subgroup.min(tile.step / CHUNK)).contains(&tile.threads_per_query())
                && (fragment.subgroup <= 32 || tile.step <= 64 || tile.step * qk_dim.max(v_dim) <= MAX_WIDE_STEP)
                && tile.threads() <= limits.workgroup_threads
                && 16 * tile.shared() <= limits.shared_bytes
        };
        tiles.filter(fits).collect()
    }

    pub(crate) const fn threads(self) -> usize {
        self.subgroups_y * self.subgroups_x * self.fragment.subgroup
    }

    pub(crate) const fn height(self) -> usize {
        self.subgroups_y * self.fragment.rows
    }

    /// The threads that share the softmax of a query. They are neighbours in one subgroup.
    pub(crate) const fn threads_per_query(self) -> usize {
        self.threads() / self.height()
    }

    /// The vectors of a result's row that one thread sums.
    pub(crate) const fn vectors(self) -> usize {
        (self.v_dim / 4).div_ceil(self.threads_per_query())
    }

    /// The chunks between rows of queries, keys or values.
    pub(crate) fn pitch(self) -> usize {
        (self.qk_dim.max(self.v_dim) / CHUNK) | 1
    }

    /// The chunks between rows of softmax weights.
    pub(crate) const fn weights_pitch(self) -> usize {
        (self.step / CHUNK) | 1
    }

    /// The chunks between rows of sums.
    pub(crate) fn sums_pitch(self) -> usize {
        (self.step.max(self.v_dim) / 4) | 1
    }

    /// Where a step's softmax weights start in shared memory, after its keys or values.
    pub(crate) fn weights_at(self) -> usize {
        self.step * self.pitch()
    }

    /// Where the sums of either GEMM start, after those. At first the queries lie there.
    pub(crate) fn sums_at(self) -> usize {
        self.weights_at() + self.height() * self.weights_pitch()
    }

    /// The chunks of shared memory.
    pub(crate) fn shared(self) -> usize {
        self.sums_at() + self.height() * self.sums_pitch().max(self.pitch())
    }
}
