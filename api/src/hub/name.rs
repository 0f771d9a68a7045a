//! Parses the name that follows `hf:`.

use percent_encoding::percent_decode_str;

/// A repository at one revision, and maybe one of its files.
#[derive(Debug, PartialEq)]
pub(super) struct HubName {
    pub(super) owner: String,
    pub(super) repository: String,
    pub(super) revision: String,
    pub(super) file: Option<String>,
}

/// Whether a path stays below the folder that it is joined to.
pub(super) fn stays_inside(path: &str) -> bool {
    !path.contains(['\\', ':', '\0']) && path.split('/').all(|part| !["", ".", ".."].contains(&part))
}

impl HubName {
    /// Reads `OWNER/REPO[@REVISION][/FILE]`. A revision `refs/KIND/NAME` has three parts; in any other, `%2F` stands
    /// for a slash.
    pub(super) fn parse(text: &str) -> Option<Self> {
        let parts: Vec<&str> = text.split('/').collect();
        let owner = *parts.first()?;
        let second = *parts.get(1)?;
        let (repository, revision) = second.split_once('@').unwrap_or((second, "main"));
        let (revision, file) = if revision == "refs" {
            (format!("refs/{}", parts.get(2..4)?.join("/")), &parts[4..])
        } else {
            (percent_decode_str(revision).decode_utf8().ok()?.into_owned(), &parts[2..])
        };
        let file = if file.is_empty() { None } else { Some(file.join("/")) };
        let is_valid = [owner, repository, &revision].into_iter().chain(file.as_deref()).all(stays_inside);
        if !is_valid {
            return None;
        }
        Some(Self { owner: owner.into(), repository: repository.into(), revision, file })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_have_an_optional_revision_and_file() {
        let name = |revision: &str, file: Option<&str>| {
            let file = file.map(String::from);
            Some(HubName { owner: "o".into(), repository: "r".into(), revision: revision.into(), file })
        };
        assert_eq!(HubName::parse("o/r"), name("main", None));
        assert_eq!(HubName::parse("o/r@v2"), name("v2", None));
        assert_eq!(HubName::parse("o/r@v2/a/b@c.onnx"), name("v2", Some("a/b@c.onnx")));
        assert_eq!(HubName::parse("o/r@refs/pr/1"), name("refs/pr/1", None));
        assert_eq!(HubName::parse("o/r@refs/pr/1/a/b.onnx"), name("refs/pr/1", Some("a/b.onnx")));
        assert_eq!(HubName::parse("o/r@fix%2Fpads/b.onnx"), name("fix/pads", Some("b.onnx")));
        for bad in ["", "o", "o/", "/r", "o/r@", "o/r/", "o/r/../x", "o/r@..", "o/r@refs/pr", "o/r@..%2Fx"] {
            assert_eq!(HubName::parse(bad), None, "{bad}");
        }
    }
}
