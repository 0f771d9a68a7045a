//! Each architecture against transformers, from its checkpoint and from GGUF files.

use std::num::NonZeroUsize;

use ferrule_api::llm::{self, Checkpoint, Settings};
use ferrule_api::{DType, Precision, Result};

use super::{checkpoints, distance, exact, load, logits};

const VOCABULARY: usize = 264;

/// The logits that the fixture has.
fn sample(logits: &[f32]) -> Vec<f32> {
    [0, 9, 40, 79].iter().flat_map(|position| &logits[position * VOCABULARY..][..12]).copied().collect()
}

fn logits_follow_transformers(device: &str, chunks: &[usize]) -> Result<()> {
    let mut failures = Vec::new();
    for (name, case) in checkpoints::cases() {
        let folder = tempfile::tempdir().unwrap();
        checkpoints::write(&name, folder.path());
        let expected: Vec<f32> = serde_json::from_value(case["logits"].clone()).unwrap();
        for &chunk in chunks {
            let mut settings = Settings::default();
            settings.chunk = NonZeroUsize::new(chunk).unwrap();
            let got = load(folder.path(), device, Precision::Auto, &settings).and_then(|mut model| logits(&mut model));
            match got.map(|got| distance(&sample(&got), &expected)) {
                Ok(distance) if distance < 1e-4 => {}
                outcome => failures.push(format!("{name} in chunks of {chunk}: {outcome:?}")),
            }
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
    Ok(())
}

#[test]
fn logits_follow_transformers_on_the_cpu() -> Result<()> {
    logits_follow_transformers("cpu", &[1, 33, 512])
}

#[test]
fn logits_follow_transformers_on_vulkan() -> Result<()> {
    // The last chunk has one token.
    logits_follow_transformers("vulkan", &[79])
}

#[test]
fn a_gguf_file_of_floats_gives_the_logits_of_its_checkpoint() -> Result<()> {
    let mut failures = Vec::new();
    // GGUF has no key for a window in only some layers.
    for name in checkpoints::cases().keys().filter(|&name| name != "qwen2-window") {
        let folder = tempfile::tempdir().unwrap();
        checkpoints::write(name, folder.path());
        let file = folder.path().join("model.gguf");
        let written = llm::quantize(&Checkpoint::open(folder.path())?, "F32".parse()?, &file, |_, _| ());
        let expected = logits(&mut exact(folder.path(), "cpu")?)?;
        match written.and_then(|_| logits(&mut exact(&file, "cpu")?)).map(|got| distance(&got, &expected)) {
            Ok(distance) if distance < 1e-4 => {}
            outcome => failures.push(format!("{name}: {outcome:?}")),
        }
    }
    assert!(failures.is_empty(), "{failures:#?}");
    Ok(())
}

fn quantized_files_agree_with_the_reference(device: &str) -> Result<()> {
    for (name, to) in [("llama", "Q4_0"), ("qwen3-moe", "Q8_0"), ("gpt-oss", "MXFP4")] {
        let folder = tempfile::tempdir().unwrap();
        checkpoints::write(name, folder.path());
        let file = folder.path().join("model.gguf");
        llm::quantize(&Checkpoint::open(folder.path())?, to.parse()?, &file, |_, _| ())?;
        let expected = logits(&mut exact(&file, "reference")?)?;
        let unrounded = distance(&logits(&mut exact(&file, device)?)?, &expected);
        assert!(unrounded < 1e-4, "{name}: {unrounded}");
        // Rounding may change a choice of experts, so this is the median position.
        for cache in [DType::F16, DType::I8] {
            let mut settings = Settings::default();
            settings.cache = Some(cache);
            let got = logits(&mut load(&file, device, Precision::Auto, &settings)?)?;
            let rows = got.chunks(VOCABULARY).zip(expected.chunks(VOCABULARY));
            let mut distances: Vec<f32> = rows.map(|(got, expected)| distance(got, expected)).collect();
            distances.sort_by(f32::total_cmp);
            assert!(distances[distances.len() / 2] < 0.05, "{name} with a cache of {cache}: {distances:?}");
        }
    }
    Ok(())
}

#[test]
fn quantized_files_agree_with_the_reference_on_the_cpu() -> Result<()> {
    quantized_files_agree_with_the_reference("cpu")
}

#[test]
fn quantized_files_agree_with_the_reference_on_vulkan() -> Result<()> {
    quantized_files_agree_with_the_reference("vulkan")
}
