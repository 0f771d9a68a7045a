use ferrule_graph::{Error, Op};

use super::*;

fn on(x: Tensor, draft: TestGraph, opset: i64) -> Result<Tensor> {
    let model = load(&draft.typed("x", x.dtype(), &"_ ".repeat(x.shape().rank())).proto(opset));
    Ok(run(&model, &[("x", x)])?.remove(0))
}

#[test]
fn older_forms_keep_their_meaning() {
    let cases = [
        (8, "y = Slice x starts=[1] ends=[9] axes=[1]", floats(&[2, 1], &[1.0, 3.0])),
        (8, "y = Pad x pads=[0,1,0,0] value=7.0", floats(&[2, 3], &[7.0, 0.0, 1.0, 7.0, 2.0, 3.0])),
        (8, "y = Clip x min=0.5 max=2.0", floats(&[2, 2], &[0.5, 1.0, 2.0, 2.0])),
        (9, "y _ = TopK x k=1", floats(&[2, 1], &[1.0, 3.0])),
        (11, "y = Hardmax x axis=0", floats(&[2, 2], &[0.0, 0.0, 0.0, 1.0])),
        (13, "y = Hardmax x axis=0", floats(&[2, 2], &[0.0, 0.0, 1.0, 1.0])),
        (11, "y = ReduceSum x axes=[0] keepdims=0", floats(&[2], &[2.0, 4.0])),
    ];
    for (opset, nodes, expected) in cases {
        assert_eq!(on(ramp(&[2, 2]), TestGraph::default().nodes(nodes), opset).unwrap(), expected, "{nodes}");
    }
}

#[test]
fn what_is_not_implemented_is_refused() {
    let cases = [
        ("y = Relu x flavour=3", "node \"y\" (Relu): the attribute \"flavour\" is not supported"),
        ("y = Gelu x approximate=roughly", "node \"y\" (Gelu): the approximate \"roughly\" is not supported"),
        ("y = Cast x to=14", "node \"y\" (Cast): the element type complex64 is not supported"),
    ];
    for (nodes, expected) in cases {
        let error = on(ramp(&[2]), TestGraph::default().nodes(nodes), 21).unwrap_err();
        assert!(matches!(error.cause(), Error::Unsupported(_)));
        assert_eq!(error.to_string(), expected);
    }
}

#[test]
fn errors_name_the_node_and_the_shapes() {
    let product = TestGraph::default().weight("w", ramp(&[4, 2])).nodes("y = MatMul x w");
    assert_fails(on(ramp(&[2, 3]), product, 21), "node \"y\" (MatMul): cannot multiply [2, 3] by [4, 2]: 3 ≠ 4");
    let beyond = TestGraph::default()
        .weight("i", Tensor::new([1, 2], vec![0i64, 3]).unwrap())
        .nodes("y = GatherElements x i axis=1");
    assert_fails(on(ramp(&[2, 3]), beyond, 21), "index 3 is out of range for a size of 3");
    let vast = TestGraph::default().ints("shape", &[1 << 24, 1 << 24]).nodes("y = ConstantOfShape shape");
    assert_fails(on(ramp(&[1]), vast, 21), "(ConstantOfShape): the shape [16777216, 16777216] is too large");
}

#[test]
fn a_scale_is_the_fraction_that_it_rounds_from() {
    // As an `f32`, 0.7 is a little less than seven tenths.
    let draft = TestGraph::default().weight("scales", floats(&[1], &[0.7])).nodes("y = Resize x _ scales");
    assert_eq!(on(ramp(&[10]), draft, 21).unwrap(), floats(&[7], &[0.0, 2.0, 3.0, 4.0, 6.0, 7.0, 9.0]));
}

#[test]
fn packed_weights_are_expanded() {
    let nibbles = proto::Tensor { dims: vec![3], data_type: 22, ..stored("w", &Tensor::vector(vec![0x8fu8, 0x07])) };
    let draft = TestGraph::default().stored(nibbles).nodes("y = DequantizeLinear w x");
    assert_eq!(on(Tensor::scalar(2f32), draft, 21).unwrap(), floats(&[3], &[-2.0, -16.0, 14.0]));

    let codes = Tensor::new([1, 2, 1], vec![0x9au8, 0x07]).unwrap();
    let draft = TestGraph::default().weight("w", codes).weight("scales", floats(&[2], &[1.0, 10.0]));
    let product = draft.nodes("y = com.microsoft.MatMulNBits x w scales K=3 N=1 block_size=2");
    assert_eq!(on(floats(&[1, 3], &[1.0, 2.0, 3.0]), product, 21).unwrap(), floats(&[1, 1], &[2.0 + 2.0 - 30.0]));
}

