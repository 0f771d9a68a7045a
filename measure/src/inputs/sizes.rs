//! Default sizes for a model's dynamic axes.

use std::collections::BTreeMap;

use ferrule_runtime::graph::{DType, Dim, Port, Shape};
use ferrule_runtime::{Error, Result};

const IMAGE_SIDE: usize = 224;
const SEQUENCE_LENGTH: usize = 128;

/// Sizes that agree with the shapes that are known.
pub(super) struct DynamicSizes<'a> {
    labelled: BTreeMap<&'a str, usize>,
    batch: usize,
    /// The number of new tokens.
    pub(super) sequence: usize,
    /// The number of tokens in a decoder's KV cache.
    pub(super) past: usize,
}

impl<'a> DynamicSizes<'a> {
    pub(super) fn new(ports: &'a [Port], known: &BTreeMap<String, Shape>) -> Self {
        let known = ports.iter().filter_map(|port| Some((port, port.shape.as_ref()?, known.get(&*port.name)?)));
        let mut sizes = Self { labelled: BTreeMap::new(), batch: 1, sequence: SEQUENCE_LENGTH, past: 0 };
        for (port, declared, shape) in known.rev() {
            for (axis, (dim, &size)) in declared.iter().zip(shape).enumerate() {
                let Dim::Free(label) = dim else { continue };
                sizes.labelled.insert(label, size);
                match axis {
                    0 if shape.rank() > 1 => sizes.batch = size,
                    _ if is_past(label) => sizes.past = size,
                    1 if port.dtype.is_some_and(DType::is_integer) => sizes.sequence = size,
                    _ => {}
                }
            }
        }
        sizes.labelled.remove("");
        sizes
    }

    pub(super) fn shape(&self, port: &Port) -> Result<Shape> {
        let Some(declared) = &port.shape else {
            return Err(Error::Input(format!(
                "the model does not declare the shape of input {:?}: give one",
                port.name
            )));
        };
        let size = |(axis, dim): (usize, &Dim)| match dim {
            Dim::Fixed(size) => *size,
            Dim::Free(label) => match (axis, declared.rank()) {
                _ if self.labelled.contains_key(&**label) => self.labelled[&**label],
                (0, _) => self.batch,
                _ if is_past(label) => self.past,
                _ if port.name.contains("mask") => self.past.saturating_add(self.sequence),
                (1, 4) => 3,
                (_, 4) if !label.contains("seq") => IMAGE_SIDE,
                _ => self.sequence,
            },
        };
        Ok(declared.iter().enumerate().map(size).collect())
    }
}

/// Exporters label a KV cache's length `past_sequence_length`, and the mask's `past_sequence_length + 1`.
fn is_past(label: &str) -> bool {
    label.starts_with("past") && !label.contains('+')
}
