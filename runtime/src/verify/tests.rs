use ferrule_graph::module::Module;
use ferrule_graph::{Bindings, Builder, DType, Value, Var, interpret_bound, shape};

use super::*;
use crate::{Call, Data, DeviceInfo, Executable, KernelInfo, Plan, Reference, graph};

/// The interpreter, with a function applied to the result of the first node that it picks.
#[derive(Clone)]
struct Faulty {
    picks: fn(Node<'_>, &Options) -> bool,
    spoil: fn(f64) -> f64,
}

#[derive(Clone)]
struct Spoiled {
    graph: Graph,
    node: Value,
    spoil: fn(f64) -> f64,
    sizes: Bindings,
}

impl Backend for Faulty {
    fn device(&self) -> DeviceInfo {
        Reference.device()
    }

    fn supports(&self, _: Node<'_>) -> bool {
        true
    }

    fn compile(&self, graph: &Graph, options: &Options) -> Result<Box<dyn Executable>> {
        let Some(node) = graph.nodes().find(|&node| (self.picks)(node, options)) else {
            return Reference.compile(graph, options);
        };
        Ok(Box::new(Spoiled {
            graph: graph.clone(),
            node: node.value(),
            spoil: self.spoil,
            sizes: Bindings::default(),
        }))
    }
}

impl Executable for Spoiled {
    fn kernels(&self) -> Vec<KernelInfo> {
        Vec::new()
    }

    fn bind(&self, sizes: &Bindings) -> Result<Box<dyn Plan>> {
        Ok(Box::new(Self { sizes: sizes.clone(), ..self.clone() }))
    }
}

impl Plan for Spoiled {
    fn run(&mut self, call: Call<'_>) -> Result<Vec<Data>> {
        let inputs = self.graph.inputs().zip(call.inputs).map(|((_, node), data)| Ok((node.value(), data.to_host()?)));
        let mut known = inputs.collect::<Result<std::collections::HashMap<_, _>>>()?;
        let outputs: Vec<Value> = self.graph.outputs().map(|(_, node)| node.value()).collect();
        for value in [self.node].into_iter().chain(outputs.iter().copied()) {
            let given = super::reference::boundary(&self.graph, &[value], |node| known.contains_key(&node.value()));
            let part = self.graph.subgraph(&given, &[value]);
            let inputs: Vec<Tensor> = given.iter().map(|value| known[value].clone()).collect();
            let right = interpret_bound(&part, &inputs, &self.sizes)?.remove(0);
            let wrong = Tensor::from_fn(right.dtype(), right.shape(), |i| (self.spoil)(right.at(i).to_f64()))?;
            known.entry(value).or_insert(if value == self.node { wrong } else { right });
        }
        Ok(outputs.iter().map(|value| known[value].clone().into()).collect())
    }
}

type Layer = for<'g> fn(Var<'g>) -> graph::Result<Var<'g>>;

fn ramp(shape: &[usize]) -> Tensor {
    Tensor::from_fn(DType::F32, shape, |i| (i * 7 % 11) as f64 / 8.0 - 0.5).unwrap()
}

