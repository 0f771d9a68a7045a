//! Checks every VJP rule against central finite differences in `f64`.

use std::sync::Arc;

use ferrule_runtime::compiler::passes;
use ferrule_runtime::graph::{
    BinaryOp, Builder, DType, Graph, LoopBody, Operator, PoolOp, ReduceOp, Result, Size, Source, Tensor, UnaryOp, Var,
    Window, interpret, shape,
};
use ferrule_train::{gradients, without_gradient};

/// Distinct values from 0.2 to 1.2 in size, of both signs.
fn noise(shape: &[usize], seed: usize) -> Tensor {
    let value = |i: usize| {
        let unit = ((i + 1) as f64 * 0.754_877_666_246_692_8 + seed as f64 * 0.569_840_290_998_053_2).fract();
        (0.2 + (unit * 7.0).fract()) * if unit < 0.5 { -1.0 } else { 1.0 }
    };
    Tensor::from_fn(DType::F64, shape, value).unwrap()
}

type Function<'a> = &'a dyn for<'g> Fn(&[Var<'g>]) -> Result<Var<'g>>;

/// The graph of a weighted sum of the function's elements, and then of its gradients. The axes of the first
/// input that `symbolic` lists get symbolic sizes.
fn graph(inputs: &[Tensor], symbolic: &[usize], function: Function<'_>) -> Result<Graph> {
    let g = Builder::new();
    let mut vars = Vec::new();
    for (position, x) in inputs.iter().enumerate() {
        let is_symbolic = |axis: usize| position == 0 && symbolic.contains(&axis);
        let shape = x.shape().iter().enumerate();
        let shape = shape.map(|(axis, &size)| if is_symbolic(axis) { g.symbol("n") } else { size.into() });
        vars.push(g.input(&position.to_string(), x.dtype(), shape)?);
    }
    let y = function(&vars)?;
    let weights = (g.iota(Size::product(&y.shape()))?.cast(y.dtype())? + 0.5)?.sin()?.reshape(y.shape())?;
    g.output("sum", (y * weights)?.sum(&(0..y.rank() as i64).collect::<Vec<_>>())?)?;
    for gradient in gradients(y, Some(weights), &vars)? {
        g.output("gradient", gradient)?;
    }
    Ok(g.finish())
}

#[track_caller]
fn check_at(name: &str, inputs: &[Tensor], symbolic: &[usize], function: Function<'_>) {
    const STEP: f64 = 1e-6;
    let graph = graph(inputs, symbolic, function).unwrap_or_else(|error| panic!("{name}: {error}"));
    let results = interpret(&graph, inputs).unwrap_or_else(|error| panic!("{name}: {error}"));
    let forward = graph.with_outputs(graph.outputs().take(1).map(|(name, node)| (name.into(), node.value())));
    for (input, gradient) in results[1..].iter().enumerate() {
        assert_eq!(gradient.shape(), inputs[input].shape(), "{name}");
        for element in 0..gradient.len() {
            let moved = |step: f64| {
                let mut values = inputs[input].to_vec::<f64>().unwrap();
                let mut inputs = inputs.to_vec();
                values[element] += step;
                inputs[input] = Tensor::new(gradient.shape(), values).unwrap();
                interpret(&forward, &inputs).unwrap()[0].at(0).to_f64()
            };
            let got = gradient.at(element).to_f64();
            let expected = (moved(STEP) - moved(-STEP)) / (2.0 * STEP);
            assert!(
                (got - expected).abs() <= 1e-6 * (1.0 + expected.abs()),
                "{name}: element {element} of input {input} has {got}, not {expected}"
            );
        }
    }
}

#[track_caller]
fn check(name: &str, shapes: &[&[usize]], function: Function<'_>) {
    let inputs: Vec<_> = shapes.iter().enumerate().map(|(seed, shape)| noise(shape, seed)).collect();
    check_at(name, &inputs, &[], function);
}

fn indices<'g>(beside: Var<'g>, shape: &[usize], values: &[i64]) -> Var<'g> {
    beside.builder().constant(Tensor::new(shape, values.to_vec()).unwrap())
}

