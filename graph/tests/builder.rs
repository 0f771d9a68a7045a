//! The builder and the interpreter, against results that were worked out without them.

use ferrule_graph::{
    BinaryOp, Builder, DType, Index, LoopBody, Op, PoolOp, QuantizedWeights, Result, Size, Tensor, Var, Window,
    interpret, shape,
};

type Formula = for<'g> fn(Var<'g>) -> Result<Var<'g>>;

/// `[[1, 2, 3], [4, 5, 6]]`.
fn matrix() -> Tensor {
    Tensor::from_fn(DType::F32, [2, 3], |i| i as f64 + 1.0).unwrap()
}

fn apply(formula: Formula) -> Result<Tensor> {
    let g = Builder::new();
    g.output("y", formula(g.input("x", DType::F32, shape![g.symbol("rows"), 3])?)?)?;
    Ok(interpret(&g.finish(), &[matrix()])?.remove(0))
}

fn indices<'g>(x: Var<'g>, indices: &[i64]) -> Var<'g> {
    x.builder().constant(Tensor::vector(indices.to_vec()))
}

fn image(x: Var<'_>) -> Result<Var<'_>> {
    x.unsqueeze(0)?.unsqueeze(0)
}

#[test]
fn each_operation_gives_what_it_says() {
    let root = 1.5f32.sqrt();
    let cases: [(Formula, &[usize], &[f32]); 15] = [
        (|x| 10.0 - (x * 2.0)?, &[2, 3], &[8.0, 6.0, 4.0, 2.0, 0.0, -2.0]),
        (|x| x / x.size(0)?, &[2, 3], &[0.5, 1.0, 1.5, 2.0, 2.5, 3.0]),
        (|x| x.greater(2)?.select((x % 4.0)?, -1), &[2, 3], &[-1.0, -1.0, 3.0, 0.0, 1.0, 2.0]),
        (|x| x.matmul(x.transpose(0, 1)?), &[2, 2], &[14.0, 32.0, 32.0, 77.0]),
        (|x| x.sum(&[1])?.matmul(x), &[3], &[66.0, 87.0, 108.0]),
        (|x| x.flip(1)?.slice(1, 0, 2, 2)?.reshape([-1]), &[4], &[3.0, 1.0, 6.0, 4.0]),
        (|x| x.mean(&[0])?.pad(&[(Size::ONE, Size::ZERO)], 9), &[4], &[9.0, 2.5, 3.5, 4.5]),
        (|x| x.builder().concat(&[x.max(&[1])?, x.min(&[0])?], 0), &[5], &[3.0, 6.0, 1.0, 2.0, 3.0]),
        (|x| x.gather(1, indices(x, &[-1, 0])), &[2, 2], &[3.0, 1.0, 6.0, 4.0]),
        (|x| x.scatter(1, indices(x, &[0, 0, 2]), x, Some(BinaryOp::Add)), &[2, 3], &[4.0, 2.0, 6.0, 13.0, 5.0, 12.0]),
        (|x| x.scan(BinaryOp::Mul, 0), &[2, 3], &[1.0, 2.0, 3.0, 4.0, 10.0, 18.0]),
        (|x| (x % 2.0)?.argsort(1, true)?.cast(DType::F32), &[2, 3], &[0.0, 2.0, 1.0, 1.0, 0.0, 2.0]),
        (|x| x.log()?.softmax(0), &[2, 3], &[0.2, 2.0 / 7.0, 1.0 / 3.0, 0.8, 5.0 / 7.0, 2.0 / 3.0]),
        (|x| x.layer_norm(1, 0.0), &[2, 3], &[-root, 0.0, root, -root, 0.0, root]),
        (
            |x| image(x)?.pool(PoolOp::Max, &[Window::new(1), Window::new(2).strided(2).padded(0, 1)]),
            &[1, 1, 2, 2],
            &[2.0, 3.0, 5.0, 6.0],
        ),
    ];
    for (i, (formula, shape, expected)) in cases.into_iter().enumerate() {
        let got = apply(formula).unwrap();
        assert_eq!(**got.shape(), *shape, "case {i}");
        let values = got.to_vec::<f32>().unwrap();
        assert!(values.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-6), "case {i}: {got}");
    }
}

#[test]
fn a_convolution_pads_and_dilates() {
    let convolved = apply(|x| {
        let weights = x.builder().constant(Tensor::new([1, 1, 2, 2], vec![1.0f32, 10.0, 100.0, 1000.0])?);
        image(x)?.conv(weights, &[Window::new(2), Window::new(2).dilated(2).padded(1, 0)], 1)
    });
    assert_eq!(convolved.unwrap(), Tensor::new([1, 1, 1, 2], vec![5020.0f32, 6431.0]).unwrap());
}

#[test]
fn packed_weights_are_unpacked_lowest_bits_first() {
    let product = apply(|x| {
        let g = x.builder();
        let codes = g.constant(Tensor::new([1, 2, 1], vec![0x9au8, 0xf5])?);
        x.matmul_quantized(&QuantizedWeights::planar(codes, 4, g.constant(Tensor::vector(vec![1.0f32, 0.5])), None)?)
    });
    // The weights are 2, 1 and −1.5.
    assert_eq!(product.unwrap(), Tensor::new([2, 1], vec![-0.5f32, 4.0]).unwrap());
}

