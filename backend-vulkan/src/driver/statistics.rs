//! What a driver tells of a pipeline, through `VK_KHR_pipeline_executable_properties`.

use ash::vk::{self, PipelineExecutableStatisticFormatKHR as Format};

use super::Pipeline;
use crate::error::Result;

impl Pipeline {
    /// A line of `name: value` for each figure, such as its registers and spills. Each driver has its own names.
    ///
    /// # Safety
    /// The pipeline must have been made to keep its statistics.
    pub(crate) unsafe fn statistics(&self) -> Result<String> {
        let api =
            ash::khr::pipeline_executable_properties::Device::new(&self.device.adapter.instance.raw, &self.device.raw);
        let pipeline = vk::PipelineInfoKHR::default().pipeline(self.raw);
        // SAFETY: the caller vouches that the device has the extension.
        let executables = unsafe { api.get_pipeline_executable_properties(&pipeline) }?;
        let mut lines = String::new();
        for index in 0..executables.len() as u32 {
            let executable = vk::PipelineExecutableInfoKHR::default().pipeline(self.raw).executable_index(index);
            // SAFETY: as above, and the pipeline has so many executables.
            for statistic in unsafe { api.get_pipeline_executable_statistics(&executable) }? {
                // SAFETY: the format says which field of the union is set.
                let value = unsafe {
                    match statistic.format {
                        Format::BOOL32 => statistic.value.b32.to_string(),
                        Format::INT64 => statistic.value.i64.to_string(),
                        Format::FLOAT64 => statistic.value.f64.to_string(),
                        _ => statistic.value.u64.to_string(),
                    }
                };
                let name = statistic.name_as_c_str().unwrap_or_default().to_string_lossy();
                lines += &format!("{name}: {value}\n");
            }
        }
        Ok(lines)
    }
}
