//! The program, the wheel, the C library and the tests must share one build of cubecl, which takes minutes.
//!
//! They do if all that lies beneath cubecl has the same features in each. `shared-features` sees to that.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;

use crate::shell::{self, Run};

/// The crates of cubecl that the Vulkan backend names. Burn brings others, of another version.
const ROOTS: &[&str] = &["cubecl", "cubecl-spirv"];

const PROGRAM: &str = "--package ferrule-cli --edges normal,build";
const OTHER_BUILDS: &[&str] = &[
    "--package ferrule-python --edges normal,build",
    "--package ferrule-c --edges normal,build",
    "--package ferrule-onnxruntime --edges normal,build",
    "--workspace --exclude xtask --edges normal,build,dev",
];

pub(super) fn check() -> Result<Vec<String>> {
    let program = beneath_cubecl(&tree(PROGRAM)?);
    let mut problems = Vec::new();
    for build in OTHER_BUILDS {
        for package in beneath_cubecl(&tree(build)?).symmetric_difference(&program) {
            problems.push(format!(
                "shared-features/Cargo.toml: only one of the program and `cargo tree {build}` has {package}"
            ));
        }
    }
    Ok(problems)
}

/// A line for each package: its depth, name, version and features.
fn tree(build: &str) -> Result<String> {
    shell::cargo(&format!("tree --locked --prefix depth {build}")).args(["--format", " {p} [{f}]"]).read()
}

/// The [`ROOTS`] of a [`tree`] and all that they depend on, with their features.
fn beneath_cubecl(tree: &str) -> BTreeSet<String> {
    let mut dependencies = BTreeMap::<&str, Vec<&str>>::new();
    let mut ancestors: Vec<&str> = Vec::new();
    for line in tree.lines() {
        let Some((depth, package)) = line.split_once(' ') else { continue };
        let Ok(depth) = depth.parse() else { continue };
        // The mark of a package whose dependencies are listed elsewhere.
        let package = package.trim_end_matches(" (*)");
        ancestors.truncate(depth);
        if let Some(parent) = ancestors.last() {
            dependencies.entry(parent).or_default().push(package);
        }
        ancestors.push(package);
    }

    let mut found = BTreeSet::new();
    let is_root = |package: &&str| ROOTS.iter().any(|root| package.split(' ').next() == Some(root));
    let mut pending: Vec<&str> = dependencies.keys().copied().filter(is_root).collect();
    while let Some(package) = pending.pop() {
        if found.insert(package.to_owned()) {
            pending.extend(dependencies.get(package).into_iter().flatten());
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_package_that_is_listed_elsewhere_counts_with_its_dependencies() {
        let tree =
            "0 cli v1 []\n1 regex v1 [std]\n2 memchr v2 [alloc]\n1 clap v4 []\n1 cubecl v1 []\n2 regex v1 [std] (*)";
        let expected = ["cubecl v1 []", "memchr v2 [alloc]", "regex v1 [std]"];
        assert_eq!(beneath_cubecl(tree), expected.map(String::from).into());
    }
}
