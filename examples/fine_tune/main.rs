//! Fine-tunes a sentence encoder to tell what a message to a shop is about.
//!
//!     cargo run --release --example fine_tune -- --ask "my parcel never came"

mod dataset;
#[path = "../plot/mod.rs"]
mod plot;
#[path = "../pretrained/mod.rs"]
mod pretrained;

use std::path::PathBuf;

use anyhow::{Error, Result, ensure};
use clap::Parser;
use fastrand::Rng;
use ferrule_api::graph::{self, Source, Var, shape};
use ferrule_api::train::{Mode, Net, Network, Recipe, Schedule, Training, inference};
use ferrule_api::{DType, Model, Options, Session, Tensor, backends};
use indicatif::{ProgressBar, ProgressStyle};
use tokenizers::{PaddingParams, Tokenizer, TruncationParams};

use crate::dataset::{Dataset, Sample};
use crate::pretrained::{Pretrained, token_input, top_k};

/// One sample in so many is held out for the test.
const HOLD_OUT_EVERY: usize = 5;
const BATCH_SIZE: usize = 16;
const MAX_TOKENS: usize = 128;

/// Trains an encoder with a linear head on labelled texts, and writes the classifier as a module.
#[derive(Parser)]
#[command(mut_arg("model", |model| model.default_value("hf:Xenova/all-MiniLM-L6-v2")))]
struct Arguments {
    #[command(flatten)]
    pretrained: Pretrained,
    /// Lines of a label, a tab and a text, without a header, in place of the built-in messages
    #[arg(long, value_name = "FILE")]
    data: Option<PathBuf>,
    /// The module to write. A plot of the loss goes beside it.
    #[arg(long, default_value = "classifier.ferrule")]
    output: PathBuf,
    /// The number of passes over the training data
    #[arg(long, default_value_t = 6, value_parser = clap::value_parser!(u16).range(1..))]
    epochs: u16,
    /// The peak learning rate
    #[arg(long, default_value_t = 1e-4)]
    rate: f64,
    /// Parameters that are not trained, such as 'embeddings.*'
    #[arg(long, value_name = "PATTERN")]
    freeze: Vec<String>,
    /// Texts to classify afterwards
    #[arg(long, value_name = "TEXT")]
    ask: Vec<String>,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let Dataset { labels, mut samples } = match &arguments.data {
        Some(path) => Dataset::read(path)?,
        None => Dataset::built_in()?,
    };
    ensure!(
        labels.len() > 1 && samples.len() >= HOLD_OUT_EVERY,
        "there must be two labels and {HOLD_OUT_EVERY} examples"
    );
    for (class, label) in labels.iter().enumerate() {
        if samples.iter().filter(|sample| sample.class == class).count() == 1 {
            eprintln!("note: the label {label:?} has only one text: is it a header or a typing error?");
        }
    }
    let mut random = Rng::with_seed(0);
    random.shuffle(&mut samples);
    let held_out = samples.split_off(samples.len() - samples.len() / HOLD_OUT_EVERY);

    let classifier = Classifier::new(&arguments.pretrained, labels.len())?;
    let model = train(&classifier, samples, &arguments, &mut random)?;
    model.save(&arguments.output)?;

    let session = model.session(&arguments.pretrained.device)?;
    let mut correct = 0;
    for sample in &held_out {
        if classifier.predict(&session, &sample.text)? == sample.class {
            correct += 1;
        }
    }
    println!(
        "{correct} of {} held-out texts are right; the logits of {} stand for {labels:?}",
        held_out.len(),
        arguments.output.display(),
    );
    for text in &arguments.ask {
        println!("{}\t{text}", labels[classifier.predict(&session, text)?]);
    }
    Ok(())
}

