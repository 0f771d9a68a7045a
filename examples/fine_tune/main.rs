//! Fine-tunes a sentence encoder to tell what a message to a shop is about.
//!
//!     cargo run --release --example fine_tune -- --ask "my parcel never came"

#[path = "../plot/mod.rs"]
mod plot;
#[path = "../pretrained/mod.rs"]
mod pretrained;

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use clap::Parser;
use ferrule_api::graph::{self, Source, Var, shape};
use ferrule_api::train::{Mode, Net, Network, Recipe, Schedule, Training, inference};
use ferrule_api::{DType, Model, Options, Session, Tensor, backends};
use indicatif::{ProgressBar, ProgressStyle};
use tokenizers::{PaddingParams, Tokenizer, TruncationParams};

use crate::pretrained::Pretrained;

/// Messages that a language model wrote and labelled for this example.
const MESSAGES: &str = include_str!("messages.tsv");
/// One in so many examples is kept for the test.
const HELD_OUT: usize = 5;
const BATCH: usize = 16;
const MOST_TOKENS: usize = 128;

/// Trains an encoder with a linear head on labelled texts, and writes the classifier as a module.
#[derive(Parser)]
#[command(mut_arg("model", |model| model.default_value("hf:Xenova/all-MiniLM-L6-v2")))]
struct Arguments {
    #[command(flatten)]
    pretrained: Pretrained,
    /// Lines of a label, a tab and a text, in place of the built-in messages.
    #[arg(long, value_name = "FILE")]
    data: Option<PathBuf>,
    /// The module to write. A plot of the loss goes beside it.
    #[arg(long, default_value = "classifier.ferrule")]
    output: PathBuf,
    #[arg(long, default_value_t = 6, value_parser = clap::value_parser!(u16).range(1..))]
    epochs: u16,
    #[arg(long, default_value_t = 1e-4)]
    rate: f64,
    /// Parameters that stay as they are, such as 'embeddings.*'.
    #[arg(long, value_name = "PATTERN")]
    freeze: Vec<String>,
    /// Texts to classify afterwards.
    #[arg(long, value_name = "TEXT")]
    ask: Vec<String>,
}

struct Classifier {
    encoder: Network,
    /// Those of the encoder's inputs that are no weights.
    inputs: Vec<String>,
    tokenizer: Tokenizer,
    labels: Vec<String>,
}

impl Classifier {
    /// The mean of the tokens' vectors, times a matrix.
    fn logits<'g>(&self, net: &Net<'g>) -> graph::Result<Var<'g>> {
        let shape = shape![net.builder().symbol("texts"), net.builder().symbol("tokens")];
        let inputs = self
            .inputs
            .iter()
            .map(|name| Ok((&**name, net.input(name, DType::I64, &shape)?)))
            .collect::<graph::Result<Vec<_>>>()?;
        let vectors = net.embed(&self.encoder, &inputs)?[0];
        let mask = inputs.iter().find(|(name, _)| *name == "attention_mask");
        let mask = mask
            .map_or_else(|| net.builder().full(DType::I64, &shape, 1), |(_, mask)| Ok(*mask))?
            .cast(vectors.dtype())?
            .unsqueeze(2)?;
        let mean = ((vectors * mask)?.sum(&[1])? / mask.sum(&[1]))?;
        let zeros = Tensor::zeros(mean.dtype(), [net.builder().fix_size(&mean.size(1)?)? as usize, self.labels.len()])?;
        // The head starts from nothing, so the factor lets it learn faster than the encoder changes.
        net.dropout(mean, 0.1)?.matmul(net.parameter("head", zeros)?)? * 30
    }

    fn encode(&self, texts: Vec<&str>) -> Result<Vec<(&str, Tensor)>> {
        let encodings = self.tokenizer.encode_batch(texts, true).map_err(|error| anyhow!(error))?;
        let tensor = |name: &str| {
            let values = encodings.iter().flat_map(|own| match name {
                "attention_mask" => own.get_attention_mask(),
                "token_type_ids" => own.get_type_ids(),
                _ => own.get_ids(),
            });
            Tensor::new([encodings.len(), encodings[0].len()], values.map(|&value| i64::from(value)).collect())
        };
        self.inputs.iter().map(|name| Ok((&**name, tensor(name)?))).collect()
    }

    fn classify(&self, session: &Session, text: &str) -> Result<usize> {
        Ok(pretrained::best(&session.run(self.encode(vec![text])?)?[0].to_vec()?, 1)[0].0)
    }
}

