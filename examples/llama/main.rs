//! A Llama that is written with `nn`, in `model.rs`. It answers a question from its safetensors, and can first be taught
//! an answer with LoRA.
//!
//!     cargo run --release --example llama -- "What is the capital of France?"
//!     cargo run --release --example llama -- "Who are you?" --teach "I am a llama who lives in a tensor."

mod model;
#[path = "../pretrained/mod.rs"]
mod pretrained;

use std::time::Instant;

use anyhow::{Context, Error, Result};
use clap::Parser;
use ferrule_api::graph::{Builder, shape};
use ferrule_api::nn::{self, Lora, Weights};
use ferrule_api::train::{IGNORED_LABEL, Recipe, Training};
use ferrule_api::{DType, Options, Session, Stream, Tensor, backends};

use model::{Config, llama};
use pretrained::Pretrained;

const END_OF_TURN: &str = "<|im_end|>";

/// Teaching ends at this loss, or after so many steps.
const LEARNT: f64 = 0.05;
const MAX_STEPS: usize = 100;

/// Answers a question with a Llama that uses the ChatML template.
#[derive(Parser)]
#[command(mut_arg("model", |model| model.default_value("hf:HuggingFaceTB/SmolLM2-135M-Instruct")))]
#[command(mut_arg("onnx", |onnx| onnx.hide(true)))]
struct Arguments {
    /// The question
    prompt: String,
    /// Fine-tune low-rank adapters until the model gives this answer
    #[arg(long, value_name = "ANSWER")]
    teach: Option<String>,
    /// The maximum number of tokens to generate
    #[arg(long, default_value_t = 64)]
    tokens: usize,
    #[command(flatten)]
    pretrained: Pretrained,
}

fn row(tokens: &[i64]) -> Result<Tensor> {
    Ok(Tensor::new([1, tokens.len()], tokens.to_vec())?)
}

/// The weights with adapters that make `answer` follow `prompt`.
fn teach(
    weights: &Weights,
    config: &Config,
    lora: &Lora,
    [prompt, answer]: [&[i64]; 2],
    device: &str,
) -> Result<Weights> {
    // Each position predicts the next token, and only the answer counts.
    let tokens = row(&[prompt, answer].concat())?.i((.., ..-1))?;
    let labels = row(&[&vec![IGNORED_LABEL; prompt.len() - 1], answer].concat())?;
    let training = Training::new(&Recipe::adamw(2e-3), |net| {
        let tokens = net.input("tokens", DType::I64, tokens.shape())?;
        let logits = llama(tokens.array(), &net.scope(weights).with_lora(lora), config);
        net.cross_entropy(logits, net.input("labels", DType::I64, tokens.shape())?)
    })?;
    let mut trainer = training.start(backends(device, None)?, Options::default())?;
    for step in 1..=MAX_STEPS {
        let loss = trainer.step([("tokens", tokens.clone()), ("labels", labels.clone())])?.loss;
        eprintln!("step {step}: loss {loss:.3}");
        if loss < LEARNT {
            break;
        }
    }
    Ok(trainer.weights()?.into_iter().collect())
}

/// A stream whose each step takes new tokens, and gives the likeliest next one.
fn decoder(weights: &Weights, config: &Config, lora: Option<&Lora>, device: &str) -> Result<Stream> {
    let g = Builder::new();
    let mut scope = weights.scope(&g).with_cache(DType::F32);
    if let Some(lora) = lora {
        scope = scope.with_lora(lora);
    }
    let tokens = g.input("tokens", DType::I64, shape![1, g.symbol("positions")])?;
    g.output("next", llama(tokens.array(), &scope, config).i((0, -1)).argmax(-1))?;
    drop(scope);
    Ok(Stream::new(&Session::new(g.finish(), backends(device, None)?, Options::default())?, nn::CACHE_TIES)?)
}

fn main() -> Result<()> {
    let Arguments { prompt, teach: answer, tokens: max_tokens, pretrained } = Arguments::parse();
    let config: Config = pretrained.json("config.json")?;
    let tokenizer = pretrained.tokenizer()?;
    let encode = |text: String| -> Result<Vec<i64>> {
        Ok(tokenizer.encode(text, false).map_err(Error::msg)?.get_ids().iter().map(|&id| id.into()).collect())
    };
    let prompt = encode(format!("<|im_start|>user\n{prompt}{END_OF_TURN}\n<|im_start|>assistant\n"))?;
    let end = tokenizer.token_to_id(END_OF_TURN).context("the model does not use the ChatML template")?;

    let mut weights = pretrained.weights()?;
    let lora = answer.is_some().then(|| Lora::new(8, 16.0, &["q_proj", "v_proj"]));
    if let Some((answer, lora)) = answer.zip(lora.as_ref()) {
        weights = teach(&weights, &config, lora, [&prompt, &encode(answer + END_OF_TURN)?], &pretrained.device)?;
    }

    let mut stream = decoder(&weights, &config, lora.as_ref(), &pretrained.device)?;
    let mut inputs = nn::empty_caches(stream.session().signature(), 1)?;
    inputs.push(("tokens".into(), row(&prompt)?));
    let mut generated = Vec::new();
    let mut times = Vec::new();
    while generated.len() < max_tokens {
        let started = Instant::now();
        let next = stream.run(inputs)?["next"].to_host()?.at(0).to_i64();
        times.push(started.elapsed());
        if next == i64::from(end) {
            break;
        }
        generated.push(next as u32);
        inputs = vec![("tokens".into(), row(&[next])?)];
    }
    println!("{}", tokenizer.decode(&generated, true).map_err(Error::msg)?);
    times.sort();
    if let Some(median) = times.get(times.len() / 2) {
        eprintln!("{median:.2?} for each token");
    }
    Ok(())
}
