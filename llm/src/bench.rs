//! Timing a language model through its public interface, with the drawing of tokens included.

use std::time::{Duration, Instant};

use ferrule_runtime::{DeviceKind, Result};

use crate::{LanguageModel, Request};

/// Made-up prompts. No two start alike, so that none is found in the cache.
pub struct Bench {
    /// How long a GPU is kept busy before it is timed. Processes that share a model need zero, to make the same calls.
    pub warm_up_time: Duration,
    prompts: usize,
}

impl Default for Bench {
    fn default() -> Self {
        Self { warm_up_time: Duration::from_secs(1), prompts: 0 }
    }
}

impl Bench {
    /// The median time of some `runs` from a prompt of so many `tokens` to the first new one.
    pub fn prompt(&mut self, model: &mut LanguageModel, tokens: usize, runs: usize) -> Result<Duration> {
        let mut times = Vec::new();
        for _ in 0..runs {
            let request = self.request(model, tokens, 1);
            let started = Instant::now();
            model.generate(request)?.try_for_each(|piece| piece.map(drop))?;
            times.push(started.elapsed());
        }
        Ok(median(times))
    }

    /// Reads a prompt of so many `tokens`, which may have to compile. A GPU gets more, until it has raised its clock.
    pub fn warm_up(&mut self, model: &mut LanguageModel, tokens: usize) -> Result<()> {
        self.prompt(model, tokens, 1)?;
        let started = Instant::now();
        let is_gpu = model.session().backends()[0].device().kind != DeviceKind::Cpu;
        while is_gpu && started.elapsed() < self.warm_up_time {
            self.prompt(model, tokens, 1)?;
        }
        Ok(())
    }

    /// The median time of some `steps`, each of which gives a token to all `sequences`. They start after `depth` tokens.
    pub fn decode(
        &mut self,
        model: &mut LanguageModel,
        sequences: usize,
        depth: usize,
        steps: usize,
    ) -> Result<Duration> {
        let mut ids = Vec::new();
        for _ in 0..sequences {
            let request = self.request(model, depth.max(1), usize::MAX);
            ids.push(model.submit(request)?);
        }
        let mut times = Vec::new();
        let mut has_all = false;
        while times.len() < steps && !model.is_idle() {
            let started = Instant::now();
            let pieces = model.step()?;
            if has_all {
                times.push(started.elapsed());
            }
            has_all = pieces.len() == sequences;
            pieces.into_iter().try_for_each(|(_, piece)| piece.map(drop))?;
        }
        for id in ids {
            model.cancel(id);
        }
        Ok(median(times))
    }

    fn request(&mut self, model: &LanguageModel, tokens: usize, max_tokens: usize) -> Request {
        let vocabulary = model.vocabulary().unwrap_or(256);
        self.prompts += 1;
        let token = |position: usize| ((self.prompts + position * 7919) % vocabulary) as u32;
        Request { max_tokens: Some(max_tokens), ignores_end: true, ..Request::new((0..tokens).map(token).collect()) }
    }
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort();
    times.get(times.len() / 2).copied().unwrap_or_default()
}
