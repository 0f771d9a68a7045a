//! What a physical device is and what it can do.

use std::ffi::CStr;

use ash::vk::{self, ShaderFloatControlsIndependence as Independence};
use ferrule_runtime::graph::DType;

use super::shared_memory::SHARED_ALIGNMENT;
use super::{Instance, bfloat16};
use crate::error::Result;

/// PCI's numbers for the makers whose GPUs have fewer registers than [`FULL_REGISTERS`].
const APPLE: u32 = 0x106b;
const ARM: u32 = 0x13b5;
const INTEL: u32 = 0x8086;
const QUALCOMM: u32 = 0x5143;
/// Mesa's driver for Apple's GPUs, which gives Mesa's number as the maker's.
const HONEYKRISP: vk::DriverId = vk::DriverId::from_raw(26);

/// Those of a thread on NVIDIA's and AMD's GPUs.
const FULL_REGISTERS: usize = 256;

/// The optional features that kernels use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Features {
    /// 8-bit integers, in memory and in arithmetic. Booleans are stored as these.
    pub(crate) int8: bool,
    /// 16-bit integers, likewise. Half-precision floats are stored as these.
    pub(crate) int16: bool,
    pub(crate) int64: bool,
    pub(crate) float64: bool,
    /// Conversions to and from `f16` in one instruction, which rounds a tie to the even side.
    pub(crate) float16: bool,
    /// Whether `f32` must take the same rounding mode as `f16`, and whether `f64` must.
    pub(crate) rounds_like_f16: [bool; 2],
    /// Whether a kernel may ask to keep subnormal numbers: of `f16`, of `f32` and of `f64`.
    pub(crate) preserves_subnormals: [bool; 3],
    /// Sums and shuffles within subgroups, all of which are full.
    pub(crate) subgroups: bool,
    /// Whether those kernels ask for subgroups of [`Limits::subgroup`], which is not the device's usual size.
    pub(crate) sets_subgroup_size: bool,
    /// Dot products of four 8-bit integers in one instruction.
    pub(crate) integer_dot: bool,
    /// Tensor cores: cooperative matrices that multiply `f16` and accumulate in `f32`. See [`Adapter::fragment`].
    pub(crate) cooperative_matrix: bool,
    /// Whether those also multiply `bf16`, in the same shape.
    pub(crate) bfloat16: bool,
    /// Whether they accumulate with all 24 bits of `f32`, which makes [int8](crate::int8_ranges) exact.
    pub(crate) exact_int8: bool,
    /// Whether kernels may rely on the [layouts](crate::kernels::coopmat::layout) that the device's fragments turn out to have.
    pub(crate) fragment_layouts: bool,
    /// Whether a kernel may forbid optimisations that assume there is no NaN or infinity, in `f32` and in `f64`.
    pub(crate) preserves_nan: [bool; 2],
    /// Whether the host can write to all of the device's memory, and not just to a small window of it.
    pub(crate) mapping: bool,
    /// Whether the device's memory is the host's, as an integrated GPU's is.
    pub(crate) unified_memory: bool,
    /// Whether the driver translates kernels to Metal, where `mul_hi` is a function that is never optimised.
    pub(crate) metal: bool,
    /// Whether the driver tells what a pipeline takes, such as its registers.
    pub(crate) statistics: bool,
    /// Whether it can copy to and from [host memory that it has not allocated](super::SharedMemory).
    pub(crate) host_import: bool,
    /// Whether the ranks of a split that share this device read each other's tensors where they lie.
    pub(crate) sharing: bool,
    /// Whether those ranks get a queue each.
    pub(crate) queues: bool,
}

/// The shape that a subgroup multiplies in one tensor-core instruction: `[rows, k] × [k, columns]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Fragment {
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    pub(crate) k: usize,
    /// The threads that hold it.
    pub(crate) subgroup: usize,
    /// `F16` or `BF16`.
    pub(crate) operands: DType,
}

