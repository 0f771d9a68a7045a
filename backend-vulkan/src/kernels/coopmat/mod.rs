//! Kernels on tensor cores, which Vulkan offers as cooperative matrices (*coopmat*). They multiply `f16` and accumulate
//! in `f32`. A *fragment* is the matrix that a subgroup multiplies in one instruction.
//!
//! Vulkan does not say which thread holds which element of a fragment. So operands reach the tensor cores through
//! shared memory, and results leave through it. One array of [`Chunk`]s serves both, with eight `f16` or four `f32` in
//! each. Its rows have an odd pitch, so that the eight rows of one access lie in different banks.

pub(crate) mod conv_tile;
pub(crate) mod direct_conv;
mod epilogue;
pub(crate) mod flash_attention;
pub(crate) mod flash_tile;
pub(crate) mod gemm;
pub(crate) mod gemm_tile;
mod quantized;

use cubecl::prelude::cmma::{Matrix, MatrixIdent, MatrixLayout};
use cubecl::prelude::*;
use half::f16;

use super::Float4;
use super::gemm_args::has_item;
use crate::access::Chunk;
use crate::driver::Fragment;

/// Rounds eight values to `f16`.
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

/// Stores a `block` of rows × chunks in shared memory from `start` on. The `threads` loaded its chunks round-robin.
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

/// Which operand a fragment is, and how it lies in shared memory.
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
