//! Generates text with a language model: one prefill step over the prompt, then one decode step for each new token.
//! Neither the KV cache nor the logits leave the device. A second, small graph samples each token there.
//!
//!     cargo run --release --example generate -- "Why is the sky blue?"

mod pretrained;

use std::io::{self, Write};
use std::time::Instant;

use anyhow::{Context, Error, Result, ensure};
use clap::Parser;
use ferrule_api::graph::{Builder, ReduceOp, shape};
use ferrule_api::runtime::Data;
use ferrule_api::{DType, Options, Session, Stream, Tensor, inputs};
use serde::Deserialize;
use tokenizers::Tokenizer;

use pretrained::{Pretrained, has_input};

/// Min-p sampling: a token can be sampled only if its probability is at least this fraction of the greatest.
const MIN_P: f64 = 0.05;

/// Answers a prompt, or continues it with a model that is not trained to chat.
#[derive(Parser)]
#[command(mut_arg("model", |model| model.default_value("hf:HuggingFaceTB/SmolLM2-135M-Instruct")))]
struct Arguments {
    /// A question, or the start of a text
    prompt: String,
    /// Take the prompt as it is, without the ChatML template of a chat model
    #[arg(long)]
    raw: bool,
    /// The maximum number of tokens to generate
    #[arg(long, default_value_t = 256)]
    tokens: usize,
    /// 0 is greedy decoding, which takes the likeliest token; higher values give more varied text
    #[arg(long, default_value_t = 0.0)]
    temperature: f64,
    /// The seed for sampling
    #[arg(long, default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    pretrained: Pretrained,
}

/// From `config.json`.
#[derive(Deserialize)]
struct Config {
    /// The end-of-sequence token, or a list of them.
    eos_token_id: serde_json::Value,
    /// The context length.
    #[serde(alias = "n_positions")]
    max_position_embeddings: Option<usize>,
}

impl Config {
    fn is_eos(&self, token: u32) -> bool {
        match self.eos_token_id.as_array() {
            Some(tokens) => tokens.contains(&token.into()),
            None => self.eos_token_id == token,
        }
    }
}

/// A language model with its KV cache.
struct Decoder {
    stream: Stream,
    /// The number of tokens in the KV cache.
    cached_tokens: usize,
}

impl Decoder {
    fn new(session: &Session) -> Result<Self> {
        // The stream feeds each step's keys and values to the next step. It keeps them and the logits on the device.
        let stream = Stream::new(session, &[("present.*", "past_key_values.*")])?.keeping("logits")?;
        Ok(Self { stream, cached_tokens: 0 })
    }

    /// Appends `tokens` to the KV cache, and returns their logits as `[1, tokens, vocabulary]`.
    fn forward(&mut self, tokens: &[u32]) -> Result<Data> {
        let start = self.cached_tokens;
        let end = start + tokens.len();
        let mut feed = vec![
            ("input_ids".to_owned(), Tensor::from_fn(DType::I64, [1, tokens.len()], |i| i64::from(tokens[i]))?),
            ("attention_mask".into(), Tensor::new([1, end], vec![1i64; end])?),
            ("position_ids".into(), Tensor::new([1, tokens.len()], (start as i64..end as i64).collect())?),
            ("use_cache_branch".into(), Tensor::vector(vec![start > 0])),
        ];
        feed.retain(|(name, _)| has_input(self.stream.session(), name));
        if start == 0 {
            // Prefill starts from an empty KV cache.
            feed = inputs::with_initial_state(&self.stream, feed)?;
        }
        let logits = self.stream.run(feed)?["logits"].clone();
        self.cached_tokens = end;
        Ok(logits)
    }
}

/// Picks the next token on the model's device.
struct Sampler {
    session: Session,
    random: fastrand::Rng,
}

