//! `cargo xtask conformance`: the ONNX node tests on each backend, compared with a list of known failures.

mod known;
pub(crate) mod provider;
mod table;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Mutex;
use std::{fs, thread};

use anyhow::{Result, ensure};
use serde::Deserialize;

use crate::machine::Machine;
use crate::shell::{self, Run};
use crate::zoo::Zoo;
use known::KnownFailures;

/// One case in this many belongs to the fixed sample.
const SAMPLE_RATE: u32 = 8;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// The devices to run. The table is rewritten only with both.
    #[arg(long, value_delimiter = ',', default_value = "cpu,vulkan", value_parser = ["cpu", "vulkan"])]
    device: Vec<String>,
    /// Bring the lists up to date: drop cases that pass, and add those that are refused as unsupported.
    #[arg(long)]
    update: bool,
    #[command(flatten)]
    zoo: Zoo,
}

/// A line of `ferrule check --json`.
#[derive(Deserialize)]
struct CaseResult {
    case: String,
    status: String,
    message: String,
}

/// The node tests on disk.
struct NodeTests {
    folder: PathBuf,
    /// The operator that each case is about.
    operators: BTreeMap<String, String>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    let machine = Machine::new(&options.zoo);
    machine.build()?;
    let tests = NodeTests::get(&options.zoo)?;
    let mut by_device = BTreeMap::new();
    let mut differences = Vec::new();
    for device in &options.device {
        let results = tests.run(&machine, device, true)?;
        let path = known_failures(device);
        let mut known = KnownFailures::parse(&fs::read_to_string(&path)?)?;
        if options.update {
            known.update(&results);
            fs::write(&path, known.to_string())?;
        }
        differences
            .extend(known.differences(&results, true).iter().map(|difference| format!("{device}: {difference}")));
        by_device.insert(device.as_str(), results);
    }
    if let Some(cpu) = by_device.get("cpu")
        && let Some(vulkan) = by_device.get("vulkan")
    {
        fs::write(shell::root().join("docs/operators.md"), table::render(&tests.operators, [cpu, vulkan]))?;
    }
    expect_none(&differences)
}

/// Runs the whole suite or its fixed sample, and fails unless the results match the list.
pub(crate) fn check_device(machine: &Machine, device: &str, whole: bool) -> Result<()> {
    let results = NodeTests::get(machine.zoo)?.run(machine, device, whole)?;
    expect_none(&KnownFailures::parse(&fs::read_to_string(known_failures(device))?)?.differences(&results, whole))
}

fn known_failures(device: &str) -> PathBuf {
    shell::root().join(format!("xtask/known-failures/{device}.txt"))
}

fn expect_none(differences: &[String]) -> Result<()> {
    let advice = "results differ from xtask/known-failures; see `cargo xtask conformance --help`";
    ensure!(differences.is_empty(), "{} {advice}\n{}", differences.len(), differences.join("\n"));
    Ok(())
}

/// The file in which `zoo.py` lists the operators of each node test.
const INDEX: &str = "operators.json";

/// The folder of the node tests, which are written if they are missing.
pub(crate) fn node_tests(zoo: &Zoo) -> Result<PathBuf> {
    static WRITING: Mutex<()> = Mutex::new(());
    let _lock = WRITING.lock();
    let folder = shell::target().join("conformance");
    if !folder.join(INDEX).exists() {
        zoo.script("zoo.py")?.args(["conformance", "--dir"]).arg(&folder).run()?;
    }
    Ok(folder)
}

impl NodeTests {
    fn get(zoo: &Zoo) -> Result<Self> {
        let folder = node_tests(zoo)?;
        Ok(Self { operators: serde_json::from_slice(&fs::read(folder.join(INDEX))?)?, folder })
    }

    /// One process for each core, since most of the time goes into compiling kernels.
    fn run(&self, machine: &Machine, device: &str, whole: bool) -> Result<Vec<CaseResult>> {
        let cases: Vec<&str> =
            self.operators.keys().map(String::as_str).filter(|name| whole || is_sampled(name)).collect();
        ensure!(!cases.is_empty(), "{} has no cases", self.folder.display());
        let chunk_size = cases.len().div_ceil(thread::available_parallelism()?.get());
        let chunks = thread::scope(|scope| {
            let workers: Vec<_> = cases
                .chunks(chunk_size)
                .map(|chunk| scope.spawn(|| check(machine, &self.folder, device, chunk)))
                .collect();
            workers.into_iter().map(|worker| worker.join().expect("a worker panicked")).collect::<Result<Vec<_>>>()
        })?;
        let results: Vec<CaseResult> = chunks.into_iter().flatten().collect();
        say_counts(device, &results);
        Ok(results)
    }
}

/// By name, so that a new case in the suite leaves the rest of the sample alone.
fn is_sampled(case: &str) -> bool {
    case.bytes().map(u32::from).sum::<u32>() % SAMPLE_RATE == 0
}

fn say_counts(subject: &str, results: &[CaseResult]) {
    let mut counts = BTreeMap::<&str, usize>::new();
    for result in results {
        *counts.entry(&result.status).or_default() += 1;
    }
    shell::say(format!("{subject}: {} cases: {counts:?}", results.len()));
}

/// A result for each case. A crash counts against the case that was running, and a new process goes on.
fn check(machine: &Machine, folder: &Path, device: &str, cases: &[&str]) -> Result<Vec<CaseResult>> {
    let mut results = Vec::new();
    while results.len() < cases.len() {
        let mut check = machine.on_device(device, shell::ferrule());
        check.current_dir(folder).args(["check", "--json", "--strict", "--device", device]);
        // Without a seed, a case that is listed for its random numbers would pass now and then.
        check.args(["--seed", "0"]);
        let output = check.args(&cases[results.len()..]).stderr(Stdio::piped()).output()?;
        for line in String::from_utf8_lossy(&output.stdout).lines() {
            results.push(serde_json::from_str(line)?);
        }
        let ended_normally = matches!(output.status.code(), Some(0 | 1));
        let ending =
            format!("ferrule ended with {}: {}", output.status, String::from_utf8_lossy(&output.stderr).trim());
        ensure!(ended_normally == (results.len() == cases.len()), "{ending}");
        if !ended_normally {
            results.push(CaseResult { case: cases[results.len()].into(), status: "crash".into(), message: ending });
        }
    }
    Ok(results)
}
