//! Draws tokens on the model's device, so that the logits never leave it.
//!
//! With Gumbel noise added to the scores, the highest is a draw from their softmax. Top-k and top-p need no sort: a second
//! pass counts and weighs the tokens above the one that was drawn. If those fill the quota, the draw is repeated among them,
//! with the same noise. That ends with the highest of all tokens that pass, which is an exact draw from those.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use ferrule_runtime::graph::{Array, BinaryOp, Builder, DType, Graph, Size, Tensor, shape};
use ferrule_runtime::{Backend, Data, Error, Options, Result, Session};

use super::Sampling;

/// One token to draw.
pub(super) struct Draw<'a> {
    pub(super) row: usize,
    pub(super) sampling: &'a Sampling,
    pub(super) seed: u32,
    pub(super) prompt: &'a [u32],
    pub(super) output: &'a [u32],
    /// A bit for each token that may come, if not all may.
    pub(super) allowed: Option<Vec<u32>>,
}

/// What a graph of the sampler is made for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Variant {
    dtype: DType,
    rank: usize,
    vocabulary: usize,
    has_penalties: bool,
    has_mask: bool,
    has_noise: bool,
}

pub(super) struct Sampler {
    backends: Vec<Arc<dyn Backend>>,
    options: Options,
    sessions: HashMap<Variant, Session>,
}

pub(super) fn not_a_number() -> Error {
    Error::Input("the model's logits are not numbers: its weights are damaged, or it overflows this precision".into())
}

impl Draw<'_> {
    /// Whether it is just the likeliest token.
    pub(super) fn is_plain(&self) -> bool {
        self.sampling.temperature == 0.0 && !self.sampling.has_penalties() && self.allowed.is_none()
    }

    /// Each token that has a penalty, with what is subtracted from its logit.
    fn penalties(&self) -> BTreeMap<u32, f32> {
        let mut penalties = BTreeMap::new();
        if self.sampling.has_penalties() {
            for &token in self.output {
                *penalties.entry(token).or_insert(self.sampling.presence_penalty) += self.sampling.frequency_penalty;
            }
        }
        if self.sampling.repetition_penalty != 1.0 {
            for &token in self.prompt {
                penalties.entry(token).or_insert(0.0);
            }
        }
        penalties
    }
}

impl Sampler {
    pub(super) fn new(backends: Vec<Arc<dyn Backend>>, options: Options) -> Self {
        Self { backends, options, sessions: HashMap::new() }
    }

