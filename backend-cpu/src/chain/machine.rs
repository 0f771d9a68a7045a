//! The loop that takes tiles through a chain's steps.

use std::mem::MaybeUninit;
use std::ops::Range;

use ferrule_runtime::graph::UnaryOp;

use super::formula::Steps;
use super::steps::{Source, Step};
use crate::SimdLevel;
use crate::simd::{Entry, GROUP, Group, Routine, Simd, math};

/// The vectors in a tile: enough to hide each step's latency, and half of the fewest registers.
pub(crate) const VECTORS: usize = 8;

/// How many tiles can be saved at once.
pub(super) const SLOTS: usize = 8;

/// A view, with distances in bytes.
#[derive(Clone, Copy)]
pub(super) struct Port {
    pub(super) start: *mut u8,
    pub(super) row_bytes: isize,
    pub(super) column_bytes: isize,
    /// From one vector of a tile to the next.
    pub(super) stride: isize,
}

/// Covers some columns of all rows with tiles. The last in each direction moves back to end with them.
pub(super) struct Pass {
    pub(super) steps: *const [Step],
    pub(super) ports: *const Port,
    pub(super) rows: usize,
    pub(super) columns: Range<usize>,
    /// The rows and the columns of a tile.
    pub(super) tile: (usize, usize),
}

/// Takes passes through chains that have calls, or none. A call saves all registers, which other steps should not pay for.
pub(super) struct Machine<const CALLS: bool>;

impl<const CALLS: bool> Routine for Machine<CALLS> {
    type Args = Pass;

