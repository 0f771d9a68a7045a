//! Each pass finds its formula in the forms that exporters write, leaves look-alikes alone, and changes no result.

use std::f64::consts::{FRAC_1_SQRT_2, SQRT_2};

use ferrule_graph::{Builder, DType, Graph, Op, Result, Size, Tensor, Var, Window, interpret};

use super::{CANONICAL, PREPARING};

type Formula = for<'g> fn(&'g Builder, Var<'g>) -> Result<Var<'g>>;

fn noise(shape: &[usize], seed: usize) -> Tensor {
    Tensor::from_fn(DType::F32, shape, |i| ((i * i + 31 * seed) as f64).sin()).unwrap()
}

fn weights<'g>(g: &'g Builder, shape: &[usize], seed: usize) -> Var<'g> {
    g.constant(noise(shape, seed))
}

/// The formula of a `[2, 4, 4, 4]` input after all passes, which must keep its value.
#[track_caller]
fn optimised(formula: Formula) -> Graph {
    let g = Builder::new();
    g.output("y", formula(&g, g.input("x", DType::F32, [2, 4, 4, 4]).unwrap()).unwrap()).unwrap();
    let before = g.finish();
    let after = CANONICAL.iter().chain(PREPARING).fold(before.clone(), |graph, pass| (pass.run)(&graph).unwrap());
    assert_same_result(&before, &after);
    after
}

#[track_caller]
fn assert_same_result(before: &Graph, after: &Graph) {
    let x = [noise(&[2, 4, 4, 4], 0)];
    let [expected, got] = [before, after].map(|graph| interpret(graph, &x).unwrap().remove(0));
    assert_eq!(got.shape(), expected.shape());
    assert!(got.scalars().zip(expected.scalars()).all(|(a, b)| (a.to_f64() - b.to_f64()).abs() < 2e-5), "{after}");
}

/// Asserts how many nodes with this name each formula ends up with.
#[track_caller]
fn assert_each_has(count: usize, name: &str, formulas: &[Formula]) {
    for (position, &formula) in formulas.iter().enumerate() {
        let graph = optimised(formula);
        let found = graph.nodes().filter(|node| node.op().name() == name).count();
        assert_eq!(found, count, "{name} in formula {position}:\n{graph}");
    }
}

