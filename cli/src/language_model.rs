//! What the commands for language models share: their flags, and one answer with its timing.

use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Instant;
use std::{fs, iter};

use anyhow::{Result, anyhow, bail, ensure};
use ferrule_api::llm::{self, Checkpoint, Finish, LanguageModel, Message, Request, Settings};
use ferrule_api::{DType, Model, nn};
use serde::Serialize;

use crate::flags::{DeviceFlags, ModelFlags};
use crate::workload::{Workload, note_fallbacks};
use crate::{download, text};

#[derive(clap::Args)]
#[command(next_help_heading = "Cache")]
pub(crate) struct CacheFlags {
    /// The type of the KV cache [default: f16 for a GGUF file, else f32]
    #[arg(long, value_name = "TYPE")]
    cache: Option<CacheType>,
    /// The most tokens in a sequence [default: the model's own limit]
    #[arg(long, value_name = "N")]
    context: Option<NonZeroUsize>,
    /// The most tokens of a prompt that are read in one step [default: 512]
    #[arg(long, value_name = "N")]
    chunk: Option<NonZeroUsize>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum CacheType {
    F32,
    F16,
    Bf16,
    I8,
}

impl CacheFlags {
    pub(crate) fn settings(&self) -> Settings {
        let mut settings = Settings::default();
        settings.cache = self.cache.map(|cache| match cache {
            CacheType::F32 => DType::F32,
            CacheType::F16 => DType::F16,
            CacheType::Bf16 => DType::BF16,
            CacheType::I8 => DType::I8,
        });
        settings.context = self.context.map(usize::from);
        settings.chunk = self.chunk.unwrap_or(settings.chunk);
        settings
    }
}

#[derive(clap::Args)]
pub(crate) struct GenerationFlags {
    /// A .gguf file, a checkpoint's folder, an ONNX decoder, or hf:OWNER/REPO[@REVISION][/FILE]
    model: PathBuf,
    /// Instructions for the whole conversation
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// The most new tokens of an answer [default: until the model ends it]
    #[arg(long, value_name = "N")]
    tokens: Option<NonZeroUsize>,
    /// End an answer before this text
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// Answer with an instance of the JSON schema in this file
    #[arg(long, value_name = "FILE")]
    schema: Option<PathBuf>,
    #[command(flatten)]
    sampling: SamplingFlags,
    #[command(flatten)]
    cache: CacheFlags,
    #[command(flatten)]
    device: DeviceFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling", allow_negative_numbers = true)]
struct SamplingFlags {
    /// What the logits are divided by. 0 takes the likeliest token
    #[arg(long, value_name = "T", default_value_t = 0.0)]
    temperature: f32,
    /// Draw only among the K likeliest tokens
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,
    /// Draw only among the likeliest tokens whose probabilities add up to P
    #[arg(long, value_name = "P", default_value_t = 1.0)]
    top_p: f32,
    /// Draw only among the tokens with at least P times the highest probability
    #[arg(long, value_name = "P", default_value_t = 0.0)]
    min_p: f32,
    /// Above 1, tokens of the prompt and the answer are less likely to come again
    #[arg(long, value_name = "R", default_value_t = 1.0)]
    repetition_penalty: f32,
    /// Subtracted from the logit of each token of the answer
    #[arg(long, value_name = "X", default_value_t = 0.0)]
    presence_penalty: f32,
    /// Likewise, for each time that it is there
    #[arg(long, value_name = "X", default_value_t = 0.0)]
    frequency_penalty: f32,
}

impl GenerationFlags {
    pub(crate) fn load(&self) -> Result<LanguageModel> {
        let path = download::language_model(&self.model)?;
        let model = llm::load(path, self.device.backends()?, self.device.options(), &self.cache.settings())?;
        model.session().report().inspect(note_fallbacks);
        Ok(model)
    }

    /// What a conversation starts with.
    pub(crate) fn first_messages(&self) -> Vec<Message> {
        self.system.iter().map(Message::system).collect()
    }

