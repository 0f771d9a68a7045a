//! Fused recurrent layers. One thread takes one sequence through all its steps, with a GEMV and the gates in each, so
//! that a step costs no launch and no barrier. That pays while the weights fit the cache.

use std::ops::Range;

use ferrule_cpu_kernels::simd::{Simd, SimdKernel, math};
use ferrule_runtime::Result;
use ferrule_runtime::graph::{Cell, Node};

use crate::binder::Binder;
use crate::frame::{Launch, launch};

/// The widest state that is fused. Beyond it, a step is worth a GEMM on all threads.
const MAX_HIDDEN: i64 = 256;
/// The same for the states of a whole batch.
const MAX_UNITS: i64 = 512;

/// Whether a recurrent `node` is faster here than as a loop of GEMMs.
pub(crate) fn is_fused(node: Node<'_>) -> bool {
    let batch = node.shape()[2].known().unwrap_or(1);
    node.shape()[3].known().is_some_and(|hidden| hidden <= MAX_HIDDEN && hidden.saturating_mul(batch) <= MAX_UNITS)
}

/// One step of one sequence. Each pointer leads to as many floats as [`Cell`] and `hidden` say.
struct Step {
    cell: Cell,
    hidden: usize,
    input: *const f32,
    weights: *const f32,
    bias: *const f32,
    /// The states, one after the other, and then scratch space for all gates and one more.
    memory: *mut f32,
    /// Whether to read the weights from their end. Steps alternate, so each starts with what the last left in the cache.
    is_backwards: bool,
}

pub(super) fn bind(binder: Binder<'_>, cell: Cell) -> Result<Box<dyn Launch>> {
    let inputs = (0..5).map(|input| binder.input(input)).collect::<Result<Vec<_>>>()?;
    let output = binder.output()?;
    let [layers, time, batch] = inputs[4].around(1);
    let (hidden, _) = binder.rows()?;
    let width = cell.gates() * hidden;
    let states = cell.states();
    let step = binder.engine.level().dispatch::<Step>();
    Ok(launch(move |frame| {
        let [projected, weights, bias, first_states] = [0, 1, 2, 3].map(|input| frame.values::<f32>(&inputs[input]));
        let is_taken = frame.values::<u8>(&inputs[4]);
        let results = frame.start(&output);
        frame.context.split(layers * batch, time.saturating_mul(hidden * width / 4 + 64), |sequences, _| {
            let mut memory = vec![0.0; (states + 1) * hidden + width];
            for (layer, row) in sequences.map(|sequence| (sequence / batch, sequence % batch)) {
                let result = |position: usize| {
                    let start = ((layer * (time + states) + position) * batch + row) * hidden;
                    // SAFETY: it is a row of the dense output that belongs to this sequence.
                    unsafe { std::slice::from_raw_parts_mut(results.at::<f32>(start), hidden) }
                };
                for (state, values) in memory.chunks_mut(hidden).take(states).enumerate() {
                    values
                        .copy_from_slice(&first_states[((layer * states + state) * batch + row) * hidden..][..hidden]);
                }
                for position in (0..time).take_while(|&position| !frame.should_stop(position, hidden * width)) {
                    let entry = (layer * time + position) * batch + row;
                    if is_taken[entry] == 0 {
                        result(position).fill(0.0);
                        continue;
                    }
                    let arguments = Step {
                        cell,
                        hidden,
                        input: projected[entry * width..][..width].as_ptr(),
                        weights: weights[layer * hidden * width..][..hidden * width].as_ptr(),
                        bias: bias[layer * hidden..][..hidden].as_ptr(),
                        memory: memory.as_mut_ptr(),
                        is_backwards: position % 2 == 1,
                    };
                    // SAFETY: the slices above have the lengths that a step needs.
                    unsafe { step(&arguments) };
                    result(position).copy_from_slice(&memory[..hidden]);
                }
                for (state, values) in memory.chunks(hidden).take(states).enumerate() {
                    result(time + state).copy_from_slice(values);
                }
            }
        });
        Ok(())
    }))
}

impl SimdKernel for Step {
    type Args = Self;

