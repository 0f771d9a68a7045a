//! Where the bytes of tensors lie: in the model's own file, in files beside it, or with the caller.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Component, Path, PathBuf};

use bytes::Bytes;
use ferrule_graph::tensor_core::{self, MappedFile};
use ferrule_graph::{DType, Result, Shape, Tensor};

use super::proto;
use crate::error::{ensure, invalid};

/// Where a model's external data is, if not in files beside it. The first field that has a tensor's data counts.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ExternalData {
    /// The values of external initialisers, by their names.
    pub tensors: BTreeMap<String, Tensor>,
    /// The contents of data files, by the locations that the model gives.
    pub files: BTreeMap<String, Bytes>,
    /// The folder that holds the data files.
    pub folder: Option<PathBuf>,
}

/// The key under which a tensor of a definition has its position among the [given](Storage::given) ones.
pub(super) const POSITION: &str = "position";

/// The files behind one model. By default there are none.
#[derive(Default)]
pub(super) struct Storage {
    model: Option<(PathBuf, MappedFile)>,
    external: BTreeMap<String, (PathBuf, MappedFile)>,
    supplied: ExternalData,
    /// The location of each tensor that has been read from another file, or in its stead from `supplied`.
    locations: BTreeSet<String>,
    /// The tensors of a model that was given as values.
    pub(super) given: Vec<Tensor>,
}

impl Storage {
    pub(super) fn beside(path: &Path, file: &MappedFile) -> Self {
        Self { model: Some((path.into(), file.clone())), ..Self::default() }
    }

    pub(super) fn of_tensors(given: Vec<Tensor>) -> Self {
        Self { given, ..Self::default() }
    }

    /// The given tensor that `entries` refer to, if they do.
    pub(super) fn given_tensor(&self, entries: &[proto::Entry]) -> Option<Tensor> {
        self.given.get(entry(entries, POSITION)?.parse::<usize>().ok()?).cloned()
    }

    pub(super) fn with(self, supplied: ExternalData) -> Self {
        Self { supplied, ..self }
    }

    /// The external files that have been read.
    pub(super) fn locations(&self) -> Vec<String> {
        self.locations.iter().cloned().collect()
    }

    /// The model's own file, then the external ones that have been read.
    pub(super) fn files(&self) -> Vec<(PathBuf, MappedFile)> {
        self.model.iter().chain(self.external.values()).cloned().collect()
    }

    /// A tensor over a part of the model's own bytes.
    pub(super) fn inline(&self, dtype: DType, shape: Shape, bytes: Bytes) -> Result<Tensor> {
        Ok(match &self.model {
            Some((_, file)) => file.tensor(dtype, shape, bytes)?,
            None => Tensor::from_bytes(dtype, shape, bytes)?,
        })
    }

    /// A tensor over the part of another file that `entries` describe.
    pub(super) fn external(
        &mut self,
        name: &str,
        dtype: DType,
        shape: Shape,
        entries: &[proto::Entry],
    ) -> Result<Tensor> {
        let location = entry(entries, "location").ok_or_else(|| invalid!("its external data has no location"))?;
        self.locations.insert(location.into());
        if let Some(given) = self.supplied.tensors.get(name) {
            let fits = given.dtype() == dtype && *given.shape() == shape;
            ensure!(fits, "it is {dtype} {shape}, but {} {} was given for it", given.dtype(), given.shape());
            return Ok(given.clone());
        }
        let number = |key: &str| {
            let parse = |text: &str| text.parse().map_err(|_| invalid!("its external data has the {key} {text:?}"));
            entry(entries, key).map(parse).transpose()
        };
        let start: usize = number("offset")?.unwrap_or(0);
        let len = number("length")?.unwrap_or(Tensor::bytes_needed(dtype, &shape)?);
        let end = start.saturating_add(len);
        let part = |bytes: &Bytes| {
            let size = bytes.len();
            ensure!(end <= size, "its data ends at byte {end} of {location:?}, which is truncated to {size} bytes");
            Ok(bytes.slice(start..end))
        };
        if let Some(content) = self.supplied.files.get(location) {
            return Ok(Tensor::from_bytes(dtype, shape, part(content)?)?);
        }
        let file = self.open(location)?;
        Ok(file.tensor(dtype, shape, part(&file.bytes())?)?)
    }

