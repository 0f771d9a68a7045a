//! `ferrule bench` for a language model: tokens a second, through the interface that `generate` uses.

use std::num::NonZeroUsize;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use ferrule_api::llm::bench::Bench;
use ferrule_api::runtime::DeviceKind;
use ferrule_api::{llm, measure};
use serde::Serialize;

use crate::flags::DeviceFlags;
use crate::json;
use crate::language_model::CacheFlags;
use crate::text::{self, milliseconds, ms, say};

/// The timed steps of decoding.
const STEPS: usize = 64;

/// The timed prompts.
const PROMPTS: usize = 3;

#[derive(clap::Args)]
#[command(next_help_heading = "Language models")]
pub(crate) struct TokenFlags {
    /// Time tokens for an ONNX decoder too, as is done for a checkpoint that is given no --shape
    #[arg(long, conflicts_with_all = ["shape", "input", "data", "state", "select"])]
    pub(super) generate: bool,
    /// The length of the prompt, within the context
    #[arg(long, value_name = "N", default_value = "512")]
    prompt_tokens: NonZeroUsize,
    /// Also time decoding after so many tokens
    #[arg(long, value_name = "N")]
    depth: Option<usize>,
    /// Also time decoding of so many sequences at once
    #[arg(long, value_name = "N")]
    sequences: Option<NonZeroUsize>,
    #[command(flatten)]
    cache: CacheFlags,
}

#[derive(Serialize)]
struct TokensJson {
    device: String,
    device_name: String,
    load_ms: f64,
    first_run_ms: f64,
    prompt_tokens: usize,
    prompt_tokens_per_second: f64,
    tokens_per_second: f64,
    deep_tokens_per_second: Option<f64>,
    batch_tokens_per_second: Option<f64>,
    /// After one sequence was decoded, and before the others are timed.
    peak_memory_bytes: Option<u64>,
    peak_device_memory_bytes: Option<u64>,
}

pub(super) fn execute(path: &Path, flags: &TokenFlags, device: &DeviceFlags, json: bool) -> Result<()> {
    let mut settings = flags.cache.settings();
    settings.batch = flags.sequences.unwrap_or(settings.batch);
    let backends = device.backends()?;
    let backend = backends[0].clone();
    let started = Instant::now();
    let model = &mut llm::load(path, backends, device.options(), &settings)?;
    let load_time = started.elapsed();

    let rate = |tokens: usize, time: Duration| tokens as f64 / time.as_secs_f64();
    let mut bench = Bench::default();
    if crate::ranks::rank().is_some() {
        bench.warm_up_time = Duration::ZERO;
    }
    let first_run = bench.prompt(model, 1, 1)?;
    bench.warm_up(model, 1)?;
    let steps = STEPS.min(model.context() / 2);
    let decode = rate(1, bench.decode(model, 1, 0, steps)?);
    let peak_memory_bytes = measure::peak_memory();
    let peak_device_memory_bytes = backend.memory().peak;
    let prompt_tokens = flags.prompt_tokens.get().min(model.context() - 1);
    bench.warm_up(model, prompt_tokens)?;
    let prompt = rate(prompt_tokens, bench.prompt(model, prompt_tokens, PROMPTS)?);
    let mut time = |sequences: usize, depth: usize| -> Result<f64> {
        if backend.device().kind != DeviceKind::Cpu {
            // It may have to compile, during which a GPU lowers its clock.
            bench.decode(model, sequences, depth, steps)?;
            bench.warm_up(model, 1)?;
        }
        Ok(rate(sequences, bench.decode(model, sequences, depth, steps)?))
    };
    let deep = flags.depth.map(|depth| time(1, depth)).transpose()?;
    let batch = flags.sequences.map(|sequences| time(sequences.get(), 0)).transpose()?;

    let device = backend.device();
    if json {
        return Ok(json::print(&TokensJson {
            device: device.id,
            device_name: device.name,
            load_ms: milliseconds(load_time),
            first_run_ms: milliseconds(first_run),
            prompt_tokens,
            prompt_tokens_per_second: prompt,
            tokens_per_second: decode,
            deep_tokens_per_second: deep,
            batch_tokens_per_second: batch,
            peak_memory_bytes,
            peak_device_memory_bytes,
        })?);
    }
    say!("{} on {} ({}), loaded in {} ms", path.display(), device.id, device.name, ms(load_time));
    say!("Tokens a second:");
    let rows = [
        Some((format!("a prompt of {prompt_tokens}"), prompt)),
        Some(("decoding".into(), decode)),
        flags.depth.map(|depth| format!("decoding after {depth}")).zip(deep),
        flags.sequences.map(|sequences| format!("decoding {sequences} at once")).zip(batch),
    ];
    text::table("<>", rows.into_iter().flatten().map(|(what, rate)| [what, format!("{rate:.1}")]))?;
    say!("Peak memory of the process: {}", text::bytes(measure::peak_memory()));
    Ok(())
}
