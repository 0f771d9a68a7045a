//! The gradients of layers, from their definitions.

use ferrule_api::graph::{Builder, Result, Var};
use ferrule_api::train::gradients;

/// What `grad`, the gradient of `layer`'s result, gives for the one of its `inputs` at the position `wanted`.
///
/// The layer is differentiated in a graph of its own, since in the caller's one input may depend on another.
pub(crate) fn gradient<'g>(
    inputs: &[Var<'g>],
    wanted: usize,
    grad: Var<'g>,
    layer: impl for<'h> FnOnce(&[Var<'h>]) -> Result<Var<'h>>,
) -> Result<Var<'g>> {
    let alone = Builder::new();
    let given = [inputs, &[grad]].concat();
    let copies = given.iter().enumerate().map(|(i, var)| alone.input(&i.to_string(), var.dtype(), var.shape()));
    let mut copies = copies.collect::<Result<Vec<_>>>()?;
    let seed = copies.pop();
    alone.output("gradient", gradients(layer(&copies)?, seed, &[copies[wanted]])?[0])?;
    Ok(grad.builder().inline(&alone.finish(), "gradient ", |name| given.get(name.parse::<usize>().ok()?).copied())?[0])
}
