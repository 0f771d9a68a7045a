//! Where the workspace is, and running programs in it.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

/// The variable that turns on Vulkan's validation layers and `spirv-val`.
pub(crate) const VALIDATE: &str = "FERRULE_VULKAN_VALIDATE";

/// The workspace's folder.
pub(crate) fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask lies inside the workspace")
}

/// Cargo's build folder.
pub(crate) fn target() -> PathBuf {
    root().join(env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

/// The workspace's files that git does not ignore, and that match a pattern of its.
pub(crate) fn files(pattern: &str) -> Result<Vec<String>> {
    let listed =
        command("git").args(["ls-files", "-z", "--cached", "--others", "--exclude-standard", pattern]).read()?;
    // Git still lists a file whose deletion is not staged.
    Ok(listed.split_terminator('\0').filter(|path| root().join(path).is_file()).map(Into::into).collect())
}

/// Makes a folder, in the place of any that is there.
pub(crate) fn empty_folder(folder: PathBuf) -> Result<PathBuf> {
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir_all(&folder)?;
    Ok(folder)
}

/// Writes a file, and the folders above it.
pub(crate) fn write(path: impl AsRef<Path>, content: impl AsRef<[u8]>) -> Result<()> {
    path.as_ref().parent().map_or(Ok(()), fs::create_dir_all)?;
    Ok(fs::write(path, content)?)
}

/// Copies a file, and makes the folders above the copy.
pub(crate) fn copy(from: PathBuf, to: PathBuf) -> Result<()> {
    to.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::copy(&from, to).map(drop).with_context(|| format!("cannot copy {}", from.display()))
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
    cargo.args(arguments.split(' '));
    cargo
}

/// Builds the `ferrule` program in the release profile.
pub(crate) fn build_ferrule() -> Result<()> {
    cargo("build --release --locked --package ferrule-cli").run()
}

/// That program, once it is built.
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

/// Running a command that must succeed.
pub(crate) trait Run {
    /// Runs it with its output on the terminal.
    fn run(&mut self) -> Result<()>;
    /// Runs it and returns its standard output.
    fn read(&mut self) -> Result<String>;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        self.stdout(Stdio::inherit()).read().map(drop)
    }

    fn read(&mut self) -> Result<String> {
        let words = std::iter::once(self.get_program()).chain(self.get_args()).map(OsStr::to_string_lossy);
        let line = words.collect::<Vec<_>>().join(" ");
        let output = self.stderr(Stdio::inherit()).output().with_context(|| format!("cannot start `{line}`"))?;
        ensure!(output.status.success(), "`{line}` failed ({})", output.status);
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }
}