    fn open(&mut self, location: &str) -> Result<MappedFile> {
        if let Some((_, file)) = self.external.get(location) {
            return Ok(file.clone());
        }
        let model = self.model.as_ref().map(|(path, _)| path.as_path());
        let Some(folder) = self.supplied.folder.as_deref().or(model.and_then(Path::parent)) else {
            return Err(invalid!("its data is in the file {location:?}, so the model must be opened by its path"));
        };
        let path = resolve(folder, model, location)?;
        let file = MappedFile::open(&path).map_err(|error| match error {
            tensor_core::Error::File { reason, .. } => invalid!("cannot read its data file {location:?}: {reason}"),
            other => other.into(),
        })?;
        self.external.insert(location.into(), (path, file.clone()));
        Ok(file)
    }
}

/// The real path of a data file. With links followed, it must lie below `folder`, beside the file that the
/// model is itself a link to, or among the blobs of the Hugging Face cache that holds the model.
fn resolve(folder: &Path, model: Option<&Path>, location: &str) -> Result<PathBuf> {
    check_is_below(location)?;
    let folder = if folder.as_os_str().is_empty() { Path::new(".") } else { folder };
    let resolved =
        |path: &Path| path.canonicalize().map_err(|error| invalid!("cannot read its data file {location:?}: {error}"));
    let real = resolved(&folder.join(location))?;
    let folder = resolved(folder)?;
    let is_beside = model.map(resolved).transpose()?.is_some_and(|model| real.parent() == model.parent());
    let is_inside = real.starts_with(&folder) || is_beside || is_blob(&real, &folder);
    ensure!(is_inside, "its data file {location:?} is a link that leads outside the model's folder");
    Ok(real)
}

/// Whether `folder` lies in `CACHE/REPOSITORY/snapshots`, and `file` in `CACHE/REPOSITORY/blobs` or in the marked store
/// `CACHE/blobs/PREFIX` that all repositories share.
fn is_blob(file: &Path, folder: &Path) -> bool {
    let mut repositories = folder.ancestors().filter(|above| above.ends_with("snapshots")).filter_map(Path::parent);
    repositories.any(|repository| {
        let shared = repository.with_file_name("blobs");
        file.parent() == Some(&repository.join("blobs"))
            || file.ancestors().nth(2) == Some(&shared) && shared.join(".huggingface-shared-blobs").is_file()
    })
}

pub(super) fn check_is_below(location: &str) -> Result<()> {
    let descends =
        Path::new(location).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    ensure!(descends, "the data file {location:?} lies outside the model's folder");
    Ok(())
}

fn entry<'a>(entries: &'a [proto::Entry], key: &str) -> Option<&'a str> {
    entries.iter().find(|entry| entry.key == key).map(|entry| entry.value.as_str())
}

/// Adds the name of every file that a tensor of `model` points to.
pub(super) fn collect_locations(model: &proto::Model, locations: &mut BTreeSet<String>) {
    let mut graphs: Vec<&proto::Graph> = model.graph.iter().collect();
    let mut nodes: Vec<&proto::Node> = model.functions.iter().flat_map(|function| &function.node).collect();
    let mut dense = Vec::new();
    let mut sparse = Vec::new();
    let mut attributes: Vec<_> = model.functions.iter().flat_map(|function| &function.defaults).collect();
    while !graphs.is_empty() || !nodes.is_empty() || !attributes.is_empty() {
        for graph in graphs.drain(..) {
            dense.extend(&graph.initializer);
            sparse.extend(&graph.sparse_initializer);
            nodes.extend(&graph.node);
        }
        for attribute in nodes.drain(..).flat_map(|node| &node.attribute).chain(attributes.drain(..)) {
            dense.extend(attribute.tensor.as_deref());
            sparse.extend(attribute.sparse_tensor.as_deref());
            graphs.extend(attribute.graph.as_deref());
        }
    }
    dense.extend(sparse.iter().flat_map(|sparse| sparse.values.iter().chain(&sparse.indices)));
    let external = dense.into_iter().filter(|tensor| tensor.is_external);
    locations.extend(external.filter_map(|tensor| entry(&tensor.external_data, "location")).map(String::from));
}
