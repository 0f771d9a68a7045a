//! Flash attention on tensor cores whose [layout](super::layout) is known. See Dao, "FlashAttention-2" (2023).
//!
//! A subgroup has some queries to itself. Their scores, the online softmax and the running sums never leave its
//! registers, so shared memory holds only a step's keys and values. Those are stored in an [order](ColumnOrder) that gives
//! each thread neighbouring keys, so that it reads a mask or a bias in vectors.

use cubecl::prelude::*;

use super::flash_attention::AttentionArgs;
use super::layout::{COLUMNS, ColumnOrder, ROWS, spread};
use super::matrix::{Matrix, Role};
use super::register_flash_tile::RegisterFlashTile;
use super::{Float4, pack_pair, store_rows};
use crate::access::{CHUNK, Chunk, StoreBatch, snapshot};
use crate::kernels::flash_attention::{HeadRows, KeySlots, finalize_row, key_row};
use crate::shader::{Kernel, argument, opaque_one, workgroup};

argument! {
    /// The scores' program is [built by rows](crate::access::Fusion::build_by_rows).
    struct RegisterFlashAttention {
        args: AttentionArgs,
    }
    comptime {
        tile: RegisterFlashTile,
    }
}

impl Kernel for RegisterFlashAttention {
    const NAME: &'static str = "register_flash_attention";
    const ROLLED: bool = true;
    const SUBGROUPS: bool = true;

    fn threads(&self) -> usize {
        self.tile.threads()
    }

    fn expand(scope: &Scope, this: &RegisterFlashAttentionExpand) {
        flash_attention::expand(scope, &this.args, this.tile);
    }
}

/// What a subgroup keeps of its queries. Fragments count the head fastest, and a thread's rows count those of one fragment fastest.
#[derive(CubeType)]
struct Queries {
    group: usize,
    /// The first, in its group.
    first: usize,
    fragments: Sequence<Matrix>,
    sums: Sequence<Matrix>,
    /// For each row of this thread, the greatest score so far, and the total of its own weights.
    row_max: Array<f32>,
    total: Array<f32>,
}

#[cube]
fn flash_attention(this: &AttentionArgs, #[comptime] tile: RegisterFlashTile) {
    let mut shared = Shared::<[Chunk]>::new_slice(comptime![tile.shared()]);
    if workgroup() < this.workgroups {
        let (group, block) = this.blocks.divide(workgroup());
        let first_row = block * comptime![tile.height()];
        let (first_key, end_key) =
            this.visible_keys(group, first_row, comptime![(tile.height(), tile.fragment.subgroup)]);
        let step = comptime![tile.step()];
        let threads = comptime![tile.threads()];
        let key_block = comptime![HeadBlock::of_keys(tile, 0)];
        let value_block = comptime![HeadBlock::of_keys(tile, 1)];
        let mut keys = Array::<Chunk>::new(comptime![tile.fetches()[0]]);
        let mut values = Array::<Chunk>::new(comptime![tile.fetches()[1]]);
        fetch(&this.keys, &this.slots, group, first_key, this.kv_len, &mut keys, key_block);
        let mut queries = load_queries(this, group, first_row, &mut shared, tile);
        fetch(&this.values, &this.slots, group, first_key, this.kv_len, &mut values, value_block);
        for start in range_stepped(first_key, end_key, step) {
            store_rows(
                &mut shared,
                &keys,
                comptime![(0, key_block.chunks | 1)],
                comptime![(step, key_block.chunks)],
                threads,
            );
            sync_cube();
            fetch(&this.keys, &this.slots, group, start + step, this.kv_len, &mut keys, key_block);
            let mut scores = scores(this, &queries, &shared, start, tile);
            let weights = update_softmax(&mut queries, &mut scores, tile);
            store_rows(
                &mut shared,
                &values,
                comptime![(tile.values_at(), value_block.chunks | 1)],
                comptime![(step, value_block.chunks)],
                threads,
            );
            sync_cube();
            fetch(&this.values, &this.slots, group, start + step, this.kv_len, &mut values, value_block);
            add_values(&queries, &weights, &shared, tile);
        }
        write_result(this, &queries, &mut shared, tile);
    }
}

/// The rows of heads that a workgroup fetches at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct HeadBlock {
    /// The chunks of a row, of which only those with the first `size` elements exist.
    chunks: usize,
    size: usize,
    threads: usize,
    /// The order of the rows within each fragment.
    order: Option<ColumnOrder>,
}

impl HeadBlock {
    /// Of the keys (0) or the values (1).
    fn of_keys(tile: RegisterFlashTile, input: usize) -> Self {
        Self {
            chunks: tile.head_chunks()[input],
            size: [tile.qk_dim, tile.v_dim][input],
            threads: tile.threads(),
            order: Some(tile.key_order()),
        }
    }
}