/// The number of a label, and a text.
type Example<'a> = (usize, &'a str);

/// The labels, and the examples.
fn examples(table: &str) -> Result<(Vec<String>, Vec<Example<'_>>)> {
    let mut labels = Vec::<String>::new();
    let mut examples = Vec::new();
    for (number, line) in (1..).zip(table.lines()).filter(|(_, line)| !line.trim().is_empty()) {
        let (label, text) =
            line.split_once('\t').with_context(|| format!("line {number} has no tab after its label"))?;
        labels.extend((!labels.iter().any(|known| known == label)).then(|| label.into()));
        examples.extend(labels.iter().position(|known| known == label).map(|class| (class, text)));
    }
    ensure!(labels.len() > 1 && examples.len() >= HELD_OUT, "there must be two labels and {HELD_OUT} examples");
    Ok((labels, examples))
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let read =
        |path: &PathBuf| std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()));
    let table = arguments.data.as_ref().map_or(Ok(MESSAGES.into()), read)?;
    let (labels, mut examples) = examples(&table)?;
    let mut random = fastrand::Rng::with_seed(0);
    random.shuffle(&mut examples);
    let tests = examples.split_off(examples.len() - examples.len() / HELD_OUT);

    let model = arguments.pretrained.model()?;
    let mut tokenizer = arguments.pretrained.tokenizer()?;
    // A few lengths mean a few plans.
    tokenizer.with_padding(Some(PaddingParams { pad_to_multiple_of: Some(8), ..Default::default() }));
    tokenizer
        .with_truncation(Some(TruncationParams { max_length: MOST_TOKENS, ..Default::default() }))
        .map_err(|error| anyhow!(error))?;
    let inputs = model.signature().inputs.into_iter().filter(|port| !port.optional).map(|port| port.name).collect();
    let classifier = Classifier { encoder: model.network(Mode::Training, None)?, inputs, tokenizer, labels };

    let steps = usize::from(arguments.epochs) * examples.len().div_ceil(BATCH);
    let mut recipe = Recipe::adamw(arguments.rate);
    (recipe.warmup, recipe.schedule, recipe.clip_norm) = (steps / 10, Schedule::Linear { end: steps }, Some(1.0));
    recipe.frozen.clone_from(&arguments.freeze);
    let training = Training::new(&recipe, |net| {
        let logits = classifier.logits(net)?;
        net.cross_entropy(logits, net.input("labels", DType::I64, [logits.size(0)?])?)
    })?;
    let mut trainer = training.start(backends(&arguments.pretrained.device, None)?, Options::default())?;

    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len}, {eta} left, {msg}")?;
    let bar = ProgressBar::new(steps as u64).with_style(style);
    let mut losses = Vec::new();
    for _ in 0..arguments.epochs {
        random.shuffle(&mut examples);
        for batch in examples.chunks(BATCH) {
            let (classes, texts): (Vec<i64>, _) = batch.iter().map(|&(class, text)| (class as i64, text)).unzip();
            losses.push(
                trainer.step(classifier.encode(texts)?.into_iter().chain([("labels", Tensor::vector(classes))]))?.loss,
            );
            bar.set_message(format!("loss {:.4}", losses[losses.len() - 1]));
            bar.inc(1);
        }
    }
    bar.finish();
    plot::losses(&arguments.output.with_extension("loss.png"), &losses)?;

    let trained =
        Model::from_graph(inference(&trainer.weights()?, |net| net.output("logits", classifier.logits(net)?))?)?;
    drop(trainer);
    trained.save(&arguments.output)?;
    let session = trained.session(&arguments.pretrained.device)?;
    let right = tests
        .iter()
        .map(|&(class, text)| Ok(usize::from(classifier.classify(&session, text)? == class)))
        .sum::<Result<usize>>()?;
    println!(
        "{right} of {} held-out texts are right; the logits of {} stand for {:?}",
        tests.len(),
        arguments.output.display(),
        classifier.labels
    );
    for text in &arguments.ask {
        println!("{}\t{text}", classifier.labels[classifier.classify(&session, text)?]);
    }
    Ok(())
}
