//! `cargo xtask bench`: the zoo on the CPU, beside ONNX Runtime and OpenVINO; or seeded networks, language models, splits or single operators.
//!
//! Each engine has a process of its own. They are timed in short rounds, in an order that rotates, so that a machine
//! whose speed drifts favours none of them.

mod peer;
mod table;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::shell::{self, Run};
use crate::zoo::Zoo;
use peer::Peer;
use table::{Outcome, Precision, Row, Sample};

/// The peers as `zoo.py` names them. They follow ferrule in every row.
const PEERS: [&str; 2] = ["onnxruntime", "openvino"];
const MIB: f64 = 1024.0 * 1024.0;

/// The error in `bf16`, as a share of an output's norm, from which results count as wrong.
const MAX_BF16_ERROR: f64 = 0.1;

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Models of the zoo [default: all, some of which need PyTorch]
    models: Vec<String>,
    /// The thread counts to measure.
    #[arg(long, value_delimiter = ',', default_value = "1,2", value_parser = clap::value_parser!(u32).range(1..))]
    threads: Vec<u32>,
    /// How many times each engine is timed for one figure.
    #[arg(long, default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    rounds: u32,
    /// How long each engine is timed in a round.
    #[arg(long, default_value_t = 2.0)]
    seconds: f64,
    /// The data set to run; 1 is a decoder's prefill. Only the tables of 0 go into docs/performance.md.
    #[arg(long, default_value_t = 0)]
    data_set: u32,
    /// With bf16, ferrule gets that flag, OpenVINO keeps its defaults, and the table shows each engine's error.
    #[arg(long, default_value = "f32", conflicts_with = "subject")]
    precision: Precision,
    /// A program to time in place of this workspace's own.
    #[arg(long, value_name = "PROGRAM")]
    ferrule: Option<PathBuf>,
    /// Time language models beside the llama.cpp whose shared libraries are in this folder. The models are then 1b, 8b, 70b
    /// or 30b-moe [default: 1b]
    #[arg(long, value_name = "FOLDER", group = "subject")]
    llama: Option<PathBuf>,
    /// Time splits beside one device. The models are then gpu, offload (beside --llama), ranks (with a --ferrule that has the
    /// feature mpi) or plan.
    #[arg(long, conflicts_with_all = ["operators", "networks", "precision"])]
    splits: bool,
    /// Time single operators: on the CPU beside ONNX Runtime, and on a GPU beside their memory traffic. The models are
    /// then names of operators. A run of all on the CPU writes docs/operator-costs.md.
    #[arg(long, group = "subject")]
    operators: bool,
    /// Time seeded networks of many kinds: on a GPU beside PyTorch's CUDA graphs and torch.compile, and on the CPU beside
    /// ONNX Runtime and OpenVINO. The models are then names of networks.
    #[arg(long, group = "subject")]
    networks: bool,
    /// The device for networks, language models or operators.
    #[arg(long, default_value = "cpu", requires = "subject")]
    device: String,
    /// Print the table, but leave the docs as they are.
    #[arg(long)]
    no_write: bool,
    #[command(flatten)]
    zoo: Zoo,
}

impl Options {
    fn program(&self) -> Command {
        self.ferrule.as_ref().map_or_else(shell::ferrule, Command::new)
    }
}

pub(crate) fn run(options: &Options) -> Result<()> {
    if options.ferrule.is_none() {
        shell::build_ferrule()?;
    }
    if options.splits {
        return splits(options);
    }
    if let Some(llama) = &options.llama {
        return language_models(options, llama);
    }
    if options.operators {
        return operators(options);
    }
    if options.networks {
        return networks(options);
    }
    let models = if options.models.is_empty() { options.zoo.names()? } else { options.models.clone() };
    options.zoo.get(&models)?;
    let mut sections = vec![method(options)?];
    for &threads in &options.threads {
        let rows =
            models.iter().map(|model| Benchmark { options, model, threads }.row()).collect::<Result<Vec<_>>>()?;
        sections.push(table::render(threads, &rows, options.precision));
    }
    for model in &models {
        if let Some(note) = options.zoo.stand_in(model) {
            sections.push(format!("`{model}` is a stand-in: {note}."));
        }
    }
    let text = sections.join("\n\n");
    println!("{text}");
    if !options.no_write && options.data_set == 0 {
        let page = shell::root().join("docs/performance.md");
        let spliced = table::splice(&fs::read_to_string(&page)?, &text, options.precision);
        fs::write(&page, spliced.context("docs/performance.md")?)?;
    }
    Ok(())
}

