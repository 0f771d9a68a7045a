use ferrule_graph::{Bindings, Graph, Node, Tensor};

use super::*;
use crate::{Call, Data, DeviceInfo, Executable, KernelInfo, Plan};

/// The interpreter without composites, so that their decompositions and the partitioner are tested.
/// If `faulty`, it gives zeros.
struct Primitive {
    faulty: bool,
}

struct Zeroed<T>(T);

impl Backend for Primitive {
    fn device(&self) -> DeviceInfo {
        Reference.device()
    }

    fn supports(&self, node: Node<'_>) -> bool {
        !node.op().is_composite() && node.op().name() != "Tanh"
    }

    fn compile(&self, graph: &Graph, options: &Options) -> Result<Box<dyn Executable>> {
        let executable = Reference.compile(graph, options)?;
        Ok(if self.faulty { Box::new(Zeroed(executable)) } else { executable })
    }
}

impl Executable for Zeroed<Box<dyn Executable>> {
    fn kernels(&self) -> Vec<KernelInfo> {
        self.0.kernels()
    }

    fn bind(&self, sizes: &Bindings) -> Result<Box<dyn Plan>> {
        Ok(Box::new(Zeroed(self.0.bind(sizes)?)))
    }
}

impl Plan for Zeroed<Box<dyn Plan>> {
    fn run(&mut self, call: Call<'_>) -> Result<Vec<Data>> {
        self.0.run(call)?.iter().map(|data| Ok(Tensor::zeros(data.dtype(), data.shape())?.into())).collect()
    }
}

crate::backend_suite!(Suite::new(Arc::new(Primitive { faulty: false })));

#[test]
fn wrong_results_and_forbidden_fallbacks_fail() {
    let wrong = Suite::new(Arc::new(Primitive { faulty: true })).run("pools").unwrap_err();
    assert!(wrong.contains("is 0.0, not"), "{wrong}");
    let partial = Suite::new(Arc::new(Primitive { faulty: false })).requiring(|_| true).run("unary").unwrap_err();
    assert!(partial.contains("cannot run Tanh"), "{partial}");
}
