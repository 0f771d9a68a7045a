//! A property: any graph gives the interpreter's results, for each candidate and as its sizes change.
//!
//! The graphs mix views, shared values, types and every kind of kernel in ways that nobody planned. The seed is
//! fixed; `PROPTEST_CASES` asks for more of them.

use ferrule_graph::{BinaryOp, DType, PoolOp, ReduceOp, Result, Size, UnaryOp, Var, Window};
use proptest::collection::vec;
use proptest::prelude::any;
use proptest::test_runner::{Config, RngSeed, TestCaseError, TestRunner};

use super::Run;
use super::case::Case;

const GRAPHS: u32 = 24;
const SIZES: [usize; 7] = [1, 2, 3, 4, 5, 8, 17];

pub(super) fn random_graphs(run: &mut Run<'_>) {
    let usual = Config::default();
    let cases = if std::env::var_os("PROPTEST_CASES").is_some() { usual.cases } else { GRAPHS };
    let config =
        Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, max_shrink_iters: 60, ..usual };
    // Each step has a seed of its own, so that a failing graph shrinks by losing steps.
    let outcome = TestRunner::new(config).run(&(any::<u64>(), vec(any::<u64>(), 2..16)), |(start, steps)| {
        run.suite.check_case(|case| graph(case, start, &steps)).map_err(TestCaseError::fail)
    });
    run.record("a random graph", outcome.map_err(|error| error.to_string()));
}

fn graph(case: &Case, start: u64, steps: &[u64]) -> Result<()> {
    let random = &case.random;
    random.seed(start);
    // Values stay near 1 in size, and so do the rounding errors of those that cancel.
    case.judge_each_element(2.0);
    case.try_each_candidate();
    let size = |name: &str| match (random.below(3), [random.pick(&SIZES), random.pick(&SIZES)]) {
        (0, values) => case.varying(name, values),
        (_, [fixed, _]) => fixed.into(),
    };
    let mut values = vec![case.drawn(DType::F32, &["a", "b", "c", "d"].map(size))?];
    for &seed in steps {
        random.seed(seed);
        let recent = values[values.len().saturating_sub(1 + random.below(2))];
        values.push(step(case, recent, &values)?);
    }
    for &output in values[values.len() - 2..].iter() {
        case.output(Ok(output))?;
    }
    case.output(random.pick(&values).cast(random.pick(&[DType::F32, DType::F16])))
}

/// One more value of rank 4, made from `x`.
fn step<'g>(case: &'g Case, x: Var<'g>, earlier: &[Var<'g>]) -> Result<Var<'g>> {
    let random = &case.random;
    let shape = x.shape();
    let axis = random.below(4);
    let width = random.pick(&[1, 3, 8, 20]);
    let along = axis as i64;
    let len = &shape[axis];
    let known = |axis: usize| shape[axis].known().map(|size| size as usize);
    let binary = random.pick(&[BinaryOp::Add, BinaryOp::Sub, BinaryOp::Mul, BinaryOp::Max]);
    let operand = |dtype: DType| {
        let kept = |size: &Size| if case.can_draw(size) && random.below(2) == 0 { size.clone() } else { Size::ONE };
        case.drawn(dtype, &shape.iter().map(kept).collect::<Vec<_>>())
    };
    let project = |depth: usize| x.matmul((case.weights(&[depth, width])? / (depth as f64).sqrt())?);
    match (random.below(22), known(1), known(3)) {
        (0 | 1, ..) => x.unary(random.pick(&[UnaryOp::Tanh, UnaryOp::Abs, UnaryOp::Sigmoid, UnaryOp::Gelu])),
        (2 | 3, ..) => {
            let alike: Vec<Var<'_>> = earlier.iter().copied().filter(|other| other.shape() == shape).collect();
            x.binary(binary, random.pick(&alike))
        }
        (4, ..) => x.binary(binary, operand(DType::F32)),
        // A rounding of a computed value could tip either way, so narrow types come from inputs.
        (5, ..) => x.binary(binary, operand(random.pick(&[DType::F16, DType::BF16, DType::F64]))?.cast(DType::F32)),
        (6, ..) => {
            let dtype = random.pick(&[DType::I8, DType::U8, DType::I32, DType::I64]);
            let integers = operand(dtype)?.binary(binary, operand(dtype))?.and(7)?;
            integers.less(3)?.select(x, integers.cast(DType::F32)? / 7.0)
        }
        (7, ..) => operand(DType::Bool)?.select(x.cast(DType::F64)?.tanh()?, 0.5)?.cast(DType::F32),
        (8, ..) => x.transpose(along, random.below(4) as i64),
        (9, ..) => {
            let next = |step: usize| shape[(axis + step) % 4].clone();
            x.reshape([next(0), Size::ONE, next(1) * next(2), next(3)])
        }
        (10, ..) => x.flip(along)?.slice(along, 0, len.div_ceil(2), 2),
        (11, ..) => case.g.concat(&[x, x.relu()?.slice(along, 0, 1, 1)?], along),
        (12, ..) => x.pad(&[0, 1, 2, 3].map(|own| (Size::from(usize::from(own == axis)), Size::ZERO)), 0.5),
        (13, ..) => x - x.reduce(random.pick(&[ReduceOp::Mean, ReduceOp::Max]), &[along]),
        (14, _, Some(depth)) => project(depth)? * case.weights(&[width]),
        (15, _, Some(depth)) => project(depth)?.silu()? * project(depth),
        (16, Some(channels), _) => {
            let window = Window::new(3).padded(1, 1);
            let weights = (case.weights(&[width, channels, 3, 3])? / (9.0 * channels as f64).sqrt())?;
            x.conv(weights, &[window.clone(), window.strided(random.pick(&[1, 2]))], 1)
        }
        (17, ..) => x.pool(PoolOp::Max, &[Window::new(2).padded(0, 1), Window::new(1)]),
        (18, _, Some(depth)) => x.attention(x.tanh()?, x, (depth as f64).recip(), None),
        _ if width < 8 => x.softmax(along),
        _ => x.layer_norm(along, 0.5),
    }
}
