//! The text of a request: tokens become characters, and stop strings are cut off.

use std::sync::Arc;

use ferrule_runtime::Result;

use crate::Tokenizer;
use crate::tokenizer::Detokenizer;

pub(super) struct TextStream {
    tokenizer: Arc<Tokenizer>,
    detokenizer: Detokenizer,
    stop: Vec<String>,
    /// Text that may be the start of a stop string.
    held: String,
}

impl TextStream {
    pub(super) fn new(tokenizer: Arc<Tokenizer>, prompt: &[u32], stop: Vec<String>) -> Result<Self> {
        Ok(Self { detokenizer: Detokenizer::after(&tokenizer, prompt)?, tokenizer, stop, held: String::new() })
    }

    /// The text that is certain after `token`, and whether a stop string follows it.
    pub(super) fn push(&mut self, token: u32) -> Result<(String, bool)> {
        self.held += &self.detokenizer.push(&self.tokenizer, token)?;
        if let Some(end) = self.stop.iter().filter_map(|stop| self.held.find(stop)).min() {
            return Ok((self.held.drain(..).as_str()[..end].into(), true));
        }
        let may_begin_one = |&start: &usize| self.stop.iter().any(|stop| stop.starts_with(&self.held[start..]));
        let certain = self.held.char_indices().map(|(start, _)| start).find(may_begin_one).unwrap_or(self.held.len());
        Ok((self.held.drain(..certain).collect(), false))
    }

    /// All that is still held, at the end.
    pub(super) fn rest(&self) -> Result<String> {
        Ok(self.held.clone() + &self.detokenizer.rest(&self.tokenizer)?)
    }
}
