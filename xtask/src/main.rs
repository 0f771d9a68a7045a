//! The project's own commands, run as `cargo xtask COMMAND`. What they need, they set up under `target/`.

mod bench;
mod burn;
mod c;
mod conformance;
mod dist;
mod drivers;
mod files;
mod fuzz;
mod machine;
mod manual;
mod onnxruntime;
mod python;
mod sanitize;
mod scaling;
mod semver;
mod shell;
mod test;
mod tidy;
mod wasm;
mod workspace;
mod zoo;

use std::process::ExitCode;

use clap::Parser;

/// ferrule's test, benchmark, conformance, tidiness and packaging commands.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run every check: formats, lints, tidiness, Rust tests, and real models on the CPU and on Vulkan.
    Test(test::Options),
    /// Time the zoo beside ONNX Runtime and OpenVINO, and rewrite the table in docs/performance.md.
    Bench(bench::Options),
    /// Measure how the time and memory of compiling grow, on graphs of up to 100,000 nodes.
    Scaling(scaling::Options),
    /// Run the ONNX node tests against the lists of known failures, and rewrite docs/operators.md.
    Conformance(conformance::Options),
    /// Run Burn's own backend tests on ferrule-burn, against the list of known failures.
    Burn(burn::Options),
    /// Compile the GPU kernels for AMD, Intel, Adreno and Apple, and run their tests with other sizes of subgroups.
    Drivers(drivers::Options),
    /// Fuzz what ferrule reads from files, with cargo-fuzz.
    Fuzz(fuzz::Options),
    /// Run the CPU kernels' tests under AddressSanitizer, with each buffer in an allocation of its own.
    Sanitize(sanitize::Options),
    /// Check the rules of the codebase that a machine can check.
    Tidy,
    /// Check that the crates and the C header keep what an earlier revision promised.
    Semver(semver::Options),
    /// Write an archive of the program, the C library and the provider into target/dist, and try it out.
    Dist(dist::Options),
    /// Write the WebAssembly package and its example page into target/wasm.
    Wasm(wasm::Options),
    /// Build and run the C program that trains from a module.
    CExample(c::Options),
    /// Rewrite bindings/c/include/ferrule.h.
    CHeader,
    /// Build the Python extension, and run its tests.
    Pytest(python::Options),
    /// Run real libraries on ONNX Runtime, with ferrule in its place, or with ferrule as its provider.
    Jobs(onnxruntime::JobsOptions),
    /// Run the examples in the manual's pages.
    Manual(manual::Options),
}

fn main() -> ExitCode {
    let result = match Task::parse() {
        Task::Test(options) => test::run(&options),
        Task::Bench(options) => bench::run(&options),
        Task::Scaling(options) => scaling::run(&options),
        Task::Conformance(options) => conformance::run(&options),
        Task::Burn(options) => burn::run(&options),
        Task::Drivers(options) => drivers::run(&options),
        Task::Fuzz(options) => fuzz::run(&options),
        Task::Sanitize(options) => sanitize::run(&options),
        Task::Tidy => tidy::run(),
        Task::Semver(options) => semver::run(&options),
        Task::Dist(options) => dist::run(&options),
        Task::Wasm(options) => wasm::run(&options),
        Task::CExample(options) => c::run(&options),
        Task::CHeader => c::write_header(),
        Task::Pytest(options) => python::run(&options),
        Task::Jobs(options) => onnxruntime::run_jobs(&options),
        Task::Manual(options) => manual::run(&options),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}
