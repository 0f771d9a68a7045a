use crate::{
    BlockOrder, Builder, DType, Interpolation, PadMode, Resampling, Result, Size, Tensor, Var, Window, interpret,
};

/// Small whole numbers in no order, with which all arithmetic here is exact.
fn numbers(shape: &[usize]) -> Tensor {
    Tensor::from_fn(DType::F32, shape, |i| (i * i % 11) as f64 - 5.0).unwrap()
}

/// The result of `layer` on an input whose last axis has a symbolic size.
fn apply(x: &Tensor, layer: impl for<'g> Fn(Var<'g>) -> Result<Var<'g>>) -> Tensor {
    let g = Builder::new();
    let mut shape: Vec<Size> = x.shape().iter().map(Size::from).collect();
    *shape.last_mut().unwrap() = g.symbol("n");
    g.output("y", layer(g.input("x", x.dtype(), shape).unwrap()).unwrap()).unwrap();
    interpret(&g.finish(), std::slice::from_ref(x)).unwrap().remove(0)
}

fn values(tensor: &Tensor) -> Vec<f32> {
    tensor.to_vec().unwrap()
}

/// The defining property: `⟨conv(x), y⟩ = ⟨x, conv_transpose(y)⟩`.
#[test]
fn a_transposed_convolution_is_the_adjoint() {
    let dot = |a: &Tensor, b: &Tensor| values(a).iter().zip(values(b)).map(|(a, b)| a * b).sum::<f32>();
    for (size, stride, dilation, pad) in [(2, 2, 1, 0), (3, 2, 1, 1), (3, 1, 2, 2), (1, 3, 1, 0), (4, 3, 2, 1)] {
        let window = Window::new(size).strided(stride).dilated(dilation).padded(pad, 0);
        let len = 4 * stride + (size - 1) * dilation + 1 - pad as usize;
        let x = numbers(&[1, 4, len]);
        let y = numbers(&[1, 6, 5]);
        let weights = numbers(&[6, 2, size]);
        let windows = [window];
        let forward = apply(&x, |x| x.conv(x.builder().constant(weights.clone()), &windows, 2));
        let backward = apply(&y, |y| y.conv_transpose(y.builder().constant(weights.clone()), &windows, 2));
        assert_eq!(backward.shape(), x.shape());
        assert_eq!(dot(&forward, &y), dot(&x, &backward), "{windows:?}");
    }
}

#[test]
fn borders_continue_beyond_a_whole_period() {
    let cases = [
        (PadMode::Edge, [1, 1, 1, 1, 1, 2, 3, 3]),
        (PadMode::Reflect, [1, 2, 3, 2, 1, 2, 3, 2]),
        (PadMode::Symmetric, [3, 3, 2, 1, 1, 2, 3, 3]),
        (PadMode::Wrap, [3, 1, 2, 3, 1, 2, 3, 1]),
    ];
    for (border, expected) in cases {
        let extended = apply(&Tensor::vector(vec![1, 2, 3]), |x| x.pad_with(&[(4.into(), 1.into())], border));
        assert_eq!(extended, Tensor::vector(expected.to_vec()), "{border:?}");
    }
}

#[test]
fn an_average_counts_only_the_padding_that_it_is_told_to() {
    let x = Tensor::new([1, 1, 3], vec![3f32, 9.0, 6.0]).unwrap();
    let average =
        |before: i64| apply(&x, |x| x.average_pool(&[Window::new(3).padded(1, 1)], &[(before.into(), 0.into())]));
    assert_eq!(values(&average(0)), [6.0, 6.0, 7.5]);
    assert_eq!(values(&average(1)), [4.0, 6.0, 7.5]);
}

#[test]
fn scaling_keeps_the_outer_edges() {
    let doubled = |interpolation| {
        let double = |size: Size| Resampling::scaling(&size, &(&size * 2));
        apply(&Tensor::vector(vec![0f32, 4.0]), |x| x.resample(0, &double(x.size(0)?), interpolation))
    };
    assert_eq!(values(&doubled(Interpolation::Linear)), [0.0, 1.0, 3.0, 4.0]);
    assert_eq!(values(&doubled(Interpolation::Floor)), [0.0, 0.0, 0.0, 4.0]);
}

#[test]
fn blocks_go_there_and_back() {
    let x = numbers(&[1, 8, 2, 3]);
    for order in [BlockOrder::ChannelsFirst, BlockOrder::BlocksFirst] {
        assert_eq!(*apply(&x, |x| x.depth_to_space(2, order)).shape(), [1, 2, 4, 6]);
        assert_eq!(apply(&x, |x| x.depth_to_space(2, order)?.space_to_depth(2, order)), x);
    }
}

#[test]
fn an_einsum_equals_its_spelling_in_products() {
    let x = numbers(&[2, 3, 3]);
    let einsum = |equation: &str| apply(&x, |x| x.builder().einsum(equation, &vec![x; equation.split(',').count()]));
    assert_eq!(einsum("bij,bkj->bik"), apply(&x, |x| x.matmul(x.transpose(1, 2)?)));
    assert_eq!(einsum("...ij,...jk,...kl"), apply(&x, |x| x.matmul(x)?.matmul(x)));
    assert_eq!(einsum("bij,bij->j"), apply(&x, |x| (x * x)?.sum(&[0, 1])));
    assert_eq!(values(&einsum("bii")), [-5.0 + 0.0 + 4.0, -1.0 - 1.0 - 2.0]);
}

#[test]
fn shared_heads_equal_repeated_ones() {
    let attend = |times: i64| {
        apply(&numbers(&[1, 4, 3, 2]), |queries| {
            let keys = queries.slice(1, 1, 2, 1)?.repeat_interleave(1, times)?;
            queries.attention(keys, keys, 0.25, None)
        })
    };
    assert_eq!(attend(1), attend(2));
}
