//! Calls that break a graph's guards: free sizes of 1, and values that a network computes.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use ferrule_runtime::graph::{
    self, Builder, DType, Example, Graph, Node, Op, Signature, Source, Tensor, interpret, shape,
};
use ferrule_runtime::{Backend, DeviceInfo, Executable, Options, Reference, Result, Session, Stream};

fn ramp(shape: &[usize]) -> Tensor {
    Tensor::from_fn(DType::I32, shape, |i| i as i64 + 1).unwrap()
}

#[test]
fn a_free_size_of_one_broadcasts() {
    let g = Builder::new();
    let a = g.input("a", DType::I32, [g.symbol("n")]).unwrap();
    let b = g.input("b", DType::I32, [g.symbol("m")]).unwrap();
    let c = g.input("c", DType::I32, [g.symbol("k")]).unwrap();
    g.output("sum", ((a * b).unwrap() + a.sum(&[0])).unwrap()).unwrap();
    g.output("fixed", (c * g.constant(ramp(&[3]))).unwrap()).unwrap();
    let graph = g.finish();
    let session = Session::new(graph.clone(), [Arc::new(Reference) as _], Options::default()).unwrap();
    let cases: [([usize; 3], &[i32], &[i32]); 4] = [
        ([2, 2, 3], &[4, 7], &[1, 4, 9]),
        ([1, 3, 3], &[2, 3, 4], &[1, 4, 9]),
        ([3, 1, 1], &[7, 8, 9], &[1, 2, 3]),
        ([1, 0, 1], &[], &[1, 2, 3]),
    ];
    for (lens, sum, fixed) in cases {
        let inputs = lens.map(|len| ramp(&[len]));
        let expected = [Tensor::vector(sum.to_vec()), Tensor::vector(fixed.to_vec())];
        assert_eq!(session.run(["a", "b", "c"].into_iter().zip(&inputs)).unwrap().into_vec(), expected);
        assert_eq!(interpret(&graph, &inputs).unwrap(), expected);
    }
    let error = session.run(["a", "b", "c"].into_iter().zip([2, 3, 3].map(|len| ramp(&[len])))).unwrap_err();
    assert!(error.to_string().contains("cannot broadcast [2] with [3]"), "{error}");
}

/// Sums a matrix along the axis that a layer's result picks, and counts the variants that it builds.
#[derive(Default)]
struct PicksAxis(AtomicUsize);

impl Source for PicksAxis {
    fn signature(&self) -> Signature {
        let port = |name| graph::Port::new(name, None, None);
        Signature::new(vec![port("x")], vec![port("y")])
    }

    fn graph(&self, example: Option<&Example>) -> graph::Result<Graph> {
        let g = example.map_or_else(Builder::new, Builder::for_example);
        let x = g.input("x", DType::I32, shape![2, 2])?;
        let axis = x.matmul(x)?.sum(&[0, 1])?.greater(60)?.fix_value()?.at(0).to_i64();
        g.output("y", x.sum(&[axis])?)?;
        self.0.fetch_add(1, Ordering::Relaxed);
        Ok(g.finish())
    }
}

/// Counts the matmuls that it compiles.
#[derive(Default)]
struct Counting(AtomicUsize);

impl Backend for Counting {
    fn device(&self) -> DeviceInfo {
        Reference.device()
    }

    fn supports(&self, _: Node<'_>) -> bool {
        true
    }

    fn compile(&self, graph: &Graph, options: &Options) -> Result<Box<dyn Executable>> {
        self.0.fetch_add(graph.nodes().filter(|node| *node.op() == Op::MatMul).count(), Ordering::Relaxed);
        Reference.compile(graph, options)
    }
}

#[test]
fn an_axis_that_a_network_computes_has_one_variant_for_each_value() {
    let source = Arc::new(PicksAxis::default());
    let backend = Arc::new(Counting::default());
    let session = Session::new(source.clone(), [backend.clone() as _], Options::default()).unwrap();
    for (last, expected) in [(4, [4, 6]), (9, [3, 12]), (3, [4, 5]), (8, [3, 11])] {
        let x = Tensor::new([2, 2], vec![1, 2, 3, last]).unwrap();
        assert_eq!(session.run([("x", x)]).unwrap()[0].to_vec::<i32>().unwrap(), expected);
    }
    assert_eq!(source.0.load(Ordering::Relaxed), 2);
    // The backend has run the layer once more for each variant, in the interpreter's place.
    assert_eq!(backend.0.load(Ordering::Relaxed), 4);
}

#[test]
fn a_stream_outlives_its_session_on_another_thread() {
    let g = Builder::new();
    g.output("next", (g.input("count", DType::I32, [1]).unwrap() + 1).unwrap()).unwrap();
    let session = Session::new(g.finish(), [Arc::new(Reference) as _], Options::default()).unwrap();
    let mut stream = Stream::new(&session, &[("next", "count")]).unwrap();
    drop(session);
    let counts = std::thread::spawn(move || {
        let counts = [0, 1].map(|_| stream.run([("count", ramp(&[1]))]).unwrap()[0].to_host().unwrap());
        assert!(stream.rewind(1).unwrap_err().to_string().contains("cannot rewind \"count\""));
        counts
    });
    assert_eq!(counts.join().unwrap(), [2, 3].map(|count| Tensor::vector(vec![count])));
}
