//! Tests that need a Vulkan device. They run under the validation layer and `spirv-val`, unless
//! `FERRULE_VULKAN_VALIDATE` is 0.
//!
//! Compiling shaders takes most of their time, and each device compiles its own. So a test opens a device only if it
//! needs other features or limits, or counts pipelines or memory.

mod accuracy;
mod catalogue;
mod decoding;
mod faults;
mod halves;
mod images;
mod integers;
mod large;
mod memories;
mod miscompiled;
mod other_makers;
mod process;
mod quantized;
mod resources;
mod suite;
mod tiles;

use std::sync::{Arc, LazyLock};

use ferrule_runtime::graph::{self, Builder, DType, Graph, Tensor, Var};
use ferrule_runtime::suite::Suite;
use ferrule_runtime::{Backend, Options, PlanStats};

use crate::backend::{adapters, best};
use crate::context::Context;
use crate::driver::Adapter;
use crate::kernels::gemm_tile::{GEMM_TILES, GemmTile};
use crate::options::VALIDATE;
use crate::{DeviceOptions, Vulkan};

/// One device for most tests, so that they share compiled kernels.
pub(crate) static VULKAN: LazyLock<Vulkan> = LazyLock::new(|| Vulkan::open_with(None, &options()).unwrap());

/// One that is taken to have a single core, so that no GEMM is split to fill it.
static ONE_CORE: LazyLock<Vulkan> = LazyLock::new(|| configured(GEMM_TILES, |adapter| adapter.limits.cores = 1));

fn options() -> DeviceOptions {
    let mut options = DeviceOptions::from_env().unwrap();
    options.validate |= std::env::var_os(VALIDATE).is_none();
    options
}

/// A backend that shares the device and the compiled kernels of `vulkan`, with other tiles to choose from.
fn with_tiles(vulkan: &Vulkan, choose: impl FnOnce(&mut Context)) -> Vulkan {
    let shared = &vulkan.context;
    let mut context = Context {
        id: shared.id.clone(),
        device: shared.device.clone(),
        pipelines: shared.pipelines.clone(),
        probes: Default::default(),
        weights: Default::default(),
        tiles: shared.tiles.clone(),
        coopmat_tiles: shared.coopmat_tiles.clone(),
        panel_tiles: shared.panel_tiles.clone(),
        conv_tiles: shared.conv_tiles.clone(),
        recordings: Default::default(),
    };
    choose(&mut context);
    Vulkan::of(Arc::new(context))
}

fn best_adapter(options: &DeviceOptions) -> Adapter {
    let mut adapters = adapters(options).unwrap();
    let mut adapter = adapters.swap_remove(best(&adapters));
    adapter.limits.knows_cores = true;
    adapter
}

/// Opens the device anew, with other features or limits.
fn configured(tiles: &[GemmTile], configure: impl FnOnce(&mut Adapter)) -> Vulkan {
    let mut adapter = best_adapter(&options());
    configure(&mut adapter);
    Vulkan::of(Context::new("vulkan".into(), adapter, tiles).unwrap())
}

/// Values in −1..1 without a short period.
fn noise(shape: &[usize]) -> Tensor {
    let value =
        |i: usize| f64::from((i as u32).wrapping_mul(0x9e37_79b9).rotate_left(11).wrapping_mul(0x85eb_ca6b) as i32);
    Tensor::from_fn(DType::F32, shape, |i| value(i + shape.len()) / f64::from(i32::MAX)).unwrap()
}

fn graph_of<const N: usize>(
    inputs: &[Tensor; N],
    formula: impl for<'g> FnOnce([Var<'g>; N]) -> graph::Result<Var<'g>>,
) -> Graph {
    let g = Builder::new();
    let vars = std::array::from_fn(|i| g.input(&i.to_string(), inputs[i].dtype(), inputs[i].shape()).unwrap());
    g.output("y", formula(vars).unwrap()).unwrap();
    g.finish()
}

/// The statistics of the plan for a graph without symbolic sizes.
fn stats(vulkan: &Vulkan, graph: &Graph) -> PlanStats {
    let graph = ferrule_runtime::compiler::passes::canonicalize(graph).unwrap();
    vulkan.compile(&graph, &Options::default()).unwrap().bind(&Default::default()).unwrap().stats()
}

/// Checks that `vulkan`, without any fallback, agrees with the interpreter.
#[track_caller]
fn check<const N: usize>(
    vulkan: &Vulkan,
    inputs: [Tensor; N],
    formula: impl for<'g> FnOnce([Var<'g>; N]) -> graph::Result<Var<'g>>,
) {
    let suite = Suite::new(Arc::new(vulkan.clone())).requiring(|_| true);
    if let Err(failure) = suite.check(&graph_of(&inputs, formula), &[inputs.into()]) {
        panic!("{failure}, with the tiles {:?}", vulkan.context.tiles);
    }
}
