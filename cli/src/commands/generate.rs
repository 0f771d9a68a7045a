//! `ferrule generate`.

use anyhow::{Result, ensure};
use ferrule_api::llm::Message;

use crate::language_model::{GenerationFlags, answer};

#[derive(clap::Args)]
#[group(skip)]
pub(crate) struct Flags {
    /// What the user says
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: String,
    /// Continue the prompt as it is, without the chat template. A model that has none always does
    #[arg(long, conflicts_with = "system")]
    raw: bool,
    #[command(flatten)]
    generation: GenerationFlags,
}

pub(crate) fn execute(flags: &Flags, json: bool) -> Result<()> {
    let mut request = flags.generation.request()?;
    let mut model = flags.generation.load()?;
    let tokenizer = model.tokenizer()?;
    let mut messages = flags.generation.first_messages();
    if flags.raw || !tokenizer.has_chat_template() {
        ensure!(messages.is_empty(), "the model has no chat template, so it takes no --system");
        request.prompt = tokenizer.encode(&flags.prompt)?;
    } else {
        messages.push(Message::user(&flags.prompt));
        request.prompt = tokenizer.encode_chat(&messages)?;
    }
    answer(&mut model, request, json).map(drop)
}
