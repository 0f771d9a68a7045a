//! The instruction sets, their detection, and the dispatch of a kernel to one of them.

use std::fmt;

use super::vector::{KernelFn, Simd, SimdKernel};

/// A set of SIMD instructions for which there are kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum SimdLevel {
    /// Plain Rust, vectorised by the compiler for the build's target.
    Portable,
    /// The vectors of 64-bit Arm.
    Neon,
    /// AVX2 with FMA and F16C.
    Avx2,
    /// The same with AVX-VNNI, for integer dot products.
    Avx2Vnni,
    /// AVX-512 F, BW, DQ and VL.
    Avx512,
    /// The same with VNNI.
    Avx512Vnni,
    /// The same with dot products of `bf16`.
    Avx512Bf16,
    /// The same with AMX's tiles of `bf16` and int8, on Linux.
    Amx,
}

impl SimdLevel {
    /// The levels that this processor has, the best last.
    pub fn available() -> Vec<Self> {
        let mut levels = vec![Self::Portable];
        #[cfg(target_arch = "x86_64")]
        {
            macro_rules! has {
                ($($feature:tt),*) => { $(is_x86_feature_detected!($feature))&&* };
            }
            if has!("avx2", "fma", "f16c") {
                levels.push(Self::Avx2);
                if has!("avxvnni") {
                    levels.push(Self::Avx2Vnni);
                }
                if has!("avx512f", "avx512bw", "avx512dq", "avx512vl") {
                    levels.push(Self::Avx512);
                    if has!("avx512vnni") {
                        levels.push(Self::Avx512Vnni);
                    }
                    if has!("avx512vnni", "avx512bf16") {
                        levels.push(Self::Avx512Bf16);
                        // This crate's own tests have a model of the tiles.
                        if crate::gemm::amx::is_available() || cfg!(test) {
                            levels.push(Self::Amx);
                        }
                    }
                }
            }
        }
        if cfg!(target_arch = "aarch64") {
            levels.push(Self::Neon);
        }
        levels
    }

    /// The best level that this processor has.
    pub fn best() -> Self {
        Self::available().pop().unwrap_or(Self::Portable)
    }

    /// The names of the [available](Self::available) levels, separated by commas, for a message.
    pub fn available_names() -> String {
        let names: Vec<String> = Self::available().iter().map(Self::to_string).collect();
        names.join(", ")
    }

    pub(crate) fn has_vnni(self) -> bool {
        matches!(self, Self::Avx2Vnni | Self::Avx512Vnni) || self.has_bf16()
    }

    /// Whether it multiplies `bf16`, and so has the kernels that read or write that type.
    pub fn has_bf16(self) -> bool {
        matches!(self, Self::Avx512Bf16 | Self::Amx)
    }

    /// Whether one instruction adds the products of four bytes: VNNI, or Arm's dot product extension.
    pub fn has_dot_products(self) -> bool {
        #[cfg(target_arch = "aarch64")]
        if self == Self::Neon {
            return std::arch::is_aarch64_feature_detected!("dotprod");
        }
        self.has_vnni()
    }

    /// The largest weight, in absolute value, for which the int8 GEMM is exact. `None` if the level has no int8 GEMM
    /// that is faster than its int16 one.
    pub fn int8_weight_limit(self) -> Option<i8> {
        match self {
            Self::Portable | Self::Neon => None,
            Self::Avx2 | Self::Avx512 => Some(64),
            Self::Avx2Vnni | Self::Avx512Vnni | Self::Avx512Bf16 | Self::Amx => Some(i8::MAX),
        }
    }

    /// The number of `f32` in a vector.
    pub fn lanes(self) -> usize {
        with_simd!(self, S => S::LANES)
    }

    /// The kernel compiled for this level. Calling it needs what [`SimdKernel::run`] needs.
    pub fn dispatch<K: SimdKernel>(self) -> KernelFn<K::Args> {
        with_simd!(self, S => S::enter::<K>)
    }
}

impl fmt::Display for SimdLevel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase().replace("vnni", "-vnni").replace("bf16", "-bf16"))
    }
}

/// Evaluates an expression with a name bound to the [`Simd`] type of a level.
macro_rules! with_simd {
    ($level:expr, $simd:ident => $body:expr) => {
        match $level {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::SimdLevel::Avx512
            | $crate::simd::SimdLevel::Avx512Vnni
            | $crate::simd::SimdLevel::Avx512Bf16
            | $crate::simd::SimdLevel::Amx => {
                type $simd = $crate::simd::x86::Avx512;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::simd::SimdLevel::Avx2 | $crate::simd::SimdLevel::Avx2Vnni => {
                type $simd = $crate::simd::x86::Avx2;
                $body
            }
            #[cfg(target_arch = "aarch64")]
            $crate::simd::SimdLevel::Neon => {
                type $simd = $crate::simd::neon::Neon;
                $body
            }
            _ => {
                type $simd = $crate::simd::portable::Portable;
                $body
            }
        }
    };
}

pub(crate) use with_simd;