/// The sizes that tiles and dispatches are chosen from.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    /// Streaming multiprocessors or compute units. It is a guess where the driver does not say.
    pub(crate) cores: usize,
    pub(crate) knows_cores: bool,
    /// The multiply-adds of its tensor cores for each of `f32`. It is a guess until it is [measured](crate::rates).
    pub(crate) coopmat_speedup: f64,
    pub(crate) workgroup_threads: usize,
    pub(crate) subgroup: usize,
    /// The 32-bit registers that a thread may count on. Vulkan does not report them, so they follow from the GPU's maker.
    pub(crate) registers: usize,
    pub(crate) shared_bytes: usize,
    pub(crate) push_constant_bytes: usize,
    pub(crate) uniform_alignment: usize,
    pub(crate) allocation_bytes: u64,
    /// Whether the device is a program on the CPU.
    pub(crate) software: bool,
}

/// A device that has not been opened.
#[derive(Clone)]
pub(crate) struct Adapter {
    pub(crate) instance: &'static Instance,
    pub(super) raw: vk::PhysicalDevice,
    pub(crate) name: String,
    pub(crate) driver: String,
    pub(crate) kind: vk::PhysicalDeviceType,
    pub(crate) features: Features,
    pub(crate) limits: Limits,
    /// What keeps the device from running kernels, if anything does.
    pub(crate) missing: Option<&'static str>,
    /// What it has turned out to compute wrongly, and so does without.
    pub(crate) failed_checks: Vec<&'static str>,
    pub(super) heap_bytes: u64,
    /// The most memory that the user lets it use.
    pub(crate) memory_limit: Option<u64>,
    pub(super) queue_family: u32,
    pub(crate) timestamp_bits: u32,
    pub(super) timestamp_nanoseconds: f64,
    /// Whether it is a portability subset, layered over another API. Opening it must enable that extension.
    pub(super) is_subset: bool,
    reports_budget: bool,
    pub(crate) fragment: Option<Fragment>,
    /// What a faulty driver makes of each kernel.
    #[cfg(test)]
    pub(crate) miscompile: Option<super::faulty::Miscompile>,
}

impl Adapter {
    pub(super) fn new(instance: &'static Instance, raw: vk::PhysicalDevice) -> Result<Self> {
        let api = &instance.raw;
        // SAFETY: `raw` came from this instance, which is never destroyed.
        let (properties, extensions, families) = unsafe {
            (
                api.get_physical_device_properties(raw),
                api.enumerate_device_extension_properties(raw)?,
                api.get_physical_device_queue_family_properties(raw),
            )
        };
        let has = |name: &CStr| extensions.iter().any(|e| e.extension_name_as_c_str() == Ok(name));
        let family = queue_family(&families);
        let mut adapter = Self {
            instance,
            raw,
            name: text(properties.device_name_as_c_str().ok()),
            driver: String::new(),
            kind: properties.device_type,
            features: Features::default(),
            limits: Limits::new(&properties),
            missing: None,
            failed_checks: Vec::new(),
            heap_bytes: 0,
            memory_limit: None,
            queue_family: family.unwrap_or(0) as u32,
            timestamp_bits: family.map_or(0, |f| families[f].timestamp_valid_bits),
            timestamp_nanoseconds: properties.limits.timestamp_period.into(),
            is_subset: has(ash::khr::portability_subset::NAME),
            reports_budget: has(ash::ext::memory_budget::NAME),
            fragment: None,
            #[cfg(test)]
            miscompile: None,
        };
        if properties.api_version < vk::API_VERSION_1_2 {
            adapter.missing = Some("Vulkan 1.2");
        } else if family.is_none() {
            adapter.missing = Some("a compute queue");
        } else {
            adapter.query_features(has);
            adapter.query_properties(has);
            adapter.query_fragment();
            adapter.features.queues = family.is_some_and(|family| families[family].queue_count > 1);
            adapter.heap_bytes = adapter.memory().0;
            adapter.features.mapping = adapter.mapped_bytes() >= Some(adapter.heap_bytes);
            adapter.features.unified_memory = adapter.kind == vk::PhysicalDeviceType::INTEGRATED_GPU;
            if adapter.features.unified_memory {
                // The local heap may be a small part that the firmware has set aside.
                adapter.heap_bytes = adapter.largest_heap_bytes();
            }
        }
        Ok(adapter)
    }

