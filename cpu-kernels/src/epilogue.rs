//! Epilogues and prologues: the elementwise work that is fused after and before a kernel.
//!
//! A kernel sees its results as a matrix whose columns are the innermost axis in memory. It computes one [`Region`]
//! of that at a time, and asks a [`RawEpilogue`] for the [`OutputBlock`] to store it in. The common [`PostOps`] are
//! applied to the accumulators while they are still in registers. Any other work is done when the block is closed,
//! while it is still in cache.

use std::ops::Range;

use crate::memory::Plane;
use crate::simd::{Simd, math, prefetch};

/// A GEMM hands its epilogue blocks that are a multiple of this many vectors wide, where it has the columns.
pub const BLOCK_VECTORS: usize = 8;

/// The most planes that a tile prefetches.
pub const MAX_PREFETCHED: usize = 4;

/// Decides where a kernel's results go, and finishes them. It is called once for each block, from any thread.
pub trait RawEpilogue: Sync {
    /// Says where to store the results of `region`. `slot` tells apart the blocks that a thread has open at once.
    fn open(&self, thread: usize, slot: usize, region: &Region) -> OutputBlock;

    /// Finishes a region whose results have all been stored in `block`.
    ///
    /// # Safety
    /// `block` came from [`open`](Self::open) for this thread and region, which no other thread writes.
    unsafe fn close(&self, thread: usize, block: &OutputBlock, region: &Region);
}

/// Computes rows of a GEMM's left-hand matrix just before a task reads them, so that it finds them in its cache.
pub trait RawPrologue: Sync {
    /// Writes `rows`, which count through the whole batch.
    ///
    /// # Safety
    /// The rows exist, and no other thread uses them or has this thread's number.
    unsafe fn produce(&self, thread: usize, rows: Range<usize>);
}

/// Bounds on the blocks that a kernel opens, from which an epilogue sizes its staging memory.
#[derive(Clone, Copy, Debug)]
pub struct BlockLimits {
    /// The most blocks that one thread has open at once.
    pub slots: usize,
    /// The most results in a block.
    pub elements: usize,
}

/// A rectangle of a kernel's results.
#[derive(Clone, Debug)]
pub struct Region {
    /// Its rows, which count through all the outer axes.
    pub rows: Range<usize>,
    /// Its columns.
    pub columns: Range<usize>,
}

/// The epilogue that runs in registers: `clamp(x · scale + terms[0] + terms[1])`, where each part may be absent.
///
/// Only `f32` results take it.
#[derive(Clone, Copy, Default)]
pub struct PostOps<Operand> {
    /// The factor.
    pub scale: Option<Term<Operand>>,
    /// What is added, such as a bias and a residual.
    pub terms: [Option<Term<Operand>>; 2],
    /// The lower and the upper bound.
    pub bounds: Option<(f32, f32)>,
}

/// An operand of [`PostOps`].
#[derive(Clone, Copy)]
pub enum Term<Operand> {
    /// The same number for every result.
    Number(f32),
    /// A matrix of `f32` with contiguous rows. A row stride of 0 repeats one row, as a bias does.
    Operand(Operand),
    /// The same of `bf16`, at a level that [has that](crate::SimdLevel::has_bf16). Only what is added may be one.
    Bf16(Operand),
}

/// Where a block of results goes. Its planes all start at the block's first row and column.
#[derive(Clone, Copy)]
pub struct OutputBlock {
    /// The destination, of 32-bit elements in contiguous rows.
    pub plane: Plane,
    /// A destination of `bf16` in its place, at a level that [has that](crate::SimdLevel::has_bf16). `plane` then only
    /// holds partial sums.
    pub rounded: Option<Plane>,
    /// What is applied to each tile before it is stored.
    pub post_ops: PostOps<Plane>,
    /// Whether the destination is a staging area, which takes the results as they are. It then has no `post_ops`.
    pub is_staged: bool,
    /// The planes that finishing the block will touch, each with the bytes in an element. A size of 0 ends the list.
    pub prefetched: [(Plane, usize); MAX_PREFETCHED],
}

/// Where a tile of accumulators lies in a block.
#[derive(Clone, Copy)]
pub(crate) struct TileOrigin {
    pub(crate) row: usize,
    pub(crate) column: usize,
    /// The valid lanes of the tile's last vector. Any number from a vector's length up means all of them.
    pub(crate) last_lanes: usize,
}

impl TileOrigin {
    /// The address of one vector of a tile in `plane`, whose rows are contiguous, and its valid lanes.
    #[inline(always)]
    fn vector<S: Simd, T>(self, plane: Plane, row: usize, vector: usize, vectors: usize) -> (*mut T, usize) {
        let address = plane.at::<T>(self.row + row, 0).wrapping_add(self.column + vector * S::LANES);
        (address, if vector + 1 == vectors { self.last_lanes } else { S::LANES })
    }

    /// Combines each vector of a tile with that of a plane.
    #[inline(always)]
    pub(crate) unsafe fn combine<S: Simd, const ROWS: usize, const VECTORS: usize>(
        self,
        tile: &mut [[S; VECTORS]; ROWS],
        plane: Plane,
        op: impl Fn(S, S) -> S,
    ) {
        for (row, values) in tile.iter_mut().enumerate() {
            for (vector, value) in values.iter_mut().enumerate() {
                let (address, lanes) = self.vector::<S, f32>(plane, row, vector, VECTORS);
                // SAFETY: the caller's plane holds the tile.
                *value = op(*value, unsafe { S::load_up_to(address, lanes) });
            }
        }
    }

