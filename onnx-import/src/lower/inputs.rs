//! Declaring the inputs, with a symbol for each free size.

use std::collections::HashMap;

use ferrule_graph::{Builder, Dim, Error, Example, Port, Result, Size, Tensor};

use super::{Overrides, Value};
use crate::error::{ensure, invalid};
use crate::file::Body;

/// The value of each input, or `None` where the model's own default holds.
pub(super) fn declare<'g>(
    g: &'g Builder,
    main: &Body,
    overrides: &Overrides,
    example: Option<&Example>,
) -> Result<Vec<Option<Value<'g>>>> {
    let is_unknown = |name: &&String| main.inputs.iter().all(|input| input.port.name != **name);
    if let Some(name) = example.and_then(|example| example.keys().find(is_unknown)) {
        return Err(invalid!("the model has no input {name:?}"));
    }
    let mut symbols = Symbols { g, overrides, labelled: HashMap::new() };
    let mut declare = |port: &Port| {
        let given = example.and_then(|example| example.get(&port.name));
        if given.is_none() && port.optional {
            return Ok((!main.weights.contains_key(&port.name)).then_some(Value::Nothing));
        }
        ensure!(given.is_some() || example.is_none(), "input {:?} is missing", port.name);
        let dtype = port.dtype.or(given.map(Tensor::dtype)).ok_or(Error::NeedsExample)?;
        Ok(Some(g.input(&port.name, dtype, symbols.shape(port, given)?)?.into()))
    };
    main.inputs.iter().map(|input| declare(&input.port)).collect()
}

struct Symbols<'a> {
    g: &'a Builder,
    overrides: &'a Overrides,
    /// By label and by the size in the example, since a label is no promise that sizes are equal.
    labelled: HashMap<(String, Option<usize>), Size>,
}

impl Symbols<'_> {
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
