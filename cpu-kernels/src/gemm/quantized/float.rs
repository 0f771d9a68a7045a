//! The kernels for an input that stays `f32`: a GEMV that converts the codes in registers, and the conversion of a K block
//! for the `f32` microkernels.

use std::marker::PhantomData;

use ferrule_tensor_core::DType;
use ferrule_tensor_core::blocks::{Codes, UNIT};

use super::integer::{GEMV_PANELS, PREFETCH_DISTANCE, Product};
use super::panel::{CodeKind, Cursor, Format, QUADS, Strip, with_codes};
use crate::simd::{KernelFn, Simd, SimdKernel, SimdLevel};

/// What a GEMV multiplies each byte of a quad by, to make up for not shifting it.
const PLACES: [f32; 4] = [1.0, 1.0 / 256.0, 1.0 / 65_536.0, 1.0];

/// A unit of a GEMV's input.
#[repr(C)]
pub(super) struct FloatUnit {
    /// Each times its place's factor.
    values: [[f32; 4]; QUADS],
    /// The sums of the two halves.
    sums: [f32; 2],
}

impl FloatUnit {
    pub(super) fn new(values: &[f32; UNIT]) -> Self {
        let quads: [[f32; 4]; QUADS] = bytemuck::cast(*values);
        let sum = |quads: &[[f32; 4]]| {
            quads.iter().fold([0.0; 4], |sums, quad| std::array::from_fn(|i| sums[i] + quad[i])).iter().sum()
        };
        Self {
            values: quads.map(|quad| std::array::from_fn(|i| quad[i] * PLACES[i])),
            sums: [sum(&quads[..QUADS / 2]), sum(&quads[QUADS / 2..])],
        }
    }
}

/// The GEMV for a format of integer codes. It takes the rows one after another.
pub(super) fn gemv(level: SimdLevel, format: &Format) -> KernelFn<Product> {
    with_codes!(format.layout.codes, Kind, BITS => level.dispatch::<Gemv<Kind>>())
}

struct Gemv<Kind>(PhantomData<Kind>);

impl<Kind: CodeKind> SimdKernel for Gemv<Kind> {
    type Args = Product;

    #[inline(always)]
    unsafe fn run<S: Simd>(args: &Product) {
        // SAFETY: the caller's rows and panels have so many units, and its sums are padded to whole tiles.
        unsafe {
            let format = &*args.format;
            let unit_bytes = format.bytes_per_unit();
            for first in (0..args.strip.panels).step_by(GEMV_PANELS) {
                for (number, row) in (*args.rows).iter().enumerate() {
                    let mut cursor = Cursor::<GEMV_PANELS>::new::<S>(format, args.strip, first, 0);
                    let mut results = [S::splat(0.0); GEMV_PANELS];
                    for x in std::slice::from_raw_parts(row.cast::<FloatUnit>(), args.units) {
                        cursor.prefetch::<S>(unit_bytes, PREFETCH_DISTANCE);
                        let mut dots = [S::splat(0.0); GEMV_PANELS];
                        let mut sum = x.sums[0];
                        Self::add_half::<S, 0>(&mut dots, &cursor, x, &format.levels);
                        if format.has_halves() {
                            add_group(&mut results, dots, cursor.factors(0), sum);
                            dots = [S::splat(0.0); GEMV_PANELS];
                            sum = 0.0;
                        }
                        Self::add_half::<S, 1>(&mut dots, &cursor, x, &format.levels);
                        add_group(&mut results, dots, cursor.factors(format.has_halves().into()), sum + x.sums[1]);
                        cursor.advance::<S>();
                    }
                    for (panel, result) in (first..).zip(results) {
                        result.store(args.sums.add(number * args.pitch + panel * S::LANES));
                    }
                }
            }
        }
    }
}

impl<Kind: CodeKind> Gemv<Kind> {
    #[inline(always)]
    unsafe fn add_half<S: Simd, const HALF: usize>(
        dots: &mut [S; GEMV_PANELS],
        cursor: &Cursor<'_, GEMV_PANELS>,
        x: &FloatUnit,
        levels: &[u8; 16],
    ) {
        for quad in HALF * QUADS / 2..(HALF + 1) * QUADS / 2 {
            for (panel, dot) in dots.iter_mut().enumerate() {
                // SAFETY: the caller's cursor lies in its panels.
                let codes: S = unsafe { Kind::quad(cursor.unit::<S>(panel), quad, levels) };
                let bytes = [codes.and(0xff), codes.and(0xff00), codes.and(0xff_0000), codes.shift_right(24)];
                for (byte, value) in bytes.into_iter().zip(x.values[quad]) {
                    *dot = byte.i32_to_f32().mul_add(codes.of(value), *dot);
                }
            }
        }
    }
}

