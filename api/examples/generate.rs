//! Writes text with a language model, token by token. The cache of keys and values never leaves the device.
//!
//!     cargo run --release --example generate -- "Why is the sky blue?"

mod pretrained;

use std::io::{self, Write};
use std::time::Instant;

use anyhow::{Context, Error, Result, ensure};
use clap::Parser;
use ferrule_api::{DType, Stream, Tensor, inputs};
use serde::Deserialize;
use tokenizers::Tokenizer;

use pretrained::{Pretrained, best, takes};

/// Sampling considers this many of the likeliest tokens.
const CANDIDATES: usize = 40;

/// Answers a prompt, or continues it with a model that is not trained to chat.
#[derive(Parser)]
#[command(mut_arg("model", |model| model.default_value("hf:HuggingFaceTB/SmolLM2-135M-Instruct")))]
struct Flags {
    /// A question, or the start of a text
    prompt: String,
    /// Take the prompt as it is, even for a model that knows ChatML's turns
    #[arg(long)]
    raw: bool,
    /// The most tokens to write
    #[arg(long, default_value_t = 256)]
    tokens: usize,
    /// 0 takes the likeliest token each time; more is more varied
    #[arg(long, default_value_t = 0.0)]
    temperature: f32,
    /// For the random choices
    #[arg(long, default_value_t = 0)]
    seed: u64,
    #[command(flatten)]
    pretrained: Pretrained,
}

/// From `config.json`.
#[derive(Deserialize)]
struct Config {
    /// One token, or a list.
    eos_token_id: serde_json::Value,
    #[serde(alias = "n_positions")]
    max_position_embeddings: Option<usize>,
}

impl Config {
    fn ends_text(&self, token: u32) -> bool {
        self.eos_token_id == token || self.eos_token_id.as_array().is_some_and(|ends| ends.contains(&token.into()))
    }
}

struct Decoder<'s> {
    stream: Stream<'s>,
    /// The number of tokens in the cache.
    length: usize,
}

impl Decoder<'_> {
    /// Reads `tokens`, and gives the score of each token that could follow.
    fn advance(&mut self, tokens: &[u32]) -> Result<Vec<f32>> {
        let (start, end) = (self.length, self.length + tokens.len());
        let mut given = vec![
            ("input_ids".to_owned(), Tensor::from_fn(DType::I64, [1, tokens.len()], |i| i64::from(tokens[i]))?),
            ("attention_mask".into(), Tensor::new([1, end], vec![1i64; end])?),
            ("position_ids".into(), Tensor::new([1, tokens.len()], (start as i64..end as i64).collect())?),
            ("use_cache_branch".into(), Tensor::vector(vec![start > 0])),
        ];
        given.retain(|(name, _)| takes(self.stream.session(), name));
        if start == 0 {
            given = inputs::with_initial_state(&self.stream, given)?;
        }
        let logits = self.stream.run(given)?.get("logits").context("the model has no output \"logits\"")?.to_host()?;
        self.length = end;
        let vocabulary = *logits.shape().last().context("the logits have no axes")?;
        Ok(logits.cast(DType::F32)?.values::<f32>()?[logits.len() - vocabulary..].to_vec())
    }
}

fn sample(logits: &[f32], temperature: f32, random: &mut fastrand::Rng) -> u32 {
    // With Gumbel noise added, the greatest logit is a draw from their softmax.
    let noisy = |(token, logit): (usize, f32)| (token, logit - temperature * (-random.f32().max(1e-9).ln()).ln());
    let drawn = best(logits, CANDIDATES).into_iter().map(noisy).max_by(|a, b| a.1.total_cmp(&b.1));
    drawn.map_or(0, |(token, _)| token as u32)
}

fn encode(tokenizer: &Tokenizer, flags: &Flags) -> Result<Vec<u32>> {
    let text = match !flags.raw && tokenizer.token_to_id("<|im_start|>").is_some() {
        true => format!("<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n", flags.prompt),
        false => flags.prompt.clone(),
    };
    Ok(tokenizer.encode(text, true).map_err(Error::msg)?.get_ids().to_vec())
}

fn main() -> Result<()> {
    let flags = Flags::parse();
    ensure!(flags.temperature >= 0.0, "the temperature must not be negative");
    let (tokenizer, config) = (flags.pretrained.tokenizer()?, flags.pretrained.json::<Config>("config.json")?);
    let (prompt, context) = (encode(&tokenizer, &flags)?, config.max_position_embeddings.unwrap_or(usize::MAX));
    ensure!((1..=context).contains(&prompt.len()), "the prompt has {} tokens, not 1 to {context}", prompt.len());
    let session = flags.pretrained.session()?;
    let mut decoder = Decoder { stream: Stream::new(&session, &[("present.*", "past_key_values.*")])?, length: 0 };

    let started = Instant::now();
    let mut logits = decoder.advance(&prompt)?;
    let reading = started.elapsed();
    let (mut text, mut random) = (tokenizer.decode_stream(true), fastrand::Rng::with_seed(flags.seed));
    for written in 1..=flags.tokens {
        let token = sample(&logits, flags.temperature, &mut random);
        if config.ends_text(token) {
            break;
        }
        write!(io::stdout(), "{}", text.step(token).map_err(Error::msg)?.unwrap_or_default())?;
        io::stdout().flush()?;
        if written == flags.tokens || decoder.length == context {
            break;
        }
        logits = decoder.advance(&[token])?;
    }
    let (steps, writing) = (decoder.length - prompt.len(), started.elapsed() - reading);
    writeln!(io::stdout())?;
    let rate = steps as f64 / writing.as_secs_f64();
    eprintln!("the prompt's {} tokens took {reading:.0?}; then {steps} at {rate:.1} tokens a second", prompt.len());
    Ok(())
}
