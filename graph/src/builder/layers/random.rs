//! Counter-based random numbers: a hash of a seed and each element's position. They are the same on every device.

use crate::error::ensure;
use crate::{BinaryOp, Builder, DType, RandomState, Result, Size, Var};

impl Builder {
    /// Three `U32` words that a session gives anew in each call, to seed [`Var::uniform`]. See [`RandomState`].
    pub fn random_state(&self) -> Result<Var<'_>> {
        if let Some(state) = self.input_named(RandomState::INPUT) {
            return Ok(state);
        }
        if let Some((example, _)) = &mut self.0.borrow_mut().example {
            example.entry(RandomState::INPUT.into()).or_insert_with(|| RandomState::default().to_tensor());
        }
        self.input(RandomState::INPUT, DType::U32, [3])
    }
}

impl Var<'_> {
    /// `F32` numbers that are uniform strictly between 0 and 1, from this `U32` seed. The elements are those from
    /// number `first` on of the seed's sequence, which repeats after 2³².
    pub fn uniform(self, shape: &[Size], first: Option<Self>) -> Result<Self> {
        let is_word = |x: Self| x.dtype() == DType::U32 && x.rank() == 0;
        ensure!(is_word(self) && first.is_none_or(is_word), "a seed and a position must be u32 with no axes");
        let g = self.builder;
        let key = (self + 0x9e37_79b9_i64)?.hash32()?;
        let start = first.map_or(Ok(key), |first| first + key)?;
        // A row's start plus a column, so that all the work on elements fuses with what reads them.
        let positions = match shape {
            [] => start,
            [rows @ .., columns] => {
                let starts = ((g.iota(Size::product(rows))?.cast(DType::U32)? * columns.clone())? + start)?;
                (starts.reshape([rows, &[Size::ONE]].concat())? + g.iota(columns)?.cast(DType::U32))?
            }
        };
        let bits = positions.hash32()?.xor(key)?.hash32()?;
        (bits.binary(BinaryOp::ShiftRight, 9)?.cast(DType::F32)? + 0.5)? / (1 << 23)
    }

    /// Mixes an integer `key` into these `U32` words. Use it to derive an independent seed for each node or iteration.
    pub fn hash_combine(self, key: Self) -> Result<Self> {
        (self.hash32()? + key.cast(DType::U32))?.hash32()
    }

    /// MurmurHash3's finaliser of each `U32`: a bijection in which each bit changes about half of the others.
    pub fn hash32(self) -> Result<Self> {
        let folded = |x: Self, bits: i32| x.xor(x.binary(BinaryOp::ShiftRight, bits));
        folded((folded((folded(self, 16)? * 0x85eb_ca6b_i64)?, 13)? * 0xc2b2_ae35_i64)?, 16)
    }
}
