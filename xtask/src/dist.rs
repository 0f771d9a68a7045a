//! `cargo xtask dist`: an archive of the program, the C library and the provider, tried out away from the checkout.

use std::env::consts::{ARCH, EXE_SUFFIX, OS};
use std::path::Path;
use std::{env, fs, process};

use anyhow::{Result, ensure};

use crate::c::{self, Example, Linking, Prefix};
use crate::machine::{Machine, Need};
use crate::shell::{self, Run, cargo};
use crate::zoo::Zoo;
use crate::{files, onnxruntime};

/// The size limit of the shared library with only the CPU and modules.
const MAX_MINIMAL_BYTES: u64 = 5_000_000;

const DOCUMENTS: &[&str] = &[
    "LICENSE-APACHE",
    "LICENSE-MIT",
    "docs/cli.md",
    "docs/c.md",
    c::EXAMPLE,
    "assets/upscaler.onnx",
    "assets/lighthouse.png",
];

/// Where each shell looks, under `share`.
const COMPLETIONS: &[(&str, &str)] = &[
    ("bash", "bash-completion/completions/ferrule"),
    ("fish", "fish/vendor_completions.d/ferrule.fish"),
    ("zsh", "zsh/site-functions/_ferrule"),
];

#[derive(clap::Args)]
pub(crate) struct Options {
    /// Only the C library, with the CPU and modules but neither Vulkan nor ONNX. It must stay under 5 MB.
    #[arg(long)]
    minimal: bool,
}

pub(crate) fn run(&Options { minimal }: &Options) -> Result<()> {
    let others = if minimal { "--no-default-features" } else { "--package ferrule-cli --bins" };
    cargo(&format!("build --release --locked --package ferrule-c --examples {others}")).run()?;
    package(minimal)
}

/// Packages and tries the minimal C library, after the tests' shared build.
pub(crate) fn check_minimal() -> Result<()> {
    package(true)
}

/// Builds the C library and writes the archive. The program and the example `linear_step` must be built already.
fn package(minimal: bool) -> Result<()> {
    // By itself, so that it gets no features from the program or the examples. An rlib would rule out LTO.
    let profile = if minimal { "minimal" } else { "release" };
    let mut library = cargo("rustc --locked --package ferrule-c --lib --crate-type cdylib,staticlib --profile");
    library.arg(profile);
    if minimal {
        library.arg("--no-default-features");
    }
    library.run()?;
    let name = format!("ferrule-{}-{ARCH}-{OS}{}", env!("CARGO_PKG_VERSION"), if minimal { "-minimal" } else { "" });
    let folder = shell::target().join("dist");
    let archive = format!("{name}.tar.gz");
    let prefix = Prefix::install(profile, folder.join(&name))?;
    let bytes = prefix.library(Linking::Shared).metadata()?.len();
    eprintln!("the shared library has {:.2} MB", bytes as f64 / 1e6);
    ensure!(!minimal || bytes < MAX_MINIMAL_BYTES, "that is not under {MAX_MINIMAL_BYTES} bytes");
    if !minimal {
        add_program(&prefix.0)?;
        add_provider(&prefix.0)?;
    }
    for document in DOCUMENTS {
        add_document(&prefix.0, document)?;
    }
    shell::command("tar").current_dir(&folder).args(["-czf", &archive, &name]).run()?;

    let elsewhere = files::empty_folder(env::temp_dir().join(format!("ferrule-dist-{}", process::id())))?;
    shell::command("tar").current_dir(&elsewhere).arg("-xzf").arg(folder.join(&archive)).run()?;
    let tried = try_out(&elsewhere.join(name), minimal);
    fs::remove_dir_all(elsewhere)?;
    tried?;
    println!("{}", folder.join(archive).display());
    Ok(())
}

fn add_document(prefix: &Path, document: &str) -> Result<()> {
    let name = Path::new(document).file_name().unwrap_or_default();
    files::copy(shell::root().join(document), prefix.join("share/doc/ferrule").join(name))
}

fn add_provider(prefix: &Path) -> Result<()> {
    cargo("build --release --locked --package ferrule-onnxruntime --lib").run()?;
    files::copy(onnxruntime::built_library(), prefix.join("lib").join(onnxruntime::library_name()))?;
    add_document(prefix, "docs/onnxruntime.md")?;
    add_document(prefix, onnxruntime::C_EXAMPLE)
}

fn add_program(prefix: &Path) -> Result<()> {
    let program = format!("ferrule{EXE_SUFFIX}");
    files::copy(shell::target().join("release").join(&program), prefix.join("bin").join(program))?;
    for (name, path) in COMPLETIONS {
        files::write(prefix.join("share").join(path), shell::ferrule().args(["completions", name]).read()?)?;
    }
    Ok(())
}

fn try_out(prefix: &Path, minimal: bool) -> Result<()> {
    for linking in [Linking::Shared, Linking::Static] {
        let example = Example::build_in(Prefix(prefix.into()), linking)?;
        example.check(example.command(), "cpu")?;
    }
    if !minimal {
        let mut ferrule = shell::command(prefix.join("bin/ferrule"));
        ferrule
            .current_dir(prefix.join("share/doc/ferrule"))
            .args(["run", "upscaler.onnx", "--input", "lighthouse.png"])
            .run()?;
        try_provider(prefix)?;
    }
    Ok(())
}

fn try_provider(prefix: &Path) -> Result<()> {
    if let Err(error) = Machine::new(&Zoo::default()).provide(Need::OnnxRuntime) {
        eprintln!("warning: the provider has not been tried, for lack of ONNX Runtime: {error:#}");
        return Ok(());
    }
    let mut example = shell::command(onnxruntime::build_c_example(prefix)?);
    example.current_dir(prefix.join("share/doc/ferrule")).arg(prefix.join("lib").join(onnxruntime::library_name()));
    example.args(["upscaler.onnx", "cpu"]).run()
}
