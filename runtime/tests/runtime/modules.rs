//! Modules, saved, loaded and run.

use std::sync::Arc;

use ferrule_compiler::passes::canonicalize;
use ferrule_graph::module::{Module, is_module};
use ferrule_graph::{BinaryOp, Bindings, Builder, DType, Node, PoolOp, Size, Tensor, Var, Window, interpret, shape};
use ferrule_graph::{BlockFormat, Graph, QuantizedWeights, Source};
use ferrule_runtime::suite::Suite;
use ferrule_runtime::{Backend, Call, Data, DeviceInfo, Executable, KernelInfo, Options, Plan, Reference, Session};
use ferrule_runtime::{Result, graph};

/// [`sample`], as the first release wrote it. It must never change.
const VERSION_1: &[u8] = include_bytes!("../../../graph/tests/fixtures/version-1.ferrule");

/// [`sample`] with [`sharing`], as the second version of the format has it. It must never change.
const VERSION_2: &[u8] = include_bytes!("../../../graph/tests/fixtures/version-2.ferrule");

/// [`sample`] with [`blocked`], as the third version has it. It must never change.
const VERSION_3: &[u8] = include_bytes!("../../../graph/tests/fixtures/version-3.ferrule");

fn ramp(shape: &[usize]) -> Tensor {
    Tensor::from_fn(DType::F32, shape, |i| (i * 7 % 11) as f64 / 8.0 - 0.5).unwrap()
}

/// Has every operation that is no structure.
fn layers() -> graph::Result<Graph> {
    let g = Builder::new();
    let x = g.input("x", DType::F32, shape![g.symbol("batch"), 2, g.symbol("height"), 4])?;
    let windows = [Window::new(3).padded(1, 1), Window::new(1)];
    let y = x.conv(g.constant(ramp(&[2, 2, 3, 1])), &windows, 1)?;
    let y = y.pool(PoolOp::Max, &[Window::new(2).strided(2), Window::new(1)])?.layer_norm(-1, 1e-5)?;
    let y = y.attention(x, x.flip(2)?, 0.5, None)?.matmul(g.constant(ramp(&[4, 4])))?;
    let codes = g.constant(Tensor::from_fn(DType::U8, [3, 1, 2], |i| i as i64 * 37)?);
    let y = y.matmul_quantized(&QuantizedWeights::planar(codes, 4, g.constant(ramp(&[3, 1])), None)?)?;
    let y = y.pad(&[0, 0, 0, 1].map(|n| (Size::from(n), Size::ZERO)), -1.0)?.softmax(-1)?;
    let row = g.concat(&[y, x], 2)?.sum(&[0, 1, 2])?.scan(BinaryOp::Add, 0)?;
    let order = row.argsort(0, true)?;
    g.output("y", row.scatter(0, order, row.gather(0, g.iota(4)?)?.tanh()?, Some(BinaryOp::Mul))?)?;
    g.output("narrow", g.constant(Tensor::from_fn(DType::I4, [3], |i| i as i64 - 1)?))?;
    canonicalize(&g.finish())
}

fn body(
    dtypes: &[DType],
    outputs: impl for<'g> Fn(&[Var<'g>]) -> graph::Result<Vec<Var<'g>>>,
) -> graph::Result<Arc<dyn Source>> {
    let g = Builder::new();
    let inputs = (0..).zip(dtypes).map(|(i, &dtype)| g.input(&i.to_string(), dtype, [0; 0]));
    for y in outputs(&inputs.collect::<graph::Result<Vec<_>>>()?)? {
        g.output("y", y)?;
    }
    Ok(Arc::new(g.finish()))
}

/// Gives the first `n` powers of two, and `0..|n − 5|`.
fn counting() -> graph::Result<Graph> {
    let g = Builder::new();
    let n = g.input("n", DType::I64, [0; 0])?;
    let double = body(&[DType::I64, DType::Bool, DType::I64], |x| Ok(vec![x[1], (x[2] * 2)?, x[2]]))?;
    g.output("powers", g.repeat(n, g.scalar(DType::Bool, true)?, double, &[g.scalar(DType::I64, 1)?], &[])?[1])?;
    let sides = [body(&[DType::I64], |x| Ok(vec![(x[0] * -1)?]))?, body(&[DType::I64], |x| Ok(vec![x[0]]))?];
    g.output("range", g.iota(g.branch(n.less(5)?, sides, &[(n - 5)?])?[0].to_size()?)?)?;
    Ok(g.finish())
}

