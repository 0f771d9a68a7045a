//! Sizes at which work is spread over more launches, or over both axes of the grid.

use ferrule_runtime::eval;
use ferrule_runtime::graph::{BinaryOp, DType, ReduceOp, Tensor, UnaryOp};

use super::{ONE_CORE, VULKAN, check, configured, graph_of, noise, stats, with_tiles};
use crate::kernels::gemm_tile::GEMM_TILES;
use crate::shader::THREADS;

#[test]
fn more_workgroups_than_one_axis_holds() {
    let len = 65536 * THREADS + 1;
    let x = Tensor::vector((0..len as u32).collect());
    let doubled = eval(&*VULKAN, [&x], |[x]| x + x).unwrap();
    assert!(doubled.values::<u32>().unwrap().iter().copied().eq((0..len as u32).map(|i| 2 * i)));
}

#[test]
fn a_softmax_of_few_long_rows_is_split() {
    let many_cores = configured(GEMM_TILES, |adapter| adapter.limits.cores = 50);
    for shape in [[1, 151_936], [3, 40_001]] {
        // The scale makes the probabilities large enough for the tolerance to test them.
        check(&many_cores, [noise(&shape)], |[x]| (x * 4.0)?.softmax(-1)? * 1e5);
        assert_eq!(stats(&many_cores, &graph_of(&[noise(&shape)], |[x]| x.softmax(-1))).dispatches, Some(2));
    }
    // The rows are masked in part by either of the usual values, masked wholly, and spoiled by a NaN.
    let len = 40_000;
    let value = |i: usize| match (i / len, i % len) {
        (0, ..39_000) | (2, _) => f64::NEG_INFINITY,
        (1, 5..) => f32::MIN.into(),
        (3, 20_000) => f64::NAN,
        _ => (i % 7) as f64,
    };
    check(&many_cores, [Tensor::from_fn(DType::F32, [4, len], value).unwrap()], |[x]| x.softmax(-1)? * 1e3);
}

#[test]
fn long_rows() {
    check(&VULKAN, [noise(&[2, 300_001])], |[x]| x.abs()?.reduce(ReduceOp::Mean, &[1]));
    check(&VULKAN, [noise(&[9001, 33])], |[x]| x.reduce(ReduceOp::Max, &[0]));
    check(&VULKAN, [noise(&[100_003])], |[x]| x.reduce(ReduceOp::ArgMin, &[0]));
    // Many elements are equal to the greatest.
    let many_cores = configured(GEMM_TILES, |adapter| adapter.limits.cores = 50);
    check(&many_cores, [noise(&[3, 20_011])], |[x]| (x * 500.0)?.unary(UnaryOp::Floor)?.reduce(ReduceOp::ArgMax, &[1]));
    check(&VULKAN, [noise(&[2, 50_000])], |[x]| x.softmax(-1));
}

#[test]
fn a_long_kernel_is_split_over_submissions() {
    let vulkan = with_tiles(&ONE_CORE, |_| {});
    let a = Tensor::from_fn(DType::F32, [1100, 1000], |i| (i / 1000) as f64).unwrap();
    let b = Tensor::scalar(1.0f32);
    let product = eval(&vulkan, [&a, &b], |[a, b]| a.matmul(b.broadcast_to([1000, 1000])?)).unwrap();
    assert!(product.values::<f32>().unwrap().iter().copied().eq((0..1_100_000).map(|i| (i / 1000 * 1000) as f32)));
    assert!(vulkan.context.recordings.lock()[0] > 1);
}

#[test]
fn a_loop_that_the_driver_cuts_short_is_an_error() {
    let count = 70_000;
    let inputs = [Tensor::vector(vec![0i32]), Tensor::vector(vec![0i32; count]), Tensor::vector(vec![1i32; count])];
    match eval(&*VULKAN, inputs.each_ref(), |[data, at, updates]| data.scatter(0, at, updates, Some(BinaryOp::Add))) {
        Ok(total) => assert_eq!(total, Tensor::vector(vec![count as i32])),
        Err(error) => assert!(error.to_string().contains("65,535 loop iterations"), "{error}"),
    }
    check(&VULKAN, [noise(&[3])], |[x]| x + 1.0);
}

#[test]
fn many_rows_for_each_size_of_reduction_group() {
    for len in [3, 14, 45, 130] {
        let x = || [noise(&[131, len])];
        check(&VULKAN, x(), |[x]| x.softmax(-1));
        check(&VULKAN, x(), |[x]| x.sum(&[1]));
        check(&VULKAN, x(), |[x]| x.reduce(ReduceOp::ArgMax, &[1]));
        check(&VULKAN, x(), |[x]| x.scan(BinaryOp::Add, 1));
    }
}

#[test]
fn many_updates_of_few_rows_apply_in_order() {
    let indices = Tensor::from_fn(DType::I32, [3001], |i| (i * i % 7) as i64 - 3).unwrap();
    for combine in [None, Some(BinaryOp::Add)] {
        let inputs = [noise(&[2, 5, 3]), indices.clone(), noise(&[2, 3001, 3])];
        check(&VULKAN, inputs, |[data, indices, updates]| data.scatter(1, indices, updates, combine));
    }
}

#[test]
fn suppression_takes_many_blocks_of_boxes_with_ties() {
    let count = 700;
    let random = noise(&[2, count, 4]);
    let corner = |i: usize| 20.0 * random.at(i - i % 4 + i % 2).to_f64() + if i % 4 < 2 { 0.0 } else { 3.0 };
    let boxes = Tensor::from_fn(DType::F32, random.shape(), corner).unwrap();
    let score = |i: usize| match i % 11 {
        0 => f64::NAN,
        1 => f64::NEG_INFINITY,
        _ => (50.0 * random.at(i).to_f64()).round(),
    };
    let scores = Tensor::from_fn(DType::F32, [2, 2, count], score).unwrap();
    for limit in [150, count] {
        check(&VULKAN, [boxes.clone(), scores.clone()], |[boxes, scores]| {
            boxes.non_max_suppression(scores, boxes.builder().scalar(DType::F32, 0.3)?, limit)
        });
    }
}
