//! The backward passes of layers, derived from their forward passes by autodiff.

use ferrule_api::graph::{Builder, Result, Var};
use ferrule_api::train::gradients;

/// The vector-Jacobian product (VJP) of `layer`: the gradient of `inputs[wanted]`, given the gradient `grad` of its
/// result.
///
/// The layer is differentiated in a graph of its own, since in the caller's graph one input may depend on another.
pub(crate) fn gradient<'g>(
    inputs: &[Var<'g>],
    wanted: usize,
    grad: Var<'g>,
    layer: impl for<'h> FnOnce(&[Var<'h>]) -> Result<Var<'h>>,
) -> Result<Var<'g>> {
    let g = Builder::new();
    let given = [inputs, &[grad]].concat();
    let mut copies = Vec::new();
    for (position, var) in given.iter().enumerate() {
        copies.push(g.input(&position.to_string(), var.dtype(), var.shape())?);
    }
    let seed = copies.pop();
    g.output("gradient", gradients(layer(&copies)?, seed, &[copies[wanted]])?[0])?;
    let argument = |name: &str| given.get(name.parse::<usize>().ok()?).copied();
    Ok(grad.builder().inline(&g.finish(), "gradient ", argument)?[0])
}