    /// A request that lacks only its prompt.
    pub(crate) fn request(&self) -> Result<Request> {
        let read = |path: &PathBuf| fs::read_to_string(path).map_err(|error| anyhow!("{}: {error}", path.display()));
        let mut request = Request::new(Vec::new());
        request.max_tokens = self.tokens.map(usize::from);
        request.stop = self.stop.clone();
        request.schema = self.schema.as_ref().map(read).transpose()?;
        let sampling = &mut request.sampling;
        sampling.temperature = self.sampling.temperature;
        sampling.top_k = self.sampling.top_k;
        sampling.top_p = self.sampling.top_p;
        sampling.min_p = self.sampling.min_p;
        sampling.repetition_penalty = self.sampling.repetition_penalty;
        sampling.presence_penalty = self.sampling.presence_penalty;
        sampling.frequency_penalty = self.sampling.frequency_penalty;
        sampling.seed = self.device.options().seed;
        Ok(request)
    }
}

/// One answer, which is also its line of JSON.
#[derive(Default, Serialize)]
pub(crate) struct Answer {
    pub(crate) text: String,
    tokens: Vec<u32>,
    finish: &'static str,
    prompt_tokens: usize,
    /// Of those that were not in the cache, up to the first new one.
    prompt_tokens_per_second: f64,
    /// Of those after the first; if there are none, of that one.
    tokens_per_second: f64,
}

/// Generates an answer, and prints it as it comes or else as JSON.
pub(crate) fn answer(model: &mut LanguageModel, request: Request, json: bool) -> Result<Answer> {
    let mut answer = Answer { prompt_tokens: request.prompt.len(), ..Answer::default() };
    let reused_before = model.reused_tokens();
    let started = Instant::now();
    let mut times = Vec::new();
    for piece in model.generate(request)? {
        let piece = piece.inspect_err(|_| drop(stream(if json || answer.text.is_empty() { "" } else { "\n" })))?;
        times.push(started.elapsed().as_secs_f64());
        if !json {
            stream(&piece.text)?;
        }
        answer.text += &piece.text;
        answer.tokens.extend(piece.token);
        answer.finish = piece.finish.map_or("", Finish::name);
    }
    let read = answer.prompt_tokens - (model.reused_tokens() - reused_before);
    answer.prompt_tokens_per_second = read as f64 / times[0];
    answer.tokens_per_second = match times[..] {
        [first, .., last] => (times.len() - 1) as f64 / (last - first),
        _ => 1.0 / times[0],
    };
    if json {
        crate::json::print(&answer)?;
    } else {
        stream("\n")?;
    }
    Ok(answer)
}

/// Prints at once. A model's text keeps its lines, but may not control the terminal.
fn stream(text: &str) -> io::Result<()> {
    if !crate::ranks::is_root() {
        return Ok(());
    }
    let is_shown = |character: &char| matches!(character, '\n' | '\t') || !text::controls_terminal(*character);
    let mut out = io::stdout();
    out.write_all(text.chars().filter(is_shown).collect::<String>().as_bytes())?;
    out.flush()
}

/// One step of a checkpoint as a model like any other. `--shape` is `BATCHxTOKENS`, or that and `xDEPTH` of the cache.
pub(crate) fn one_step(path: &Path, flags: &ModelFlags) -> Result<Workload> {
    let has_others = flags.function.is_some() || !flags.input.is_empty() || !flags.data.is_empty();
    ensure!(!has_others, "a language model takes no --function, --input or --data; for a prompt, use `generate`");
    let mut steps = Vec::new();
    for (_, shape) in flags.shape.iter().flatten() {
        steps.push(match shape[..] {
            [batch @ (1..), tokens @ (1..)] => [batch, tokens, 0],
            [batch @ (1..), tokens @ (1..), depth] => [batch, tokens, depth],
            _ => bail!("a language model's --shape is BATCHxTOKENS or BATCHxTOKENSxDEPTH, such as 1x512"),
        });
    }
    steps.extend(iter::once([1, 1, 0]).filter(|_| flags.shape.is_empty()));

    let started = Instant::now();
    let checkpoint = Checkpoint::open(path)?;
    let options = checkpoint.options(flags.device.options());
    let is_decode = steps.iter().all(|&[_, tokens, _]| tokens == 1);
    let graph = checkpoint.graph(&Settings::default(), options.precision, is_decode)?;
    let read_time = started.elapsed();
    let inputs = |&[batch, tokens, depth]: &[usize; 3]| checkpoint.example_inputs(&graph, batch, tokens, depth);
    let input_sets = steps.iter().map(inputs).collect::<Result<_, _>>()?;
    let mut model = Model::from_checkpoint(&checkpoint, graph)?;
    if !flags.select.is_empty() {
        model.select_outputs(&flags.select)?;
    }
    let ties = nn::CACHE_TIES.iter().filter(|_| flags.select.is_empty());
    let state = ties.map(|&(output, input)| (output.into(), input.into())).collect();
    Ok(Workload { model, input_sets, state, options, read_time })
}
