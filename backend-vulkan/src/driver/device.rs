//! An open device: its queues, its allocator, and the one layout that all pipelines share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use ash::vk;
use gpu_allocator::AllocationSizes;
use gpu_allocator::vulkan::{Allocator, AllocatorCreateDesc};
use parking_lot::Mutex;

use super::Adapter;
use super::buffer::BufferPool;
use super::instance::DEVICES;
use super::queue::{MAX_QUEUES, Queue};
use crate::error::{Error, Result};

const MIB: u64 = 1 << 20;

/// A new pool of commands or descriptors costs calls into the operating system, so some are kept for the next plan.
pub(super) const MAX_IDLE_POOLS: usize = 32;

pub(crate) struct Device {
    pub(crate) adapter: Adapter,
    is_lost: AtomicBool,
    pub(super) used: AtomicU64,
    pub(super) peak: AtomicU64,
    pub(super) buffer_pool: Mutex<BufferPool>,
    pub(super) idle_command_pools: Mutex<Vec<(vk::CommandPool, vk::CommandBuffer)>>,
    pub(super) idle_descriptor_sets: Mutex<Vec<(vk::DescriptorPool, vk::DescriptorSet)>>,
    /// Declared before `raw`, so that it frees its blocks while the device still exists.
    pub(super) allocator: Mutex<Allocator>,
    pub(super) raw: Handles,
}

/// The device, its queues and its layouts, destroyed together.
pub(super) struct Handles {
    device: ash::Device,
    pub(super) queues: Vec<Queue>,
    pub(super) set_layout: vk::DescriptorSetLayout,
    pub(super) pipeline_layout: vk::PipelineLayout,
}

impl Device {
    pub(crate) fn open(adapter: Adapter) -> Result<Arc<Self>> {
        if let Some(missing) = adapter.missing {
            return Err(Error::Unsuitable { device: adapter.name, missing });
        }
        let mut raw = Handles::new(&adapter)?;
        raw.create_layouts(adapter.limits.push_constant_bytes as u32)?;
        let allocator = Allocator::new(&AllocatorCreateDesc {
            instance: adapter.instance.raw.clone(),
            device: raw.device.clone(),
            physical_device: adapter.raw,
            debug_settings: Default::default(),
            buffer_device_address: true,
            allocation_sizes: AllocationSizes::new(32 * MIB, 16 * MIB),
        })
        .map_err(|error| Error::Driver(error.to_string()))?;
        Ok(Arc::new(Self {
            adapter,
            is_lost: false.into(),
            used: 0.into(),
            peak: 0.into(),
            buffer_pool: Mutex::default(),
            idle_command_pools: Mutex::default(),
            idle_descriptor_sets: Mutex::default(),
            allocator: Mutex::new(allocator),
            raw,
        }))
    }

    /// Fails if the device is known to be lost. Its calls may go on succeeding, with results that mean nothing.
    pub(crate) fn check(&self) -> Result<()> {
        if self.is_lost.load(Relaxed) { Err(Error::DeviceLost) } else { Ok(()) }
    }

    /// The error of a call that has failed while work may be under way. That work has ended when this returns.
    pub(super) fn failure(&self, code: vk::Result) -> Error {
        self.is_lost.fetch_or(code == vk::Result::ERROR_DEVICE_LOST, Relaxed);
        self.wait();
        code.into()
    }

    /// The bytes of all live buffers, and the most that there have been.
    pub(crate) fn usage(&self) -> (u64, u64) {
        (self.used.load(Relaxed), self.peak.load(Relaxed))
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        self.clear_buffer_pool();
        // SAFETY: nothing uses an idle pool.
        unsafe {
            for (pool, _) in &*self.idle_command_pools.get_mut() {
                self.raw.destroy_command_pool(*pool, None);
            }
            for (pool, _) in &*self.idle_descriptor_sets.get_mut() {
                self.raw.destroy_descriptor_pool(*pool, None);
            }
        }
    }
}

