//! How kernels access tensors: through strides, and through the scalar programs that are fused into them as prologues
//! and epilogues.

mod constant;
mod evaluate;
mod fused;
mod index;
mod memory;

pub(crate) use constant::Constant;
pub(crate) use evaluate::StoreBatch;
pub(crate) use fused::{Fused, Fusion};
pub(crate) use index::{Axes, Divisor, Strides, check_size, snapshot, use_wide_products};
pub(crate) use memory::{CHUNK, Chunk, Memory, View, register_type};
