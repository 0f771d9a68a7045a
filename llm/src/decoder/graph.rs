//! A checkpoint as a graph: one step for a batch of sequences over a paged cache.

use ferrule_nn::{self as nn, PagedCache, Weights};
use ferrule_runtime::graph::{Builder, DType, Dim, Graph, Port, Size, Source, Tensor, shape};
use ferrule_runtime::{Error, Options, Precision, Result};

use super::Settings;
use crate::Checkpoint;
use crate::architectures::Layer;
use crate::checkpoint::{EMBEDDINGS, Origin};
use crate::gguf::StoredTensor;

pub(super) const INPUT: &str = "embeddings";
/// The tokens whose logits are wanted, counted through the whole batch.
pub(super) const WANTED: &str = "wanted";
pub(super) const LOGITS: &str = "logits";
pub(super) const LIKELIEST: &str = "likeliest";

/// A table of slots is padded to a multiple of this, or of an eighth of its length, so that a plan serves many steps.
const MIN_PADDING: usize = 128;

const MAX_EXAMPLE_TOKENS: usize = 1 << 24;

/// What a step needs to know of one sequence.
pub(super) struct StepRow<'a> {
    /// The new tokens.
    pub(super) tokens: &'a [u32],
    /// The slots of all its tokens, the new ones included.
    pub(super) slots: &'a [i32],
    pub(super) state: i32,
}

impl Checkpoint {
    /// `options` as the model runs by default. A GGUF file allows half precision, as its own runtime does.
    pub fn options(&self, mut options: Options) -> Options {
        if options.precision == Precision::Auto && matches!(self.origin, Origin::Gguf(_)) {
            options.precision = Precision::F16;
        }
        options
    }

    /// The graph of one step, for inspecting and profiling. Its cache is a [`PagedCache`], and it takes the tokens'
    /// `embeddings`. With `is_decode` it is only for one new token in each sequence, which spares a recurrent layer its loop.
    pub fn graph(&self, settings: &Settings, precision: Precision, is_decode: bool) -> Result<Graph> {
        let config = &self.config;
        let weights = Weights::default();
        for (name, StoredTensor { data, format }) in &self.tensors {
            match format {
                Some(format) => weights.insert_blocks(name, data.clone(), *format),
                None => weights.insert(name, data.clone()),
            }
        }
        let allows_half = matches!(self.origin, Origin::Gguf(_)) && precision != Precision::F32;
        let cache_type = settings.cache.unwrap_or(if allows_half { DType::F16 } else { DType::F32 });

        let g = Builder::new();
        let batch = g.symbol("batch");
        let tokens = if is_decode { Size::ONE } else { g.symbol("tokens") };
        let mut x = g.input(INPUT, DType::F32, shape![batch, tokens, config.width])?.array();
        let wanted = g.input(WANTED, DType::I32, shape![g.symbol(WANTED)])?;
        let model = weights.scope(&g).with_paged_cache(PagedCache::new(&g, cache_type, &batch, &tokens)?);
        if self.architecture.scales_embeddings {
            x *= (config.width as f64).sqrt();
        }
        for (number, scope) in model.at("layers").each(config.layers.len()).enumerate() {
            let layer = Layer { number, scope, config };
            x += (self.architecture.mixer)(x, &layer);
            if number + 1 == config.layers.len() {
                // Nothing mixes positions from here on.
                x = x.flatten(0, 1).gather(0, wanted);
            }
            x += (self.architecture.feed_forward)(x, &layer);
        }
        let head = model.at(if model.has("lm_head.weight") { "lm_head" } else { "embed_tokens" });
        let mut logits =
            nn::linear(nn::rms_norm(x, model.at("norm"), config.epsilon), head.features(self.vocabulary()));
        if let Some(cap) = config.logit_cap {
            logits = (logits / cap).tanh() * cap;
        }
        g.output(LOGITS, logits)?;
        let is_number = !logits.max(&[1]).is_nan();
        g.output(LIKELIEST, is_number.select(logits.argmax(1), -1))?;
        drop(model);
        Ok(g.finish())
    }

