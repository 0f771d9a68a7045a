//! Int8 GEMMs with zero points, on tensor cores where the device has them.

use std::sync::Arc;

use ferrule_runtime::graph::{self, DType, Tensor, Var, Window};
use ferrule_runtime::suite::Suite;

use super::{VULKAN, check, graph_of, with_tiles};
use crate::Vulkan;
use crate::kernels::gemm_tile::GEMM_TILES;

/// Values near 255, so that long sums exceed what `f32` holds exactly.
fn large(dtype: DType, shape: &[usize]) -> Tensor {
    Tensor::from_fn(dtype, shape, |i| 255 - (i * i % 7) as i64).unwrap()
}

fn centered(codes: Var<'_>, zero: i64) -> graph::Result<Var<'_>> {
    codes.cast(DType::I16)? - zero
}

/// Checks that every tuning candidate multiplies by `weights` exactly, and gives their names.
fn candidates(vulkan: &Vulkan, zero: i64, weights: Tensor) -> Vec<String> {
    let codes = [large(DType::U8, &[9, 1030])];
    let graph = graph_of(&codes, |[x]| centered(x, zero)?.matmul_integer(x.builder().constant(weights)));
    Suite::new(Arc::new(vulkan.clone()))
        .requiring(|_| true)
        .check_candidates(&graph, &[codes.into()])
        .unwrap()
        .into_iter()
        .collect()
}

/// With few tiles, as a software driver takes seconds to compile each.
fn device(uses_coopmat: bool) -> Vulkan {
    with_tiles(&VULKAN, |context| {
        context.tiles = vec![GEMM_TILES[GEMM_TILES.len() - 1]];
        if !uses_coopmat {
            context.coopmat_tiles.clear();
            context.conv_tiles.clear();
        } else if context.device.adapter.limits.software {
            context.coopmat_tiles.drain(..context.coopmat_tiles.len().saturating_sub(1));
        }
    })
}

#[test]
fn int8_multiplies_exactly_with_tensor_cores_and_without() {
    for vulkan in [device(true), device(false)] {
        let names = candidates(&vulkan, 1, large(DType::I16, &[1030, 12]));
        let has_coopmat = !vulkan.context.coopmat_tiles.is_empty();
        assert!(!names.is_empty() && names.iter().all(|name| name.contains("coopmat") == has_coopmat), "{names:?}");
        let windows = [Window::new(3).padded(1, 1), Window::new(3).strided(2).padded(1, 1)];
        check(&vulkan, [large(DType::U8, &[2, 68, 5, 7])], |[x]| {
            centered(x, 255)?.conv_integer(x.builder().constant(large(DType::I16, &[7, 68, 3, 3])), &windows, 1)? + 5
        });
    }
}

#[test]
fn larger_integers_stay_off_the_tensor_cores() {
    let wide = Tensor::from_fn(DType::I16, [1030, 12], |i| (i * 37 % 9001) as i64).unwrap();
    let vulkan = device(true);
    let names = [candidates(&vulkan, -3000, large(DType::I16, &[1030, 12])), candidates(&vulkan, 1, wide)].concat();
    assert!(!names.is_empty() && names.iter().all(|name| !name.contains("coopmat")), "{names:?}");
}
