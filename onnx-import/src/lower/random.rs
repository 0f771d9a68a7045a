//! An independent stream of random numbers for each node, loop iteration and call.

use std::cell::RefCell;
use std::collections::HashMap;

use ferrule_graph::{DType, Result, Size, Var};

use super::Call;

/// The random operators of one graph so far.
#[derive(Default)]
pub(super) struct RandomStreams<'g> {
    /// The random state that a body is given. The main graph has the builder's.
    given: Option<Var<'g>>,
    /// How often the nodes of each name have drawn, as they do again in each iteration of an unrolled loop.
    counts: RefCell<HashMap<String, u32>>,
}

impl<'g> RandomStreams<'g> {
    pub(super) fn given(state: Option<Var<'g>>) -> Self {
        Self { given: state, counts: RefCell::default() }
    }
}

impl<'g> Call<'_, 'g> {
    /// New `F32` numbers that are uniform strictly between 0 and 1. With the node's own `seed`, they depend only on
    /// that and on the number of the call and the iteration.
    pub(crate) fn draw_uniform(&self, shape: &[Size], seed: Option<u32>) -> Result<Var<'g>> {
        let count = self.word(self.count_draw())?;
        let state = self.random_state()?;
        let word = |index: usize| state.slice(0, index, 1, 1)?.squeeze(&[0]);
        let call = word(2)?.hash_combine(count)?;
        match seed {
            Some(seed) => self.word(seed)?.hash_combine(call)?.uniform(shape, Some(call)),
            None => {
                let name = self.word(self.name_hash())?;
                word(0)?.hash_combine(name)?.hash_combine(call)?.uniform(shape, Some(word(1)?.hash_combine(call)?))
            }
        }
    }

    /// The random state for the bodies of this node, in a model that draws at all.
    pub(super) fn random_state_for_bodies(&self) -> Result<Option<Var<'g>>> {
        if !self.scope.context.document.is_random {
            return Ok(None);
        }
        let key = self.word(self.name_hash())?.hash_combine(self.word(self.count_draw())?)?;
        self.random_state()?.hash_combine(key).map(Some)
    }

    fn random_state(&self) -> Result<Var<'g>> {
        self.scope.context.random_streams.given.map_or_else(|| self.g.random_state(), Ok)
    }

    /// The number of this node's earlier draws.
    fn count_draw(&self) -> u32 {
        let mut counts = self.scope.context.random_streams.counts.borrow_mut();
        let count = counts.entry(self.origin().name().into()).or_default();
        *count += 1;
        *count - 1
    }

    /// The FNV-1a hash of the node's name.
    fn name_hash(&self) -> u32 {
        self.origin().name().bytes().fold(0x811c_9dc5, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
    }

    fn word(&self, value: u32) -> Result<Var<'g>> {
        self.g.scalar(DType::U32, i64::from(value))
    }
}
