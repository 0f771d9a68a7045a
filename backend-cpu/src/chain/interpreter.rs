//! The loop that takes tiles through a chain's operations.

use std::mem::MaybeUninit;
use std::ops::Range;

use ferrule_cpu_kernels::simd::{Simd, SimdKernel, math};

use super::emit::{ChainOp, ChainOperand, SLOTS};
use super::functions::{Tile, VECTORS};
use super::ir::Quantization;

/// A view, with its strides in bytes.
#[derive(Clone, Copy)]
pub(super) struct ViewCursor {
    pub(super) start: *mut u8,
    pub(super) row_bytes: isize,
    pub(super) column_bytes: isize,
    /// From one vector of a tile to the next.
    pub(super) stride: isize,
}

/// Covers some columns of all rows with tiles. The last tile in each direction overlaps the one before, so that there
/// is no remainder.
pub(super) struct ChainPass {
    pub(super) steps: *const [ChainOp],
    pub(super) ports: *const ViewCursor,
    pub(super) rows: usize,
    pub(super) columns: Range<usize>,
    /// The rows and the columns of a tile.
    pub(super) tile: (usize, usize),
}

/// Runs chains with calls, or chains without. A call spills all registers, which other chains should not pay for.
pub(super) struct ChainInterpreter<const CALLS: bool>;

impl<const CALLS: bool> SimdKernel for ChainInterpreter<CALLS> {
    type Args = ChainPass;

    #[inline(always)]
    unsafe fn run<S: Simd>(pass: &ChainPass) {
        let mut slots = MaybeUninit::<[[S; VECTORS]; SLOTS]>::uninit();
        let (height, width) = pass.tile;
        let mut row = 0;
        while row < pass.rows {
            let mut column = pass.columns.start;
            while column < pass.columns.end {
                let first_row = row.min(pass.rows - height);
                let first_column = column.min(pass.columns.end - width);
                let ports = pass.ports;
                let slots = slots.as_mut_ptr().cast();
                // SAFETY: by the caller's contract; a slot is read only after a step has saved to it.
                unsafe {
                    TileCursor::<S> { ports, slots, row: first_row as _, column: first_column as _ }
                        .run::<CALLS>(&*pass.steps)
                };
                column += width;
            }
            row += height;
        }
    }
}

/// Where a tile is.
#[derive(Clone, Copy)]
struct TileCursor<S> {
    ports: *const ViewCursor,
    slots: *mut [S; VECTORS],
    row: isize,
    column: isize,
}

impl<S: Simd> TileCursor<S> {
    /// The address of the tile's first vector in a view, and the distance to the next.
    #[inline(always)]
    unsafe fn in_view(self, view: u8) -> (*mut u8, isize) {
        // SAFETY: steps name only views that exist.
        let port = unsafe { &*self.ports.add(view.into()) };
        (port.start.wrapping_offset(self.row * port.row_bytes + self.column * port.column_bytes), port.stride)
    }

