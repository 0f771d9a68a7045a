//! What a backend owes a session: changing sizes, errors that it survives, many callers, and data that stays put.

use ferrule_graph::{BinaryOp, Builder, DType, Graph, Origin, Tensor, Window, interpret, shape};

use super::Run;
use super::case::{Random, compare};
use crate::suite::Suite;
use crate::{Data, Error, ErrorKind, EventKind, State};

pub(super) type Outcome = Result<(), Box<dyn std::error::Error + Send + Sync>>;
pub(super) type Test = fn(&Suite) -> Outcome;

pub(super) fn sessions(run: &mut Run<'_>) {
    let tests: [(&str, Test); 9] = [
        ("changing lengths", changing_lengths),
        ("changing pictures", changing_pictures),
        ("an index out of range", index_out_of_range),
        ("a division by zero", division_by_zero),
        ("random numbers", random_numbers),
        ("many threads", many_threads),
        ("state on the device", state_on_the_device),
        ("state in place", state_in_place),
        ("a profile", profile),
    ];
    for (name, test) in tests {
        run.record(name, test(run.suite).map_err(|error| error.to_string()));
    }
}

/// Appends rows to a KV cache, and attends over it with a bias that depends on the positions and their number.
fn kv_cache_model() -> ferrule_graph::Result<Graph> {
    let g = Builder::new();
    let past = g.input("past", DType::F32, shape![g.symbol("past"), 24])?;
    let new = g.input("new", DType::F32, shape![g.symbol("new"), 24])?;
    let keys = new.matmul(g.constant(Random::default().tensor(DType::F32, &[24, 24])?))?.tanh()?;
    let cache = g.concat(&[past, keys], 0)?;
    let bias = g.iota(cache.size(0)?)?.cast(DType::F32)? / cache.size(0)?;
    g.output("cache", cache)?;
    g.output("mixed", (new.matmul(cache.transpose(0, 1)?)? + bias)?.softmax(-1)?.matmul(cache)?)?;
    Ok(g.finish())
}

fn cache_inputs(past: usize, new: usize) -> ferrule_graph::Result<Vec<Tensor>> {
    let random = Random::default();
    Ok(vec![random.tensor(DType::F32, &[past, 24])?, random.tensor(DType::F32, &[new, 24])?])
}

fn changing_lengths(suite: &Suite) -> Outcome {
    let calls = [(0, 5), (5, 1), (70, 33), (0, 0), (0, 5)].map(|(past, new)| cache_inputs(past, new));
    Ok(suite.check(&kv_cache_model()?, &calls.into_iter().collect::<Result<Vec<_>, _>>()?)?)
}

fn changing_pictures(suite: &Suite) -> Outcome {
    let g = Builder::new();
    let random = Random::default();
    let height = g.symbol("height");
    let width = g.symbol("width");
    let x = g.input("x", DType::F32, shape![g.symbol("batch"), 16, height, width])?;
    let same = [Window::new(3).padded(1, 1), Window::new(3).padded(1, 1)];
    let y = x.conv(g.constant(random.tensor(DType::F32, &[16, 16, 3, 3])?), &same, 1)?.relu()?;
    let halving = [height, width].map(|size| Window::new(3).strided(2).padded(&size - &size / 2 * 2, 1));
    g.output("y", y.conv(g.constant(random.tensor(DType::F32, &[4, 16, 3, 3])?), &halving, 1)?)?;
    let calls =
        [[1, 16, 8, 9], [2, 16, 1, 2], [1, 16, 41, 30]].map(|shape| Ok(vec![random.tensor(DType::F32, &shape)?]));
    Ok(suite.check(&g.finish(), &calls.into_iter().collect::<ferrule_graph::Result<Vec<_>>>()?)?)
}

fn index_out_of_range(suite: &Suite) -> Outcome {
    for scatters in [false, true] {
        let g = Builder::new();
        let table = g.constant(Tensor::vector(vec![1.0f32, 2.0, 3.0]));
        let index = g.input("i", DType::I64, [1])?;
        let result =
            if scatters { table.scatter(0, index, index.cast(DType::F32)?, None) } else { table.gather(0, index) };
        g.output("y", result?)?;
        let graph = g.finish();
        let session = suite.session(&graph)?;
        for bad in [3, -4, 1 << 32, i64::MIN] {
            match session.run([("i", Tensor::vector(vec![bad]))]) {
                Err(error) if error.kind() == ErrorKind::Invalid => {}
                other => return Err(format!("index {bad} gives {other:?}").into()),
            }
        }
        let good = [Tensor::vector(vec![-3i64])];
        compare(&session.run([("i", &good[0])])?[0], &interpret(&graph, &good)?[0], None)?;
    }
    Ok(())
}

fn division_by_zero(suite: &Suite) -> Outcome {
    for (op, is_formula) in [(BinaryOp::Div, false), (BinaryOp::Rem, false), (BinaryOp::Div, true)] {
        let g = Builder::new();
        let a = g.input("a", DType::I64, shape![g.symbol("rows"), 1])?;
        g.set_origin(Origin::new("share", "Div"));
        let b = g.input("b", DType::I64, [2])?;
        let in_a_sum = || g.formula(|f| f.sum(1, |k| f.each(a).binary(op, f.each(b) + k)));
        g.output("y", if is_formula { in_a_sum() } else { a.binary(op, b) }?)?;
        let session = suite.session(&g.finish())?;
        let run = |a: Vec<i64>, b: Vec<i64>| {
            session.run([("a", Tensor::new([a.len(), 1], a)?), ("b", Tensor::vector(b))]).map(|y| y[0].clone())
        };
        match run(vec![7], vec![2, 0]) {
            Err(Error::Graph(ferrule_graph::Error::Node { origin, cause }))
                if origin.name() == "share" && matches!(*cause, ferrule_graph::Error::Invalid(_)) => {}
            other => return Err(format!("{op:?} by zero gives {other:?}").into()),
        }
        let expected: Vec<i64> = if op == BinaryOp::Div { vec![3, -1] } else { vec![1, 2] };
        compare(&run(vec![7], vec![2, -5])?, &Tensor::new([1, 2], expected)?, None)?;
        compare(&run(vec![], vec![0, 0])?, &Tensor::zeros(DType::I64, [0, 2])?, None)?;
    }
    Ok(())
}

