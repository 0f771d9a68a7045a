//! What this machine has for the tests, and setting up the rest without root.

mod conda;
pub(crate) mod mesa;
mod need;
pub(crate) mod onnxruntime;
pub(crate) mod systems;
pub(crate) mod venv;
pub(crate) mod vulkan;

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::OnceLock;

use anyhow::{Result, anyhow};

pub(crate) use self::need::{ARM_EMULATOR, ARM_LINKER, ARM_TARGET, Need, Status};
use self::vulkan::{Driver, Environment};
use crate::shell;
use crate::workspace::Build;
use crate::zoo::Zoo;

/// How many of its last lines a failed set-up shows.
const LOG_TAIL_LINES: usize = 3;

/// Work that is done once, by the first thread that asks for it. Later callers get the same value or error.
pub(crate) struct Cached<T>(OnceLock<Result<T, String>>);

impl<T> Cached<T> {
    pub(crate) const fn new() -> Self {
        Self(OnceLock::new())
    }

    pub(crate) fn get(&self, work: impl FnOnce() -> Result<T>) -> Result<&T> {
        let result = self.0.get_or_init(|| work().map_err(|error| format!("{error:#}")));
        result.as_ref().map_err(|message| anyhow!("{message}"))
    }
}

/// The tools and data of the tests. Each is looked for and set up when it is first asked for.
pub(crate) struct Machine<'a> {
    pub(crate) zoo: &'a Zoo,
    needs: BTreeMap<Need, NeedState>,
    build: Cached<Build>,
    driver: Cached<Driver>,
}

struct NeedState {
    status: OnceLock<Status>,
    provided: Cached<()>,
}

impl<'a> Machine<'a> {
    pub(crate) fn new(zoo: &'a Zoo) -> Self {
        let needs = Need::ALL.map(|need| (need, NeedState { status: OnceLock::new(), provided: Cached::new() }));
        Self { zoo, needs: needs.into(), build: Cached::new(), driver: Cached::new() }
    }

    /// What a quick look finds, before anything is built or set up.
    pub(crate) fn status(&self, need: Need) -> &Status {
        self.needs[&need].status.get_or_init(|| need.detect(self))
    }

    /// Sets `need` up if it has to, or says why it cannot be had.
    pub(crate) fn provide(&self, need: Need) -> Result<()> {
        self.needs[&need].provided.get(|| self.set_up(need)).copied()
    }

    pub(crate) fn has(&self, need: Need) -> bool {
        self.provide(need).is_ok()
    }

    /// Why `need` cannot be had, as far as that is known by now. This sets nothing up.
    pub(crate) fn why_missing(&self, need: Need) -> Option<&str> {
        match (self.needs[&need].provided.0.get(), self.status(need)) {
            (Some(Err(reason)), _) | (None, Status::Missing(reason)) => Some(reason),
            _ => None,
        }
    }

    /// The release build that all tests share.
    pub(crate) fn build(&self) -> Result<&Build> {
        self.build.get(|| Build::run(self.has(Need::Mpi)))
    }

    /// The Vulkan driver to test on. Choosing it takes the `ferrule` program, so this builds.
    pub(crate) fn driver(&self) -> Result<&Driver> {
        self.driver.get(|| Driver::choose(self))
    }

    /// The variables under which a program gets that driver, and validation if there is any.
    pub(crate) fn vulkan_environment(&self) -> Environment {
        self.driver().map_or_else(|_| Environment::unvalidated(), |driver| driver.environment.clone())
    }

    /// Prepares a command that will run on `device`, which is named as `--device` takes it.
    pub(crate) fn on_device(&self, device: &str, command: Command) -> Command {
        if device.starts_with("cpu") { command } else { self.vulkan_environment().apply(command) }
    }

    fn set_up(&self, need: Need) -> Result<()> {
        match (need, self.status(need)) {
            // Files only suggest that a driver works. The program has the last word.
            (Need::Vulkan, _) => self.driver().map(drop),
            (Need::Validation, _) => self.driver()?.ensure_validates(),
            (_, Status::Present) => Ok(()),
            (_, Status::Missing(reason)) => Err(anyhow!("{reason}")),
            (_, Status::Installable(_)) => self.install(need),
        }
    }

    fn install(&self, need: Need) -> Result<()> {
        let log_name = format!("set-up-{need:?}").to_lowercase();
        let (result, log) = shell::logged(&log_name, || need.install(self));
        let Err(error) = result else { return Ok(()) };
        let lines: Vec<&str> = log.lines().collect();
        let tail = lines[lines.len().saturating_sub(LOG_TAIL_LINES)..].join("\n");
        eprintln!("warning: cannot set up {}: {error:#}\n{tail}", need.describe().name);
        Err(anyhow!("the set-up failed: see logs/{log_name}.log in {}", shell::target().display()))
    }
}