#[inline(always)]
fn add_group<S: Simd>(
    results: &mut [S; GEMV_PANELS],
    dots: [S; GEMV_PANELS],
    [scales, offsets]: [[S; GEMV_PANELS]; 2],
    sum: f32,
) {
    for (panel, result) in results.iter_mut().enumerate() {
        *result = *result + dots[panel].mul_add(scales[panel], offsets[panel] * result.of(sum));
    }
}

/// Converts some units of a strip to a dense matrix of `f32`, with a row for each position along K.
pub(super) struct Dequantize {
    pub(super) format: *const Format,
    pub(super) strip: Strip,
    pub(super) first_unit: usize,
    pub(super) units: usize,
    pub(super) matrix: *mut f32,
}

pub(super) fn dequantize(level: SimdLevel, format: &Format) -> KernelFn<Dequantize> {
    match format.layout.codes {
        Codes::Floats(_) => level.dispatch::<Widen>(),
        codes => with_codes!(codes, Kind, BITS => level.dispatch::<FromCodes<Kind>>()),
    }
}

impl Dequantize {
    /// Calls `convert` with a cursor at each unit of each panel, and with its place in the matrix.
    #[inline(always)]
    unsafe fn each_unit<S: Simd>(&self, convert: impl Fn(&Cursor<'_, 1>, *mut f32, usize)) {
        // SAFETY: the caller's format is alive.
        let format = unsafe { &*self.format };
        let unit_bytes = format.bytes_per_unit();
        let pitch = self.strip.panels * S::LANES;
        for panel in 0..self.strip.panels {
            let mut cursor = Cursor::<1>::new::<S>(format, self.strip, panel, self.first_unit);
            for unit in 0..self.units {
                cursor.prefetch::<S>(unit_bytes, self.units * unit_bytes * S::LANES);
                convert(&cursor, self.matrix.wrapping_add(unit * UNIT * pitch + panel * S::LANES), pitch);
                cursor.advance::<S>();
            }
        }
    }
}

struct FromCodes<Kind>(PhantomData<Kind>);

impl<Kind: CodeKind> SimdKernel for FromCodes<Kind> {
    type Args = Dequantize;

    #[inline(always)]
    unsafe fn run<S: Simd>(args: &Dequantize) {
        // SAFETY: the caller's panels have these units, and its matrix has room for them.
        unsafe {
            let format = &*args.format;
            args.each_unit::<S>(
                #[inline(always)]
                |cursor, rows, pitch| {
                    for half in 0..2 {
                        let [[scale], [offset]] = cursor.factors::<S>(if format.has_halves() { half } else { 0 });
                        for quad in half * QUADS / 2..(half + 1) * QUADS / 2 {
                            let codes: S = Kind::quad(cursor.unit::<S>(0), quad, &format.levels);
                            for byte in 0..4 {
                                let code = codes.shift_right(8 * byte as u32).and(0xff).i32_to_f32();
                                code.mul_add(scale, offset).store(rows.add((4 * quad + byte) * pitch));
                            }
                        }
                    }
                },
            );
        }
    }
}

struct Widen;

impl SimdKernel for Widen {
    type Args = Dequantize;

    #[inline(always)]
    unsafe fn run<S: Simd>(args: &Dequantize) {
        // SAFETY: the caller's panels have these units, and its matrix has room for them.
        unsafe {
            let dtype = (*args.format).layout.float;
            args.each_unit::<S>(
                #[inline(always)]
                |cursor, rows, pitch| {
                    let word = |index: usize| cursor.unit::<S>(0).cast::<f32>().wrapping_add(index * S::LANES);
                    for pair in 0..UNIT / 2 {
                        let first = S::load(word(if dtype == DType::F32 { 2 * pair } else { pair }));
                        let [first, second] = match dtype {
                            DType::F32 => [first, S::load(word(2 * pair + 1))],
                            DType::BF16 => [first.shift_left(16), first.and(0xffff_0000)],
                            _ => [from_f16(first.shift_left(16)), from_f16(first)],
                        };
                        first.store(rows.add(2 * pair * pitch));
                        second.store(rows.add((2 * pair + 1) * pitch));
                    }
                },
            );
        }
    }
}

/// The `f16` in the upper half of each lane. No step meets a subnormal `f32`, which some processors are slow with.
#[inline(always)]
fn from_f16<S: Simd>(word: S) -> S {
    const LEAST_NORMAL: f32 = 1.0 / 16_384.0;
    let magnitude = word.and(0x7fff_0000).shift_right(3);
    let [normal, lifted, special] = [112, 113, 224].map(|exponent: u32| f32::from_bits(exponent << 23));
    let value = magnitude.add_i32(word.of(normal));
    let subnormal = magnitude.add_i32(word.of(lifted)) - word.of(LEAST_NORMAL);
    let finite = value.if_less(word.of(LEAST_NORMAL), subnormal, value);
    value.if_less(word.of(65_536.0), finite, magnitude.add_i32(word.of(special))).add_i32(word.and(1 << 31))
}
