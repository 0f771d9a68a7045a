//! Loops inside the lowering of one operator, such as an LSTM, whose body is Rust code.

use ferrule_graph::{LoopBody, Result, Size, Var};

use super::control::MAX_SHORT_LOOP;
use crate::lower::Call;

/// A loop's body. It takes the iteration number, the states and the loop-invariant values, and returns the new states
/// and then its other results.
pub(super) type Iteration<'a> = &'a dyn for<'b> Fn(Var<'b>, &[Var<'b>], &[Option<Var<'b>>]) -> Result<Vec<Var<'b>>>;

/// The final states after `len` iterations, and each other result stacked. A short loop is unrolled.
pub(super) fn for_loop<'g>(
    c: &Call<'_, 'g>,
    len: &Size,
    mut states: Vec<Var<'g>>,
    shared: &[Option<Var<'g>>],
    body: Iteration<'_>,
) -> Result<Vec<Var<'g>>> {
    let Some(len @ 1..=MAX_SHORT_LOOP) = len.known() else {
        return build(c, &states, shared, body)?.finish(len);
    };
    let carried = states.len();
    let mut others = Vec::new();
    for iteration in 0..len {
        states = body(c.g.size(iteration)?, &states, shared)?;
        others.push(states.split_off(carried));
    }
    for index in 0..others[0].len() {
        states.push(c.g.stack(&others.iter().map(|results| results[index]).collect::<Vec<_>>(), 0)?);
    }
    Ok(states)
}

fn build<'g>(
    c: &Call<'_, 'g>,
    states: &[Var<'g>],
    shared: &[Option<Var<'g>>],
    iteration: Iteration<'_>,
) -> Result<LoopBody<'g>> {
    let body = LoopBody::new(c.g)?;
    body.builder().set_origin(c.origin().clone());
    let states = states.iter().map(|&state| body.carry(state)).collect::<Result<Vec<_>>>()?;
    let shared = shared.iter().map(|var| var.map(|var| body.capture(var)).transpose()).collect::<Result<Vec<_>>>()?;
    let results = iteration(body.iteration(), &states, &shared)?;
    for (position, result) in results.into_iter().enumerate() {
        match states.get(position) {
            Some(&state) => body.update(state, result)?,
            None => body.stack(result)?,
        };
    }
    Ok(body)
}
