//! The project's own commands, run as `cargo xtask COMMAND`. What they need, they set up under `target/`.

mod bench;
mod shell;
mod test;
mod tidy;
mod zoo;

use std::process::ExitCode;

use clap::Parser;

/// ferrule's test, benchmark and tidiness commands.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run every check: formats, lints, tidiness, Rust tests, and real models on the CPU and on Vulkan.
    Test(test::Options),
    /// Time the zoo beside ONNX Runtime and OpenVINO, and rewrite the table in docs/performance.md.
    Bench(bench::Options),
    /// Check the rules of the codebase that a machine can check.
    Tidy,
}

fn main() -> ExitCode {
    let result = match Task::parse() {
        Task::Test(options) => test::run(&options),
        Task::Bench(options) => bench::run(&options),
        Task::Tidy => tidy::run(),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}
