//! Turns a kernel into SPIR-V, and that into a pipeline.

use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Instant;

use cubecl::{Compiler, VulkanCompilationOptions, WgpuCompilationOptions};
use cubecl_spirv::SpirvCompiler;
use ferrule_runtime::cache::{Cache, Kind};
use ferrule_runtime::{Options, dump};

use super::Launch;
use super::spirv::Module;
use crate::driver::{Adapter, Device, MAX_ARGUMENT_BYTES, Pipeline};
use crate::error::{Error, Result};

/// Both the SPIR-V and what the driver makes of it come from the disk cache if they are there, and go there if not.
#[allow(unsafe_code)]
pub(super) fn pipeline(device: &Arc<Device>, launch: &Launch, options: &Options) -> Result<Pipeline> {
    let key = key(&device.adapter, launch);
    let started = Instant::now();
    let cache = if launch.is_cached { &options.cache } else { &Cache::disabled() };
    let failed = |reason| Error::Compile { kernel: launch.name, reason };
    let code: Vec<u32> = match cache.get(Kind::Kernel, &key) {
        Some(bytes) => bytemuck::pod_collect_to_vec(&bytes),
        None => {
            let code = spirv(&device.adapter, launch).map_err(failed)?;
            cache.put(Kind::Kernel, &key, bytemuck::cast_slice(&code));
            code
        }
    };
    dump::kernel(options, launch.name, "spv", bytemuck::cast_slice(&code));
    if device.adapter.instance.validates {
        validate(&code).map_err(|error| failed(format!("spirv-val: {error}")))?;
    }
    let generated = started.elapsed();
    #[cfg(test)]
    let code = crate::driver::faulty::miscompiled(&device.adapter, code).map_err(|error| failed(error.to_string()))?;
    let keeps_statistics = options.dump.is_some() && device.adapter.features.statistics;
    let driver_data = cache.get(Kind::Pipelines, &key).unwrap_or_default();
    // SAFETY: the code comes from cubecl's compiler, for types that the device supports. The cache gives only what
    // was put there, intact, under a key that holds the device and the driver.
    let created = unsafe { Pipeline::new(device, &code, launch.subgroups, keeps_statistics, &driver_data) };
    let (pipeline, to_cache) = created.map_err(|error| match error {
        Error::Driver(reason) => failed(format!("the driver answered {reason}")),
        other => other,
    })?;
    if keeps_statistics {
        // SAFETY: it has been made to keep them.
        let statistics = unsafe { pipeline.statistics() }?;
        dump::beside_kernel(options, launch.name, bytemuck::cast_slice(&code), "txt", statistics.as_bytes());
    }
    device.adapter.instance.check()?;
    if let Some(data) = to_cache {
        cache.put(Kind::Pipelines, &key, &data);
    }
    log::debug!("{} kernel: SPIR-V in {generated:.1?}, pipeline in {:.1?}", launch.name, started.elapsed() - generated);
    Ok(pipeline)
}

/// All that a kernel's code depends on.
fn key(adapter: &Adapter, launch: &Launch) -> Vec<u8> {
    let Adapter { name, driver, features, limits, .. } = adapter;
    let build = concat!(env!("CARGO_PKG_VERSION"), " ", env!("SOURCE_HASH"));
    [format!("{build} {name} {driver} {features:?}\n").into_bytes(), launch.key(limits)].concat()
}

fn spirv(adapter: &Adapter, launch: &Launch) -> Result<Vec<u32>, String> {
    let bytes = launch.block().len();
    if bytes > MAX_ARGUMENT_BYTES {
        return Err(format!("its arguments take {bytes} bytes, and the limit is {MAX_ARGUMENT_BYTES}"));
    }
    let vulkan = VulkanCompilationOptions {
        max_spirv_version: (1, 5),
        max_vector_size: 4,
        supports_dp4a: adapter.features.integer_dot,
        // cubecl counts only the addresses, so the choice is made for it.
        push_constant_size: if launch.is_pushed(&adapter.limits) { usize::MAX } else { 0 },
        ..Default::default()
    };
    let options = WgpuCompilationOptions { supports_vulkan_compiler: true, vulkan, ..Default::default() };
    let kernel = SpirvCompiler
        .compile(launch.source.define(adapter.features, &launch.reports), &options)
        .map_err(|error| error.to_string())?;
    // A driver may accept more, and then lose the device.
    let limit = adapter.limits.shared_bytes;
    if kernel.shared_size > limit {
        return Err(format!("it takes {} bytes of shared memory, and the limit is {limit}", kernel.shared_size));
    }

    let mut module = Module::parse(&kernel.assembled_module);
    module.repair_shared_memory();
    module.separate_built_ins().ok_or("its built-ins are not laid out as expected")?;
    module.order_shared_memory();
    module.round_f16_to_even(adapter.features);
    module.keep_arithmetic_as_written();
    module.round_to_even();
    if launch.is_rolled {
        module.keep_loops_rolled();
    }
    module.inline_scalars().ok_or("its arguments are not laid out as expected")?;
    for (bits, is_supported) in [32, 64].into_iter().zip(adapter.features.preserves_nan) {
        if is_supported {
            module.preserve_nan(bits);
        }
    }
    for (bits, is_supported) in [16, 32, 64].into_iter().zip(adapter.features.preserves_subnormals) {
        if is_supported {
            module.preserve_subnormals(bits);
        }
    }
    Ok(module.assemble())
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
