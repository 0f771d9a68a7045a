//! The reference interpreter as a backend, for whole graphs and for their strings.

use std::sync::Arc;
use std::time::Duration;

use ferrule_graph::{Bindings, Graph, Node, Op, interpret_bound};
use ferrule_tensor_core::system::Instant;

use crate::{
    Backend, Call, Data, DeviceInfo, DeviceKind, Event, EventKind, Executable, KernelInfo, Options, Plan, Result,
};

/// The backend that runs every node with the [interpreter](ferrule_graph::interpret): slow, and plainly right.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reference;

impl Backend for Reference {
    fn device(&self) -> DeviceInfo {
        DeviceInfo { f16: true, f64: true, ..DeviceInfo::new("reference", "reference interpreter", DeviceKind::Cpu) }
    }

    fn supports(&self, _: Node<'_>) -> bool {
        true
    }

    fn compile(&self, graph: &Graph, _: &Options) -> Result<Box<dyn Executable>> {
        Ok(Box::new(Interpreted { graph: Arc::new(graph.clone()), sizes: Bindings::default() }))
    }
}

/// What runs the nodes with strings, beside any backends.
pub(crate) struct Strings;

impl Backend for Strings {
    fn device(&self) -> DeviceInfo {
        DeviceInfo::new("host", "strings", DeviceKind::Cpu)
    }

    fn supports(&self, node: Node<'_>) -> bool {
        node.has_strings()
    }

    fn compile(&self, graph: &Graph, options: &Options) -> Result<Box<dyn Executable>> {
        Reference.compile(graph, options)
    }
}

struct Interpreted {
    graph: Arc<Graph>,
    sizes: Bindings,
}

impl Executable for Interpreted {
    fn kernels(&self) -> Vec<KernelInfo> {
        let work = self.graph.nodes().filter(|node| !matches!(node.op(), Op::Input | Op::Constant(_)));
        work.map(|node| KernelInfo::new(node.op().name(), node.origins().into())).collect()
    }

    fn bind(&self, sizes: &Bindings) -> Result<Box<dyn Plan>> {
        Ok(Box::new(Self { graph: self.graph.clone(), sizes: sizes.clone() }))
    }
}

impl Plan for Interpreted {
    fn run(&mut self, call: Call<'_>) -> Result<Vec<Data>> {
        let started = Instant::now();
        let inputs = call.inputs.iter().map(Data::to_host).collect::<Result<Vec<_>>>()?;
        let outputs = interpret_bound(&self.graph, &inputs, &self.sizes)?;
        if let Some(events) = call.events {
            let whole = EventKind::Kernel(KernelInfo::new("Interpreter", Vec::new()));
            events.push(Event::new(whole, Duration::ZERO, started.elapsed(), (0, 0)));
        }
        Ok(outputs.into_iter().map(Data::Host).collect())
    }
}
