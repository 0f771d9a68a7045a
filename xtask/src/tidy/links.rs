//! Relative links in Markdown must lead to a file, and to a heading in it if they name one.

use std::fs;

use crate::shell;

/// The broken links of the page at `path`, which is relative to the workspace.
pub(super) fn check(path: &str, text: &str) -> Vec<String> {
    let page = shell::root().join(path);
    let mut problems = Vec::new();
    for (number, line) in prose_lines(text) {
        for link in relative_links(line) {
            let (file, anchor) = link.split_once('#').unwrap_or((&link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            if !target.exists() {
                problems.push(format!("{path}:{number}: links to {file}, which does not exist"));
            } else if !anchor.is_empty()
                && target.extension() == Some("md".as_ref())
                && !has_heading(&fs::read_to_string(&target).unwrap_or_default(), anchor)
            {
                problems.push(format!("{path}:{number}: links to {link}, but there is no such heading"));
            }
        }
    }
    problems
}

/// The lines outside code blocks, with their numbers.
fn prose_lines(text: &str) -> Vec<(usize, &str)> {
    let mut lines = Vec::new();
    let mut is_in_code = false;
    for (number, line) in (1..).zip(text.lines()) {
        if line.trim_start().starts_with("```") {
            is_in_code = !is_in_code;
        } else if !is_in_code {
            lines.push((number, line));
        }
    }
    lines
}

/// The targets of a line's links and images, but for those with a scheme such as `https:`.
fn relative_links(line: &str) -> Vec<String> {
    let without_code: String = line.split('`').step_by(2).collect();
    let targets = without_code.split("](").skip(1).filter_map(|rest| rest.split([')', ' ']).next());
    targets.filter(|target| !target.contains(':')).map(String::from).collect()
}

/// Whether a heading has this anchor: its words in lower case, without punctuation, joined by hyphens.
fn has_heading(text: &str, anchor: &str) -> bool {
    prose_lines(text).into_iter().filter(|(_, line)| line.starts_with('#')).any(|(_, heading)| {
        let mut own = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        own.retain(|character| character.is_alphanumeric() || "-_".contains(character));
        own == anchor
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn links_must_lead_to_files_and_headings() {
        let good = "[a](testing.md#tidy) [b](../xtask) [c](https://example.org/x) `f[0](x)`\n```\n[d](none)\n```";
        assert_eq!(check("docs/a.md", good), [""; 0]);
        let problems = check("docs/a.md", "[`a`](none.md)\n![b](testing.md#none)");
        assert!(problems[0].contains("a.md:1: links to none.md") && problems[1].contains("no such heading"));
    }

    #[test]
    fn anchors_drop_punctuation() {
        assert!(has_heading("text\n## The manual's `sh` examples\n", "the-manuals-sh-examples"));
        assert!(!has_heading("```sh\n# comment\n```", "comment"));
    }
}
