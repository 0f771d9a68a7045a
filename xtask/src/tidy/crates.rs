//! Rules for crates: their names and metadata, which may depend on which, and what they bring along.

use std::collections::BTreeSet;

use anyhow::Result;

use crate::shell::{self, Run};
use crate::workspace::{self, Package};

/// Each crate's folder, and the crates directly beneath it. It may also use what lies beneath those.
const LAYERS: &[(&str, &[&str])] = &[
    ("tensor-core", &[]),
    ("graph", &["tensor-core"]),
    ("onnx-import", &["graph"]),
    ("onnx-export", &["graph"]),
    ("nn", &["graph"]),
    ("compiler", &["graph"]),
    ("runtime", &["compiler"]),
    ("cpu-kernels", &["tensor-core"]),
    ("backend-cpu", &["runtime", "cpu-kernels"]),
    ("backend-vulkan", &["runtime"]),
    ("parallel", &["runtime"]),
    ("train", &["runtime", "nn"]),
    ("measure", &["runtime"]),
    ("llm", &["nn", "measure"]),
    ("api", &["onnx-import", "onnx-export", "backend-cpu", "backend-vulkan", "parallel", "train", "llm"]),
    ("tools", &["api"]),
    ("shared-features", &[]),
    ("cli", &["api", "tools", "shared-features"]),
    ("examples", &["api"]),
    ("burn", &["api"]),
    ("c", &["api", "shared-features"]),
    ("onnxruntime", &["api", "shared-features"]),
    ("python", &["api", "onnxruntime", "shared-features"]),
    ("wasm", &["api"]),
    ("xtask", &[]),
];

/// Crates that a build for the CPU alone must not need, with their families (`cubecl-core`).
const GPU_CRATES: &[&str] = &["ferrule-backend-vulkan", "ash", "cubecl", "gpu-allocator", "wgpu"];

/// Builds that must have none of those.
const CPU_ONLY_BUILDS: &[&str] = &[
    "--package ferrule-api --no-default-features --features cpu,onnx,files,image,hub",
    "--package ferrule-cli --no-default-features",
];

/// The crates that it takes to run a graph of one's own on the CPU, and a limit on them and their dependencies.
const CORE: &str = "--package ferrule-graph --package ferrule-runtime --package ferrule-backend-cpu";
const MAX_CORE_CRATES: usize = 50;

pub(super) fn check() -> Result<Vec<String>> {
    let mut problems: Vec<String> = workspace::packages()?.iter().flat_map(check_package).collect();
    for build in CPU_ONLY_BUILDS {
        if let Some(name) = gpu_crate(&tree(build)?) {
            problems.push(format!("`cargo build {build}` must build no GPU crate, but builds {name}"));
        }
    }
    if is_heavy(&tree(CORE)?) {
        problems.push(format!(
            "graph, runtime and backend-cpu must need under {MAX_CORE_CRATES} crates, and no GPU or protobuf code"
        ));
    }
    Ok(problems)
}

/// A line for each crate that some packages need.
fn tree(packages: &str) -> Result<String> {
    let mut tree = shell::cargo(&format!("tree --locked --edges normal,build --prefix none {packages}"));
    // As a user's build sees it: without the features that the rest of the workspace turns on.
    tree.env_remove("CARGO_RESOLVER_FEATURE_UNIFICATION").read()
}

fn beneath(folder: &str) -> Option<&'static [&'static str]> {
    LAYERS.iter().find(|(name, _)| *name == folder).map(|(_, beneath)| *beneath)
}

fn may_use(folder: &str, other: &str) -> bool {
    // The program is a thin layer: whatever it needs, the facade must offer.
    let direct_only = folder == "cli";
    beneath(folder).unwrap_or_default().iter().any(|&next| next == other || !direct_only && may_use(next, other))
}

