//! Kernels that panic, and state that must stay whole.

use std::panic::{AssertUnwindSafe, catch_unwind};

use ferrule_api::runtime::State;
use ferrule_api::{Interrupt, Shape};

use super::*;

fn a_panic_in_a_users_kernel_reaches_its_caller_only(device: &str) -> Result<()> {
    let picky = Operator::new("Picky", |inputs| Ok(inputs[0].clone())).with_function(|inputs| {
        assert_ne!(*inputs[0].shape(), Shape::from([13]), "on purpose");
        Ok(inputs[0].clone())
    });
    let session = session(device, function(|x| x.builder().apply(&picky, &[(x + x)?])? + x)?, |_| ())?;
    let calls = || {
        for _ in 0..3 {
            assert!(catch_unwind(AssertUnwindSafe(|| session.run(ones(13)))).is_err());
            assert_eq!(session.run(ones(50_000)).unwrap()[0], Tensor::vector(vec![3.0f32; 50_000]));
        }
    };
    std::thread::scope(|scope| drop([scope.spawn(calls), scope.spawn(calls)]));
    Ok(())
}

/// The interrupt is due at its first look, then at its second, and so on.
fn an_interrupted_step_updates_all_state_or_none(device: &str) -> Result<()> {
    let (g, mut state) = (Builder::new(), State::default());
    for (name, len) in [("a", 3), ("b", 5)] {
        g.output(&format!("next {name}"), (g.input(name, DType::F32, [len])? + 1.0)?)?;
        state.insert(name, Some(&format!("next {name}")), Tensor::vector(vec![0.0f32; len]));
    }
    let (session, mut steps) = (session(device, g.finish(), |_| ())?, 0);
    for patience in (0..8).chain(0..8) {
        let looks = AtomicUsize::new(0);
        let interrupt = Interrupt::when(move || looks.fetch_add(1, Relaxed) >= patience);
        steps += i64::from(interrupt.watch(|| session.step(&mut state, [("", Tensor::scalar(0)); 0])).is_ok());
        assert_eq!([state.get("a")?, state.get("b")?].map(|value| value.at(0).to_i64()), [steps; 2]);
    }
    assert!((1..16).contains(&steps));
    Ok(())
}

on_devices!(a_panic_in_a_users_kernel_reaches_its_caller_only: on_reference on_cpu);
on_devices!(an_interrupted_step_updates_all_state_or_none: on_cpu on_vulkan);