    #[inline(always)]
    unsafe fn run<S: Simd>(pass: &Pass) {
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
                // SAFETY: the caller's; a slot is read only after a step has saved to it.
                unsafe {
                    Place::<S> { ports, slots, row: first_row as _, column: first_column as _ }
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
struct Place<S> {
    ports: *const Port,
    slots: *mut [S; VECTORS],
    row: isize,
    column: isize,
}

impl<S: Simd> Place<S> {
    /// The address of the tile's first vector in a view, and the distance to the next.
    #[inline(always)]
    unsafe fn in_view(self, view: u8) -> (*mut u8, isize) {
        // SAFETY: steps name only views that exist.
        let port = unsafe { &*self.ports.add(view.into()) };
        (port.start.wrapping_offset(self.row * port.row_bytes + self.column * port.column_bytes), port.stride)
    }

    #[inline(always)]
    unsafe fn vector(self, source: Source, index: usize) -> S {
        // SAFETY: the caller's.
        unsafe {
            match source {
                Source::Number(number) => S::splat(number),
                Source::Slot(slot) => (*self.slots.add(slot.into()))[index],
                Source::View(view) => {
                    let (start, stride) = self.in_view(view);
                    S::load(start.offset(index as isize * stride).cast())
                }
            }
        }
    }

    #[inline(always)]
    unsafe fn run<const CALLS: bool>(self, steps: &[Step]) {
        // SAFETY: the caller's views hold the tile.
        unsafe {
            let zero = S::splat(0.0);
            let one = S::splat(1.0);
            let mut tile = [zero; VECTORS];
            // Spelled out, since a loop that is not unrolled would put the tile in memory.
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
                        Source::View(view) => at!(view, |$x, address| {
                            let $y = S::load(address.cast());
                            $body
                        }),
                        Source::Slot(slot) => each!(|$x, i| {
                            let $y = self.vector(Source::Slot(slot), i);
                            $body
                        }),
                        Source::Number(number) => {
                            let $y = S::splat(number);
                            each!(|$x| $body)
                        }
                    }
                };
            }
            for step in steps {
                match *step {
                    Step::Load(source) => with!(source, |_, y| y),
                    Step::LoadU8(view) => at!(view, |_, address| S::load_u8(address)),
                    Step::LoadI8(view) => at!(view, |_, address| S::load_i8(address)),
                    Step::LoadI16(view) => at!(view, |_, address| S::load_i16(address)),
                    Step::LoadF16(view) => at!(view, |_, address| S::load_f16(address)),
                    Step::Save(slot) => each!(|x, i| {
                        self.slots.add(slot.into()).cast::<S>().add(i).write(x);
                        x
                    }),
                    Step::Store(view) => store!(view, store),
                    Step::StoreBytes(view) => store!(view, store_bytes),
                    Step::StoreI16(view) => store!(view, store_i16),
                    Step::StoreF16(view) => store!(view, store_f16),
                    Step::Add(source) => with!(source, |x, y| x + y),
                    Step::Sub(source) => with!(source, |x, y| x - y),
                    Step::SubFrom(source) => with!(source, |x, y| y - x),
                    Step::Mul(source) => with!(source, |x, y| x * y),
                    Step::Div(source) => with!(source, |x, y| x / y),
                    Step::DivInto(source) => with!(source, |x, y| y / x),
                    Step::Min(source) => with!(source, |x, y| x.min(y)),
                    Step::Max(source) => with!(source, |x, y| x.max(y)),
                    Step::Less(source) => with!(source, |x, y| x.if_less(y, one, zero)),
                    Step::AtMost(source) => with!(source, |x, y| x.if_at_most(y, one, zero)),
                    Step::AddWords(source) => with!(source, |x, y| x.add_words(y)),
                    Step::SubWords(source) => with!(source, |x, y| x.sub_words(y)),
                    Step::Quantize(source, 0.0, high) => {
                        with!(source, |x, y| (x.round() + y).max_or(zero).min_or(x.of(high)))
                    }
                    Step::Quantize(source, low, high) => with!(source, |x, y| limited(x.round() + y, low, high)),
                    Step::Requantize(steps) => each!(|x| requantized(x, steps)),
                    Step::Select(a, b) => each!(|x, i| zero.if_less(x, self.vector(a, i), self.vector(b, i))),
                    Step::WordToFloat => each!(|x| x.words_to_floats()),
                    Step::ToHalf => each!(|x| x.round_to_f16()),
                    Step::ToInteger(low, high) => each!(|x| limited(x.truncate() + zero, low, high)),
                    Step::Clamp(low, high) => each!(|x| math::clamp(x, low, high)),
                    Step::Leaky(slope) => each!(|x| x.if_less(zero, x * x.of(slope), x)),
                    Step::Abs => each!(|x| x.and(u32::MAX >> 1)),
                    Step::Round => each!(|x| x.round()),
                    Step::Sqrt => each!(|x| x.sqrt()),
                    Step::Call(_) if !CALLS => {}
                    Step::Call(function) => {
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
fn requantized<S: Simd>(x: S, Steps { scale, inverse, zero, bounds }: Steps) -> S {
    let x = x.max_or(x.of(bounds.0)).min_or(x.of(bounds.1));
    // One correction by the exact remainder makes the product with a rounded inverse the rounded quotient.
    let estimate = x * x.of(inverse);
    let quotient =
        if S::FUSES { estimate.mul_add(x.of(-scale), x).mul_add(x.of(inverse), estimate) } else { x / x.of(scale) };
    quotient.round() + x.of(zero)
}

/// A tile in memory.
pub(super) struct Tile(*mut f32);

/// The routine that applies a function to a tile.
pub(super) fn function(op: UnaryOp, level: SimdLevel) -> Option<Entry<Tile>> {
    macro_rules! routine {
        ($function:path) => {{
            struct Function;

            impl Routine for Function {
                type Args = Tile;

                #[inline(always)]
                unsafe fn run<S: Simd>(&Tile(start): &Tile) {
                    for at in (0..VECTORS / GROUP).map(|group| start.wrapping_add(group * GROUP * S::LANES)) {
                        // SAFETY: the caller's.
                        unsafe { $function(Group::<S>::load(at)).store(at) }
                    }
                }
            }
            Some(level.entry::<Function>())
        }};
    }
    match op {
        UnaryOp::Exp => routine!(math::exp),
        UnaryOp::Tanh => routine!(math::tanh),
        UnaryOp::Erf => routine!(math::erf),
        UnaryOp::Sigmoid => routine!(math::sigmoid),
        UnaryOp::Gelu => routine!(math::gelu),
        UnaryOp::GeluTanh => routine!(math::gelu_tanh),
        _ => None,
    }
}
