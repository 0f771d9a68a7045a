//! Sort and top-k.

use cubecl::prelude::ComptimeOption;
use ferrule_runtime::graph::DType;

use super::Lowering;
use crate::access::{Divisor, Fusion, Memory, View};
use crate::error::Result;
use crate::kernels::sort::{RankSort, SortPass, TileSort};
use crate::scalar::Order;
use crate::shader::Launch;

/// A row is sorted by counting if it is very short, or if it is short and all rows take few comparisons.
const ALWAYS_COUNTED_LEN: usize = 64;
const MAX_COUNTED_LEN: usize = 1024;
const MAX_COMPARISONS: usize = 1 << 26;

/// The elements that a workgroup sorts. Their keys and indices fit the shared memory of any device.
const MIN_TILE: usize = 256;
const MAX_TILE: usize = 1024;

impl Lowering<'_> {
    /// Writes as many of the indices that sort the last axis as `output` holds.
    pub(crate) fn sort(&mut self, keys: &View, descending: bool, output: &View) -> Result<()> {
        let last = keys.shape().len() - 1;
        let wanted = output.shape()[last];
        let order = self.sorting_order(keys, descending, wanted)?;
        self.map(Fusion::load(&order.with(order.layout.slice(last, 0, wanted, 1))).stored_in(output));
        Ok(())
    }

    /// At least the first `wanted` of the `u32` indices that sort the last axis.
    pub(super) fn sorting_order(&mut self, keys: &View, descending: bool, wanted: usize) -> Result<View> {
        let len = keys.shape()[keys.shape().len() - 1];
        let elements = keys.elements();
        let order = Order { dtype: keys.dtype, descending, nan_first: descending };
        if len <= ALWAYS_COUNTED_LEN || (len <= MAX_COUNTED_LEN && elements * len <= MAX_COMPARISONS) {
            let indices = self.temporary(DType::U32, keys.shape())?;
            let stored = Fusion::store(&indices).build(1);
            let keys = Fusion::load(keys).build(1);
            let kernel = RankSort { keys, len: Divisor::new(len), elements, indices: stored, order };
            self.launches.push(Launch::over(kernel, elements));
            return Ok(indices);
        }
        let tile = len.next_power_of_two().clamp(MIN_TILE, MAX_TILE);
        let sorter = Sorter { keys, rows: elements / len, len, order, tile };
        if 2 * wanted <= tile { self.tournament(&sorter, wanted) } else { self.bitonic_sort(&sorter) }
    }

    /// The best of each tile go into the next round, until one tile is left.
    fn tournament(&mut self, sorter: &Sorter<'_>, wanted: usize) -> Result<View> {
        let mut shape = sorter.keys.shape().to_vec();
        let last = shape.len() - 1;
        let mut candidates = None;
        loop {
            let count = shape[last];
            shape[last] = count / sorter.tile * wanted + wanted.min(count % sorter.tile);
            let winners = self.temporary(DType::U32, &shape)?;
            self.launches.push(sorter.tiles(candidates.as_ref(), [2, sorter.tile], wanted, &winners));
            if count <= sorter.tile {
                return Ok(winners);
            }
            candidates = Some(winners);
        }
    }

    fn bitonic_sort(&mut self, sorter: &Sorter<'_>) -> Result<View> {
        let &Sorter { keys, rows, len, order, tile } = sorter;
        let indices = self.temporary(DType::U32, keys.shape())?;
        self.launches.push(sorter.tiles(None, [2, tile], tile, &indices));
        let pairs = len.next_power_of_two() / 2;
        for merge in tile.ilog2()..len.next_power_of_two().ilog2() {
            for bit in (tile.ilog2()..=merge).rev() {
                // The first pass of a merge compares mirror images, so that both runs may be sorted in the same
                // direction.
                let span = 1 << bit;
                let mask = if bit == merge { (2 << bit) - 1 } else { 1 << bit };
                let keys = Fusion::load(keys).build(1);
                let indices = Memory::writing(&indices, 1);
                let pass = SortPass { keys, indices, rows, len, pairs: Divisor::new(pairs), span, mask, order };
                self.launches.push(Launch::over(pass, rows * pairs));
            }
            self.launches.push(sorter.tiles(Some(&indices), [2 * tile; 2], tile, &indices));
        }
        Ok(indices)
    }
}

/// Keys of `[rows, len]`, which are sorted in tiles.
struct Sorter<'a> {
    keys: &'a View,
    rows: usize,
    len: usize,
    order: Order,
    tile: usize,
}

impl Sorter<'_> {
    fn tiles(
        &self,
        candidates: Option<&View>,
        [first_run, last_run]: [usize; 2],
        keep: usize,
        output: &View,
    ) -> Launch {
        let &Self { keys, rows, len, order, tile } = self;
        let count = candidates.map_or(len, |candidates| candidates.elements() / rows);
        let tiles = count.div_ceil(tile);
        let kernel = TileSort {
            keys: Fusion::load(keys).build(1),
            rows,
            len,
            candidates: candidates.map_or(ComptimeOption::None, |view| ComptimeOption::Some(Memory::reading(view, 1))),
            count,
            tiles: Divisor::new(tiles),
            first_run,
            last_run,
            keep,
            output: Memory::writing(output, 1),
            kept: output.elements() / rows,
            order,
            tile,
        };
        Launch::new(kernel, rows * tiles)
    }
}
