//! The interpolation points of 1-D Winograd, and how a long window is cut to fit them.

/// The points are 0, ± each of the [`ROOTS`], and infinity.
pub(in crate::conv) const POINTS: usize = 8;
pub(super) const ROOTS: [f32; 3] = [1.0, 2.0, 0.5];

/// How the taps of one line of a window are cut into chunks of at most five.
#[derive(Clone, Copy)]
pub(in crate::conv) struct Chunking {
    pub(in crate::conv) chunks: usize,
    /// The taps in a chunk: the `r` of F(m, r).
    pub(super) taps: usize,
    /// The outputs of a tile: the `m`.
    pub(in crate::conv) outputs: usize,
}

impl Chunking {
    pub(in crate::conv) fn of(width: usize) -> Self {
        let chunks = width.div_ceil(5);
        let taps = width.div_ceil(chunks);
        Self { chunks, taps, outputs: POINTS + 1 - taps }
    }
}
