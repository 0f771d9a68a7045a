//! The files of `cases.py --bad`: each must be refused soon, in bounded memory, with its cause named.

use std::fs;
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use crate::files;
use crate::shell::{self, Failures, Run};
use crate::zoo::Zoo;

/// Runs the arguments with 8 GiB of address space, where the system can limit that.
const IN_BOUNDED_MEMORY: &str = r#"ulimit -v 8388608; exec "$@""#;
/// Far more than a refusal takes: it only ends a hang.
const TIMEOUT: Duration = Duration::from_secs(60);

pub(super) fn check(zoo: &Zoo) -> Result<()> {
    let folder = files::empty_folder(shell::target().join("bad-files"))?;
    zoo.script("cases.py")?.arg("--bad").arg(&folder).run()?;
    let cases: Vec<_> = files::children(&folder).into_iter().filter(|path| path.is_dir()).collect();
    ensure!(!cases.is_empty(), "{} has no cases", folder.display());
    let mut failures = Failures::default();
    for case in cases {
        failures.record(check_case(&case).with_context(|| case.display().to_string()));
    }
    failures.finish()
}

fn check_case(case: &Path) -> Result<()> {
    let mut run = shell::command("sh");
    run.current_dir(case).args(["-c", IN_BOUNDED_MEMORY, "sh"]).arg(shell::ferrule().get_program());
    run.args(["run", "model.onnx", "--data", "test_data_set_0", "--device", "cpu"]).stderr(Stdio::piped());
    let mut child = run.spawn()?;
    let started = Instant::now();
    while child.try_wait()?.is_none() && started.elapsed() < TIMEOUT {
        std::thread::sleep(Duration::from_millis(10));
    }
    child.kill()?;
    let output = child.wait_with_output()?;
    let word = fs::read_to_string(case.join("must_mention.txt"))?;
    ensure_refused(output.status.code(), &String::from_utf8_lossy(&output.stderr), word.trim())
}

fn ensure_refused(status: Option<i32>, message: &str, word: &str) -> Result<()> {
    ensure!(status == Some(1), "the exit status is {status:?}, not 1: {message}");
    ensure!(message.to_lowercase().contains(word), "the message lacks {word:?}: {message}");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_status_1_with_the_cause_is_a_refusal() {
        assert!(ensure_refused(Some(1), "a Git LFS pointer", "lfs").is_ok());
        for (status, message) in [(Some(1), "bad file"), (Some(0), "lfs"), (Some(101), "lfs"), (None, "lfs")] {
            assert!(ensure_refused(status, message, "lfs").is_err(), "{status:?} {message}");
        }
    }
}
