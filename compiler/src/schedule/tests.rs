use ferrule_graph::{Bindings, Builder, DType, Op, Result, Tensor, Var, Window, shape};

use super::*;

fn schedule(build: impl FnOnce(&Builder) -> Result<Vec<Var<'_>>>) -> Schedule {
    let g = Builder::new();
    for output in build(&g).unwrap() {
        g.output("y", output).unwrap();
    }
    let takes_epilogue = |node: Node<'_>| matches!(node.op(), Op::MatMul | Op::Conv { .. });
    Schedule::new(&g.finish(), true, takes_epilogue).unwrap()
}

fn names(schedule: &Schedule) -> Vec<&str> {
    schedule.kernels.iter().map(|kernel| kernel.info.name.as_str()).collect()
}

fn weights<const RANK: usize>(g: &Builder, shape: [usize; RANK]) -> Result<Var<'_>> {
    Ok(g.constant(Tensor::zeros(DType::F32, shape)?))
}

#[test]
fn a_residual_block_stays_channels_last_and_fuses_its_sum() {
    let schedule = schedule(|g| {
        let x = g.input("x", DType::F32, shape![g.symbol("n"), 8, g.symbol("h"), g.symbol("w")])?;
        let windows = [Window::new(3).padded(1, 1), Window::new(3).padded(1, 1)];
        let first = x.conv(weights(g, [8, 8, 3, 3])?, &windows, 1)?.relu()?;
        let second = (first.conv(weights(g, [8, 8, 3, 3])?, &windows, 1)? + weights(g, [8, 1, 1]))?;
        Ok(vec![(second + first)?.relu()?.mean(&[2, 3])?])
    });
    assert_eq!(names(&schedule), ["Conv+Max of Copy", "Conv+Add+Add+Max", "ReduceMean"]);
}

#[test]
fn attention_heads_need_no_copy() {
    let schedule = schedule(|g| {
        let batch = g.symbol("batch");
        let tokens = g.symbol("tokens");
        let x = g.input("x", DType::F32, shape![batch, tokens, 64])?;
        let heads = x.reshape(shape![batch, tokens, 4, 16])?.transpose(1, 2)?;
        let mixed = (heads.matmul(heads.transpose(2, 3)?)? * 0.25)?.softmax(-1)?.matmul(heads)?;
        Ok(vec![mixed.transpose(1, 2)?.reshape(shape![batch, tokens, 64])?])
    });
    assert_eq!(names(&schedule), ["MatMul+Mul", "Softmax", "MatMul"]);
}

#[test]
fn a_value_that_is_read_elsewhere_ends_its_kernel() {
    let schedule = schedule(|g| {
        let powers = g.input("x", DType::F32, [4, 5])?.exp()?;
        Ok(vec![(powers / (powers * powers)?.sum(&[0]))?])
    });
    assert_eq!(names(&schedule), ["Exp", "ReduceSum+Mul", "Div"]);
    assert_eq!(schedule.kernels[0].outputs.len(), 1);
}

#[test]
fn a_chain_needs_two_buffers_however_long_it_is() {
    let schedule = schedule(|g| {
        let x = g.input("x", DType::F32, [16, 16])?;
        Ok(vec![(0..10).try_fold(x, |y, _| y.matmul(x))?])
    });
    assert!((0..10).all(|step| schedule.duplicate_of(step) == 0));
    let plan = MemoryPlan::new(&schedule, &Bindings::default(), 64).unwrap();
    assert_eq!(plan.arena_bytes(), 2 * 16 * 16 * 4);
    for kernel in &schedule.kernels[1..9] {
        assert_ne!(plan.range(kernel.inputs[0].buffer), plan.range(kernel.outputs[0].buffer));
    }
}

#[test]
fn a_dense_block_copies_no_feature() {
    for is_nested in [false, true] {
        let schedule = schedule(|g| {
            let windows = [Window::new(1), Window::new(1)];
            let x = g.input("x", DType::F32, shape![g.symbol("n"), 8, 5, 5])?;
            let mut all = x.conv(weights(g, [8, 8, 1, 1])?, &windows, 1)?;
            let mut features = vec![all];
            for layer in 1..4 {
                let new = all.tanh()?.conv(weights(g, [8, 8 * layer, 1, 1])?, &windows, 1)?;
                features.push(new);
                all = if is_nested { g.concat(&[all, new], 1)? } else { g.concat(&features, 1)? };
            }
            Ok(vec![all.mean(&[2, 3])?])
        });
        let copies = names(&schedule).iter().filter(|name| **name == "Copy").count();
        assert!(copies <= 1, "{:?}", names(&schedule));
    }
}
