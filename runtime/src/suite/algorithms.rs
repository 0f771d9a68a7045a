//! Selection, sampling, small linear algebra and recurrent layers.

use ferrule_graph::{Algorithm, BinaryOp, Cell, DType, PoolOp, Taps, Tensor, Window};

use super::Run;
use super::reductions::awkward_rows;

pub(super) fn algorithms(run: &mut Run<'_>) {
    selection(run);
    sampling(run);
    matrices(run);
    recurrent(run);
}

fn selection(run: &mut Run<'_>) {
    for (shape, k) in
        [([5, 8], 2), ([3, 700], 1), ([2, 5000], 50), ([1, 9001], 512), ([2, 2500], 2500), ([300, 500], 9)]
    {
        for dtype in [DType::F32, DType::I8] {
            run.case(format!("top {k} of {dtype} {shape:?}"), |case| {
                let (values, indices) = case.input(dtype, &shape)?.top_k(1, k, k != 50)?;
                case.output(Ok(values))?;
                case.output(Ok(indices))
            });
        }
    }
    for greatest in [false, true] {
        run.case("top-k with ties and NaN", |case| {
            case.output(Ok(case.feed(awkward_rows()?)?.top_k(1, 5, greatest)?.1))
        });
    }
    for axis in [0, 1] {
        run.case(format!("long scans along axis {axis}"), |case| {
            let x = case.input(DType::I32, &if axis == 0 { [30_011, 2] } else { [2, 30_011] })?;
            case.output(x.scan(BinaryOp::Add, axis))?;
            case.output(x.cast(DType::F32)?.scan(BinaryOp::Max, axis))
        });
        run.case(format!("elements gathered along axis {axis}"), |case| {
            let indices = Tensor::from_fn(DType::I64, [7, 9], |i| (i * i % 22) as i64 - 11)?;
            case.output(case.floats(&[11, 13])?.gather_elements(axis, case.feed(indices)?))
        });
    }
    run.case("the true elements", |case| case.output(case.input(DType::Bool, &[37, 129])?.nonzero()));
    run.case("repeated rows", |case| case.output(case.input(DType::U8, &[500, 2])?.and(7)?.first_occurrence()));
    run.case("non-maximum suppression", |case| {
        let least = case.floats(&[2, 150, 2])?;
        let boxes = case.g.concat(&[least, (least + (case.floats(&[2, 150, 2])?.abs()? + 0.1))?], 2)?;
        let scores = case.floats(&[2, 3, 150])?;
        let scores = scores.greater(0)?.select(scores, f64::NEG_INFINITY)?;
        case.output(boxes.non_max_suppression(scores, case.g.scalar(DType::F32, 0.3)?, 40))
    });
}

fn sampling(run: &mut Run<'_>) {
    for shape in [[3, 40, 1], [1, 40, 21]] {
        for op in [PoolOp::Sum, PoolOp::Max] {
            run.case(format!("{op:?} of samples of {shape:?}"), |case| {
                let taps = |count: usize| -> ferrule_graph::Result<Taps<'_>> {
                    let offsets = Tensor::from_fn(DType::I32, [19, count], |i| (7 * i % 26) as i64 - 1)?;
                    Ok(Taps { offsets: case.feed(offsets)?, weights: case.floats(&[19, count])? })
                };
                case.output(case.floats(&shape)?.interpolate(1, &[taps(2)?, taps(3)?], op))
            });
        }
    }
    run.case("the places of maxima", |case| {
        case.output(
            case.input(DType::I8, &[2, 3, 9, 11])?
                .cast(DType::F32)?
                .max_pool_indices(&[Window::new(3), Window::new(2)]),
        )
    });
    for op in [PoolOp::Sum, PoolOp::Max] {
        run.case(format!("{op:?} of wide windows over three axes"), |case| {
            case.output(case.floats(&[1, 2, 5, 23, 70])?.pool(op, &[2, 13, 41].map(Window::new)))
        });
    }
}

fn matrices(run: &mut Run<'_>) {
    for side in [1, 3, 7] {
        run.case(format!("determinants and inverses of side {side}"), |case| {
            // The large elements lie off the diagonal, so that rows must be exchanged.
            let large =
                Tensor::from_fn(DType::F32, [side, side], |i| 9 * i64::from((i / side + 1) % side == i % side))?;
            let x = (case.floats(&[5, side, side])? + case.g.constant(large))?;
            case.output(x.determinant())?;
            case.output(x.inverse())
        });
    }
}

fn recurrent(run: &mut Run<'_>) {
    for cell in [Cell::Rnn, Cell::Gru, Cell::GruResetAfter, Cell::Lstm] {
        for (batch, hidden) in [(2, 19), (5, 70)] {
            run.case(format!("{cell:?} of {batch} sequences with {hidden} units"), |case| {
                let width = cell.gates() * hidden;
                let inputs = [
                    case.floats(&[2, 6, batch, width])?,
                    (case.weights(&[2, hidden, width])? * 0.2)?,
                    case.weights(&[2, hidden])?,
                    case.floats(&[2, cell.states(), batch, hidden])?,
                    case.floats(&[2, 6, batch])?.greater(-0.6)?,
                ];
                let shape = [2, 6 + cell.states(), batch, hidden];
                case.output(case.g.algorithm(Algorithm::Recurrent(cell), &inputs, DType::F32, shape))
            });
        }
    }
}
