//! The kernels for an input that may be rounded to 8 bits, as in `ggml_vec_dot_q4_0_q8_0` of ggml-org/llama.cpp.
//!
//! Each group of the input gets a scale of its own. Its dot product with a group of codes is an exact integer, which is
//! then scaled. A lane takes one column, so nothing is summed across lanes. Both kernels do the same arithmetic in the same
//! order, so a row's result does not depend on the other rows.

use std::marker::PhantomData;

use ferrule_tensor_core::blocks::UNIT;

use super::panel::{CodeKind, Cursor, Format, QUADS, Strip, with_codes};
use crate::simd::{KernelFn, Simd, SimdKernel, SimdLevel, prefetch, with_simd};

/// The panels that a GEMV streams at once, and how many bytes ahead it prefetches each.
pub(super) const GEMV_PANELS: usize = 4;
pub(super) const PREFETCH_DISTANCE: usize = 1024;

/// The panels of a GEMM's register tile, and the units of them that it decodes at a time, into the L1 cache.
pub(super) const GEMM_PANELS: usize = 2;
const K_BLOCK: usize = 16;

/// The vectors of a decoded unit of one panel: its quads, and the scales and offsets of each half.
const DECODED: usize = QUADS + 4;
pub(super) const DECODED_VECTORS: usize = K_BLOCK * DECODED * GEMM_PANELS;

/// A unit of the input. Unless its halves are rounded apart, the second scale and sum are those of the whole.
#[repr(C)]
pub(super) struct RoundedUnit {
    /// Each is four `i8`.
    quads: [f32; QUADS],
    scales: [f32; 2],
    /// The sums of the rounded values.
    sums: [f32; 2],
}

pub(super) struct RoundRow {
    pub(super) from: *const f32,
    pub(super) to: *mut RoundedUnit,
    pub(super) units: usize,
    pub(super) has_halves: bool,
}

impl SimdKernel for RoundRow {
    type Args = Self;

    #[inline(always)]
    unsafe fn run<S: Simd>(row: &Self) {
        for unit in 0..row.units {
            // SAFETY: the caller's rows have so many units.
            unsafe {
                let from = row.from.add(unit * UNIT);
                let to = &mut *row.to.add(unit);
                let codes = to.quads.as_mut_ptr().cast::<u8>();
                if row.has_halves {
                    [to.scales[0], to.sums[0]] = round::<S, { UNIT / 2 }>(from, codes);
                    [to.scales[1], to.sums[1]] = round::<S, { UNIT / 2 }>(from.add(UNIT / 2), codes.add(UNIT / 2));
                } else {
                    [to.scales[1], to.sums[1]] = round::<S, UNIT>(from, codes);
                }
            }
        }
    }
}

/// Writes a group's codes, and gives its scale and its sum.
#[inline(always)]
unsafe fn round<S: Simd, const LEN: usize>(from: *const f32, to: *mut u8) -> [f32; 2] {
    // SAFETY: the caller's group has so many elements.
    unsafe {
        // As an integer, a NaN is the greatest magnitude, and so it reaches the scale.
        let mut peak = 0;
        for bits in from.cast::<[u32; LEN]>().read_unaligned() {
            peak = peak.max(bits & !(1 << 31));
        }
        let scale = f32::from_bits(peak) / 127.0;
        let inverse = S::splat(if scale >= f32::MIN_POSITIVE { scale.recip() } else { 0.0 });
        let mut sum = S::splat(0.0);
        for at in (0..LEN).step_by(S::LANES) {
            let codes = (S::load(from.add(at)) * inverse).round();
            codes.store_8bit(to.add(at));
            sum = sum + codes;
        }
        [scale, scale * sum.sum()]
    }
}

