//! How each element type lies in a register, and moving blocks in and out.
//!
//! Half-precision values are held as `f32`. Every other type is held as itself, and `Bool` is a byte of 0 or 1.

use ferrule_cpu_kernels::SimdLevel;
use ferrule_cpu_kernels::copy::copy_plane;
use ferrule_cpu_kernels::memory::{Address, Plane};
use ferrule_cpu_kernels::simd::{KernelFn, Simd, SimdKernel};
use ferrule_runtime::graph::{DType, Scalar};
use ferrule_runtime::tensor_core::{bf16, f16};

/// The most elements in a block, and so the lanes of a register.
pub(super) const BLOCK: usize = 512;

/// A block of a plane, and a register in which it is dense.
pub(super) struct TransferArgs {
    pub(super) plane: Plane,
    pub(super) register: Address,
    pub(super) rows: usize,
    pub(super) columns: usize,
}

/// Copies a block in one direction. Both sides must hold the block.
pub(super) type Transfer = KernelFn<TransferArgs>;

/// The type that a register of `dtype` holds.
pub(super) fn lane(dtype: DType) -> DType {
    match dtype {
        DType::F16 | DType::BF16 => DType::F32,
        _ => dtype,
    }
}

pub(super) fn load(dtype: DType, level: SimdLevel) -> Transfer {
    match (dtype, dtype.bytes()) {
        (DType::F16, _) => level.dispatch::<HalfTransfer<false, true>>(),
        (DType::BF16, _) => level.dispatch::<HalfTransfer<true, true>>(),
        (_, 1) => level.dispatch::<RawTransfer<1, true>>(),
        (_, 2) => level.dispatch::<RawTransfer<2, true>>(),
        (_, 4) => level.dispatch::<RawTransfer<4, true>>(),
        _ => level.dispatch::<RawTransfer<8, true>>(),
    }
}

pub(super) fn store(dtype: DType, level: SimdLevel) -> Transfer {
    match (dtype, dtype.bytes()) {
        (DType::F16, _) => level.dispatch::<HalfTransfer<false, false>>(),
        (DType::BF16, _) => level.dispatch::<HalfTransfer<true, false>>(),
        (_, 1) => level.dispatch::<RawTransfer<1, false>>(),
        (_, 2) => level.dispatch::<RawTransfer<2, false>>(),
        (_, 4) => level.dispatch::<RawTransfer<4, false>>(),
        _ => level.dispatch::<RawTransfer<8, false>>(),
    }
}

/// Loads the position of each element of a plane that has no memory.
pub(super) struct Positions;

impl SimdKernel for Positions {
    type Args = TransferArgs;

    #[inline(always)]
    unsafe fn run<S: Simd>(&TransferArgs { plane, register, rows, columns }: &TransferArgs) {
        for row in 0..rows {
            let mut position = plane.at::<u8>(row, 0).addr() as i64;
            // SAFETY: the caller's register is aligned and holds the block.
            for lane in unsafe { std::slice::from_raw_parts_mut(register.at::<i64>(row * columns), columns) } {
                *lane = position;
                position += plane.column_stride as i64;
            }
        }
    }
}

/// Sets the first `len` lanes of a register to `value`.
pub(super) unsafe fn fill(level: SimdLevel, register: Address, value: Scalar, dtype: DType, len: usize) {
    let bits = match lane(dtype) {
        DType::F64 => value.to_f64().to_bits(),
        DType::F32 => (value.to_f64() as f32).to_bits().into(),
        _ => value.to_i64() as u64,
    };
    let bytes = bits.to_le_bytes();
    let plane = Plane { start: Address::of(&bytes), row_stride: 0, column_stride: 0 };
    if lane(dtype).bytes() == size_of::<u64>() {
        // SAFETY: the caller's register is aligned and holds `len`.
        return unsafe { std::slice::from_raw_parts_mut(register.at::<u64>(0), len) }.fill(bits);
    }
    // SAFETY: the source is one element, and the caller's register holds `len`.
    unsafe { load(lane(dtype), level)(&TransferArgs { plane, register, rows: 1, columns: len }) }
}

/// Elements of a table, for `len` lanes of a register.
pub(super) struct LookUp {
    pub(super) table: Address,
    /// The table's last index.
    pub(super) last: i64,
    /// A register of `i64`. Without one, each index is `counter`.
    pub(super) indices: Option<Address>,
    pub(super) counter: i64,
    pub(super) register: Address,
    pub(super) len: usize,
}

