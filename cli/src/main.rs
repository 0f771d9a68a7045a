//! The `ferrule` program: it turns arguments into calls of `ferrule-api` and `ferrule-tools`, and their results into
//! text or JSON.

mod commands;
mod download;
mod flags;
mod json;
#[cfg(feature = "llm")]
mod language_model;
mod logging;
mod ranks;
mod shapes;
mod text;
mod workload;

use std::io;
use std::process::ExitCode;

use clap::Parser;
use ferrule_api::{Error, graph};

use commands::{
    bench, cache, check, compile, completions, devices, export, inspect, plan, profile, quantize, run, verify,
};

/// Runs ONNX models and language models on CPU SIMD and on any Vulkan GPU.
#[derive(Parser)]
#[command(name = "ferrule", version)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
    /// Print one JSON object a line on standard output, and nothing else there
    #[arg(long, global = true)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the devices; with --check, also test them
    Devices(devices::Flags),
    /// Show a model's inputs, outputs and operators; with --device, also its kernels and splits
    Inspect(inspect::Flags),
    /// Run a model once
    Run(run::Flags),
    /// Talk with a language model
    #[cfg(feature = "llm")]
    Chat(commands::chat::Flags),
    /// Have a language model answer one prompt
    #[cfg(feature = "llm")]
    Generate(commands::generate::Flags),
    /// Run test cases in the ONNX layout
    Check(check::Flags),
    /// Load a model once, then time each set of inputs
    Bench(bench::Flags),
    /// Like bench, with the time of each kernel and a diagnosis
    Profile(profile::Flags),
    /// Compare a device with the reference interpreter, and find the first node that differs
    Verify(verify::Flags),
    /// Write a .ferrule module, which loads without the importer and runs on any device
    Compile(compile::Flags),
    /// Write a module, or the graph of any model, as an ONNX file
    Export(export::Flags),
    /// Write a checkpoint as a quantised GGUF file, or an ONNX model with 4-bit or 8-bit weights or in int8
    Quantize(quantize::Flags),
    /// Predict the time and memory of each way to split a model over real or described devices
    Plan(plan::Flags),
    /// Show or clear the compiled kernels and tuning results on disk
    Cache(cache::Flags),
    /// Print a shell completion script
    Completions(completions::Flags),
}

fn main() -> ExitCode {
    let Arguments { command, json } = Arguments::parse();
    logging::start();
    let result = match &command {
        Command::Devices(flags) => devices::execute(flags, json),
        Command::Inspect(flags) => inspect::execute(flags, json),
        Command::Run(flags) => run::execute(flags, json),
        #[cfg(feature = "llm")]
        Command::Chat(flags) => commands::chat::execute(flags, json),
        #[cfg(feature = "llm")]
        Command::Generate(flags) => commands::generate::execute(flags, json),
        Command::Check(flags) => check::execute(flags, json),
        Command::Bench(flags) => bench::execute(flags, json),
        Command::Profile(flags) => profile::execute(flags, json),
        Command::Verify(flags) => verify::execute(flags, json),
        Command::Compile(flags) => compile::execute(flags, json),
        Command::Export(flags) => export::execute(flags, json),
        Command::Quantize(flags) => quantize::execute(flags, json),
        Command::Plan(flags) => plan::execute(flags, json),
        Command::Cache(flags) => cache::execute(flags, json),
        Command::Completions(flags) => completions::execute(flags, json),
    };
    let status = match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => report_failure(&error, &command),
    };
    ranks::leave();
    status
}

/// Prints an error, and returns the exit status for it.
fn report_failure(error: &anyhow::Error, command: &Command) -> ExitCode {
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) {
        // A reader such as `head` has closed the pipe, which is not a failure. But a check that was cut short has not
        // passed.
        return ExitCode::from(u8::from(matches!(
            command,
            Command::Check(_) | Command::Verify(_) | Command::Devices(devices::Flags { check: true, .. })
        )));
    }
    let rank = ranks::rank().map_or(String::new(), |rank| format!(" on rank {rank}"));
    // If standard error is closed too, there is nowhere to report that.
    let _ = text::write_line(io::stderr(), format_args!("error{rank}: {error}{}", hint(error)));
    ExitCode::FAILURE
}

/// Exits with status 2, for a mistake that clap cannot see.
fn usage_error(message: &str) -> ! {
    clap::Error::raw(clap::error::ErrorKind::ArgumentConflict, format!("{message}\n")).exit()
}

/// A hint to append to an error that a flag can fix.
fn hint(error: &anyhow::Error) -> String {
    match error.downcast_ref() {
        Some(Error::FixedSize { name, given, .. }) => {
            format!("; to override the declared size, add --shape {name}={}", text::shape(given))
        }
        Some(Error::Graph(error)) => match error.cause() {
            graph::Error::NeedsExample => "; give some with --data, --input or --shape".into(),
            graph::Error::NoVariant { .. } => {
                "; if the model takes such inputs, compile it with a --data or --shape for them".into()
            }
            _ => String::new(),
        },
        _ => String::new(),
    }
}
