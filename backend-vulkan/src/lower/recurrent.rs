//! Recurrent layers.

use ferrule_runtime::graph::{Cell, DType};

use super::Lowering;
use crate::access::{Divisor, Fusion, Memory, View};
use crate::error::Result;
use crate::kernels::recurrent::{RecurrentSteps, RecurrentTile, is_persistent};
use crate::shader::Launch;

/// The steps of one dispatch, which must end soon enough for a call to be interrupted.
const MAX_STEPS: usize = 4096;
/// The units of a workgroup where the state is wider: one sector of memory.
const UNITS: usize = 8;
/// The sequences that share a workgroup's weights in a large batch.
const ROWS: usize = 4;

impl Lowering<'_> {
    pub(crate) fn recurrent(&mut self, cell: Cell, inputs: &[View], output: &View) -> Result<()> {
        let ([projected, weights, bias, first_states, is_taken], &[layers, _, batch, hidden]) =
            (inputs, output.shape())
        else {
            unreachable!("the node was validated")
        };
        let time = is_taken.shape()[1];
        let (tile, steps) = if is_persistent(hidden) {
            (RecurrentTile { hidden, units: hidden.next_power_of_two().max(UNITS), rows: 1 }, MAX_STEPS)
        } else {
            (RecurrentTile { hidden, units: UNITS, rows: if batch < ROWS { 1 } else { ROWS } }, 1)
        };
        let unit_tiles = hidden.div_ceil(tile.units);
        let row_tiles = batch.div_ceil(tile.rows);
        let mut old = self.temporary(DType::F32, first_states.shape())?;
        let mut new = self.temporary(DType::F32, first_states.shape())?;
        self.map(Fusion::load(first_states).stored_in(&old));
        for first_step in (0..time).step_by(steps) {
            let kernel = RecurrentSteps {
                projected: Fusion::load(projected).build(1),
                weights: Fusion::load(weights).build(1),
                bias: Fusion::load(bias).build(1),
                is_taken: Fusion::load(is_taken).build(1),
                old: Memory::reading(&old, 1),
                new: Memory::writing(&new, 1),
                output: Fusion::store(&output.with(output.layout.slice(1, 0, time, 1))).build(1),
                layers,
                time,
                batch,
                unit_tiles: Divisor::new(unit_tiles),
                row_tiles: Divisor::new(row_tiles),
                first_step,
                end_step: time.min(first_step + steps),
                cell,
                tile,
            };
            self.launches.push(Launch::new(kernel, layers * row_tiles * unit_tiles));
            std::mem::swap(&mut old, &mut new);
        }
        self.map(Fusion::load(&old).stored_in(&output.with(output.layout.slice(1, time, cell.states(), 1))));
        Ok(())
    }
}
