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
    /// NEON with dot products of int8.
    NeonDotprod,
    /// The same with FHM, which multiplies `f16` and sums in `f32`.
    NeonFhm,
    /// The same with matrix instructions for int8.
    NeonI8mm,
    /// The same with dot products and matrix instructions for `bf16`.
    NeonBf16,
    /// The vectors of WebAssembly, in a build with the target feature `simd128`. Such a build has no other level.
    Simd128,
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
        #[cfg(target_arch = "aarch64")]
        {
            use std::arch::is_aarch64_feature_detected;
            let extensions = [
                (Self::Neon, true),
                (Self::NeonDotprod, is_aarch64_feature_detected!("dotprod")),
                (Self::NeonFhm, is_aarch64_feature_detected!("fhm")),
                (Self::NeonI8mm, is_aarch64_feature_detected!("i8mm")),
                (Self::NeonBf16, is_aarch64_feature_detected!("bf16")),
            ];
            levels.extend(extensions.into_iter().take_while(|&(_, is_there)| is_there).map(|(level, _)| level));
        }
        if cfg!(all(target_arch = "wasm32", target_feature = "simd128")) {
            // A second copy of every kernel would only make the download larger.
            levels = vec![Self::Simd128];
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
        matches!(self, Self::Avx2Vnni | Self::Avx512Vnni | Self::Avx512Bf16 | Self::Amx)
    }

    pub(crate) fn has_fhm(self) -> bool {
        self == Self::NeonFhm || self.has_i8mm()
    }

    pub(crate) fn has_i8mm(self) -> bool {
        matches!(self, Self::NeonI8mm | Self::NeonBf16)
    }

    /// Whether one instruction converts a vector of `f16`.
    pub fn converts_f16(self) -> bool {
        !matches!(self, Self::Portable | Self::Simd128)
    }

    /// Whether it multiplies `bf16`, and so has the kernels that read or write that type.
    pub fn has_bf16(self) -> bool {
        matches!(self, Self::Avx512Bf16 | Self::Amx | Self::NeonBf16)
    }

    /// Whether one instruction adds the products of four bytes: VNNI, or Arm's dot product extension.
    pub fn has_dot_products(self) -> bool {
        self.has_vnni() || self == Self::NeonDotprod || self.has_fhm()
    }

    /// The largest weight, in absolute value, for which the int8 GEMM is exact. `None` if the level has no int8 GEMM
    /// that is faster than its int16 one.
    pub fn int8_weight_limit(self) -> Option<i8> {
        match self {
            Self::Avx2 | Self::Avx512 => Some(64),
            _ if self.has_dot_products() => Some(i8::MAX),
            _ => None,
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
        f.pad(match self {
            Self::Portable => "portable",
            Self::Neon => "neon",
            Self::NeonDotprod => "neon-dotprod",
            Self::NeonFhm => "neon-fhm",
            Self::NeonI8mm => "neon-i8mm",
            Self::NeonBf16 => "neon-bf16",
            Self::Simd128 => "simd128",
            Self::Avx2 => "avx2",
            Self::Avx2Vnni => "avx2-vnni",
            Self::Avx512 => "avx512",
            Self::Avx512Vnni => "avx512-vnni",
            Self::Avx512Bf16 => "avx512-bf16",
            Self::Amx => "amx",
        })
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
            $crate::simd::SimdLevel::Neon
            | $crate::simd::SimdLevel::NeonDotprod
            | $crate::simd::SimdLevel::NeonFhm
            | $crate::simd::SimdLevel::NeonI8mm
            | $crate::simd::SimdLevel::NeonBf16 => {
                type $simd = $crate::simd::neon::Neon;
                $body
            }
            #[cfg(all(target_arch = "wasm32", target_feature = "simd128"))]
            _ => {
                type $simd = $crate::simd::wasm::Wasm;
                $body
            }
            #[cfg(not(all(target_arch = "wasm32", target_feature = "simd128")))]
            _ => {
                type $simd = $crate::simd::portable::Portable;
                $body
            }
        }
    };
}

pub(crate) use with_simd;
