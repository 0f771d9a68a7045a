//! Settings for opening a device.

use std::env;
use std::str::FromStr;

use ferrule_runtime::cache::Cache;

use crate::driver::Features;
use crate::error::Error;

pub(crate) const VALIDATE: &str = "FERRULE_VULKAN_VALIDATE";
const CHECK: &str = "FERRULE_VULKAN_CHECK";
const MASK: &str = "FERRULE_VULKAN_MASK";
const MEMORY: &str = "FERRULE_VULKAN_MEMORY_MB";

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
    /// The most bytes of the device's memory to use, as if it had no more.
    pub memory_limit: Option<u64>,
    /// Whether to take the driver at its word. Otherwise a device is checked when it is first opened, and does without
    /// each feature that gives wrong results.
    pub skip_checks: bool,
    /// Where the results of those checks are kept. Without it, each process checks anew.
    pub cache: Option<Cache>,
}

impl DeviceOptions {
    /// The options that the environment asks for. `FERRULE_VULKAN_VALIDATE=1` sets [`validate`](Self::validate), and
    /// `FERRULE_VULKAN_MASK` lists [features](Feature) to disable, such as `matrices,f64`. `FERRULE_VULKAN_MEMORY_MB`
    /// gives the [`memory_limit`](Self::memory_limit) in millions of bytes. `FERRULE_VULKAN_CHECK=0` sets
    /// [`skip_checks`](Self::skip_checks), and the cache is [the usual one](Cache::from_env).
    pub fn from_env() -> Result<Self, Error> {
        Ok(Self {
            validate: env::var_os(VALIDATE).is_some_and(|value| value == "1"),
            disabled_features: parse_features(&env::var(MASK).unwrap_or_default())?,
            memory_limit: parse_megabytes(env::var(MEMORY).unwrap_or_default().trim())?,
            skip_checks: env::var_os(CHECK).is_some_and(|value| value == "0"),
            cache: Some(Cache::from_env()),
        })
    }
}

fn parse_megabytes(text: &str) -> Result<Option<u64>, Error> {
    match text.parse::<f64>() {
        _ if text.is_empty() => Ok(None),
        Ok(megabytes) if megabytes > 0.0 => Ok(Some((megabytes * 1e6) as u64)),
        _ => Err(Error::InvalidMemoryLimit { text: text.into() }),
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
    /// `int8`: exact int8 matmuls and convolutions on the tensor cores.
    ExactInt8,
    /// `bf16`: tensor cores for `bf16`, through `VK_KHR_shader_bfloat16`, which `Precision::Bf16` needs.
    Bf16,
    /// `layouts`: the kernels that know which thread holds which element of a tensor core's operands.
    FragmentLayouts,
    /// `mapping`: writing inputs, and an integrated GPU's weights, straight into device memory, without a staging buffer.
    Mapping,
    /// `sharing`: ranks of a split on one device read each other's tensors where they lie. Without it, they send them as two
    /// physical GPUs would.
    Sharing,
    /// `queues`: a second queue, so that two such ranks work at once.
    Queues,
    /// `import`: host memory that two devices import, through `VK_EXT_external_memory_host`. Without it, a tensor is downloaded
    /// from one and uploaded to the other.
    HostImport,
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
            Self::ExactInt8 => features.exact_int8 = false,
            Self::Bf16 => features.bfloat16 = false,
            Self::FragmentLayouts => features.fragment_layouts = false,
            Self::Mapping => {
                features.mapping = false;
                features.unified_memory = false;
            }
            Self::Sharing => features.sharing = false,
            Self::Queues => features.queues = false,
            Self::HostImport => features.host_import = false,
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
            "int8" => Self::ExactInt8,
            "bf16" => Self::Bf16,
            "layouts" => Self::FragmentLayouts,
            "mapping" => Self::Mapping,
            "sharing" => Self::Sharing,
            "queues" => Self::Queues,
            "import" => Self::HostImport,
            _ => return Err(Error::UnknownFeature { name: name.into() }),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_memory_limit_is_a_positive_number() {
        assert_eq!(parse_megabytes("").unwrap(), None);
        assert_eq!(parse_megabytes("1.5").unwrap(), Some(1_500_000));
        assert!(["0", "-1", "2G", "NaN"].into_iter().all(|text| parse_megabytes(text).is_err()));
    }

    #[test]
    fn a_mask_lists_features_by_name() {
        assert_eq!(parse_features("").unwrap(), []);
        assert_eq!(parse_features("matrices, f64,").unwrap(), [Feature::CooperativeMatrix, Feature::F64]);
        assert!(matches!(parse_features("f64,f128"), Err(Error::UnknownFeature { name }) if name == "f128"));
    }
}
