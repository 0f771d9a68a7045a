//! What the compiler makes, written to the folder [`Options::dump`]. `docs/debugging.md` lists the files.
//!
//! A dump never changes a result: what cannot be written is a warning in the log.

use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use ferrule_graph::module::Module;
use ferrule_graph::{Bindings, Dim, Example, Graph, Signature, Source};
use xxhash_rust::xxh3::xxh3_64;

use crate::schedule::fused_subgraphs;
use crate::{Options, Result, graph};

/// For backends: writes a compiled kernel to `kernels/NAME-HASH.EXTENSION`, if a dump is asked for.
pub fn kernel(options: &Options, name: &str, extension: &str, code: &[u8]) {
    beside_kernel(options, name, code, extension, code);
}

/// Writes a file with this `content`, whose name differs from that of the [`kernel`] only in its `extension`.
pub fn beside_kernel(options: &Options, name: &str, code: &[u8], extension: &str, content: &[u8]) {
    let Some(root) = &options.dump else { return };
    let folder = root.join("kernels");
    let path = folder.join(format!("{}-{:016x}.{extension}", file_name(name), xxh3_64(code)));
    or_warn(&path, fs::create_dir_all(folder).and_then(|()| fs::write(&path, content)));
}

/// The folder for one compiled graph.
pub(crate) struct Folder(PathBuf);

impl Folder {
    /// The first `graph-N` that does not exist yet, if a dump is asked for.
    pub(crate) fn create(options: &Options) -> Option<Self> {
        let root = options.dump.as_ref()?;
        let create = || {
            fs::create_dir_all(root)?;
            let attempt = |path: PathBuf| fs::create_dir(&path).map(|()| Self(path));
            let mut attempts = (0..u32::MAX).map(|number| attempt(root.join(format!("graph-{number}"))));
            let is_taken = |error: &io::Error| error.kind() == io::ErrorKind::AlreadyExists;
            attempts.find(|made| !made.as_ref().is_err_and(is_taken)).transpose()
        };
        or_warn(root, create()).flatten()
    }

    /// Writes the graph as it is after pass number `position`.
    pub(crate) fn graph(&self, position: usize, pass: &str, graph: &Graph) {
        let path = self.0.join(format!("{position:02}-{}.txt", file_name(pass)));
        or_warn(&path, fs::write(&path, format!("{graph:#}")));
    }

    /// The graph's part number `position`, to be written once its sizes are known.
    pub(crate) fn part(&self, position: usize, device: &str, graph: &Graph) -> PendingPartition {
        PendingPartition { folder: self.0.join(format!("part-{position}-{}", file_name(device))), graph: graph.clone() }
    }
}

/// What one backend runs of a graph.
pub(crate) struct PendingPartition {
    folder: PathBuf,
    graph: Graph,
}

impl PendingPartition {
    /// Writes each fused kernel as a module, for these sizes.
    pub(crate) fn write(self, sizes: &Bindings) {
        let Self { folder, graph } = self;
        let kernels =
            or_warn(&folder, fs::create_dir_all(&folder)).and_then(|()| or_warn(&folder, fused_subgraphs(&graph)));
        for (step, (info, graph)) in (1..).zip(kernels.unwrap_or_default()) {
            let path = folder.join(format!("{step:03}-{}.ferrule", file_name(&info.name)));
            or_warn(&path, save_kernel(&path, &graph, sizes));
        }
    }
}

fn save_kernel(path: &Path, kernel: &Graph, sizes: &Bindings) -> Result<()> {
    let (graph, _) = kernel.standalone(|symbol| symbol.eval(sizes).is_some());
    let mut signature = graph.signature();
    for (port, (_, node)) in signature.inputs.iter_mut().zip(graph.inputs()) {
        port.shape = Some(sizes.shape(node.shape())?.into_iter().map(Dim::Fixed).collect());
    }
    let mut module = Module::default();
    module.insert(Module::MAIN, FixedSizeGraph { graph, signature });
    Ok(module.save(path)?)
}

/// A graph with symbolic sizes, as it is in its model, that declares the sizes of one call.
struct FixedSizeGraph {
    graph: Graph,
    signature: Signature,
}

impl Source for FixedSizeGraph {
    fn signature(&self) -> Signature {
        self.signature.clone()
    }

    fn graph(&self, example: Option<&Example>) -> graph::Result<Graph> {
        self.graph.graph(example)
    }
}

fn file_name(text: &str) -> String {
    text.chars().take(60).map(|c| if c.is_ascii_alphanumeric() || "+_".contains(c) { c } else { '-' }).collect()
}

fn or_warn<T>(path: &Path, result: Result<T, impl fmt::Display>) -> Option<T> {
    result.inspect_err(|error| log::warn!("cannot write the dump {}: {error}", path.display())).ok()
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_name_cannot_leave_the_folder_or_outgrow_a_file_name() {
        assert_eq!(super::file_name("../a\\b\0\u{1b}é+c"), "---a-b---+c");
        assert_eq!(super::file_name(&"x".repeat(1000)).len(), 60);
    }
}
