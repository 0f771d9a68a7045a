//! GEMM and GEMV: `C = A · B`, where A is M × K and B is K × N.
//!
//! B, usually the weights, is packed once into panels by a [`PanelPacking`]. A is read in place. [`BatchedGemm`]
//! multiplies `f32` (with `f32`, `f16` or `bf16` weights), `bf16`, int16 and int8; [`QuantizedGemm`] multiplies `f32` by
//! quantised weights of any format. Both switch to a GEMV kernel when M is small, as it is in decoding.

pub(crate) mod amx;
#[cfg(target_arch = "aarch64")]
mod arm;
mod batched;
mod blocked;
mod blocking;
mod gemv;
mod half_weights;
mod microkernel;
mod pack;
mod quantized;
pub(crate) mod tasks;
mod types;

pub(crate) use self::batched::packed_positions;
pub use self::batched::{BatchedGemm, PackedWeights, without_broadcast};
pub(crate) use self::blocked::{Gemm, PackedRhs};
pub use self::blocking::Blocking;
pub(crate) use self::blocking::MAX_TASK_ROWS;
pub use self::half_weights::HalfFormat;
pub(crate) use self::microkernel::Segment;
pub use self::pack::PanelPacking;
pub use self::quantized::{PackedPanels, QuantizedGemm, QuantizedShape};
pub use self::types::GemmType;
