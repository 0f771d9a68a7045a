//! Declaring the inputs, with a symbol for each free size.

use std::collections::HashMap;

use ferrule_graph::{Builder, Dim, Error, Example, Port, RandomState, Result, Size, Tensor};

use super::{Overrides, Value};
use crate::error::{ensure, invalid};
use crate::file::Body;

/// The value of each input, or `None` where the `body` has a default that holds.
pub(super) fn declare<'g>(
    g: &'g Builder,
    body: &Body,
    ports: &[Port],
    overrides: &Overrides,
    example: Option<&Example>,
) -> Result<Vec<Option<Value<'g>>>> {
    let mut inputs = Inputs { g, overrides, labelled: HashMap::new(), unread: example.cloned().unwrap_or_default() };
    inputs.unread.remove(RandomState::INPUT);
    let mut declare = |port: &Port| {
        if port.sequence {
            return if example.is_some() { inputs.sequence(port).map(Some) } else { Err(Error::NeedsExample) };
        }
        let given = inputs.unread.remove(&port.name);
        if given.is_none() && port.optional {
            let has_default = body.weights.contains_key(&port.name);
            return Ok(if has_default { None } else { Some(Value::EmptyOptional) });
        }
        ensure!(given.is_some() || example.is_none(), "input {:?} is missing", port.name);
        inputs.tensor(port, given.as_ref()).map(Some)
    };
    let values = ports.iter().map(&mut declare).collect::<Result<_>>()?;
    match inputs.unread.keys().next() {
        Some(name) => Err(invalid!("the model has no input {name:?}")),
        None => Ok(values),
    }
}

struct Inputs<'a, 'g> {
    g: &'g Builder,
    overrides: &'a Overrides,
    /// By label and by the size in the example, since a label is no promise that sizes are equal.
    labelled: HashMap<(String, Option<usize>), Size>,
    /// What is left of the example.
    unread: Example,
}

impl<'g> Inputs<'_, 'g> {
    fn tensor(&mut self, port: &Port, given: Option<&Tensor>) -> Result<Value<'g>> {
        let dtype = port.dtype.or(given.map(Tensor::dtype)).ok_or(Error::NeedsExample)?;
        Ok(self.g.input(&port.name, dtype, self.shape(port, given)?)?.into())
    }

    /// Each item has sizes of its own, whatever is declared.
    fn sequence(&mut self, port: &Port) -> Result<Value<'g>> {
        let mut items = Vec::new();
        while let Some((name, tensor)) = self.unread.remove_entry(&port.item(items.len())) {
            items.push(self.tensor(&Port::new(name, port.dtype, None), Some(&tensor))?);
        }
        Ok(if items.is_empty() && port.optional { Value::EmptyOptional } else { Value::Sequence(items.into()) })
    }

    fn shape(&mut self, port: &Port, given: Option<&Tensor>) -> Result<Vec<Size>> {
        let unlabelled = |tensor: &Tensor| tensor.shape().iter().map(|_| Dim::Free(String::new())).collect();
        let dims = port.shape.clone().or(given.map(unlabelled)).ok_or(Error::NeedsExample)?;
        let size = |(axis, dim): (usize, Dim)| match dim {
            Dim::Fixed(size) => self.overrides.symbol(&port.name, axis).unwrap_or(size.into()),
            Dim::Free(label) if label.is_empty() => self.g.symbol(&format!("{}[{axis}]", port.name)),
            Dim::Free(label) => {
                let actual = given.and_then(|tensor| tensor.shape().get(axis).copied());
                self.labelled.entry((label.clone(), actual)).or_insert_with(|| self.g.symbol(&label)).clone()
            }
        };
        let shape: Vec<Size> = dims.into_iter().enumerate().map(size).collect();
        if let Some(actual) = given.map(Tensor::shape).filter(|actual| actual.rank() == shape.len()) {
            let fits = shape.iter().zip(actual).all(|(size, &actual)| size.known().is_none_or(|n| n == actual as i64));
            ensure!(fits, "input {:?} must be {port}, not {actual}; another size needs a shape override", port.name);
        }
        Ok(shape)
    }
}
