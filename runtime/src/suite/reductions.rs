//! Operations along axes.

use ferrule_graph::{BinaryOp, DType, ReduceOp, Result, Tensor};

use super::Run;

pub(super) fn reductions(run: &mut Run<'_>) {
    use ReduceOp::*;
    let problems: [(&[usize], &[i64]); 9] = [
        (&[1], &[0]),
        (&[7, 33], &[1]),
        (&[33, 7], &[0]),
        (&[700, 3], &[1]),
        (&[2, 49, 130], &[1]),
        (&[3, 5, 7, 11], &[0, 2]),
        (&[3, 5, 7, 11], &[1, 3]),
        (&[100_003], &[0]),
        (&[3, 0, 2], &[1]),
    ];
    for (shape, axes) in problems {
        run.case(format!("{shape:?} along {axes:?}"), |case| {
            let x = case.floats(shape)?;
            case.output((x + 1.0)?.reduce(Mean, axes))?;
            case.output(x.reduce(Max, axes))?;
            if axes.len() == 1 && !shape.contains(&0) { case.output(x.reduce(ArgMin, axes)) } else { Ok(()) }
        });
    }
    for op in [Sum, Product, Min, Max, ArgMin, ArgMax] {
        let dtypes = [DType::F32, DType::F64, DType::F16, DType::I64, DType::I8, DType::U32, DType::Bool];
        for dtype in dtypes.into_iter().filter(|&dtype| dtype != DType::Bool || matches!(op, Min | Max)) {
            run.case(format!("{op:?} of {dtype}"), |case| case.output(case.input(dtype, &[5, 9, 4])?.reduce(op, &[1])));
        }
        run.case(format!("{op:?} with ties, infinities and NaN"), |case| {
            case.output(case.feed(awkward_rows()?)?.reduce(op, &[1]))
        });
    }
    run.case("a prologue over strided operands", |case| {
        let a = case.floats(&[6, 40, 9])?.permute(&[2, 0, 1])?;
        let b = case.floats(&[6, 1])?;
        case.output((a - b)?.pow(2)?.sum(&[0, 2]))
    });
}

/// Rows with repeated values; some also hold infinities or NaN.
pub(super) fn awkward_rows() -> Result<Tensor> {
    Ok(Tensor::from_fn(DType::F32, [5, 70], |i| match (i / 70, i % 70) {
        (1, 20 | 66) => f64::NAN,
        (2, 3) => f64::INFINITY,
        (3, _) | (4, 0..40) => f64::NEG_INFINITY,
        (_, column) => [0.5, 1.0, -1.0, 2.0, 1.0][column % 5],
    })?)
}

pub(super) fn rows(run: &mut Run<'_>) {
    for shape in [[3, 1], [5, 15], [2, 16], [130, 33], [4, 384], [2, 5003], [0, 4]] {
        run.case(format!("softmax and norms of {shape:?}"), |case| {
            let x = (case.floats(&shape)? * 4.0)?;
            case.output((x + 100.0)?.softmax(1))?;
            case.output(((x + 3.0)?.layer_norm(1, 1e-5)? * case.weights(&shape[1..])?)? + case.weights(&shape[1..]))?;
            case.output(x.rms_norm(1, 1e-6))
        });
    }
    for dtype in [DType::F32, DType::F16, DType::F64] {
        run.case(format!("softmax and norms of {dtype} along inner axes"), |case| {
            let x = case.input(dtype, &[3, 21, 5])?;
            case.output(x.softmax(1))?;
            case.output((x * 1000.0)?.layer_norm(0, 1e-5))
        });
    }
    run.case("softmax with infinities and NaN", |case| case.output(case.feed(awkward_rows()?)?.softmax(1)));

    let ops = [BinaryOp::Add, BinaryOp::Mul, BinaryOp::Min, BinaryOp::Max, BinaryOp::Add];
    for (op, dtype) in ops.into_iter().zip([DType::F32, DType::I32, DType::F16, DType::U8, DType::I64]) {
        run.case(format!("scan with {op:?}, and sort, of {dtype}"), |case| {
            let x = case.input(dtype, &[3, 300, 2])?;
            case.output(x.scan(op, 1))?;
            case.output(x.argsort(1, op == BinaryOp::Add))
        });
    }
    for descending in [false, true] {
        run.case("sort with ties and NaN", |case| case.output(case.feed(awkward_rows()?)?.argsort(1, descending)));
    }
}
