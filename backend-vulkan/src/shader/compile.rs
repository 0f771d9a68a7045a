//! Turns a kernel into SPIR-V, and that into a pipeline.

use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::Arc;

use cubecl::{Compiler, VulkanCompilationOptions, WgpuCompilationOptions};
use cubecl_spirv::SpirvCompiler;

use super::Launch;
use super::spirv::Module;
use crate::driver::{Adapter, Device, MAX_ARGUMENT_BYTES, Pipeline};
use crate::error::{Error, Result};

#[allow(unsafe_code)]
pub(super) fn pipeline(device: &Arc<Device>, launch: &Launch) -> Result<Pipeline> {
    let code = spirv(&device.adapter, launch).map_err(|reason| Error::Compile { kernel: launch.name, reason })?;
    // SAFETY: the code comes from cubecl's compiler, for types that the device supports.
    let pipeline = unsafe { Pipeline::new(device, &code) }?;
    device.adapter.instance.check()?;
    Ok(pipeline)
}

fn spirv(adapter: &Adapter, launch: &Launch) -> Result<Vec<u32>, String> {
    let bytes = launch.block().len();
    if bytes > MAX_ARGUMENT_BYTES {
        return Err(format!("its arguments take {bytes} bytes, and the limit is {MAX_ARGUMENT_BYTES}"));
    }
    let vulkan = VulkanCompilationOptions {
        max_spirv_version: (1, 5),
        max_vector_size: 4,
        // cubecl counts only the addresses, so the choice is made for it.
        push_constant_size: if bytes <= adapter.limits.push_constant_bytes { usize::MAX } else { 0 },
        ..Default::default()
    };
    let options = WgpuCompilationOptions { supports_vulkan_compiler: true, vulkan, ..Default::default() };
    let kernel = SpirvCompiler.compile(launch.source.define(), &options).map_err(|error| error.to_string())?;

    let mut module = Module::parse(&kernel.assembled_module);
    module.repair_shared_memory();
    module.use_glsl_memory_model();
    module.round_to_even();
    module.inline_scalars().ok_or("its arguments are not laid out as expected")?;
    for (bits, _) in [32, 64].into_iter().zip(adapter.features.preserves_nan).filter(|(_, able)| *able) {
        module.preserve_nan(bits);
    }
    let code = module.assemble();
    if adapter.instance.validates {
        validate(&code).map_err(|error| format!("spirv-val: {error}"))?;
    }
    Ok(code)
}

fn validate(code: &[u32]) -> std::io::Result<()> {
    let mut child = Command::new("spirv-val")
        .args(["--target-env", "vulkan1.2", "--uniform-buffer-standard-layout", "-"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()?;
    child.stdin.take().expect("the input is piped").write_all(bytemuck::cast_slice(code))?;
    let output = child.wait_with_output()?;
    if output.status.success() { Ok(()) } else { Err(std::io::Error::other(String::from_utf8_lossy(&output.stderr))) }
}
