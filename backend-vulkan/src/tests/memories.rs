//! Devices whose allocations are small, or whose memory is the host's.

use ferrule_runtime::graph::{self, Var};
use ferrule_runtime::{Backend, ErrorKind, eval};

use super::{check, configured, graph_of, noise, stats};
use crate::driver::faulty::FAULTS;
use crate::kernels::gemm_tile::GEMM_TILES;

/// Four intermediate values of the input's size live at once.
fn branches<'g>([x]: [Var<'g>; 1]) -> graph::Result<Var<'g>> {
    let weights = x.builder().constant(noise(&[64, 64]));
    let mut layers = vec![x];
    for _ in 0..4 {
        layers.push((layers[layers.len() - 1].matmul(weights)? * 0.2)?);
    }
    layers[4].transpose(0, 1)?.matmul(layers[1])? + layers[3].transpose(0, 1)?.matmul(layers[2])?
}

#[test]
fn an_arena_spans_several_allocations() {
    let _frees_idle_plans = FAULTS.lock();
    let x = [noise(&[1000, 64])];
    let tensor_bytes = x[0].bytes().len();
    let limited = |bytes: usize| {
        configured(&GEMM_TILES[GEMM_TILES.len() - 1..], |adapter| {
            adapter.limits.allocation_bytes = bytes as u64;
            // Split-K then needs temporaries too.
            adapter.limits.cores = 64;
        })
    };
    for block_bytes in [tensor_bytes, tensor_bytes * 5 / 2] {
        let vulkan = limited(block_bytes);
        check(&vulkan, x.clone(), branches);
        let stats = stats(&vulkan, &graph_of(&x, branches));
        assert!((4 * tensor_bytes..7 * tensor_bytes).contains(&stats.scratch_bytes), "{stats:?}");
    }
    let error = eval(&limited(tensor_bytes / 2), x.each_ref(), branches).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
}

#[test]
fn weights_in_unified_memory_are_not_staged() {
    let weights = noise(&[1024, 1024]);
    let peaks = [false, true].map(|is_unified| {
        let vulkan = configured(GEMM_TILES, |adapter| adapter.features.unified_memory = is_unified);
        check(&vulkan, [noise(&[1, 1024])], |[x]| x.matmul(x.builder().constant(weights.clone())));
        vulkan.memory().peak.unwrap() as f64 / weights.bytes().len() as f64
    });
    assert!(peaks[0] > 2.0 && peaks[1] < 1.1, "{peaks:?}");
}
