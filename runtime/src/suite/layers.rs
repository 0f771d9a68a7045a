//! Matmuls, convolutions and pools, at sizes on both sides of usual tiles and with all kinds of epilogue.

use ferrule_graph::{DType, PoolOp, Result, Tensor, Var, Window};

use super::Run;
use super::case::Case;

pub(super) fn matmuls(run: &mut Run<'_>) {
    let sizes = [
        [1, 1, 1],
        [1, 300, 130],
        [2, 17, 1],
        [3, 0, 5],
        [0, 4, 5],
        [5, 7, 3],
        [7, 33, 17],
        [13, 64, 63],
        [31, 129, 65],
        [64, 32, 128],
        [129, 35, 97],
        [49, 2100, 40],
        [600, 20, 9],
    ];
    for [m, k, n] in sizes {
        run.case(format!("{m}×{k}×{n}"), |case| {
            let a = case.floats(&[m, k])?;
            case.output(a.matmul(case.floats(&[k, n])?))?;
            case.output((a.matmul(case.weights(&[n, k])?.transpose(0, 1)?)? + case.weights(&[n]))?.relu())
        });
    }
    let batches: [(&[usize], &[usize]); 6] = [
        (&[3, 9, 20], &[3, 20, 18]),
        (&[2, 3, 9, 20], &[20, 18]),
        (&[9, 20], &[4, 20, 18]),
        (&[2, 1, 9, 20], &[3, 20, 18]),
        (&[20], &[2, 20, 18]),
        (&[500, 2, 3], &[500, 3, 2]),
    ];
    for (a, b) in batches {
        run.case(format!("{a:?} by {b:?}"), |case| {
            case.output(case.floats(a)?.matmul(case.floats(b)?))?;
            case.output(case.floats(a)?.matmul(case.weights(b)?))?;
            case.output(case.weights(a)?.matmul(case.floats(b)?))
        });
    }
    run.case("strided operands", |case| {
        let a = case.floats(&[40, 23])?.transpose(0, 1)?.slice(1, 1, 19, 2)?;
        case.output(a.matmul(case.floats(&[19, 50])?.flip(0)?.slice(1, 3, 35, 1)?))
    });
    for dtype in [DType::F64, DType::F16, DType::BF16, DType::I64, DType::I32, DType::U8] {
        run.case(format!("a matmul of {dtype}"), |case| {
            let product = case.input(dtype, &[2, 7, 45])?.matmul(case.input(dtype, &[45, 19])?)?;
            case.output(product + case.input(dtype, &[19]))
        });
    }
    epilogues(run, "MatMul", |case| case.floats(&[2, 3, 25, 24])?.matmul(case.weights(&[24, 70])?));
}

/// Follows an operation of rank 4 with operands along each axis, long chains, other types and several outputs.
fn epilogues(run: &mut Run<'_>, name: &str, operation: impl Fn(&Case) -> Result<Var<'_>>) {
    let shape =
        |y: Var<'_>| -> Vec<usize> { y.shape().iter().map(|size| size.known().unwrap_or(0) as usize).collect() };
    for axis in 0..4 {
        run.case(format!("{name} with an operand along axis {axis}"), |case| {
            let y = operation(case)?;
            let mut along = [1; 4];
            along[axis] = shape(y)[axis];
            case.output((case.floats(&along)? - (y * case.weights(&along))?)?.clamp(-1.5, 2.0))
        });
    }
    run.case(format!("{name} with a residual"), |case| {
        let y = operation(case)?;
        case.output(((y + case.floats(&shape(y)))? + operation(case))?.relu())
    });
    run.case(format!("{name} with a transposed residual"), |case| {
        let y = operation(case)?;
        let reversed: Vec<usize> = shape(y).into_iter().rev().collect();
        case.output((y + case.floats(&reversed)?.permute(&[3, 2, 1, 0]))?.gelu())
    });
    run.case(format!("{name} with several outputs"), |case| {
        let y = operation(case)?;
        let mask = case.input(DType::Bool, &shape(y)[2..])?;
        case.output(mask.select(y.silu()?, 0.25))?;
        case.output(y.cast(DType::F16))?;
        case.output(Ok(y))
    });
}

/// Batch, input and output channels, groups, the image's size and the windows.
type Convolution<'a> = (usize, usize, usize, usize, &'a [usize], &'a [Window]);

