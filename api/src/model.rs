//! A model by its path or its name on the hub.

use std::path::{Path, PathBuf};

use ferrule_onnx_import::{self as onnx, Summary};

use crate::graph::{self, Example, Graph, Signature, Source};
use crate::{HUB_PREFIX, Options, Result, Session};

/// A model that has been read but not compiled. Clones share the weights, which stay in the mapped file.
///
/// Loading checks the file, but not whether ferrule can run it, so that any model can be inspected.
#[derive(Clone, Debug)]
pub struct Model {
    onnx: onnx::Model,
    path: PathBuf,
}

impl Model {
    /// Reads an `.onnx` file or, with the feature `hub`, downloads `hf:OWNER/REPO[@REVISION][/FILE]` first.
    pub fn load(name: impl AsRef<Path>) -> Result<Self> {
        let path = match name.as_ref().to_str().filter(|name| name.starts_with(HUB_PREFIX)) {
            #[cfg(feature = "hub")]
            Some(name) => crate::hub::download(name, |_| ())?,
            #[cfg(not(feature = "hub"))]
            Some(name) => {
                let reason = "ferrule-api was built without its feature `hub`".into();
                return Err(crate::Error::Hub { name: name.into(), reason });
            }
            None => name.as_ref().into(),
        };
        Ok(Self { onnx: onnx::Model::open(&path)?, path })
    }

    /// What the file holds, and what ferrule lacks for it.
    pub fn summary(&self) -> &Summary {
        self.onnx.summary()
    }

    /// The size of the model's file and its external data.
    pub fn file_bytes(&self) -> u64 {
        let external = self.summary().external_files.iter().map(|name| self.path.with_file_name(name));
        external.chain([self.path.clone()]).filter_map(|path| Some(path.metadata().ok()?.len())).sum()
    }

    /// Lets `input` have `shape`, even though the model declares other sizes. Call it for each shape that is to run.
    ///
    /// Constants that stand for such a size follow it. Where they cannot, compiling or running fails and names the node.
    pub fn override_shape(&mut self, input: &str, shape: &[usize]) -> Result<()> {
        Ok(self.onnx.override_shape(input, shape)?)
    }

    /// Makes the named values the outputs. Each may be any value of the main graph; what none needs is not computed.
    pub fn select_outputs(&mut self, names: &[impl AsRef<str>]) -> Result<()> {
        Ok(self.onnx.select_outputs(&names.iter().map(AsRef::as_ref).collect::<Vec<_>>())?)
    }

    /// Compiles the model for the named devices, as [`backends`](crate::backends) reads them, with default options.
    /// For other choices, pass the model to [`Session::new`].
    pub fn session(&self, devices: &str) -> Result<Session> {
        Ok(Session::new(self.clone(), crate::backends(devices, None)?, Options::default())?)
    }
}

impl Source for Model {
    fn signature(&self) -> Signature {
        self.onnx.signature()
    }

    fn graph(&self, example: Option<&Example>) -> graph::Result<Graph> {
        self.onnx.graph(example)
    }
}
