//! `cargo xtask test`: chooses the steps, says what the machine lacks for them, and runs them.

mod desktops;
mod examples;
mod lints;
mod models;
mod neon;
mod refusals;
mod report;
mod runner;
mod rust;
mod steps;
mod training;
mod wine;

use std::collections::BTreeSet;
use std::env;

use anyhow::{Result, ensure};

use self::runner::Runner;
use self::steps::{BUILD, Scope, Step};
use crate::machine::{Machine, Need};
use crate::zoo::Zoo;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The steps or parts to run, as --list names them [default: all parts]
    #[arg(value_name = "NAME")]
    names: Vec<String>,
    /// For the edit loop: lints, the Rust tests with a sample of Vulkan's, and a small model on each device.
    #[arg(long, conflicts_with = "all")]
    quick: bool,
    /// Run the long suites whole, and add the slow steps. This installs PyTorch and writes 3 GB of models.
    #[arg(long)]
    all: bool,
    /// Leave out these steps or parts, separated by commas.
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    skip: Vec<String>,
    /// Go on after a step fails. All failures are listed at the end.
    #[arg(long)]
    keep_going: bool,
    /// Show the steps and what this machine has for them, and run nothing.
    #[arg(long)]
    list: bool,
    #[command(flatten)]
    zoo: Zoo,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let scope = if options.quick {
        Scope::Quick
    } else if options.all {
        Scope::All
    } else {
        Scope::Standard
    };
    let steps = select(steps::all(), scope, &options.names, &options.skip)?;
    let needs: BTreeSet<Need> = steps.iter().flat_map(Step::all_needs).collect();
    let machine = Machine::new(&options.zoo);
    if options.list {
        report::list_steps(&steps);
    }
    report::show_machine(&machine, &needs);
    if options.list {
        return Ok(());
    }

    for &need in &needs {
        if need.changes_toolchain() {
            // The machine remembers a failure, for the check below and for the steps.
            machine.has(need);
        }
    }
    let is_ci = env::var_os("CI").is_some_and(|value| !value.is_empty() && value != "false" && value != "0");
    let lacking = needs.iter().filter(|need| need.is_required_in_ci() && machine.why_missing(**need).is_some());
    let lacking: Vec<&str> = lacking.map(|need| need.describe().name).collect();
    ensure!(!is_ci || lacking.is_empty(), "CI is set, so nothing may go untested. Missing: {}", lacking.join(", "));

    let summary = Runner::new(&machine, scope, is_ci, options.keep_going).run(&steps, &needs);
    report::show_summary(&machine, &needs, &summary)
}

/// The steps of the named parts that are in `scope`, and the named steps whatever their scope.
fn select(mut steps: Vec<Step>, scope: Scope, names: &[String], skipped: &[String]) -> Result<Vec<Step>> {
    for name in names.iter().chain(skipped) {
        let is_known = steps.iter().any(|step| step.name == name || step.part == name);
        ensure!(is_known, "there is no step or part {name:?}: see `cargo xtask test --all --list`");
    }
    let is_chosen = |step: &Step| {
        let is_in_part = names.is_empty() || names.iter().any(|name| name == step.part);
        let is_named = names.iter().any(|name| name == step.name);
        let is_skipped = skipped.iter().any(|name| name == step.name || name == step.part);
        (is_named || (is_in_part && step.scope <= scope)) && !is_skipped
    };
    let needs_build = steps.iter().any(|step| is_chosen(step) && step.needs_build);
    steps.retain(|step| is_chosen(step) || (needs_build && step.name == BUILD));
    ensure!(!steps.is_empty(), "no step is chosen");
    Ok(steps)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(scope: Scope, names: &str, skipped: &str) -> Result<Vec<&'static str>> {
        let words = |text: &str| text.split_whitespace().map(String::from).collect::<Vec<_>>();
        Ok(select(steps::all(), scope, &words(names), &words(skipped))?.iter().map(|step| step.name).collect())
    }

    #[test]
    fn a_named_step_runs_in_any_scope_and_brings_the_build() {
        assert_eq!(chosen(Scope::Quick, "manual tidy", "").unwrap(), ["tidy", "build", "manual"]);
        assert_eq!(chosen(Scope::Standard, "neon", "").unwrap(), ["neon"]);
    }

    #[test]
    fn a_part_keeps_to_the_scope() {
        assert_eq!(chosen(Scope::Quick, "lint", "python-lint").unwrap(), ["rustfmt", "tidy", "clippy"]);
        assert!(chosen(Scope::Quick, "bindings", "").is_err());
        assert!(chosen(Scope::Standard, "tidy", "typo").is_err());
    }

    #[test]
    fn names_are_unambiguous() {
        let steps = steps::all();
        for step in &steps {
            assert_eq!(steps.iter().filter(|other| other.name == step.name || other.part == step.name).count(), 1);
        }
    }

    #[test]
    fn the_github_workflow_runs_every_part() {
        let workflow = std::fs::read_to_string(crate::shell::root().join(".github/workflows/ci.yml")).unwrap();
        let matrix = workflow.lines().find_map(|line| line.trim().strip_prefix("part: [")).unwrap();
        let listed: BTreeSet<&str> = matrix.trim_end_matches(']').split(", ").collect();
        assert_eq!(listed, steps::all().iter().map(|step| step.part).collect());
    }
}