    /// Inputs for that graph: so many new `tokens` for each of a `batch`, after `depth` others in a cache of zeros.
    pub fn example_inputs(
        &self,
        graph: &Graph,
        batch: usize,
        tokens: usize,
        depth: usize,
    ) -> Result<Vec<(String, Tensor)>> {
        let len = depth.saturating_add(tokens);
        if len > self.context() {
            return Err(Error::ContextFull { needed: len, context: self.context() });
        }
        if batch.saturating_mul(len) > MAX_EXAMPLE_TOKENS {
            return Err(Error::Input(format!("a step cannot have {batch} sequences of {len} tokens")));
        }
        let ids: Vec<u32> = (0..tokens).map(|position| (position * 7919 % self.vocabulary()) as u32).collect();
        let slots: Vec<i32> = (1..=batch * len).map(|slot| slot as i32).collect();
        let row = |(state, slots)| StepRow { tokens: &ids, slots, state };
        let rows: Vec<StepRow<'_>> = (0..).zip(slots.chunks(len.max(1))).map(row).collect();
        let mut inputs = step_inputs(&self.tensors[EMBEDDINGS], &rows, false)?;
        for port in graph.signature().inputs {
            if let Some(pool) = Pool::of(&port) {
                inputs.push((port.name, pool.zeros(if pool.is_recurrent { batch } else { slots.len() + 1 })?));
            }
        }
        Ok(inputs)
    }
}

/// The inputs of a step other than its pools. Each row has as many new tokens.
pub(super) fn step_inputs(embeddings: &StoredTensor, rows: &[StepRow<'_>], all: bool) -> Result<Vec<(String, Tensor)>> {
    let count = rows.first().map_or(0, |row| row.tokens.len());
    let longest = rows.iter().map(|row| row.slots.len()).max().unwrap_or(0);
    let keys = longest.next_multiple_of(MIN_PADDING.max(longest.next_power_of_two() / 16));
    let mut tokens = Vec::new();
    let mut positions = Vec::new();
    let mut written = Vec::new();
    let mut table = Vec::with_capacity(rows.len() * keys);
    for (number, row) in rows.iter().enumerate() {
        let first = row.slots.len() - count;
        tokens.extend_from_slice(row.tokens);
        positions.extend(first as i32..row.slots.len() as i32);
        written.extend_from_slice(&row.slots[first..]);
        table.extend_from_slice(row.slots);
        table.resize((number + 1) * keys, 0);
    }
    let wanted = (0..tokens.len()).filter(|token| all || (token + 1) % count == 0).map(|token| token as i32);
    let inputs = [
        (INPUT, Checkpoint::embed(embeddings, &tokens)?.reshape([rows.len(), count, embeddings.shape()[1]])?),
        (WANTED, Tensor::vector(wanted.collect())),
        (PagedCache::POSITIONS, Tensor::new([rows.len(), count], positions)?),
        (PagedCache::WRITTEN, Tensor::new([rows.len(), count], written)?),
        (PagedCache::TABLE, Tensor::new([rows.len(), keys], table)?),
        (PagedCache::STATES, Tensor::vector(rows.iter().map(|row| row.state).collect())),
    ];
    Ok(inputs.map(|(name, tensor)| (name.to_owned(), tensor)).into())
}

/// The form of an input that holds all sequences' keys, values or recurrent states.
pub(super) struct Pool {
    pub(super) dtype: DType,
    /// With 0 along `axis`.
    pub(super) shape: Vec<usize>,
    pub(super) axis: usize,
    pub(super) is_recurrent: bool,
}

impl Pool {
    pub(super) fn of(port: &Port) -> Option<Self> {
        let dims = port.shape.as_ref()?;
        let axis_of = |label: &str| dims.iter().position(|dim| matches!(dim, Dim::Free(own) if own == label));
        let recurrent = axis_of(PagedCache::ROWS);
        let shape = dims.iter().map(|dim| if let Dim::Fixed(size) = dim { *size } else { 0 }).collect();
        Some(Self {
            dtype: port.dtype?,
            shape,
            axis: recurrent.or(axis_of(PagedCache::SLOTS))?,
            is_recurrent: recurrent.is_some(),
        })
    }

    pub(super) fn zeros(&self, len: usize) -> Result<Tensor> {
        let mut shape = self.shape.clone();
        shape[self.axis] = len;
        Ok(Tensor::zeros(self.dtype, shape)?)
    }
}
