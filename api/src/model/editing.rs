//! What only an ONNX model can do: take custom operators and new weights, and be written as ONNX again.

use std::path::Path;

use super::{Format, Model};
use crate::graph::{self, Var};
use crate::{Error, Result, Tensor, onnx, onnx_error};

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

    pub(crate) fn onnx(&self) -> Result<&onnx::Model> {
        match &self.format {
            Format::Onnx(onnx) => Ok(onnx),
            Format::Module(_) => {
                Err(Error::Input("that needs an ONNX model: a module has no names for operators and weights".into()))
            }
        }
    }
}
