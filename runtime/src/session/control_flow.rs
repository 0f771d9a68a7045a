//! The nodes that run between the backends' segments: branches, loops, and sizes that depend on data.

use std::sync::Arc;

use ferrule_graph::{Bindings, Control, Node, Op, Origin, Tensor};

use super::counted_loop::CountedLoop;
use super::segment::Profiling;
use crate::{Backend, Data, Error, Options, Partition, Result, Session, graph};

pub(super) struct ControlFlow {
    pub(super) op: Op,
    origin: Origin,
    /// A session for each body of a branch or a loop.
    bodies: Vec<Session>,
    /// The body once more, if it is a loop's whose passes need no decision of the host.
    counted: Option<CountedLoop>,
}

impl ControlFlow {
    pub(super) fn compile(node: Node<'_>, backends: &[Arc<dyn Backend>], options: &Options) -> Result<Self> {
        let mut compiled =
            Self { op: node.op().clone(), origin: node.origins()[0].clone(), bodies: Vec::new(), counted: None };
        let Op::Control(control) = node.op() else { return Ok(compiled) };
        compiled.counted = CountedLoop::compile(control, backends, options)?;
        for body in control.bodies() {
            compiled.bodies.push(if compiled.counted.is_some() {
                // Only arguments that break one of the body's guards need it.
                Session::uncompiled(body.clone(), backends.into(), options.clone())
            } else {
                Session::new(body.clone(), backends.to_vec(), options.clone())?
            });
        }
        Ok(compiled)
    }

    pub(super) fn splits(&self) -> Vec<Partition> {
        match &self.counted {
            Some(counted) => counted.segment.splits(),
            None => self.bodies.iter().filter_map(Session::report).flat_map(|body| body.splits).collect(),
        }
    }

    /// Gives the node's value. A branch or a loop leaves its `results` for the nodes that follow, which take them.
    pub(super) fn run(
        &self,
        inputs: &[Data],
        results: &mut Vec<Option<Data>>,
        sizes: &mut Bindings,
        profiling: Profiling<'_>,
    ) -> Result<Data> {
        let value = || -> Result<Data> {
            match &self.op {
                Op::BindDim(symbol) => sizes.bind_dim(symbol, &inputs[0].to_host()?)?,
                Op::Control(control) => {
                    *results = self.call(control, inputs, profiling)?.into_iter().map(Some).collect()
                }
                Op::TupleElement { index, shape } => {
                    let result = results.get_mut(*index).and_then(Option::take);
                    let result =
                        result.ok_or_else(|| graph::Error::Invalid(format!("a body has no result {index}")))?;
                    let result = match sizes.empty_shape(shape, result.shape()) {
                        Some(shape) => Tensor::zeros(result.dtype(), shape)?.into(),
                        None => result,
                    };
                    sizes.observe(shape, result.shape())?;
                    return Ok(result);
                }
                op => return Err(Error::Unsupported(format!("the runtime cannot run {}", op.name()))),
            }
            Ok(Tensor::vector(Vec::<bool>::new()).into())
        };
        value().map_err(|error| error.at(&self.origin))
    }

    fn call(&self, control: &Control, inputs: &[Data], mut profiling: Profiling<'_>) -> Result<Vec<Data>> {
        if let Some(counted) = &self.counted
            && let Some(results) = counted.run(inputs, profiling.as_deref_mut())?
        {
            return Ok(results);
        }
        control.run(inputs, Data::to_host, |body, arguments| {
            self.bodies[body].call_body(arguments, profiling.as_deref_mut())
        })
    }
}