/// Gives `100 / n`, and the call's random state.
fn sharing() -> graph::Result<Graph> {
    let g = Builder::new();
    g.output("share", (100.0 / g.input("n", DType::I32, [1])?)?)?;
    g.output("state", g.random_state()?)?;
    Ok(g.finish())
}

/// Rows of one `Q4_K` block each.
fn blocks() -> Tensor {
    Tensor::from_fn(DType::U8, [40, 144], |i| (i * 37 % 61) as i64).unwrap()
}

/// Multiplies by [`blocks`].
fn blocked() -> graph::Result<Graph> {
    let g = Builder::new();
    let weights = QuantizedWeights::blocks(g.constant(blocks()), BlockFormat::Q4_K)?.rounding_input();
    let second = g.constant(Tensor::scalar(1));
    let x = g.input("x", DType::F32, [256])?;
    g.output("y", x.matmul_quantized(&weights)?)?;
    g.output("expert", x.matmul_experts(&weights, 2, second)?)?;
    Ok(g.finish())
}

fn sample() -> Module {
    let mut module = Module::default();
    module.insert("layers", layers().unwrap());
    module.insert("counting", counting().unwrap());
    module.tunings.insert("a problem".into(), "a candidate".into());
    module.metadata.insert("purpose".into(), "a test".into());
    module
}

fn check_sample(module: &Module) {
    let session = |name| Session::new(module.function(name).unwrap(), [Arc::new(Reference) as _], Options::default());
    let counted = session("counting").unwrap().run([("n", Tensor::scalar(3i64))]).unwrap();
    assert_eq!(counted.into_vec(), [Tensor::vector(vec![1i64, 2, 4]), Tensor::vector(vec![0i64, 1])]);
    for x in [ramp(&[1, 2, 2, 4]), ramp(&[2, 2, 7, 4])] {
        let expected = interpret(&layers().unwrap(), std::slice::from_ref(&x)).unwrap();
        let got = session("layers").unwrap().run([("x", x)]).unwrap();
        let errors = got[0].scalars().zip(expected[0].scalars()).map(|(a, b)| (a.to_f64() / b.to_f64() - 1.0).abs());
        assert!(errors.sum::<f64>() < 1e-5 && got[0].len() == 4 && got[1] == expected[1], "{got:?}, not {expected:?}");
    }
    assert_eq!(module.function("layers").unwrap().tunings()["a problem"], "a candidate");
    assert_eq!(module.metadata["purpose"], "a test");
}

#[test]
fn a_module_of_the_first_version_loads() {
    check_sample(&Module::from_bytes(VERSION_1).unwrap());
}

#[test]
fn a_module_of_the_second_version_loads() {
    let mut anew = sample();
    anew.insert("sharing", sharing().unwrap());
    for bytes in [VERSION_2.to_vec(), anew.to_bytes().unwrap()] {
        let module = Module::from_bytes(bytes).unwrap();
        check_sample(&module);
        let mut options = Options::default();
        options.seed = Some(7);
        let session = Session::new(module.function("sharing").unwrap(), [Arc::new(Reference) as _], options).unwrap();
        let run = |n: i32| session.run([("n", Tensor::vector(vec![n]))]);
        for call in 0..2u32 {
            assert_eq!(run(8).unwrap().into_vec(), [Tensor::vector(vec![12]), Tensor::vector(vec![7, 0, call])]);
        }
        assert!(run(0).unwrap_err().to_string().contains("division by zero"));
    }
}

#[test]
fn a_module_of_the_third_version_loads() {
    let mut anew = sample();
    anew.insert("blocked", blocked().unwrap());
    let weights = BlockFormat::Q4_K.decode(&blocks()).unwrap();
    let last = Tensor::from_fn(DType::F32, [256], |i| i == 255).unwrap();
    for bytes in [VERSION_3.to_vec(), anew.to_bytes().unwrap()] {
        let module = Module::from_bytes(bytes).unwrap();
        check_sample(&module);
        let graph = module.function("blocked").unwrap().graph(None).unwrap();
        assert!(graph.nodes().any(|node| node.op().name() == "QuantizedMatMul"));
        let [column, expert] = &interpret(&graph, std::slice::from_ref(&last)).unwrap()[..] else { panic!() };
        assert_eq!(*expert, column.i(20..).unwrap());
        for (row, got) in column.scalars().enumerate() {
            assert!((got.to_f64() - weights.at(256 * row + 255).to_f64()).abs() < 1e-3, "row {row}");
        }
    }
}

