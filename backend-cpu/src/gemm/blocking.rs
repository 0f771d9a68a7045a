//! The sizes in which a product is cut for the caches: the CPU's candidates for tuning.

use super::tasks::MAX_ROWS;
use crate::launch::Binder;

#[derive(Clone, Copy)]
pub(crate) struct Blocking {
    /// The most bytes of a panel that are swept over all rows before the next: a part of the second-level cache.
    pub(super) k_block_bytes: usize,
    /// The most rows in a task, if that is not left to the size of the weights.
    pub(super) rows: Option<usize>,
}

impl Blocking {
    pub(crate) const DEFAULT: Self = Self { k_block_bytes: 128 << 10, rows: None };

    pub(crate) fn choose(binder: Binder<'_>) -> Self {
        let others = || {
            let heights = [None, Some(96), Some(MAX_ROWS), Some(48), Some(24)];
            let with_size = |kibibytes: usize| heights.map(|rows| Self { k_block_bytes: kibibytes << 10, rows });
            let mut all: Vec<_> = [128, 256, 24, 64, 512].into_iter().flat_map(with_size).collect();
            // Those that differ from the usual in one way come first.
            all.sort_by_key(|other| other.rows.is_some() && other.k_block_bytes != Self::DEFAULT.k_block_bytes);
            all
        };
        binder.chooser.pick(Self::DEFAULT, others, |Self { k_block_bytes, rows }| {
            format!("{} KiB{}", k_block_bytes >> 10, rows.map_or(String::new(), |rows| format!(" by {rows} rows")))
        })
    }
}
