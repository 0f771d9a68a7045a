//! Reading and replacing a model's weights, and saving the model, as fine-tuning needs.

use std::cell::LazyCell;
use std::collections::HashSet;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ferrule_graph::tensor_core::replace_file;
use ferrule_graph::{Dim, Port, Source, Tensor};

use crate::file::{self, ALIGNMENT, Declared, Patch, StoredTensor};
use crate::{Error, Model, Result};

/// Operators whose float inputs from some position on are settings or statistics, and nothing to learn.
const NON_LEARNABLE_INPUTS: &[(&str, usize)] = &[
    ("BatchNormalization", 3),
    ("Clip", 1),
    ("DequantizeLinear", 1),
    ("Dropout", 1),
    ("NonMaxSuppression", 2),
    ("OneHot", 1),
    ("Pad", 1),
    ("Pow", 1),
    ("QuantizeLinear", 1),
    ("Range", 0),
    ("Resize", 1),
    ("RotaryEmbedding", 1),
    ("Upsample", 1),
    ("com.microsoft.GroupQueryAttention", 7),
    ("com.microsoft.MatMulNBits", 1),
    ("com.microsoft.RotaryEmbedding", 1),
];

impl Model {
    /// The initialisers of the main graph that can be learnt, in the order of their first use: floats with at least one
    /// axis that are no setting of an operator, as the scales of a `Resize` and the statistics of a batch norm are.
    ///
    /// Some exporters write weights as `Constant` nodes. In a model without such initialisers, those with more than one
    /// element count instead.
    pub fn weights(&self) -> Result<Vec<(String, Tensor)>> {
        let detach = |(name, tensor): (String, Tensor)| Ok((name, tensor.detached()?));
        let weights = self.document.reading(|| self.learnable().into_iter().map(detach).collect());
        weights.map_err(|cause| Error::in_file(None, cause))
    }

    fn learnable(&self) -> Vec<(String, Tensor)> {
        let main = &self.document.main;
        let settings = main.nodes.iter().flat_map(|node| {
            let first = NON_LEARNABLE_INPUTS
                .iter()
                .find(|(operator, _)| *operator == node.callee)
                .map_or(usize::MAX, |own| own.1);
            node.inputs.iter().skip(first)
        });
        let mut seen: HashSet<&String> = settings.collect();
        let read: Vec<_> = main.nodes.iter().flat_map(|node| node.reads()).filter(|name| seen.insert(name)).collect();
        let learnable = |name: &String, stored: &StoredTensor| {
            let tensor = stored.tensor().ok()?;
            let is_float = tensor.dtype().is_float() && !tensor.dtype().is_storage();
            (is_float && tensor.shape().rank() > 0).then(|| (name.clone(), tensor))
        };
        let initializers: Vec<_> = read.iter().filter_map(|&name| learnable(name, main.weights.get(name)?)).collect();
        if !initializers.is_empty() {
            return initializers;
        }
        let constants = read.iter().filter_map(|&name| learnable(name, main.stored(name)?));
        constants.filter(|(_, tensor)| tensor.len() > 1).collect()
    }

