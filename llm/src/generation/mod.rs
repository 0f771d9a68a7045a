//! Generation with continuous batching: requests join and leave between steps.
//!
//! A step reads one chunk of one prompt, and then draws a token for every request that has none left to read. So a long prompt
//! delays the others by a chunk at a time.

mod job;
mod request;
mod sampler;
#[cfg_attr(not(feature = "schema"), path = "no_schema.rs")]
mod schema;
mod text;

use std::collections::VecDeque;
use std::sync::Arc;

use ferrule_runtime::graph::{DType, Dim, Tensor};
use ferrule_runtime::{Backend, Error, Options, Result, Session};

pub use request::{Finish, Piece, Request, RequestId, Sampling};

use self::job::Job;
use self::sampler::{Sampler, not_a_number};
use self::schema::Grammars;
use crate::decoder::{Decoder, ExportedDecoder, Logits, PagedDecoder};
use crate::{Checkpoint, Settings, Tokenizer};

/// A language model on its device, with the requests that it is working on.
///
/// [`generate`](Self::generate) is for one text. For several at once, [`submit`](Self::submit) each, and call
/// [`step`](Self::step) until it [is idle](Self::is_idle).
pub struct LanguageModel {
    decoder: Box<dyn Decoder>,
    sampler: Sampler,
    tokenizer: Result<Arc<Tokenizer>, String>,
    grammars: Option<Grammars>,
    vocabulary: Option<usize>,
    context: usize,
    settings: Settings,
    /// In the order of their arrival. Only the first few have been started.
    jobs: Vec<Job>,
    /// What no caller has taken yet.
    pieces: VecDeque<(RequestId, Result<Piece>)>,
    submitted: u64,
    reused_tokens: usize,
}

impl LanguageModel {
    /// Compiles a checkpoint, and packs its weights on the first of the `backends`.
    pub fn new(
        checkpoint: &Checkpoint,
        backends: Vec<Arc<dyn Backend>>,
        options: Options,
        settings: &Settings,
    ) -> Result<Self> {
        let context = limited(checkpoint.context(), settings)?;
        let decoder = Box::new(PagedDecoder::new(checkpoint, &backends, options.clone(), settings)?);
        Ok(Self::of(decoder, checkpoint.tokenizer(), Some(checkpoint.vocabulary()), context, options, settings))
    }

    /// Generates with a decoder that optimum or onnxruntime-genai has exported, and that has this `context`.
    pub fn from_session(
        session: &Session,
        tokenizer: Tokenizer,
        context: usize,
        options: Options,
        settings: &Settings,
    ) -> Result<Self> {
        if settings.cache.is_some() {
            return Err(Error::Unsupported("the type of an exported model's cache cannot be changed".into()));
        }
        let logits = session.signature().outputs.iter().find(|port| port.name == "logits");
        let vocabulary = match logits.and_then(|port| port.shape.as_ref()?.last()) {
            Some(Dim::Fixed(size)) => Some(*size),
            _ => None,
        };
        let decoder = Box::new(ExportedDecoder::new(session)?);
        Ok(Self::of(decoder, Ok(Arc::new(tokenizer)), vocabulary, limited(context, settings)?, options, settings))
    }

    fn of(
        decoder: Box<dyn Decoder>,
        tokenizer: Result<Arc<Tokenizer>>,
        vocabulary: Option<usize>,
        context: usize,
        options: Options,
        settings: &Settings,
    ) -> Self {
        Self {
            sampler: Sampler::new(decoder.session().backends().to_vec(), options),
            decoder,
            tokenizer: tokenizer.map_err(|error| error.to_string()),
            grammars: None,
            vocabulary,
            context,
            settings: settings.clone(),
            jobs: Vec::new(),
            pieces: VecDeque::new(),
            submitted: 0,
            reused_tokens: 0,
        }
    }

    /// Its tokeniser, or why it has none.
    pub fn tokenizer(&self) -> Result<Arc<Tokenizer>> {
        self.tokenizer.clone().map_err(Error::Unsupported)
    }

    /// The session that runs its steps.
    pub fn session(&self) -> &Session {
        self.decoder.session()
    }

    /// The most tokens in a sequence.
    pub fn context(&self) -> usize {
        self.context
    }

    /// The number of tokens that it knows, if it declares that.
    pub fn vocabulary(&self) -> Option<usize> {
        self.vocabulary
    }

    /// How many tokens of all prompts so far were not read, since another sequence had them in the cache.
    pub fn reused_tokens(&self) -> usize {
        self.reused_tokens
    }