/// Some rows times a strip, into `sums`.
pub(super) struct Product {
    pub(super) format: *const Format,
    pub(super) strip: Strip,
    pub(super) units: usize,
    /// Rows of [`RoundedUnit`], or of what the kernel for floats reads.
    pub(super) rows: *const [*const f32],
    /// It is padded to whole tiles.
    pub(super) sums: *mut f32,
    pub(super) pitch: usize,
    /// Room for [`DECODED_VECTORS`].
    pub(super) decoded: *mut f32,
}

/// The kernels for one row and for several.
pub(super) fn kernels(level: SimdLevel, format: &Format) -> [KernelFn<Product>; 2] {
    with_simd!(level, S => with_codes!(format.layout.codes, Kind, BITS => {
        if const { S::HAS_INT8 || cfg!(target_arch = "aarch64") } && level.has_dot_products() {
            [S::enter_with_vnni::<Gemv<Kind, true, BITS>>, gemm::<S, Kind, true, BITS>]
        } else {
            [S::enter::<Gemv<Kind, false, BITS>>, gemm::<S, Kind, false, BITS>]
        }
    }))
}

/// Adds a group's dot products to the results, and clears them.
#[inline(always)]
fn add_group<S: Simd, const DOT: bool, const BITS: u32, const PANELS: usize>(
    results: &mut [S; PANELS],
    dots: &mut [S; PANELS],
    [scales, offsets]: &[[S; PANELS]; 2],
    x: &RoundedUnit,
    half: usize,
) {
    for panel in 0..PANELS {
        let result = results[panel];
        let shifted = offsets[panel].mul_add(result.of(x.sums[half]), result);
        results[panel] =
            dots[panel].finish_dot::<DOT, BITS>().mul_add(scales[panel] * result.of(x.scales[half]), shifted);
        dots[panel] = result.of(0.0);
    }
}

struct Gemv<Kind, const DOT: bool, const BITS: u32>(PhantomData<Kind>);

impl<Kind: CodeKind, const DOT: bool, const BITS: u32> SimdKernel for Gemv<Kind, DOT, BITS> {
    type Args = Product;

    #[inline(always)]
    unsafe fn run<S: Simd>(args: &Product) {
        // SAFETY: the caller's row and panels have so many units, and its sums are padded to whole tiles.
        unsafe {
            let format = &*args.format;
            let unit_bytes = format.bytes_per_unit();
            let row = std::slice::from_raw_parts((&*args.rows)[0].cast::<RoundedUnit>(), args.units);
            for first in (0..args.strip.panels).step_by(GEMV_PANELS) {
                let mut cursor = Cursor::<GEMV_PANELS>::new::<S>(format, args.strip, first, 0);
                let mut results = [S::splat(0.0); GEMV_PANELS];
                let mut dots = results;
                for x in row {
                    cursor.prefetch::<S>(unit_bytes, PREFETCH_DISTANCE);
                    Self::add_half::<S, 0>(&mut dots, &cursor, x, &format.levels);
                    if format.has_halves() {
                        add_group::<S, DOT, BITS, _>(&mut results, &mut dots, &cursor.factors(0), x, 0);
                    }
                    Self::add_half::<S, 1>(&mut dots, &cursor, x, &format.levels);
                    add_group::<S, DOT, BITS, _>(
                        &mut results,
                        &mut dots,
                        &cursor.factors(format.has_halves().into()),
                        x,
                        1,
                    );
                    cursor.advance::<S>();
                }
                for (panel, result) in (first..).zip(results) {
                    result.store(args.sums.add(panel * S::LANES));
                }
            }
        }
    }
}

impl<Kind: CodeKind, const DOT: bool, const BITS: u32> Gemv<Kind, DOT, BITS> {
    #[inline(always)]
    unsafe fn add_half<S: Simd, const HALF: usize>(
        dots: &mut [S; GEMV_PANELS],
        cursor: &Cursor<'_, GEMV_PANELS>,
        x: &RoundedUnit,
        levels: &[u8; 16],
    ) {
        for quad in HALF * QUADS / 2..(HALF + 1) * QUADS / 2 {
            for (panel, dot) in dots.iter_mut().enumerate() {
                // SAFETY: the caller's cursor lies in its panels.
                *dot = unsafe {
                    dot.dot_codes::<DOT, BITS>(
                        Kind::quad(cursor.unit::<S>(panel), quad, levels),
                        S::splat(x.quads[quad]),
                    )
                };
            }
        }
    }
}

