//! Cache blocking: the sizes in which a GEMM is cut, and the candidates for tuning them.

use std::fmt;

/// The most rows in a task. Each byte of a panel is then used often enough to hide fetching it from memory.
pub(crate) const MAX_TASK_ROWS: usize = 256;

/// The cache blocking of a GEMM. It is displayed as a name that tells the candidates apart.
#[derive(Clone, Copy, Debug)]
pub struct Blocking {
    /// The most bytes of a panel that all rows are multiplied by before the next: a part of the L2 cache. It sets KC.
    pub(super) k_block_bytes: usize,
    /// The most rows in a task (MC). By default it follows from the size of the weights.
    pub(super) rows: Option<usize>,
}

impl Blocking {
    /// What suits most sizes and processors.
    pub const DEFAULT: Self = Self { k_block_bytes: 128 << 10, rows: None };

    /// The blockings that a tuner may try. Those that differ from the default in only one way come first.
    pub fn candidates() -> Vec<Self> {
        let mut all = Vec::new();
        for kibibytes in [128, 256, 24, 64, 512] {
            for rows in [None, Some(96), Some(MAX_TASK_ROWS), Some(48), Some(24)] {
                all.push(Self { k_block_bytes: kibibytes << 10, rows });
            }
        }
        all.sort_by_key(|other| other.rows.is_some() && other.k_block_bytes != Self::DEFAULT.k_block_bytes);
        all
    }
}

impl fmt::Display for Blocking {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} KiB", self.k_block_bytes >> 10)?;
        match self.rows {
            Some(rows) => write!(f, " by {rows} rows"),
            None => Ok(()),
        }
    }
}