    /// The pieces of one text, as they are drawn. Dropping the iterator cancels the request.
    pub fn generate(&mut self, request: Request) -> Result<Generation<'_>> {
        Ok(Generation { id: self.submit(request)?, model: self })
    }

    /// Adds a request, which joins the others in the next step.
    pub fn submit(&mut self, mut request: Request) -> Result<RequestId> {
        self.check_fits(&request.prompt, 1)?;
        if !request.stop.is_empty() {
            self.tokenizer()?;
        }
        let mut constraint = None;
        if let Some(schema) = &request.schema {
            if self.grammars.is_none() {
                let unknown = || Error::Unsupported("a schema needs a model that declares its vocabulary".into());
                self.grammars = Some(Grammars::new(&*self.tokenizer()?, self.vocabulary.ok_or_else(unknown)?)?);
            }
            constraint = self.grammars.as_ref().map(|grammars| grammars.constraint(schema)).transpose()?;
        }
        if request.sampling.seed.is_none() {
            // Processes that share the model must draw the same tokens.
            request.sampling.seed = Some(self.session().backends()[0].fresh_seed()?);
        }
        self.submitted += 1;
        let id = RequestId(self.submitted);
        self.jobs.push(Job::new(id, request, self.tokenizer.as_ref().ok(), constraint)?);
        Ok(id)
    }

    fn check_fits(&self, tokens: &[u32], more: usize) -> Result<()> {
        if tokens.len() + more > self.context {
            return Err(Error::ContextFull { needed: tokens.len() + more, context: self.context });
        }
        match tokens.iter().max().zip(self.vocabulary) {
            Some((&token, count)) if token as usize >= count => {
                Err(Error::Input(format!("the token {token} is not among the model's {count}")))
            }
            _ => Ok(()),
        }
    }

    /// Ends a request, and drops its pieces that were not taken. One that has ended already is ignored.
    pub fn cancel(&mut self, id: RequestId) {
        self.remove(id, true);
        self.pieces.retain(|(own, _)| *own != id);
    }

    /// Whether every request has ended.
    pub fn is_idle(&self) -> bool {
        self.jobs.is_empty() && self.pieces.is_empty()
    }

    /// Advances all requests, and gives their new pieces. A request ends with a piece that has a finish, or with an error of its
    /// own, such as a full context.
    ///
    /// # Errors
    /// If the device fails or is interrupted. All requests have ended then, and new ones may be submitted.
    pub fn step(&mut self) -> Result<Vec<(RequestId, Result<Piece>)>> {
        self.advance()?;
        Ok(self.pieces.drain(..).collect())
    }

    /// The next piece of one request, or `None` after its end. Other requests advance too, and their pieces wait for them.
    pub fn next_piece(&mut self, id: RequestId) -> Option<Result<Piece>> {
        loop {
            if let Some(place) = self.pieces.iter().position(|(own, _)| *own == id) {
                return self.pieces.remove(place).map(|(_, piece)| piece);
            }
            self.jobs.iter().find(|job| job.id == id)?;
            let others: Vec<RequestId> = self.jobs.iter().map(|job| job.id).filter(|&other| other != id).collect();
            if let Err(error) = self.advance() {
                let ended = |other| (other, Err(Error::Input(format!("a step of its batch has failed: {error}"))));
                self.pieces.extend(others.into_iter().map(ended));
                return Some(Err(error));
            }
        }
    }

    /// The logits of the token after each of `tokens`, as `F32` of `[tokens, vocabulary]`.
    pub fn logits(&mut self, tokens: &[u32]) -> Result<Tensor> {
        self.check_fits(tokens, 0)?;
        let (sequence, _) = self.decoder.start(&[]);
        let mut read = |chunk: &[u32]| -> Result<Tensor> {
            let logits = self.decoder.forward(&[(sequence, chunk)], true)?.values.to_host()?.cast(DType::F32)?;
            let vocabulary = logits.shape().last().copied().unwrap_or(1);
            Ok(logits.reshape([chunk.len(), vocabulary])?)
        };
        let parts: Result<Vec<Tensor>> = tokens.chunks(self.settings.chunk.get()).map(&mut read).collect();
        self.decoder.finish(sequence, parts.is_ok());
        Ok(Tensor::concat(&parts?, 0)?)
    }

    fn remove(&mut self, id: RequestId, is_intact: bool) {
        if let Some(place) = self.jobs.iter().position(|job| job.id == id)
            && let Some(sequence) = self.jobs.remove(place).sequence
        {
            self.decoder.finish(sequence, is_intact);
        }
    }

    fn advance(&mut self) -> Result<()> {
        let outcome = self.try_to_advance();
        if outcome.is_err() {
            while let Some(job) = self.jobs.first() {
                self.remove(job.id, false);
            }
        }
        outcome
    }

    fn try_to_advance(&mut self) -> Result<()> {
        let mut decoding = Vec::new();
        let mut reading = None;
        for job in self.jobs.iter_mut().take(self.settings.batch.get()) {
            // A prompt starts only once those before it have been read, so that it can share what they have in common.
            if job.sequence.is_none() && reading.is_none() {
                let (sequence, reused) = self.decoder.start(&job.tokens[..job.tokens.len() - 1]);
                job.sequence = Some(sequence);
                job.read = reused;
                self.reused_tokens += reused;
            }
            match job.unread().len() {
                _ if job.sequence.is_none() => {}
                1 => decoding.push(job.id),
                len => reading = reading.or(Some((job.id, len))),
            }
        }
        if let Some((id, len)) = reading {
            self.run(&[id], len.min(self.settings.chunk.get()))?;
        }
        decoding.chunks(self.decoder.max_batch()).try_for_each(|ids| self.run(ids, 1))
    }

    /// Has the decoder read `count` tokens of each of these jobs, and draws the next one for those that have no more.
    fn run(&mut self, ids: &[RequestId], count: usize) -> Result<()> {
        let mut jobs: Vec<&mut Job> = self.jobs.iter_mut().filter(|job| ids.contains(&job.id)).collect();
        let batch: Vec<_> = jobs.iter().filter_map(|job| Some((job.sequence?, &job.unread()[..count]))).collect();
        let logits = self.decoder.forward(&batch, false)?;
        for job in &mut jobs {
            job.read += count;
        }
        if jobs.iter().any(|job| !job.unread().is_empty()) {
            return Ok(());
        }
        let tokens = draw(&mut self.sampler, &logits, &mut jobs)?;
        let mut ended = Vec::new();
        for (job, token) in jobs.into_iter().zip(tokens) {
            let piece = token.and_then(|token| job.accept(token));
            let goes_on = piece.as_ref().is_ok_and(|piece| piece.finish.is_none());
            let is_full = job.tokens.len() >= self.context;
            self.pieces.push_back((job.id, piece));
            if goes_on && is_full {
                self.pieces.push_back((
                    job.id,
                    Err(Error::ContextFull { needed: job.tokens.len() + 1, context: self.context }),
                ));
            }
            if !goes_on || is_full {
                ended.push(job.id);
            }
        }
        for id in ended {
            self.remove(id, true);
        }
        Ok(())
    }
}

