//! Recomputing activations in the backward pass, also called gradient checkpointing.

use std::collections::{BTreeMap, HashMap};

use ferrule_runtime::graph::{Result, Var};

/// A copy of all that leads from `input` to `result`. The gradient flows through that, so that nothing reads the original's
/// inner values after the forward pass.
pub(super) fn replay<'g>(input: Var<'g>, result: Var<'g>) -> Result<Var<'g>> {
    let g = input.builder();
    let mut region = BTreeMap::new();
    let mut pending = vec![result];
    while let Some(node) = pending.pop() {
        if node.index() > input.index() && region.insert(node.index(), node).is_none() {
            pending.extend(node.inputs());
        }
    }
    // Without the factor, the builder would see that the copy is the original.
    let mut copies = HashMap::from([(input.index(), (input * 1)?)]);
    for node in region.into_values().filter(|node| !node.op().is_control_flow()) {
        let inputs = node.inputs();
        if inputs.iter().any(|operand| copies.contains_key(&operand.index())) {
            let inputs: Vec<Var<'g>> =
                inputs.iter().map(|operand| *copies.get(&operand.index()).unwrap_or(operand)).collect();
            let copy =
                g.with_origin(node.origins().remove(0), || g.node(node.op(), &inputs, node.dtype(), node.shape()))?;
            copies.insert(node.index(), copy);
        }
    }
    Ok(copies.get(&result.index()).copied().unwrap_or(result))
}