fn random_numbers(suite: &Suite) -> Outcome {
    let g = Builder::new();
    g.output("y", g.random_state()?.hash32()?.sum(&[0])?.uniform(&[40.into()], None)?)?;
    let session = suite.session(&g.finish())?;
    let draw = || session.run(Vec::<(&str, Tensor)>::new()).map(|y| y[0].clone());
    if draw()? == draw()? { Err("two calls draw the same numbers".into()) } else { Ok(()) }
}

fn many_threads(suite: &Suite) -> Outcome {
    let graph = kv_cache_model()?;
    let session = suite.session(&graph)?;
    let caller = |thread: usize| -> Outcome {
        for round in 0..10 {
            let inputs = cache_inputs(40 + (thread + round) % 3, 30)?;
            let outputs = session.run(["past", "new"].into_iter().zip(&inputs))?;
            compare(&outputs["mixed"], &interpret(&graph, &inputs)?[1], None)?;
        }
        Ok(())
    };
    std::thread::scope(|scope| {
        let callers = [0, 1, 2, 3].map(|thread| scope.spawn(move || caller(thread)));
        callers.into_iter().try_for_each(|caller| caller.join().map_err(|_| "a caller panicked")?)
    })
}

fn state_on_the_device(suite: &Suite) -> Outcome {
    let graph = kv_cache_model()?;
    let session = suite.session(&graph)?;
    let mut inputs = cache_inputs(2, 3)?;
    let mut states: Vec<(Data, Tensor)> = vec![(suite.backend.upload(&inputs[0])?, inputs[0].clone())];
    for step in [0, 1, 0] {
        inputs[0] = states[step].1.clone();
        let outputs =
            session.run_keeping([("past", states[step].0.clone()), ("new", (&inputs[1]).into())], &["cache"])?;
        let expected = interpret(&graph, &inputs)?;
        compare(&outputs["mixed"].to_host()?, &expected[1], None)?;
        states.push((outputs["cache"].clone(), expected[0].clone()));
        inputs[1] = outputs["mixed"].to_host()?;
    }
    // A kept output belongs to the caller: later calls leave it alone, and it outlives the session.
    drop(session);
    states.iter().try_for_each(|(kept, expected)| Ok(compare(&kept.to_host()?, expected, None)?))
}

fn profile(suite: &Suite) -> Outcome {
    let graph = kv_cache_model()?;
    let inputs = cache_inputs(9, 4)?;
    let (outputs, profile) = suite.session(&graph)?.profile(["past", "new"].into_iter().zip(&inputs))?;
    compare(&outputs["mixed"], &interpret(&graph, &inputs)?[1], None)?;
    let mut events = profile.splits.iter().flat_map(|split| &split.events);
    let is_timed = events.any(|event| matches!(event.kind, EventKind::Kernel(_)) && !event.duration.is_zero());
    if is_timed { Ok(()) } else { Err("no kernel was timed".into()) }
}

/// Updates that may overwrite their inputs, and others that would destroy what is still to be read.
fn state_in_place(suite: &Suite) -> Outcome {
    let g = Builder::new();
    let names = ["momentum", "weights", "mirrored", "squared", "left", "right"];
    let vars = names.iter().map(|name| g.input(name, DType::F32, [32, 32])).collect::<Result<Vec<_>, _>>()?;
    let rows = vars[1].gather(0, g.input("rows", DType::I32, shape![g.symbol("n")])?)?.mean(&[0])?;
    let momentum = ((vars[0] * 0.5)? + rows)?;
    let weights = (vars[1] - (momentum * vars[0])?)?;
    let mirrored = (vars[2].transpose(0, 1)? + rows)?;
    let new = [momentum, weights, mirrored, vars[3].matmul(vars[3])?.tanh()?, (vars[5] + 1.0)?, (vars[4] * rows)?];
    for (name, value) in names.iter().zip(new) {
        g.output(&format!("new {name}"), value)?;
    }
    let graph = g.finish();
    let random = Random::default();
    let mut state = State::default();
    let session = suite.session(&graph)?;

    let mut expected = Vec::new();
    for name in names {
        expected.push(random.tensor(DType::F32, &[32, 32])?);
        state.insert(name, Some(&format!("new {name}")), expected[expected.len() - 1].clone());
    }
    for rows in [vec![1, 2], vec![3, 4], vec![32, 0], vec![5], vec![6, 7]].map(Tensor::vector) {
        let wanted = interpret(&graph, &[&expected[..], std::slice::from_ref(&rows)].concat());
        if session.step(&mut state, [("rows", rows)]).is_ok() != wanted.is_ok() {
            return Err("only the step with an index out of range must fail".into());
        }
        for (name, wanted) in names.iter().zip(wanted.unwrap_or(expected)) {
            compare(&state.get(name)?, &wanted, None).map_err(|difference| format!("{name}: {difference}"))?;
        }
        expected = names.iter().map(|name| state.get(name)).collect::<Result<_, _>>()?;
    }
    Ok(())
}
