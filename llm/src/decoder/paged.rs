//! A checkpoint's decoder: any number of sequences in one step, over a paged cache that grows as it is needed.
//!
//! A sequence that has ended is kept until its pages are needed, so that the next turn of a conversation reads only what is
//! new. Recurrent state cannot be cut back, so with such layers only a whole earlier sequence is taken over.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use ferrule_nn::CACHE_TIES;
use ferrule_runtime::{Backend, Data, Options, Result, Session, Stream};

use super::graph::{LIKELIEST, LOGITS, Pool, StepRow, step_inputs};
use super::pages::{PAGE, Pages, Slots};
use super::{Decoder, Logits, SequenceId, Settings, common_len};
use crate::Checkpoint;
use crate::checkpoint::EMBEDDINGS;
use crate::gguf::StoredTensor;

/// The cache starts with so many pages, and grows by at least a half.
const MIN_PAGES: usize = 16;

/// The most sequences that are kept after their end.
const MAX_KEPT: usize = 64;

pub(crate) struct PagedDecoder {
    embeddings: StoredTensor,
    /// It holds the pools.
    stream: Stream,
    /// With recurrent layers, a step of one token has a graph of its own. This is the stream that is not in use, and whether
    /// that is the one for such steps.
    other: Option<(Stream, bool)>,
    pools: Vec<(String, Pool)>,
    options: Options,
    pages: Pages,
    /// The rows of the recurrent states.
    rows: usize,
    running: BTreeMap<SequenceId, Sequence>,
    /// The oldest first.
    kept: VecDeque<Sequence>,
    next_id: u64,
}

#[derive(Default)]
struct Sequence {
    tokens: Vec<u32>,
    slots: Slots,
    row: Option<usize>,
}

impl PagedDecoder {
    pub(crate) fn new(
        checkpoint: &Checkpoint,
        backends: &[Arc<dyn Backend>],
        options: Options,
        settings: &Settings,
    ) -> Result<Self> {
        let options = checkpoint.options(options);
        let stream = |is_decode: bool| {
            let graph = checkpoint.graph(settings, options.precision, is_decode)?;
            Stream::new(&Session::new(graph, backends.to_vec(), options.clone())?, CACHE_TIES)?.keeping(LOGITS)
        };
        let general = stream(false)?;
        let ports = &general.session().signature().inputs;
        let pools: Vec<(String, Pool)> =
            ports.iter().filter_map(|port| Some((port.name.clone(), Pool::of(port)?))).collect();
        let is_recurrent = pools.iter().any(|(_, pool)| pool.is_recurrent);
        Ok(Self {
            embeddings: checkpoint.tensors[EMBEDDINGS].clone(),
            stream: general,
            other: if is_recurrent { Some((stream(true)?, true)) } else { None },
            pools,
            options,
            pages: Pages::new(),
            rows: 0,
            running: BTreeMap::new(),
            kept: VecDeque::new(),
            next_id: 0,
        })
    }

    fn is_recurrent(&self) -> bool {
        self.other.is_some()
    }

    fn forget_oldest(&mut self) -> bool {
        let oldest = self.kept.pop_front();
        oldest.inspect(|sequence| self.pages.release(&sequence.slots)).is_some()
    }

    /// Makes so many pages free.
    fn make_room(&mut self, pages: usize) -> Result<()> {
        while self.pages.free() < pages && self.forget_oldest() {}
        if self.pages.free() < pages {
            let count = self.pages.count();
            let wanted = (count + pages - self.pages.free()).max(count + count / 2).max(MIN_PAGES);
            self.options.clone().limit(|| self.grow(false, wanted * PAGE))?;
            self.pages.grow_to(wanted);
        }
        Ok(())
    }

    /// A row of the recurrent states that no sequence has.
    fn free_row(&mut self) -> Result<usize> {
        loop {
            let is_free = |row: &usize| self.running.values().chain(&self.kept).all(|own| own.row != Some(*row));
            if let Some(row) = (0..self.rows).find(is_free) {
                return Ok(row);
            }
            if !self.forget_oldest() {
                let rows = self.rows + 1 + self.rows / 2;
                self.options.clone().limit(|| self.grow(true, rows))?;
                self.rows = rows;
            }
        }
    }

