//! Compute pipelines, and the buffer for arguments that outgrow the push constants.

use std::sync::Arc;

use ash::vk;

use super::device::MAX_IDLE_POOLS;
use super::{Buffer, Device};
use crate::error::Result;

/// The most bytes of arguments that a kernel may have: the uniform range that every device allows.
pub(crate) const MAX_ARGUMENT_BYTES: usize = 16384;

pub(crate) struct Pipeline {
    pub(super) device: Arc<Device>,
    pub(super) raw: vk::Pipeline,
}

impl Pipeline {
    /// The pipeline, and the driver's pipeline cache data, unless `cached` already has that.
    ///
    /// # Safety
    /// `spirv` must be a valid module for this device, with a compute entry point called `main`. `cached` is empty, or
    /// is what this function gave on this device and driver. `full_subgroups` needs that feature, and workgroups of a
    /// multiple of the subgroup's size. `keeps_statistics` needs the feature `statistics`.
    pub(crate) unsafe fn new(
        device: &Arc<Device>,
        spirv: &[u32],
        full_subgroups: bool,
        keeps_statistics: bool,
        cached: &[u8],
    ) -> Result<(Self, Option<Vec<u8>>)> {
        let api = &device.raw;
        // SAFETY: the caller vouches for the code and the data. A pipeline needs neither its module nor its cache
        // once it is made, and a null cache is allowed everywhere but in reading one.
        unsafe {
            let module = api.create_shader_module(&vk::ShaderModuleCreateInfo::default().code(spirv), None)?;
            let cache =
                api.create_pipeline_cache(&vk::PipelineCacheCreateInfo::default().initial_data(cached), None).ok();
            let mut stage = vk::PipelineShaderStageCreateInfo::default().stage(vk::ShaderStageFlags::COMPUTE);
            let mut size = vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo::default()
                .required_subgroup_size(device.adapter.limits.subgroup as u32);
            if full_subgroups {
                stage.flags = vk::PipelineShaderStageCreateFlags::REQUIRE_FULL_SUBGROUPS;
                if device.adapter.features.sets_subgroup_size {
                    stage = stage.push_next(&mut size);
                }
            }
            let mut flags = vk::PipelineCreateFlags::DISPATCH_BASE;
            if keeps_statistics {
                flags |= vk::PipelineCreateFlags::CAPTURE_STATISTICS_KHR;
            }
            let info = vk::ComputePipelineCreateInfo::default().flags(flags).stage(stage.module(module).name(c"main"));
            let created =
                api.create_compute_pipelines(cache.unwrap_or_default(), &[info.layout(api.pipeline_layout)], None);
            let to_cache = match cache {
                Some(cache) if cached.is_empty() => api.get_pipeline_cache_data(cache).ok(),
                _ => None,
            };
            api.destroy_pipeline_cache(cache.unwrap_or_default(), None);
            api.destroy_shader_module(module, None);
            Ok((Self { device: device.clone(), raw: created.map_err(|(_, code)| code)?[0] }, to_cache))
        }
    }
}

impl Drop for Pipeline {
    fn drop(&mut self) {
        // SAFETY: submissions end before `Fence::run` returns, so the device is not using it.
        unsafe { self.device.raw.destroy_pipeline(self.raw, None) };
    }
}

/// A uniform buffer of argument blocks, one of which a dispatch selects by its offset.
pub(crate) struct ArgumentBuffer {
    device: Arc<Device>,
    pool: vk::DescriptorPool,
    pub(super) set: vk::DescriptorSet,
    pub(crate) contents: Buffer,
}

impl ArgumentBuffer {
    /// `buffer` must reach [`MAX_ARGUMENT_BYTES`] past the start of its last block.
    pub(crate) fn new(device: &Arc<Device>, buffer: Buffer) -> Result<Self> {
        let api = &device.raw;
        let kind = vk::DescriptorType::UNIFORM_BUFFER_DYNAMIC;
        let reused = device.idle_descriptor_sets.lock().pop();
        let (pool, set) = match reused {
            Some(reused) => reused,
            None => Self::new_set(device, kind)?,
        };
        let window = [vk::DescriptorBufferInfo { buffer: buffer.raw(), offset: 0, range: MAX_ARGUMENT_BYTES as u64 }];
        let write = vk::WriteDescriptorSet::default().dst_set(set).descriptor_type(kind);
        // SAFETY: no commands that will still run name the set, which is kept together with its buffer.
        unsafe { api.update_descriptor_sets(&[write.buffer_info(&window)], &[]) };
        Ok(Self { device: device.clone(), pool, set, contents: buffer })
    }

    fn new_set(device: &Device, kind: vk::DescriptorType) -> Result<(vk::DescriptorPool, vk::DescriptorSet)> {
        let api = &device.raw;
        let sizes = [vk::DescriptorPoolSize { ty: kind, descriptor_count: 1 }];
        let info = vk::DescriptorPoolCreateInfo::default().max_sets(1).pool_sizes(&sizes);
        let layouts = [api.set_layout];
        // SAFETY: the pool has room for this one set. It is destroyed here or when that is no longer wanted.
        unsafe {
            let pool = api.create_descriptor_pool(&info, None)?;
            let info = vk::DescriptorSetAllocateInfo::default().descriptor_pool(pool).set_layouts(&layouts);
            Ok((pool, api.allocate_descriptor_sets(&info).inspect_err(|_| api.destroy_descriptor_pool(pool, None))?[0]))
        }
    }
}

impl Drop for ArgumentBuffer {
    fn drop(&mut self) {
        let mut idle = self.device.idle_descriptor_sets.lock();
        if idle.len() < MAX_IDLE_POOLS {
            return idle.push((self.pool, self.set));
        }
        // SAFETY: submissions end before `Fence::run` returns, so the device is not using it.
        unsafe { self.device.raw.destroy_descriptor_pool(self.pool, None) };
    }
}
