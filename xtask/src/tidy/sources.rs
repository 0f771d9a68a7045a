//! Rules for single files.

use std::path::Path;

/// A source file longer than this has more than one job.
const MOST_LINES: usize = 600;
/// Models and data are generated or downloaded; the README's small model is the largest file that we keep.
const MOST_BYTES: usize = 300_000;
/// Names that say nothing about what a file or folder holds.
const VAGUE_NAMES: &[&str] = &["util", "utils", "helpers", "misc"];
/// Top-level folders whose contents differ from machine to machine.
const LOCAL_FOLDERS: &[&str] = &["home", "root", "work", "Users"];
/// Macros that mark unfinished work.
const UNFINISHED: &[&str] = &["todo", "unimplemented", "dbg"];

/// The problems of the file at `path`, which is relative to the workspace.
pub(super) fn check(path: &str, content: &[u8]) -> Vec<String> {
    let text = str::from_utf8(content).unwrap_or_default();
    let is_rust = path.ends_with(".rs");
    let stems = || path.split('/').filter_map(|part| Path::new(part).file_stem()?.to_str());
    let rules = [
        (content.len() > MOST_BYTES && path != "Cargo.lock", format!("is larger than {MOST_BYTES} bytes")),
        (
            (is_rust || path.ends_with(".py")) && text.lines().count() > MOST_LINES,
            format!("is longer than {MOST_LINES} lines: split it by job"),
        ),
        (stems().any(|stem| VAGUE_NAMES.contains(&stem)), "must be named for what it holds".into()),
        (path.ends_with("/src/lib.rs") && !opens_with_example(text), "must open with an example that runs".into()),
    ];
    let mut problems: Vec<String> =
        rules.into_iter().filter(|(broken, _)| *broken).map(|(_, rule)| format!("{path}: {rule}")).collect();
    for (number, line) in (1..).zip(text.lines()) {
        if LOCAL_FOLDERS.iter().any(|folder| starts_a_word(line, &format!("/{folder}/"))) {
            problems.push(format!("{path}:{number}: has a path of one machine"));
        }
        if is_rust && UNFINISHED.iter().any(|name| starts_a_word(line, &format!("{name}!("))) {
            problems.push(format!("{path}:{number}: is unfinished"));
        }
    }
    problems
}

fn starts_a_word(line: &str, start: &str) -> bool {
    line.match_indices(start).any(|(at, _)| !line[..at].ends_with(|c: char| c.is_alphanumeric() || "._}".contains(c)))
}

/// Whether the crate's opening comment has a code block that `cargo test` runs, or is a README, whose examples are run.
fn opens_with_example(text: &str) -> bool {
    let comment = text.lines().map_while(|line| line.strip_prefix("//!"));
    let fences = comment.filter_map(|line| line.trim().strip_prefix("```"));
    fences.step_by(2).any(|language| ["", "rust"].contains(&language))
        || text.contains(r#"include_str!("../README.md")"#)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_rule_can_fail() {
        let cases = [
            ("assets/model.onnx", "x".repeat(MOST_BYTES + 1), "larger"),
            ("a/src/long.rs", "\n".repeat(MOST_LINES + 1), "longer"),
            ("a/src/utils/strings.rs", String::new(), "named for"),
            ("a/src/lib.rs", "//! A crate.\nmod a;\n//! ```\n//! ```".into(), "example"),
            ("a/src/lib.rs", "//! ```no_run\n//! a();\n//! ```".into(), "example"),
            ("docs/a.md", format!("\nsee `/{}/ann/model.onnx`", "home"), "a.md:2: has a path"),
            ("a/src/b.rs", format!("fn f() {{ {}!() }}", "todo"), "b.rs:1: is unfinished"),
        ];
        for (path, content, problem) in cases {
            let problems = check(path, content.as_bytes());
            assert!(problems.len() == 1 && problems[0].contains(problem), "{path}: {problems:?}");
        }
    }

    #[test]
    fn tidy_files_pass() {
        let cases = [
            ("a/src/lib.rs", "//! ```text\n//! a → b\n//! ```\n//! ```\n//! a();\n//! ```"),
            ("docs/a.md", "https://example.org/home/page and ../work/notes"),
        ];
        for (path, content) in cases {
            assert_eq!(check(path, content.as_bytes()), [""; 0]);
        }
    }
}
