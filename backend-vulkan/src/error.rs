//! What can go wrong between ferrule and a Vulkan driver.

use ash::vk;

const FEATURE_NAMES: &str =
    "i8, i16, i64, f16, f64, subgroups, dot, matrices, int8, bf16, layouts, mapping, sharing, queues and import";

/// A failure to find, open or use a Vulkan device.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The machine has no Vulkan loader, or the loader found no driver.
    #[error("no Vulkan driver was found: {0}")]
    NoDriver(String),
    /// A device was asked for by a number that none has.
    #[error("there is no Vulkan device {index}: this machine has {count}")]
    NoSuchDevice {
        /// The number asked for.
        index: usize,
        /// How many devices there are.
        count: usize,
    },
    /// The device lacks something that every kernel needs.
    #[error("the Vulkan device {device} cannot be used: it lacks {missing}")]
    Unsuitable {
        /// The device's name.
        device: String,
        /// The version or feature that it lacks.
        missing: &'static str,
    },
    /// The device computes something wrongly that every kernel needs.
    #[error(
        "the Vulkan device {device} fails the check of {check}: {reason} (FERRULE_VULKAN_CHECK=0 skips the checks)"
    )]
    Faulty {
        /// The device's name.
        device: String,
        /// What was checked.
        check: &'static str,
        /// What went wrong.
        reason: String,
    },
    /// An allocation failed. The device remains usable.
    #[error("the Vulkan device is out of memory: could not allocate {bytes} bytes")]
    OutOfMemory {
        /// The size of the allocation.
        bytes: u64,
    },
    /// The driver lacked memory for its own needs, on the host or on the device. The device remains usable.
    #[error("the Vulkan driver is out of memory")]
    DriverOutOfMemory,
    /// The caller's memory budget has too little left.
    #[error(transparent)]
    Stopped(#[from] ferrule_runtime::tensor_core::limits::Stop),
    /// A tensor has more elements than the kernels' 32-bit indices reach.
    #[error("{elements} elements are too many for one Vulkan kernel: the limit is 2^31 - 1")]
    TooLarge {
        /// The tensor's element count.
        elements: usize,
    },
    /// The driver reset the device. Everything made on it must be made again.
    #[error("the Vulkan device was lost: it hung, was reset or was removed")]
    DeviceLost,
    /// A kernel could not be compiled.
    #[error("the kernel {kernel} did not compile: {reason}")]
    Compile {
        /// The kernel's name.
        kernel: &'static str,
        /// What the compiler said.
        reason: String,
    },
    /// A name is not that of a [`Feature`](crate::Feature).
    #[error("{name:?} is not an optional Vulkan feature: FERRULE_VULKAN_MASK takes {FEATURE_NAMES}")]
    UnknownFeature {
        /// The name that was given.
        name: String,
    },
    /// The limit on memory is no positive number.
    #[error("{text:?} is no limit: FERRULE_VULKAN_MEMORY_MB takes a positive number of megabytes")]
    InvalidMemoryLimit {
        /// What was given.
        text: String,
    },
    /// Validation was asked for, but the Khronos validation layer is not installed.
    #[error("Vulkan validation: \"VK_LAYER_KHRONOS_validation\" is not installed")]
    NoValidationLayer,
    /// The validation layer reported a fault.
    #[error("Vulkan validation: {0}")]
    Validation(String),
    /// Any other failure of a Vulkan call.
    #[error("the Vulkan driver failed: {0}")]
    Driver(String),
}

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

impl From<vk::Result> for Error {
    fn from(code: vk::Result) -> Self {
        match code {
            vk::Result::ERROR_DEVICE_LOST => Self::DeviceLost,
            vk::Result::ERROR_OUT_OF_HOST_MEMORY | vk::Result::ERROR_OUT_OF_DEVICE_MEMORY => Self::DriverOutOfMemory,
            _ => Self::Driver(format!("{code} ({code:?})")),
        }
    }
}