    #[inline(always)]
    unsafe fn vector(self, source: ChainOperand, index: usize) -> S {
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            match source {
                ChainOperand::Number(number) => S::splat(number),
                ChainOperand::Slot(slot) => (*self.slots.add(slot.into()))[index],
                ChainOperand::View(view) => {
                    let (start, stride) = self.in_view(view);
                    S::load(start.offset(index as isize * stride).cast())
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn run<const CALLS: bool>(self, steps: &[ChainOp]) {
        // SAFETY: the caller's views hold the tile.
        unsafe {
            let zero = S::splat(0.0);
            let one = S::splat(1.0);
            let mut tile = [zero; VECTORS];
            // Unrolled by a macro, since a loop that is not unrolled would put the tile in memory.
            macro_rules! each {
                (|$x:pat_param, $i:ident| $body:expr) => { each!(@ $x, $i, $body; 0 1 2 3 4 5 6 7) };
                (|$x:pat_param| $body:expr) => { each!(|$x, _i| $body) };
                (@ $x:pat_param, $i:ident, $body:expr; $($index:literal)*) => {{
                    $(tile[$index] = { let ($x, $i) = (tile[$index], $index as usize); $body };)*
                }};
            }
            macro_rules! at {
                ($view:expr, |$x:pat_param, $address:ident| $body:expr) => {{
                    let (start, stride) = self.in_view($view);
                    each!(|$x, i| {
                        let $address = start.offset(i as isize * stride);
                        $body
                    })
                }};
            }
            macro_rules! store {
                ($view:expr, $store:ident) => {
                    at!($view, |x, address| {
                        x.$store(address.cast());
                        x
                    })
                };
            }
            macro_rules! with {
                ($source:expr, |$x:pat_param, $y:ident| $body:expr) => {
                    match $source {
                        ChainOperand::View(view) => at!(view, |$x, address| {
                            let $y = S::load(address.cast());
                            $body
                        }),
                        ChainOperand::Slot(slot) => each!(|$x, i| {
                            let $y = self.vector(ChainOperand::Slot(slot), i);
                            $body
                        }),
                        ChainOperand::Number(number) => {
                            let $y = S::splat(number);
                            each!(|$x| $body)
                        }
                    }
                };
            }
            for step in steps {
                match *step {
                    ChainOp::Load(source) => with!(source, |_, y| y),
                    ChainOp::LoadU8(view) => at!(view, |_, address| S::load_u8(address)),
                    ChainOp::LoadI8(view) => at!(view, |_, address| S::load_i8(address)),
                    ChainOp::LoadI16(view) => at!(view, |_, address| S::load_i16(address)),
                    ChainOp::LoadF16(view) => at!(view, |_, address| S::load_f16(address)),
                    ChainOp::LoadBf16(view) => at!(view, |_, address| S::load_bf16(address)),
                    ChainOp::Save(slot) => each!(|x, i| {
                        self.slots.add(slot.into()).cast::<S>().add(i).write(x);
                        x
                    }),
                    ChainOp::Store(view) => store!(view, store),
                    ChainOp::Store8Bit(view) => store!(view, store_8bit),
                    ChainOp::StoreI16(view) => store!(view, store_i16),
                    ChainOp::StoreF16(view) => store!(view, store_f16),
                    ChainOp::StoreBf16(view) => store!(view, store_bf16),
                    ChainOp::StoreRounded(view) => at!(view, |x, address| {
                        x.store_rounded(x, address, S::LANES);
                        x
                    }),
                    ChainOp::Add(source) => with!(source, |x, y| x + y),
                    ChainOp::Sub(source) => with!(source, |x, y| x - y),
                    ChainOp::SubFrom(source) => with!(source, |x, y| y - x),
                    ChainOp::Mul(source) => with!(source, |x, y| x * y),
                    ChainOp::Div(source) => with!(source, |x, y| x / y),
                    ChainOp::DivInto(source) => with!(source, |x, y| y / x),
                    ChainOp::Min(source) => with!(source, |x, y| x.min(y)),
                    ChainOp::Max(source) => with!(source, |x, y| x.max(y)),
                    ChainOp::Less(source) => with!(source, |x, y| x.if_less(y, one, zero)),
                    ChainOp::LessOrEqual(source) => with!(source, |x, y| x.if_at_most(y, one, zero)),
                    ChainOp::AddI32(source) => with!(source, |x, y| x.add_i32(y)),
                    ChainOp::SubI32(source) => with!(source, |x, y| x.sub_i32(y)),
                    ChainOp::Quantize(source, 0.0, high) => {
                        with!(source, |x, y| (x.round() + y).max_or(zero).min_or(x.of(high)))
                    }
                    ChainOp::Quantize(source, low, high) => with!(source, |x, y| limited(x.round() + y, low, high)),
                    ChainOp::Requantize(steps) => each!(|x| requantized(x, steps)),
                    ChainOp::Select(a, b) => each!(|x, i| zero.if_less(x, self.vector(a, i), self.vector(b, i))),
                    ChainOp::I32ToF32 => each!(|x| x.i32_to_f32()),
                    ChainOp::ToF16 => each!(|x| x.round_to_f16()),
                    ChainOp::ToBf16 => each!(|x| x.round_to_bf16()),
                    ChainOp::ToInteger(low, high) => each!(|x| limited(x.truncate() + zero, low, high)),
                    ChainOp::Clamp(low, high) => each!(|x| math::clamp(x, low, high)),
                    ChainOp::LeakyRelu(slope) => each!(|x| x.if_less(zero, x * x.of(slope), x)),
                    ChainOp::Abs => each!(|x| x.and(u32::MAX >> 1)),
                    ChainOp::Round => each!(|x| x.round()),
                    ChainOp::Sqrt => each!(|x| x.sqrt()),
                    ChainOp::Call(_) if !CALLS => {}
                    ChainOp::Call(function) => {
                        let mut saved = tile;
                        function(&Tile(saved.as_mut_ptr().cast()));
                        each!(|_, i| saved[i])
                    }
                }
            }
        }
    }
}

/// `x` within the bounds, or 0 for NaN.
#[inline(always)]
fn limited<S: Simd>(x: S, low: f32, high: f32) -> S {
    x.if_at_most(x, math::clamp(x, low, high), x.of(0.0))
}

#[inline(always)]
fn requantized<S: Simd>(x: S, Quantization { scale, inverse, zero, bounds }: Quantization) -> S {
    let x = x.max_or(x.of(bounds.0)).min_or(x.of(bounds.1));
    // One correction by the exact remainder turns the product with a rounded reciprocal into the rounded quotient.
    let estimate = x * x.of(inverse);
    let quotient =
        if S::HAS_FMA { estimate.mul_add(x.of(-scale), x).mul_add(x.of(inverse), estimate) } else { x / x.of(scale) };
    quotient.round() + x.of(zero)
}
