//! Output that is an instance of a JSON schema: llguidance says before each token which ones keep it so.

use std::sync::Arc;

use ferrule_runtime::{Error, Result};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};

use crate::Tokenizer;

/// A vocabulary, prepared for any schema.
pub(super) struct Grammars(ParserFactory);

/// How far one text has come in its schema.
pub(super) struct Constraint(Matcher);

fn failed(error: impl std::fmt::Display) -> Error {
    Error::Input(format!(
        "the JSON schema cannot be followed: {}",
        error.to_string().lines().next().unwrap_or_default()
    ))
}

impl Grammars {
    pub(super) fn new(tokenizer: &Tokenizer, vocabulary: usize) -> Result<Self> {
        let ends: Vec<u32> =
            tokenizer.end_tokens().iter().copied().filter(|&end| (end as usize) < vocabulary).collect();
        let &end = ends.first().ok_or_else(|| failed("the model has no token that ends a text"))?;
        let special = |id: usize| [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<[{id}]>").as_bytes()].concat();
        let bytes = tokenizer.token_bytes(vocabulary).into_iter().enumerate();
        let words: Vec<Vec<u8>> = bytes.map(|(id, bytes)| bytes.unwrap_or_else(|| special(id))).collect();
        let trie = TokTrie::from(&TokRxInfo::new(vocabulary as u32, end), &words).with_eos_tokens(&ends);
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&environment).map_err(failed)?;
        factory.quiet();
        Ok(Self(factory))
    }

    pub(super) fn constraint(&self, schema: &str) -> Result<Constraint> {
        let mut schema: Value = serde_json::from_str(schema.trim_start_matches('\u{feff}')).map_err(failed)?;
        if let Some(object) = schema.as_object_mut() {
            // With free white space, a model can fill its context with that.
            let spacing = json!({ "whitespace_flexible": false, "item_separator": ", ", "key_separator": ": " });
            object.entry("x-guidance").or_insert(spacing);
        }
        let parser = self.0.create_parser(TopLevelGrammar::from_json_schema(schema)).map_err(failed)?;
        Ok(Constraint(Matcher::new(Ok(parser))))
    }
}

impl Constraint {
    /// A bit for each token that may come next.
    pub(super) fn allowed(&mut self) -> Result<Vec<u32>> {
        Ok(self.0.compute_mask_or_eos().map_err(failed)?.as_slice().to_vec())
    }

    /// Takes a token, and says whether nothing can follow it.
    pub(super) fn push(&mut self, token: u32) -> Result<bool> {
        self.0.consume_token(token).map_err(failed)?;
        Ok(self.0.is_stopped())
    }
}
