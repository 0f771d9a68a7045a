//! The passes that turn a source's graph into one for a list of backends.

use std::sync::Arc;

use ferrule_compiler::partition::Target;
use ferrule_compiler::passes::{Pass, legalize, lower_storage_types};
use ferrule_graph::tensor_core::limits;
use ferrule_graph::{DType, Graph, Node, Op, Result};
use ferrule_tensor_core::system::Instant;

use crate::reference::Strings;
use crate::{Backend, DeviceKind, Error, Options, dump};

/// The backends that may get work.
pub(super) fn usable<'a>(backends: &'a [Arc<dyn Backend>], options: &Options) -> Vec<&'a dyn Backend> {
    backends.iter().map(Arc::as_ref).take(if options.strict { 1 } else { usize::MAX }).collect()
}

/// Refuses a GPU without `F64` for a graph that asks for that type, in its interface or in a formula. Where it only
/// occurs on the way, as exporters leave it, those nodes fall back.
fn check_precision(graph: &Graph, backend: &dyn Backend) -> crate::Result<()> {
    let ports = graph.inputs().chain(graph.outputs()).map(|(_, node)| node);
    let formulas = graph.nodes().filter(|node| matches!(node.op(), Op::Formula { .. }));
    let Some(node) = ports.chain(formulas).find(|node| node.dtype() == DType::F64) else { return Ok(()) };
    let device = backend.device();
    if device.f64 || device.kind == DeviceKind::Cpu {
        return Ok(());
    }
    Err(Error::NoF64 { device: device.id, name: device.name, node: node.origins()[0].clone() })
}

/// Like [`prepare`], and writes each stage to the folder for dumps, if the options have one.
pub(super) fn prepare_dumping(
    source: &Graph,
    passes: &[Pass],
    backends: &[Arc<dyn Backend>],
    options: &Options,
) -> crate::Result<(Graph, Option<dump::Folder>)> {
    let dump = dump::Folder::create(options);
    let mut dumped = 0;
    let mut dump_graph = |pass: &str, graph: &Graph| {
        if let Some(dump) = &dump {
            dump.graph(dumped, pass, graph);
            dumped += 1;
        }
    };
    dump_graph("source", source);
    check_precision(source, &*backends[0])?;
    let graph = prepare(source, passes, backends, options, &mut |pass, result| {
        if let Ok(graph) = result {
            dump_graph(pass, graph);
        }
    })?;
    Ok((graph, dump))
}

/// Runs `passes` and then those for the backends, and shows each one's name and result to `observe`.
pub(crate) fn prepare(
    source: &Graph,
    passes: &[Pass],
    backends: &[Arc<dyn Backend>],
    options: &Options,
    observe: &mut dyn FnMut(&str, &Result<Graph>),
) -> Result<Graph> {
    let mut apply = |graph: &Graph, name: &str, pass: &dyn Fn(&Graph) -> Result<Graph>| {
        limits::check()?;
        let started = Instant::now();
        let result = pass(graph);
        if let Ok(new) = &result {
            log::info!("pass {name}: {} → {} nodes in {:.1?}", graph.len(), new.len(), started.elapsed());
        }
        observe(name, &result);
        result
    };
    let mut graph = passes.iter().try_fold(source.clone(), |graph, pass| apply(&graph, pass.name, &pass.run))?;
    if graph.nodes().flat_map(Node::dtypes).any(DType::is_storage) {
        graph = apply(&graph, "storage", &lower_storage_types)?;
    }
    let usable = usable(backends, options);
    let supports: Vec<_> =
        usable.iter().map(|backend| |node: Node<'_>| node.has_strings() || backend.supports(node)).collect();
    apply(&graph, "legalize", &|graph| legalize(graph, &supports.iter().map(|ask| ask as _).collect::<Vec<_>>()))
}

impl Target for &dyn Backend {
    fn device_id(&self) -> String {
        self.device().id
    }

    fn supports(&self, node: Node<'_>) -> bool {
        !node.has_strings() && Backend::supports(*self, node)
    }
}

impl Target for Strings {
    fn device_id(&self) -> String {
        self.device().id
    }

    fn supports(&self, node: Node<'_>) -> bool {
        Backend::supports(self, node)
    }
}
