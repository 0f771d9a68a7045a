//! Where the workspace is, and running programs in it.

use std::cell::RefCell;
use std::env;
use std::ffi::{OsStr, OsString};
use std::fmt::Display;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::files;

thread_local! {
    /// Where this thread's messages and the output of its commands go, if not to the terminal.
    static LOG: RefCell<Option<File>> = const { RefCell::new(None) };
}

/// The workspace's folder.
pub(crate) fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask lies inside the workspace")
}

/// Cargo's build folder.
pub(crate) fn target() -> PathBuf {
    root().join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// A command that starts in the workspace's folder.
pub(crate) fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.current_dir(root());
    command
}

/// Cargo with space-separated arguments.
pub(crate) fn cargo(arguments: &str) -> Command {
    let mut cargo = command(env::var_os("CARGO").unwrap_or("cargo".into()));
    // `cargo run` describes xtask in these. Some build scripts watch them, and would rebuild at each change.
    for (name, _) in env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            cargo.env_remove(name);
        }
    }
    cargo.args(arguments.split_whitespace());
    cargo
}

/// Builds the `ferrule` program as a user would.
pub(crate) fn build_ferrule() -> Result<()> {
    cargo("build --release --locked --package ferrule-cli").run()
}

/// The `ferrule` program, once it is built.
pub(crate) fn ferrule() -> Command {
    command(target().join("release/ferrule"))
}

/// An example of the workspace, once it is built.
pub(crate) fn example(name: &str) -> Command {
    command(target().join("release/examples").join(name))
}

/// A program under Open MPI, on this machine alone.
pub(crate) fn on_two_ranks(program: &Command) -> Command {
    let mut mpirun = command("mpirun");
    mpirun.envs([("OMPI_ALLOW_RUN_AS_ROOT", "1"), ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")]);
    let flags = "-n 2 --oversubscribe --mca btl self,tcp --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo";
    mpirun.args(flags.split(' ')).arg(program.get_program());
    mpirun
}

/// Whether a program is on `PATH`.
pub(crate) fn is_on_path(program: &str) -> bool {
    let name = format!("{program}{}", env::consts::EXE_SUFFIX);
    env::split_paths(&env::var_os("PATH").unwrap_or_default()).any(|folder| folder.join(&name).is_file())
}

/// The value of a variable such as `PATH`, with one more folder in front.
pub(crate) fn prepend_path(variable: &str, folder: PathBuf) -> Result<OsString> {
    let mut folders = vec![folder];
    if let Some(value) = env::var_os(variable).filter(|value| !value.is_empty()) {
        folders.extend(env::split_paths(&value));
    }
    Ok(env::join_paths(folders)?)
}

/// Prints a line on the terminal, or into this thread's log.
pub(crate) fn say(line: impl Display) {
    let is_logged = LOG.with_borrow_mut(|log| log.as_mut().is_some_and(|log| writeln!(log, "{line}").is_ok()));
    if !is_logged {
        eprintln!("{line}");
    }
}

/// Does `work` with its output in `target/logs/NAME.log`, and returns that output too.
pub(crate) fn logged(name: &str, work: impl FnOnce() -> Result<()>) -> (Result<()>, String) {
    let path = target().join(format!("logs/{name}.log"));
    let result = files::write(&path, "").and_then(|()| {
        let outer = LOG.replace(Some(File::options().append(true).open(&path)?));
        let result = work();
        LOG.set(outer);
        result
    });
    (result, String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned())
}

/// The terminal, or this thread's log.
fn output_stream() -> Result<Stdio> {
    LOG.with_borrow(|log| match log {
        Some(file) => Ok(file.try_clone()?.into()),
        None => Ok(Stdio::inherit()),
    })
}

/// Ways to run a command.
pub(crate) trait Run {
    /// Runs it and shows its output. It must succeed.
    fn run(&mut self) -> Result<()>;
    /// Runs it and returns its standard output. It must succeed.
    fn read(&mut self) -> Result<String>;
    /// Runs it silently, and returns its standard output if it starts and succeeds.
    fn probe(&mut self) -> Option<String>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        self.stdout(output_stream()?).read().map(drop)
    }

    fn read(&mut self) -> Result<String> {
        let words = std::iter::once(self.get_program()).chain(self.get_args()).map(OsStr::to_string_lossy);
        let line = words.collect::<Vec<_>>().join(" ");
        let output = self.stderr(output_stream()?).output().with_context(|| format!("cannot start `{line}`"))?;
        ensure!(output.status.success(), "`{line}` failed ({})", output.status);
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    fn probe(&mut self) -> Option<String> {
        let output = self.output().ok().filter(|output| output.status.success())?;
        Some(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}

/// Collects the errors of independent checks, so that one failure does not hide the next.
#[derive(Default)]
pub(crate) struct Failures(Vec<String>);

impl Failures {
    pub(crate) fn record(&mut self, result: Result<()>) {
        if let Err(error) = result {
            self.0.push(format!("{error:#}"));
        }
    }

    pub(crate) fn finish(self) -> Result<()> {
        ensure!(self.0.is_empty(), "{}", self.0.join("\n"));
        Ok(())
    }
}
