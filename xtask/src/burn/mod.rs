//! `cargo xtask burn`: Burn's own backend tests on `ferrule-burn`, from a checkout of Burn.

mod harness;

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use self::harness::{Harness, Suite};
use crate::machine::Machine;
use crate::shell;
use crate::zoo::Zoo;

const KNOWN_FAILURES: &str = "xtask/known-failures/burn.txt";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// A checkout of Burn at the tag v0.21.0.
    checkout: PathBuf,
    /// Only the tests whose names contain one of these.
    filters: Vec<String>,
    /// The devices to test, separated by commas.
    #[arg(long, value_delimiter = ',', default_value = "cpu")]
    device: Vec<String>,
    /// The suites to run, separated by commas.
    #[arg(long, value_delimiter = ',', default_value = "tensor,autodiff,checkpointing")]
    suite: Vec<Suite>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let list = fs::read_to_string(shell::root().join(KNOWN_FAILURES))?;
    let zoo = Zoo::default();
    let machine = Machine::new(&zoo);
    let harness = Harness::new(&options.checkout, &machine)?;
    let mut report = Vec::new();
    let mut differences = Vec::new();
    for &suite in &options.suite {
        let program = harness.build(suite)?;
        for device in &options.device {
            eprintln!("running {suite} on {device}");
            let mut tests = shell::command(&program);
            let output = tests.env("FERRULE_DEVICE", device).args(&options.filters).output();
            let output = output.with_context(|| format!("cannot start {}", program.display()))?;
            let text = String::from_utf8_lossy(&output.stdout);
            let log = program.with_extension("log");
            fs::write(&log, [&output.stdout[..], &output.stderr].concat())?;
            ensure!(text.contains("\ntest result: "), "{suite} crashed ({}); see {}", output.status, log.display());

            let results = results(&text);
            let passed = results.values().filter(|&&passed| passed).count();
            report.push(format!("{suite} on {device}: {passed} of {} pass", results.len()));
            let known = known_failures(&list, device);
            for (name, _) in results.into_iter().filter(|(name, passed)| known.contains(name) == *passed) {
                let what = failure(&text, name).unwrap_or("passes, but is listed");
                differences.push(format!("{name} on {device}: {what}"));
            }
        }
    }
    for line in differences.iter().chain(&report) {
        println!("{line}");
    }
    ensure!(differences.is_empty(), "{} results differ from {KNOWN_FAILURES}", differences.len());
    Ok(())
}

/// Whether each test that ran has passed.
fn results(output: &str) -> BTreeMap<&str, bool> {
    let lines = output.lines().filter_map(|line| line.strip_prefix("test ")?.split_once(" ... "));
    let ran = lines.filter(|(_, verdict)| !verdict.starts_with("ignored"));
    ran.map(|(name, verdict)| (name.trim_end_matches(" - should panic"), verdict == "ok")).collect()
}

/// What a failed test has printed.
fn failure<'a>(output: &'a str, name: &str) -> Option<&'a str> {
    let (_, printed) = output.split_once(&format!("---- {name} stdout ----"))?;
    Some(printed.split("\n---- ").next()?.split("\nfailures:").next()?.trim())
}

/// The tests that the list expects to fail on a device.
fn known_failures<'a>(list: &'a str, device: &str) -> Vec<&'a str> {
    let entry = |line: &'a str| {
        let (devices, rest) = line.split_once(' ')?;
        let (test, _reason) = rest.split_once(' ')?;
        if devices == "all" || device.starts_with(devices) { Some(test) } else { None }
    };
    list.lines().filter(|line| !line.starts_with('#')).filter_map(entry).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn results_are_read_from_the_output() {
        let output = "test a ... ok\ntest b - should panic ... FAILED\ntest c ... ignored\n\nfailures:\n\n\
            ---- b stdout ----\nno panic\n\nfailures:\n    b\n\ntest result: FAILED. 1 passed";
        assert_eq!(results(output), BTreeMap::from([("a", true), ("b", false)]));
        assert_eq!((failure(output, "a"), failure(output, "b")), (None, Some("no panic")));
    }

    #[test]
    fn a_listed_failure_has_a_device_and_a_reason() {
        let list = "# all x heading\nall a why\nvulkan b why\nall unexplained\n";
        assert_eq!(known_failures(list, "cpu"), ["a"]);
        assert_eq!(known_failures(list, "vulkan:1"), ["a", "b"]);
    }
}
