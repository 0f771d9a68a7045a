//! Fused recurrent cells: the GEMV and the gates of a step in one kernel, as in Diamos et al., "Persistent RNNs" (2016).
//!
//! A workgroup owns some hidden units of a few sequences. Its threads split K between them, keep their weights in
//! registers, and read the state from shared memory. If it owns all units, it takes many steps in one dispatch.
//! Otherwise each step is a dispatch, since Vulkan has no barrier between workgroups.

use cubecl::prelude::*;
use ferrule_runtime::graph::Cell;

use crate::access::{Divisor, Fused, Memory};
use crate::scalar::{sigmoid, tanh};
use crate::shader::{Kernel, THREADS, argument, workgroup};

/// The widest state of which a thread can hold its weights.
const MAX_HIDDEN: usize = 512;

/// The widest state whose weights fit the registers of one workgroup.
const MAX_PERSISTENT_HIDDEN: usize = 64;

/// Whether a workgroup owns all units of a state.
pub(crate) fn is_persistent(hidden: usize) -> bool {
    hidden <= MAX_PERSISTENT_HIDDEN
}

/// Whether the kernel runs such a layer. A GRU that resets its state first needs all of that in the middle of a step.
pub(crate) fn is_fused(cell: Cell, hidden: usize) -> bool {
    match cell {
        Cell::Rnn | Cell::GruResetAfter | Cell::Lstm => hidden <= MAX_HIDDEN,
        Cell::Gru => is_persistent(hidden),
        _ => false,
    }
}

/// The share of a workgroup.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct RecurrentTile {
    pub(crate) hidden: usize,
    /// A power of two.
    pub(crate) units: usize,
    /// The sequences, which are at most as many as the [`splits`](Self::splits).
    pub(crate) rows: usize,
}

impl RecurrentTile {
    /// The threads that share a unit.
    fn splits(self) -> usize {
        THREADS / self.units
    }

    /// The weights of a thread for one gate.
    fn depth(self) -> usize {
        self.hidden.div_ceil(self.splits())
    }
}

argument! {
    /// The operands are those of [`Algorithm::Recurrent`](ferrule_runtime::graph::Algorithm::Recurrent).
    struct RecurrentSteps {
        projected: Fused,
        weights: Fused,
        bias: Fused,
        is_taken: Fused,
        /// The states before and after these steps: dense, `[layers, states, batch, hidden]`.
        old: Memory,
        new: Memory,
        /// `[layers, time, batch, hidden]`.
        output: Fused,
        layers: usize,
        time: usize,
        batch: usize,
        unit_tiles: Divisor,
        row_tiles: Divisor,
        first_step: usize,
        end_step: usize,
    }
    comptime {
        cell: Cell,
        tile: RecurrentTile,
    }
}

impl Kernel for RecurrentSteps {
    const NAME: &'static str = "recurrent";

    fn expand(scope: &Scope, this: &RecurrentStepsExpand) {
        recurrent_steps::expand(scope, this, this.cell, this.tile);
    }
}

