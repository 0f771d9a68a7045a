//! One request on its way, from its prompt to its end.

use std::sync::Arc;

use ferrule_runtime::{Error, Result};

use super::sampler::Draw;
use super::schema::Constraint;
use super::text::TextStream;
use super::{Finish, Piece, Request, RequestId, Sampling};
use crate::Tokenizer;
use crate::decoder::SequenceId;

pub(super) struct Job {
    pub(super) id: RequestId,
    /// The prompt, and then the output.
    pub(super) tokens: Vec<u32>,
    prompt_len: usize,
    /// Once it has been started: its sequence, and how many of its tokens that has.
    pub(super) sequence: Option<SequenceId>,
    pub(super) read: usize,
    max_tokens: usize,
    sampling: Sampling,
    random: fastrand::Rng,
    ends: Vec<u32>,
    text: Option<TextStream>,
    constraint: Option<Constraint>,
}

impl Job {
    pub(super) fn new(
        id: RequestId,
        request: Request,
        tokenizer: Option<&Arc<Tokenizer>>,
        constraint: Option<Constraint>,
    ) -> Result<Self> {
        let Request { prompt, max_tokens, sampling, stop, ignores_end, .. } = request;
        sampling.check()?;
        if prompt.is_empty() || max_tokens == Some(0) || stop.iter().any(String::is_empty) {
            return Err(Error::Input(
                "neither the prompt, nor the number of tokens, nor a stop string can be empty".into(),
            ));
        }
        Ok(Self {
            id,
            text: tokenizer.map(|tokenizer| TextStream::new(tokenizer.clone(), &prompt, stop)).transpose()?,
            prompt_len: prompt.len(),
            tokens: prompt,
            sequence: None,
            read: 0,
            max_tokens: max_tokens.unwrap_or(usize::MAX),
            random: fastrand::Rng::with_seed(sampling.seed.unwrap_or_default()),
            sampling,
            ends: tokenizer.filter(|_| !ignores_end).map_or(Vec::new(), |tokenizer| tokenizer.end_tokens().to_vec()),
            constraint,
        })
    }

    /// The tokens that its sequence lacks.
    pub(super) fn unread(&self) -> &[u32] {
        &self.tokens[self.read..]
    }

    /// What its next token is drawn by, from this row of the logits.
    pub(super) fn draw(&mut self, row: usize) -> Result<Draw<'_>> {
        let allowed = self.constraint.as_mut().map(Constraint::allowed).transpose()?;
        let (prompt, output) = self.tokens.split_at(self.prompt_len);
        Ok(Draw { row, sampling: &self.sampling, seed: self.random.u32(..), prompt, output, allowed })
    }

    pub(super) fn accept(&mut self, token: u32) -> Result<Piece> {
        let mut piece = Piece { token: None, text: String::new(), finish: Some(Finish::End) };
        if !self.ends.contains(&token) {
            self.tokens.push(token);
            piece.token = Some(token);
            let is_whole = self.constraint.as_mut().map_or(Ok(false), |constraint| constraint.push(token))?;
            if let Some(stream) = &mut self.text {
                let (text, is_stopped) = stream.push(token)?;
                piece.text = text;
                if is_stopped {
                    return Ok(Piece { finish: Some(Finish::Stop), ..piece });
                }
            }
            if !is_whole {
                let is_long_enough = self.tokens.len() - self.prompt_len == self.max_tokens;
                piece.finish = if is_long_enough { Some(Finish::Length) } else { None };
            }
        }
        if let Some(stream) = self.text.as_ref().filter(|_| piece.finish.is_some()) {
            piece.text += &stream.rest()?;
        }
        Ok(piece)
    }
}
