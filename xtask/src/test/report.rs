//! What `cargo xtask test` prints before its first step and after its last.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use super::runner::{Outcome, StepResult, Summary};
use super::steps::Step;
use crate::machine::{Machine, Need, Status};

/// Prints each part with its steps.
pub(super) fn list_steps(steps: &[Step]) {
    for part in steps.chunk_by(|a, b| a.part == b.part) {
        let names: Vec<&str> = part.iter().map(|step| step.name).collect();
        println!("{:10}{}", part[0].part, names.join(" "));
    }
    println!();
}

/// Prints what is there, what will be set up, and what cannot be tested.
pub(super) fn show_machine(machine: &Machine, needs: &BTreeSet<Need>) {
    let mut present = Vec::new();
    let mut installable = Vec::new();
    for &need in needs {
        let name = need.describe().name;
        match machine.status(need) {
            Status::Present => present.push(name),
            Status::Installable(how) => installable.push(format!("{name}, {how}")),
            Status::Missing(_) => {}
        }
    }
    if !present.is_empty() {
        eprintln!("Found: {}", present.join(", "));
    }
    if !installable.is_empty() {
        eprintln!("Will set up:\n  {}", installable.join("\n  "));
    }
    show_missing("Cannot test:", machine, needs);
}

fn show_missing(heading: &str, machine: &Machine, needs: &BTreeSet<Need>) {
    let mut entries = Vec::new();
    for &need in needs {
        if let Some(reason) = machine.why_missing(need) {
            let description = need.describe();
            entries.push(format!("  {}: {reason}\n      To test it: {}", description.untested, description.remedy));
        }
    }
    if !entries.is_empty() {
        eprintln!("{heading}\n{}", entries.join("\n"));
    }
}

/// Prints the steps by time, what went untested, and the failures. It is an error if there are any.
pub(super) fn show_summary(machine: &Machine, needs: &BTreeSet<Need>, summary: &Summary) -> Result<()> {
    let mut ranked: Vec<&StepResult> = summary.results.iter().collect();
    ranked.sort_by_key(|result| Reverse(result.time));
    eprintln!("\n==== {:.0} s in all. The steps by time, some of which ran side by side:", summary.time.as_secs_f64());
    let mut passed = 0;
    let mut failed = Vec::new();
    for StepResult { name, outcome, time } in ranked {
        let remark = match outcome {
            Outcome::Passed => {
                passed += 1;
                ""
            }
            Outcome::Failed(error) => {
                failed.push((*name, error));
                " (FAILED)"
            }
            Outcome::Skipped(_) => " (skipped)",
        };
        eprintln!("{:6.0} s  {name}{remark}", time.as_secs_f64());
    }
    show_missing("\nNot tested:", machine, needs);
    for (name, error) in &failed {
        eprintln!("\n{name} failed: {error}");
    }
    let skipped = summary.chosen_steps - passed - failed.len();
    eprintln!("\nsteps: {passed} passed, {} failed, {skipped} skipped", failed.len());
    let names: Vec<&str> = failed.iter().map(|(name, _)| *name).collect();
    ensure!(names.is_empty(), "to repeat what failed: cargo xtask test {}", names.join(" "));
    Ok(())
}
