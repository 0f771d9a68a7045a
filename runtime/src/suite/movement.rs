//! Operations that move elements.

use ferrule_graph::{BinaryOp, DType, Size, Tensor};

use super::Run;

/// One type of each width.
const WIDTHS: [DType; 5] = [DType::F32, DType::I64, DType::F16, DType::U8, DType::Bool];

pub(super) fn views(run: &mut Run<'_>) {
    for dtype in WIDTHS {
        run.case(format!("views of {dtype}"), |case| {
            let x = case.input(dtype, &[3, 5, 7, 2])?;
            case.output(x.permute(&[2, 0, 3, 1]))?;
            case.output(x.flip(2)?.slice(1, 1, 2, 3)?.reshape([6, -1]))?;
            case.output(x.slice(3, 1, 1, 1)?.broadcast_to([2, 3, 5, 7, 3]))?;
            case.output(x.slice(0, 1, 0, 1))
        });
        run.case(format!("padding and joining {dtype}"), |case| {
            let a = case.input(dtype, &[3, 5, 7])?;
            let b = case.input(dtype, &[7, 1, 3])?.transpose(0, 2)?;
            let padding = [(0, 1), (2, 0), (1, 3)].map(|(before, after)| (Size::from(before), Size::from(after)));
            case.output(a.pad(&padding, 1))?;
            case.output(case.g.concat(&[a, b, case.input(dtype, &[3, 0, 7])?, a], 1))
        });
    }
    for shape in [[1, 3, 50, 41], [2, 64, 9, 9], [1, 37, 33, 35]] {
        run.case(format!("transposing {shape:?}"), |case| {
            case.output(case.floats(&shape)?.permute(&[0, 2, 3, 1]))?;
            case.output(case.floats(&shape)?.permute(&[0, 3, 1, 2]))
        });
    }
    run.case("outputs that nothing computes", |case| {
        let x = case.floats(&[2, 3])?;
        let weights = case.weights(&[70, 80])?;
        let y = x.exp()?;
        let outputs = [x, x.reshape([6])?, weights, weights.transpose(0, 1)?, y, y, y.slice(0, 0, 1, 1)?];
        outputs.into_iter().try_for_each(|output| case.output(Ok(output)))
    });
}

pub(super) fn indexing(run: &mut Run<'_>) {
    for (dtype, axis) in WIDTHS.into_iter().zip([0, 1, 2, 2, 0]).chain([(DType::F32, 2)]) {
        run.case(format!("gather and scatter of {dtype} along axis {axis}"), |case| {
            let data = case.input(dtype, &[5, 5, 5])?;
            let indices = case.feed(Tensor::new([2, 3], vec![4i64, 0, -1, 2, -5, 2])?)?;
            case.output(data.gather(axis, indices))?;
            let indices = indices.reshape([6])?.cast(DType::I32)?;
            let mut shape = [5; 3];
            shape[axis as usize] = 6;
            case.output(data.scatter(axis, indices, case.input(dtype, &shape)?, None))
        });
    }
    for (op, dtype) in [BinaryOp::Add, BinaryOp::Mul, BinaryOp::Min, BinaryOp::Max].into_iter().zip(WIDTHS) {
        run.case(format!("scatter of {dtype} with {op:?}"), |case| {
            let indices = case.feed(Tensor::from_fn(DType::I64, [300], |_| case.random.below(11) as i64)?)?;
            case.output(case.input(dtype, &[11, 3])?.scatter(0, indices, case.input(dtype, &[300, 3])?, Some(op)))
        });
    }
    run.case("rows of a table", |case| {
        let ids = case.feed(Tensor::from_fn(DType::I64, [3, 70], |_| case.random.below(200) as i64)?)?;
        case.output(case.weights(&[200, 384])?.gather(0, ids))?;
        case.output(case.floats(&[9, 200])?.transpose(0, 1)?.gather(0, ids.transpose(0, 1)?))?;
        case.output(case.floats(&[4, 2])?.gather(0, case.input(DType::I64, &[0])?))
    });
}
