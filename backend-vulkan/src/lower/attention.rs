//! Chooses among the attention kernels: [those for tensor cores](super::coopmat_attention), decode attention, and SIMT flash
//! attention with or without split-KV (flash decoding).

use cubecl::prelude::ComptimeOption;
use ferrule_runtime::graph::DType;
use ferrule_runtime::tensor_core::Layout;

use super::{Lowering, common_width};
use crate::access::{Axes, Divisor, Fusion, Memory, Strides, View};
use crate::error::Result;
use crate::kernels::decode_attention::{DecodeAttention, DecodeTile};
use crate::kernels::flash_attention::{Finalize, FlashAttention, HeadRows, KeyBounds, KeySlots};
use crate::kernels::flash_decoding::SplitKvReduce;
use crate::kernels::flash_tile::FlashTile;
use crate::shader::{Launch, THREADS};

/// The most workgroups that share the keys of one query.
const MAX_KV_SPLITS: usize = 64;
/// The most steps of decode attention. Beyond them split-KV is faster, though it takes a second dispatch.
const MAX_DECODE_STEPS: usize = 3;
/// The most queries of a group for decode attention. More use the keys better in the tiles of flash attention.
const MAX_DECODE_ROWS: usize = 16;

/// With fewer keys, skipping some saves less than reading their bounds costs.
const MIN_BOUNDED_KEYS: usize = 256;

/// The operation, with its sizes bound.
pub(crate) struct AttentionOp {
    /// The queries, keys and values.
    pub(crate) inputs: [View; 3],
    /// For a paged cache, each sequence's slots.
    pub(crate) slots: Option<View>,
    pub(crate) scores: Fusion,
    /// The first and the end of each query's keys, broadcast as the scores' operands are.
    pub(crate) key_bounds: Option<[View; 2]>,
    pub(crate) safe_softmax: bool,
    /// Whether the number of keys changes between calls, as with a KV cache. That must not need new pipelines.
    pub(crate) kv_len_varies: bool,
}

#[derive(Clone, Copy)]
pub(super) struct AttentionProblem {
    pub(super) groups: usize,
    pub(super) rows: usize,
    pub(super) kv_len: usize,
    /// The head size of queries and keys, and of values.
    pub(super) qk_dim: usize,
    pub(super) v_dim: usize,
}

impl AttentionProblem {
    pub(super) fn queries(self) -> usize {
        self.groups * self.rows
    }

    fn workgroups(self, tile: FlashTile) -> usize {
        self.groups * self.rows.div_ceil(tile.height())
    }

    /// The cycles, roughly, that the busiest core spends on each key. A vector load from shared memory costs five
    /// multiply-adds, and a core that holds few workgroups also waits for their barriers and fetches.
    fn cycles(self, tile: FlashTile, cores: usize) -> usize {
        let scoring = tile.qk_vectors;
        let mixing = tile.threads_x * tile.vectors();
        let step = (scoring + mixing) * (21 * tile.rows + 20) + 250 * tile.rows + 8 * tile.step() * tile.pitch() / 16;
        (self.workgroups(tile).div_ceil(cores) * step * tile.threads / THREADS).max(step + 1500) / tile.step()
    }
}