/// A K block of the panels of one register tile.
struct KBlock<'a> {
    product: &'a Product,
    first_panel: usize,
    first_unit: usize,
    units: usize,
}

/// Decodes one K block at a time, and multiplies all rows by it.
unsafe fn gemm<S: Simd, Kind: CodeKind, const DOT: bool, const BITS: u32>(product: &Product) {
    for first_panel in (0..product.strip.panels).step_by(GEMM_PANELS) {
        for first_unit in (0..product.units).step_by(K_BLOCK) {
            let block = KBlock { product, first_panel, first_unit, units: K_BLOCK.min(product.units - first_unit) };
            // SAFETY: the caller upholds the contract of a kernel.
            unsafe {
                S::enter::<Decode<'_, Kind>>(&block);
                if DOT {
                    S::enter_with_vnni::<Multiply<'_, DOT, BITS>>(&block);
                } else {
                    S::enter::<Multiply<'_, DOT, BITS>>(&block);
                }
            }
        }
    }
}

struct Decode<'a, Kind>(PhantomData<(&'a (), Kind)>);

impl<'a, Kind: CodeKind> SimdKernel for Decode<'a, Kind> {
    type Args = KBlock<'a>;

    #[inline(always)]
    unsafe fn run<S: Simd>(block: &KBlock<'a>) {
        // SAFETY: the caller's panels have these units, and its buffer has room for them.
        unsafe {
            let format = &*block.product.format;
            let mut cursor =
                Cursor::<GEMM_PANELS>::new::<S>(format, block.product.strip, block.first_panel, block.first_unit);
            for unit in 0..block.units {
                let vectors = block.product.decoded.cast::<[[S; GEMM_PANELS]; DECODED]>().add(unit);
                let (quads, factors) = (*vectors).split_at_mut(QUADS);
                for (quad, vectors) in quads.iter_mut().enumerate() {
                    for (panel, vector) in vectors.iter_mut().enumerate() {
                        *vector = Kind::quad(cursor.unit::<S>(panel), quad, &format.levels);
                    }
                }
                if format.has_halves() {
                    [factors[0], factors[1]] = cursor.factors(0);
                }
                [factors[2], factors[3]] = cursor.factors(format.has_halves().into());
                cursor.advance::<S>();
            }
        }
    }
}

struct Multiply<'a, const DOT: bool, const BITS: u32>(PhantomData<&'a ()>);

impl<'a, const DOT: bool, const BITS: u32> SimdKernel for Multiply<'a, DOT, BITS> {
    type Args = KBlock<'a>;

    #[inline(always)]
    unsafe fn run<S: Simd>(block: &KBlock<'a>) {
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            let product = block.product;
            let format = &*product.format;
            let rows = product.rows.len();
            // The tiles share the prefetching of the next K block, or else of the first one of the next panels.
            let next_unit = (block.first_unit + block.units) % product.units;
            let next_panel = block.first_panel + if next_unit == 0 { GEMM_PANELS } else { 0 };
            let unit_bytes = format.bytes_per_unit() * S::LANES;
            let mut ahead = Ahead {
                address: product
                    .strip
                    .start
                    .wrapping_add(next_panel * product.strip.panel_bytes + next_unit * unit_bytes),
                panel_bytes: product.strip.panel_bytes,
                step: unit_bytes.div_ceil(rows.div_ceil(4)),
            };
            let mut row = 0;
            while row < rows {
                row += match rows - row {
                    1 => Self::tile::<S, 1>(block, row, &mut ahead),
                    2 | 3 => Self::tile::<S, 2>(block, row, &mut ahead),
                    _ => Self::tile::<S, 4>(block, row, &mut ahead),
                };
            }
        }
    }
}

