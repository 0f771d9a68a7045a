//! Sessions as their users see them: fallbacks, variants and errors.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use ferrule_runtime::graph::{self, Builder, DType, Example, Graph, Node, Signature, Source, Tensor, shape};
use ferrule_runtime::{Backend, DeviceInfo, DeviceKind, Error, Executable, Options, Reference, Result, Session};

/// Runs what `supports` allows, and checks that it is given nothing else.
struct Picky(fn(Node<'_>) -> bool);

impl Backend for Picky {
    fn device(&self) -> DeviceInfo {
        DeviceInfo::new("picky", "a backend that refuses things", DeviceKind::DiscreteGpu)
    }

    fn supports(&self, node: Node<'_>) -> bool {
        self.0(node)
    }

    fn compile(&self, graph: &Graph, options: &Options) -> Result<Box<dyn Executable>> {
        assert!(graph.nodes().filter(|node| node.inputs().len() > 0).all(self.0), "{graph}");
        Reference.compile(graph, options)
    }
}

fn layers(dtype: DType) -> Graph {
    let g = Builder::new();
    let build = || {
        let x = g.input("x", dtype, shape![g.symbol("rows"), 2])?;
        let weights = g.constant(Tensor::from_fn(dtype, [2, 2], |i| i as f64 / 4.0)?);
        let hidden = x.matmul(weights)?;
        g.output("y", (hidden.erf()? + (hidden * 2.0)?.erf())?.matmul(weights)?.softmax(1)?)
    };
    build().unwrap();
    g.finish()
}

fn session(graph: &Graph, supports: fn(Node<'_>) -> bool, strict: bool) -> Result<Session> {
    let mut options = Options::default();
    options.strict = strict;
    Session::new(graph.clone(), [Arc::new(Picky(supports)) as _, Arc::new(Reference) as _], options)
}

fn rows(dtype: DType) -> Tensor {
    Tensor::from_fn(dtype, [3, 2], |i| i as f64 - 2.0).unwrap()
}

#[test]
fn a_refused_operator_falls_back_once_and_is_reported() {
    let graph = layers(DType::F32);
    let session = session(&graph, |node| node.op().name() != "Erf", false).unwrap();
    let outputs = session.run([("x", rows(DType::F32))]).unwrap();
    assert_eq!(outputs.into_vec(), graph::interpret(&graph, &[rows(DType::F32)]).unwrap());

    let report = session.report().unwrap();
    let devices: Vec<&str> = report.splits.iter().map(|split| split.device.id.as_str()).collect();
    assert_eq!(devices, ["picky", "reference", "picky"]);
    assert_eq!(report.fallback_operators().into_iter().collect::<Vec<_>>(), [("Erf".into(), 2)]);
    assert_eq!(report.primary_operators()["MatMul"], 2);
}

#[test]
fn a_backend_without_views_gets_none_of_a_weight() -> Result<()> {
    let g = Builder::new();
    let weights = g.constant(Tensor::from_fn(DType::F32, [3000, 2], |i| i as f64)?);
    g.output("y", g.input("x", DType::F32, [3, 2])?.matmul(weights.transpose(0, 1)?)?)?;
    let graph = g.finish();
    let x = rows(DType::F32);
    let supports = |node: Node<'_>| !matches!(node.op(), graph::Op::View(_));
    assert_eq!(session(&graph, supports, false)?.run([("x", &x)])?.into_vec(), graph::interpret(&graph, &[x])?);
    assert!(session(&graph, supports, true).is_err_and(|error| error.to_string().contains("cannot run Permute")));
    Ok(())
}

#[test]
fn a_long_chain_changes_its_device_at_each_node_on_a_small_stack() {
    const LAYERS: usize = 3000;
    let run = || -> Result<()> {
        let g = Builder::new();
        g.output("y", (0..LAYERS).try_fold(g.input("x", DType::F32, [3, 2])?, |x, _| -x.abs()?)?)?;
        let session = session(&g.finish(), |node| node.op().name() != "Neg", false)?;
        assert_eq!(session.run([("x", rows(DType::F32))])?["y"].to_vec::<f32>()?, [-2.0, -1.0, 0.0, -1.0, -2.0, -3.0]);
        assert_eq!(session.report().unwrap().splits.len(), 2 * LAYERS);
        Ok(())
    };
    std::thread::Builder::new().stack_size(256 << 10).spawn(move || run().unwrap()).unwrap().join().unwrap();
}

#[test]
fn strict_names_all_that_would_fall_back() {
    let refused = session(&layers(DType::F32), |node| !["Erf", "MatMul"].contains(&&*node.op().name()), true);
    let error = refused.err().unwrap();
    assert!(error.is_unsupported());
    assert!(error.to_string().starts_with("picky cannot run Erf of f32 in node \"%"), "{error}");
    assert!(error.to_string().contains("and 1 more; MatMul of f32"), "{error}");
}

#[test]
fn composites_are_decomposed_and_f16_is_widened_before_anything_falls_back() {
    let graph = layers(DType::F16);
    let supports =
        |node: Node<'_>| !node.op().is_composite() && (*node.op() != graph::Op::MatMul || !node.dtype().is_half());
    let got = session(&graph, supports, true).unwrap().run([("x", rows(DType::F16))]).unwrap();
    let expected = graph::interpret(&graph, &[rows(DType::F16)]).unwrap();
    for (got, expected) in got["y"].scalars().zip(expected[0].scalars()) {
        assert!((got.to_f64() - expected.to_f64()).abs() < 1e-3, "{got} for {expected}");
    }
}

#[test]
fn wrong_inputs_are_named() {
    let session = session(&layers(DType::F32), |_| true, true).unwrap();
    let x = rows(DType::F32);
    let cases = [
        (vec![], "input \"x\" (f32 [rows, 2]) is missing"),
        (vec![("z", x.clone())], "the model has no input \"z\"; its inputs are [\"x\"]"),
        (vec![("x", x.clone()), ("x", x.clone())], "input \"x\" is given twice"),
        (vec![("x", rows(DType::I64))], "input \"x\" must be f32 [rows, 2], not i64 [3, 2]"),
        (vec![("x", x.reshape([6]).unwrap())], "input \"x\" must be f32 [rows, 2], not f32 [6]"),
        (vec![("x", x.reshape([2, 3]).unwrap())], "input \"x\" has the shape [2, 3], but the model declares [rows, 2]"),
    ];
    for (inputs, message) in cases {
        assert_eq!(session.run(inputs).unwrap_err().to_string(), message);
    }
    assert!(matches!(session.run_keeping([("x", x)], &["z"]), Err(Error::Input(_))));
}

/// `(a + b)` summed along `axis`, where all three are inputs.
struct SumAlong(Arc<AtomicUsize>);

impl Source for SumAlong {
    fn signature(&self) -> Signature {
        let ports = |names: &[&str]| names.iter().map(|name| graph::Port::new(*name, None, None)).collect();
        Signature::new(ports(&["a", "b", "axis"]), ports(&["y"]))
    }

    fn graph(&self, example: Option<&Example>) -> graph::Result<Graph> {
        self.0.fetch_add(1, Ordering::Relaxed);
        let g = example.map_or_else(Builder::new, Builder::for_example);
        let a = g.input("a", DType::I64, shape![g.symbol("m"), 2])?;
        let b = g.input("b", DType::I64, shape![g.symbol("n"), 2])?;
        let axis = g.input("axis", DType::I64, shape![])?.fix_value()?.at(0).to_i64();
        g.output("y", (a + b)?.sum(&[axis])?)?;
        Ok(g.finish())
    }
}

#[test]
fn a_variant_is_made_only_when_an_assumption_breaks() {
    let made = Arc::new(AtomicUsize::new(0));
    let session = Session::new(SumAlong(made.clone()), [Arc::new(Reference) as _], Options::default()).unwrap();
    let ones = |rows: usize| Tensor::from_fn(DType::I64, [rows, 2], |_| 1).unwrap();
    let run = |m, n, axis: i64| session.run([("a", ones(m)), ("b", ones(n)), ("axis", Tensor::scalar(axis))]);
    let calls = [(3, 3, 0, vec![6, 6], 2), (5, 5, 0, vec![10, 10], 2), (2, 1, 0, vec![4, 4], 3), (1, 1, 1, vec![4], 4)];
    for (m, n, axis, expected, graphs) in calls {
        assert_eq!(run(m, n, axis).unwrap()["y"], Tensor::vector::<i64>(expected));
        assert_eq!(made.load(Ordering::Relaxed), graphs);
    }
    assert_eq!(run(2, 3, 0).unwrap_err().to_string(), "cannot broadcast [2, 2] with [3, 2]: 2 ≠ 3");
}

/// The positive elements of `x`, plus the vector `[10, 20]`.
struct PositivePlusPair(Arc<AtomicUsize>);

impl Source for PositivePlusPair {
    fn signature(&self) -> Signature {
        Signature::new(vec![graph::Port::new("x", None, None)], vec![graph::Port::new("y", None, None)])
    }

    fn graph(&self, example: Option<&Example>) -> graph::Result<Graph> {
        self.0.fetch_add(1, Ordering::Relaxed);
        let g = example.map_or_else(Builder::new, Builder::for_example);
        let x = g.input("x", DType::I64, [3])?;
        let count = x.greater(0)?.cast(DType::I64)?.sum(&[0])?.to_size()?;
        g.output("y", (x.slice(0, 0, count, 1)? + g.constant(Tensor::vector(vec![10i64, 20])))?)?;
        Ok(g.finish())
    }
}

#[test]
fn a_size_from_data_may_refute_a_variant_in_mid_run() {
    let made = Arc::new(AtomicUsize::new(0));
    let session = Session::new(PositivePlusPair(made.clone()), [Arc::new(Reference) as _], Options::default()).unwrap();
    let run = |x: [i64; 3]| session.run([("x", Tensor::vector(x.to_vec()))]);
    for (x, expected, graphs) in [([1, 2, 0], [11, 22], 1), ([5, 0, 0], [15, 25], 2), ([3, 4, 0], [13, 24], 2)] {
        assert_eq!(run(x).unwrap()["y"], Tensor::vector::<i64>(expected.to_vec()));
        assert_eq!(made.load(Ordering::Relaxed), graphs);
    }
    assert_eq!(run([1, 1, 1]).unwrap_err().to_string(), "cannot broadcast [3] with [2]: 3 ≠ 2");
}

#[test]
fn the_options_say_where_a_dump_goes() {
    let g = Builder::new();
    g.output("y", g.input("x", DType::F32, [2]).unwrap().relu().unwrap()).unwrap();
    let folder = tempfile::tempdir().unwrap();
    let mut options = Options::default();
    options.dump = Some(folder.path().into());
    Session::new(g.finish(), [Arc::new(Reference) as _], options).unwrap();
    assert!(folder.path().join("graph-0/00-source.txt").is_file());
}
