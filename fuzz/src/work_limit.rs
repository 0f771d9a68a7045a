//! Tells a hang from legitimate work: a few bytes may ask for a matmul that takes hours, and that is not a bug.

use ferrule_runtime::graph::{Bindings, Graph, Node, Op, Size};
use ferrule_runtime::{Backend, Data, DeviceInfo, Error, Executable, KernelInfo, Options, Plan, Result};

/// The most steps of arithmetic that are worth waiting for.
const MAX_STEPS: i64 = 1 << 22;

/// A backend that compiles and binds anything, but refuses to run more than [`MAX_STEPS`].
pub(crate) struct WorkLimited<B>(pub(crate) B);

impl<B: Backend> Backend for WorkLimited<B> {
    fn device(&self) -> DeviceInfo {
        self.0.device()
    }

    fn supports(&self, node: Node<'_>) -> bool {
        self.0.supports(node)
    }

    fn upload(&self, tensor: &ferrule_runtime::graph::Tensor) -> Result<Data> {
        self.0.upload(tensor)
    }

    fn compile(&self, graph: &Graph, options: &Options) -> Result<Box<dyn Executable>> {
        Ok(Box::new(WorkLimitedExecutable { graph: graph.clone(), executable: self.0.compile(graph, options)? }))
    }
}

struct WorkLimitedExecutable {
    graph: Graph,
    executable: Box<dyn Executable>,
}

impl Executable for WorkLimitedExecutable {
    fn kernels(&self) -> Vec<KernelInfo> {
        self.executable.kernels()
    }

    fn bind(&self, sizes: &Bindings) -> Result<Box<dyn Plan>> {
        let plan = self.executable.bind(sizes)?;
        let steps = self.graph.nodes().fold(0i64, |sum, node| sum.saturating_add(steps(node, sizes)));
        if steps > MAX_STEPS { Err(Error::Unsupported(format!("{steps} steps take too long"))) } else { Ok(plan) }
    }
}

fn steps(node: Node<'_>, sizes: &Bindings) -> i64 {
    let product =
        |shape: &[Size]| shape.iter().fold(1i64, |all, size| all.saturating_mul(size.eval(sizes).unwrap_or(1)));
    let inputs: Vec<&[Size]> = node.inputs().map(|input| &input.shape()[..]).collect();
    let multiply_adds = node.op().multiply_adds(&inputs, node.shape()).eval(sizes).unwrap_or(i64::MAX);
    let for_each_element = match node.op() {
        Op::Pool { windows, .. } => product(&windows.iter().map(|window| window.size.into()).collect::<Vec<_>>()),
        Op::Formula { program, .. } => product(&[program.loop_iterations()]),
        _ => 1,
    };
    product(node.shape()).saturating_mul(for_each_element.max(1)).max(multiply_adds)
}