#[test]
fn errors_name_their_cause() {
    let cases: [(Formula, &str); 11] = [
        (|x| x.matmul(x.reshape([-1, 1, 3])?), "cannot multiply [rows, 3] by [rows, 1, 3]: 3 ≠ 1"),
        (|x| x + x.slice(1, 0, 2, 1), "cannot broadcast [rows, 3] with [rows, 2]: 3 ≠ 2"),
        (|x| x + x.cast(DType::I32), "Add needs operands of one type, not f32 and i32"),
        (|x| x.cast(DType::U8)? + 0.5, "u8 cannot hold 0.5"),
        (|x| x.cast(DType::I4)?.abs(), "Abs is not defined for i4, which must be cast first"),
        (|x| x.sum(&[2]), "there is no axis 2 in the shape [rows, 3]"),
        (|x| x.permute(&[0, 0]), "[0, 0] is no order of the axes of [rows, 3]"),
        (|x| x.slice(1, 2, 2, 1), "axis 1 of [rows, 3] has no 2 indices from 2 in steps of 1"),
        (|x| x.gather(1, indices(x, &[0, 3])), "(Gather): index 3 is out of range for a size of 3"),
        (|x| x.reshape([-1, 4]), "needs 3·rows = 4·⌊(3·rows)/4⌋, but 6 ≠ 4"),
        (|x| x.matmul(x), "needs 3 = rows, but 3 ≠ 2"),
    ];
    for (formula, message) in cases {
        let error = apply(formula).unwrap_err().to_string();
        assert!(error.ends_with(message), "{error}");
    }
}

#[test]
fn constants_fold_and_repeats_are_shared_but_large_views_stay() -> Result<()> {
    let g = Builder::new();
    let x = g.input("x", DType::F32, [100])?;
    let weights = g.constant(Tensor::zeros(DType::F32, [100, 100])?).transpose(0, 1)?;
    let bias = (g.iota(100)?.cast(DType::F32)? * 0.5)?;
    g.output("y", ((x.exp()? + x.exp())? + bias)?)?;
    g.output("w", weights)?;
    let graph = g.finish();
    let work: Vec<String> = graph
        .nodes()
        .filter(|node| !matches!(node.op(), Op::Input | Op::Constant(_)))
        .map(|node| node.op().name())
        .collect();
    assert_eq!(work, ["Permute", "Exp", "Add", "Add"], "{graph}");
    Ok(())
}

#[test]
fn names_print_as_text() {
    const NAME: &str = "a\"b\\c\n\u{1b}[2J\u{202e}../d";
    let g = Builder::new();
    let x = g.input(NAME, DType::F32, [g.symbol(NAME)]).unwrap();
    g.set_origin(ferrule_graph::Origin::new(NAME, NAME));
    g.output(NAME, x.slice(0, 0, 2, 1).unwrap()).unwrap();
    let graph = g.finish();
    let error = graph.bind(&[Tensor::vector(vec![0.0f32])]).unwrap_err();
    let port = ferrule_graph::Port::new("x", None, Some([ferrule_graph::Dim::Free(NAME.into())].into()));
    for line in format!("{graph:#}{error}\n{port}").lines() {
        assert!(line.contains(r#"a\"b\\c\n\u{1b}[2J\u{202e}../d"#) && !line.contains(['\u{1b}', '\u{202e}']), "{line}");
    }
}

#[test]
fn indices_of_a_free_axis_pick_what_they_do_of_a_tensor() -> Result<()> {
    let ends = [i64::MIN, -4, -2, -1, 0, 1, 3, i64::MAX];
    let ranges = ends
        .into_iter()
        .flat_map(|start| ends.into_iter().flat_map(move |end| [1, 2].map(|step| Index::step(start..end, step))));
    for index in ranges.chain([Index::At(-2), Index::At(1)]) {
        let g = Builder::new();
        g.output("y", g.input("x", DType::I32, shape![2, g.symbol("n")])?.i((1, index))?)?;
        let graph = g.finish();
        for len in 0..6 {
            let x = Tensor::from_fn(DType::I32, [2, len], |i| i as i64)?;
            let got = interpret(&graph, std::slice::from_ref(&x)).ok().map(|mut outputs| outputs.remove(0));
            assert_eq!(got, x.i((1, index)).ok(), "{index:?} of {len}");
        }
    }
    Ok(())
}

#[test]
fn an_array_s_error_has_the_line_that_caused_it() -> Result<()> {
    let g = Builder::new();
    let x = g.input("x", DType::F32, [2])?.array();
    let wrong = x + g.input("y", DType::F32, [3])?;
    let line = line!() - 1;
    let later = (1.0 - x * wrong).sum(&[0]);
    for array in [later, wrong] {
        let error = g.output("z", array).unwrap_err().to_string();
        assert!(
            error.contains(&format!("builder.rs:{line}:")) && error.contains("cannot broadcast [2] with [3]"),
            "{error}"
        );
    }
    Ok(())
}

#[test]
fn a_loop_s_results_have_the_outer_sizes_even_after_no_pass() -> Result<()> {
    let g = Builder::new();
    let x = g.input("x", DType::I64, shape![g.symbol("passes"), g.symbol("width")])?;
    let body = LoopBody::new(&g)?;
    body.stack((body.builder().iota(x.size(1)? * 2)? + body.iteration().tap("pass"))?)?;
    g.output("y", body.finish(x.size(0)?)?[0])?;
    let graph = g.finish();
    let run = |passes: usize| interpret(&graph, &[Tensor::zeros(DType::I64, [passes, 1])?]);
    assert_eq!(run(2)?, [Tensor::new([2, 2], vec![0i64, 1, 1, 2])?, Tensor::vector(vec![0i64, 1])]);
    assert_eq!(*run(0)?[0].shape(), [0, 2]);
    Ok(())
}
