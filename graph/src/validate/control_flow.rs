//! The rules of control-flow nodes. A body checks its own arguments in each call, and the shape of a result is checked
//! when it arrives. What is left to check here is the number and the types of the values that are passed.

use super::{Constraints, inputs};
use crate::error::ensure;
use crate::ir::ControlKind;
use crate::{Control, DType, Error, Graph, Node, Op, Result, Value};

pub(super) fn check(graph: &Graph, node: Node<'_>, constraints: &mut Constraints) -> Result<()> {
    match node.op() {
        Op::Control(control) => arguments(node, control),
        Op::TupleElement { index, shape } => {
            let [maker] = inputs(node)?;
            let previous = graph.node(Value(node.index() - 1));
            let follows =
                previous == maker || matches!(previous.op(), Op::TupleElement { .. }) && previous.input(0) == maker;
            let (Op::Control(control), true) = (maker.op(), follows) else {
                return Err(Error::Invalid("it must follow its branch or loop".into()));
            };
            let types = result_types(maker, control, *index)?;
            ensure!(types.iter().all(|dtype| *dtype == Some(node.dtype())), "result {index} is not {}", node.dtype());
            constraints.same_shape(shape, node.shape())
        }
        _ => {
            let [value] = inputs(node)?;
            ensure!(
                value.dtype() == DType::I64 && value.shape().rank() == 0,
                "it cannot bind a size to {}",
                value.ty()
            );
            Ok(())
        }
    }
}

fn arguments(node: Node<'_>, control: &Control) -> Result<()> {
    let given = node.inputs().len();
    let (taken, results) = match control.kind() {
        ControlKind::Branch(_) => (given.checked_sub(1), None),
        ControlKind::Loop { carried, empty, .. } => {
            ensure!(given >= carried.saturating_add(2), "it lacks a limit, a condition or a carried value");
            (Some(given), Some(1 + carried + empty.len()))
        }
    };
    for body in control.bodies() {
        ensure!(Some(body.signature().inputs.len()) == taken, "a body takes other inputs than it is given");
        let fits = body.variants()?.iter().all(|body| results.is_none_or(|count| body.outputs().len() == count));
        ensure!(fits, "the body has the wrong number of outputs");
    }
    Ok(())
}

/// The type of each value that may become a result; none for one that is missing.
fn result_types(node: Node<'_>, control: &Control, index: usize) -> Result<Vec<Option<DType>>> {
    let (output, mut types) = match control.kind() {
        ControlKind::Branch(_) => (index, Vec::new()),
        ControlKind::Loop { carried, empty, .. } => {
            let without_iterations = match index.checked_sub(*carried) {
                None => Some(node.input(2 + index).dtype()),
                Some(stacked) => empty.get(stacked).map(|tensor| tensor.dtype()),
            };
            (index.saturating_add(1), vec![without_iterations])
        }
    };
    for body in control.bodies() {
        types.extend(body.variants()?.iter().map(|body| body.outputs().nth(output).map(|(_, node)| node.dtype())));
    }
    Ok(types)
}