    /// The shape of the tensor cores, if the device has them and all that their kernels need.
    pub(crate) fn fragment(&self) -> Option<Fragment> {
        let Features { cooperative_matrix, float16, subgroups, .. } = self.features;
        if cooperative_matrix && float16 && subgroups { self.fragment } else { None }
    }

    /// The same for `operands` of this type.
    pub(crate) fn fragment_of(&self, operands: DType) -> Option<Fragment> {
        let has_type = operands == DType::F16 || (operands == DType::BF16 && self.features.bfloat16);
        self.fragment().filter(|_| has_type).map(|fragment| Fragment { operands, ..fragment })
    }

    fn query_features(&mut self, has: impl Fn(&CStr) -> bool) {
        let mut matrices = vk::PhysicalDeviceCooperativeMatrixFeaturesKHR::default();
        let mut subgroups = vk::PhysicalDeviceSubgroupSizeControlFeatures::default();
        let mut dots = vk::PhysicalDeviceShaderIntegerDotProductFeatures::default();
        let mut bf16 = bfloat16::Features::new(false);
        let mut statistics = vk::PhysicalDevicePipelineExecutablePropertiesFeaturesKHR::default();
        let mut v11 = vk::PhysicalDeviceVulkan11Features::default();
        let mut v12 = vk::PhysicalDeviceVulkan12Features::default();
        let mut all = vk::PhysicalDeviceFeatures2::default().push_next(&mut v11).push_next(&mut v12);
        if has(ash::khr::cooperative_matrix::NAME) {
            all = all.push_next(&mut matrices);
        }
        if has(bfloat16::NAME) {
            all = all.push_next(&mut bf16);
        }
        if has(ash::ext::subgroup_size_control::NAME) {
            all = all.push_next(&mut subgroups);
        }
        if has(ash::khr::shader_integer_dot_product::NAME) {
            all = all.push_next(&mut dots);
        }
        if has(ash::khr::pipeline_executable_properties::NAME) {
            all = all.push_next(&mut statistics);
        }
        // SAFETY: the chain holds only structures of Vulkan 1.2 and of the device's extensions.
        unsafe { self.instance.raw.get_physical_device_features2(self.raw, &mut all) };
        let v10 = all.features;
        self.features = Features {
            int8: v12.shader_int8 & v12.storage_buffer8_bit_access != 0,
            int16: v10.shader_int16 & v11.storage_buffer16_bit_access != 0,
            int64: v10.shader_int64 != 0,
            float64: v10.shader_float64 != 0,
            float16: v12.shader_float16 & v10.shader_int16 & v11.storage_buffer16_bit_access != 0,
            subgroups: subgroups.compute_full_subgroups != 0,
            sets_subgroup_size: subgroups.subgroup_size_control != 0,
            statistics: statistics.pipeline_executable_info != 0,
            exact_int8: true,
            integer_dot: dots.shader_integer_dot_product != 0,
            cooperative_matrix: matrices.cooperative_matrix & v12.vulkan_memory_model != 0,
            bfloat16: bf16.has_type & bf16.has_cooperative_matrix != 0,
            fragment_layouts: true,
            sharing: true,
            ..Features::default()
        };
        let required = [
            (v12.buffer_device_address, "buffer device addresses"),
            (v12.timeline_semaphore, "timeline semaphores"),
            (v12.uniform_buffer_standard_layout, "the standard layout of uniform buffers"),
        ];
        self.missing = required.iter().find(|(has, _)| *has == 0).map(|(_, name)| *name);
    }

