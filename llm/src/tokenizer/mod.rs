//! Between text and tokens.

mod template;
mod vocabulary;

use std::fs;
use std::path::Path;

use ferrule_runtime::{Error, Result};
use serde_json::Value;

pub use template::Message;

use crate::checkpoint::{Json, read_json};
use crate::in_file;

/// A model's tokeniser, with its chat template and the tokens that end an answer.
pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    template: Option<String>,
    /// The tokens that a template calls `bos_token` and `eos_token`.
    bos: Option<u32>,
    eos: Option<u32>,
    /// Whether `bos` is put before a text, beside whatever `inner` adds.
    adds_bos: bool,
    ends: Vec<u32>,
}

/// Turns tokens into text one at a time.
pub(crate) struct Detokenizer {
    /// The last few tokens, and their text that has been given out.
    tokens: Vec<u32>,
    text: String,
    first_needed: usize,
}

fn failed(error: tokenizers::Error) -> Error {
    Error::Input(format!("the tokeniser failed: {error}"))
}

impl Tokenizer {
    /// The files that [`open`](Self::open) reads. It needs only the first.
    pub const FILES: [&str; 6] = [
        "tokenizer.json",
        "tokenizer_config.json",
        "chat_template.jinja",
        "generation_config.json",
        "config.json",
        "genai_config.json",
    ];

    /// Reads the [files](Self::FILES) in a model's folder.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let [path, settings, template, others @ ..] = Self::FILES.map(|name| folder.as_ref().join(name));
        let text = fs::read_to_string(&path).map_err(|error| in_file(&path, error))?;
        let mut inner: tokenizers::Tokenizer =
            text.trim_start_matches('\u{feff}').parse().map_err(|error| in_file(&path, error))?;
        inner.with_padding(None).with_truncation(None).map_err(failed)?;
        let optional = |path: &Path| if path.exists() { read_json(path) } else { Ok(Json::new()) };
        let settings = optional(&settings)?;
        let special = |key: &str| {
            let token = settings.get(key)?;
            inner.token_to_id(token.get("content").unwrap_or(token).as_str()?)
        };
        let mut ends: Vec<u32> = special("eos_token").into_iter().collect();
        for path in &others {
            let json = Value::Object(optional(path)?);
            for given in [&json["eos_token_id"], &json["text_config"]["eos_token_id"], &json["model"]["eos_token_id"]] {
                let all = given.as_array().map_or(std::slice::from_ref(given), Vec::as_slice);
                ends.extend(all.iter().filter_map(Value::as_u64).map(|token| token as u32));
            }
        }
        let template = match settings.get("chat_template") {
            _ if template.exists() => Some(fs::read_to_string(&template).map_err(|error| in_file(&template, error))?),
            Some(Value::Array(named)) => named
                .iter()
                .find(|own| own["name"] == "default")
                .and_then(|own| own["template"].as_str())
                .map(Into::into),
            one => one.and_then(Value::as_str).map(Into::into),
        };
        let bos = special("bos_token");
        Ok(Self { inner, template, bos, eos: ends.first().copied(), adds_bos: false, ends })
    }

    /// The tokens of a text that a model is to continue, with any that it expects before each text.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let first = self.bos.filter(|_| self.adds_bos);
        Ok(first.iter().chain(self.inner.encode_fast(text, true).map_err(failed)?.get_ids()).copied().collect())
    }

    /// The tokens of a conversation in the model's chat template, up to where the assistant answers.
    pub fn encode_chat(&self, messages: &[Message]) -> Result<Vec<u32>> {
        Ok(self.inner.encode_fast(self.render_chat(messages)?, false).map_err(failed)?.get_ids().to_vec())
    }

    /// The same as text.
    pub fn render_chat(&self, messages: &[Message]) -> Result<String> {
        let source =
            self.template.as_ref().ok_or_else(|| Error::Unsupported("the model has no chat template".into()))?;
        let [bos, eos] = [self.bos, self.eos].map(|token| token.and_then(|token| self.inner.id_to_token(token)));
        template::render(source, messages, &bos.unwrap_or_default(), &eos.unwrap_or_default())
    }

    /// Whether the model is made to chat.
    pub fn has_chat_template(&self) -> bool {
        self.template.is_some()
    }

    /// The text of some tokens, without the special ones.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.inner.decode(tokens, true).map_err(failed)
    }

    /// The tokens with which the model ends its text or its turn.
    pub fn end_tokens(&self) -> &[u32] {
        &self.ends
    }
}

impl Detokenizer {
    /// For what follows `prompt`, whose last token decides whether the next one starts with a space.
    pub(crate) fn after(tokenizer: &Tokenizer, prompt: &[u32]) -> Result<Self> {
        let last = &prompt[prompt.len().saturating_sub(1)..];
        let text = tokenizer.decode(last)?;
        if text.is_empty() || text.contains(char::REPLACEMENT_CHARACTER) {
            return Ok(Self { tokens: Vec::new(), text: String::new(), first_needed: 0 });
        }
        Ok(Self { tokens: last.to_vec(), text, first_needed: last.len() })
    }

    /// The text that `token` completes. It is empty while a character lacks bytes.
    pub(crate) fn push(&mut self, tokenizer: &Tokenizer, token: u32) -> Result<String> {
        let Self { tokens, text, first_needed } = self;
        let step = tokenizers::step_decode_stream(&tokenizer.inner, vec![token], true, tokens, text, first_needed);
        Ok(step.map_err(failed)?.unwrap_or_default())
    }

    /// What is left of a character that was never completed.
    pub(crate) fn rest(&self, tokenizer: &Tokenizer) -> Result<String> {
        Ok(tokenizer.decode(&self.tokens)?.strip_prefix(&self.text).unwrap_or_default().into())
    }
}
