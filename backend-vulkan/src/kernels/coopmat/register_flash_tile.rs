//! The tile configurations of [flash attention in registers](super::register_flash).

use super::layout::{COLUMNS, ColumnOrder, Layouts, ROWS};
use crate::access::CHUNK;
use crate::driver::{Fragment, Limits};

/// The most registers of a thread, on the GPUs that have most.
const MAX_REGISTERS: usize = 224;
/// The most columns of the result that pass through shared memory at once.
const MAX_STAGED_COLUMNS: usize = 64;

/// The subgroups, the fragments of queries of each, and the fragments of keys in a step.
const SHAPES: &[(usize, usize, usize)] =
    &[(4, 2, 4), (4, 2, 2), (8, 1, 4), (4, 1, 8), (4, 1, 4), (4, 1, 2), (2, 1, 2), (8, 1, 2), (8, 1, 1)];

/// The queries and keys that a workgroup takes in one step. Each subgroup has queries of its own, and all the keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RegisterFlashTile {
    pub(crate) fragment: Fragment,
    pub(crate) layouts: Layouts,
    pub(crate) subgroups: usize,
    /// The fragments of queries that a subgroup has, and the fragments of keys in a step.
    pub(crate) rows: usize,
    pub(crate) keys: usize,
    /// The head size of queries and keys, and of values. The last fragment along each is padded with zeros.
    pub(crate) qk_dim: usize,
    pub(crate) v_dim: usize,
}

impl RegisterFlashTile {
    /// The tiles that fit a device and these head sizes. There are none unless sums can become a left operand in place,
    /// or if the device has few registers.
    pub(crate) fn all([qk_dim, v_dim]: [usize; 2], fragment: Fragment, layouts: Layouts, limits: &Limits) -> Vec<Self> {
        if fragment.columns != fragment.k || !layouts.sums.matches(layouts.left) || layouts.left.len() < 2 {
            return Vec::new();
        }
        if limits.is_lean() {
            return Vec::new();
        }
        let tile = |&(subgroups, rows, keys)| Self { fragment, layouts, subgroups, rows, keys, qk_dim, v_dim };
        let fits = |tile: &Self| {
            (limits.software || tile.registers() + tile.copied_registers() <= MAX_REGISTERS)
                && tile.threads() <= limits.workgroup_threads
                && 16 * tile.shared() <= limits.shared_bytes
        };
        SHAPES.iter().map(tile).filter(fits).collect()
    }

    pub(crate) const fn threads(self) -> usize {
        self.subgroups * self.fragment.subgroup
    }

    pub(crate) const fn height(self) -> usize {
        self.subgroups * self.rows * self.fragment.rows
    }

    /// The keys of a step.
    pub(crate) const fn step(self) -> usize {
        self.keys * self.fragment.k
    }

    /// The fragments along the head of a key, and of a value.
    pub(crate) fn head_fragments(self) -> [usize; 2] {
        [self.qk_dim, self.v_dim].map(|size| size.div_ceil(self.fragment.k))
    }

    /// The chunks of those.
    pub(crate) fn head_chunks(self) -> [usize; 2] {
        self.head_fragments().map(|fragments| fragments * self.fragment.k / CHUNK)
    }

    /// The chunks of keys, and of values, that a thread fetches in a step.
    pub(crate) fn fetches(self) -> [usize; 2] {
        self.head_chunks().map(|chunks| (self.step() * chunks).div_ceil(self.threads()))
    }

    /// Those that a thread needs for its queries, scores, sums and fetches.
    pub(crate) fn registers(self) -> usize {
        let [keys, values] = self.head_fragments();
        self.rows * self.layouts.sums.len() * (keys + 2 * (self.keys + values)) / 2
            + 4 * self.fetches().iter().sum::<usize>()
    }

    /// What a subgroup of 64 may need beside those. On RDNA 3, every sixteen of its threads hold the queries whole.
    fn copied_registers(self) -> usize {
        if self.fragment.subgroup > 32 { self.rows * self.head_fragments()[0] * self.fragment.k / 2 } else { 0 }
    }

    /// The queries of one fragment of which a thread holds some scores.
    pub(crate) fn thread_rows(self) -> usize {
        self.layouts.sums.offsets(ROWS).len()
    }

    /// The order of the keys within a fragment, which gives each thread a run of them.
    pub(crate) fn key_order(self) -> ColumnOrder {
        ColumnOrder::new(self.layouts.sums)
    }

    /// The element with a thread's score of its query number `row` and its key number `key` of a fragment.
    pub(crate) fn element(self, row: usize, key: usize) -> usize {
        let sums = self.layouts.sums;
        sums.index(sums.offsets(ROWS)[row], sums.offsets(COLUMNS)[key]).expect("a thread's places form a grid")
    }

    /// The element of the sums that is in the same place as this one of a left operand.
    pub(crate) fn element_of_sums(self, index: usize) -> usize {
        let Layouts { left, sums, .. } = self.layouts;
        sums.index(left.element(index, ROWS), left.element(index, COLUMNS)).expect("the layouts match")
    }

    /// Where the values start in shared memory, after the keys.
    pub(crate) fn values_at(self) -> usize {
        self.step() * (self.head_chunks()[0] | 1)
    }

    /// The fragments of a row of the result that are staged together.
    pub(crate) fn staged(self) -> usize {
        self.head_fragments()[1].min(MAX_STAGED_COLUMNS / self.fragment.columns)
    }

    /// The chunks between their rows.
    pub(crate) fn staged_pitch(self) -> usize {
        self.staged() * self.fragment.columns / 4 + 2
    }

    /// The chunks of shared memory, which holds the queries at first and the result in the end.
    pub(crate) fn shared(self) -> usize {
        let [keys, values] = self.head_chunks().map(|chunks| chunks | 1);
        let result = self.subgroups * self.fragment.rows * self.staged_pitch();
        (self.step() * (keys + values)).max(self.height() * keys).max(result)
    }
}