    fn query_properties(&mut self, has: impl Fn(&CStr) -> bool) {
        let mut v11 = vk::PhysicalDeviceVulkan11Properties::default();
        let mut v12 = vk::PhysicalDeviceVulkan12Properties::default();
        let mut nvidia = vk::PhysicalDeviceShaderSMBuiltinsPropertiesNV::default();
        let mut amd = vk::PhysicalDeviceShaderCoreProperties2AMD::default();
        let mut buffers = vk::PhysicalDeviceMaintenance4Properties::default().max_buffer_size(u64::MAX);
        let mut imports = vk::PhysicalDeviceExternalMemoryHostPropertiesEXT::default();
        let mut sizes = vk::PhysicalDeviceSubgroupSizeControlProperties::default();
        let mut all = vk::PhysicalDeviceProperties2::default().push_next(&mut v11).push_next(&mut v12);
        if has(ash::ext::subgroup_size_control::NAME) {
            all = all.push_next(&mut sizes);
        }
        if has(ash::ext::external_memory_host::NAME) {
            all = all.push_next(&mut imports);
        }
        if has(ash::khr::maintenance4::NAME) {
            all = all.push_next(&mut buffers);
        }
        if has(ash::nv::shader_sm_builtins::NAME) {
            all = all.push_next(&mut nvidia);
        }
        if has(ash::amd::shader_core_properties2::NAME) {
            all = all.push_next(&mut amd);
        }
        // SAFETY: the chain holds only structures of Vulkan 1.2 and of the device's extensions.
        unsafe { self.instance.raw.get_physical_device_properties2(self.raw, &mut all) };
        let maker = all.properties.vendor_id;
        let name = v12.driver_name_as_c_str();
        let version = v12.driver_info_as_c_str();
        self.driver = format!("{} {}", text(name.ok()), text(version.ok()));
        self.features.preserves_nan = [
            v12.shader_signed_zero_inf_nan_preserve_float32 != 0,
            v12.shader_signed_zero_inf_nan_preserve_float64 != 0,
        ];
        self.features.metal = v12.driver_id == vk::DriverId::MOLTENVK;
        self.features.choose_rounding(&v12);
        let half = v12.shader_denorm_preserve_float16 != 0;
        let float = v12.shader_denorm_preserve_float32 != 0;
        let double = v12.shader_denorm_preserve_float64 != 0 || !self.features.float64;
        // Types that are not independent must all get the same mode.
        self.features.preserves_subnormals = match v12.denorm_behavior_independence {
            Independence::ALL => [half, float, double],
            Independence::TYPE_32_ONLY => [half && double, float, half && double],
            _ => [half && float && double; 3],
        };
        let operations = vk::SubgroupFeatureFlags::ARITHMETIC | vk::SubgroupFeatureFlags::SHUFFLE;
        self.features.subgroups &= v11.subgroup_supported_operations.contains(operations);
        self.features.host_import =
            (1..=SHARED_ALIGNMENT as u64).contains(&imports.min_imported_host_pointer_alignment);
        self.limits.subgroup = v11.subgroup_size as usize;
        if v12.driver_id == vk::DriverId::MESA_LLVMPIPE && v11.subgroup_size > 8 {
            // Lavapipe lists matrices of 8 × 8, but its compiler takes their side to be a subgroup's size. With vectors so
            // wide, `f64` overruns its stack.
            self.features.cooperative_matrix = false;
            self.features.float64 = false;
        }
        if [APPLE, ARM, INTEL, QUALCOMM].contains(&maker) || v12.driver_id == HONEYKRISP {
            self.limits.registers = FULL_REGISTERS / 2;
        }
        // On Intel's GPUs a subgroup of any size has the same registers, so the smallest leaves a thread the most. It is
        // also the size that the matrix units work in.
        self.features.sets_subgroup_size &= maker == INTEL
            && self.features.subgroups
            && sizes.required_subgroup_size_stages.contains(vk::ShaderStageFlags::COMPUTE);
        if self.features.sets_subgroup_size {
            self.limits.subgroup = sizes.min_subgroup_size as usize;
            let threads = (sizes.max_compute_workgroup_subgroups as usize).saturating_mul(self.limits.subgroup);
            self.limits.workgroup_threads = self.limits.workgroup_threads.min(1 << threads.max(1).ilog2());
        }
        self.limits.allocation_bytes = v11.max_memory_allocation_size.min(buffers.max_buffer_size);
        if let cores @ 1.. = nvidia.shader_sm_count.max(amd.active_compute_unit_count) {
            self.limits.cores = cores as usize;
            self.limits.knows_cores = true;
        }
    }

