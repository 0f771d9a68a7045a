//! Lowering a document to a graph: inputs become symbols, and each node is handed to its operator.

mod call;
mod inputs;
mod overrides;
mod scope;
mod value;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use ferrule_graph::{Builder, Example, Graph, Result};

pub(crate) use call::Call;
pub(crate) use overrides::{FreedAxes, Overrides};
pub(crate) use value::{Sizes, Value, quotient};

use crate::file::{Document, Stored};
use scope::Scope;

/// What all nodes of one lowering share.
struct Context<'g> {
    g: &'g Builder,
    document: &'g Document,
    overrides: Overrides,
    has_example: bool,
    /// The number of nodes so far, each counted as often as a loop or a function repeats it.
    lowered: Cell<usize>,
    /// By address, so that a weight is one node however often it is read.
    constants: RefCell<HashMap<*const Stored, Value<'g>>>,
}

impl<'g> Context<'g> {
    fn constant(&self, stored: &'g Stored) -> Result<Value<'g>> {
        if let Some(value) = self.constants.borrow().get(&std::ptr::from_ref(stored)) {
            return Ok(value.clone());
        }
        let value = match stored {
            Stored::Narrow(narrow) => Value::Narrow(self.g.constant(narrow.widened()?), narrow.name()),
            _ => Value::Tensor(self.g.constant(stored.tensor()?)),
        };
        self.constants.borrow_mut().insert(stored, value.clone());
        Ok(value)
    }
}

/// The variant of the model that holds for `example`, or the most general one.
pub(crate) fn graph(document: &Document, freed: &FreedAxes, example: Option<&Example>) -> Result<Graph> {
    let g = example.map_or_else(Builder::new, Builder::for_example);
    let overrides = Overrides::new(&g, &document.main, freed);
    let inputs = inputs::declare(&g, &document.main, &overrides, example)?;
    let context = Context {
        g: &g,
        document,
        overrides,
        has_example: example.is_some(),
        lowered: Cell::new(0),
        constants: RefCell::default(),
    };
    let results = Scope::main(&context).run(inputs)?;
    for (declared, result) in document.main.outputs.iter().zip(results) {
        g.output(&declared.port.name, result.var(&g)?)?;
    }
    Ok(g.finish())
}
