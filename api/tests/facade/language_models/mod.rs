//! Language models, on a small seeded checkpoint of each architecture. `xtask/scripts/architectures.py` wrote the fixture.

mod architectures;
mod checkpoints;
mod files;
mod generation;
mod splits;

use std::path::Path;

use ferrule_api::llm::{self, LanguageModel, Settings};
use ferrule_api::{Options, Precision, Result, backends};

fn load(path: &Path, device: &str, precision: Precision, settings: &Settings) -> Result<LanguageModel> {
    let mut options = Options::default();
    options.precision = precision;
    options.strict = true;
    llm::load(path, backends(device, None)?, options, settings)
}

fn exact(path: &Path, device: &str) -> Result<LanguageModel> {
    load(path, device, Precision::F32, &Settings::default())
}

fn tokens() -> Vec<u32> {
    (1..=80).map(|position| position * 37 % 256).collect()
}

fn logits(model: &mut LanguageModel) -> Result<Vec<f32>> {
    Ok(model.logits(&tokens())?.to_vec()?)
}

/// The norm of the difference, over that of `expected`.
fn distance(got: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(got.len(), expected.len());
    let errors: f32 = got.iter().zip(expected).map(|(got, expected)| (got - expected).powi(2)).sum();
    (errors / expected.iter().map(|value| value * value).sum::<f32>()).sqrt()
}
