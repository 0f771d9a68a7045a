//! Finds passages by their meaning: embeds each paragraph of some text files, then answers queries.
//!
//!     cargo run --release --example search -- docs/*.md --query "the model is too big for one GPU"

mod pretrained;

use std::io;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Error, Result, bail, ensure};
use clap::Parser;
use ferrule_api::{DType, Session, Tensor};
use indicatif::ProgressIterator;
use tokenizers::{Encoding, PaddingParams, Tokenizer, TruncationParams};

use pretrained::{Pretrained, best, takes};

const BATCH: usize = 16;
const MOST_TOKENS: usize = 256;
const SHOWN_CHARACTERS: usize = 160;

/// Finds the paragraphs that are closest in meaning to a query.
#[derive(Parser)]
#[command(mut_arg("model", |model| model.default_value("hf:Xenova/all-MiniLM-L6-v2")))]
struct Flags {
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
    place: String,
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
            strategy: tokenizers::PaddingStrategy::BatchLongest,
            ..tokenizer.get_padding().cloned().unwrap_or_default()
        };
        let truncation = TruncationParams { max_length: MOST_TOKENS, ..TruncationParams::default() };
        tokenizer.with_padding(Some(padding)).with_truncation(Some(truncation)).map_err(Error::msg)?;
        Ok(Self { session: pretrained.session()?, tokenizer })
    }

    /// For each text the mean of its tokens' states, scaled to length 1.
    fn embed(&self, texts: Vec<&str>) -> Result<Vec<Vec<f32>>> {
        let rows = self.tokenizer.encode_batch(texts, true).map_err(Error::msg)?;
        let matrix = |part: fn(&Encoding) -> &[u32]| {
            Tensor::new([rows.len(), rows[0].len()], rows.iter().flat_map(part).map(|&id| i64::from(id)).collect())
        };
        let inputs = [
            ("input_ids", matrix(Encoding::get_ids)?),
            ("attention_mask", matrix(Encoding::get_attention_mask)?),
            ("token_type_ids", matrix(Encoding::get_type_ids)?),
        ];
        let states =
            self.session.run(inputs.into_iter().filter(|(name, _)| takes(&self.session, name)))?[0].cast(DType::F32)?;
        let [_, tokens, width] = **states.shape() else {
            bail!("the model's first output is {}, not a state for each token", states.shape());
        };
        let pool = |(row, states): (&Encoding, &[f32])| {
            let mut sum = vec![0.0; width];
            for (state, &mask) in states.chunks(width).zip(row.get_attention_mask()) {
                for (sum, value) in sum.iter_mut().zip(state) {
                    *sum += mask as f32 * value;
                }
            }
            let length = dot(&sum, &sum).sqrt();
            sum.iter().map(|value| value / length).collect()
        };
        Ok(rows.iter().zip(states.values()?.chunks(tokens * width)).map(pool).collect())
    }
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
            passages.push(Passage { place: format!("{}:{}", file.display(), paragraph[0].0), text });
        }
    }
    ensure!(!passages.is_empty(), "the files hold no text");
    Ok(passages)
}

fn main() -> Result<()> {
    let flags = Flags::parse();
    let mut passages = read_passages(&flags.files)?;
    // Neighbours of like length need little padding.
    passages.sort_by_key(|passage| passage.text.len());
    let embedder = Embedder::new(&flags.pretrained)?;

    let started = Instant::now();
    let mut index = Vec::new();
    for batch in passages.chunks(BATCH).progress() {
        index.extend(embedder.embed(batch.iter().map(|passage| &*passage.text).collect())?);
    }
    eprintln!("embedded {} paragraphs in {:.1?}", index.len(), started.elapsed());

    let typed = flags.query.is_empty().then(|| io::stdin().lines()).into_iter().flatten();
    for query in flags.query.into_iter().map(Ok).chain(typed) {
        let wanted = embedder.embed(vec![&query?])?.remove(0);
        let scores: Vec<_> = index.iter().map(|embedding| dot(embedding, &wanted)).collect();
        for (position, score) in best(&scores, flags.top) {
            let Passage { place, text } = &passages[position];
            println!("{score:.3}  {place}  {text:.SHOWN_CHARACTERS$}");
        }
        println!();
    }
    Ok(())
}