/// Loads this thread's part of a group's rows from `start` on. Rows from `end` on are zero.
#[cube]
fn fetch(
    source: &HeadRows,
    slots: &ComptimeOption<KeySlots>,
    group: usize,
    start: usize,
    end: usize,
    fetched: &mut Array<Chunk>,
    #[comptime] block: HeadBlock,
) {
    let first = source.start(group * end);
    #[unroll]
    for i in 0..fetched.len() {
        let item = UNIT_POS as usize + comptime![i * block.threads];
        let place = item / block.chunks;
        let column = item % block.chunks * CHUNK;
        let offset = if comptime![block.order.is_some()] {
            spread(place, comptime![block.order.unwrap().steps()])
        } else {
            place
        };
        let row = start + offset;
        #[comptime]
        let position = match slots {
            ComptimeOption::Some(_) => source.start(key_row(slots, group, row, end)),
            ComptimeOption::None => source.after(first, group * end, row),
        };
        fetched[i] = Chunk::new(0u32);
        if (row < end) && (column < block.size) {
            fetched[i] = source.memory.chunk(position + column);
        }
    }
}

#[cube]
fn load_queries(
    this: &AttentionArgs,
    group: usize,
    first_row: usize,
    shared: &mut Shared<[Chunk]>,
    #[comptime] tile: RegisterFlashTile,
) -> Queries {
    let fragment = comptime![tile.fragment];
    let block = comptime![HeadBlock { order: None, ..HeadBlock::of_keys(tile, 0) }];
    let pitch = comptime![block.chunks | 1];
    let mut fetched = Array::<Chunk>::new(comptime![(tile.height() * block.chunks).div_ceil(block.threads)]);
    fetch(&this.queries, &ComptimeOption::new_None(), group, first_row, this.rows, &mut fetched, block);
    store_rows(shared, &fetched, comptime![(0, pitch)], comptime![(tile.height(), block.chunks)], block.threads);
    sync_cube();
    let own = PLANE_POS as usize * comptime![tile.rows * fragment.rows];
    let mut fragments = Sequence::<Matrix>::new();
    let mut sums = Sequence::<Matrix>::new();
    #[unroll]
    for i in 0..tile.rows {
        #[unroll]
        for part in 0..comptime![tile.head_fragments()[0]] {
            let at = own * pitch + comptime![i * fragment.rows * pitch + part * fragment.k / CHUNK];
            fragments.push(Matrix::load(&*shared, at, pitch, Role::Left, fragment));
        }
        #[unroll]
        for _ in 0..comptime![tile.head_fragments()[1]] {
            sums.push(Matrix::zeros(Role::Sums, fragment));
        }
    }
    sync_cube();
    let rows = comptime![tile.rows * tile.thread_rows()];
    let mut row_max = Array::<f32>::new(rows);
    let mut total = Array::<f32>::new(rows);
    #[unroll]
    for row in 0..rows {
        row_max[row] = f32::NEG_INFINITY;
        total[row] = 0.0f32;
    }
    Queries { group, first: first_row + own, fragments, sums, row_max, total }
}

/// The place among a thread's scores of an `element` of the fragment in this row and column.
fn score_at(tile: RegisterFlashTile, row: usize, column: usize, element: usize) -> usize {
    (row * tile.keys + column) * tile.layouts.sums.len() + element
}

/// The place among a thread's scores of its key number `key` in its row number `row`.
fn score_of(tile: RegisterFlashTile, row: usize, key: usize) -> usize {
    let run = tile.key_order().run();
    score_at(tile, row / tile.thread_rows(), key / run, tile.element(row % tile.thread_rows(), key % run))
}

/// How far a thread's key number `key` lies from its first.
fn key_offset(tile: RegisterFlashTile, key: usize) -> usize {
    let run = tile.key_order().run();
    key / run * tile.fragment.k + key % run
}

