//! What a caller asks for, and what it gets.

use ferrule_runtime::{Error, Result};

/// A text to generate. Start from [`new`](Self::new) and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Request {
    /// The tokens to continue. There must be at least one.
    pub prompt: Vec<u32>,
    /// The most new tokens.
    pub max_tokens: Option<usize>,
    /// How each is picked.
    pub sampling: Sampling,
    /// The text ends before the first of these.
    pub stop: Vec<String>,
    /// A JSON schema that the text must be an instance of. It needs the feature `schema`.
    pub schema: Option<String>,
    /// Whether to go on past the model's own end, as a benchmark does.
    pub ignores_end: bool,
}

impl Request {
    /// The likeliest tokens after `prompt`, until the model ends.
    pub fn new(prompt: Vec<u32>) -> Self {
        Self {
            prompt,
            max_tokens: None,
            sampling: Sampling::default(),
            stop: Vec::new(),
            schema: None,
            ignores_end: false,
        }
    }
}

/// How a token is drawn. The default is greedy decoding, which takes the likeliest.
///
/// The penalties come first, and then the temperature. Each of the three filters looks at that whole distribution, and a token
/// must pass all of them.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// What the logits are divided by. 0 is greedy.
    pub temperature: f32,
    /// Keeps only so many of the likeliest tokens.
    pub top_k: Option<usize>,
    /// Keeps the fewest of the likeliest tokens whose probabilities add up to this.
    pub top_p: f32,
    /// Keeps the tokens whose probability is at least this share of the highest.
    pub min_p: f32,
    /// Divides the positive logit of each token in the prompt or the output, and multiplies a negative one.
    pub repetition_penalty: f32,
    /// Is subtracted from the logit of each token in the output.
    pub presence_penalty: f32,
    /// Likewise, for each time that it is there.
    pub frequency_penalty: f32,
    /// Makes the draws the same in every run, and in any batch. Without it they differ.
    pub seed: Option<u64>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            temperature: 0.0,
            top_k: None,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            seed: None,
        }
    }
}

impl Sampling {
    pub(super) fn check(&self) -> Result<()> {
        let rules = [
            (self.temperature.is_finite() && self.temperature >= 0.0, "the temperature must not be negative"),
            (self.top_k != Some(0), "top-k must be positive"),
            (self.top_p > 0.0 && self.top_p <= 1.0, "top-p must be above 0, and at most 1"),
            ((0.0..=1.0).contains(&self.min_p), "min-p must be from 0 to 1"),
            (
                self.repetition_penalty.is_finite() && self.repetition_penalty > 0.0,
                "the repetition penalty must be positive",
            ),
            (self.presence_penalty.is_finite() && self.frequency_penalty.is_finite(), "a penalty must be a number"),
        ];
        rules.iter().find(|(holds, _)| !holds).map_or(Ok(()), |&(_, rule)| Err(Error::Input(rule.into())))
    }

    pub(super) fn has_penalties(&self) -> bool {
        self.repetition_penalty != 1.0 || self.presence_penalty != 0.0 || self.frequency_penalty != 0.0
    }
}

/// Names a request that has been submitted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub(super) u64);

/// One step of a text.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Piece {
    /// The new token. The model's own end is none.
    pub token: Option<u32>,
    /// The text that is now certain. It is empty inside a character, or while a stop string may have begun.
    pub text: String,
    /// Why the text ends here, if it does.
    pub finish: Option<Finish>,
}

/// Why a text has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Finish {
    /// The model has ended it, or it is a whole instance of its schema.
    End,
    /// It has met a stop string.
    Stop,
    /// It has the most tokens that were asked for.
    Length,
}

impl Finish {
    /// `end`, `stop` or `length`.
    pub fn name(self) -> &'static str {
        match self {
            Self::End => "end",
            Self::Stop => "stop",
            Self::Length => "length",
        }
    }
}