/// Runs the training loop, plots the loss, and returns the model for inference.
fn train(classifier: &Classifier, mut samples: Vec<Sample>, arguments: &Arguments, random: &mut Rng) -> Result<Model> {
    let steps = usize::from(arguments.epochs) * samples.len().div_ceil(BATCH_SIZE);
    let mut recipe = Recipe::adamw(arguments.rate);
    recipe.warmup = steps / 10;
    recipe.schedule = Schedule::Linear { end: steps };
    recipe.clip_norm = Some(1.0);
    recipe.frozen.clone_from(&arguments.freeze);
    let training = Training::new(&recipe, |net| {
        let logits = classifier.logits(net)?;
        let labels = net.input("labels", DType::I64, [logits.size(0)?])?;
        net.cross_entropy(logits, labels)
    })?;
    let mut trainer = training.start(backends(&arguments.pretrained.device, None)?, Options::default())?;

    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len}, {eta} left, {msg}")?;
    let bar = ProgressBar::new(steps as u64).with_style(style);
    let mut losses = Vec::new();
    for _ in 0..arguments.epochs {
        random.shuffle(&mut samples);
        for batch in samples.chunks(BATCH_SIZE) {
            let mut inputs = classifier.tokenize(batch.iter().map(|sample| sample.text.as_str()).collect())?;
            let classes: Vec<i64> = batch.iter().map(|sample| sample.class as i64).collect();
            inputs.push(("labels", Tensor::vector(classes)));
            let loss = trainer.step(inputs)?.loss;
            losses.push(loss);
            bar.set_message(format!("loss {loss:.4}"));
            bar.inc(1);
        }
    }
    bar.finish();
    plot::losses(&arguments.output.with_extension("loss.png"), &losses)?;

    // The same network once more, with the trained weights as constants and without dropout.
    let graph = inference(&trainer.weights()?, |net| net.output("logits", classifier.logits(net)?))?;
    Ok(Model::from_graph(graph)?)
}

/// A pretrained encoder with a new linear head.
struct Classifier {
    encoder: Network,
    /// The names of the encoder's inputs, apart from its weights.
    input_names: Vec<String>,
    tokenizer: Tokenizer,
    classes: usize,
}

impl Classifier {
    fn new(pretrained: &Pretrained, classes: usize) -> Result<Self> {
        let model = pretrained.model()?;
        let required = model.signature().inputs.into_iter().filter(|input| !input.optional);
        let input_names = required.map(|input| input.name).collect();

        let mut tokenizer = pretrained.tokenizer()?;
        // Each sequence length gets a plan of its own, so padding keeps their number small.
        let padding = PaddingParams { pad_to_multiple_of: Some(8), ..PaddingParams::default() };
        let truncation = TruncationParams { max_length: MAX_TOKENS, ..TruncationParams::default() };
        tokenizer.with_padding(Some(padding)).with_truncation(Some(truncation)).map_err(Error::msg)?;
        Ok(Self { encoder: model.network(Mode::Training, None)?, input_names, tokenizer, classes })
    }

    /// The forward pass: the encoder, mean pooling over the tokens, dropout and the head.
    fn logits<'g>(&self, net: &Net<'g>) -> graph::Result<Var<'g>> {
        let g = net.builder();
        let shape = shape![g.symbol("texts"), g.symbol("tokens")];
        let mut inputs = Vec::new();
        for name in &self.input_names {
            inputs.push((name.as_str(), net.input(name, DType::I64, &shape)?));
        }
        let hidden_states = net.embed(&self.encoder, &inputs)?[0];

        let mask = match inputs.iter().find(|(name, _)| *name == "attention_mask") {
            Some(&(_, mask)) => mask,
            None => g.full(DType::I64, &shape, 1)?,
        };
        let mask = mask.cast(hidden_states.dtype())?.unsqueeze(2)?;
        let pooled = ((hidden_states * mask)?.sum(&[1])? / mask.sum(&[1]))?;

        let hidden_size = g.fix_size(&pooled.size(1)?)? as usize;
        let zeros = Tensor::zeros(pooled.dtype(), [hidden_size, self.classes])?;
        // The head starts from zero, so the factor lets it learn faster than the encoder changes.
        net.dropout(pooled, 0.1)?.matmul(net.parameter("head", zeros)?)? * 30
    }

    /// The encoder's inputs for a batch of texts.
    fn tokenize(&self, texts: Vec<&str>) -> Result<Vec<(&str, Tensor)>> {
        let encodings = self.tokenizer.encode_batch(texts, true).map_err(Error::msg)?;
        let mut inputs = Vec::new();
        for name in &self.input_names {
            inputs.push((name.as_str(), token_input(name, &encodings)?));
        }
        Ok(inputs)
    }

    /// The class with the greatest logit.
    fn predict(&self, session: &Session, text: &str) -> Result<usize> {
        let outputs = session.run(self.tokenize(vec![text])?)?;
        let (class, _) = top_k(&outputs[0].to_vec()?, 1)[0];
        Ok(class)
    }
}