/// This thread's scores of the keys from `start` on.
#[cube]
fn scores(
    this: &AttentionArgs,
    queries: &Queries,
    shared: &Shared<[Chunk]>,
    start: usize,
    #[comptime] tile: RegisterFlashTile,
) -> Array<f32> {
    let fragment = comptime![tile.fragment];
    let layout = comptime![tile.layouts.sums];
    let parts = comptime![tile.head_fragments()[0]];
    let pitch = comptime![tile.head_chunks()[0] | 1];
    let mut scores = Array::<f32>::new(comptime![score_at(tile, tile.rows, 0, 0)]);
    #[unroll]
    for j in 0..tile.keys {
        let mut products = Sequence::<Matrix>::new();
        #[unroll]
        for _ in 0..tile.rows {
            products.push(Matrix::zeros(Role::Sums, fragment));
        }
        #[unroll]
        for part in 0..parts {
            let at = comptime![j * fragment.columns * pitch + part * fragment.k / CHUNK].runtime();
            let keys = Matrix::load(shared, at, pitch, Role::RightTransposed, fragment);
            #[unroll]
            for i in 0..tile.rows {
                products[i].add_product(&queries.fragments[comptime![i * parts + part]], &keys);
            }
        }
        #[unroll]
        for number in 0..comptime![tile.rows * layout.len()] {
            let i = comptime![number / layout.len()];
            let element = comptime![number % layout.len()];
            scores[comptime![score_at(tile, i, j, element)]] = products[i].get(element);
        }
    }

    let lane = UNIT_POS_PLANE as usize;
    let first_row = queries.first + spread(lane, comptime![layout.lane_steps(ROWS)]);
    let first_key = start + spread(lane, comptime![tile.key_order().lane_steps()]);
    let rows = comptime![tile.rows * tile.thread_rows()];
    let keys = comptime![tile.keys * tile.key_order().run()];
    let width = this.scores.width();
    #[unroll]
    for row in 0..rows {
        let offset =
            comptime![row / tile.thread_rows() * fragment.rows + layout.offsets(ROWS)[row % tile.thread_rows()]];
        let query = this.scores.row(queries.group * this.rows + min(first_row + offset, this.rows - 1));
        #[unroll]
        for vector in 0..comptime![keys / width] {
            let key = min(first_key + comptime![key_offset(tile, vector * width)], this.kv_len - width);
            if comptime![width == 4] {
                let mut products = Float4::new(0.0);
                #[unroll]
                for lane in 0..4usize {
                    products.insert(lane, scores[comptime![score_of(tile, row, 4 * vector + lane)]]);
                }
                let modified = this.scores.transform_in::<Float4>(&query, key, products);
                #[unroll]
                for lane in 0..4usize {
                    scores[comptime![score_of(tile, row, 4 * vector + lane)]] = modified.extract(lane);
                }
            } else {
                let at = comptime![score_of(tile, row, vector)];
                scores[at] = this.scores.transform_in::<f32>(&query, key, scores[at]);
            }
        }
    }
    // Unlike a branch, a loop is not turned into selections that every step would pay for.
    for _ in 0..select(start + comptime![tile.step()] > this.kv_len, opaque_one(), 0usize) {
        #[unroll]
        for number in 0..comptime![rows * keys] {
            let at = comptime![score_of(tile, number / keys, number % keys)];
            let exists = first_key + comptime![key_offset(tile, number % keys)] < this.kv_len;
            scores[at] = select(exists, scores[at], f32::NEG_INFINITY);
        }
    }
    scores
}

/// One step of the online softmax, which rescales the sums. Gives the weights, with the keys counting fastest.
#[cube]
fn update_softmax(
    queries: &mut Queries,
    scores: &mut Array<f32>,
    #[comptime] tile: RegisterFlashTile,
) -> Sequence<Matrix> {
    let layout = comptime![tile.layouts.sums];
    let run = comptime![tile.key_order().run()];
    let parts = comptime![tile.head_fragments()[1]];
    #[unroll]
    for row in 0..comptime![tile.rows * tile.thread_rows()] {
        let old_max = snapshot::<f32>(queries.row_max[row]);
        let mut row_max = old_max;
        #[unroll]
        for key in 0..comptime![tile.keys * run] {
            // A NaN that `max` drops still reaches the total.
            row_max = max(row_max, scores[comptime![score_of(tile, row, key)]]);
        }
        #[unroll]
        for bit in 0..comptime![tile.fragment.subgroup.ilog2() as usize] {
            if comptime![layout.lane_steps(COLUMNS)[bit] > 0] {
                row_max = max(row_max, plane_shuffle_xor(row_max, comptime![1u32 << bit]));
            }
        }
        let shift = select(row_max == f32::NEG_INFINITY, 0.0f32, row_max);
        let rescale = (old_max - shift).exp();
        let mut total = queries.total[row] * rescale;
        #[unroll]
        for key in 0..comptime![tile.keys * run] {
            let at = comptime![score_of(tile, row, key)];
            scores[at] = (scores[at] - shift).exp();
            total += scores[at];
        }
        queries.row_max[row] = row_max;
        queries.total[row] = total;
        #[unroll]
        for number in 0..comptime![parts * run] {
            let sums = &queries.sums[comptime![row / tile.thread_rows() * parts + number / run]];
            let element = comptime![tile.element(row % tile.thread_rows(), number % run)];
            sums.set(element, sums.get(element) * rescale);
        }
    }
    let mut all = Sequence::<Matrix>::new();
    #[unroll]
    for number in 0..comptime![tile.rows * tile.keys] {
        let weights = Matrix::zeros(Role::Left, tile.fragment);
        let first = comptime![score_at(tile, number / tile.keys, number % tile.keys, 0)];
        #[unroll]
        for pair in 0..comptime![layout.len() / 2] {
            let low = scores[comptime![first + tile.element_of_sums(2 * pair)]];
            let high = scores[comptime![first + tile.element_of_sums(2 * pair + 1)]];
            let word = pack_pair(low, high, tile.fragment.operands);
            weights.set_half(comptime![2 * pair], word, 0usize);
            weights.set_half(comptime![2 * pair + 1], word, 1usize);
        }
        all.push(weights);
    }
    all
}

