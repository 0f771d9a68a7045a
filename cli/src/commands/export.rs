//! `ferrule export`.

use std::path::PathBuf;

use anyhow::Result;
use ferrule_api::Module;
use ferrule_api::onnx_export::Export;
use serde::Serialize;

use crate::flags::ModelFlags;
use crate::json;
use crate::text::{self, say};
use crate::workload::Workload;

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Flags {
    /// The ONNX file to write
    #[arg(long, value_name = "FILE.onnx")]
    output: PathBuf,
    /// Put the weights in FILE.onnx.data, as is done anyway above 2 GiB
    #[arg(long)]
    external_data: bool,
    #[command(flatten)]
    model: ModelFlags,
}

#[derive(Serialize)]
struct ExportedJson {
    files: Vec<String>,
    bytes: u64,
}

pub(crate) fn execute(Flags { output, external_data, model: flags }: &Flags, json: bool) -> Result<()> {
    let workload = Workload::load(flags)?;
    let original = workload.model.clone();
    let mut module = Module::default();
    super::compile::compile(workload, flags)?.add_to(&mut module, Module::MAIN)?;
    if !crate::ranks::is_root() {
        return Ok(());
    }
    let export = Export::new(&module.function(Module::MAIN)?).map_err(ferrule_api::Error::from)?;
    let export = if *external_data { export.with_external_data() } else { export };
    let files = export.files(output);
    for file in &files {
        original.check_output(file)?;
    }
    export.save(output)?;

    let bytes = files.iter().filter_map(|file| file.metadata().ok()).map(|metadata| metadata.len()).sum();
    let files: Vec<String> = files.iter().map(|file| file.display().to_string()).collect();
    if json {
        json::print(&ExportedJson { files, bytes })?;
    } else {
        say!("wrote {} ({})", files.join(" and "), text::bytes(bytes));
    }
    Ok(())
}
