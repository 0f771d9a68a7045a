//! Kernels on tensor cores, which Vulkan offers as cooperative matrices (*coopmat*). They multiply `f16` or `bf16`, and
//! accumulate in `f32`. A *fragment* is the matrix that a subgroup multiplies in one instruction.
//!
//! Vulkan does not say which thread holds which element of a fragment. So unless a kernel knows the [layout], operands
//! reach the tensor cores through shared memory, and results leave through it. One array of [`Chunk`]s serves both, with eight
//! halves or four `f32` in each. Its rows have an odd pitch, so that the eight rows of one access lie in different banks.

pub(crate) mod conv_tile;
pub(crate) mod direct_conv;
mod epilogue;
pub(crate) mod flash_attention;
pub(crate) mod flash_tile;
pub(crate) mod gemm;
pub(crate) mod gemm_tile;
pub(crate) mod layout;
mod matrix;
pub(crate) mod peak;
pub(crate) mod probe;
mod quantized;
pub(crate) mod register_flash;
pub(crate) mod register_flash_tile;

use cubecl::prelude::*;
use ferrule_runtime::graph::DType;
use half::f16;

use super::Float4;
use super::gemm_args::has_item;
use crate::access::Chunk;
use crate::scalar::encode_bf16;
use crate::shader::note_rounding;

/// Rounds two values to half precision.
#[cube]
fn pack_pair(low: f32, high: f32, #[comptime] dtype: DType) -> u32 {
    if comptime![dtype == DType::BF16] {
        u32::cast_from(encode_bf16(low)) | (u32::cast_from(encode_bf16(high)) << 16)
    } else {
        let mut pair = Vector::<f32, Const<2>>::new(low);
        pair.insert(1usize, high);
        u32::reinterpret(Vector::<f16, Const<2>>::cast_from(pair))
    }
}

/// Rounds eight.
#[cube]
fn pack(low: Float4, high: Float4, #[comptime] dtype: DType) -> Chunk {
    let mut chunk = Chunk::new(0u32);
    #[unroll]
    for word in 0..4usize {
        let values = if comptime![word < 2] { low } else { high };
        let first = values.extract(comptime![word % 2 * 2]);
        chunk.insert(word, pack_pair(first, values.extract(comptime![word % 2 * 2 + 1]), dtype));
    }
    chunk
}

/// Takes note of values that may be too large for the type that they are packed into.
#[cube]
#[allow(unused_variables, reason = "the macro hides that the intrinsic reads them")]
fn note_packing(value: f32) {
    intrinsic!(|scope| note_rounding(scope, value.read_value(scope)))
}

/// Stores a `block` of rows × chunks in shared memory from `start` on. The `threads` loaded its chunks round-robin, and are a
/// multiple of those of a row.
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

/// The same for any number of threads, and a `place` that is a start and a pitch.
#[cube]
fn store_rows(
    shared: &mut Shared<[Chunk]>,
    fetched: &Array<Chunk>,
    #[comptime] place: (usize, usize),
    #[comptime] block: (usize, usize),
    #[comptime] threads: usize,
) {
    let (start, pitch) = comptime![place];
    let (rows, chunks) = comptime![block];
    #[unroll]
    for i in 0..fetched.len() {
        let item = UNIT_POS as usize + comptime![i * threads];
        if has_item(i, comptime![rows * chunks], threads) {
            shared[item / chunks * pitch + item % chunks + start] = fetched[i];
        }
    }
}
