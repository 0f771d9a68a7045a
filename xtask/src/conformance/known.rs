//! A list of known failures: a line for each, with the case, its status and the reason.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, Result};

use super::CaseResult;

const HEADING: &str = "\
# The ONNX node tests that do not pass: CASE STATUS REASON. `cargo xtask conformance --update` keeps the
# unsupported ones current. Any other is added by hand, with the reason why it is not ferrule's fault.";

struct Failure {
    status: String,
    reason: String,
}

/// The failures by case.
pub(super) struct KnownFailures(BTreeMap<String, Failure>);

impl KnownFailures {
    pub(super) fn parse(text: &str) -> Result<Self> {
        let entry = |line: &str| {
            let (case, rest) = line.split_once(' ')?;
            let (status, reason) = rest.split_once(' ')?;
            Some((case.to_string(), Failure { status: status.into(), reason: reason.into() }))
        };
        let lines = text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
        let entries = lines.map(|line| entry(line).with_context(|| format!("{line:?} is not CASE STATUS REASON")));
        Ok(Self(entries.collect::<Result<_>>()?))
    }

    pub(super) fn has(&self, case: &str) -> bool {
        self.0.contains_key(case)
    }

    /// Where the results differ from the list. Those of the `whole` suite must also cover it.
    pub(super) fn differences(&self, results: &[CaseResult], whole: bool) -> Vec<String> {
        let mut differences = Vec::new();
        for CaseResult { case, status, message } in results {
            let expected = self.0.get(case).map_or("pass", |failure| &failure.status);
            if status != expected {
                differences.push(format!("{case} is `{status}`, not `{expected}` {message}"));
            }
        }
        for case in self.0.keys() {
            if whole && results.iter().all(|result| result.case != *case) {
                differences.push(format!("{case} is listed, but not in the suite"));
            }
        }
        differences
    }

    /// Drops what passes, and adds what is unsupported. A wrong result, an error or a crash never enters the list by itself.
    pub(super) fn update(&mut self, results: &[CaseResult]) {
        for CaseResult { case, status, message } in results {
            if status == "pass" {
                self.0.remove(case);
            } else if status == "unsupported" {
                self.0.insert(case.clone(), Failure { status: status.clone(), reason: message.replace('\n', " ") });
            }
        }
    }
}

impl fmt::Display for KnownFailures {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{HEADING}")?;
        for (case, Failure { status, reason }) in &self.0 {
            writeln!(f, "{case} {status} {reason}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// Cases `a`, `b`, … with these statuses.
    pub(crate) fn results(statuses: &[&str]) -> Vec<CaseResult> {
        let result = |(case, status): (char, &&str)| CaseResult {
            case: case.into(),
            status: status.to_string(),
            message: "no strings".into(),
        };
        ('a'..).zip(statuses).map(result).collect()
    }

    #[test]
    fn any_difference_from_the_list_is_reported() {
        let known = KnownFailures::parse("# heading\nb unsupported no strings\n").unwrap();
        assert_eq!(known.differences(&results(&["pass", "unsupported"]), true), [""; 0]);
        assert_eq!(known.differences(&results(&["pass"]), false), [""; 0]);
        for statuses in [&["wrong", "unsupported"][..], &["pass", "pass"], &["pass", "crash"], &["pass"]] {
            assert_eq!(known.differences(&results(statuses), true).len(), 1, "{statuses:?}");
        }
        assert!(KnownFailures::parse("b unsupported \n").is_err());
    }

    #[test]
    fn updating_never_excuses_a_wrong_result() {
        let mut known = KnownFailures::parse("a unsupported old\nd wrong the expected values are random").unwrap();
        known.update(&results(&["pass", "unsupported", "wrong", "wrong"]));
        assert_eq!(
            known.to_string(),
            format!("{HEADING}\nb unsupported no strings\nd wrong the expected values are random\n")
        );
    }
}
