//! `ferrule compile`.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use ferrule_api::{Compilation, Model, Module, Stream, inputs, measure};
use serde::Serialize;

use crate::flags::ModelFlags;
use crate::json;
use crate::text::{self, say};
use crate::workload::{Workload, note_fallbacks};

/// A stream's first step may need another variant than the later ones.
const STREAM_STEPS: NonZeroUsize = NonZeroUsize::new(2).unwrap();

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Flags {
    /// The module to write
    #[arg(long, value_name = "FILE.ferrule")]
    output: PathBuf,
    /// The name of the model's function in the module [default: that of --function, else main]
    #[arg(long)]
    name: Option<String>,
    /// Keep the other functions that the module already has. Equal weights are stored once
    #[arg(long)]
    append: bool,
    #[command(flatten)]
    model: ModelFlags,
}

#[derive(Serialize)]
struct CompiledJson<'a> {
    output: &'a str,
    bytes: u64,
    function: &'a str,
    functions: &'a [String],
    variants: usize,
    tunings: usize,
}

pub(crate) fn execute(Flags { output, name, append, model: flags }: &Flags, json: bool) -> Result<()> {
    let is_onnx = output.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("onnx"));
    ensure!(
        !is_onnx,
        "{}: a module is not an ONNX file; give it a name that ends in .ferrule, or use `ferrule export`",
        output.display()
    );
    let mut module = if *append && output.exists() { Module::open(output)? } else { Module::default() };
    let workload = Workload::load(flags)?;
    workload.model.check_module_output(output)?;
    let compilation = compile(workload, flags)?;
    let name = name.as_deref().or(flags.function.as_deref()).unwrap_or(Module::MAIN);
    compilation.add_to(&mut module, name)?;
    if !crate::ranks::is_root() {
        return Ok(());
    }
    module.save(output)?;

    // Reading the file back finds a fault now, and not after it is deployed.
    let written = Model::load_function(output, name)?;
    let summary = written.summary();
    let bytes = written.file_bytes();
    if json {
        json::print(&CompiledJson {
            output: &output.to_string_lossy(),
            bytes,
            function: name,
            functions: &summary.functions,
            variants: summary.variants,
            tunings: summary.tunings,
        })?;
    } else {
        let variants = text::count(summary.variants, "variant");
        let tunings = text::count(summary.tunings, "tuning result");
        say!("wrote {} ({}): function {name:?} with {variants} and {tunings}", output.display(), text::bytes(bytes));
    }
    Ok(())
}

/// The model's variants: its most general one, and those that the given inputs need.
pub(super) fn compile(workload: Workload, flags: &ModelFlags) -> Result<Compilation> {
    let mut compilation = Compilation::new(&workload.model)?;
    if !workload.input_sets.is_empty() || flags.device.asks_for_a_device() {
        run_examples(&mut compilation, workload, flags)?;
    }
    Ok(compilation)
}

fn run_examples(compilation: &mut Compilation, mut workload: Workload, flags: &ModelFlags) -> Result<()> {
    let session = compilation.session(flags.device.backends()?, workload.options.clone())?;
    if flags.device.tunes() {
        workload.fill_with_defaults()?;
    }
    for given in workload.input_sets {
        let mut stream = Stream::new(&session, &flags.stream.state)?;
        let given = inputs::with_initial_state(&stream, given)?;
        if flags.stream.state.is_empty() {
            stream.run(given)?;
        } else {
            measure::time_steps(&mut stream, &given, 0, STREAM_STEPS)?;
        }
    }
    note_fallbacks(&session.report().unwrap_or_default());
    Ok(())
}