fn product(x: Var<'_>) -> graph::Result<Var<'_>> {
    x.matmul(x.builder().constant(ramp(&[4, 4])))
}

/// Verifies a chain of named layers on `[rows, 4]`.
fn verify_chain(layers: &[(&str, Layer)], backend: impl Backend + 'static, tolerance: Tolerance) -> Verification {
    let g = Builder::new();
    let mut x = g.input("x", DType::F32, shape![g.symbol("rows"), 4]).unwrap();
    for (name, layer) in layers {
        g.set_origin(Origin::new(*name, "Layer"));
        x = layer(x).unwrap();
    }
    g.output("y", x).unwrap();
    let inputs = [("x".into(), ramp(&[3, 4]))];
    verify(Arc::new(g.finish()), &inputs, &[Arc::new(backend)], &Options::default(), tolerance).unwrap()
}

#[track_caller]
fn fault(verification: Verification) -> (Fault, Vec<String>) {
    let Finding::Fault(fault) = verification.finding else { panic!("{verification:#?}") };
    let names = fault.source_nodes().iter().map(|origin| origin.name().into()).collect();
    (*fault, names)
}

const NETWORK: &[(&str, Layer)] = &[
    ("first", product),
    ("residual", |x| x + x.exp()?),
    ("second", product),
    ("activation", |x| x.tanh()),
    ("third", product),
    ("softmax", |x| x.softmax(-1)),
];

#[test]
fn a_wrong_kernel_is_found_and_cut_out() {
    let right = verify_chain(NETWORK, Reference, Tolerance::default());
    assert!(matches!(right.finding, Finding::Agrees) && right.outputs[0].1.error == 0.0, "{right:?}");

    let backend = Faulty { picks: |node, _| node.op().name() == "Exp", spoil: |x| x * 1.1 };
    let (fault, part) = fault(verify_chain(NETWORK, backend, Tolerance::default()));
    assert_eq!((fault.origins[0].name(), &fault.cause, part), ("residual", &Cause::Kernel, vec!["residual".into()]));
    assert!(fault.node.contains("Exp") && fault.difference.starts_with("12 of 12 elements differ"), "{fault:?}");

    let mut module = Module::default();
    module.insert(Module::MAIN, fault.graph);
    let case = Module::from_bytes(module.to_bytes().unwrap()).unwrap().function(Module::MAIN).unwrap();
    let session = Session::new(case, [Arc::new(Reference) as _], Options::default()).unwrap();
    assert_eq!(session.run(fault.inputs).unwrap()[0], fault.expected[0].1);
}

#[test]
fn a_wrong_fusion_keeps_both_of_its_nodes() {
    let picks = |node: Node<'_>, options: &Options| {
        options.fuse && node.op().name() == "Tanh" && *node.input(0).op() == Op::MatMul
    };
    let (fault, part) = fault(verify_chain(NETWORK, Faulty { picks, spoil: |x| x * 0.5 }, Tolerance::default()));
    assert_eq!((fault.origins[0].name(), fault.cause), ("activation", Cause::Fusion));
    assert_eq!(part, ["second", "activation"]);
}

#[test]
fn a_pass_that_changes_the_result_is_named() {
    let spelled_out: Layer = |x| x / ((x * x)?.mean(&[1])?.unsqueeze(1)? + 1e-3)?.sqrt()?;
    let layers = [("first", product as Layer), ("norm", spelled_out), ("last", |x| x.exp())];
    // The composite rounds once where its parts round five times, which only an exact comparison sees.
    let (fault, part) = fault(verify_chain(&layers, Reference, Tolerance { atol: None, rtol: Some(0.0) }));
    assert_eq!((fault.cause, part), (Cause::Pass("norms".into()), vec!["norm".into()]));
}

#[test]
fn the_other_side_of_a_step_is_no_fault_but_a_wrong_step_is() {
    let layers: &[(&str, Layer)] = &[
        ("scale", |x| x * 4.0),
        ("quantise", |x| (x.round()? + 3.0)?.cast(DType::U8)),
        ("last", |x| product(x.cast(DType::F32)?)),
    ];
    let inexact = Faulty { picks: |node, _| node.op().name() == "Mul", spoil: |x| x * 1.000_001 };
    let result = verify_chain(layers, inexact, Tolerance::default());
    assert!(result.outputs[0].1.difference.is_some());
    assert!(matches!(&result.finding, Finding::Rounding { first } if first.name() == "quantise"), "{result:?}");

    let wrong = Faulty { picks: |node, _| node.op().name() == "Round", spoil: |x| x + 1.0 };
    assert_eq!(fault(verify_chain(layers, wrong, Tolerance::default())).1, ["quantise"]);
}

#[test]
fn faults_after_a_size_that_depends_on_data_are_found() {
    let count: Layer =
        |x| x.builder().iota(x.greater(0.0)?.cast(DType::I32)?.sum(&[0, 1])?.to_size()?)?.cast(DType::F32);
    let backend = Faulty { picks: |node, _| node.op().name() == "Sqrt", spoil: |_| f64::NAN };
    let (fault, part) = fault(verify_chain(&[("count", count), ("root", |x| x.sqrt())], backend, Tolerance::default()));
    assert!(part == ["root"] && fault.difference.contains("got NaN"), "{fault:?}");
}

#[test]
fn an_error_on_the_device_is_traced_too() {
    let pick: Layer = |x| x.gather(1, (x.builder().iota(x.size(0)?)? + 1)?);
    let backend = Faulty { picks: |node, _| node.op().name() == "Add", spoil: |x| x + 100.0 };
    let result = verify_chain(&[("first", product), ("pick", pick)], backend, Tolerance::default());
    assert!(result.failure.is_some() && result.outputs.is_empty());
    assert!(fault(result).0.node.contains("Add"));
}
