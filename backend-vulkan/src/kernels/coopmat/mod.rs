//! Kernels on matrix units, which multiply `f16` and add in `f32`.
//!
//! Vulkan does not say which thread holds which element of a cooperative matrix. So operands reach the units through
//! shared memory, and results leave through it. One array of [`Chunk`]s serves both, holding eight halves or four sums
//! in each. Its rows have an odd pitch, so that the eight rows of one access lie in different banks.

pub(crate) mod conv_tile;
pub(crate) mod direct_conv;
mod epilogue;
pub(crate) mod flash_attention;
pub(crate) mod flash_tile;
pub(crate) mod gemm;
pub(crate) mod gemm_tile;

use cubecl::prelude::cmma::{Matrix, MatrixIdent, MatrixLayout};
use cubecl::prelude::*;
use half::f16;

use super::gemm_args::has_item;
use crate::access::Chunk;
use crate::driver::Fragment;

type Float4 = Vector<f32, Const<4>>;

/// Rounds eight values.
#[cube]
fn pack(low: Float4, high: Float4) -> Chunk {
    let mut chunk = Chunk::new(0u32);
    #[unroll]
    for word in 0..4usize {
        let values = if comptime![word < 2] { low } else { high };
        let mut pair = Vector::<f32, Const<2>>::new(values.extract(comptime![word % 2 * 2]));
        pair.insert(1usize, values.extract(comptime![word % 2 * 2 + 1]));
        chunk.insert(word, u32::reinterpret(Vector::<f16, Const<2>>::cast_from(pair)));
    }
    chunk
}

/// Shares a `block` of so many rows and chunks from `start` on. Its chunks were dealt out to the `threads` in turn.
#[cube]
fn store_shared(
    shared: &mut Shared<[Chunk]>,
    fetched: &Array<Chunk>,
    #[comptime] start: usize,
    #[comptime] block: (usize, usize),
    #[comptime] threads: usize,
) {
    let rows = comptime![block.0];
    let chunks = comptime![block.1];
    let pitch = comptime![block.1 | 1];
    let first = start + UNIT_POS as usize / chunks * pitch + UNIT_POS as usize % chunks;
    #[unroll]
    for i in 0..fetched.len() {
        if has_item(i, comptime![rows * chunks], threads) {
            shared[first + comptime![i * threads / chunks * pitch]] = fetched[i];
        }
    }
}

#[cube]
fn zeros(#[comptime] fragment: Fragment) -> Matrix<f32> {
    let m = comptime![fragment.rows];
    let n = comptime![fragment.columns];
    let k = comptime![fragment.k];
    Matrix::<f32>::from_value(MatrixIdent::Accumulator, m, n, k, MatrixLayout::Undefined, 0.0f32)
}

/// The part that a matrix plays, and how it lies in shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Side {
    Left,
    Right,
    RightTransposed,
}

/// The fragment that starts at chunk `at`, in rows that are `pitch` chunks apart.
#[cube]
fn load(
    shared: &Shared<[Chunk]>,
    at: usize,
    #[comptime] pitch: usize,
    #[comptime] side: Side,
    #[comptime] fragment: Fragment,
) -> Matrix<f16> {
    let m = comptime![fragment.rows];
    let n = comptime![fragment.columns];
    let k = comptime![fragment.k];
    let ident = comptime![if side == Side::Left { MatrixIdent::A } else { MatrixIdent::B }];
    let layout = comptime![if side == Side::RightTransposed { MatrixLayout::ColMajor } else { MatrixLayout::RowMajor }];
    let mut matrix = Matrix::<f16>::from_value(ident, m, n, k, layout, f16::from_int(0));
    cmma::load(&mut matrix, &shared[at..at + 1], comptime![4 * pitch as u32]);
    matrix
}

#[cube]
fn store(shared: &mut Shared<[Chunk]>, at: usize, #[comptime] pitch: usize, sums: &Matrix<f32>) {
    cmma::store(&mut shared[at..at + 1], sums, comptime![4 * pitch as u32], MatrixLayout::RowMajor);
}