impl Lowering<'_> {
    pub(crate) fn attention(&mut self, op: &AttentionOp, output: &Fusion) -> Result<()> {
        let &[.., qk_dim] = op.inputs[0].shape() else { unreachable!("attention has three axes or more") };
        let &[ref groups @ .., kv_len, v_dim] = op.inputs[2].shape() else {
            unreachable!("attention has three axes or more")
        };
        let mut groups: usize = groups.iter().product();
        let mut kv_len = kv_len;
        if let Some(slots) = &op.slots {
            groups *= slots.shape()[0];
            kv_len = slots.shape()[1];
        }
        let problem = AttentionProblem { groups, rows: output.elements() / v_dim / groups, kv_len, qk_dim, v_dim };
        let finalize = if op.safe_softmax || kv_len == 0 { Finalize::SafeSoftmax } else { Finalize::Softmax };
        let tiles = self.coopmat_attention_tiles(op, problem);
        if !tiles.is_empty() {
            return self.coopmat_attention(op, problem, tiles, finalize, output);
        }
        if let Some((tile, splits)) = self.decode_tile(op, problem) {
            let others = || {
                [1, 2, 4]
                    .into_iter()
                    .flat_map(|rows| {
                        [1, 4, 8, 16, 32, 64].map(|splits| (tile.for_group(rows.min(problem.rows)), splits))
                    })
                    .collect()
            };
            let name = |&(tile, splits): &(DecodeTile, usize)| format!("{} rows, {splits} splits", tile.rows);
            let (tile, splits) = self.chooser.pick((tile, splits), others, name);
            return self.decode_attention(op, problem, (tile, splits), finalize, output);
        }
        self.flash_attention(op, problem, finalize, output)
    }

    /// The tile of the decode kernel and the number of its splits, if there are few queries.
    fn decode_tile(&self, op: &AttentionOp, problem: AttentionProblem) -> Option<(DecodeTile, usize)> {
        let tile = DecodeTile::new([problem.qk_dim, problem.v_dim], self.limits)?;
        let has_vectors = op.inputs.iter().all(|input| input.has_vectors_along(input.shape().len() - 1));
        if !self.context.device.adapter.features.subgroups || !has_vectors || problem.kv_len == 0 {
            return None;
        }
        let steps = problem.kv_len.div_ceil(tile.step());
        if problem.queries() <= 2 * self.limits.cores && steps <= MAX_DECODE_STEPS {
            return Some((tile, 1));
        }
        if problem.rows > MAX_DECODE_ROWS || (steps == 1 && !op.kv_len_varies && op.slots.is_none()) {
            return None;
        }
        // Queries share their loads only if the device is full without that.
        let tile = if problem.queries() > 2 * self.limits.cores { tile.for_group(problem.rows) } else { tile };
        let wanted = (2 * self.limits.cores / (problem.groups * problem.rows.div_ceil(tile.rows))).max(1);
        // A power of two changes seldom as the cache grows.
        let useful = if steps <= MAX_DECODE_STEPS { 1 } else { steps.next_power_of_two() };
        Some((tile, wanted.min(useful).min(MAX_KV_SPLITS)))
    }

    fn decode_attention(
        &mut self,
        op: &AttentionOp,
        problem: AttentionProblem,
        (tile, splits): (DecodeTile, usize),
        finalize: Finalize,
        output: &Fusion,
    ) -> Result<()> {
        let blocks = problem.rows.div_ceil(tile.rows);
        let workgroups = problem.groups * splits * blocks;
        let launch = |output: &Fusion, finalize: Finalize| {
            let kernel = DecodeAttention {
                queries: head_rows(&op.inputs[0], 4),
                keys: head_rows(&op.inputs[1], 4),
                values: head_rows(&op.inputs[2], 4),
                scores: op.scores.build(1),
                slots: key_slots(op),
                bounds: key_bounds(op, problem),
                rows: problem.rows,
                kv_len: problem.kv_len,
                blocks: Divisor::new(blocks),
                splits: Divisor::new(splits),
                workgroups,
                output: output.build(4),
                tile,
                finalize,
            };
            Launch::new(kernel, workgroups)
        };
        if splits > 1 {
            return self.split_kv(problem, splits, finalize, output, launch);
        }
        self.launches.push(launch(output, finalize));
        Ok(())
    }

    /// Has `launch` leave the partial results of each split, and merges those.
    fn split_kv(
        &mut self,
        problem: AttentionProblem,
        splits: usize,
        finalize: Finalize,
        output: &Fusion,
        launch: impl Fn(&Fusion, Finalize) -> Launch,
    ) -> Result<()> {
        let partials = self.temporary(DType::F32, &[problem.queries() * splits * (problem.v_dim + 4)])?;
        self.launches.push(launch(&Fusion::store(&partials), Finalize::Partial));
        let partials = Memory::reading(&partials, 4);
        let vectors = output.elements() / 4;
        let v_vectors = Divisor::new(problem.v_dim / 4);
        let reduce = SplitKvReduce { partials, splits, v_vectors, vectors, output: output.build(4), finalize };
        self.launches.push(Launch::over(reduce, vectors));
        Ok(())
    }

    fn flash_attention(
        &mut self,
        op: &AttentionOp,
        problem: AttentionProblem,
        finalize: Finalize,
        output: &Fusion,
    ) -> Result<()> {
        let AttentionOp { inputs, scores, kv_len_varies, .. } = op;
        let AttentionProblem { kv_len, qk_dim, v_dim, .. } = problem;
        let cores = self.limits.cores;
        let mut tiles = FlashTile::all([qk_dim, v_dim], self.limits);
        // The last step costs as much as a full one.
        let padded_keys = |tile: FlashTile| if *kv_len_varies { 1 } else { kv_len.next_multiple_of(tile.step()) };
        tiles.sort_by_key(|&tile| problem.cycles(tile, cores) * padded_keys(tile));

        let is_worth_splitting =
            |tile: FlashTile| 2 * problem.workgroups(tile) <= cores && (*kv_len_varies || kv_len > 2 * tile.step());
        let best = (tiles[0], is_worth_splitting(tiles[0]));
        let others = || tiles.iter().flat_map(|&tile| [(tile, false), (tile, true)]).collect();
        let name = |&(tile, is_split): &(FlashTile, bool)| {
            let threads = if tile.threads == THREADS { String::new() } else { format!(" flash {}", tile.threads) };
            format!("{}x{}{threads}{}", tile.height(), tile.step(), if is_split { " split-KV" } else { "" })
        };
        let (tile, is_split) = self.chooser.pick(best, others, name);

        let target_splits = if is_split { (cores / problem.workgroups(tile)).clamp(2, MAX_KV_SPLITS) } else { 1 };
        let keys_per_split = problem.kv_len.div_ceil(target_splits).max(1).next_multiple_of(tile.step());
        let splits = problem.kv_len.div_ceil(keys_per_split).max(1);
        let load = |view: &View| Fusion::load(view).build(4);
        let workgroups = problem.workgroups(tile) * splits;
        let unroll = !self.limits.software;
        let scores = scores.build(if *kv_len_varies { 1 } else { common_width(problem.kv_len, &[scores]) });
        let kernel = |output: &Fusion, finalize: Finalize| FlashAttention {
            queries: load(&inputs[0]),
            keys: load(&inputs[1]),
            values: load(&inputs[2]),
            scores: scores.clone(),
            slots: key_slots(op),
            bounds: key_bounds(op, problem),
            rows: problem.rows,
            kv_len: problem.kv_len,
            keys_per_split,
            blocks: Divisor::new(problem.rows.div_ceil(tile.height())),
            splits: Divisor::new(splits),
            workgroups,
            output: output.build(4),
            tile,
            finalize,
            unroll,
        };
        if is_split {
            return self
                .split_kv(problem, splits, finalize, output, |to, how| Launch::new(kernel(to, how), workgroups));
        }
        self.launches.push(Launch::new(kernel(output, finalize), workgroups));
        Ok(())
    }
}

pub(super) fn key_bounds(op: &AttentionOp, problem: AttentionProblem) -> ComptimeOption<KeyBounds> {
    match &op.key_bounds {
        Some([first, end]) if problem.kv_len >= MIN_BOUNDED_KEYS => {
            ComptimeOption::Some(KeyBounds { first: head_rows(first, 1), end: head_rows(end, 1) })
        }
        _ => ComptimeOption::None,
    }
}

pub(super) fn key_slots(op: &AttentionOp) -> ComptimeOption<KeySlots> {
    let Some(table) = &op.slots else { return ComptimeOption::None };
    let pool = op.inputs[1].shape();
    ComptimeOption::Some(KeySlots { table: Fusion::load(table).build(1), heads: Divisor::new(pool[1]), pool: pool[2] })
}

pub(super) fn head_rows(view: &View, width: usize) -> HeadRows {
    let mut starts = [Layout::new(view.layout.axes().take(view.shape().len() - 1), view.layout.offset())];
    HeadRows {
        memory: Memory::reading(view, width),
        axes: Axes::coalesce(&mut starts),
        strides: Strides::new(&starts[0]),
        is_even: false,
    }
}
