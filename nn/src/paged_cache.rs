//! A paged KV cache: one pool of slots for all sequences, and a table that says which slots each sequence has.

use ferrule_graph::{AttentionMask, Builder, DType, Result, Size, Var, shape};

use crate::kv_cache::{PAST, PRESENT};
use crate::{Scope, ensure};

/// The cache of a batch whose sequences differ in length, join and leave, and may share a prefix.
///
/// Each attention layer gets the inputs `past.NAME.key` and `past.NAME.value`, of `[heads, slots, features]`, which a stream
/// [ties](crate::CACHE_TIES) to their outputs and updates in place. Slot 0 must stay zero. All layers share these `I32` inputs:
///
/// | Input | Shape | Holds |
/// | --- | --- | --- |
/// | [`POSITIONS`](Self::POSITIONS) | `[batch, tokens]` | The position of each new token in its sequence |
/// | [`WRITTEN`](Self::WRITTEN) | `[batch, tokens]` | The slot that it goes to |
/// | [`TABLE`](Self::TABLE) | `[batch, keys]` | The slot of each position of a sequence, and then any padding |
/// | [`STATES`](Self::STATES) | `[batch]` | The row of each sequence's [recurrent state](Self::recurrent) |
#[derive(Clone, Copy, Debug)]
pub struct PagedCache<'g> {
    dtype: DType,
    positions: Var<'g>,
    written: Var<'g>,
    table: Var<'g>,
    states: Var<'g>,
    /// Values whose only axis has as many elements as there are slots, and rows of states.
    slots: Var<'g>,
    rows: Var<'g>,
}

impl<'g> PagedCache<'g> {
    /// The name of an input.
    pub const POSITIONS: &'static str = "cache.positions";
    /// The name of an input.
    pub const WRITTEN: &'static str = "cache.written";
    /// The name of an input.
    pub const TABLE: &'static str = "cache.table";
    /// The name of an input.
    pub const STATES: &'static str = "cache.states";
    /// The label of the pools' free axis.
    pub const SLOTS: &'static str = "slots";
    /// That of the recurrent states'.
    pub const ROWS: &'static str = "sequences";

    /// Declares the inputs for a step of so many new `tokens` for each of a `batch`. Keys and values are stored as `dtype`: a
    /// float, or `I8` with a scale for each head of each slot.
    pub fn new(g: &'g Builder, dtype: DType, batch: &Size, tokens: &Size) -> Result<Self> {
        ensure!(dtype.is_half() || matches!(dtype, DType::F32 | DType::I8), "a cache cannot be {dtype}");
        Ok(Self {
            dtype,
            positions: g.input(Self::POSITIONS, DType::I32, shape![batch, tokens])?,
            written: g.input(Self::WRITTEN, DType::I32, shape![batch, tokens])?,
            table: g.input(Self::TABLE, DType::I32, shape![batch, g.symbol("keys")])?,
            states: g.input(Self::STATES, DType::I32, shape![batch])?,
            slots: g.iota(g.symbol(Self::SLOTS))?,
            rows: g.iota(g.symbol(Self::ROWS))?,
        })
    }

    /// The position of each new token.
    pub fn positions(&self) -> Var<'g> {
        self.positions
    }

    /// For a recurrent layer: calls `step` with each sequence's `F32` state of this shape, which is zero at its first
    /// position. `step` gives the next state, and the result. The states are the input `past.NAME`.
    pub fn recurrent(
        &self,
        name: &str,
        shape: &[usize],
        step: impl FnOnce(Var<'g>) -> Result<[Var<'g>; 2]>,
    ) -> Result<Var<'g>> {
        let g = self.table.builder();
        let sizes = shape.iter().map(Size::from);
        let all = g.input(&format!("{PAST}{name}"), DType::F32, [self.rows.size(0)?].into_iter().chain(sizes))?;
        let ones = std::iter::repeat_n(Size::ONE, shape.len());
        let goes_on = self.positions.i((.., 0))?.greater(0)?.reshape([self.states.size(0)?].into_iter().chain(ones))?;
        let [next, result] = step(goes_on.select(all.gather(0, self.states)?, 0)?)?;
        g.output(&format!("{PRESENT}{name}"), all.scatter(0, self.states, next, None)?)?;
        Ok(result)
    }

    /// Stores the `new` keys and values, and gives those that the queries may see. `mask` is told where they end.
    pub(crate) fn extended(
        &self,
        scope: &Scope<'g>,
        new: [Var<'g>; 2],
        mask: &mut AttentionMask<'g>,
    ) -> Result<[Var<'g>; 2]> {
        let g = scope.builder();
        let mut table = self.table;
        let mut ends = (self.positions + 1)?;
        if let Some(window) = mask.window {
            let keys = table.size(1)?;
            let first = (ends.i((.., ..1))? - Size::from(window))?.relu()?;
            let seen = (g.iota((ends.size(1)? + (window - 1)).min(&keys))?.cast(DType::I32)? + first)?;
            table = table.gather_elements(1, seen.minimum(keys - 1)?)?;
            ends = (ends - first)?;
        }
        if mask.sinks.is_some() {
            table = table.pad(&[(Size::ZERO, Size::ZERO), (Size::ONE, Size::ZERO)], 0)?;
            ends = (ends + 1)?;
        }
        mask.key_ends = Some(ends);
        Ok([self.rows_of(&scope.name_of("key"), new[0], table)?, self.rows_of(&scope.name_of("value"), new[1], table)?])
    }

    fn rows_of(&self, name: &str, new: Var<'g>, table: Var<'g>) -> Result<Var<'g>> {
        if self.dtype != DType::I8 {
            return self.through_pool(name, new.cast(self.dtype)?, table)?.cast(new.dtype());
        }
        let scales = (new.abs()?.max(&[-1])?.unsqueeze(-1)?.maximum(1e-30)? / 127.0)?;
        let codes = self.through_pool(name, (new / scales)?.round()?.cast(DType::I8)?, table)?;
        codes.cast(new.dtype())? * self.through_pool(&format!("{name}_scale"), scales, table)?
    }

    /// Writes `[batch, heads, tokens, features]` to a pool, and reads the slots of `table` back in that form.
    fn through_pool(&self, name: &str, new: Var<'g>, table: Var<'g>) -> Result<Var<'g>> {
        let g = new.builder();
        let pool =
            g.input(&format!("{PAST}{name}"), new.dtype(), shape![new.size(1)?, self.slots.size(0)?, new.size(3)?])?;
        let pool = pool.scatter(1, self.written.flatten(0, 1)?, new.transpose(0, 1)?.flatten(1, 2)?, None)?;
        g.output(&format!("{PRESENT}{name}"), pool)?;
        pool.gather(1, table)?.transpose(0, 1)
    }
}
