//! Control flow, and sizes that depend on data.

use super::interpret;
use crate::{Bindings, Control, Error, Graph, Op, Result, Tensor};

/// Runs a control-flow node. A branch or a loop leaves its `results` for the nodes that follow.
pub(super) fn evaluate(
    op: &Op,
    inputs: &[Tensor],
    results: &mut Vec<Tensor>,
    bindings: &mut Bindings,
) -> Result<Tensor> {
    match op {
        Op::BindDim(symbol) => bindings.bind_dim(symbol, &inputs[0])?,
        Op::Control(control) => *results = run(control, inputs)?,
        Op::TupleElement { index, shape } => {
            let result = results.get(*index).ok_or_else(|| Error::Invalid(format!("a body has no result {index}")))?;
            let result = match bindings.empty_shape(shape, result.shape()) {
                Some(shape) => result.reshape(shape)?,
                None => result.clone(),
            };
            bindings.observe(shape, result.shape())?;
            return Ok(result);
        }
        _ => {}
    }
    Ok(Tensor::vector(Vec::<bool>::new()))
}

fn run(control: &Control, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    // Only a loop makes more than one call, and it has one body, so caching one graph is enough.
    let mut latest: Option<Graph> = None;
    let call = |body: usize, arguments: Vec<Tensor>| {
        if let Some(Ok(results)) = latest.as_ref().map(|graph| interpret(graph, &arguments)) {
            return Ok(results);
        }
        let body = &control.bodies()[body];
        let example = body.signature().inputs.into_iter().map(|port| port.name).zip(arguments.clone()).collect();
        interpret(latest.insert(body.graph(Some(&example))?), &arguments)
    };
    control.run(inputs, |tensor| Ok(tensor.clone()), call)
}
