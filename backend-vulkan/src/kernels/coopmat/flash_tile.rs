//! The shapes in which an attention on matrix units is cut into workgroups.

use crate::access::CHUNK;
use crate::driver::{Fragment, Limits};

/// The queries that one workgroup takes past the keys, and how its subgroups divide them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct CoopmatFlashTile {
    pub(crate) fragment: Fragment,
    /// Subgroups along the queries, each of which has one fragment's rows.
    pub(crate) subgroups_y: usize,
    /// Subgroups along the keys, and then along the features of the result.
    pub(crate) subgroups_x: usize,
    /// The keys of a step.
    pub(crate) step: usize,
    /// The features of a query or a key, and of a value.
    pub(crate) qk_dim: usize,
    pub(crate) v_dim: usize,
}

impl CoopmatFlashTile {
    /// Those that fit a device, for queries and values with so many features, from most reuse to least.
    pub(crate) fn all([qk_dim, v_dim]: [usize; 2], fragment: Fragment, limits: &Limits) -> Vec<Self> {
        let shapes = [(4, 2, 64), (4, 1, 32), (2, 2, 64), (2, 4, 128), (2, 2, 32), (1, 4, 128), (1, 4, 64), (1, 2, 32)];
        let tiles = shapes.into_iter().map(|(subgroups_y, subgroups_x, step)| Self {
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
        let fits = |tile: &Self| {
            (1..=fragment.subgroup.min(tile.step / CHUNK)).contains(&tile.threads_per_query())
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

    /// The chunks between rows of queries, keys or values,
    pub(crate) fn pitch(self) -> usize {
        (self.qk_dim.max(self.v_dim) / CHUNK) | 1
    }

    /// of weights,
    pub(crate) const fn weights_pitch(self) -> usize {
        (self.step / CHUNK) | 1
    }

    /// and of sums.
    pub(crate) fn sums_pitch(self) -> usize {
        (self.step.max(self.v_dim) / 4) | 1
    }

    /// Shared memory holds a step's keys or values, from here its weights,
    pub(crate) fn weights_at(self) -> usize {
        self.step * self.pitch()
    }

    /// and from here the sums of either product, or at first the queries.
    pub(crate) fn sums_at(self) -> usize {
        self.weights_at() + self.height() * self.weights_pitch()
    }

    /// The chunks of shared memory.
    pub(crate) fn shared(self) -> usize {
        self.sums_at() + self.height() * self.sums_pitch().max(self.pitch())
    }
}
