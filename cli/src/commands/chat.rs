//! `ferrule chat`: each line of standard input is a turn of the user's.

use std::io::{self, IsTerminal, Write};

use anyhow::{Result, anyhow, ensure};
use ferrule_api::llm::Message;

use crate::language_model::{GenerationFlags, answer};
use crate::ranks;

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Flags {
    #[command(flatten)]
    generation: GenerationFlags,
}

pub(crate) fn execute(flags: &Flags, json: bool) -> Result<()> {
    let blank_request = flags.generation.request()?;
    let mut model = flags.generation.load()?;
    let tokenizer = model.tokenizer()?;
    ensure!(tokenizer.has_chat_template(), "the model has no chat template; `generate` continues a text");
    let mut messages = flags.generation.first_messages();
    loop {
        let line = ranks::from_root(read_line)?;
        if line.is_empty() {
            return Ok(());
        }
        let line = line.trim_start_matches('\u{feff}').trim();
        if line.is_empty() {
            continue;
        }
        messages.push(Message::user(line));
        let mut request = blank_request.clone();
        request.prompt = tokenizer.encode_chat(&messages)?;
        messages.push(Message::assistant(answer(&mut model, request, json)?.text));
    }
}

/// The next line with its end, or nothing after the last.
fn read_line() -> Result<String> {
    if io::stdin().is_terminal() {
        write!(io::stderr(), "> ")?;
    }
    let mut line = String::new();
    io::stdin().read_line(&mut line).map_err(|error| anyhow!("standard input: {error}"))?;
    Ok(line)
}