    /// Takes the largest shape whose sides are 8 or 16, as a kernel moves operands eight elements at a time.
    fn query_fragment(&mut self) {
        use vk::ComponentTypeKHR as Type;
        if !self.features.cooperative_matrix {
            return;
        }
        let api = ash::khr::cooperative_matrix::Instance::new(&self.instance.entry, &self.instance.raw);
        // SAFETY: the device has the extension.
        let shapes = unsafe { api.get_physical_device_cooperative_matrix_properties(self.raw) }.unwrap_or_default();
        let sides = |shape: &vk::CooperativeMatrixPropertiesKHR<'_>, operands: Type| {
            let types = [shape.a_type, shape.b_type, shape.c_type, shape.result_type];
            let sides = [shape.m_size, shape.n_size, shape.k_size].map(|side| side as usize);
            let is_usable = types == [operands, operands, Type::FLOAT32, Type::FLOAT32]
                && shape.scope == vk::ScopeKHR::SUBGROUP
                && sides.iter().all(|side| matches!(side, 8 | 16));
            is_usable.then_some(sides)
        };
        let subgroup = self.limits.subgroup;
        let largest = shapes.iter().filter_map(|shape| sides(shape, Type::FLOAT16)).max();
        self.fragment = largest.map(|[rows, columns, k]| Fragment { rows, columns, k, subgroup, operands: DType::F16 });
        self.features.bfloat16 &= shapes.iter().any(|shape| sides(shape, bfloat16::COMPONENT_TYPE) == largest);
    }

    fn largest_heap_bytes(&self) -> u64 {
        // SAFETY: `raw` came from this instance.
        let memory = unsafe { self.instance.raw.get_physical_device_memory_properties(self.raw) };
        memory.memory_heaps_as_slice().iter().map(|heap| heap.size).max().unwrap_or(0)
    }

    /// The size of the heap that has the buffers in [`Location::Mapped`](super::Location::Mapped).
    fn mapped_bytes(&self) -> Option<u64> {
        use vk::MemoryPropertyFlags as Flags;
        // SAFETY: `raw` came from this instance.
        let memory = unsafe { self.instance.raw.get_physical_device_memory_properties(self.raw) };
        let wanted = Flags::DEVICE_LOCAL | Flags::HOST_VISIBLE | Flags::HOST_COHERENT;
        let kind = memory.memory_types_as_slice().iter().find(|kind| kind.property_flags.contains(wanted))?;
        Some(memory.memory_heaps[kind.heap_index as usize].size)
    }

    /// The size of the largest device-local heap, and its free bytes if the driver tells.
    pub(crate) fn memory(&self) -> (u64, Option<u64>) {
        let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
        let mut all = vk::PhysicalDeviceMemoryProperties2::default();
        if self.reports_budget {
            all = all.push_next(&mut budget);
        }
        // SAFETY: the budget is in the chain only if the device has its extension.
        unsafe { self.instance.raw.get_physical_device_memory_properties2(self.raw, &mut all) };
        let memory = all.memory_properties;
        let interleave = memory.memory_heaps_as_slice().iter().enumerate();
        let local = interleave.filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
        local.max_by_key(|(_, heap)| heap.size).map_or((0, None), |(i, heap)| {
            let free = budget.heap_budget[i].saturating_sub(budget.heap_usage[i]);
            (heap.size, self.reports_budget.then_some(free))
        })
    }
}