    /// Makes initialisers required inputs of the same names.
    pub fn expose_weights<'a>(&mut self, names: impl IntoIterator<Item = &'a str>) -> Result<()> {
        for name in names {
            let tensor = self.initializer(name)?;
            let port =
                Port::new(name, Some(tensor.dtype()), Some(tensor.shape().iter().copied().map(Dim::Fixed).collect()));
            let main = &mut Arc::make_mut(&mut self.document).main;
            main.remove_stored(name);
            main.inputs.retain(|input| input.port.name != name);
            main.inputs.push(Declared { port, unsupported_type: None });
        }
        Ok(())
    }

    /// Gives initialisers new values of the same shapes, which are converted to their types. An error changes nothing.
    pub fn set_weights(&mut self, weights: &[(String, Tensor)]) -> Result<()> {
        let fitted = |(name, new): &(String, Tensor)| {
            let old = self.initializer(name)?;
            let refuse = |reason| Error::Weight { name: name.clone(), reason };
            if old.shape() != new.shape() || old.dtype().is_float() != new.dtype().is_float() {
                return Err(refuse(format!(
                    "it is {} {}, not {} {}",
                    old.dtype(),
                    old.shape(),
                    new.dtype(),
                    new.shape()
                )));
            }
            Ok((name.clone(), StoredTensor::Tensor(new.cast(old.dtype()).map_err(|error| refuse(error.to_string()))?)))
        };
        let fitted = weights.iter().map(fitted).collect::<Result<Vec<_>>>()?;
        let document = Arc::make_mut(&mut self.document);
        for (name, stored) in fitted {
            document.edited.insert(name.clone());
            document.main.set_stored(name, stored);
        }
        Ok(())
    }

    /// Writes the ONNX file that was read with the present weights, inputs and outputs, replacing any file at `path`
    /// atomically. All else in it stays as it was, except that external weights move into it, so it must stay under
    /// ONNX's limit of 2 GiB. A model with a shape override is refused, since its constants would still hold the old
    /// sizes.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.save_patched(path.as_ref(), &Patch::default())
    }

    pub(crate) fn save_patched(&self, path: &Path, patch: &Patch) -> Result<()> {
        let refuse = |reason: String| Error::Broken { path: Some(path.into()), reason };
        if let Some((input, _)) = self.freed.iter().next() {
            let reason = "an ONNX file cannot hold it; save the model as a module".into();
            return Err(Error::Override { input: input.clone(), reason });
        }
        let rewritten = self.document.reading(|| file::rewrite(&self.document, &self.typed_outputs(), patch));
        let (bytes, external) = rewritten.map_err(|cause| Error::in_file(Some(path), cause))?;
        let data = patch.data_file.as_ref().filter(|_| !external.is_empty()).map(|name| path.with_file_name(name));
        for target in data.iter().map(PathBuf::as_path).chain([path]).filter_map(|file| file.canonicalize().ok()) {
            if self.document.files.iter().skip(1).any(|(own, _)| *own == target) {
                return Err(refuse("it holds the weights of this very model; choose another name".into()));
            }
        }
        if let Some(data) = data {
            let written = replace_file(&data, |out| {
                for tensor in &external {
                    let len = tensor.bytes().len();
                    out.write_all(tensor.bytes())?;
                    out.write_all(&[0; ALIGNMENT][..len.next_multiple_of(ALIGNMENT) - len])?;
                }
                Ok(Tensor::check_all_unchanged(&external)?)
            });
            written.map_err(|error| refuse(error.to_string()))?;
        }
        replace_file(path, |out| Ok(out.write_all(&bytes)?)).map_err(|error| refuse(file::without_path(error)))
    }

    /// The outputs. An inner value declares no type, so it gets the one that it has in the graph, if there is a graph.
    fn typed_outputs(&self) -> Vec<Port> {
        let computed = LazyCell::new(|| self.graph(None).map(|graph| graph.signature().outputs).unwrap_or_default());
        let typed = |port: &Port| {
            if port.dtype.is_some() {
                return port.clone();
            }
            computed.iter().find(|own| own.name == port.name).unwrap_or(port).clone()
        };
        self.outputs.iter().map(typed).collect()
    }

    /// Whether the main graph has an initialiser called `name`.
    pub fn has_weight(&self, name: &str) -> bool {
        self.document.main.stored(name).is_some()
    }

    fn initializer(&self, name: &str) -> Result<Tensor> {
        let refuse = |reason: String| Error::Weight { name: name.into(), reason };
        let stored =
            self.document.main.stored(name).ok_or_else(|| refuse("the model has no such initialiser".into()))?;
        stored.tensor().map_err(|error| refuse(error.to_string()))
    }
}
