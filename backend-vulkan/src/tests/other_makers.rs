//! The tiles and the forms of kernels that only Intel's and Apple's GPUs choose, run on this one.

use ferrule_runtime::graph::{BlockFormat, QuantizedWeights, Window};

use super::halves::{attend, eighths, error, is_software};
use super::{VULKAN, best_adapter, check, configured, noise, options, with_tiles};
use crate::Vulkan;
use crate::context::Context;
use crate::driver::Fragment;
use crate::kernels::gemm_tile::GEMM_TILES;

#[test]
fn kernels_for_metal_find_their_elements() {
    let vulkan = configured(GEMM_TILES, |adapter| adapter.features.metal = true);
    check(&vulkan, [noise(&[7, 1001, 13])], |[x]| x.permute(&[2, 0, 1])? + 1.0);
}

/// `cargo xtask drivers` runs it with each size that lavapipe can have.
#[test]
fn subgroups_normalise_and_decode() {
    let adapter = &VULKAN.context.device.adapter;
    if let Ok(size) = std::env::var("FERRULE_TEST_SUBGROUP") {
        assert_eq!((adapter.limits.subgroup.to_string(), adapter.features.subgroups), (size, true));
    }
    check(&VULKAN, [noise(&[9, 8 * adapter.limits.subgroup])], |[x]| x.rms_norm(-1, 1e-5));
    check(&VULKAN, [1, 300, 300].map(|len| noise(&[1, 2, len, 16])), |[queries, keys, values]| {
        queries.attention(keys, values, 0.25, None)
    });
}

#[test]
fn tiles_for_few_registers_multiply_convolve_and_attend() {
    let device = configured(GEMM_TILES, |adapter| {
        adapter.limits.registers = 128;
        adapter.limits.cores = 1;
    });
    for &tile in &device.context.tiles {
        let vulkan = with_tiles(&device, |context| context.tiles = vec![tile]);
        let k = 2 * tile.k + 4;
        check(&vulkan, [noise(&[2, tile.height() + 1, k]), noise(&[2, k, 4 * tile.width() + 4])], |[a, b]| a.matmul(b));
    }
    let windows = [Window::new(3).padded(1, 1), Window::new(5).strided(2).padded(2, 1)];
    check(&device, [noise(&[2, 5, 9, 17]), noise(&[7, 5, 3, 5])], |[x, w]| x.conv(w, &windows, 1));
    // Many queries take a workgroup of 256 threads, and few the kernel for decoding.
    for queries in [70, 3] {
        let inputs = [[1, 2, queries, 96], [1, 2, 131, 96], [1, 2, 131, 80]].map(|shape| noise(&shape));
        check(&device, inputs, |[queries, keys, values]| queries.attention(keys, values, 0.1, None));
    }
}

/// The rows, columns and K of the matrix units of Arc and of Battlemage.
const INTEL_SHAPES: [[usize; 3]; 2] = [[8, 8, 16], [8, 16, 16]];

/// The device with few registers, if it has tensor cores. A software driver gets fragments of this shape.
///
/// Lavapipe lists only cubes, but divides larger matrices into those. The validation layer would object.
fn lean_device([rows, columns, k]: [usize; 3]) -> Option<Vulkan> {
    let mut options = options();
    options.validate &= !is_software();
    let mut adapter = best_adapter(&options);
    adapter.limits.registers = 128;
    adapter.limits.cores = 1;
    let own = adapter.fragment()?;
    if is_software() {
        adapter.features.fragment_layouts = false;
        adapter.fragment = Some(Fragment { rows, columns, k, ..own });
    }
    Some(Vulkan::of(Context::new("vulkan".into(), adapter, GEMM_TILES).unwrap()))
}

#[test]
fn fragments_that_are_no_cubes_multiply() {
    let blocks = BlockFormat::Q5_0.encode(&noise(&[40, 160])).unwrap();
    for device in INTEL_SHAPES.into_iter().filter_map(lean_device) {
        for &tile in &device.context.coopmat_tiles {
            let vulkan = with_tiles(&device, |context| context.coopmat_tiles = vec![tile]);
            let k = 3 * tile.k() + 8;
            let operands = [eighths(&[tile.height() + 1, k]), eighths(&[k, tile.width() + 8])];
            assert_eq!(error(&vulkan, operands, |[a, b]| a.matmul(b)), 0.0, "{tile:?}");
        }
        let quantized = error(&device, [eighths(&[19, 160])], |[x]| {
            x.matmul_quantized(&QuantizedWeights::blocks(x.builder().constant(blocks.clone()), BlockFormat::Q5_0)?)
        });
        // Without tensor cores it would be exact.
        assert!((1e-6..2e-3).contains(&quantized), "{quantized}");
    }
}

/// Where lavapipe divides K, it overwrites the sums that a product starts from, and attention shares its zeros. So K stays 8.
#[test]
fn fragments_that_are_no_cubes_attend() {
    for device in [[8, 16, 8], [16, 8, 8]].into_iter().filter_map(lean_device) {
        let inputs = [[2, 37, 32], [2, 131, 32], [2, 131, 48], [1, 37, 131]].map(|shape| noise(&shape));
        let error = error(&device, inputs, attend);
        assert!(error < 2e-3, "{error}");
    }
}
