//! An ONNX model as a network to train.

use super::{BatchNorm, Layer, Network};
use crate::graph::{self, Example, Operator, Source, Var};
use crate::runtime::compiler::passes::canonicalize;
use crate::{Model, Result, onnx, onnx_error};

/// What the Dropout and BatchNormalization nodes of a model do in training.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// What they do in inference: nothing is dropped, and the running statistics stay as they are.
    Evaluation,
    /// Elements are dropped, batches are normalised by their own statistics, and the running ones are updated.
    Training,
}

impl Model {
    /// An ONNX model with its [weights](onnx::Model::weights) as parameters, for [`Net::embed`](super::Net::embed).
    /// If its graph depends on its inputs, it needs an `example` of them.
    pub fn network(&self, mode: Mode, example: Option<&Example>) -> Result<Network> {
        let mut onnx = self.onnx()?.clone();
        let weights = onnx.weights().map_err(onnx_error)?;
        onnx.expose_weights(weights.iter().map(|(name, _)| name.as_str())).map_err(onnx_error)?;
        onnx.register("Dropout", move |node| dropout(node, mode));
        if mode == Mode::Training {
            onnx.register("BatchNormalization", batch_norm);
        }
        let example = example.map(|inputs| inputs.clone().into_iter().chain(weights.clone()).collect());
        Ok(Network::new(canonicalize(&onnx.graph(example.as_ref())?)?, weights))
    }
}

fn required<'g>(node: &onnx::Node<'_, 'g>, index: usize) -> graph::Result<Var<'g>> {
    node.input(index)?.ok_or_else(|| graph::Error::Invalid(format!("input {index} is missing")))
}

/// `result`, and for the node's other outputs a placeholder that no backend can compute. They are rarely used.
fn with_placeholders<'g>(node: &onnx::Node<'_, 'g>, result: Var<'g>) -> graph::Result<Vec<Var<'g>>> {
    let absent = Operator::new("a further output in training", |inputs| Ok(inputs[0].clone())).with_kernel(());
    let mut outputs = vec![result];
    outputs.resize(node.output_count().max(1), node.builder().apply(&absent, &[result])?);
    Ok(outputs)
}

fn dropout<'g>(node: &onnx::Node<'_, 'g>, mode: Mode) -> graph::Result<Vec<Var<'g>>> {
    node.ignore(&["seed", "is_test"]);
    let given = node
        .input(1)?
        .map(Var::fix_value)
        .transpose()?
        .and_then(|rate| rate.scalars().next().map(|rate| rate.to_f64()));
    let x = required(node, 0)?;
    let rate = given.or(node.float("ratio")?).unwrap_or(0.5);
    with_placeholders(node, if mode == Mode::Training { Layer::Dropout(rate).apply(x, &[])? } else { x })
}

fn batch_norm<'g>(node: &onnx::Node<'_, 'g>) -> graph::Result<Vec<Var<'g>>> {
    node.ignore(&["training_mode", "is_test"]);
    if node.int("spatial")? == Some(0) {
        return Err(graph::Error::Unsupported("statistics for each pixel are not supported in training".into()));
    }
    let statistic = |index| -> graph::Result<_> {
        Ok((node.input_name(index).unwrap_or_default().into(), required(node, index)?.fix_value()?))
    };
    let mut norm = BatchNorm::new("", 0)?;
    norm.mean = statistic(3)?;
    norm.variance = statistic(4)?;
    norm.momentum = node.float("momentum")?.map_or(norm.momentum, |kept| 1.0 - kept);
    norm.epsilon = node.float("epsilon")?.unwrap_or(norm.epsilon);
    with_placeholders(
        node,
        Layer::BatchNorm(norm.into()).apply(required(node, 0)?, &[required(node, 1)?, required(node, 2)?])?,
    )
}
