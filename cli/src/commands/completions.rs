//! `ferrule completions`.

use anyhow::Result;
use clap::CommandFactory;
use serde_json::json;

use crate::text::{self, say};

#[derive(clap::Args)]
pub(crate) struct Flags {
    /// The shell that is to read the script
    shell: clap_complete::Shell,
}

pub(crate) fn execute(&Flags { shell }: &Flags, json: bool) -> Result<()> {
    // Not straight to the output: the generator panics if its reader goes away.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut crate::Arguments::command(), "ferrule", &mut script);
    let script = String::from_utf8(script)?;
    if json {
        text::json(json!({"shell": shell.to_string(), "script": script}))?
    } else {
        say!("{}", script.trim_end())
    }
    Ok(())
}