impl Sampler {
    /// Builds the sampling graph for logits of the same type and vocabulary as `like`.
    fn new(model: &Session, like: &Data, temperature: f64, seed: u64) -> Result<Self> {
        let random = fastrand::Rng::with_seed(seed);
        let vocabulary = *like.shape().last().context("the logits have no axes")?;

        let g = Builder::new();
        let positions = g.symbol("positions");
        let logits = g.input("logits", like.dtype(), shape![1, positions.clone(), vocabulary])?;
        let seed = g.input("seed", DType::U32, shape![])?;
        // Only the last position's logits predict a new token.
        let mut scores = logits.slice(1, positions - 1, 1, 1)?.cast(DType::F32)?;
        if temperature > 0.0 {
            // The logarithm of each token's probability, relative to the likeliest token's.
            let relative = ((scores - scores.reduce(ReduceOp::Max, &[2])?)? / temperature)?;
            // The Gumbel-max trick: with the noise -log(-log(u)) added, the argmax is a sample from the softmax.
            let uniform = seed.uniform(&relative.shape(), None)?;
            let noisy = (relative - (-uniform.log()?)?.log()?)?;
            let is_too_unlikely = relative.less(MIN_P.ln())?;
            scores = is_too_unlikely.select(g.constant(Tensor::scalar(f32::NEG_INFINITY)), noisy)?;
        }
        g.output("token", scores.reduce(ReduceOp::ArgMax, &[2])?)?;

        let session = Session::new(g.finish(), model.backends().to_vec(), Options::default())?;
        Ok(Self { session, random })
    }

    fn sample(&mut self, logits: Data) -> Result<u32> {
        let seed = Tensor::scalar(self.random.u32(..));
        let outputs = self.session.run([("logits", logits), ("seed", seed.into())])?;
        Ok(outputs["token"].values::<i64>()?[0] as u32)
    }
}

fn tokenize_prompt(tokenizer: &Tokenizer, arguments: &Arguments) -> Result<Vec<u32>> {
    let is_chat_model = tokenizer.token_to_id("<|im_start|>").is_some();
    let text = if is_chat_model && !arguments.raw {
        format!("<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n", arguments.prompt)
    } else {
        arguments.prompt.clone()
    };
    Ok(tokenizer.encode(text, true).map_err(Error::msg)?.get_ids().to_vec())
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    ensure!(arguments.temperature >= 0.0, "the temperature must not be negative");
    let tokenizer = arguments.pretrained.tokenizer()?;
    let config: Config = arguments.pretrained.json("config.json")?;
    let prompt = tokenize_prompt(&tokenizer, &arguments)?;
    let context_length = config.max_position_embeddings.unwrap_or(usize::MAX);
    ensure!(
        (1..=context_length).contains(&prompt.len()),
        "the prompt has {} tokens, not 1 to {context_length}",
        prompt.len()
    );
    let session = arguments.pretrained.session()?;
    let mut decoder = Decoder::new(&session)?;

    // Prefill: the whole prompt in one step.
    let started = Instant::now();
    let mut logits = decoder.forward(&prompt)?;
    let mut sampler = Sampler::new(&session, &logits, arguments.temperature, arguments.seed)?;
    let prefill_time = started.elapsed();

    // Decode: one token in each step.
    let mut detokenizer = tokenizer.decode_stream(true);
    let mut stdout = io::stdout();
    for generated in 1..=arguments.tokens {
        let token = sampler.sample(logits)?;
        if config.is_eos(token) {
            break;
        }
        // A token that ends inside a character gives no text until the next one completes it.
        if let Some(text) = detokenizer.step(token).map_err(Error::msg)? {
            write!(stdout, "{text}")?;
            stdout.flush()?;
        }
        if generated == arguments.tokens || decoder.cached_tokens == context_length {
            break;
        }
        logits = decoder.forward(&[token])?;
    }
    let decode_time = started.elapsed() - prefill_time;
    writeln!(stdout)?;

    let steps = decoder.cached_tokens - prompt.len();
    let rate = steps as f64 / decode_time.as_secs_f64();
    eprintln!(
        "the prompt's {} tokens took {prefill_time:.0?}; then {steps} at {rate:.1} tokens a second",
        prompt.len()
    );
    Ok(())
}