fn language_models(options: &Options, llama: &Path) -> Result<()> {
    let is_cpu = options.device == "cpu";
    for threads in options.threads.iter().rev().take(if is_cpu { usize::MAX } else { 1 }) {
        println!("\n{}, {threads} threads\n", options.device);
        let mut script = options.zoo.script("decoders.py")?;
        script.args(&options.models).arg("--ferrule").arg(options.program().get_program()).arg("--llama").arg(llama);
        script.arg("--dir").arg(shell::target().join("decoders"));
        script.args(["--onnx", "--device", &options.device, "--threads", &threads.to_string()]);
        script.args(["--depth", if is_cpu { "2048" } else { "4096" }]).run()?;
    }
    Ok(())
}

fn splits(options: &Options) -> Result<()> {
    let mut script = options.zoo.script("splits.py")?;
    script.args(&options.models).arg("--ferrule").arg(options.program().get_program());
    if let Some(llama) = &options.llama {
        script.arg("--llama").arg(llama);
    }
    script.arg("--dir").arg(shell::target().join("decoders")).run()
}

fn networks(options: &Options) -> Result<()> {
    let mut script = options.zoo.python_with("requirements-networks.txt")?;
    script.arg("xtask/scripts/networks.py").args(&options.models);
    script.arg("--ferrule").arg(options.program().get_program()).arg("--dir").arg(shell::target().join("networks"));
    let threads = options.threads.iter().max().copied().unwrap_or(1);
    script.args(["--device", &options.device, "--threads", &threads.to_string()]).run()
}

fn operators(options: &Options) -> Result<()> {
    let mut script = options.zoo.script("operators.py")?;
    script.arg("bench").args(&options.models).arg("--ferrule").arg(options.program().get_program());
    script.args(["--device", &options.device, "--threads", &options.threads[0].to_string()]);
    if options.models.is_empty() && options.device == "cpu" && !options.no_write {
        script.arg("--page").arg(shell::root().join("docs/operator-costs.md"));
    }
    script.run()
}

/// The hardware, the versions and the command, in words.
fn method(options: &Options) -> Result<String> {
    let Options { models, threads, rounds, seconds, zoo, .. } = options;
    let devices = options.program().args(["devices", "--json"]).read()?;
    let cpu: Value = serde_json::from_str(devices.lines().next().unwrap_or_default())?;
    let name = cpu["name"].as_str().unwrap_or_default();
    let features: Vec<&str> = cpu["features"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
    let features = features.join(", ");
    let versions = "from importlib.metadata import version as v; print('ONNX Runtime', v('onnxruntime'), 'and OpenVINO', v('openvino'))";
    let versions = zoo.python()?.args(["-c", versions]).read()?;
    let threads = threads.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
    let models: String = models.iter().map(|model| format!(" {model}")).collect();
    let data_set = if options.data_set == 0 { String::new() } else { format!(" --data-set {}", options.data_set) };
    let command = options.precision.command();
    Ok(format!(
        "Measured on {name} ({features}) against {}, with\n\
         `{command}{models}{data_set} --threads {threads} --rounds {rounds} --seconds {seconds}`.",
        versions.trim()
    ))
}

/// One model at one thread count.
struct Benchmark<'a> {
    options: &'a Options,
    model: &'a str,
    threads: u32,
}

