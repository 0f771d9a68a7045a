//! Settings for opening a device.

use std::env;
use std::str::FromStr;

use crate::driver::Features;
use crate::error::Error;

pub(crate) const VALIDATE: &str = "FERRULE_VULKAN_VALIDATE";
const MASK: &str = "FERRULE_VULKAN_MASK";

/// How [`Vulkan::open_with`](crate::Vulkan::open_with) opens a device. Start from [`from_env`](Self::from_env), or from
/// the default, which ignores the environment, and set fields.
///
/// ```
/// use ferrule_backend_vulkan::{DeviceOptions, Feature, Vulkan};
/// use ferrule_runtime::Backend;
///
/// let mut options = DeviceOptions::from_env()?;
/// options.disabled_features.push(Feature::F64);
/// assert!(!Vulkan::open_with(None, &options)?.device().f64);
/// # Ok::<(), ferrule_backend_vulkan::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceOptions {
    /// Whether `spirv-val` checks every kernel, and the Khronos validation layer every Vulkan call. Both must be
    /// installed. Whatever either reports is an [`Error`].
    pub validate: bool,
    /// Optional features to do without, as if the device lacked them.
    pub disabled_features: Vec<Feature>,
}

impl DeviceOptions {
    /// The options that the environment asks for. `FERRULE_VULKAN_VALIDATE=1` sets [`validate`](Self::validate), and
    /// `FERRULE_VULKAN_MASK` lists [features](Feature) to disable, such as `matrices,f64`.
    pub fn from_env() -> Result<Self, Error> {
        Ok(Self {
            validate: env::var_os(VALIDATE).is_some_and(|value| value == "1"),
            disabled_features: parse_features(&env::var(MASK).unwrap_or_default())?,
        })
    }
}

fn parse_features(list: &str) -> Result<Vec<Feature>, Error> {
    list.split(',').map(str::trim).filter(|name| !name.is_empty()).map(str::parse).collect()
}

/// An optional feature of a device. Each parses from its name in `FERRULE_VULKAN_MASK`, given first below.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Feature {
    /// `i8`: tensors of `i8`, `u8` and `bool`.
    I8,
    /// `i16`: tensors of `i16`, `u16`, `f16` and `bf16`. Disabling it also disables [`F16`](Self::F16).
    I16,
    /// `i64`: tensors of `i64` and `u64`.
    I64,
    /// `f16`: native conversions to and from `f16`, which `Precision::F16` and tensor cores need.
    F16,
    /// `f64`: tensors of `f64`.
    F64,
    /// `subgroups`: subgroup sums and shuffles, which tensor cores also need.
    Subgroups,
    /// `dot`: dot products of 8-bit integers, for quantised weights.
    IntegerDot,
    /// `matrices`: tensor cores, through `VK_KHR_cooperative_matrix`.
    CooperativeMatrix,
    /// `bf16`: tensor cores for `bf16`, through `VK_KHR_shader_bfloat16`, which `Precision::Bf16` needs.
    Bf16,
    /// `layouts`: the kernels that know which thread holds which element of a tensor core's operands.
    FragmentLayouts,
    /// `mapping`: writing inputs straight into device memory, without a staging buffer.
    Mapping,
}

impl Feature {
    pub(crate) fn disable(self, features: &mut Features) {
        match self {
            Self::I8 => features.int8 = false,
            Self::I16 => {
                features.int16 = false;
                features.float16 = false;
            }
            Self::I64 => features.int64 = false,
            Self::F16 => features.float16 = false,
            Self::F64 => features.float64 = false,
            Self::Subgroups => features.subgroups = false,
            Self::IntegerDot => features.integer_dot = false,
            Self::CooperativeMatrix => features.cooperative_matrix = false,
            Self::Bf16 => features.bfloat16 = false,
            Self::FragmentLayouts => features.fragment_layouts = false,
            Self::Mapping => features.mapping = false,
        }
    }
}

impl FromStr for Feature {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        Ok(match name {
            "i8" => Self::I8,
            "i16" => Self::I16,
            "i64" => Self::I64,
            "f16" => Self::F16,
            "f64" => Self::F64,
            "subgroups" => Self::Subgroups,
            "dot" => Self::IntegerDot,
            "matrices" => Self::CooperativeMatrix,
            "bf16" => Self::Bf16,
            "layouts" => Self::FragmentLayouts,
            "mapping" => Self::Mapping,
            _ => return Err(Error::UnknownFeature { name: name.into() }),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mask_lists_features_by_name() {
        assert_eq!(parse_features("").unwrap(), []);
        assert_eq!(parse_features("matrices, f64,").unwrap(), [Feature::CooperativeMatrix, Feature::F64]);
        assert!(matches!(parse_features("f64,f128"), Err(Error::UnknownFeature { name }) if name == "f128"));
    }
}