    /// A token for each of the `draws`, or none where the logits are not numbers.
    pub(super) fn draw(&mut self, logits: &Data, draws: &[&Draw<'_>]) -> Result<Vec<Option<u32>>> {
        let vocabulary = logits.shape().last().copied().unwrap_or(1);
        let column = |of: &dyn Fn(&Sampling) -> f32| {
            Tensor::from_fn(DType::F32, [draws.len(), 1], |index| of(draws[index].sampling))
        };
        let mut inputs: Vec<(&str, Data)> = vec![
            ("logits", logits.clone()),
            ("rows", Tensor::vector(draws.iter().map(|draw| draw.row as i32).collect()).into()),
        ];
        let penalties = penalty_inputs(draws, vocabulary);
        let variant = Variant {
            dtype: logits.dtype(),
            rank: logits.shape().rank(),
            vocabulary,
            has_penalties: !penalties.is_empty(),
            has_mask: draws.iter().any(|draw| draw.allowed.is_some()),
            has_noise: draws.iter().any(|draw| draw.sampling.temperature > 0.0),
        };
        inputs.extend(penalties);
        if variant.has_mask {
            let words = vocabulary.div_ceil(32);
            let word =
                |index: usize| draws[index / words].allowed.as_ref().map_or(u32::MAX, |bits| bits[index % words]);
            inputs.push((
                "allowed",
                Tensor::new([draws.len(), words], (0..draws.len() * words).map(word).collect())?.into(),
            ));
        }
        if variant.has_noise {
            let sharpness =
                |own: &Sampling| if own.temperature > 0.0 { own.temperature.recip().min(1e30) } else { 1.0 };
            inputs.push(("sharpness", column(&sharpness)?.into()));
            inputs.push(("noise", column(&|own| f32::from(own.temperature > 0.0))?.into()));
            inputs.push(("least", column(&|own| own.min_p.ln())?.into()));
            inputs.push(("seeds", Tensor::new([draws.len(), 1], draws.iter().map(|draw| draw.seed).collect())?.into()));
        }
        if !self.sessions.contains_key(&variant) {
            self.sessions.insert(variant, Session::new(variant.graph()?, self.backends.clone(), self.options.clone())?);
        }

        let mut floors = vec![f32::NEG_INFINITY; draws.len()];
        loop {
            let floor = Data::from(Tensor::new([draws.len(), 1], floors.clone())?);
            let outputs = self.sessions[&variant].run(inputs.iter().cloned().chain([("floors", floor)]))?;
            let mut is_settled = true;
            for (index, Draw { sampling, .. }) in draws.iter().enumerate().filter(|_| variant.has_noise) {
                let [score, above, mass] = ["score", "above", "mass"].map(|name| outputs[name].at(index).to_f64());
                let is_beyond = sampling.top_k.is_some_and(|k| above >= k as f64)
                    || (sampling.top_p < 1.0 && mass >= sampling.top_p.into());
                if is_beyond && score as f32 > floors[index] {
                    floors[index] = score as f32;
                    is_settled = false;
                }
            }
            if is_settled {
                let token = |index: usize| outputs["token"].at(index).to_i64().try_into().ok();
                return Ok((0..draws.len()).map(token).collect());
            }
        }
    }
}

/// None if no token has a penalty.
fn penalty_inputs(draws: &[&Draw<'_>], vocabulary: usize) -> Vec<(&'static str, Data)> {
    let mut places = Vec::new();
    let mut factors = Vec::new();
    let mut terms = Vec::new();
    for (row, draw) in draws.iter().enumerate() {
        for (token, term) in draw.penalties().into_iter().filter(|&(token, _)| (token as usize) < vocabulary) {
            places.push((row * vocabulary) as i32 + token as i32);
            factors.push(draw.sampling.repetition_penalty);
            terms.push(term);
        }
    }
    let Some(last) = places.len().checked_sub(1) else { return Vec::new() };
    // Repeating an entry changes nothing, and lets one plan serve many steps.
    let len = places.len().next_power_of_two().max(64);
    places.resize(len, places[last]);
    factors.resize(len, factors[last]);
    terms.resize(len, terms[last]);
    vec![
        ("places", Tensor::vector(places).into()),
        ("factors", Tensor::vector(factors).into()),
        ("terms", Tensor::vector(terms).into()),
    ]
}

impl Variant {
    fn graph(self) -> Result<Graph> {
        let g = Builder::new();
        let count = g.symbol("draws");
        let input = |name: &str, dtype: DType, shape: &[Size]| g.array(g.input(name, dtype, shape));
        let column = |name: &str, dtype: DType| input(name, dtype, &shape![count, 1]);
        let mut logits_shape: Vec<Size> = (1..self.rank).map(|_| g.symbol("rows")).collect();
        let all_rows = Size::product(&logits_shape);
        logits_shape.push(self.vocabulary.into());
        let logits = input("logits", self.dtype, &logits_shape).reshape(shape![all_rows, self.vocabulary]);
        let mut scores = logits.gather(0, input("rows", DType::I32, &shape![count])).cast(DType::F32);

        if self.has_penalties {
            let entries = shape![g.symbol("penalties")];
            let places = input("places", DType::I32, &entries);
            let factors = input("factors", DType::F32, &entries);
            let flat = scores.flatten(0, 1);
            let old = flat.gather(0, places);
            let new = old.greater(0).select(old / factors, old * factors) - input("terms", DType::F32, &entries);
            scores = flat
                .then(|flat| flat.scatter(0, places.var()?, new.var()?, None))
                .reshape(shape![count, self.vocabulary]);
        }
        if self.has_mask {
            let words = input("allowed", DType::U32, &shape![count, self.vocabulary.div_ceil(32)]).unsqueeze(2);
            let bits = words.then(|words| words.binary(BinaryOp::ShiftRight, g.iota(32)?.cast(DType::U32)?)).and(1);
            scores = bits.flatten(1, 2).slice(1, 0, self.vocabulary, 1).equal(1).select(scores, f64::NEG_INFINITY);
        }
        let highest = scores.max(&[1]).unsqueeze(1);
        let floors = column("floors", DType::F32);
        let argmax = |scores| Array::argmax(scores, 1).reshape(shape![count, 1]);
        let mut token = argmax(scores);
        if self.has_noise {
            let scores = (scores - highest) * column("sharpness", DType::F32);
            let words = column("seeds", DType::U32).then(|seeds| seeds.hash_combine(g.iota(self.vocabulary)?));
            let uniform =
                (words.then(|words| words.binary(BinaryOp::ShiftRight, 9)).cast(DType::F32) + 0.5) / (1 << 23);
            let noisy = scores - (-uniform.log()).log() * column("noise", DType::F32);
            let passes = scores.greater(floors).and(scores.greater_or_equal(column("least", DType::F32)));
            token = argmax(passes.select(noisy, f64::NEG_INFINITY));
            let score = scores.then(|scores| scores.gather_elements(1, token.var()?));
            let is_above = scores.greater(score).cast(DType::F32);
            g.output("score", score)?;
            g.output("above", is_above.sum(&[1]))?;
            g.output("mass", (scores.exp() * is_above).sum(&[1]) / scores.exp().sum(&[1]))?;
        }
        g.output("token", highest.abs().less(f64::INFINITY).select(token, -1))?;
        Ok(g.finish())
    }
}