    /// Lengthens the pools of one kind, on their device and one at a time.
    fn grow(&mut self, is_recurrent: bool, len: usize) -> Result<()> {
        for (name, pool) in self.pools.iter().filter(|(_, pool)| pool.is_recurrent == is_recurrent) {
            let held = self.stream.state().find(|(own, _)| own == name).and_then(|(_, value)| value.cloned());
            let old = held.map_or_else(|| pool.zeros(0).map(Data::from), Ok)?;
            // After a failure, some pools may be longer than the others.
            let new = old.resized(pool.axis, len.max(old.shape()[pool.axis]))?;
            self.stream.replace(name, Some(new))?;
        }
        Ok(())
    }

    /// Moves the pools to the stream for steps of one token, or to the other.
    fn choose_stream(&mut self, is_decode: bool) -> Result<()> {
        let Some((other, other_is_decode)) = self.other.as_mut().filter(|(_, own)| *own == is_decode) else {
            return Ok(());
        };
        for (name, _) in &self.pools {
            other.replace(name, self.stream.replace(name, None)?)?;
        }
        std::mem::swap(other, &mut self.stream);
        *other_is_decode = !is_decode;
        Ok(())
    }

    /// Drops all pools, which leaves them alike again after a failure.
    fn reset(&mut self) {
        self.stream.reset();
        self.pages = Pages::new();
        self.rows = 0;
        self.kept.clear();
    }
}

impl Decoder for PagedDecoder {
    fn session(&self) -> &Session {
        self.stream.session()
    }

    fn max_batch(&self) -> usize {
        usize::MAX
    }

    fn start(&mut self, prefix: &[u32]) -> (SequenceId, usize) {
        let continued = (0..self.kept.len()).filter(|&index| prefix.starts_with(&self.kept[index].tokens));
        let continued = continued.max_by_key(|&index| self.kept[index].tokens.len());
        let continued_len = continued.map_or(0, |index| self.kept[index].tokens.len());
        let others = self.running.values().chain(&self.kept).map(|other| (common_len(&other.tokens, prefix), other));
        let sequence = match others.max_by_key(|(len, _)| *len) {
            Some((len, other)) if len > continued_len && !self.is_recurrent() => {
                Sequence { tokens: prefix[..len].to_vec(), slots: self.pages.share(&other.slots, len), row: None }
            }
            _ => continued.and_then(|index| self.kept.remove(index)).unwrap_or_default(),
        };
        let reused = sequence.tokens.len();
        self.next_id += 1;
        self.running.insert(SequenceId(self.next_id), sequence);
        (SequenceId(self.next_id), reused)
    }

    fn forward(&mut self, batch: &[(SequenceId, &[u32])], all: bool) -> Result<Logits> {
        let count = batch.first().map_or(0, |(_, tokens)| tokens.len());
        self.choose_stream(count == 1)?;
        self.make_room(batch.iter().map(|(id, _)| self.running[id].slots.pages_for(count)).sum())?;
        for (id, tokens) in batch {
            let row = match self.running[id].row {
                None if self.is_recurrent() => Some(self.free_row()?),
                row => row,
            };
            let sequence = self.running.get_mut(id).expect("it has been started");
            sequence.row = row;
            sequence.tokens.extend_from_slice(tokens);
            self.pages.extend(&mut sequence.slots, count);
        }
        let row = |&(id, tokens): &(SequenceId, _)| {
            let Sequence { slots, row, .. } = &self.running[&id];
            StepRow { tokens, slots: &slots.all, state: row.unwrap_or(0) as i32 }
        };
        let inputs = step_inputs(&self.embeddings, &batch.iter().map(row).collect::<Vec<_>>(), all)?;
        let outputs = self.stream.run(inputs)?;
        let each = if all { count } else { 1 };
        Ok(Logits {
            values: outputs[LOGITS].clone(),
            rows: (1..=batch.len()).map(|number| number * each - 1).collect(),
            likeliest: Some(outputs[LIKELIEST].to_host()?.to_vec()?),
        })
    }

    fn finish(&mut self, id: SequenceId, is_intact: bool) {
        let Some(sequence) = self.running.remove(&id) else { return };
        if is_intact && !sequence.tokens.is_empty() {
            self.kept.push_back(sequence);
        } else {
            self.pages.release(&sequence.slots);
        }
        if self.kept.len() > MAX_KEPT {
            self.forget_oldest();
        }
        if !is_intact && self.running.is_empty() {
            self.reset();
        }
    }
}