impl Features {
    /// `f16` must round ties to even. Types whose rounding modes are not independent of it must then be able to, too.
    fn choose_rounding(&mut self, properties: &vk::PhysicalDeviceVulkan12Properties<'_>) {
        self.rounds_like_f16 = match properties.rounding_mode_independence {
            Independence::ALL => [false, false],
            Independence::TYPE_32_ONLY => [false, true],
            _ => [true, true],
        };
        let half = properties.shader_rounding_mode_rte_float16 != 0;
        let float = properties.shader_rounding_mode_rte_float32 != 0 || !self.rounds_like_f16[0];
        let double = properties.shader_rounding_mode_rte_float64 != 0 || !self.rounds_like_f16[1] || !self.float64;
        self.float16 &= half && float && double;
    }
}

impl Limits {
    /// Whether a thread has too few registers for the usual tiles.
    pub(crate) fn is_lean(&self) -> bool {
        self.registers < FULL_REGISTERS
    }

    fn new(properties: &vk::PhysicalDeviceProperties) -> Self {
        let limits = &properties.limits;
        let threads = limits.max_compute_work_group_invocations;
        Self {
            cores: match properties.device_type {
                vk::PhysicalDeviceType::DISCRETE_GPU => 32,
                vk::PhysicalDeviceType::CPU => 2,
                _ => 8,
            },
            knows_cores: false,
            coopmat_speedup: 9.75,
            workgroup_threads: threads.min(limits.max_compute_work_group_size[0]) as usize,
            subgroup: 1,
            registers: FULL_REGISTERS,
            shared_bytes: limits.max_compute_shared_memory_size as usize,
            push_constant_bytes: limits.max_push_constants_size.min(256) as usize,
            uniform_alignment: limits.min_uniform_buffer_offset_alignment as usize,
            allocation_bytes: 0,
            software: properties.device_type == vk::PhysicalDeviceType::CPU,
        }
    }
}

/// Prefers a compute-only queue. On a queue with graphics, a driver may set aside most of a core's shared memory, which
/// lowers occupancy.
fn queue_family(families: &[vk::QueueFamilyProperties]) -> Option<usize> {
    let computing = (0..families.len()).filter(|&i| families[i].queue_flags.contains(vk::QueueFlags::COMPUTE));
    computing.min_by_key(|&i| {
        (families[i].timestamp_valid_bits == 0, families[i].queue_flags.contains(vk::QueueFlags::GRAPHICS))
    })
}

fn text(name: Option<&CStr>) -> String {
    name.unwrap_or_default().to_string_lossy().into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn f16_needs_only_that_the_types_which_are_tied_to_it_round_to_even() {
        // As MoltenVK has them.
        let properties = vk::PhysicalDeviceVulkan12Properties::default()
            .rounding_mode_independence(Independence::NONE)
            .shader_rounding_mode_rte_float16(true)
            .shader_rounding_mode_rte_float32(true);
        let has_f16 = |float64, properties| {
            let mut features = Features { float16: true, float64, ..Features::default() };
            features.choose_rounding(&properties);
            features.float16
        };
        assert!(has_f16(false, properties));
        assert!(!has_f16(true, properties));
        assert!(has_f16(true, properties.shader_rounding_mode_rte_float64(true)));
        assert!(!has_f16(false, properties.shader_rounding_mode_rte_float32(false)));
        assert!(has_f16(true, properties.rounding_mode_independence(Independence::ALL)));
    }

    #[test]
    fn a_queue_without_graphics_is_preferred_if_it_can_be_timed() {
        use vk::QueueFlags as Flags;
        let family = |queue_flags, timestamp_valid_bits| vk::QueueFamilyProperties {
            queue_flags,
            timestamp_valid_bits,
            ..Default::default()
        };
        let general = family(Flags::GRAPHICS | Flags::COMPUTE, 64);
        let copying = family(Flags::TRANSFER, 64);
        assert_eq!(queue_family(&[general, copying, family(Flags::COMPUTE, 64)]), Some(2));
        assert_eq!(queue_family(&[family(Flags::COMPUTE, 0), general]), Some(1));
        assert_eq!(queue_family(&[copying]), None);
    }
}