/// The next token of each job.
fn draw(sampler: &mut Sampler, logits: &Logits, jobs: &mut [&mut Job]) -> Result<Vec<Result<u32>>> {
    let draws: Vec<_> = jobs.iter_mut().zip(&logits.rows).map(|(job, &row)| job.draw(row)).collect();
    let is_known = |draw: &sampler::Draw<'_>| draw.is_plain() && logits.likeliest.is_some();
    let open: Vec<_> = draws.iter().flatten().filter(|draw| !is_known(draw)).collect();
    let mut drawn = if open.is_empty() { Vec::new() } else { sampler.draw(&logits.values, &open)? }.into_iter();
    let mut token = |draw: sampler::Draw<'_>| match &logits.likeliest {
        Some(likeliest) if is_known(&draw) => likeliest[draw.row].try_into().ok(),
        _ => drawn.next().flatten(),
    };
    Ok(draws.into_iter().map(|draw| token(draw?).ok_or_else(not_a_number)).collect())
}

fn limited(context: usize, settings: &Settings) -> Result<usize> {
    match settings.context {
        Some(wanted) if wanted > context => {
            Err(Error::Input(format!("a context of {wanted} tokens is longer than the model's {context}")))
        }
        wanted => Ok(wanted.unwrap_or(context)),
    }
}

/// The pieces of one text. See [`LanguageModel::generate`].
pub struct Generation<'a> {
    model: &'a mut LanguageModel,
    id: RequestId,
}

impl Iterator for Generation<'_> {
    type Item = Result<Piece>;

    fn next(&mut self) -> Option<Self::Item> {
        self.model.next_piece(self.id)
    }
}

impl Drop for Generation<'_> {
    fn drop(&mut self) {
        self.model.cancel(self.id);
    }
}
