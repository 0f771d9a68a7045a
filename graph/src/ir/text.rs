//! The operations on strings. The runtime runs them on the host, so no backend sees a string.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use regex_lite::Regex;

use crate::{DType, Error, Result};

/// What an [`Op::Text`](crate::Op::Text) computes, for each element of its first input.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Text {
    /// Formats a number as a string, or parses a string, as [`Tensor::cast`](crate::Tensor::cast) does.
    Cast,
    /// Whether it equals the element of the second input, which has the same shape.
    Equal,
    /// The element followed by that of the second input, which has the same shape.
    Join,
    /// Its lower case.
    Lowercase,
    /// Its upper case.
    Uppercase,
    /// Whether the pattern matches all of it.
    Matches(Pattern),
    /// Its `I64` position in the second input, a vector that ascends by bytes, or else −1.
    Find,
    /// The `I64` number of the input's distinct strings that are less.
    Rank,
    /// The `I64` number of its tokens.
    Count(Tokenizer),
    /// Its first tokens, along a new last axis of any size. What is left is filled with the second input, one string.
    Split(Tokenizer),
}

/// How a string is split into tokens.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Tokenizer {
    /// At each `delimiter`, or at each run of white space if that is empty, as Python's `str.split` does.
    Delimited {
        /// What stands between tokens.
        delimiter: String,
        /// The most tokens. The last has the rest of the string.
        limit: usize,
    },
    /// At the matches of each pattern in turn.
    Separated {
        /// What stands between tokens.
        patterns: Vec<Pattern>,
        /// Shorter tokens are left out.
        min_chars: usize,
    },
    /// Into the matches of a pattern.
    Matching {
        /// What a token is.
        pattern: Pattern,
        /// Shorter tokens are left out.
        min_chars: usize,
    },
}

/// A regular expression in RE2's syntax, without its Unicode classes. Matching takes linear time.
#[derive(Clone)]
pub struct Pattern {
    anywhere: Arc<Regex>,
    whole: Arc<Regex>,
}

impl Pattern {
    /// Compiles it.
    pub fn new(source: &str) -> Result<Self> {
        let invalid = |error| Error::Invalid(format!("the pattern {source:?} cannot be used: {error}"));
        let compile = |source: &str| Regex::new(source).map(Arc::new).map_err(invalid);
        Ok(Self { anywhere: compile(source)?, whole: compile(&format!(r"\A(?:{source})\z"))? })
    }

    /// What it was compiled from.
    pub fn as_str(&self) -> &str {
        self.anywhere.as_str()
    }

    pub(crate) fn matches_all_of(&self, text: &str) -> bool {
        self.whole.is_match(text)
    }
}

impl PartialEq for Pattern {
    fn eq(&self, other: &Self) -> bool {
        self.as_str() == other.as_str()
    }
}

impl Eq for Pattern {}

impl Hash for Pattern {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.as_str().hash(state);
    }
}

impl fmt::Debug for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_str().fmt(f)
    }
}

impl Tokenizer {
    pub(crate) fn split<'a>(&self, text: &'a str) -> Vec<&'a str> {
        let is_long = |token: &&str, min_chars: usize| token.chars().count() >= min_chars.max(1);
        match self {
            Self::Delimited { delimiter, limit } if delimiter.is_empty() => {
                let mut tokens = Vec::new();
                let mut rest = text.trim_start();
                while !rest.is_empty() {
                    let split = rest.split_once(char::is_whitespace).filter(|_| tokens.len() + 1 < *limit);
                    let (token, after) = split.unwrap_or((rest, ""));
                    tokens.push(token);
                    rest = after.trim_start();
                }
                tokens
            }
            Self::Delimited { .. } if text.is_empty() => Vec::new(),
            Self::Delimited { delimiter, limit } => text.splitn(*limit, delimiter.as_str()).collect(),
            Self::Separated { patterns, min_chars } => patterns.iter().fold(vec![text], |tokens, pattern| {
                let parts = tokens.into_iter().flat_map(|token| pattern.anywhere.split(token));
                parts.filter(|token| is_long(token, *min_chars)).collect()
            }),
            Self::Matching { pattern, min_chars } => {
                let matches = pattern.anywhere.find_iter(text).map(|found| found.as_str());
                matches.filter(|token| is_long(token, *min_chars)).collect()
            }
        }
    }
}

impl Text {
    /// The type of the result. A cast has none of its own.
    pub(crate) fn result(&self) -> Option<DType> {
        match self {
            Self::Cast => None,
            Self::Equal | Self::Matches(_) => Some(DType::Bool),
            Self::Find | Self::Rank | Self::Count(_) => Some(DType::I64),
            Self::Join | Self::Lowercase | Self::Uppercase | Self::Split(_) => Some(DType::String),
        }
    }

    pub(super) fn name(&self) -> &'static str {
        match self {
            Self::Cast => "StringCast",
            Self::Equal => "StringEqual",
            Self::Join => "StringJoin",
            Self::Lowercase => "Lowercase",
            Self::Uppercase => "Uppercase",
            Self::Matches(_) => "RegexMatch",
            Self::Find => "StringFind",
            Self::Rank => "StringRank",
            Self::Count(_) => "TokenCount",
            Self::Split(_) => "Tokenize",
        }
    }
}
