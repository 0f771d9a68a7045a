//! Rules for single files.

use std::path::Path;

/// A source file longer than this has more than one job.
const MAX_LINES: usize = 600;
/// Models and data are generated or downloaded; the README's small model is the largest file that we keep.
const MAX_BYTES: usize = 300_000;
/// Names that say nothing about what a file or folder holds.
const VAGUE_NAMES: &[&str] = &["util", "utils", "helpers", "misc"];
/// Top-level folders whose contents differ from machine to machine.
const LOCAL_FOLDERS: &[&str] = &["home", "root", "work", "Users"];
/// Macros that mark unfinished work.
const UNFINISHED: &[&str] = &["todo", "unimplemented", "dbg"];

/// An `if` in disguise. It is written in two pieces so that this file passes.
const THEN_SOME: &str = concat!(".then_some(())", "?");

/// The problems of the file at `path`, which is relative to the workspace.
pub(super) fn check(path: &str, content: &[u8]) -> Vec<String> {
    let text = str::from_utf8(content).unwrap_or_default();
    let is_rust = path.ends_with(".rs");
    let mut problems = Vec::new();
    if content.len() > MAX_BYTES && path != "Cargo.lock" {
        problems.push(format!("{path}: is larger than {MAX_BYTES} bytes"));
    }
    if (is_rust || path.ends_with(".py")) && text.lines().count() > MAX_LINES {
        problems.push(format!("{path}: is longer than {MAX_LINES} lines: split it by job"));
    }
    let mut stems = path.split('/').filter_map(|part| Path::new(part).file_stem()?.to_str());
    if stems.any(|stem| VAGUE_NAMES.contains(&stem)) {
        problems.push(format!("{path}: must be named for what it holds"));
    }
    // The example may be in a README that serves as the documentation.
    let includes_readme = text.starts_with(r#"#![doc = include_str!("../README.md")]"#);
    if path.ends_with("/src/lib.rs") && !includes_readme && !opens_with_example(text) {
        problems.push(format!("{path}: must open with an example that runs"));
    }
    let mut rest = text;
    for (number, line) in (1..).zip(text.split_inclusive('\n')) {
        if LOCAL_FOLDERS.iter().any(|folder| starts_a_word(line, &format!("/{folder}/"))) {
            problems.push(format!("{path}:{number}: has a path of one machine"));
        }
        if is_rust && let Some(problem) = rust_problem(line, rest) {
            problems.push(format!("{path}:{number}: {problem}"));
        }
        rest = &rest[line.len()..];
    }
    problems
}

/// What is wrong with a line of Rust. `rest` is the file from the start of that line.
fn rust_problem(line: &str, rest: &str) -> Option<&'static str> {
    if UNFINISHED.iter().any(|name| starts_a_word(line, &format!("{name}!("))) {
        Some("is unfinished")
    } else if line.trim_start().starts_with('#') && line.contains("doc(hidden)") {
        Some("hides an item: document it, or make it private")
    } else if line.contains(THEN_SOME) {
        Some("uses `then_some` to return early: write an `if`")
    } else if line.trim_start().starts_with("let (") && is_tuple_let(rest.trim_start()) {
        Some("builds a tuple only to take it apart: write one `let` for each value")
    } else {
        None
    }
}

/// Whether `code` starts with a `let` that has a tuple as its pattern and a tuple expression as its value.
fn is_tuple_let(code: &str) -> bool {
    let Some(after_pattern) = code.strip_prefix("let ").and_then(skip_parentheses) else { return false };
    let Some((annotation, value)) = after_pattern.split_once('=') else { return false };
    !annotation.contains(";\n") && skip_parentheses(value.trim_start()).is_some_and(|after| after.starts_with(';'))
}

/// What follows the group in parentheses that `code` starts with.
fn skip_parentheses(code: &str) -> Option<&str> {
    let inside = code.strip_prefix('(')?;
    let mut depth = 1;
    for (at, character) in inside.char_indices() {
        match character {
            '(' => depth += 1,
            ')' if depth == 1 => return Some(&inside[at + 1..]),
            ')' => depth -= 1,
            _ => {}
        }
    }
    None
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
            ("assets/model.onnx", "x".repeat(MAX_BYTES + 1), "larger"),
            ("a/src/long.rs", "\n".repeat(MAX_LINES + 1), "longer"),
            ("a/src/utils/strings.rs", String::new(), "named for"),
            ("a/src/lib.rs", "//! A crate.\nmod a;\n//! ```\n//! ```".into(), "example"),
            ("a/src/lib.rs", "//! ```no_run\n//! a();\n//! ```".into(), "example"),
            ("docs/a.md", format!("\nsee `/{}/ann/model.onnx`", "home"), "a.md:2: has a path"),
            ("a/src/b.rs", format!("fn f() {{ {}!() }}", "todo"), "b.rs:1: is unfinished"),
            ("a/src/b.rs", "\n    #[doc(hidden)]\npub fn f() {}".into(), "b.rs:2: hides"),
            ("a/src/b.rs", format!("ok{THEN_SOME};"), "write an `if`"),
            ("a/src/b.rs", "let (a, b) = (f(x), y);".into(), "one `let`"),
            ("a/src/b.rs", "  let (a, mut b): (u8, u8) =\n    (x,\n y);".into(), "b.rs:1: builds a tuple"),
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
            ("a/src/b.rs", "let (a, b) = split(x, y);\nlet (q, r) = (x + y).div_rem(z);"),
            ("a/src/b.rs", "let (Some(a), Some(b)) = (x, y) else { return };"),
        ];
        for (path, content) in cases {
            assert_eq!(check(path, content.as_bytes()), [""; 0]);
        }
    }
}
