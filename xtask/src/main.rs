//! The project's own commands, run as `cargo xtask COMMAND`. What they need, they set up under `target/`.

mod bench;
mod conformance;
mod neon;
mod refusals;
mod shell;
mod test;
mod tidy;
mod zoo;

use std::process::ExitCode;

use clap::Parser;

/// ferrule's test, benchmark, conformance and tidiness commands.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run every check: formats, lints, tidiness, Rust tests, and real models on the CPU and on Vulkan.
    Test(test::Options),
    /// Time the zoo beside ONNX Runtime and OpenVINO, and rewrite the table in docs/performance.md.
    Bench(bench::Options),
    /// Run the ONNX node tests against the lists of known failures, and rewrite docs/operators.md.
    Conformance(conformance::Options),
    /// Check the rules of the codebase that a machine can check.
    Tidy,
}

fn main() -> ExitCode {
    let result = match Task::parse() {
        Task::Test(options) => test::run(&options),
        Task::Bench(options) => bench::run(&options),
        Task::Conformance(options) => conformance::run(&options),
        Task::Tidy => tidy::run(),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}
