//! Seeded random graphs, which mix views, shared values and every kind of kernel in ways that nobody planned.

use ferrule_graph::{BinaryOp, PoolOp, ReduceOp, Result, Size, UnaryOp, Var, Window};

use super::Run;
use super::case::Case;

const GRAPHS: u64 = 24;
const STEPS: usize = 12;

pub(super) fn random_graphs(run: &mut Run<'_>) {
    for seed in 0..GRAPHS {
        run.case(format!("random graph {seed}"), |case| {
            case.random.seed(seed);
            // Values stay near 1 in size, and so do the rounding errors of those that cancel.
            case.judge_each_element(2.0);
            let shape: Vec<usize> = (0..4).map(|_| case.random.pick(&[1, 2, 3, 4, 5, 8, 17])).collect();
            let mut values = vec![case.floats(&shape)?];
            for _ in 0..STEPS {
                let recent = values[values.len().saturating_sub(1 + case.random.below(2))];
                values.push(step(case, recent, &values)?);
            }
            let outputs = [values[STEPS], values[STEPS - 1], case.random.pick(&values)];
            outputs.into_iter().try_for_each(|output| case.output(Ok(output)))
        });
    }
}

/// One more value of rank 4, made from `x`.
fn step<'g>(case: &'g Case, x: Var<'g>, earlier: &[Var<'g>]) -> Result<Var<'g>> {
    let random = &case.random;
    let shape: Vec<usize> = x.shape().iter().map(|size| size.known().unwrap_or(0) as usize).collect();
    let (axis, width) = (random.below(4), random.pick(&[1, 3, 8, 20]));
    let (along, len) = (axis as i64, shape[axis]);
    let binary = random.pick(&[BinaryOp::Add, BinaryOp::Sub, BinaryOp::Mul, BinaryOp::Max]);
    match random.below(15) {
        0 | 1 => x.unary(random.pick(&[UnaryOp::Tanh, UnaryOp::Abs, UnaryOp::Sigmoid, UnaryOp::Erf])),
        2 | 3 => {
            let alike: Vec<Var<'_>> = earlier.iter().copied().filter(|other| other.shape() == x.shape()).collect();
            x.binary(binary, random.pick(&alike))
        }
        4 => x.binary(binary, case.floats(&shape.iter().map(|&size| random.pick(&[1, size])).collect::<Vec<_>>())),
        5 => x.transpose(along, random.below(4) as i64),
        6 => x.reshape([shape[axis], 1, shape[(axis + 1) % 4] * shape[(axis + 2) % 4], shape[(axis + 3) % 4]]),
        7 => x.flip(along)?.slice(along, len / 3, (len - len / 3).div_ceil(2), 2),
        8 => case.g.concat(&[x, x.relu()?.slice(along, 0, 1, 1)?], along),
        9 => x.pad(&[0, 1, 2, 3].map(|own| (Size::from(usize::from(own == axis)), Size::ZERO)), 0.5),
        10 => x - x.reduce(random.pick(&[ReduceOp::Mean, ReduceOp::Max]), &[along]),
        11 => x.matmul((case.weights(&[shape[3], width])? / (shape[3] as f64).sqrt())?),
        12 => {
            let window = Window::new(3).padded(1, 1);
            let weights = (case.weights(&[width, shape[1], 3, 3])? / (9.0 * shape[1] as f64).sqrt())?;
            x.conv(weights, &[window.clone(), window.strided(random.pick(&[1, 2]))], 1)
        }
        13 => x.pool(PoolOp::Max, &[Window::new(2).padded(0, 1), Window::new(1)]),
        _ if width < 8 => x.softmax(along),
        _ => x.layer_norm(along, 0.5),
    }
}
