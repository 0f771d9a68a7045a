//! Chooses among the attention kernels for tensor cores, and their tiles.

use std::fmt;

use super::attention::{AttentionOp, AttentionProblem, head_rows, key_bounds, key_slots};
use super::{Lowering, common_width};
use crate::access::{CHUNK, Divisor, Fusion, View};
use crate::driver::{Fragment, Limits};
use crate::error::Result;
use crate::kernels::coopmat::flash_attention::{AttentionArgs, CoopmatFlashAttention};
use crate::kernels::coopmat::flash_tile::CoopmatFlashTile;
use crate::kernels::coopmat::register_flash::RegisterFlashAttention;
use crate::kernels::coopmat::register_flash_tile::RegisterFlashTile;
use crate::kernels::flash_attention::{Finalize, HeadRows};
use crate::shader::Launch;

/// The longest KV cache for tensor cores, which have no split-KV, when there are too few queries to fill the device.
const MAX_UNSPLIT_KEYS: usize = 2048;

/// A kernel and its tile. Its [`Display`](fmt::Display) form is the name that tuning stores.
#[derive(Clone, Copy)]
pub(super) enum AttentionTile {
    Shared(CoopmatFlashTile),
    Register(RegisterFlashTile),
}

impl fmt::Display for AttentionTile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Shared(tile) => write!(f, "{}x{} coopmat {}", tile.height(), tile.step, tile.threads()),
            Self::Register(tile) => write!(f, "{}x{} registers {}", tile.height(), tile.step(), tile.threads()),
        }
    }
}

impl AttentionTile {
    fn fragment(self) -> Fragment {
        match self {
            Self::Shared(tile) => tile.fragment,
            Self::Register(tile) => tile.fragment,
        }
    }

    fn height(self) -> usize {
        match self {
            Self::Shared(tile) => tile.height(),
            Self::Register(tile) => tile.height(),
        }
    }

    /// Roughly those of the busiest core.
    fn cycles(self, problem: AttentionProblem, limits: &Limits) -> usize {
        let workgroups = (problem.groups * problem.rows.div_ceil(self.height())).div_ceil(limits.cores);
        match self {
            // The softmax costs more than the GEMMs.
            Self::Shared(tile) => {
                let step = tile.step * (5 * tile.height() + (tile.qk_dim + tile.v_dim) / 2) / 16;
                let alone = 2 * step * 128 / tile.threads() + 800;
                let rounds = workgroups.div_ceil(limits.shared_bytes / (16 * tile.shared()));
                problem.kv_len.div_ceil(tile.step) * (workgroups * step).max(rounds * alone)
            }
            Self::Register(tile) => {
                let heads = CHUNK * tile.head_chunks().iter().sum::<usize>();
                let step = tile.step() * (tile.height() * (heads + 64) / 1024 + heads * tile.subgroups / 96) + 100;
                let alone = step * 4 / tile.subgroups.min(4) + 600;
                let occupancy = (65536 / (tile.threads() * (tile.registers() + 40))).max(1);
                let steps = problem.kv_len.div_ceil(tile.step()) + 1;
                steps * (workgroups * step).max(workgroups.div_ceil(occupancy) * alone)
            }
        }
    }
}

impl Lowering<'_> {
    /// There are none if the device lacks tensor cores, or another kernel is faster.
    pub(super) fn coopmat_attention_tiles(&self, op: &AttentionOp, problem: AttentionProblem) -> Vec<AttentionTile> {
        let Some(fragment) = self.coopmat_for(&op.inputs.each_ref()) else { return Vec::new() };
        let fills_device = 2 * problem.queries() >= self.limits.cores * fragment.rows;
        let needs_split = !fills_device && problem.kv_len > MAX_UNSPLIT_KEYS;
        if problem.rows < fragment.rows || problem.kv_len == 0 || needs_split {
            return Vec::new();
        }
        let heads = [problem.qk_dim, problem.v_dim];
        let layouts = self.context.probes.layouts(fragment);
        let in_registers =
            layouts.into_iter().flat_map(|own| RegisterFlashTile::all(heads, fragment, own, self.limits));
        let shared = CoopmatFlashTile::all(heads, fragment, self.limits);
        in_registers.map(AttentionTile::Register).chain(shared.into_iter().map(AttentionTile::Shared)).collect()
    }

    pub(super) fn coopmat_attention(
        &mut self,
        op: &AttentionOp,
        problem: AttentionProblem,
        mut tiles: Vec<AttentionTile>,
        finalize: Finalize,
        output: &Fusion,
    ) -> Result<()> {
        tiles.sort_by_key(|tile| tile.cycles(problem, self.limits));
        let tile = self.chooser.pick(tiles[0], || tiles.clone(), AttentionTile::to_string);
        let mut rows = |input: usize, count: usize| -> Result<HeadRows> {
            let view = self.in_chunks(&op.inputs[input], tile.fragment().operands)?;
            Ok(HeadRows { is_even: is_even(&view, count), ..head_rows(&view, CHUNK) })
        };
        let scores = match tile {
            AttentionTile::Shared(_) => op.scores.build(common_width(problem.kv_len, &[&op.scores])),
            AttentionTile::Register(tile) => {
                let has_operands = op.scores.views().next().is_some();
                let has_vectors = has_operands && problem.kv_len.is_multiple_of(4) && tile.key_order().run() >= 4;
                op.scores.build_by_rows(if has_vectors { 4 } else { 1 })
            }
        };
        let blocks = problem.rows.div_ceil(tile.height());
        let workgroups = problem.groups * blocks;
        let args = AttentionArgs {
            queries: rows(0, problem.rows)?,
            keys: rows(1, problem.kv_len)?,
            values: rows(2, problem.kv_len)?,
            scores,
            slots: key_slots(op),
            bounds: key_bounds(op, problem),
            rows: problem.rows,
            kv_len: problem.kv_len,
            blocks: Divisor::new(blocks),
            workgroups,
            output: output.build(4),
            finalize,
        };
        self.launches.push(match tile {
            AttentionTile::Shared(tile) => Launch::new(CoopmatFlashAttention { args, tile }, workgroups),
            AttentionTile::Register(tile) => Launch::new(RegisterFlashAttention { args, tile }, workgroups),
        });
        Ok(())
    }
}

/// Whether the `count` rows of a group lie along one axis.
fn is_even(view: &View, count: usize) -> bool {
    count > 1 && view.shape()[view.shape().len() - 2] == count
}
