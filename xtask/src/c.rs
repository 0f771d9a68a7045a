//! The C interface: its header, a prefix that pkg-config can find it in, and the example that trains through it.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX, EXE_SUFFIX};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::shell::{self, Run, VALIDATE};

const HEADER: &str = "bindings/c/include/ferrule.h";
pub(crate) const EXAMPLE: &str = "bindings/c/examples/train.c";

#[derive(clap::Args)]
pub(crate) struct Options {
    /// auto, cpu, vulkan or vulkan:N
    #[arg(default_value = "auto")]
    device: String,
    /// Run it under valgrind, which must find no error and no leak.
    #[arg(long)]
    valgrind: bool,
}

/// `cargo xtask c-example`.
pub(crate) fn run(options: &Options) -> Result<()> {
    shell::cargo("build --release --locked --package ferrule-c --lib --examples").run()?;
    Example::build()?.check(&options.device, options.valgrind)
}

fn generate_header() -> Result<String> {
    let folder = shell::root().join("bindings/c");
    let config = cbindgen::Config::from_file(folder.join("cbindgen.toml")).map_err(anyhow::Error::msg)?;
    let mut header = Vec::new();
    cbindgen::Builder::new().with_config(config).with_src(folder.join("src/lib.rs")).generate()?.write(&mut header);
    Ok(String::from_utf8(header)?)
}

pub(crate) fn write_header() -> Result<()> {
    Ok(fs::write(shell::root().join(HEADER), generate_header()?)?)
}

pub(crate) fn check_header() -> Result<()> {
    let is_current = fs::read_to_string(shell::root().join(HEADER))?.lines().eq(generate_header()?.lines());
    ensure!(is_current, "{HEADER} is out of date: run `cargo xtask c-header`");
    Ok(())
}

#[derive(Clone, Copy)]
pub(crate) enum Linking {
    Shared,
    Static,
}

impl Linking {
    fn library(self) -> String {
        match self {
            Self::Shared => format!("{DLL_PREFIX}ferrule_c{DLL_SUFFIX}"),
            Self::Static if cfg!(target_env = "msvc") => "ferrule_c.lib".into(),
            Self::Static => "libferrule_c.a".into(),
        }
    }
}

/// A folder with `include` and `lib`, which may be moved anywhere.
pub(crate) struct Prefix(pub(crate) PathBuf);

impl Prefix {
    /// Fills `folder` anew with the libraries that were built last in a profile.
    pub(crate) fn install(profile: &str, folder: PathBuf) -> Result<Self> {
        let prefix = Self(shell::empty_folder(folder)?);
        let import_library = cfg!(target_env = "msvc").then(|| "ferrule_c.dll.lib".into());
        for name in [Linking::Shared, Linking::Static].map(Linking::library).into_iter().chain(import_library) {
            shell::copy(shell::target().join(profile).join(&name), prefix.0.join("lib").join(name))?;
        }
        shell::write(prefix.0.join("include/ferrule.h"), generate_header()?)?;
        let description = format!(
            "prefix=${{pcfiledir}}/../..\nincludedir=${{prefix}}/include\nlibdir=${{prefix}}/lib\n\n\
             Name: ferrule\nDescription: Runs tensor graphs and ONNX models on CPU SIMD and Vulkan\nVersion: {}\n\
             Cflags: -I${{includedir}}\nLibs: -L${{libdir}} -lferrule_c\nLibs.private: {}\n",
            env!("CARGO_PKG_VERSION"),
            system_libraries()?
        );
        shell::write(prefix.0.join("lib/pkgconfig/ferrule.pc"), description)?;
        Ok(prefix)
    }

    pub(crate) fn library(&self, linking: Linking) -> PathBuf {
        self.0.join("lib").join(linking.library())
    }

    /// Compiles a C program with the flags that pkg-config gives.
    pub(crate) fn compile(&self, source: &Path, program: &Path, linking: Linking) -> Result<()> {
        let mut query = shell::command("pkg-config");
        query.current_dir(&self.0).env("PKG_CONFIG_PATH", "lib/pkgconfig").args(["--cflags", "--libs", "ferrule"]);
        let flags = query.args(matches!(linking, Linking::Static).then_some("--static")).read()?;
        let mut cc = shell::command(env::var_os("CC").unwrap_or("cc".into()));
        cc.current_dir(&self.0)
            .args(["-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-o"])
            .args([program, source]);
        for flag in flags.split_whitespace() {
            match linking {
                // Given both kinds, a linker takes the shared one.
                Linking::Static if flag == "-lferrule_c" => cc.arg(self.library(linking)),
                _ => cc.arg(flag),
            };
        }
        cc.arg(format!("-Wl,-rpath,{}", self.0.join("lib").display())).run()
    }
}

/// What Rust's standard library needs of the system, which is all that the static library does.
fn system_libraries() -> Result<String> {
    let mut rustc = shell::command("rustc");
    rustc.args(["--crate-type=staticlib", "--print=native-static-libs", "-", "--out-dir"]);
    let notes = rustc.arg(shell::target().join("tmp")).stdin(Stdio::null()).output()?.stderr;
    let notes = String::from_utf8_lossy(&notes);
    let listed = notes.lines().find_map(|line| line.strip_prefix("note: native-static-libs: "));
    Ok(listed.with_context(|| format!("rustc names no system libraries: {notes}"))?.into())
}

/// `train.c`, compiled, and the module that it trains from.
pub(crate) struct Example {
    program: PathBuf,
    module: PathBuf,
}

impl Example {
    /// Cargo must have built the library and its examples.
    pub(crate) fn build() -> Result<Self> {
        Self::build_in(Prefix::install("release", shell::target().join("c-example"))?, Linking::Shared)
    }

    pub(crate) fn build_in(prefix: Prefix, linking: Linking) -> Result<Self> {
        let program = prefix.0.join(format!("train{EXE_SUFFIX}"));
        let module = prefix.0.join("step.ferrule");
        shell::example("linear_step").arg(&module).run()?;
        prefix.compile(&shell::root().join(EXAMPLE), &program, linking)?;
        Ok(Self { program, module })
    }

    /// Runs it, and holds what it prints to the known course of the training.
    pub(crate) fn check(&self, device: &str, valgrind: bool) -> Result<()> {
        let mut train = Command::new(if valgrind { Path::new("valgrind") } else { &self.program });
        if valgrind {
            train.args(["--quiet", "--error-exitcode=1", "--leak-check=full", "--fair-sched=try"]).arg(&self.program);
        }
        let output = train.env(VALIDATE, "1").arg(&self.module).arg(device).read()?;
        print!("{output}");
        check_course(&output)
    }
}

/// The error starts at 1. Each step takes a tenth of it off each of the four parameters, which leaves 0.6 of it.
fn check_course(output: &str) -> Result<()> {
    let steps: Vec<_> = output.lines().filter(|line| line.starts_with("Weights:")).collect();
    ensure!(steps.len() == 10, "the example printed {} steps, not 10", steps.len());
    for (step, line) in (0..).zip(steps) {
        let error = 0.6f64.powi(step);
        let moved = 0.25 * (1.0 - 0.6f64.powi(step + 1));
        let expected = [4.0 - moved, 4.0 - moved, 5.0 - moved, 2.0 - moved, error * error];
        let printed: Vec<_> = line.split(' ').filter_map(|word| word.parse::<f64>().ok()).collect();
        let agrees = printed.len() == expected.len() && printed.iter().zip(expected).all(|(a, b)| (a - b).abs() < 5e-6);
        ensure!(agrees, "the example printed `{line}`, not {expected:.6?}");
    }
    Ok(())
}