#[test]
fn elementwise_functions() {
    use UnaryOp::*;
    for op in [Neg, Abs, Floor, Ceil, Round, Exp, Expm1, Sin, Cos, Atan, Tanh, Erf, Sigmoid, Gelu, GeluTanh] {
        check(&format!("{op:?}"), &[&[7]], &|x| (x[0] * 2)?.unary(op));
    }
    for op in [Sqrt, Log, Log1p] {
        check(&format!("{op:?}"), &[&[7]], &|x| x[0].abs()?.unary(op));
    }
    for op in [BinaryOp::Add, BinaryOp::Sub, BinaryOp::Mul, BinaryOp::Div, BinaryOp::Rem, BinaryOp::Min, BinaryOp::Max]
    {
        check(&format!("{op:?}"), &[&[2, 1, 3], &[4, 1]], &|x| x[0].binary(op, x[1]));
        check(&format!("{op:?} with a constant"), &[&[6]], &|x| x[0].binary(op, 0.37));
    }
    check("one operand twice", &[&[5]], &|x| x[0].maximum(x[0])? * x[0].pow(2));
    check("Pow", &[&[5], &[5]], &|x| x[0].abs()?.pow(x[1])? + x[1].pow(4));
    check("Select", &[&[2, 3], &[3], &[]], &|x| x[0].less(x[1])?.select(x[0], x[2]));
    check("a path through integers", &[&[4]], &|x| x[0] * (x[0] * 3)?.cast(DType::I32)?.cast(DType::F64));
}

#[test]
fn movement() {
    check("views", &[&[2, 3, 4]], &|x| x[0].permute(&[2, 0, 1])?.reshape([4, 1, 6])?.broadcast_to([2, 4, 3, 6]));
    for (start, len, step) in [(1, 3, 1), (5, 4, -1), (0, 3, 3), (6, 3, -2), (2, 0, 1)] {
        check(&format!("a slice by {step}"), &[&[2, 7]], &|x| x[0].slice(1, start, len, step));
    }
    check("Pad", &[&[2, 3]], &|x| x[0].pad(&[(1.into(), 0.into()), (2.into(), 1.into())], 3.0));
    check("Concat", &[&[2, 1], &[2, 3]], &|x| x[0].builder().concat(&[x[0], x[1], x[0]], 1));
    check("Gather", &[&[2, 4, 3]], &|x| x[0].gather(1, indices(x[0], &[2, 3], &[0, 3, -1, 1, 0, 0])));
    check("TopK", &[&[2, 5]], &|x| Ok(x[0].top_k(1, 3, true)?.0));
    for combine in [None, Some(BinaryOp::Add), Some(BinaryOp::Mul), Some(BinaryOp::Min), Some(BinaryOp::Max)] {
        let scatter: Function<'_> = &|x| x[0].scatter(1, indices(x[0], &[4], &[3, 0, -1, 3]), x[1], combine);
        check(&format!("Scatter by {combine:?}"), &[&[2, 4, 2], &[2, 4, 2]], scatter);
    }
}

#[test]
fn many_parts_of_one_value() {
    check("slices that tile, leave gaps and overlap", &[&[2, 9]], &|x| {
        let starts = [6, 0, 2, 1, 6, 7];
        x[0].builder().stack(&starts.map(|start| x[0].slice(1, start, 2, 1).unwrap().sin().unwrap()), 0)?
            * x[0].i((0, 3))
    });
    check("gathers and strides", &[&[5, 2]], &|x| {
        x[0].gather(0, indices(x[0], &[2], &[4, 4]))? * x[0].slice(0, 0, 2, 3)? + x[0].i(1..3)?
    });
    check("a matrix in several matmuls", &[&[1, 6], &[6, 6]], &|x| x[0].matmul(x[1])?.tanh()?.matmul(x[1]));
    check("LogSoftmax", &[&[3, 4]], &|x| x[0].log_softmax(0));
}

#[test]
fn the_gradient_of_a_value_that_is_read_row_by_row_is_linear() -> Result<()> {
    let written = |rows: usize| -> Result<i64> {
        let graph = graph(&[noise(&[rows, 4], 0)], &[], &|x| {
            (1..rows).try_fold(x[0].i(0)?, |total, row| (total * x[0].i(row))?.tanh())
        })?;
        Ok(graph.nodes().filter_map(|node| node.ty().elements()).sum())
    };
    assert!(written(200)? < 21 * written(20)? / 2);
    Ok(())
}

/// `h ← tanh(h · w + x[t] + b)` over the rows of `x`: its last value times the sum of all.
fn recurrence<'g>(x: &[Var<'g>], stops_early: bool) -> Result<Var<'g>> {
    let body = LoopBody::new(x[0].builder())?;
    let hidden = body.carry(x[1])?;
    let count = body.carry(x[0].builder().size(0)?)?;
    let recalled = hidden.matmul(body.capture(x[2])?.transpose(0, 1)?)?;
    let next = ((recalled + body.capture(x[0])?.gather(0, count))? * body.capture(x[3])?)?.tanh()?;
    body.update(count, (count + 1)?)?;
    let last = body.update(hidden, next)?;
    let all = body.stack((next * hidden)?)?;
    if stops_early {
        body.continue_if(count.less(2)?)?;
    }
    let results = body.finish(x[0].size(0)?)?;
    results[last] * results[all].sum(&[0])
}

