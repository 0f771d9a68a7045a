//! ferrule's devices as ONNX Runtime lists them. We describe the GPUs ourselves, because its own search misses some and
//! does not say which Vulkan device each is.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::ptr;

use ferrule_api::runtime::{DeviceInfo, DeviceKind};
use ort_sys::OrtHardwareDeviceType::{self, OrtHardwareDeviceType_CPU, OrtHardwareDeviceType_GPU};
use ort_sys::{
    OrtAllocatorType, OrtDeviceMemoryType, OrtEpDevice, OrtHardwareDevice, OrtMemoryInfo, OrtMemoryInfoDeviceType,
};

use crate::error::{Error, Result};
use crate::memory::{Gpu, VENDOR_ID};
use crate::ort::{OwnedPairs, abi, api, check, ep_api};

/// The keys of a device's metadata.
const DEVICE: &str = "device";
const NAME: &str = "name";
const KIND: &str = "kind";

/// The values of [`KIND`], with the usually fastest first.
const KINDS: [(DeviceKind, &str); 4] = [
    (DeviceKind::DiscreteGpu, "discrete"),
    (DeviceKind::IntegratedGpu, "integrated"),
    (DeviceKind::Cpu, "cpu"),
    (DeviceKind::SoftwareGpu, "software"),
];

/// The CPU, then each GPU. Looking for those loads their drivers, which costs time and memory.
pub(super) fn available(with_gpus: bool) -> Result<Vec<DeviceInfo>> {
    if !with_gpus {
        return Ok(vec![ferrule_api::backends("cpu", Some(NonZeroUsize::MIN))?[0].device()]);
    }
    Ok(ferrule_api::devices().into_iter().flatten().map(|(info, _)| info).collect())
}

/// The devices that a session has chosen.
pub(super) struct Selection {
    /// Their names, separated by commas, with the usually fastest first.
    pub(super) names: String,
    /// Where ONNX Runtime puts the inputs and outputs: on the first one chosen, if that is a GPU.
    pub(super) memory: Option<Gpu>,
}

impl Selection {
    pub(super) fn new(metadata: &[BTreeMap<String, String>]) -> Result<Self> {
        let mut devices = Vec::new();
        for entries in metadata {
            let name = entries.get(DEVICE).ok_or_else(|| Error::invalid("a device is not one of ferrule's"))?;
            let rank = KINDS.iter().position(|(_, kind)| entries.get(KIND).is_some_and(|own| own == kind));
            devices.push((rank, name.as_str()));
        }
        let memory = devices.first().and_then(|(_, name)| Gpu::named(name));
        devices.sort_by_key(|(rank, _)| *rank);
        let names: Vec<&str> = devices.into_iter().map(|(_, name)| name).collect();
        Ok(Self { names: names.join(","), memory })
    }
}

/// What the listed devices point to, which must live as long as the factory.
#[derive(Default)]
pub(super) struct Descriptions {
    hardware: Vec<*mut OrtHardwareDevice>,
    memories: Vec<*mut OrtMemoryInfo>,
}

impl Descriptions {
    /// A device for ONNX Runtime's list, which then owns it.
    ///
    /// # Safety
    /// `factory` owns these descriptions, and the hardware that ONNX Runtime has `found` outlives it.
    pub(super) unsafe fn describe(
        &mut self,
        factory: *mut abi::Factory,
        info: &DeviceInfo,
        found: &[*const OrtHardwareDevice],
    ) -> Result<*mut OrtEpDevice> {
        let gpu = Gpu::named(&info.id);
        // SAFETY: the caller's promise.
        let cpu = found.iter().find(|&&own| unsafe { (api().HardwareDevice_Type)(own) } == OrtHardwareDeviceType_CPU);
        let hardware = match (gpu, cpu) {
            (Some(gpu), _) => self.hardware(OrtHardwareDeviceType_GPU, gpu.0, info)?,
            (None, Some(&cpu)) => cpu,
            (None, None) => self.hardware(OrtHardwareDeviceType_CPU, 0, info)?,
        };
        let memory = gpu.map(|gpu| self.memory(gpu)).transpose()?;
        let kind = KINDS.iter().find(|(kind, _)| *kind == info.kind).map_or("other", |(_, name)| name);
        let metadata = OwnedPairs::new(&[(DEVICE, &info.id), (NAME, &info.name), (KIND, kind)]);
        let mut device = ptr::null_mut();
        // SAFETY: the metadata is copied, and all else lives as long as the factory.
        unsafe {
            check((ep_api().create_ep_device)(factory, hardware, metadata.get(), ptr::null(), &mut device))?;
            if let Some(memory) = memory {
                check((ep_api().add_allocator_info)(device, memory))?;
            }
        }
        Ok(device)
    }

    fn hardware(
        &mut self,
        kind: OrtHardwareDeviceType,
        id: u32,
        info: &DeviceInfo,
    ) -> Result<*const OrtHardwareDevice> {
        // ONNX Runtime's policies for choosing a device read `Discrete`.
        let discrete = if info.kind == DeviceKind::DiscreteGpu { "1" } else { "0" };
        let metadata = OwnedPairs::new(&[("Description", &info.name), ("Discrete", discrete)]);
        let create = ep_api().create_hardware_device;
        let mut hardware = ptr::null_mut();
        // SAFETY: the call copies the name and the metadata.
        check(unsafe { create(kind, VENDOR_ID, id, c"ferrule".as_ptr(), metadata.get(), &mut hardware) })?;
        self.hardware.push(hardware);
        Ok(hardware)
    }

    fn memory(&mut self, gpu: Gpu) -> Result<*const OrtMemoryInfo> {
        let mut memory = ptr::null_mut();
        // SAFETY: the name is static.
        check(unsafe {
            (api().CreateMemoryInfo_V2)(
                c"Ferrule".as_ptr(),
                OrtMemoryInfoDeviceType::OrtMemoryInfoDeviceType_GPU,
                VENDOR_ID,
                gpu.0 as i32,
                OrtDeviceMemoryType::OrtDeviceMemoryType_DEFAULT,
                0,
                OrtAllocatorType::OrtDeviceAllocator,
                &mut memory,
            )
        })?;
        self.memories.push(memory);
        Ok(memory)
    }
}

impl Drop for Descriptions {
    fn drop(&mut self) {
        // SAFETY: they are ours, and ONNX Runtime has dropped the devices that point to them.
        unsafe {
            for &hardware in &self.hardware {
                (ep_api().release_hardware_device)(hardware);
            }
            for &memory in &self.memories {
                (api().ReleaseMemoryInfo)(memory);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_real_gpu_runs_first_and_the_first_choice_holds_the_values() {
        let device = |name: &str, kind: &str| [(DEVICE.into(), name.into()), (KIND.into(), kind.into())].into();
        let all = [device("cpu", "cpu"), device("vulkan:0", "software"), device("vulkan:1", "discrete")];
        let selection = Selection::new(&all).unwrap();
        assert_eq!((selection.names.as_str(), selection.memory), ("vulkan:1,cpu,vulkan:0", None));
        assert_eq!(Selection::new(&all[2..]).unwrap().memory, Some(Gpu(1)));
    }
}
