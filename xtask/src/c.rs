//! The C interface: its header, a prefix that pkg-config can find it in, and the example that trains through it.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX, EXE_SUFFIX};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use crate::files;
use crate::machine::{Cached, Machine, Need};
use crate::shell::{self, Run};
use crate::zoo::Zoo;

pub(crate) const HEADER: &str = "bindings/c/include/ferrule.h";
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
    let zoo = Zoo::default();
    let machine = Machine::new(&zoo);
    let example = Example::build(&machine)?;
    let program = if options.valgrind { example.under_valgrind() } else { example.command() };
    example.check(machine.on_device(&options.device, program), &options.device)
}

/// Runs the example on the CPU, and on Vulkan and under valgrind if the machine has them.
pub(crate) fn check_example(machine: &Machine) -> Result<()> {
    let example = Example::build(machine)?;
    example.check(example.command(), "cpu")?;
    if machine.has(Need::Vulkan) {
        example.check(machine.on_device("vulkan", example.command()), "vulkan")?;
    }
    if machine.has(Need::Valgrind) {
        example.check(example.under_valgrind(), "cpu")?;
    }
    Ok(())
}

fn generate_header() -> Result<String> {
    shell::cargo("run --quiet --locked --package xtask --profile xtask --example c_header").read()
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
        let prefix = Self(files::empty_folder(folder)?);
        let mut libraries = vec![Linking::Shared.library(), Linking::Static.library()];
        if cfg!(target_env = "msvc") {
            libraries.push("ferrule_c.dll.lib".into());
        }
        for name in libraries {
            files::copy(shell::target().join(profile).join(&name), prefix.0.join("lib").join(name))?;
        }
        if cfg!(target_os = "macos") {
            // A library names its own place, which would be in the build folder.
            let name = format!("@rpath/{}", Linking::Shared.library());
            shell::command("install_name_tool").args(["-id", &name]).arg(prefix.library(Linking::Shared)).run()?;
        }
        files::copy(shell::root().join(HEADER), prefix.0.join("include/ferrule.h"))?;
        let description = format!(
            "prefix=${{pcfiledir}}/../..\nincludedir=${{prefix}}/include\nlibdir=${{prefix}}/lib\n\n\
             Name: ferrule\nDescription: Runs tensor graphs and ONNX models on CPU SIMD and Vulkan\nVersion: {}\n\
             Cflags: -I${{includedir}}\nLibs: -L${{libdir}} -lferrule_c\nLibs.private: {}\n",
            env!("CARGO_PKG_VERSION"),
            system_libraries()?
        );
        files::write(prefix.0.join("lib/pkgconfig/ferrule.pc"), description)?;
        Ok(prefix)
    }

    pub(crate) fn library(&self, linking: Linking) -> PathBuf {
        self.0.join("lib").join(linking.library())
    }

    /// The compiler's flags, from pkg-config if there is one.
    fn flags(&self, linking: Linking) -> Result<String> {
        let is_static = matches!(linking, Linking::Static);
        if cfg!(target_env = "msvc") {
            let library = if is_static { "ferrule_c.lib" } else { "ferrule_c.dll.lib" };
            // These are options of Microsoft's linker.
            let system = system_libraries()?.replace(' ', ",");
            return Ok(format!("-Iinclude lib/{library} -fms-runtime-lib=dll -Wl,{system}"));
        }
        if !shell::is_on_path("pkg-config") {
            let system = if is_static { system_libraries()? } else { "" };
            return Ok(format!("-Iinclude -Llib -lferrule_c {system}"));
        }
        let mut query = shell::command("pkg-config");
        query.current_dir(&self.0).env("PKG_CONFIG_PATH", "lib/pkgconfig").args(["--cflags", "--libs", "ferrule"]);
        if is_static {
            query.arg("--static");
        }
        query.read()
    }

    /// Compiles a C program against the library.
    pub(crate) fn compile(&self, source: &Path, program: &Path, linking: Linking) -> Result<()> {
        let mut cc = compiler();
        cc.current_dir(&self.0).arg("-o").args([program, source]);
        for flag in self.flags(linking)?.split_whitespace() {
            match linking {
                // Given both kinds, a linker takes the shared one.
                Linking::Static if flag == "-lferrule_c" => cc.arg(self.library(linking)),
                _ => cc.arg(flag),
            };
        }
        if cfg!(windows) {
            // Windows has no run path, and looks beside the program.
            files::copy(self.library(Linking::Shared), program.with_file_name(Linking::Shared.library()))?;
            return cc.run();
        }
        cc.arg(format!("-Wl,-rpath,{}", self.0.join("lib").display())).run()
    }
}

/// The C compiler, for C99 and with warnings denied.
pub(crate) fn compiler() -> Command {
    let usual = if cfg!(target_env = "msvc") { "clang" } else { "cc" };
    let mut cc = shell::command(env::var_os("CC").unwrap_or(usual.into()));
    cc.args(["-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]);
    cc
}

/// The system libraries that Rust's standard library links to. The static library needs no others.
fn system_libraries() -> Result<&'static str> {
    static FLAGS: Cached<String> = Cached::new();
    let flags = FLAGS.get(|| {
        let mut rustc = shell::command("rustc");
        rustc.args(["--crate-type=staticlib", "--print=native-static-libs", "-", "--out-dir"]);
        let notes = rustc.arg(shell::target().join("tmp")).stdin(Stdio::null()).output()?.stderr;
        let notes = String::from_utf8_lossy(&notes);
        let listed = notes.lines().find_map(|line| line.strip_prefix("note: native-static-libs: "));
        Ok(listed.with_context(|| format!("rustc names no system libraries: {notes}"))?.into())
    })?;
    Ok(flags)
}

/// `train.c`, compiled, and the module that it trains from.
pub(crate) struct Example {
    program: PathBuf,
    module: PathBuf,
}

impl Example {
    fn build(machine: &Machine) -> Result<Self> {
        machine.build()?;
        Self::build_in(Prefix::install("release", shell::target().join("c-example"))?, Linking::Shared)
    }

    /// Cargo must have built the example `linear_step`, which writes the module.
    pub(crate) fn build_in(prefix: Prefix, linking: Linking) -> Result<Self> {
        let program = prefix.0.join(format!("train{EXE_SUFFIX}"));
        let module = prefix.0.join("step.ferrule");
        shell::example("linear_step").arg(&module).run()?;
        prefix.compile(&shell::root().join(EXAMPLE), &program, linking)?;
        Ok(Self { program, module })
    }

    pub(crate) fn command(&self) -> Command {
        Command::new(&self.program)
    }

    fn under_valgrind(&self) -> Command {
        let mut valgrind = Command::new("valgrind");
        valgrind.args(["--quiet", "--error-exitcode=1", "--leak-check=full", "--fair-sched=try"]).arg(&self.program);
        valgrind
    }

    /// Runs a command that starts the example, and checks the weights and losses that it prints.
    pub(crate) fn check(&self, mut program: Command, device: &str) -> Result<()> {
        let output = program.arg(&self.module).arg(device).read()?;
        shell::say(output.trim_end());
        check_steps(&output)
    }
}

/// The error starts at 1. Each step takes a tenth of it off each of the four parameters, which leaves 0.6 of it.
fn check_steps(output: &str) -> Result<()> {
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