fn cubic(x: Var<'_>, factor: f64) -> Result<Var<'_>> {
    (x + x.pow(3)? * factor)? * 0.797_884_56
}

#[test]
fn gelu() {
    assert_each_has(
        1,
        "Gelu",
        &[
            |_, x| (x * ((x / SQRT_2)?.erf()? + 1.0))? * 0.5,
            |_, x| (0.5 * x)? * (1.0 + (x * FRAC_1_SQRT_2)?.erf()?),
            |_, x| x * (((x / SQRT_2)?.erf()? + 1.0)? / 2.0),
        ],
    );
    assert_each_has(
        1,
        "GeluTanh",
        &[
            |_, x| (x * 0.5)? * (cubic(x, 0.044715)?.tanh()? + 1.0),
            |_, x| (x * 0.5)? * (((x * 0.797_884_56)? * (((x * 0.044715)? * x)? + 1.0))?.tanh()? + 1.0),
        ],
    );
    assert_each_has(
        1,
        "Erf",
        &[
            |_, x| (x * ((x / 1.4)?.erf()? + 1.0))? * 0.5,
            |_, x| (x * ((x / SQRT_2)?.erf()? + 1.0))? * 0.6,
            |_, x| (x.flip(0)? * ((x / SQRT_2)?.erf()? + 1.0))? * 0.5,
        ],
    );
    assert_each_has(1, "Tanh", &[|_, x| (x * 0.5)? * (cubic(x, 0.045)?.tanh()? + 1.0)]);
}

/// `x·cos + turn(x)·sin`, where `turn` negates the half that starts at `starts[0]` and joins it to the other.
fn rotated<'g>(g: &'g Builder, x: Var<'g>, axis: i64, starts: [usize; 2]) -> Result<Var<'g>> {
    let [negated, kept] = starts.map(|start| x.slice(axis, start, 2, 1));
    (x * weights(g, &[4, 4], 1))? + g.concat(&[(-negated?)?, kept?], axis)? * weights(g, &[4, 4], 2)
}

#[test]
fn rotary() {
    assert_each_has(
        0,
        "Concat",
        &[
            |g, x| rotated(g, x, 3, [2, 0]),
            |g, x| {
                let [even, odd] = [0, 1].map(|start| x.slice(3, start, 2, 2)?.unsqueeze(4));
                let turned = g.concat(&[(-odd?)?, even?], 4)?.reshape([2, 4, 4, 4])?;
                (weights(g, &[4, 4], 2) * turned)? + x * weights(g, &[4, 4], 1)
            },
        ],
    );
    assert_each_has(
        1,
        "Concat",
        &[|g, x| rotated(g, x, 2, [2, 0]), |g, x| rotated(g, x, 3, [0, 2]), |g, x| rotated(g, x, 3, [1, 0])],
    );
}

fn scores(x: Var<'_>) -> Result<Var<'_>> {
    x.matmul(x.tanh()?.transpose(2, 3)?)
}

/// Two heads, each twice.
fn repeated(x: Var<'_>, axis: i64) -> Result<Var<'_>> {
    x.slice(1, 0, 2, 1)?.unsqueeze(axis)?.broadcast_to([2, 2, 2, 4, 4])?.reshape([2, 4, 4, 4])
}

#[test]
fn attention() {
    assert_each_has(
        1,
        "Attention",
        &[
            |g, x| ((scores(x)? / 2.0)? + weights(g, &[2, 1, 1, 4], 1))?.softmax(-1)?.matmul(x),
            |_, x| (x * 0.7)?.matmul((x.transpose(2, 3)? * 0.6)?)?.softmax(-1)?.matmul(x),
            |g, x| {
                let is_seen = g.iota(4)?.less(g.iota(4)?.unsqueeze(1)?)?;
                let shares = is_seen.select(scores(x)?, f64::NEG_INFINITY)?.softmax(-1)?;
                shares.is_nan()?.select(g.scalar(DType::F32, 0)?, shares)?.matmul(x)
            },
            |g, x| {
                let merged = x.reshape([8, 4, 4])?;
                let masked = merged.matmul(merged)?.reshape([2, 4, 4, 4])? + weights(g, &[2, 1, 4, 4], 1);
                masked?.reshape([8, 4, 4])?.softmax(-1)?.matmul(merged)
            },
            |_, x| spelled_out(x, x.slice(1, 0, 2, 1)?, x.slice(1, 2, 2, 1)?),
            // Heads that repeat in turn, and not in runs.
            |_, x| spelled_out(x, repeated(x, 1)?, repeated(x.tanh()?, 1)?),
        ],
    );
    assert_each_has(
        0,
        "Attention",
        &[
            |_, x| scores(x)?.softmax(-2)?.matmul(x),
            |_, x| x.matmul(scores(x)?.softmax(-1)?),
            |_, x| scores(x)?.reshape([2, 4, 2, 8])?.softmax(-1)?.reshape([2, 4, 4, 4])?.matmul(x),
            |_, x| scores(x)?.softmax(-1)?.transpose(2, 3)?.matmul(x),
            |_, x| scores(x)?.softmax(-1)?.matmul(x)? + scores(x)?.softmax(-1),
        ],
    );
}

/// Attention as an exporter writes it.
fn spelled_out<'g>(queries: Var<'g>, keys: Var<'g>, values: Var<'g>) -> Result<Var<'g>> {
    (queries.grouped_matmul(keys.transpose(-1, -2)?)? * 0.5)?.softmax(-1)?.grouped_matmul(values)
}

#[test]
fn repeated_heads_are_read_once() {
    let graph = optimised(|_, x| spelled_out(x, repeated(x, 2)?, repeated(x.tanh()?, 2)?));
    let attention = graph.nodes().find(|node| matches!(node.op(), Op::Attention { .. })).unwrap();
    assert!(attention.inputs().skip(1).all(|input| input.shape()[1] == 2), "{graph}");
}

fn rows(x: Var<'_>) -> Result<Var<'_>> {
    x.reshape([32, 4])
}

fn convolved<'g>(g: &'g Builder, x: Var<'g>) -> Result<Var<'g>> {
    x.conv(weights(g, &[4, 4, 1, 1], 1), &[Window::new(1), Window::new(1)], 1)
}

#[test]
fn scales() {
    let scales_at_run_time = |formula: Formula| {
        let graph = optimised(formula);
        graph.nodes().any(|node| node.op().name() == "Mul" && Size::product(node.shape()) == 128)
    };
    assert!(!scales_at_run_time(|g, x| (convolved(g, x)? - weights(g, &[4, 1, 1], 2))? * weights(g, &[4, 1, 1], 3)));
    assert!(
        !scales_at_run_time(|g, x| rows(x)?.matmul(weights(g, &[4, 4], 1).transpose(0, 1)?)? * weights(g, &[4], 2))
    );
    assert!(scales_at_run_time(|g, x| convolved(g, x)? * weights(g, &[4], 2)));
    assert!(scales_at_run_time(|g, x| rows(x)?.matmul(weights(g, &[4, 4], 1))? * weights(g, &[32, 1], 2)));
    assert!(scales_at_run_time(|g, x| (convolved(g, x)? * 3.0)? + convolved(g, x)));
}

#[test]
fn siblings() {
    assert_each_has(
        1,
        "MatMul",
        &[
            |g, x| rows(x)?.matmul(weights(g, &[4, 6], 1))?.silu()? * rows(x)?.matmul(weights(g, &[4, 6], 2)),
            |g, x| {
                let biased = |width: usize| rows(x)?.matmul(weights(g, &[4, width], width))? + weights(g, &[width], 9);
                g.concat(&[biased(3)?, rows(x)?.matmul(weights(g, &[4, 2], 1))?, biased(5)?], 1)
            },
        ],
    );
    assert_each_has(
        2,
        "MatMul",
        &[
            |g, x| rows(x)?.matmul(weights(g, &[4, 6], 1))? * rows(x)?.flip(1)?.matmul(weights(g, &[4, 6], 2)),
            |g, x| x.matmul(weights(g, &[4, 4, 6], 1))? * x.matmul(weights(g, &[4, 4, 6], 2)),
        ],
    );
}

/// What a backend's own pass makes of the optimised formula. It must keep the value too.
#[track_caller]
fn prepared(formula: Formula, pass: fn(&Graph) -> Result<Graph>) -> Graph {
    let before = optimised(formula);
    let after = pass(&before).unwrap();
    assert_same_result(&before, &after);
    after
}

fn image<'g>(g: &'g Builder, x: Var<'g>) -> Result<Var<'g>> {
    x.conv(weights(g, &[6, 4, 1, 1], 1), &[Window::new(1), Window::new(1)], 1)
}

#[test]
fn group_norms() {
    let cases: [(Formula, bool); 4] = [
        (
            |g, x| {
                let rows = (image(g, x)?.reshape([2, 3, 32])?.layer_norm(-1, 1e-5)? * weights(g, &[3, 1], 2))?;
                (rows + weights(g, &[2, 1, 1], 3))?.reshape([2, 6, 4, 4])? * weights(g, &[6, 1, 1], 4)
            },
            true,
        ),
        (|g, x| image(g, x)?.reshape([2, 6, 16])?.layer_norm(-1, 1e-5)? * weights(g, &[16], 2), true),
        (|g, x| image(g, x)?.reshape([2, 4, 24])?.layer_norm(-1, 1e-5), false),
        (|_, x| x.reshape([2, 2, 32])?.layer_norm(-1, 1e-5), false),
    ];
    for (formula, is_group_norm) in cases {
        let graph = prepared(formula, super::use_group_norms);
        assert_eq!(graph.nodes().any(|node| node.op().name() == "GroupNorm"), is_group_norm, "{graph}");
    }
}

#[test]
fn narrow_groups_are_merged() {
    let formula: Formula = |g, x| {
        let windows = [Window::new(2), Window::new(1)];
        x.reshape([1, 8, 4, 4])?.conv(weights(g, &[12, 2, 2, 1], 1), &windows, 4)
    };
    let graph = prepared(formula, |graph| super::merge_groups(graph, 7));
    assert!(graph.nodes().any(|node| matches!(node.op(), Op::Conv { groups: 2, .. })), "{graph}");
}

#[test]
fn heads_are_padded() {
    let graph =
        prepared(|_, x| x.matmul(x.transpose(2, 3)?)?.softmax(-1)?.matmul(x), |graph| super::pad_heads(graph, 3));
    assert!(graph.nodes().any(|node| node.op().name() == "Attention" && node.shape()[3] == 6), "{graph}");
}

#[test]
fn attention_takes_biases_of_several_shapes_and_reads_masks_before_their_broadcast() {
    let graph = optimised(|g, x| {
        let scores = (x.matmul(x.transpose(2, 3)?)? + weights(g, &[4, 4, 4], 1))?.reshape([2, 2, 2, 4, 4])?;
        let padding = x.slice(1, 0, 1, 1)?.slice(2, 0, 1, 1)?.unsqueeze(1)?.broadcast_to([2, 1, 1, 4, 4])?;
        (scores + (padding.abs()? * -3.0))?.reshape([2, 4, 4, 4])?.softmax(-1)?.matmul(x)
    });
    let attention = graph.nodes().find(|node| node.op().name() == "Attention").unwrap();
    assert_eq!(attention.input(4).ty().elements(), Some(8), "{graph}");
}
