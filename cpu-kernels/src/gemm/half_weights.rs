//! Weights that `f16` or `bf16` holds exactly.
//!
//! That is true of a half-precision model, and of the many `f32` models that were trained or published in half
//! precision. Stored so, they give the same results with half the memory traffic, which is what bounds decoding.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::types::{Arithmetic, HalfWeights, KernelTable};
use crate::engine::Engine;
use crate::simd::{KernelFn, Simd, SimdKernel, SimdLevel, with_simd};

/// The floats that are tested in one go.
const CHUNK: usize = 1024;

/// A 16-bit format in which the weights of an `f32` GEMM can be stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HalfFormat {
    /// IEEE half precision.
    F16,
    /// The upper half of an `f32`.
    Bf16,
}

impl HalfFormat {
    /// A format that holds each of the `f32` in `bytes` exactly, and is quick to read at the engine's level.
    pub fn lossless_for(bytes: &[u8], engine: &Engine) -> Option<Self> {
        let floats = bytes.as_chunks::<4>().0;
        if Self::Bf16.holds_all(floats, engine) {
            Some(Self::Bf16)
        } else if engine.level().converts_f16() && Self::F16.holds_all(floats, engine) {
            Some(Self::F16)
        } else {
            None
        }
    }

    fn holds_all(self, floats: &[[u8; 4]], engine: &Engine) -> bool {
        let holds = AtomicBool::new(true);
        engine.split(floats.len(), 1, |range, _| {
            if !floats[range].chunks(CHUNK).all(|chunk| holds.load(Relaxed) && self.holds(chunk)) {
                holds.store(false, Relaxed);
            }
        });
        holds.into_inner()
    }

    fn holds(self, chunk: &[[u8; 4]]) -> bool {
        let bits = || chunk.iter().map(|&bytes| u32::from_ne_bytes(bytes));
        if self == Self::Bf16 {
            return bits().fold(0, |all, bits| all | bits) as u16 == 0;
        }
        let mut floats = [0.0; CHUNK];
        let mut narrow = [f16::ZERO; CHUNK];
        for (float, bits) in floats.iter_mut().zip(bits()) {
            *float = f32::from_bits(bits);
        }
        narrow.convert_from_f32_slice(&floats);
        narrow.convert_to_f32_slice(&mut floats);
        floats.iter().zip(bits()).fold(0, |differences, (float, bits)| differences | (float.to_bits() ^ bits)) == 0
    }

    /// Converts as many elements as `to` has, whose bytes `from` holds.
    pub fn widen(self, from: &[u8], to: &mut [f32]) {
        let elements = from.as_chunks::<2>().0;
        for (to, from) in to.chunks_mut(CHUNK / 8).zip(elements.chunks(CHUNK / 8)) {
            let mut aligned = [f16::ZERO; CHUNK / 8];
            for (slot, &bytes) in aligned.iter_mut().zip(from) {
                *slot = f16::from_ne_bytes(bytes);
            }
            match self {
                Self::F16 => aligned[..to.len()].convert_to_f32_slice(to),
                Self::Bf16 => {
                    for (to, bits) in to.iter_mut().zip(aligned) {
                        *to = f32::from_bits(u32::from(bits.to_bits()) << 16);
                    }
                }
            }
        }
    }

    pub(super) fn narrow(self, from: &[f32], to: &mut [u16]) {
        match self {
            Self::F16 => bytemuck::cast_slice_mut::<u16, f16>(to).convert_from_f32_slice(from),
            Self::Bf16 => {
                for (to, from) in to.iter_mut().zip(from) {
                    *to = (from.to_bits() >> 16) as u16;
                }
            }
        }
    }

    /// The table of kernels `T` for this format at a level.
    pub(super) fn select<T: KernelTable>(self, level: SimdLevel) -> T {
        with_simd!(level, S => match self {
            Self::F16 => T::of::<S, HalfWeights<false>>(),
            Self::Bf16 => T::of::<S, HalfWeights<true>>(),
        })
    }
}

/// Converts whole vectors of 16-bit weights to `f32`.
pub(super) struct Widen {
    pub(super) from: *const u8,
    pub(super) to: *mut f32,
    pub(super) len: usize,
}

impl KernelTable for KernelFn<Widen> {
    fn of<S: Simd, P: Arithmetic>() -> Self {
        S::enter::<Widening<P>>
    }
}

struct Widening<P>(P);

impl<P: Arithmetic> SimdKernel for Widening<P> {
    type Args = Widen;

    #[inline(always)]
    unsafe fn run<S: Simd>(&Widen { from, to, len }: &Widen) {
        for at in (0..len / S::LANES).map(|vector| vector * S::LANES) {
            // SAFETY: the caller upholds this function's contract.
            unsafe { P::load::<S>(from.add(at * P::BYTES)).store(to.add(at)) }
        }
    }
}