/// Windows lets nobody write to a mapped file.
#[cfg(unix)]
#[test]
fn a_session_keeps_its_answers_when_its_module_is_written_over() {
    let g = Builder::new();
    let row = g.constant(ramp(&[300, 1000])).gather(0, g.input("row", DType::I64, [0; 0]).unwrap());
    g.output("y", row.unwrap()).unwrap();
    let mut module = Module::default();
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    module.insert(Module::MAIN, g.finish());
    module.save(&path).unwrap();

    let module = Module::open(&path).unwrap();
    let start = || Session::new(module.function(Module::MAIN)?, [Arc::new(Reference) as _], Options::default());
    let session = start().unwrap();
    let run = || session.run([("row", Tensor::scalar(299i64))]).unwrap().into_vec();
    let before = run();
    std::fs::write(&path, b"something else").unwrap();
    assert_eq!(run(), before);
    for error in [start().err(), module.to_bytes().err().map(Into::into)] {
        assert!(error.unwrap().to_string().contains("has changed"));
    }
}

#[test]
fn a_module_is_the_same_after_saving_and_loading() {
    let path = tempfile::NamedTempFile::new().unwrap().into_temp_path();
    sample().save(&path).unwrap();
    let module = Module::open(&path).unwrap();
    check_sample(&module);
    assert!(is_module(&path) && std::fs::read(&path).unwrap() == sample().to_bytes().unwrap());
    // Its weights are mapped from the very file that it replaces.
    module.save(&path).unwrap();
    check_sample(&Module::open(&path).unwrap());
    let missing = module.function("other").err().unwrap().to_string();
    assert!(missing.contains(r#"["counting", "layers"]"#), "{missing}");
}

/// The interpreter, on a graph that has been through a module.
#[derive(Clone, Default)]
struct Stored {
    graph: Graph,
    sizes: Option<Tensor>,
}

impl Backend for Stored {
    fn device(&self) -> DeviceInfo {
        Reference.device()
    }

    fn supports(&self, _: Node<'_>) -> bool {
        true
    }

    fn compile(&self, graph: &Graph, _: &Options) -> Result<Box<dyn Executable>> {
        Ok(Box::new(Self { graph: graph.clone(), sizes: None }))
    }
}

impl Executable for Stored {
    fn kernels(&self) -> Vec<KernelInfo> {
        Vec::new()
    }

    fn bind(&self, sizes: &Bindings) -> Result<Box<dyn Plan>> {
        let (graph, carrier) = self.graph.standalone(|symbol| symbol.eval(sizes).is_some());
        let sizes = carrier.map(|shape| Tensor::zeros(DType::F32, sizes.shape(&shape).unwrap()).unwrap());
        let mut module = Module::default();
        module.insert(Module::MAIN, graph.clone());
        let loaded = Module::from_bytes(module.to_bytes()?)?.function(Module::MAIN)?.graph(None)?;
        let nodes =
            |graph: &Graph| graph.nodes().map(|node| (node.op().clone(), node.ty().clone())).collect::<Vec<_>>();
        assert_eq!(nodes(&loaded), nodes(&graph));
        Ok(Box::new(Self { graph: loaded, sizes }))
    }
}

impl Plan for Stored {
    fn run(&mut self, call: Call<'_>) -> Result<Vec<Data>> {
        let inputs = call.inputs.iter().map(Data::to_host).chain(self.sizes.clone().map(Ok));
        Ok(interpret(&self.graph, &inputs.collect::<Result<Vec<_>>>()?)?.into_iter().map(Data::Host).collect())
    }
}

ferrule_runtime::backend_suite!(
    Suite::new(Arc::new(Stored::default()));
    unary, binary, casts, views, indexing, reductions, rows, pools, quantized, random_graphs
);
