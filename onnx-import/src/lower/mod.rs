//! Lowering a document to a graph: inputs become symbols, and each node is handed to its operator.

mod call;
mod inputs;
mod overrides;
mod scope;
mod value;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use ferrule_graph::{Builder, Example, Graph, Port, Result};

pub(crate) use call::Call;
pub(crate) use overrides::{FreedAxes, Overrides};
pub(crate) use value::{Sizes, Value};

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
        let value = Value::Tensor(self.g.constant(stored.tensor()?));
        self.constants.borrow_mut().insert(stored, value.clone());
        Ok(value)
    }
}

/// The variant of the model that gives `outputs` and holds for `example`, or the most general one.
pub(crate) fn graph(
    document: &Document,
    freed: &FreedAxes,
    outputs: &[Port],
    example: Option<&Example>,
) -> Result<Graph> {
    let g = example.map_or_else(Builder::new, Builder::for_example);
    let overrides = Overrides::new(&g, &document.main, freed);
    let ports: Vec<Port> = document.main.inputs.iter().map(|input| input.port.clone()).collect();
    let inputs = inputs::declare(&g, &document.main, &ports, &overrides, example)?;
    let context = Context {
        g: &g,
        document,
        overrides,
        has_example: example.is_some(),
        lowered: Cell::new(0),
        constants: RefCell::default(),
    };
    let names: Vec<&str> = outputs.iter().map(|port| port.name.as_str()).collect();
    for (port, result) in outputs.iter().zip(Scope::main(&context).run_for(inputs, &names)?) {
        match result {
            Value::Nothing => {}
            Value::Sequence(items) => {
                items.iter().enumerate().try_for_each(|(index, item)| g.output(&port.item(index), item.var(&g)?))?;
            }
            tensor => g.output(&port.name, tensor.var(&g)?)?,
        }
    }
    Ok(g.finish())
}