#[test]
fn dequantised_operands_are_multiplied_as_integers() {
    let bytes = |shape: &[usize]| Tensor::from_fn(DType::U8, shape, |i| (i * 37 % 256) as i64).unwrap();
    let cases = [
        ("w = DequantizeLinear codes scales axis=0; y = Gemm a w transB=1", vec![2, 3], true),
        ("t = DequantizeLinear codes scales axis=0; w = Transpose t; y = MatMul a w", vec![2, 3], true),
        ("w = DequantizeLinear codes scales axis=0; y = Conv a w pads=[1,1]", vec![2, 3, 2], true),
        // These scales differ along the axis that is summed.
        ("w = DequantizeLinear codes scales axis=1; y = Gemm a w transB=1", vec![3, 2], false),
    ];
    for (nodes, shape, is_integer) in cases {
        let draft =
            TestGraph::default().typed("x", DType::U8, &"_ ".repeat(shape.len())).weight("codes", bytes(&shape));
        let draft = draft.weight("scales", floats(&[2], &[0.5, 2.0])).weight("half", Tensor::scalar(0.5f32));
        let draft = draft.weight("zero", Tensor::scalar(9u8)).nodes(nodes).nodes("real = DequantizeLinear x half zero");
        let linked = |link: &str| draft.clone().nodes(link).model().graph(None).unwrap();
        let lazy = linked("a = Identity real");
        let eager = linked("a = Max real");
        let has_sums = |graph: &Graph| {
            graph.nodes().any(|node| matches!(node.op(), Op::MatMul | Op::Conv { .. }) && node.dtype() == DType::I32)
        };
        assert_eq!((has_sums(&lazy), has_sums(&eager)), (is_integer, false), "{nodes}");
        assert_eq!(apply(&lazy, bytes(&shape)), apply(&eager, bytes(&shape)), "{nodes}");
    }
}

#[test]
fn grouped_query_attention_is_causal_attention() {
    let wave = |shape: &[usize]| Tensor::from_fn(DType::F32, shape, |i| (i as f64 * 1.7).sin()).unwrap();
    let draft = TestGraph::default().weight("k", wave(&[1, 2, 4])).weight("past", wave(&[1, 2, 3, 2]));
    let draft = draft.weight("last", Tensor::vector(vec![4i32])).weight("total", Tensor::scalar(5i32));
    let attend = |nodes: &str| on(wave(&[1, 2, 8]), draft.clone().nodes(nodes), 23).unwrap();
    assert_eq!(
        attend("y = com.microsoft.GroupQueryAttention x k k past past last total num_heads=4 kv_num_heads=2"),
        attend("y = Attention x k k _ past past q_num_heads=4 kv_num_heads=2 is_causal=1"),
    );
}

#[test]
fn random_numbers_have_their_moments_and_follow_their_seeds() {
    let draw =
        |nodes: &str| on(ramp(&[20_000]), TestGraph::default().nodes(nodes), 21).unwrap().to_vec::<f32>().unwrap();
    let mean = |values: &mut dyn Iterator<Item = f32>| values.sum::<f32>() / 20_000.0;
    let cases =
        [("y = RandomUniformLike x low=1.0 high=4.0", 2.5, 0.75), ("y = RandomNormalLike x mean=3.0", 3.0, 1.0)];
    for (nodes, center, variance) in cases {
        let values = draw(nodes);
        assert!((mean(&mut values.iter().copied()) - center).abs() < 0.03, "{nodes}");
        assert!((mean(&mut values.iter().map(|x| (x - center).powi(2))) - variance).abs() < 0.04, "{nodes}");
        assert!(mean(&mut values.windows(2).map(|x| (x[0] - center) * (x[1] - center))).abs() < 0.03, "{nodes}");
    }
    assert_eq!(draw("y = RandomUniformLike x seed=1.0"), draw("z = RandomUniformLike x seed=1.0; y = Identity z"));
    assert_ne!(draw("y = RandomUniformLike x seed=1.0"), draw("y = RandomUniformLike x seed=2.0"));
    assert_ne!(draw("y = RandomUniformLike x"), draw("z = RandomUniformLike x; y = Identity z"));
}

#[test]
fn the_first_form_of_mean_variance_normalization_has_two_flags() {
    let graph = TestGraph::default().nodes("y = MeanVarianceNormalization x across_channels=1 normalize_variance=0");
    let centered = on(floats(&[1, 2, 1, 2], &[1.0, 2.0, 4.0, 9.0]), graph, 8).unwrap();
    assert_eq!(centered, floats(&[1, 2, 1, 2], &[-3.0, -2.0, 0.0, 5.0]));
}
