//! Writes text with a language model, token by token. Neither the cache of keys and values nor the
//! scores leave the device: a second, small graph draws each token there.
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

use pretrained::{Pretrained, takes};

/// A token is drawn only if it is at least this share as likely as the likeliest.
const LEAST_SHARE: f64 = 0.05;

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
    temperature: f64,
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
    /// Reads `tokens`, and gives for each the scores of the tokens that could follow.
    fn advance(&mut self, tokens: &[u32]) -> Result<Data> {
        let start = self.length;
        let end = self.length + tokens.len();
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
        let logits = self.stream.run(given)?["logits"].clone();
        self.length = end;
        Ok(logits)
    }
}

/// The graph that draws a token from the last row of scores like `logits`, with the noise of a `seed`.
fn sampler(decoder: &Session, logits: &Data, temperature: f64) -> Result<Session> {
    let g = Builder::new();
    let vocabulary = *logits.shape().last().context("the logits have no axes")?;
    let rows = g.symbol("rows");
    let logits = g.input("logits", logits.dtype(), shape![1, rows.clone(), vocabulary])?;
    let mut scores = logits.slice(1, rows - 1, 1, 1)?.cast(DType::F32)?;
    let seed = g.input("seed", DType::U32, shape![])?;
    if temperature > 0.0 {
        let relative = ((scores - scores.reduce(ReduceOp::Max, &[2])?)? / temperature)?;
        // With Gumbel noise added, the greatest score is a draw from their softmax.
        let noisy = (relative - (-seed.uniform(&relative.shape(), None)?.log()?)?.log()?)?;
        scores = relative.less(LEAST_SHARE.ln())?.select(g.constant(Tensor::scalar(f32::NEG_INFINITY)), noisy)?;
    }
    g.output("token", scores.reduce(ReduceOp::ArgMax, &[2])?)?;
    Ok(Session::new(g.finish(), decoder.backends().to_vec(), Options::default())?)
}

fn encode(tokenizer: &Tokenizer, flags: &Flags) -> Result<Vec<u32>> {
    let text = if !flags.raw && tokenizer.token_to_id("<|im_start|>").is_some() {
        format!("<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n", flags.prompt)
    } else {
        flags.prompt.clone()
    };
    Ok(tokenizer.encode(text, true).map_err(Error::msg)?.get_ids().to_vec())
}

fn main() -> Result<()> {
    let flags = Flags::parse();
    ensure!(flags.temperature >= 0.0, "the temperature must not be negative");
    let tokenizer = flags.pretrained.tokenizer()?;
    let config = flags.pretrained.json::<Config>("config.json")?;
    let prompt = encode(&tokenizer, &flags)?;
    let context = config.max_position_embeddings.unwrap_or(usize::MAX);
    ensure!((1..=context).contains(&prompt.len()), "the prompt has {} tokens, not 1 to {context}", prompt.len());
    let session = flags.pretrained.session()?;
    let stream = Stream::new(&session, &[("present.*", "past_key_values.*")])?.keeping("logits")?;
    let mut decoder = Decoder { stream, length: 0 };

    let started = Instant::now();
    let mut logits = decoder.advance(&prompt)?;
    let sampler = sampler(&session, &logits, flags.temperature)?;
    let reading = started.elapsed();
    let mut text = tokenizer.decode_stream(true);
    let mut random = fastrand::Rng::with_seed(flags.seed);
    for written in 1..=flags.tokens {
        let token = sampler.run([("logits", logits), ("seed", Tensor::scalar(random.u32(..)).into())])?["token"]
            .values::<i64>()?[0] as u32;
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
    let steps = decoder.length - prompt.len();
    let writing = started.elapsed() - reading;
    writeln!(io::stdout())?;
    let rate = steps as f64 / writing.as_secs_f64();
    eprintln!("the prompt's {} tokens took {reading:.0?}; then {steps} at {rate:.1} tokens a second", prompt.len());
    Ok(())
}
