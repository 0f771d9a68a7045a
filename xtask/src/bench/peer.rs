//! A peer's process, which loads its model once and then sleeps between rounds.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result};
use serde_json::Value;

pub(super) struct Peer {
    process: Child,
    output: BufReader<ChildStdout>,
}

impl Peer {
    /// Starts a `zoo.py bench` command.
    pub(super) fn start(bench: &mut Command) -> Result<Self> {
        let mut process = bench.arg("--interactive").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let output = BufReader::new(process.stdout.take().context("a peer has no output")?);
        Ok(Self { process, output })
    }

    /// Returns when the model is loaded and warm, or the peer has given up.
    pub(super) fn wait(&mut self) {
        self.answer();
    }

    /// The figures of one round, or null: one engine's failure must not cost the others' figures.
    pub(super) fn time(&mut self) -> Value {
        let is_asked = self.process.stdin.as_mut().is_some_and(|input| writeln!(input).is_ok());
        if is_asked { self.answer() } else { Value::Null }
    }

    fn answer(&mut self) -> Value {
        let lines = self.output.by_ref().lines().map_while(Result::ok);
        lines.filter_map(|line| serde_json::from_str(&line).ok()).next().unwrap_or_default()
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        // Waiting closes its input, at which it ends. Its figures are in, so its exit status does not matter.
        let _ = self.process.wait();
    }
}