fn check_package(package: &Package) -> Vec<String> {
    let Package { name, .. } = package;
    let folder = package.manifest_path.parent().and_then(|folder| folder.file_name()).unwrap_or_default();
    let folder = &*folder.to_string_lossy();
    let mut problems = Vec::new();
    if beneath(folder).is_none() {
        problems.push(format!("{name}: give it a place in LAYERS of {}", file!()));
    }
    if folder != "xtask" && *name != format!("ferrule-{folder}") {
        problems.push(format!("{name}: the package in {folder}/ must be named ferrule-{folder}"));
    }
    if package.license.as_deref() != Some(env!("CARGO_PKG_LICENSE")) {
        problems.push(format!("{name}: use the workspace's licence"));
    }
    if folder != "xtask" && (package.description.is_none() || package.readme.is_none()) {
        problems.push(format!("{name}: give it a description and a README.md"));
    }
    for dependency in &package.dependencies {
        let Some(other) = dependency.name.strip_prefix("ferrule-") else { continue };
        // A crate names itself to turn a feature on for its tests.
        if other != folder && !may_use(folder, other) {
            problems.push(format!("{name}: must not depend on ferrule-{other}"));
        }
        if dependency.req.starts_with('=') {
            problems.push(format!("{name}: must not pin ferrule-{other} to an exact version"));
        }
    }
    problems
}

/// The first GPU crate in a [`tree`].
fn gpu_crate(tree: &str) -> Option<&str> {
    let is_gpu = |name: &&str| GPU_CRATES.iter().any(|gpu| name == gpu || name.starts_with(&format!("{gpu}-")));
    tree.lines().filter_map(|line| line.split(' ').next()).find(is_gpu)
}

fn is_heavy(tree: &str) -> bool {
    let crates: BTreeSet<_> =
        tree.lines().filter(|line| !line.is_empty()).map(|line| line.split(" (").next()).collect();
    crates.len() >= MAX_CORE_CRATES || gpu_crate(tree).is_some() || tree.contains("prost")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::workspace::Dependency;

    fn package(folder: &str, dependency: &str) -> Package {
        Package {
            name: format!("ferrule-{folder}"),
            manifest_path: format!("{folder}/Cargo.toml").into(),
            license: Some("MIT OR Apache-2.0".into()),
            description: Some("A crate".into()),
            readme: Some("README.md".into()),
            dependencies: vec![Dependency { name: format!("ferrule-{dependency}"), req: "^0.1.0".into() }],
            features: [].into(),
        }
    }

    #[test]
    fn dependencies_point_downwards() {
        for (folder, dependency) in [("graph", "tensor-core"), ("api", "tensor-core"), ("cli", "api")] {
            assert_eq!(check_package(&package(folder, dependency)), [""; 0]);
        }
        let forbidden =
            [("graph", "runtime"), ("backend-cpu", "backend-vulkan"), ("runtime", "onnx-import"), ("cli", "graph")];
        for (folder, dependency) in forbidden {
            let expected = format!("ferrule-{folder}: must not depend on ferrule-{dependency}");
            assert_eq!(check_package(&package(folder, dependency)), [expected]);
        }
    }

    #[test]
    fn a_package_has_a_place_a_name_and_the_licence() {
        let cases = [
            (package("extras", "graph"), "LAYERS"),
            (Package { name: "graph".into(), ..package("graph", "tensor-core") }, "must be named"),
            (Package { license: None, ..package("graph", "tensor-core") }, "licence"),
            (Package { readme: None, ..package("graph", "tensor-core") }, "README"),
        ];
        for (package, problem) in cases {
            assert!(check_package(&package)[0].contains(problem), "{problem}");
        }
    }

    #[test]
    fn our_crates_do_not_pin_each_other() {
        let mut package = package("graph", "tensor-core");
        package.dependencies[0].req = "=0.1.0".into();
        assert!(check_package(&package)[0].contains("exact version"));
    }

    #[test]
    fn the_core_stays_light() {
        let crates = |count| (0..count).map(|n| format!("a{n} v1.0.0\na{n} v1.0.0 (*)\n\n")).collect::<String>();
        assert!(!is_heavy(&crates(MAX_CORE_CRATES - 1)));
        assert!([&*crates(MAX_CORE_CRATES), "prost v0.14.0", "ash v0.38.0"].into_iter().all(is_heavy));
    }

    #[test]
    fn gpu_crates_are_found_by_family() {
        assert_eq!(gpu_crate("half v2.0.0\ncubecl-core v0.11.3\n"), Some("cubecl-core"));
        assert_eq!(gpu_crate("hashbrown v0.15.0\nashes v1.0.0\n"), None);
    }
}
