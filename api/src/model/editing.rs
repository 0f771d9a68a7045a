//! Writing a model as ONNX, and what only an ONNX model can do: take custom operators and new weights.

use std::path::Path;

use super::{Format, Model};
use crate::graph::{self, Var};
use crate::onnx_export::Export;
use crate::{Error, Module, Result, Tensor, onnx, onnx_error};

impl From<onnx::Model> for Model {
    fn from(onnx: onnx::Model) -> Self {
        let summary = onnx.summary().clone();
        let files = onnx.files().map(Into::into).collect();
        Self { files, ..Self::new(Format::Onnx(onnx), summary) }
    }
}

impl Model {
    /// Registers `lower` to build each ONNX node of an operator. The name starts with its domain: `org.example.Mish`.
    /// It may call any method of the builder, and [`apply`](graph::Builder::apply) an [`Operator`](graph::Operator).
    pub fn register(
        &mut self,
        operator: &str,
        lower: impl for<'g> Fn(&onnx::Node<'_, 'g>) -> graph::Result<Vec<Var<'g>>> + Send + Sync + 'static,
    ) -> Result<()> {
        let mut onnx = self.onnx()?.clone();
        onnx.register(operator, lower);
        self.summary = onnx.summary().clone();
        *self.format_mut() = Format::Onnx(onnx);
        Ok(())
    }

    /// Gives initialisers of an ONNX model new values, such as trained ones. An error changes nothing.
    pub fn set_weights(&mut self, weights: &[(String, Tensor)]) -> Result<()> {
        let mut onnx = self.onnx()?.clone();
        onnx.set_weights(weights).map_err(onnx_error)?;
        *self.format_mut() = Format::Onnx(onnx);
        Ok(())
    }

    /// Writes the ONNX file that the model came from, with its current weights and outputs. See [`onnx::Model::save`].
    pub fn save_onnx(&self, path: impl AsRef<Path>) -> Result<()> {
        self.onnx()?.save(path).map_err(onnx_error)
    }

    /// Writes any model as ONNX, from its graph: a module, or a graph that was built in code. Weights of more than 2 GiB go
    /// to a second file, whose name has `.data` appended. [`onnx_export`](crate::onnx_export) has the details.
    ///
    /// ```
    /// use ferrule_api::graph::Builder;
    /// use ferrule_api::{DType, Model};
    ///
    /// # let folder = tempfile::tempdir().unwrap();
    /// # let path = folder.path().join("square.onnx");
    /// let g = Builder::new();
    /// let x = g.input("x", DType::F32, [g.symbol("n")])?;
    /// g.output("y", (x * x)?)?;
    /// Model::from_graph(g.finish())?.export_onnx(&path)?;
    /// assert!(!Model::load(&path)?.is_module());
    /// # Ok::<(), ferrule_api::Error>(())
    /// ```
    pub fn export_onnx(&self, path: impl AsRef<Path>) -> Result<()> {
        let export = Export::new(&self.to_module()?.function(Module::MAIN)?)?;
        for file in export.files(&path) {
            self.check_output(file)?;
        }
        Ok(export.save(path)?)
    }

    /// The ONNX model that this is. A module is none.
    pub fn onnx(&self) -> Result<&onnx::Model> {
        match &self.format {
            Format::Onnx(onnx) => Ok(onnx),
            Format::Module(_) => {
                Err(Error::Input("that needs an ONNX model: a module has no names for operators and weights".into()))
            }
        }
    }
}
