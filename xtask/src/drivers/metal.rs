//! Translates kernels as MoltenVK does. Only a Mac can compile the result, so this looks for names that it never declares.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, ensure};

use crate::files;
use crate::machine::mesa;
use crate::shell::Run;

/// Leaves the translation beside the kernel.
pub(super) fn check(kernel: &Path) -> Result<()> {
    let source =
        mesa::spirv_cross().args(["--msl", "--msl-version", "30000", "--msl-dispatch-base"]).arg(kernel).read()?;
    let path = kernel.with_extension("metal");
    files::write(&path, &source)?;
    ensure!(source.contains("kernel void"), "{} has no kernel", path.display());
    let undeclared = undeclared(&source);
    ensure!(undeclared.is_empty(), "{} never declares {undeclared:?}", path.display());
    Ok(())
}

/// Of the names that SPIRV-Cross makes: built-ins, its own functions, and numbered values and types.
fn undeclared(source: &str) -> BTreeSet<&str> {
    let mut used = BTreeSet::new();
    let mut declared = BTreeSet::new();
    let is_letter = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let mut start = 0;
    for word in source.split(|c| !is_letter(c)) {
        let before = &source[..start];
        start += word.len() + source[start + word.len()..].chars().next().map_or(0, char::len_utf8);
        let is_numbered = word.strip_prefix('_').is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()));
        if !is_numbered && !word.starts_with("gl_") && !word.starts_with("spv") {
            continue;
        }
        used.insert(word);
        // A declaration follows a type and a space. An operator has a space on both sides.
        let previous =
            before.strip_suffix(' ').and_then(|before| before.rsplit([' ', '\n']).next()).unwrap_or_default();
        let is_type = previous.trim_end_matches(['&', '*', '>']).ends_with(is_letter);
        if is_type && !["return", "else", "device", "constant", "thread", "threadgroup"].contains(&previous) {
            declared.insert(word);
        }
    }
    &used - &declared
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_that_is_only_used_is_found() {
        let source = "struct _1 {};\nkernel void main0(constant _1& _2, uint3 gl_WorkGroupID [[position]])\n\
            { uint _3 = gl_WorkGroupID.x * gl_NumWorkGroups.x; return _4 > _5 + _3; }";
        assert_eq!(undeclared(source), ["_4", "_5", "gl_NumWorkGroups"].into());
    }
}
