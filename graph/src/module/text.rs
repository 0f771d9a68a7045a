//! The operations on strings, to their stored form and back.

use super::form;
use crate::{Pattern, Result, Text, Tokenizer};

pub(super) fn encode(op: &Text) -> form::Text {
    let tokenizer = |tokenizer: &Tokenizer| match tokenizer.clone() {
        Tokenizer::Delimited { delimiter, limit } => form::Tokenizer::Delimited { delimiter, limit },
        Tokenizer::Separated { patterns, min_chars } => {
            form::Tokenizer::Separated { patterns: patterns.iter().map(|own| own.as_str().into()).collect(), min_chars }
        }
        Tokenizer::Matching { pattern, min_chars } => {
            form::Tokenizer::Matching { pattern: pattern.as_str().into(), min_chars }
        }
    };
    match op {
        Text::Cast => form::Text::Cast,
        Text::Equal => form::Text::Equal,
        Text::Join => form::Text::Join,
        Text::Lowercase => form::Text::Lowercase,
        Text::Uppercase => form::Text::Uppercase,
        Text::Matches(pattern) => form::Text::Matches(pattern.as_str().into()),
        Text::Find => form::Text::Find,
        Text::Rank => form::Text::Rank,
        Text::Count(own) => form::Text::Count(tokenizer(own)),
        Text::Split(own) => form::Text::Split(tokenizer(own)),
    }
}

pub(super) fn decode(op: &form::Text) -> Result<Text> {
    let tokenizer = |tokenizer: &form::Tokenizer| -> Result<Tokenizer> {
        Ok(match tokenizer.clone() {
            form::Tokenizer::Delimited { delimiter, limit } => Tokenizer::Delimited { delimiter, limit },
            form::Tokenizer::Separated { patterns, min_chars } => {
                let patterns = patterns.iter().map(|source| Pattern::new(source)).collect::<Result<_>>()?;
                Tokenizer::Separated { patterns, min_chars }
            }
            form::Tokenizer::Matching { pattern, min_chars } => {
                Tokenizer::Matching { pattern: Pattern::new(&pattern)?, min_chars }
            }
        })
    };
    Ok(match op {
        form::Text::Cast => Text::Cast,
        form::Text::Equal => Text::Equal,
        form::Text::Join => Text::Join,
        form::Text::Lowercase => Text::Lowercase,
        form::Text::Uppercase => Text::Uppercase,
        form::Text::Matches(source) => Text::Matches(Pattern::new(source)?),
        form::Text::Find => Text::Find,
        form::Text::Rank => Text::Rank,
        form::Text::Count(own) => Text::Count(tokenizer(own)?),
        form::Text::Split(own) => Text::Split(tokenizer(own)?),
    })
}
