//! How each element type lies in a register, and moving blocks in and out.
//!
//! Half-precision values are held as `f32`, and `Bool` as a `u32` of 0 or 1, so that masks are as wide as the
//! floats that they choose between. Every other type is held as itself.

use ferrule_runtime::graph::{DType, Scalar};
use ferrule_runtime::tensor_core::{bf16, f16};

use crate::copy::copy_plane;
use crate::memory::{Address, Plane};

/// Moves rows and columns between a plane and a register, where they are dense.
pub(super) type Transfer = unsafe fn(Plane, Address, usize, usize);

/// The type that a register of `dtype` holds.
pub(super) fn lane(dtype: DType) -> DType {
    match dtype {
        DType::F16 | DType::BF16 => DType::F32,
        DType::Bool => DType::U32,
        _ => dtype,
    }
}

pub(super) fn load(dtype: DType) -> Transfer {
    // SAFETY: each is called with the contract of `Code::run`.
    unsafe {
        match (dtype, dtype.bytes()) {
            (DType::F16, _) => |plane, register, r, c| convert(plane, dense(register, c), r, c, f16::to_f32),
            (DType::BF16, _) => |plane, register, r, c| convert(plane, dense(register, c), r, c, bf16::to_f32),
            (DType::Bool, _) => |plane, register, r, c| convert(plane, dense(register, c), r, c, |x: u8| u32::from(x)),
            (_, 1) => |plane, register, r, c| copy_plane(plane, dense(register, c), r, c, 1),
            (_, 2) => |plane, register, r, c| copy_plane(plane, dense(register, c), r, c, 2),
            (_, 4) => |plane, register, r, c| copy_plane(plane, dense(register, c), r, c, 4),
            _ => |plane, register, r, c| copy_plane(plane, dense(register, c), r, c, 8),
        }
    }
}

pub(super) fn store(dtype: DType) -> Transfer {
    // SAFETY: each is called with the contract of `Code::run`.
    unsafe {
        match (dtype, dtype.bytes()) {
            (DType::F16, _) => |plane, register, r, c| convert(dense(register, c), plane, r, c, f16::from_f32),
            (DType::BF16, _) => |plane, register, r, c| convert(dense(register, c), plane, r, c, bf16::from_f32),
            (DType::Bool, _) => |plane, register, r, c| convert(dense(register, c), plane, r, c, |x: u32| x as u8),
            (_, 1) => |plane, register, r, c| copy_plane(dense(register, c), plane, r, c, 1),
            (_, 2) => |plane, register, r, c| copy_plane(dense(register, c), plane, r, c, 2),
            (_, 4) => |plane, register, r, c| copy_plane(dense(register, c), plane, r, c, 4),
            _ => |plane, register, r, c| copy_plane(dense(register, c), plane, r, c, 8),
        }
    }
}

/// Loads the position of each element of a plane that has no memory.
pub(super) unsafe fn load_positions(plane: Plane, register: Address, rows: usize, columns: usize) {
    for (row, column) in (0..rows).flat_map(|row| (0..columns).map(move |column| (row, column))) {
        // SAFETY: the caller's register holds the block.
        unsafe { register.at::<i64>(row * columns + column).write(plane.at::<u8>(row, column).addr() as i64) }
    }
}

/// Sets the first `len` lanes of a register to `value`.
pub(super) unsafe fn fill(register: Address, value: Scalar, dtype: DType, len: usize) {
    let bytes = match lane(dtype) {
        DType::F64 => value.to_f64().to_bits(),
        DType::F32 => (value.to_f64() as f32).to_bits().into(),
        _ => value.to_i64() as u64,
    }
    .to_le_bytes();
    let everywhere = Plane { start: Address::of(&bytes), row_stride: 0, column_stride: 0 };
    // SAFETY: the source is one element, and the caller's register holds `len`.
    unsafe { copy_plane(everywhere, dense(register, len), 1, len, lane(dtype).bytes()) }
}

fn dense(register: Address, columns: usize) -> Plane {
    Plane { start: register, row_stride: columns as isize, column_stride: 1 }
}

unsafe fn convert<A, B>(from: Plane, to: Plane, rows: usize, columns: usize, convert: impl Fn(A) -> B) {
    for row in 0..rows {
        for column in 0..columns {
            // SAFETY: the caller's planes hold the block.
            unsafe { to.at::<B>(row, column).write_unaligned(convert(from.at::<A>(row, column).read_unaligned())) }
        }
    }
}