#[cube]
fn recurrent_steps(this: &RecurrentSteps, #[comptime] cell: Cell, #[comptime] tile: RecurrentTile) {
    let gates = comptime![cell.gates()];
    let states = comptime![cell.states()];
    let splits = comptime![tile.splits()];
    let depth = comptime![tile.depth()];
    let padded = comptime![depth * splits];
    let tid = UNIT_POS as usize;
    let split = tid / tile.units;
    let (rest, unit_tile) = this.unit_tiles.divide(workgroup());
    let (own_layer, row_tile) = this.row_tiles.divide(rest);
    let own_unit = unit_tile * tile.units + tid % tile.units;
    let own_row = row_tile * tile.rows + split;
    let is_owner =
        (own_layer < this.layers) && (own_unit < tile.hidden) && (split < tile.rows) && (own_row < this.batch);
    let layer = min(own_layer, this.layers - 1);
    let unit = min(own_unit, comptime![tile.hidden - 1]);
    let row = min(own_row, this.batch - 1);

    let mut weights = Array::<f32>::new(comptime![depth * gates]);
    #[unroll]
    for i in 0..depth {
        let k = comptime![i * splits] + split;
        let start = (layer * tile.hidden + min(k, comptime![tile.hidden - 1])) * gates;
        #[unroll]
        for gate in 0..gates {
            let weight = this.weights.read::<f32>((start + gate) * tile.hidden + unit);
            weights[comptime![i * gates + gate]] = select(k < tile.hidden, weight, 0.0f32);
        }
    }
    let mut shared_states = Shared::<[f32]>::new_slice(comptime![tile.rows * padded]);
    #[unroll]
    for round in 0..comptime![(tile.rows * padded).div_ceil(THREADS)] {
        let place = comptime![round * THREADS] + tid;
        let k = place % padded;
        let sequence = layer * states * this.batch + min(row_tile * tile.rows + place / padded, this.batch - 1);
        let value = this.old.read::<f32>(sequence * tile.hidden + min(k, comptime![tile.hidden - 1]));
        if place < comptime![tile.rows * padded] {
            shared_states[place] = select(k < tile.hidden, value, 0.0f32);
        }
    }
    let state_at = (layer * states * this.batch + row) * tile.hidden + unit;
    let memory_at = state_at + comptime![(states - 1) * tile.hidden] * this.batch;
    let mut state = this.old.read::<f32>(state_at);
    let mut memory = this.old.read::<f32>(memory_at);
    let bias = this.bias.read::<f32>(layer * tile.hidden + unit);

    let mut partials = Shared::<[f32]>::new_slice(comptime![tile.rows * gates * THREADS]);
    for step in this.first_step..this.end_step {
        let entry = (layer * this.time + step) * this.batch + row;
        let is_taken = this.is_taken.read::<u32>(entry) != 0;
        let mut inputs = Array::<f32>::new(gates);
        #[unroll]
        for gate in 0..gates {
            inputs[gate] = this.projected.read::<f32>((entry * gates + gate) * tile.hidden + unit);
        }
        let resets_first = comptime![cell == Cell::Gru];
        let early_gates = comptime![if resets_first { gates - 1 } else { gates }];
        sync_cube();
        project(&weights, &shared_states, &mut partials, comptime![(0, early_gates, gates)], tile);
        sync_cube();
        if resets_first {
            if is_owner {
                let reset = sigmoid(inputs[1usize] + total(&partials, 0.0f32, 1usize, gates, tile));
                shared_states[split * padded + unit] = reset * state;
            }
            sync_cube();
            project(&weights, &shared_states, &mut partials, comptime![(early_gates, gates, gates)], tile);
            sync_cube();
        }
        if is_owner {
            let mut recalled = Array::<f32>::new(gates);
            #[unroll]
            for gate in 0..gates {
                let first = if comptime![gate + 1 == gates] { bias } else { 0.0f32.runtime() };
                recalled[gate] = total(&partials, first, gate, gates, tile);
            }
            if is_taken {
                let (next_state, next_memory) = advance(&inputs, &recalled, state, memory, cell);
                state = next_state;
                memory = next_memory;
            }
            shared_states[split * padded + unit] = state;
            this.output.write::<f32>(entry * tile.hidden + unit, select(is_taken, state, 0.0f32));
        }
    }
    if is_owner {
        this.new.write::<f32>(state_at, state);
        if comptime![states > 1] {
            this.new.write::<f32>(memory_at, memory);
        }
    }
}

/// Stores this thread's part of the products of the states and some `gates`: the first, their end, and the number of all.
#[cube]
fn project(
    weights: &Array<f32>,
    states: &Shared<[f32]>,
    partials: &mut Shared<[f32]>,
    #[comptime] gates: (usize, usize, usize),
    #[comptime] tile: RecurrentTile,
) {
    let (first, end, all) = comptime![gates];
    let tid = UNIT_POS as usize;
    #[unroll]
    for sequence in 0..tile.rows {
        #[unroll]
        for gate in first..end {
            let mut sum = 0.0f32;
            #[unroll]
            for i in 0..comptime![tile.depth()] {
                let factor = states[comptime![(sequence * tile.depth() + i) * tile.splits()] + tid / tile.units];
                sum = fma(weights[comptime![i * all + gate]], factor, sum);
            }
            partials[comptime![(sequence * all + gate) * THREADS] + tid] = sum;
        }
    }
}

/// `first` plus all parts of a `gate`, for the unit and the sequence that this thread owns.
#[cube]
fn total(
    partials: &Shared<[f32]>,
    first: f32,
    gate: usize,
    #[comptime] gates: usize,
    #[comptime] tile: RecurrentTile,
) -> f32 {
    let tid = UNIT_POS as usize;
    let start = (tid / tile.units * gates + gate) * THREADS + tid % tile.units;
    let mut sum = first;
    #[unroll]
    for other in 0..comptime![tile.splits()] {
        sum += partials[start + comptime![other * tile.units]];
    }
    sum
}

/// The next state and memory, from each gate's projections of the input and of the state.
#[cube]
fn advance(inputs: &Array<f32>, recalled: &Array<f32>, state: f32, memory: f32, #[comptime] cell: Cell) -> (f32, f32) {
    let first = inputs[0usize] + recalled[0usize];
    let mut next_memory = memory;
    let next_state = if comptime![cell == Cell::Lstm] {
        let kept = sigmoid(inputs[2usize] + recalled[2usize]) * memory;
        next_memory = kept + sigmoid(first) * tanh(inputs[3usize] + recalled[3usize]);
        sigmoid(inputs[1usize] + recalled[1usize]) * tanh(next_memory)
    } else if comptime![cell != Cell::Rnn] {
        let update = sigmoid(first);
        let mut projected = recalled[2usize];
        if comptime![cell == Cell::GruResetAfter] {
            projected *= sigmoid(inputs[1usize] + recalled[1usize]);
        }
        let candidate = tanh(inputs[2usize] + projected);
        (1.0f32 - update) * candidate + update * state
    } else {
        tanh(first)
    };
    (next_state, next_memory)
}