/// `P·V`: adds the step's values, times their weights, to the sums.
#[cube]
fn add_values(
    queries: &Queries,
    weights: &Sequence<Matrix>,
    shared: &Shared<[Chunk]>,
    #[comptime] tile: RegisterFlashTile,
) {
    let fragment = comptime![tile.fragment];
    let parts = comptime![tile.head_fragments()[1]];
    let pitch = comptime![tile.head_chunks()[1] | 1];
    #[unroll]
    for number in 0..comptime![tile.keys * parts] {
        let j = comptime![number / parts];
        let part = comptime![number % parts];
        let at = comptime![tile.values_at() + j * fragment.k * pitch + part * fragment.columns / CHUNK].runtime();
        let values = Matrix::load(shared, at, pitch, Role::Right, fragment);
        #[unroll]
        for i in 0..tile.rows {
            queries.sums[comptime![i * parts + part]].add_product(&weights[comptime![i * tile.keys + j]], &values);
        }
    }
}

/// Divides the sums by their totals, and passes them through shared memory so that the stores coalesce.
#[cube]
fn write_result(
    this: &AttentionArgs,
    queries: &Queries,
    shared: &mut Shared<[Chunk]>,
    #[comptime] tile: RegisterFlashTile,
) {
    let fragment = comptime![tile.fragment];
    let run = comptime![tile.key_order().run()];
    let parts = comptime![tile.head_fragments()[1]];
    #[unroll]
    for row in 0..comptime![tile.rows * tile.thread_rows()] {
        let mut total = select(queries.row_max[row] == f32::NEG_INFINITY, 0.0f32, queries.total[row]);
        #[unroll]
        for bit in 0..comptime![fragment.subgroup.ilog2() as usize] {
            if comptime![tile.layouts.sums.lane_steps(COLUMNS)[bit] > 0] {
                total += plane_shuffle_xor(total, comptime![1u32 << bit]);
            }
        }
        let factor = finalize_row(Float4::new(1.0), total, this.finalize).extract(0usize);
        #[unroll]
        for number in 0..comptime![parts * run] {
            let sums = &queries.sums[comptime![row / tile.thread_rows() * parts + number / run]];
            let element = comptime![tile.element(row % tile.thread_rows(), number % run)];
            sums.set(element, select(total > 0.0, sums.get(element) * factor, factor));
        }
    }
    let pitch = comptime![tile.staged_pitch()];
    let own = PLANE_POS as usize * comptime![fragment.rows * pitch];
    let rounds = comptime![parts.div_ceil(tile.staged())];
    #[unroll]
    for number in 0..comptime![tile.rows * rounds] {
        let i = comptime![number / rounds];
        let first = comptime![number % rounds * tile.staged()];
        let count = comptime![tile.staged().min(parts - first)];
        let row_vectors = comptime![count * fragment.columns / 4];
        sync_cube();
        #[unroll]
        for part in 0..count {
            let sums = &queries.sums[comptime![i * parts + first + part]];
            sums.store(shared, own + comptime![part * fragment.columns / 4], pitch);
        }
        sync_cube();
        let mut batch = StoreBatch::<Float4>::new();
        #[unroll]
        for round in 0..comptime![(fragment.rows * row_vectors).div_ceil(fragment.subgroup)] {
            let item = UNIT_POS_PLANE as usize + comptime![round * fragment.subgroup];
            let line = item / row_vectors;
            let row = queries.first + comptime![i * fragment.rows] + line;
            let column = comptime![first * fragment.columns] + item % row_vectors * 4;
            let sums = Float4::reinterpret(shared[own + line % fragment.rows * pitch + item % row_vectors]);
            let is_valid = (line < fragment.rows) && (row < this.rows) && (column < tile.v_dim);
            batch.push((queries.group * this.rows + row) * tile.v_dim + column, is_valid, sums);
        }
        this.output.write_all::<Float4>(&batch);
    }
}
