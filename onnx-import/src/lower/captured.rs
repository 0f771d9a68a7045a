//! How the values that a subgraph reads from the graphs around it get there.

use ferrule_graph::{Builder, DType, Result, Size, Tensor, Var};

use super::list::ListType;
use super::{Sizes, Value};

/// A value from the graphs around a subgraph.
#[derive(Clone)]
pub(super) enum Captured {
    /// Held inside, so that a backend can pack it.
    Constant(Tensor),
    /// The next input.
    Tensor,
    ScalarOrVector,
    /// Sizes. Their symbolic elements are passed as the later axes of the next input, an empty tensor.
    Sizes(Sizes),
    /// The next three inputs: its elements, its table and its starts. An empty sequence has no type, and takes none.
    List(Option<ListType>),
    EmptyOptional,
}

impl Captured {
    /// Adds to `arguments` what must be handed over in each call.
    pub(super) fn new<'g>(g: &'g Builder, value: &Value<'g>, arguments: &mut Vec<Var<'g>>) -> Result<Self> {
        let is_a_shape = |sizes: &Sizes| sizes.symbolic().all(|size| *size.bounds().start() >= 0);
        match value {
            Value::EmptyOptional => return Ok(Self::EmptyOptional),
            Value::ScalarOrVector(var) => {
                arguments.push(*var);
                return Ok(Self::ScalarOrVector);
            }
            Value::Sequence(_) | Value::List(_) => {
                let Some(list) = value.list(g)? else { return Ok(Self::List(None)) };
                arguments.extend([list.elements, list.table, list.starts()?]);
                return Ok(Self::List(Some(list.ty())));
            }
            Value::Sizes(sizes) if is_a_shape(sizes) => {
                arguments.push(g.full(DType::Bool, [&Size::ZERO].into_iter().chain(sizes.symbolic()), false)?);
                return Ok(Self::Sizes(Sizes::clone(sizes)));
            }
            _ => {}
        }
        let var = value.var(g)?;
        if var.is_constant() {
            return var.fix_value().map(Self::Constant);
        }
        arguments.push(var);
        Ok(Self::Tensor)
    }

    /// Takes what it needs off the end of `inputs`.
    pub(super) fn value<'g>(&self, g: &'g Builder, inputs: &mut Vec<Var<'g>>) -> Result<Value<'g>> {
        match self {
            Self::EmptyOptional => Ok(Value::EmptyOptional),
            Self::Constant(tensor) => Ok(g.constant(tensor.clone()).into()),
            Self::Tensor => Ok(inputs.remove(inputs.len() - 1).into()),
            Self::ScalarOrVector => Ok(Value::ScalarOrVector(inputs.remove(inputs.len() - 1))),
            Self::List(None) => Value::sequence(Vec::new()),
            Self::List(Some(ty)) => {
                let parts = inputs.split_off(inputs.len() - 3);
                Ok(ty.list(parts[0], parts[1], Some(parts[2])).into())
            }
            Self::Sizes(outer) => {
                let mut sizes = outer.clone();
                let carrier = inputs.remove(inputs.len() - 1).shape();
                let symbolic = sizes.elements.iter_mut().filter(|size| size.known().is_none());
                for (size, inner) in symbolic.zip(&carrier[1..]) {
                    *size = inner.clone();
                }
                sizes.into_value(g)
            }
        }
    }
}