#[test]
fn loops() {
    for (steps, stops_early) in [(0, false), (1, false), (40, false), (6, true)] {
        let inputs: Vec<_> = [&[steps, 2, 3][..], &[2, 3], &[3, 3], &[3]]
            .iter()
            .zip(0..)
            .map(|(shape, seed)| noise(shape, seed))
            .collect();
        check_at(&format!("{steps} steps"), &inputs, &[0], &|x| recurrence(x, stops_early));
    }
    check("a loop in a loop", &[&[3, 2, 3], &[2, 3], &[3, 3], &[3]], &|x| {
        let body = LoopBody::new(x[0].builder())?;
        let inner = [body.capture(x[0])?, body.carry(x[1])?, body.capture(x[2])?, body.capture(x[3])?];
        body.update(inner[1], recurrence(&inner, false)?)?;
        Ok(body.finish(2)?[0])
    });
    check("a window that moves", &[&[6]], &|x| {
        let body = LoopBody::new(x[0].builder())?;
        body.stack(body.capture(x[0])?.slice(0, body.iteration().to_size()?, 3, 1)?.sin()?)?;
        Ok(body.finish(4)?[0])
    });
}

/// A loop that carries a state and a list, whose next values `step` gives.
fn with_list<'g>(x: &[Var<'g>], step: impl for<'b> Fn(Var<'b>, Var<'b>) -> Result<[Var<'b>; 2]>) -> Result<Var<'g>> {
    let body = Builder::new();
    body.input("pass", DType::I64, shape![])?;
    body.output("condition", body.input("condition", DType::Bool, shape![])?)?;
    let state = body.input("state", DType::F64, [2, 2])?;
    let [state, list] = step(state, body.input("list", DType::F64, shape![2, body.symbol("len")])?)?;
    body.output("state", state)?;
    body.output("list", list)?;
    let g = x[0].builder();
    Ok(g.repeat(g.size(3)?, g.scalar(DType::Bool, true)?, Arc::new(body.finish()), x, &[])?[1])
}

#[test]
fn lists() {
    check("a list that is appended to", &[&[2, 2], &[2, 1]], &|x| {
        with_list(x, |state, list| Ok([state.matmul(state)?, list.builder().concat(&[list, state.sin()?], 1)?]))
    });
    let doubling: Function<'_> = &|x| with_list(x, |state, list| Ok([state, list.builder().concat(&[list, list], 1)?]));
    let error = graph(&[noise(&[2, 2], 0), noise(&[2, 1], 1)], &[], doubling).unwrap_err().to_string();
    assert!(error.contains("f64 [2, 1] into f64 [2, 2] has no gradient"), "{error}");
}

#[test]
fn branches() {
    let body = |function: Function<'_>| -> Arc<dyn Source> {
        let g = Builder::new();
        let inputs = [g.input("a", DType::F64, [g.symbol("n")]).unwrap(), g.input("b", DType::F64, [1]).unwrap()];
        g.output("y", function(&inputs).unwrap()).unwrap();
        Arc::new(g.finish())
    };
    for limit in [-10.0, 10.0] {
        check_at("a branch", &[noise(&[3], 0), noise(&[1], 1)], &[0], &|x| {
            let bodies = [body(&|x| x[0].sin()? * x[1]), body(&|x| x[0].i(1..)?.exp())];
            x[0].builder().branch(x[1].less(limit)?, bodies, x)?[0] * x[1]
        });
    }
}

#[test]
fn reductions_scans_and_norms() {
    for op in [ReduceOp::Sum, ReduceOp::Mean, ReduceOp::Product, ReduceOp::Min, ReduceOp::Max] {
        check(&format!("{op:?}"), &[&[2, 3, 2]], &|x| x[0].reduce(op, &[0, 2]));
    }
    for op in [BinaryOp::Add, BinaryOp::Mul, BinaryOp::Min, BinaryOp::Max] {
        check(&format!("a scan by {op:?}"), &[&[5, 2]], &|x| x[0].scan(op, 0));
    }
    let with_zeros = [Tensor::new([3, 4], vec![2.0, 0.0, 3.0, 5.0, 0.0, 2.0, 0.0, 3.0, 2.0, 3.0, 4.0, 0.0]).unwrap()];
    check_at("a product with zeros", &with_zeros, &[], &|x| x[0].reduce(ReduceOp::Product, &[1]));
    check_at("a running product with zeros", &with_zeros, &[], &|x| x[0].scan(BinaryOp::Mul, 1));
    check("Softmax", &[&[3, 4]], &|x| x[0].softmax(0));
    check("LayerNorm", &[&[2, 5]], &|x| x[0].layer_norm(1, 0.1));
    check("RmsNorm", &[&[2, 5]], &|x| x[0].rms_norm(1, 0.1));
}