impl Benchmark<'_> {
    fn row(&self) -> Result<Row> {
        let mut outcomes = [(); 3].map(|()| Outcome::Timed(Vec::new()));
        let mut peers = PEERS.iter().map(|engine| self.start_peer(engine)).collect::<Result<Vec<_>>>()?;
        let checked = self.check_ferrule()?;
        let error = checked["relative_error"].as_f64();
        for peer in &mut peers {
            peer.wait();
        }
        let mut runs = 0;
        match self.ferrule_runs(&checked)? {
            Ok(count) => runs = count,
            Err(status) => outcomes[0] = Outcome::Failed(status),
        }
        for round in 0..self.options.rounds as usize {
            for engine in (0..outcomes.len()).map(|position| (position + round) % 3) {
                let Outcome::Timed(samples) = &mut outcomes[engine] else { continue };
                let sample = if engine == 0 {
                    self.time_ferrule(runs)?.map(|sample| Sample { error, ..sample })
                } else {
                    self.peer_sample(&peers[engine - 1].time())
                };
                match sample {
                    Ok(sample) => samples.push(sample),
                    Err(status) => outcomes[engine] = Outcome::Failed(status),
                }
            }
        }
        let row = Row { model: self.model.into(), outcomes };
        eprintln!("{} threads {}", self.threads, row.render(self.options.precision));
        Ok(row)
    }

    fn ferrule(&self, command: &str) -> Command {
        let mut ferrule = self.options.program();
        ferrule.args([command, "--json", "--device", "cpu", "--threads", &self.threads.to_string()]);
        if self.options.precision == Precision::Bf16 {
            ferrule.args(["--precision", "bf16"]);
        }
        ferrule
    }

    /// A command of ferrule on the model and its data set.
    fn ferrule_on_data(&self, command: &str) -> Command {
        let folder = self.options.zoo.folder().join(self.model);
        let mut ferrule = self.ferrule(command);
        ferrule.arg(folder.join("model.onnx"));
        ferrule.arg("--data").arg(folder.join(format!("test_data_set_{}", self.options.data_set)));
        ferrule
    }

    /// A command of `zoo.py` on the model and its data set.
    fn zoo(&self, command: &str) -> Result<Command> {
        let mut script = self.options.zoo.script("zoo.py")?;
        script.args([command, self.model, "--data-set", &self.options.data_set.to_string()]);
        script.arg("--dir").arg(self.options.zoo.folder());
        Ok(script)
    }

    /// The status of ferrule's results, and in `bf16` their error.
    fn check_ferrule(&self) -> Result<Value> {
        if self.options.precision == Precision::F32 {
            return json_line(self.ferrule("check").arg(self.options.zoo.folder().join(self.model)));
        }
        let outputs = shell::target().join("bench-outputs.npz");
        if json_line(self.ferrule_on_data("run").arg("--output").arg(&outputs))?.is_null() {
            return Ok(Value::Null);
        }
        let mut errors = json_line(self.zoo("compare")?.arg(&outputs))?;
        if !errors.is_null() {
            errors["status"] = if self.is_wrong(&errors) { "wrong" } else { "pass" }.into();
        }
        Ok(errors)
    }

    /// Whether a line of `zoo.py` shows wrong results.
    fn is_wrong(&self, line: &Value) -> bool {
        let is_close = line["relative_error"].as_f64().is_some_and(|error| error < MAX_BF16_ERROR);
        line["ok"] == false && !(self.options.precision == Precision::Bf16 && is_close)
    }

    /// If ferrule's results are right, finds how many runs fill a round.
    fn ferrule_runs(&self, checked: &Value) -> Result<Measurement<u64>> {
        Ok(match checked["status"].as_str().unwrap_or("error") {
            "pass" => self.time_ferrule(1)?.map(|trial| ((1e3 * self.options.seconds / trial.ms) as u64).max(3)),
            status => {
                eprintln!("  ferrule: {status}: {}", checked["message"].as_str().unwrap_or_default());
                Err(status.into())
            }
        })
    }

    fn time_ferrule(&self, runs: u64) -> Result<Measurement<Sample>> {
        let line = json_line(self.ferrule_on_data("bench").args(["--warmup", "1", "--runs", &runs.to_string()]))?;
        Ok(sample(&line, line["peak_memory_bytes"].as_f64().map(|bytes| bytes / MIB)))
    }

    fn start_peer(&self, engine: &str) -> Result<Peer> {
        let mut bench = self.zoo("bench")?;
        bench.args(["--engine", engine, "--precision", self.options.precision.name()]);
        Peer::start(bench.args([
            "--threads",
            &self.threads.to_string(),
            "--seconds",
            &self.options.seconds.to_string(),
        ]))
    }

    fn peer_sample(&self, line: &Value) -> Measurement<Sample> {
        let memory = line["peak_rss_mb"].as_f64().zip(line["base_rss_mb"].as_f64()).map(|(peak, base)| peak - base);
        if self.is_wrong(line) { Err("wrong".into()) } else { sample(line, memory) }
    }
}

/// A figure, or the word that the table shows in its place.
type Measurement<T> = Result<T, String>;

fn sample(line: &Value, memory_mib: Option<f64>) -> Measurement<Sample> {
    Ok(Sample { ms: line["median_ms"].as_f64().ok_or("error")?, memory_mib, error: line["relative_error"].as_f64() })
}

/// The last line that a command prints, or null: one engine's failure must not cost the others' figures.
fn json_line(command: &mut Command) -> Result<Value> {
    let output = command.stderr(std::process::Stdio::inherit()).output()?;
    let text = String::from_utf8_lossy(&output.stdout);
    Ok(serde_json::from_str(text.lines().last().unwrap_or_default()).unwrap_or_default())
}