pub(super) fn look_up(dtype: DType, level: SimdLevel) -> KernelFn<LookUp> {
    // SAFETY: each is called with a table that holds its last index, and registers that hold the lanes.
    unsafe {
        match (dtype, dtype.bytes()) {
            (DType::F16, _) => |all| all.read(f16::to_f32),
            (DType::BF16, _) => |all| all.read(bf16::to_f32),
            (_, 1) => level.dispatch::<Elements<u8>>(),
            (_, 2) => level.dispatch::<Elements<u16>>(),
            (_, 4) => level.dispatch::<Elements<u32>>(),
            _ => level.dispatch::<Elements<u64>>(),
        }
    }
}

impl LookUp {
    #[inline(always)]
    unsafe fn read<A, B: Copy>(&self, convert: impl Fn(A) -> B) {
        // SAFETY: the caller's, and indices are kept inside the table.
        unsafe {
            let at = |index: i64| convert(self.table.at::<A>(index.min(self.last).max(0) as usize).read_unaligned());
            let lanes = std::slice::from_raw_parts_mut(self.register.at::<B>(0), self.len);
            match self.indices {
                Some(indices) => {
                    for (i, lane) in lanes.iter_mut().enumerate() {
                        *lane = at(indices.at::<i64>(i).read());
                    }
                }
                None => lanes.fill(at(self.counter)),
            }
        }
    }
}

/// Looks up elements that lie in a register as they do in memory.
struct Elements<T>(T);

impl<T: Copy> SimdKernel for Elements<T> {
    type Args = LookUp;

    #[inline(always)]
    unsafe fn run<S: Simd>(all: &LookUp) {
        // SAFETY: the caller upholds this function's contract.
        unsafe { all.read(|element: T| element) }
    }
}

impl TransferArgs {
    fn dense(&self) -> Plane {
        Plane { start: self.register, row_stride: self.columns as isize, column_stride: 1 }
    }
}

/// Moves `bf16`, or else `f16`, by way of a dense copy, which is converted in whole vectors.
struct HalfTransfer<const BF16: bool, const LOADS: bool>;

impl<const BF16: bool, const LOADS: bool> SimdKernel for HalfTransfer<BF16, LOADS> {
    type Args = TransferArgs;

    #[inline(always)]
    unsafe fn run<S: Simd>(block: &TransferArgs) {
        let mut narrow = [0u16; BLOCK];
        let narrow = Address(narrow.as_mut_ptr().cast());
        let dense = TransferArgs { register: narrow, ..*block };
        // SAFETY: the caller's register holds the block in whole vectors, as `narrow` does.
        unsafe {
            if LOADS {
                RawTransfer::<2, true>::run::<S>(&dense);
            }
            for at in (0..block.rows * block.columns).step_by(S::LANES) {
                let wide = block.register.at::<f32>(at);
                let half = narrow.at::<u16>(at).cast();
                match (LOADS, BF16) {
                    (true, true) => S::load_bf16(half).store(wide),
                    (true, false) => S::load_f16(half).store(wide),
                    (false, true) => S::load(wide).round_to_bf16().store_bf16(half),
                    (false, false) => S::load(wide).store_f16(half),
                }
            }
            if !LOADS {
                RawTransfer::<2, false>::run::<S>(&dense);
            }
        }
    }
}

/// Copies elements of `WIDTH` bytes unchanged. A block's rows are short, so a `memcpy` call for each would show.
struct RawTransfer<const WIDTH: usize, const LOADS: bool>;

impl<const WIDTH: usize, const LOADS: bool> SimdKernel for RawTransfer<WIDTH, LOADS> {
    type Args = TransferArgs;

    #[inline(always)]
    unsafe fn run<S: Simd>(block: &TransferArgs) {
        let (from, to) = if LOADS { (block.plane, block.dense()) } else { (block.dense(), block.plane) };
        let words = block.columns * WIDTH / size_of::<f32>();
        let repeats = WIDTH == size_of::<f32>() && from.column_stride == 0;
        let is_words = (block.columns * WIDTH).is_multiple_of(size_of::<f32>()) && 2 * words >= S::LANES;
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            if WIDTH == size_of::<u64>() && from.column_stride == 0 && LOADS {
                for row in 0..block.rows {
                    let lanes = std::slice::from_raw_parts_mut(to.at::<u64>(row, 0), block.columns);
                    lanes.fill(from.at::<u64>(row, 0).read_unaligned());
                }
                return;
            }
            if !is_words || to.column_stride != 1 || (from.column_stride != 1 && !repeats) {
                return copy_plane(from, to, block.rows, block.columns, WIDTH);
            }
            for row in 0..block.rows {
                let from = from.from(row, 0, WIDTH).start.at::<f32>(0);
                let to = to.from(row, 0, WIDTH).start.at::<f32>(0);
                let first = S::splat(from.read_unaligned());
                for at in (0..words.div_ceil(S::LANES)).map(|vector| vector * S::LANES) {
                    let vector = if repeats { first } else { S::load_up_to(from.add(at), words - at) };
                    vector.store_up_to(to.add(at), words - at);
                }
            }
        }
    }
}
