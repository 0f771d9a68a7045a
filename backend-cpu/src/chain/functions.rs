//! The transcendental functions that a chain calls on a tile.

use ferrule_cpu_kernels::SimdLevel;
use ferrule_cpu_kernels::epilogue::BLOCK_VECTORS;
use ferrule_cpu_kernels::simd::{GROUP, Group, KernelFn, Simd, SimdKernel, math};
use ferrule_runtime::graph::UnaryOp;

use super::ir::Unary;

/// The vectors in a tile: enough to hide each operation's latency, and half of the registers of AVX2.
pub(super) const VECTORS: usize = 8;

// A GEMM's blocks are then whole tiles.
const _: () = assert!(BLOCK_VECTORS.is_multiple_of(VECTORS));

/// A tile in memory.
pub(super) struct Tile(pub(super) *mut f32);

/// The kernel that applies a function to a tile.
pub(super) fn function(op: Unary, level: SimdLevel) -> Option<KernelFn<Tile>> {
    macro_rules! kernel {
        ($function:path) => {{
            struct Function;

            impl SimdKernel for Function {
                type Args = Tile;

                #[inline(always)]
                unsafe fn run<S: Simd>(&Tile(start): &Tile) {
                    for at in (0..VECTORS / GROUP).map(|group| start.wrapping_add(group * GROUP * S::LANES)) {
                        // SAFETY: the caller upholds this function's contract.
                        unsafe { $function(Group::<S>::load(at)).store(at) }
                    }
                }
            }
            Some(level.dispatch::<Function>())
        }};
    }
    let Unary::Function(op) = op else { return if op == Unary::Silu { kernel!(math::silu) } else { None } };
    match op {
        UnaryOp::Exp => kernel!(math::exp),
        UnaryOp::Expm1 => kernel!(math::expm1),
        UnaryOp::Atan => kernel!(math::atan),
        UnaryOp::Tanh => kernel!(math::tanh),
        UnaryOp::Erf => kernel!(math::erf),
        UnaryOp::Sigmoid => kernel!(math::sigmoid),
        UnaryOp::Gelu => kernel!(math::gelu),
        UnaryOp::GeluTanh => kernel!(math::gelu_tanh),
        _ => None,
    }
}