#[test]
fn matmuls() {
    let pairs: [[&[usize]; 2]; 5] =
        [[&[2, 3], &[3, 4]], [&[2, 2, 3], &[3, 2]], [&[2, 3], &[2, 3, 2]], [&[2, 1, 2, 3], &[2, 3, 1]], [&[3], &[3]]];
    for shapes in pairs {
        check(&format!("MatMul of {shapes:?}"), &shapes, &|x| x[0].matmul(x[1]));
    }
    check("a transposed matrix", &[&[2, 2, 3], &[4, 3]], &|x| x[0].matmul(x[1].transpose(0, 1)?));
}

fn windows() -> Vec<[Window; 2]> {
    let new = Window::new;
    vec![
        [new(3).padded(1, 1), new(3).padded(1, 1)],
        [new(1), new(1)],
        [new(1).strided(2), new(1).strided(3)],
        [new(3).strided(2).padded(1, 0), new(2).strided(2)],
        [new(2).dilated(2).padded(0, 1), new(3).dilated(2).strided(2).padded(2, 1)],
        [new(5), new(2).strided(3).padded(1, 1)],
    ]
}

#[test]
fn convolutions() {
    for windows in windows().into_iter().chain([[Window::new(2).padded(3, 2), Window::new(1)]]) {
        for (channels, out_channels, groups) in [(2, 3, 1), (4, 2, 2), (2, 2, 2), (2, 4, 2)] {
            let weights = [out_channels, channels / groups, windows[0].size, windows[1].size];
            let inputs = [noise(&[2, channels, 5, 6], 0), noise(&weights, 1)];
            for symbolic in [&[][..], &[0, 3]].into_iter().take(if groups == 1 { 2 } else { 1 }) {
                check_at(&format!("{windows:?} in {groups} groups, symbolic {symbolic:?}"), &inputs, symbolic, &|x| {
                    x[0].conv(x[1], &windows, groups)
                });
            }
        }
    }
    check("one spatial axis", &[&[1, 2, 6], &[2, 2, 3]], &|x| x[0].conv(x[1], &[Window::new(3).strided(2)], 1));
    check("three", &[&[1, 2, 3, 2, 3], &[2, 2, 2, 2, 2]], &|x| x[0].conv(x[1], &[const { 2 }; 3].map(Window::new), 1));
    check("transposed", &[&[1, 2, 3], &[2, 3, 3]], &|x| {
        x[0].conv_transpose(x[1], &[Window::new(3).strided(2).padded(1, 0)], 1)
    });
}

#[test]
fn pools() {
    for op in [PoolOp::Max, PoolOp::Sum] {
        for windows in windows() {
            for symbolic in [&[][..], &[2]] {
                check_at(&format!("{op:?} {windows:?}"), &[noise(&[1, 2, 5, 6], 0)], symbolic, &|x| {
                    x[0].pool(op, &windows)
                });
            }
        }
        check(&format!("a long {op:?}"), &[&[1, 1, 45]], &|x| x[0].pool(op, &[Window::new(40).strided(2)]));
    }
}

#[test]
fn a_pool_gives_a_tie_to_its_first_element() -> Result<()> {
    let g = Builder::new();
    let x = g.input("x", DType::F32, [1, 1, 2, 2])?;
    g.output("gradient", gradients(x.pool(PoolOp::Max, &[Window::new(2), Window::new(2)])?, None, &[x])?[0])?;
    let found = interpret(&g.finish(), &[Tensor::new([1, 1, 2, 2], vec![0.0f32, 1.0, 1.0, 1.0])?])?;
    assert_eq!(found[0].to_vec::<f32>()?, [0.0, 1.0, 0.0, 0.0]);
    Ok(())
}