    #[inline(always)]
    unsafe fn run<S: Simd>(step: &Self) {
        let &Self { cell, hidden, input, bias, memory, .. } = step;
        let last = (cell.gates() - 1) * hidden;
        // SAFETY: the caller upholds this function's contract, and every vector is cut to its gate.
        unsafe {
            let projected = memory.add(cell.states() * hidden);
            step.project::<S>(memory, 0, if cell == Cell::Gru { last } else { last + hidden }, projected);
            if cell == Cell::Gru {
                let reset_state = projected.add(last + hidden);
                for i in (0..hidden).step_by(S::LANES) {
                    let reset = gate::<S>(input, projected, hidden + i, hidden - i);
                    (reset * S::load_up_to(memory.add(i), hidden - i)).store_up_to(reset_state.add(i), hidden - i);
                }
                step.project::<S>(reset_state, last, last + hidden, projected);
            }
            for i in (0..hidden).step_by(S::LANES) {
                let len = hidden - i;
                let mut recalled = S::load_up_to(projected.add(last + i), len) + S::load_up_to(bias.add(i), len);
                if cell == Cell::GruResetAfter {
                    recalled = recalled * gate::<S>(input, projected, hidden + i, len);
                }
                let mut output = math::tanh(S::load_up_to(input.add(last + i), len) + recalled);
                if cell == Cell::Lstm {
                    let kept =
                        gate::<S>(input, projected, 2 * hidden + i, len) * S::load_up_to(memory.add(hidden + i), len);
                    let cell_state = gate::<S>(input, projected, i, len).mul_add(output, kept);
                    cell_state.store_up_to(memory.add(hidden + i), len);
                    output = gate::<S>(input, projected, hidden + i, len) * math::tanh(cell_state);
                } else if cell != Cell::Rnn {
                    let update = gate::<S>(input, projected, i, len);
                    output = (S::splat(1.0) - update).mul_add(output, update * S::load_up_to(memory.add(i), len));
                }
                output.store_up_to(memory.add(i), len);
            }
        }
    }
}

/// The sigmoid of both projections' sum, for up to `len` elements from the `first` on.
#[inline(always)]
unsafe fn gate<S: Simd>(input: *const f32, projected: *const f32, first: usize, len: usize) -> S {
    // SAFETY: the caller's rows hold those elements.
    unsafe { math::sigmoid(S::load_up_to(input.add(first), len) + S::load_up_to(projected.add(first), len)) }
}

impl Step {
    /// Sets the columns `first..end` of `projected` to those of `state` times the weights.
    #[inline(always)]
    unsafe fn project<S: Simd>(&self, state: *const f32, first: usize, end: usize, projected: *mut f32) {
        const ROWS: usize = 8;
        let blocks = self.hidden / ROWS;
        // SAFETY: the caller's state has `hidden` elements, and its columns lie in the weights and in `projected`.
        unsafe {
            projected.add(first).write_bytes(0, end - first);
            for block in 0..blocks {
                let block = if self.is_backwards { blocks - 1 - block } else { block };
                self.add_rows::<S, ROWS>(state, block * ROWS, first..end, projected);
            }
            for row in blocks * ROWS..self.hidden {
                self.add_rows::<S, 1>(state, row, first..end, projected);
            }
        }
    }

    /// Adds some columns of the weights' rows from `first` on to `projected`, each times its element of `state`.
    #[inline(always)]
    unsafe fn add_rows<S: Simd, const ROWS: usize>(
        &self,
        state: *const f32,
        first: usize,
        columns: Range<usize>,
        projected: *mut f32,
    ) {
        let width = self.cell.gates() * self.hidden;
        // SAFETY: as for `project`.
        unsafe {
            let mut factors = [S::splat(0.0); ROWS];
            for (row, factor) in factors.iter_mut().enumerate() {
                *factor = S::splat(state.add(first + row).read());
            }
            let weights = self.weights.add(first * width);
            for column in columns.clone().step_by(S::LANES) {
                let lanes = columns.end - column;
                let mut sum = S::load_up_to(projected.add(column), lanes);
                for (row, &factor) in factors.iter().enumerate() {
                    sum = S::load_up_to(weights.add(row * width + column), lanes).mul_add(factor, sum);
                }
                sum.store_up_to(projected.add(column), lanes);
            }
        }
    }
}