impl Handles {
    fn new(adapter: &Adapter) -> Result<Self> {
        let has = adapter.features;
        let cooperative_matrix = adapter.fragment().is_some();
        let v10 = vk::PhysicalDeviceFeatures::default()
            .shader_int16(has.int16)
            .shader_int64(has.int64)
            .shader_float64(has.float64);
        let mut v11 = vk::PhysicalDeviceVulkan11Features::default().storage_buffer16_bit_access(has.int16);
        let mut v12 = vk::PhysicalDeviceVulkan12Features::default()
            .buffer_device_address(true)
            .timeline_semaphore(true)
            .uniform_buffer_standard_layout(true)
            .shader_float16(has.float16)
            .vulkan_memory_model(cooperative_matrix)
            .shader_int8(has.int8)
            .storage_buffer8_bit_access(has.int8);
        let priorities = &[1.0; MAX_QUEUES][..if has.queues { MAX_QUEUES } else { 1 }];
        let queues = [vk::DeviceQueueCreateInfo::default()
            .queue_family_index(adapter.queue_family)
            .queue_priorities(priorities)];
        let mut subgroups = vk::PhysicalDeviceSubgroupSizeControlFeatures::default()
            .compute_full_subgroups(true)
            .subgroup_size_control(has.sets_subgroup_size);
        let mut statistics =
            vk::PhysicalDevicePipelineExecutablePropertiesFeaturesKHR::default().pipeline_executable_info(true);
        let mut matrices = vk::PhysicalDeviceCooperativeMatrixFeaturesKHR::default().cooperative_matrix(true);
        let mut dots = vk::PhysicalDeviceShaderIntegerDotProductFeatures::default().shader_integer_dot_product(true);
        let mut bf16 = super::bfloat16::Features::new(true);
        let mut extensions = Vec::new();
        let mut info = vk::DeviceCreateInfo::default()
            .queue_create_infos(&queues)
            .enabled_features(&v10)
            .push_next(&mut v11)
            .push_next(&mut v12);
        if has.subgroups {
            extensions.push(ash::ext::subgroup_size_control::NAME.as_ptr());
            info = info.push_next(&mut subgroups);
        }
        if has.integer_dot {
            extensions.push(ash::khr::shader_integer_dot_product::NAME.as_ptr());
            info = info.push_next(&mut dots);
        }
        if cooperative_matrix {
            extensions.push(ash::khr::cooperative_matrix::NAME.as_ptr());
            info = info.push_next(&mut matrices);
        }
        if cooperative_matrix && has.bfloat16 {
            extensions.push(super::bfloat16::NAME.as_ptr());
            info = info.push_next(&mut bf16);
        }
        if has.statistics {
            extensions.push(ash::khr::pipeline_executable_properties::NAME.as_ptr());
            info = info.push_next(&mut statistics);
        }
        if has.host_import {
            extensions.push(ash::ext::external_memory_host::NAME.as_ptr());
        }
        if adapter.is_subset {
            extensions.push(ash::khr::portability_subset::NAME.as_ptr());
        }
        let info = info.enabled_extension_names(&extensions);
        let guard = DEVICES.lock();
        // SAFETY: only features that the adapter reported are enabled.
        let device = unsafe { adapter.instance.raw.create_device(adapter.raw, &info, None) }?;
        drop(guard);
        #[cfg(test)]
        let device = super::faulty::wrap(adapter, device);
        let set_layout = vk::DescriptorSetLayout::null();
        let mut handles = Self { device, queues: Vec::new(), set_layout, pipeline_layout: vk::PipelineLayout::null() };
        for index in 0..priorities.len() as u32 {
            // SAFETY: the device was created with so many queues of this family.
            handles.queues.push(unsafe { Queue::new(&handles.device, adapter.queue_family, index) }?);
        }
        Ok(handles)
    }

    /// A kernel's arguments are push constants or, if too many, a window of a uniform buffer.
    fn create_layouts(&mut self, push_constant_bytes: u32) -> Result<()> {
        let stage = vk::ShaderStageFlags::COMPUTE;
        let bindings = [vk::DescriptorSetLayoutBinding::default()
            .descriptor_type(vk::DescriptorType::UNIFORM_BUFFER_DYNAMIC)
            .descriptor_count(1)
            .stage_flags(stage)];
        let info = vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings);
        // SAFETY: `info` is complete, and `drop` destroys the result.
        self.set_layout = unsafe { self.create_descriptor_set_layout(&info, None) }?;
        let sets = [self.set_layout];
        let ranges = [vk::PushConstantRange::default().stage_flags(stage).size(push_constant_bytes)];
        let info = vk::PipelineLayoutCreateInfo::default().set_layouts(&sets).push_constant_ranges(&ranges);
        // SAFETY: the range is within the device's limit, and `drop` destroys the result.
        self.pipeline_layout = unsafe { self.create_pipeline_layout(&info, None) }?;
        Ok(())
    }
}

impl std::ops::Deref for Handles {
    type Target = ash::Device;

    fn deref(&self) -> &ash::Device {
        &self.device
    }
}

impl Drop for Handles {
    fn drop(&mut self) {
        let _guard = DEVICES.lock();
        // SAFETY: every other object of the device held an `Arc` of it, and so is gone; every
        // submission was waited for. Destroying a null handle does nothing.
        unsafe {
            for queue in &self.queues {
                queue.destroy(&self.device);
            }
            self.destroy_pipeline_layout(self.pipeline_layout, None);
            self.destroy_descriptor_set_layout(self.set_layout, None);
            self.destroy_device(None);
        }
    }
}
