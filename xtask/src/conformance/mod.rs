//! `cargo xtask conformance`: the ONNX node tests on each backend, held to a list of known failures.

mod known;
mod table;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::{fs, thread};

use anyhow::{Result, ensure};
use serde::Deserialize;

use crate::shell::{self, Run, VALIDATE};
use crate::zoo::Zoo;
use known::Known;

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
struct Verdict {
    case: String,
    status: String,
    message: String,
}

/// The node tests on disk.
struct Suite {
    folder: PathBuf,
    /// The operator that each case is about.
    operators: BTreeMap<String, String>,
}

pub(crate) fn run(options: &Options) -> Result<()> {
    shell::build_ferrule()?;
    let suite = Suite::get(&options.zoo)?;
    let mut results = BTreeMap::new();
    let mut surprises = Vec::new();
    for device in &options.device {
        let verdicts = suite.run(device, true)?;
        let path = known_failures(device);
        let mut known = Known::parse(&fs::read_to_string(&path)?)?;
        if options.update {
            known.update(&verdicts);
            fs::write(&path, known.to_string())?;
        }
        surprises.extend(known.surprises(&verdicts, true).iter().map(|surprise| format!("{device}: {surprise}")));
        results.insert(device.as_str(), verdicts);
    }
    if let (Some(cpu), Some(vulkan)) = (results.get("cpu"), results.get("vulkan")) {
        fs::write(shell::root().join("docs/operators.md"), table::render(&suite.operators, [cpu, vulkan]))?;
    }
    expect_none(&surprises)
}

/// Runs the whole suite or its fixed sample, and fails unless the results are those of the list.
pub(crate) fn gate(zoo: &Zoo, device: &str, whole: bool) -> Result<()> {
    let verdicts = Suite::get(zoo)?.run(device, whole)?;
    expect_none(&Known::parse(&fs::read_to_string(known_failures(device))?)?.surprises(&verdicts, whole))
}

fn known_failures(device: &str) -> PathBuf {
    shell::root().join(format!("xtask/known-failures/{device}.txt"))
}

fn expect_none(surprises: &[String]) -> Result<()> {
    let advice = "results differ from xtask/known-failures; see `cargo xtask conformance --help`";
    ensure!(surprises.is_empty(), "{} {advice}\n{}", surprises.len(), surprises.join("\n"));
    Ok(())
}

/// The file in which `zoo.py` lists the operators of each node test.
const INDEX: &str = "operators.json";

/// The folder of the node tests, which are written if they are missing.
pub(crate) fn node_tests(zoo: &Zoo) -> Result<PathBuf> {
    let folder = shell::target().join("conformance");
    if !folder.join(INDEX).exists() {
        zoo.script("zoo.py")?.args(["conformance", "--dir"]).arg(&folder).run()?;
    }
    Ok(folder)
}

impl Suite {
    fn get(zoo: &Zoo) -> Result<Self> {
        let folder = node_tests(zoo)?;
        Ok(Self { operators: serde_json::from_slice(&fs::read(folder.join(INDEX))?)?, folder })
    }

    /// One process for each core, since most of the time goes into compiling kernels.
    fn run(&self, device: &str, whole: bool) -> Result<Vec<Verdict>> {
        // By name, so that a new case in the suite leaves the rest of the sample alone.
        let sampled = |name: &str| name.bytes().map(u32::from).sum::<u32>() % SAMPLE_RATE == 0;
        let cases: Vec<&str> =
            self.operators.keys().map(String::as_str).filter(|name| whole || sampled(name)).collect();
        ensure!(!cases.is_empty(), "{} has no cases", self.folder.display());
        let share = cases.len().div_ceil(thread::available_parallelism()?.get());
        let parts = thread::scope(|scope| {
            let workers: Vec<_> =
                cases.chunks(share).map(|part| scope.spawn(|| check(&self.folder, device, part))).collect();
            workers.into_iter().map(|worker| worker.join().expect("a worker panicked")).collect::<Result<Vec<_>>>()
        })?;
        let verdicts: Vec<Verdict> = parts.into_iter().flatten().collect();
        let mut counts = BTreeMap::<&str, usize>::new();
        for verdict in verdicts.iter() {
            *counts.entry(&verdict.status).or_default() += 1;
        }
        eprintln!("{device}: {} cases: {counts:?}", verdicts.len());
        Ok(verdicts)
    }
}

/// A verdict for each case. After a crash, which is the verdict of the case that was running, a new process goes on.
fn check(folder: &Path, device: &str, cases: &[&str]) -> Result<Vec<Verdict>> {
    let mut verdicts = Vec::new();
    while verdicts.len() < cases.len() {
        let mut check = shell::ferrule();
        check.current_dir(folder).env(VALIDATE, "1").args(["check", "--json", "--strict", "--device", device]);
        // Without a seed, a case that is listed for its random numbers would pass now and then.
        check.args(["--seed", "0"]);
        let output = check.args(&cases[verdicts.len()..]).stderr(Stdio::piped()).output()?;
        for line in String::from_utf8_lossy(&output.stdout).lines() {
            verdicts.push(serde_json::from_str(line)?);
        }
        let ended_normally = matches!(output.status.code(), Some(0 | 1));
        let ending =
            format!("ferrule ended with {}: {}", output.status, String::from_utf8_lossy(&output.stderr).trim());
        ensure!(ended_normally == (verdicts.len() == cases.len()), "{ending}");
        if !ended_normally {
            verdicts.push(Verdict { case: cases[verdicts.len()].into(), status: "crash".into(), message: ending });
        }
    }
    Ok(verdicts)
}
