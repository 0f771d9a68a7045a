//! Recurrent layers as a counted loop.

use crate::{Cell, LoopBody, Result, Var};

pub(super) fn layers<'g>(cell: Cell, inputs: &[Var<'g>]) -> Result<Var<'g>> {
    let g = inputs[0].builder();
    let body = LoopBody::new(g)?;
    let first = |state: usize| body.carry(inputs[3].i((.., state as i64))?);
    let states = (0..cell.states()).map(first).collect::<Result<Vec<_>>>()?;
    let now = |all: Var<'g>| body.capture(all)?.gather(1, body.iteration());
    let next = step(cell, now(inputs[0])?, body.capture(inputs[1])?, body.capture(inputs[2].unsqueeze(1)?)?, &states)?;
    let is_taken = now(inputs[4])?.unsqueeze(2)?;
    body.stack(is_taken.select(next[0], 0)?)?;
    for (&old, &new) in states.iter().zip(&next) {
        body.update(old, is_taken.select(new, old)?)?;
    }
    let results = body.finish(inputs[0].size(1)?)?;
    g.concat(&[results[0].transpose(0, 1)?, g.stack(&results[1..], 1)?], 1)
}

/// The next states, each `[layers, batch, hidden]`.
fn step<'g>(cell: Cell, input: Var<'g>, weights: Var<'g>, bias: Var<'g>, states: &[Var<'g>]) -> Result<Vec<Var<'g>>> {
    let state = states[0];
    let last = cell.gates() - 1;
    let inputs = input.chunks(-1, cell.gates())?;
    let projected = state.matmul(weights)?.chunks(-1, cell.gates())?;
    let gate = |index: usize| (inputs[index] + projected[index])?.sigmoid();
    let recalled = match cell {
        Cell::Rnn | Cell::Lstm => projected[last] + bias,
        Cell::Gru => (gate(1)? * state)?.matmul(weights.chunks(-1, cell.gates())?[last])? + bias,
        Cell::GruResetAfter => gate(1)? * (projected[last] + bias),
    };
    let candidate = (inputs[last] + recalled)?.tanh()?;
    Ok(match cell {
        Cell::Rnn => vec![candidate],
        Cell::Gru | Cell::GruResetAfter => vec![(((1.0 - gate(0)?)? * candidate)? + gate(0)? * state)?],
        Cell::Lstm => {
            let memory = ((gate(2)? * states[1])? + gate(0)? * candidate)?;
            vec![(gate(1)? * memory.tanh())?, memory]
        }
    })
}