#[test]
fn formulas() {
    check("nested sums and tables", &[&[3], &[2, 1], &[4]], &|x| {
        x[0].builder().formula(|f| {
            let a = f.each(x[0]);
            let b = f.each(x[1]);
            let table = f.table(x[2]);
            let outer = f.sums(3, |i| {
                let inner = f.sum(4, |j| (table.at(j) * a + table.at(i)).sin() * table.at(i + j - 1));
                vec![inner.square() * b, f.sum(2, |_| inner) + table.at(i) * a.exp()]
            });
            (outer[0] * f.sum(4, |k| table.at(k).square())).tanh() * outer[1]
        })
    });
    check("a sum that threads share", &[&[2], &[3]], &|x| {
        x[0].builder()
            .formula(|f| f.sum(301, |i| (f.each(x[0]) * f.table(x[1]).at(i % 3) + i.cast(DType::F64)).cos()).square())
    });
    check("interpolation", &[&[5], &[6]], &|x| {
        x[0].builder().formula(|f| {
            let position = f.each(x[0]) * 3.1 + 2.5;
            let table = f.table(x[1]);
            let below = position.floor().cast(DType::I64);
            table.at(below) + (table.at(below + 1) - table.at(below)) * (position - position.floor())
        })
    });
}

#[test]
fn operators() {
    let cube = || Operator::new("Cube", |inputs| Ok(inputs[0].clone()));
    let function =
        |inputs: &[Tensor]| Ok(Tensor::from_fn(DType::F64, inputs[0].shape(), |i| inputs[0].at(i).to_f64().powi(3))?);
    let with_rule = cube()
        .with_function(function)
        .with_gradient(|x, gradient| Ok(vec![Some(((x[0] * x[0])? * 3)? * gradient).transpose()?]));
    let with_decomposition = cube().with_function(function).with_decomposition(|x| x[0].pow(3));
    for operator in [with_rule, with_decomposition] {
        check("an operator", &[&[4]], &|x| x[0].builder().apply(&operator, x));
    }
    let bare = cube().with_function(function);
    let error = graph(&[noise(&[4], 0)], &[], &|x| x[0].builder().apply(&bare, x)).unwrap_err().to_string();
    assert!(error.contains("Cube has no gradient"), "{error}");
    let stopped =
        graph(&[noise(&[1], 0)], &[], &|x| without_gradient(x[0].builder().apply(&bare, x)?)? * x[0]).unwrap();
    assert_eq!(interpret(&stopped, &[Tensor::vector(vec![2.0])]).unwrap()[1].at(0).to_f64(), 8.0 * 0.5f64.sin());
}

/// Attention is a composite only in `f32`, so it is compared with the gradient of its decomposition.
#[test]
fn attention() -> Result<()> {
    let shapes: [&[usize]; 4] = [&[2, 4, 3, 5], &[2, 2, 6, 5], &[2, 2, 6, 4], &[3, 6]];
    let attend: Function<'_> = &|x| x[0].attention(x[1], x[2], 0.7, Some(x[3]));
    check("attention", &shapes, attend);

    let inputs: Vec<_> =
        shapes.iter().enumerate().map(|(seed, shape)| noise(shape, seed).cast(DType::F32).unwrap()).collect();
    let g = Builder::new();
    let vars = (0..4).map(|i| g.input(&i.to_string(), DType::F32, shapes[i])).collect::<Result<Vec<_>>>()?;
    g.output("y", attend(&vars)?)?;
    let canonical = passes::canonicalize(&g.finish())?;
    assert!(canonical.nodes().any(|node| node.op().name() == "Attention"));
    let fused = graph(&inputs, &[], &|x| {
        Ok(x[0].builder().inline(&canonical, "", |name| Some(x[name.parse::<usize>().ok()?]))?[0])
    })?;
    for (got, expected) in interpret(&fused, &inputs)?.iter().zip(interpret(&graph(&inputs, &[], attend)?, &inputs)?) {
        assert!(got.scalars().zip(expected.scalars()).all(|(a, b)| (a.to_f64() - b.to_f64()).abs() < 1e-5));
    }
    Ok(())
}

#[test]
fn what_has_no_gradient_is_refused() -> Result<()> {
    let g = Builder::new();
    let x = g.input("x", DType::F32, shape![2])?;
    let count = g.input("count", DType::I32, shape![2])?;
    let constant = g.constant(Tensor::vector(vec![1.0f32, 2.0]));
    let y = (x * constant)?;
    for (output, input, reason) in
        [(count, x, "i32 [2] has no gradient"), (y, count, "respect to i32"), (y, constant, "a constant")]
    {
        let error = gradients(output, None, &[input]).unwrap_err().to_string();
        assert!(error.contains(reason), "{error}");
    }
    Ok(())
}
