//! Work that a schedule moves: into a kernel's input, into its weights, and into the buffer that it goes to.

use ferrule_graph::{DType, PoolOp, Result, Size, Var, Window, shape};

use super::Run;
use super::case::Case;

type Operation = for<'g> fn(&'g Case, Var<'g>) -> Result<Var<'g>>;

const SHAPE: [usize; 4] = [2, 16, 13, 16];

fn convolution<'g>(case: &'g Case, x: Var<'g>, size: usize, groups: usize) -> Result<Var<'g>> {
    let window = Window::new(size).padded(size / 2, size / 2);
    x.conv((case.weights(&[16, 16 / groups, size, size])? * 0.2)?, &[window.clone(), window], groups)
}

pub(super) fn fusions(run: &mut Run<'_>) {
    // Each keeps the shape.
    let operations: [(&str, Operation); 6] = [
        ("MatMul", |case, x| x.matmul(case.weights(&[16, 16])?)),
        ("Conv by 1", |case, x| convolution(case, x, 1, 1)),
        ("Conv by 3", |case, x| convolution(case, x, 3, 1)),
        ("Conv in groups", |case, x| convolution(case, x, 5, 2)),
        ("Conv by channel", |case, x| convolution(case, x, 3, 16)),
        ("Pool", |_, x| x.pool(PoolOp::Max, &[Window::new(2).padded(0, 1), Window::new(1)])),
    ];
    for (name, operation) in operations {
        run.case(format!("{name} after cheap maps"), |case| {
            let shifted = (case.input(DType::U8, &SHAPE)?.cast(DType::F32)? * 0.01)? - case.weights(&[16, 1, 1]);
            case.output(operation(case, shifted?.relu()?))?;
            case.output(operation(case, (case.floats(&SHAPE)?.transpose(1, 3)? + 1.0)?))
        });
        run.case(format!("{name} before constant scales"), |case| {
            // A shift may cancel a matmul, whose errors are those of numbers near 1.
            case.judge_each_element(1.0);
            for along in [&[16, 1, 1][..], &[16], &[13, 1], &[]] {
                let centered = (operation(case, case.floats(&SHAPE)?)? - case.weights(along))?;
                let scaled = ((centered / (case.weights(along)? + 2.0))? * case.weights(along))?;
                case.output((scaled + case.weights(along))?.relu())?;
            }
            Ok(())
        });
        run.case(format!("{name} into a concatenation and a padding"), |case| {
            let x = case.floats(&SHAPE)?;
            for axis in [1, 3] {
                let parts = [operation(case, x)?.relu()?, x.slice(axis, 1, 3, 1)?, operation(case, x.abs()?)?];
                case.output(case.g.concat(&parts, axis))?;
            }
            let padding = [(0, 0), (1, 0), (2, 1), (0, 3)].map(|(before, after)| (Size::from(before), after.into()));
            case.output(operation(case, x.tanh()?)?.pad(&padding, 0.5))
        });
    }
    run.case("matmuls of one value", |case| {
        let x = case.drawn(DType::F32, &shape![case.varying("batch", [2, 1]), 9, 40])?;
        case.output(x.matmul(case.weights(&[40, 17])?)? + case.weights(&[17]))?;
        case.output(x.matmul(case.weights(&[40, 32])?))?;
        case.output((x.matmul(case.weights(&[40, 6])?)? + case.weights(&[6]))?.gelu())?;
        let transposed = || x.matmul(case.weights(&[24, 40])?.transpose(0, 1)?);
        case.output(transposed()?.silu()? * transposed())
    });
    run.case("each candidate of a matmul", |case| {
        case.try_each_candidate();
        let product = case.floats(&[37, 200])?.relu()?.matmul(case.weights(&[200, 44])?)?;
        case.output((product + case.floats(&[37, 44]))?.gelu())
    });
}