    /// Adds a plane of `bf16` to a tile.
    #[inline(always)]
    unsafe fn add_bf16<S: Simd, const ROWS: usize, const VECTORS: usize>(
        self,
        tile: &mut [[S; VECTORS]; ROWS],
        plane: Plane,
    ) {
        for (row, values) in tile.iter_mut().enumerate() {
            for (vector, value) in values.iter_mut().enumerate() {
                let (address, lanes) = self.vector::<S, u16>(plane, row, vector, VECTORS);
                // SAFETY: the caller's plane holds the tile.
                *value = *value + unsafe { S::load_bf16_up_to(address.cast(), lanes) };
            }
        }
    }

    /// Stores a tile in a plane of `bf16`, two vectors at a time.
    #[inline(always)]
    unsafe fn store_rounded<S: Simd, const ROWS: usize, const VECTORS: usize>(
        self,
        tile: &[[S; VECTORS]; ROWS],
        plane: Plane,
    ) {
        for (row, values) in tile.iter().enumerate() {
            for first in (0..VECTORS.div_ceil(2)).map(|pair| 2 * pair) {
                let last = (first + 1).min(VECTORS - 1);
                let (address, _) = self.vector::<S, u16>(plane, row, first, VECTORS);
                let (_, lanes) = self.vector::<S, u16>(plane, row, last, VECTORS);
                let len = (last - first) * S::LANES + lanes.clamp(1, S::LANES);
                // SAFETY: the caller's plane holds the tile.
                unsafe { values[first].store_rounded(values[last], address.cast(), len) };
            }
        }
    }

    /// Stores a tile as it is.
    #[inline(always)]
    pub(crate) unsafe fn store<S: Simd, const ROWS: usize, const VECTORS: usize>(
        self,
        tile: &[[S; VECTORS]; ROWS],
        plane: Plane,
    ) {
        for (row, values) in tile.iter().enumerate() {
            for (vector, value) in values.iter().enumerate() {
                let (address, lanes) = self.vector::<S, f32>(plane, row, vector, VECTORS);
                // SAFETY: the caller's plane holds the tile.
                unsafe { value.store_up_to(address, lanes) };
            }
        }
    }
}

impl OutputBlock {
    /// A block whose results go to `plane` through `post_ops`. It prefetches nothing.
    #[inline]
    pub fn new(plane: Plane, post_ops: PostOps<Plane>) -> Self {
        Self { plane, rounded: None, post_ops, is_staged: false, prefetched: Default::default() }
    }

    /// A block in a staging area, which stores results as they are.
    #[inline]
    pub fn staged(plane: Plane) -> Self {
        Self { is_staged: true, ..Self::new(plane, PostOps::default()) }
    }

    /// Prefetches the memory that finishing a tile of `rows` by `columns` will touch.
    #[inline(always)]
    pub(crate) fn prefetch(&self, origin: TileOrigin, rows: usize, columns: usize) {
        for &(plane, width) in &self.prefetched {
            if width == 0 {
                break;
            }
            let start = plane.from(origin.row, origin.column, width).start.0;
            // A cache line of narrow elements is fetched by the first of the tiles that share it.
            let mut line = (origin.column * width).wrapping_neg() % 64;
            while line < columns * width {
                for row in 0..rows as isize {
                    prefetch(start.wrapping_offset(row * plane.row_stride * width as isize).wrapping_add(line).cast());
                }
                line += 64;
            }
        }
    }

    /// Applies the post-ops to a tile of results, and stores it.
    ///
    /// # Safety
    /// The tile lies in the block.
    #[inline(always)]
    pub(crate) unsafe fn store<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        mut tile: [[S; VECTORS]; ROWS],
        origin: TileOrigin,
    ) {
        // SAFETY: the operands' planes cover the block as the output's does.
        unsafe {
            Self::apply(
                &mut tile,
                origin,
                &self.post_ops.scale,
                #[inline(always)]
                |a, b| a * b,
            );
            for term in &self.post_ops.terms {
                if const { S::HAS_BF16 }
                    && let Some(Term::Bf16(plane)) = *term
                {
                    origin.add_bf16(&mut tile, plane);
                }
                Self::apply(
                    &mut tile,
                    origin,
                    term,
                    #[inline(always)]
                    |a, b| a + b,
                );
            }
            if let Some((low, high)) = self.post_ops.bounds {
                for value in tile.as_flattened_mut() {
                    *value = math::clamp(*value, low, high);
                }
            }
            match self.rounded {
                Some(plane) if const { S::HAS_BF16 } => origin.store_rounded(&tile, plane),
                _ => origin.store(&tile, self.plane),
            }
        }
    }

    #[inline(always)]
    unsafe fn apply<S: Simd, const ROWS: usize, const VECTORS: usize>(
        tile: &mut [[S; VECTORS]; ROWS],
        origin: TileOrigin,
        term: &Option<Term<Plane>>,
        op: impl Fn(S, S) -> S,
    ) {
        match *term {
            Some(Term::Number(number)) => {
                for value in tile.as_flattened_mut() {
                    *value = op(*value, value.of(number));
                }
            }
            Some(Term::Operand(plane)) if ROWS > 1 && plane.row_stride == 0 => {
                for vector in 0..VECTORS {
                    let (address, lanes) = origin.vector::<S, f32>(plane, 0, vector, VECTORS);
                    // SAFETY: the caller's plane holds the tile, all of whose rows are this one.
                    let operand = unsafe { S::load_up_to(address, lanes) };
                    for row in tile.iter_mut() {
                        row[vector] = op(row[vector], operand);
                    }
                }
            }
            // SAFETY: the caller upholds this function's contract.
            Some(Term::Operand(plane)) => unsafe { origin.combine(tile, plane, op) },
            Some(Term::Bf16(_)) | None => {}
        }
    }
}