/// What is left to prefetch in the first of a tile's panels, and how many bytes of that go with each unit of a tile.
struct Ahead {
    address: *const u8,
    panel_bytes: usize,
    step: usize,
}

impl Ahead {
    #[inline(always)]
    fn prefetch(&mut self) {
        for line in (0..self.step).step_by(64) {
            for panel in 0..GEMM_PANELS {
                prefetch(self.address.wrapping_add(panel * self.panel_bytes + line).cast());
            }
        }
        self.address = self.address.wrapping_add(self.step);
    }
}

impl<const DOT: bool, const BITS: u32> Multiply<'_, DOT, BITS> {
    /// Multiplies `ROWS` rows from `first_row` on, and gives `ROWS`.
    #[inline(always)]
    unsafe fn tile<S: Simd, const ROWS: usize>(block: &KBlock<'_>, first_row: usize, ahead: &mut Ahead) -> usize {
        let product = block.product;
        let sums = |row: usize, panel: usize| {
            product.sums.wrapping_add((first_row + row) * product.pitch + (block.first_panel + panel) * S::LANES)
        };
        // SAFETY: the caller's rows have these units, its buffer holds them decoded, and its sums are padded.
        unsafe {
            let has_halves = (*product.format).has_halves();
            let rows = product.rows.cast::<*const RoundedUnit>().add(first_row).cast::<[_; ROWS]>().read();
            let mut dots = [[S::splat(0.0); GEMM_PANELS]; ROWS];
            let mut results = dots;
            if block.first_unit > 0 {
                for (row, results) in results.iter_mut().enumerate() {
                    for (panel, result) in results.iter_mut().enumerate() {
                        *result = S::load(sums(row, panel));
                    }
                }
            }
            for unit in 0..block.units {
                ahead.prefetch();
                let decoded = &*product.decoded.cast::<[[S; GEMM_PANELS]; DECODED]>().add(unit);
                let unit = block.first_unit + unit;
                Self::add_half::<S, ROWS, 0>(&mut dots, &mut results, decoded, rows, unit, has_halves);
                Self::add_half::<S, ROWS, 1>(&mut dots, &mut results, decoded, rows, unit, true);
            }
            for (row, results) in results.iter().enumerate() {
                for (panel, result) in results.iter().enumerate() {
                    result.store(sums(row, panel));
                }
            }
        }
        ROWS
    }

    #[inline(always)]
    unsafe fn add_half<S: Simd, const ROWS: usize, const HALF: usize>(
        dots: &mut [[S; GEMM_PANELS]; ROWS],
        results: &mut [[S; GEMM_PANELS]; ROWS],
        decoded: &[[S; GEMM_PANELS]; DECODED],
        rows: [*const RoundedUnit; ROWS],
        unit: usize,
        ends_group: bool,
    ) {
        // SAFETY: the caller's rows have this unit.
        unsafe {
            for (quad, codes) in decoded.iter().enumerate().skip(HALF * QUADS / 2).take(QUADS / 2) {
                for (dots, row) in dots.iter_mut().zip(rows) {
                    let x = S::splat((*row.add(unit)).quads[quad]);
                    for (dot, &codes) in dots.iter_mut().zip(codes) {
                        *dot = dot.dot_codes::<DOT, BITS>(codes, x);
                    }
                }
            }
            if ends_group {
                let factors = [decoded[QUADS + 2 * HALF], decoded[QUADS + 2 * HALF + 1]];
                for row in 0..ROWS {
                    add_group::<S, DOT, BITS, _>(
                        &mut results[row],
                        &mut dots[row],
                        &factors,
                        &*rows[row].add(unit),
                        HALF,
                    );
                }
            }
        }
    }
}
