//! Semantic search: embeds each paragraph of some text files, then ranks them by cosine similarity to a query.
//!
//!     cargo run --release --example search -- docs/*.md --query "the model is too big for one GPU"

mod pretrained;

use std::io;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Error, Result, bail, ensure};
use clap::Parser;
use ferrule_api::{DType, Session};
use indicatif::ProgressIterator;
use tokenizers::{PaddingParams, PaddingStrategy, Tokenizer, TruncationParams};

use pretrained::{Pretrained, has_input, token_input, top_k};

const BATCH_SIZE: usize = 16;
const MAX_TOKENS: usize = 256;
const SHOWN_CHARACTERS: usize = 160;

/// Finds the paragraphs that are closest in meaning to a query.
#[derive(Parser)]
#[command(mut_arg("model", |model| model.default_value("hf:Xenova/all-MiniLM-L6-v2")))]
struct Arguments {
    /// Text files, with an empty line between paragraphs
    #[arg(required = true)]
    files: Vec<PathBuf>,
    /// What to look for [default: each line of standard input]
    #[arg(long)]
    query: Vec<String>,
    /// The number of paragraphs to show
    #[arg(long, default_value_t = 3)]
    top: usize,
    #[command(flatten)]
    pretrained: Pretrained,
}

struct Passage {
    /// The file and the line.
    location: String,
    text: String,
}

struct Embedder {
    session: Session,
    tokenizer: Tokenizer,
}

impl Embedder {
    fn new(pretrained: &Pretrained) -> Result<Self> {
        let mut tokenizer = pretrained.tokenizer()?;
        let padding = PaddingParams {
            strategy: PaddingStrategy::BatchLongest,
            ..tokenizer.get_padding().cloned().unwrap_or_default()
        };
        let truncation = TruncationParams { max_length: MAX_TOKENS, ..TruncationParams::default() };
        tokenizer.with_padding(Some(padding)).with_truncation(Some(truncation)).map_err(Error::msg)?;
        Ok(Self { session: pretrained.session()?, tokenizer })
    }

    /// An embedding of length 1 for each text.
    fn embed(&self, texts: Vec<&str>) -> Result<Vec<Vec<f32>>> {
        let encodings = self.tokenizer.encode_batch(texts, true).map_err(Error::msg)?;
        let mut inputs = Vec::new();
        for name in ["input_ids", "attention_mask", "token_type_ids"] {
            if has_input(&self.session, name) {
                inputs.push((name, token_input(name, &encodings)?));
            }
        }
        let hidden_states = self.session.run(inputs)?[0].cast(DType::F32)?;
        let [_, tokens, hidden_size] = **hidden_states.shape() else {
            bail!("the model's first output is {}, not a hidden state for each token", hidden_states.shape());
        };
        let mut embeddings = Vec::new();
        for (encoding, states) in encodings.iter().zip(hidden_states.values()?.chunks(tokens * hidden_size)) {
            embeddings.push(mean_pool(states, encoding.get_attention_mask(), hidden_size));
        }
        Ok(embeddings)
    }
}

/// The mean of one text's hidden states, without those of its padding, scaled to length 1.
fn mean_pool(states: &[f32], attention_mask: &[u32], hidden_size: usize) -> Vec<f32> {
    let mut sums = vec![0.0; hidden_size];
    for (state, &mask) in states.chunks(hidden_size).zip(attention_mask) {
        for (sum, value) in sums.iter_mut().zip(state) {
            *sum += mask as f32 * value;
        }
    }
    let norm = dot(&sums, &sums).sqrt();
    sums.iter().map(|sum| sum / norm).collect()
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn read_passages(files: &[PathBuf]) -> Result<Vec<Passage>> {
    let mut passages = Vec::new();
    for file in files {
        let content = std::fs::read_to_string(file).with_context(|| file.display().to_string())?;
        let lines: Vec<_> = (1..).zip(content.lines().map(str::trim)).collect();
        for paragraph in lines.split(|(_, line)| line.is_empty()).filter(|paragraph| !paragraph.is_empty()) {
            let text = paragraph.iter().map(|(_, line)| *line).collect::<Vec<_>>().join(" ");
            let (first_line, _) = paragraph[0];
            passages.push(Passage { location: format!("{}:{first_line}", file.display()), text });
        }
    }
    ensure!(!passages.is_empty(), "the files hold no text");
    Ok(passages)
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let mut passages = read_passages(&arguments.files)?;
    // A batch of passages of similar length needs little padding.
    passages.sort_by_key(|passage| passage.text.len());
    let embedder = Embedder::new(&arguments.pretrained)?;

    let started = Instant::now();
    let mut index = Vec::new();
    for batch in passages.chunks(BATCH_SIZE).progress() {
        let texts = batch.iter().map(|passage| passage.text.as_str()).collect();
        index.extend(embedder.embed(texts)?);
    }
    eprintln!("embedded {} paragraphs in {:.1?}", index.len(), started.elapsed());

    if arguments.query.is_empty() {
        for query in io::stdin().lines() {
            print_matches(&embedder, &passages, &index, &query?, arguments.top)?;
        }
    } else {
        for query in &arguments.query {
            print_matches(&embedder, &passages, &index, query, arguments.top)?;
        }
    }
    Ok(())
}

/// Prints the `top` passages that are closest to `query`. The `index` has each passage's embedding.
fn print_matches(embedder: &Embedder, passages: &[Passage], index: &[Vec<f32>], query: &str, top: usize) -> Result<()> {
    let query = embedder.embed(vec![query])?.remove(0);
    // For vectors of length 1, the dot product is the cosine similarity.
    let similarities: Vec<f32> = index.iter().map(|embedding| dot(embedding, &query)).collect();
    for (position, similarity) in top_k(&similarities, top) {
        let Passage { location, text } = &passages[position];
        println!("{similarity:.3}  {location}  {text:.SHOWN_CHARACTERS$}");
    }
    println!();
    Ok(())
}
