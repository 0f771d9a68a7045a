//! The node tests that ferrule passes by itself, through its provider for ONNX Runtime.

use std::fs;
use std::process::Stdio;

use anyhow::{Result, ensure};

use super::{CaseResult, KnownFailures, NodeTests, expect_none, is_sampled, known_failures, say_counts};
use crate::machine::Machine;
use crate::onnxruntime;

/// Runs the whole suite or its fixed sample. Cases in which ONNX Runtime runs a node count as failures, and are listed.
pub(crate) fn check(machine: &Machine, device: &str, whole: bool) -> Result<()> {
    let tests = NodeTests::get(machine.zoo)?;
    let own_failures = KnownFailures::parse(&fs::read_to_string(known_failures(device))?)?;
    let is_chosen = |name: &&String| (whole || is_sampled(name)) && !own_failures.has(name);
    let cases: Vec<&String> = tests.operators.keys().filter(is_chosen).collect();
    let mut check = onnxruntime::check_command(machine, device)?;
    let output = check.current_dir(&tests.folder).arg("--json").args(&cases).stderr(Stdio::piped()).output()?;
    let mut results: Vec<CaseResult> = Vec::new();
    for line in String::from_utf8_lossy(&output.stdout).lines() {
        results.push(serde_json::from_str(line)?);
    }
    ensure!(
        results.len() == cases.len() && matches!(output.status.code(), Some(0 | 1)),
        "provider.py ended with {} after {} cases: {}",
        output.status,
        results.len(),
        String::from_utf8_lossy(&output.stderr).trim()
    );
    say_counts(&format!("the provider on {device}"), &results);
    // ONNX Runtime refuses these before it asks any provider, mostly for their opset.
    results.retain(|result| result.status != "unsupported");
    ensure!(2 * results.len() > cases.len(), "ONNX Runtime loads only {} of the cases", results.len());
    let known = KnownFailures::parse(&fs::read_to_string(known_failures("provider"))?)?;
    expect_none(&known.differences(&results, whole))
}
