//! Tests that need a Vulkan device. They run under the validation layer and `spirv-val`.

mod accuracy;
mod decoding;
mod faults;
mod halves;
mod integers;
mod large;
mod quantized;
mod resources;
mod suite;
mod tiles;

use std::sync::{Arc, LazyLock};

use ferrule_runtime::graph::{self, Builder, DType, Graph, Tensor, Var};
use ferrule_runtime::suite::Suite;
use ferrule_runtime::{Backend, Options, PlanStats};

use crate::Vulkan;
use crate::backend::{adapters, best};
use crate::context::Context;
use crate::driver::Adapter;
use crate::kernels::gemm_tile::GemmTile;

/// One device for most tests, so that they share compiled kernels.
pub(crate) static VULKAN: LazyLock<Vulkan> = LazyLock::new(|| Vulkan::new().unwrap());

/// The device, made to look like another one.
fn configured(tiles: &[GemmTile], configure: impl FnOnce(&mut Adapter)) -> Vulkan {
    let mut adapters = adapters().unwrap();
    let mut adapter = adapters.swap_remove(best(&adapters));
    configure(&mut adapter);
    Vulkan { context: Context::new("vulkan".into(), adapter, tiles).unwrap() }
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

/// The figures of the plan for a graph without symbols.
fn stats(vulkan: &Vulkan, graph: &Graph) -> PlanStats {
    let graph = ferrule_runtime::compiler::passes::canonicalize(graph).unwrap();
    vulkan.compile(&graph, &Options::default()).unwrap().bind(&Default::default()).unwrap().stats()
}

/// Holds `vulkan`, without any fallback, to the interpreter.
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