pub(super) fn convolutions(run: &mut Run<'_>) {
    let same = |size: usize| Window::new(size).padded(size / 2, size / 2);
    let square = |window: Window| [window.clone(), window];
    let lopsided = [Window::new(2).strided(3).padded(0, 2), Window::new(3).dilated(2).padded(4, 1)];
    run.case("outliers and zeros that must stay in their windows", |case| {
        case.judge_each_element(10.0);
        for windows in [square(same(3)), [Window::new(1), Window::new(7).dilated(2).padded(12, 0)]] {
            let factor = |i: usize| match (i / 27 % 26, i % 27) {
                (3, 5) if i < 27 * 26 => f64::NAN,
                (25, 26) if i < 27 * 26 => f64::INFINITY,
                (9..=16, 10..) => 0.0,
                _ => 1.0,
            };
            let x =
                (case.floats(&[2, 32, 26, 27])? * case.feed(Tensor::from_fn(DType::F32, [32, 26, 27], factor)?)?)?;
            let y = x.conv(case.weights(&[40, 32, windows[0].size, windows[1].size])?, &windows, 1)?;
            case.output(Ok(y))?;
            case.output(y.abs()?.greater(0))?;
        }
        Ok(())
    });
    let problems: [Convolution<'_>; 20] = [
        (1, 1, 1, 1, &[1, 1], &square(same(1))),
        (2, 24, 70, 1, &[7, 9], &square(same(1))),
        (1, 32, 48, 1, &[9, 8], &square(same(1).strided(2))),
        (1, 4, 6, 1, &[3, 3], &square(Window::new(1).padded(1, 2))),
        (1, 1, 64, 1, &[19, 23], &square(same(5))),
        (2, 3, 20, 1, &[21, 18], &square(same(7).strided(2))),
        (1, 32, 9, 1, &[14, 31], &square(same(3))),
        (2, 33, 65, 1, &[13, 10], &square(same(3))),
        (1, 64, 32, 1, &[30, 29], &square(Window::new(3).padded(0, 2))),
        (1, 160, 80, 1, &[7, 7], &square(same(3))),
        (1, 16, 16, 1, &[15, 16], &square(same(3).strided(2))),
        (1, 3, 40, 1, &[16, 24], &square(Window::new(8).strided(8))),
        (2, 6, 10, 2, &[11, 12], &lopsided),
        (1, 64, 96, 4, &[6, 7], &square(same(3))),
        (2, 37, 37, 37, &[9, 14], &square(same(3))),
        (1, 32, 32, 32, &[12, 11], &square(same(5).strided(2))),
        (1, 5, 15, 5, &[8, 8], &lopsided),
        (2, 12, 18, 1, &[50], &[same(5).dilated(3)]),
        (1, 3, 4, 1, &[4, 5, 6], &[same(3), Window::new(2), same(3).strided(2)]),
        (0, 3, 4, 1, &[5, 5], &square(same(3))),
    ];
    for (batch, channels, out_channels, groups, image, windows) in problems {
        let taps: Vec<usize> = windows.iter().map(|window| window.size).collect();
        run.case(format!("{batch}×{channels}×{image:?} to {out_channels} in {groups} groups by {taps:?}"), |case| {
            let x = case.floats(&[&[batch, channels], image].concat())?;
            let weights = case.weights(&[&[out_channels, channels / groups], &taps[..]].concat())?;
            let bias = case.weights(&[vec![out_channels], vec![1; taps.len()]].concat())?;
            case.output((x.conv(weights, windows, groups)? + bias)?.relu())
        });
    }
    for (dtype, groups) in [(DType::F32, 1), (DType::F32, 6), (DType::F16, 2), (DType::F64, 1), (DType::I32, 3)] {
        run.case(format!("{dtype} weights that are an input, in {groups} groups"), |case| {
            let weights = case.input(dtype, &[6, 6 / groups, 3, 3])?.flip(3)?;
            case.output(case.input(dtype, &[2, 6, 7, 8])?.conv(weights, &square(same(3)), groups))
        });
    }
    for (groups, size) in [(1, 1), (1, 3), (32, 3)] {
        epilogues(run, &format!("Conv by {size} in {groups} groups"), |case| {
            let weights = (case.weights(&[32, 32 / groups, size, size])? * 0.2)?;
            case.floats(&[2, 32, 13, 14])?.conv(weights, &square(same(size)), groups)
        });
    }
}

pub(super) fn pools(run: &mut Run<'_>) {
    let problems: [(&[usize], &[Window]); 5] = [
        (&[2, 64, 13, 12], &[Window::new(3).strided(2).padded(1, 1), Window::new(3).strided(2).padded(1, 1)]),
        (&[1, 3, 9, 20], &[Window::new(2).dilated(2), Window::new(4).strided(3).padded(2, 3)]),
        (&[1, 19, 7, 7], &[Window::new(7), Window::new(7)]),
        (&[2, 5, 30], &[Window::new(2).padded(0, 3)]),
        (&[1, 2, 4, 5, 6], &[Window::new(2), Window::new(3).padded(1, 1), Window::new(2).strided(2)]),
    ];
    for op in [PoolOp::Max, PoolOp::Sum] {
        for (shape, windows) in problems {
            run.case(format!("{op:?} of {shape:?}"), |case| case.output(case.floats(shape)?.pool(op, windows)? * 0.5));
        }
        for dtype in [DType::F16, DType::U8] {
            run.case(format!("{op:?} of {dtype}"), |case| {
                case.output(case.input(dtype, problems[1].0)?.pool(op, problems[1].1))
            });
        }
    }
}
