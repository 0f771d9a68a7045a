//! The sizes in which a product is cut for the caches: the CPU's candidates for tuning.

use super::tasks::MOST_ROWS;
use crate::launch::Binder;

#[derive(Clone, Copy)]
pub(crate) struct Blocking {
    /// The most bytes of a panel that are swept over all rows before the next: a part of the second-level cache.
    pub(super) slab_bytes: usize,
    /// The most rows in a task, if that is not left to the size of the weights.
    pub(super) rows: Option<usize>,
}

impl Blocking {
    pub(crate) const USUAL: Self = Self { slab_bytes: 128 << 10, rows: None };

    pub(crate) fn choose(binder: Binder<'_>) -> Self {
        let others = || {
            let heights = [None, Some(96), Some(MOST_ROWS), Some(48), Some(24)];
            let with_slab = |kibibytes: usize| heights.map(|rows| Self { slab_bytes: kibibytes << 10, rows });
            let mut all: Vec<_> = [128, 256, 24, 64, 512].into_iter().flat_map(with_slab).collect();
            // Those that differ from the usual in one way come first.
            all.sort_by_key(|other| other.rows.is_some() && other.slab_bytes != Self::USUAL.slab_bytes);
            all
        };
        binder.chooser.pick(Self::USUAL, others, |Self { slab_bytes, rows }| {
            format!("{} KiB{}", slab_bytes >> 10, rows.map_or(String::new(), |rows| format!(" by {rows} rows")))
        })
    }
}
