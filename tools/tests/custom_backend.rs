//! The tools with a backend from outside: one that lacks an operator, and one that has a bug.

use std::num::NonZeroUsize;
use std::sync::Arc;

use ferrule_api::graph::{Graph, Node, Op};
use ferrule_api::runtime::{self, DeviceInfo, DeviceKind, Executable, Reference};
use ferrule_api::{Backend, Model, Options, Session, inputs, measure};
use ferrule_tools::check::{self, CheckOptions, Status};

const UPSCALER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../assets/upscaler.onnx");

/// The interpreter under another name, which runs the nodes that the function accepts.
struct PartialBackend(fn(Node<'_>) -> bool);

impl Backend for PartialBackend {
    fn device(&self) -> DeviceInfo {
        DeviceInfo::new("partial", "a test device", DeviceKind::DiscreteGpu)
    }

    fn supports(&self, node: Node<'_>) -> bool {
        self.0(node)
    }

    fn compile(&self, graph: &Graph, options: &Options) -> runtime::Result<Box<dyn Executable>> {
        Reference.compile(graph, options)
    }
}

#[test]
fn the_diagnosis_names_a_fallback_and_its_round_trips() {
    let model = Model::load(UPSCALER).unwrap();
    let inputs = inputs::random(&model, &[("image".into(), [1, 3, 2, 2].into())], Vec::new()).unwrap();
    let partial = PartialBackend(|node| {
        !matches!(node.op(), Op::Map(_)) || node.origins().iter().all(|o| o.operator() != "Relu")
    });
    let session =
        Session::new(model, [Arc::new(partial) as Arc<dyn Backend>, Arc::new(Reference)], Options::default()).unwrap();

    let timing = measure::time(&session, &inputs, 0, NonZeroUsize::MIN).unwrap();
    assert_eq!(timing.report.splits.len(), 9);
    let diagnosis = measure::breakdown(&session, &inputs).unwrap().diagnosis;
    assert!(diagnosis[0].contains("reference (Relu ×4). That makes 4 round trips"), "{diagnosis:#?}");
}

#[test]
fn a_check_survives_a_panic() {
    let case = tempfile::tempdir().unwrap();
    std::fs::copy(UPSCALER, case.path().join("model.onnx")).unwrap();
    let buggy = Arc::new(PartialBackend(|_| panic!("a bug for the test")));
    let result = check::run(case.path(), &[buggy], &CheckOptions::default());
    assert!(result.status == Status::Error && result.message.contains("a bug for the test"), "{result:?}");
}
