//! Weights that 16 bits hold exactly.
//!
//! Those of a half-precision model do, and so do those of the many `f32` models that were trained or published in
//! half precision. Kept so, they give the same results from half the memory, which is what bounds a decoder's step.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::words::{Arithmetic, HalfWeights, KernelTable};
use crate::SimdLevel;
use crate::launch::Engine;
use crate::simd::{KernelFn, Simd, SimdKernel, with_simd};

/// The floats that are looked at in one go.
const CHUNK: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HalfFormat {
    F16,
    Bf16,
}

impl HalfFormat {
    /// A format that holds each of the `f32` in `bytes`, and is quick to read at the engine's level.
    pub(crate) fn lossless_for(bytes: &[u8], engine: &Engine) -> Option<Self> {
        let floats = bytes.as_chunks::<4>().0;
        let holds_all = |half: &Self| {
            let holds = AtomicBool::new(true);
            engine.split(floats.len(), 1, |range, _| {
                if !floats[range].chunks(CHUNK).all(|chunk| holds.load(Relaxed) && half.holds(chunk)) {
                    holds.store(false, Relaxed);
                }
            });
            holds.into_inner()
        };
        [Self::Bf16].into_iter().chain((engine.level != SimdLevel::Portable).then_some(Self::F16)).find(holds_all)
    }

    fn holds(self, chunk: &[[u8; 4]]) -> bool {
        let bits = || chunk.iter().map(|&bytes| u32::from_ne_bytes(bytes));
        if self == Self::Bf16 {
            return bits().fold(0, |all, bits| all | bits) as u16 == 0;
        }
        let mut floats = [0.0; CHUNK];
        let mut halves = [f16::ZERO; CHUNK];
        floats.iter_mut().zip(bits()).for_each(|(float, bits)| *float = f32::from_bits(bits));
        halves.convert_from_f32_slice(&floats);
        halves.convert_to_f32_slice(&mut floats);
        floats.iter().zip(bits()).fold(0, |differences, (float, bits)| differences | (float.to_bits() ^ bits)) == 0
    }

    pub(super) fn narrow(self, from: &[f32], to: &mut [u16]) {
        match self {
            Self::F16 => bytemuck::cast_slice_mut::<u16, f16>(to).convert_from_f32_slice(from),
            Self::Bf16 => to.iter_mut().zip(from).for_each(|(to, from)| *to = (from.to_bits() >> 16) as u16),
        }
    }

    /// What `T` is for this format at a level.
    pub(super) fn select<T: KernelTable>(self, level: SimdLevel) -> T {
        with_simd!(level, S => match self {
            Self::F16 => T::of::<S, HalfWeights<false>>(),
            Self::Bf16 => T::of::<S, HalfWeights<true>>(),
        })
    }
}

/// Widens whole vectors.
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
