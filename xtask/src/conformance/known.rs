//! A list of known failures: a line for each, with the case, its status and the reason.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Context, Result};

use super::Verdict;

const HEADING: &str = "\
# The ONNX node tests that do not pass: CASE STATUS REASON. `cargo xtask conformance --update` keeps the
# unsupported ones current. Any other is added by hand, with the reason why it is not ferrule's fault.";

/// The status and the reason, by case.
pub(super) struct Known(BTreeMap<String, (String, String)>);

impl Known {
    pub(super) fn parse(text: &str) -> Result<Self> {
        let entry = |line: &str| {
            let (case, rest) = line.split_once(' ')?;
            let (status, reason) = rest.split_once(' ')?;
            Some((case.to_string(), (status.to_string(), reason.to_string())))
        };
        let lines = text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
        let entries = lines.map(|line| entry(line).with_context(|| format!("{line:?} is not CASE STATUS REASON")));
        Ok(Self(entries.collect::<Result<_>>()?))
    }

    /// Where the verdicts differ from the list. Those of the `whole` suite must also cover it.
    pub(super) fn surprises(&self, verdicts: &[Verdict], whole: bool) -> Vec<String> {
        let differences = verdicts.iter().filter_map(|Verdict { case, status, message }| {
            let expected = self.0.get(case).map_or("pass", |(status, _)| status);
            (status != expected).then(|| format!("{case} is `{status}`, not `{expected}` {message}"))
        });
        let unknown = self.0.keys().filter(|&case| whole && verdicts.iter().all(|verdict| verdict.case != *case));
        differences.chain(unknown.map(|case| format!("{case} is listed, but not in the suite"))).collect()
    }

    /// Takes over passes and refusals. A wrong result, an error or a crash never enters the list by itself.
    pub(super) fn update(&mut self, verdicts: &[Verdict]) {
        for Verdict { case, status, message } in verdicts {
            match status.as_str() {
                "pass" => drop(self.0.remove(case)),
                "unsupported" => drop(self.0.insert(case.clone(), (status.clone(), message.replace('\n', " ")))),
                _ => {}
            }
        }
    }
}

impl fmt::Display for Known {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{HEADING}")?;
        self.0.iter().try_for_each(|(case, (status, reason))| writeln!(f, "{case} {status} {reason}"))
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    /// Cases `a`, `b`, … with these statuses.
    pub(crate) fn verdicts(statuses: &[&str]) -> Vec<Verdict> {
        let verdict = |(case, status): (char, &&str)| Verdict {
            case: case.into(),
            status: status.to_string(),
            message: "no strings".into(),
        };
        ('a'..).zip(statuses).map(verdict).collect()
    }

    #[test]
    fn any_difference_from_the_list_is_a_surprise() {
        let known = Known::parse("# heading\nb unsupported no strings\n").unwrap();
        assert_eq!(known.surprises(&verdicts(&["pass", "unsupported"]), true), [""; 0]);
        assert_eq!(known.surprises(&verdicts(&["pass"]), false), [""; 0]);
        for statuses in [&["wrong", "unsupported"][..], &["pass", "pass"], &["pass", "crash"], &["pass"]] {
            assert_eq!(known.surprises(&verdicts(statuses), true).len(), 1, "{statuses:?}");
        }
        assert!(Known::parse("b unsupported \n").is_err());
    }

    #[test]
    fn updating_never_excuses_a_wrong_result() {
        let mut known = Known::parse("a unsupported old\nd wrong the expected values are random").unwrap();
        known.update(&verdicts(&["pass", "unsupported", "wrong", "wrong"]));
        assert_eq!(
            known.to_string(),
            format!("{HEADING}\nb unsupported no strings\nd wrong the expected values are random\n")
        );
    }
}
