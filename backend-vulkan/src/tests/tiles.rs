//! Every tile, whichever of them this device would choose.

use std::sync::Arc;

use ferrule_runtime::graph::Window;
use ferrule_runtime::suite::Suite;

use super::{ONE_CORE, VULKAN, check, configured, graph_of, noise, with_tiles};
use crate::driver::Limits;
use crate::kernels::gemm_tile::GEMM_TILES;
use crate::kernels::gemv::GEMV_TILES;

/// Enough cores that small GEMMs use split-K.
const MANY_CORES: usize = 1000;

#[test]
fn every_tile_multiplies_and_convolves() {
    for &tile in GEMM_TILES {
        assert!(tile.fits(&VULKAN.context.device.adapter.limits), "{tile:?} cannot be tested here");
        let vulkan = with_tiles(&ONE_CORE, |context| context.tiles = vec![tile]);
        let rows = tile.height() + 1;
        let columns = 4 * tile.width() + 4;
        let k = 2 * tile.k + 4;
        let operands = [noise(&[2, rows, k]), noise(&[2, k, columns]), noise(&[columns])];
        check(&vulkan, operands, |[a, b, bias]| (a.matmul(b)? + bias)?.relu());

        // Odd sizes take the scalar loads and stores.
        let windows = [Window::new(3).padded(1, 1), Window::new(5).strided(2).padded(2, 1)];
        check(&vulkan, [noise(&[2, 5, 9, 17]), noise(&[7, 5, 3, 5])], |[x, w]| x.conv(w, &windows, 1));
    }
}

#[test]
fn every_gemv_tile_multiplies_one_row() {
    let inputs = [noise(&[2, 1, 1601]), noise(&[2, 1601, 68])];
    let graph = graph_of(&inputs, |[a, b]| (a + 0.5)?.matmul(b)?.relu());
    let suite = Suite::new(Arc::new(VULKAN.clone())).requiring(|_| true);
    let names = suite.check_candidates(&graph, &[inputs.into()]).unwrap();
    assert!(names.iter().all(|name| name.contains("gemv")) && names.len() >= GEMV_TILES.len(), "{names:?}");
}

#[test]
fn a_large_k_is_split() {
    let vulkan = configured(GEMM_TILES, |adapter| {
        adapter.limits.cores = MANY_CORES;
        adapter.limits.software = false;
    });
    check(&vulkan, [noise(&[2, 5, 4100]), noise(&[2, 4100, 12])], |[a, b]| a.matmul(b)?.tanh());
    assert_eq!(vulkan.context.pipelines.len(), 2, "one kernel should make the partial sums, and one add them");
    check(&vulkan, [noise(&[3, 4099]), noise(&[4099, 7])], |[a, b]| a.matmul(b)? + 1.0);
    let same = [Window::new(3).padded(1, 1), Window::new(3).padded(1, 1)];
    check(&vulkan, [noise(&[1, 1024, 3, 3]), noise(&[8, 512, 3, 3])], |[x, w]| x.conv(w, &same, 2)?.relu());
}

#[test]
fn split_k_and_fused_prologue_candidates_are_right() {
    let vulkan = configured(&GEMM_TILES[GEMM_TILES.len() - 1..], |adapter| adapter.limits.cores = 16);
    let suite = Suite::new(Arc::new(vulkan)).requiring(|_| true);
    let same = [Window::new(3).padded(1, 1), Window::new(3).padded(1, 1)];
    let inputs = [noise(&[1, 64, 6, 6]), noise(&[8, 64, 3, 3]), noise(&[8, 1, 1])];
    let graph = graph_of(&inputs, |[x, weights, bias]| ((x + 0.5)?.conv(weights, &same, 1)? + bias)?.tanh());
    // Each plan runs twice, which shows a sum that was not cleared.
    let names = suite.check_candidates(&graph, &[inputs.into()]).unwrap();
    assert!(names.iter().any(|name| name.contains("split-K") && !name.contains("serial")), "{names:?}");
    for kind in ["serial split-K", "fused prologue"] {
        assert!(names.iter().any(|name| name.contains(kind)), "no {kind} among {names:?}");
    }
}

#[test]
fn winograd_takes_any_padding_in_one_round_or_in_several() {
    let vulkan = with_tiles(&ONE_CORE, |context| context.tiles = vec![GEMM_TILES[GEMM_TILES.len() - 1]]);
    let mut dispatches = Vec::new();
    for (padding, spare) in [((1, 1), 3_200_000), ((0, 2), 2_100_000)] {
        let inputs = [noise(&[3, 256, 11, 15]), noise(&[32, 1, 1]), noise(&[spare])];
        // A large input raises the plan's workspace limit.
        let graph = graph_of(&inputs, |[x, bias, spare]| {
            let windows = [Window::new(3).padded(padding.0, padding.1), Window::new(3).padded(padding.1, padding.0)];
            let y = (x.conv(x.builder().constant(noise(&[32, 256, 3, 3])), &windows, 1)? + bias)?;
            y.relu()? + spare.slice(0, 0, 1, 1)?
        });
        Suite::new(Arc::new(vulkan.clone())).requiring(|_| true).check(&graph, &[inputs.into()]).unwrap();
        dispatches.extend(super::stats(&vulkan, &graph).dispatches);
    }
    assert!(dispatches[0] >= 5 && dispatches[1] >= dispatches[0] + 3, "{dispatches:?}");
}

#[test]
fn some_tile_fits_the_least_that_vulkan_promises() {
    let least = Limits { workgroup_threads: 128, shared_bytes: 16384, ..VULKAN.context.device.adapter.limits };
    assert!(GEMM_TILES.iter().any(|tile| tile.fits(&least)));
}
