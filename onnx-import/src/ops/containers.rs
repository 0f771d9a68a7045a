//! Sequences and optionals, which exist only during import.

use ferrule_graph::{DType, Result, Size, Var};

use super::control::{stack, steps};
use super::slicing::split_into;
use super::{Operator, one, values};
use crate::error::{ensure, invalid};
use crate::lower::{Call, Value};

pub(super) const OPERATORS: &[Operator] = &[
    values("SequenceEmpty", |c| {
        c.ignore(&["dtype"]);
        sequence(Vec::new())
    }),
    values("SequenceConstruct", |c| sequence(c.values().iter().flatten().cloned().collect())),
    values("SequenceInsert", insert),
    values("SequenceErase", erase),
    values("SequenceAt", |c| Ok(vec![items(c, 0)?[position(c, 1, items(c, 0)?.len(), 0)?].clone()])),
    one("SequenceLength", |c| c.g.size(items(c, 0)?.len())),
    values("SplitToSequence", split_to_sequence),
    one("ConcatFromSequence", concat_from_sequence),
    values("SequenceMap", sequence_map),
    values("Optional", |c| {
        c.ignore(&["type"]);
        Ok(vec![c.value(0).cloned().unwrap_or(Value::EmptyOptional)])
    }),
    one("OptionalHasElement", |c| c.g.scalar(DType::Bool, content(c).is_ok())),
    values("OptionalGetElement", |c| Ok(vec![content(c)?])),
];

fn sequence(items: Vec<Value<'_>>) -> Result<Vec<Value<'_>>> {
    Ok(vec![Value::sequence(items)?])
}

fn items<'c, 'g>(c: &'c Call<'_, 'g>, index: usize) -> Result<&'c [Value<'g>]> {
    match c.value(index)? {
        Value::Sequence(items) => Ok(items),
        _ => Err(invalid!("input {index} must be a sequence")),
    }
}

/// The position that input `index` gives among `len` items and `spare` more places after them; by default the last.
fn position(c: &Call<'_, '_>, index: usize, len: usize, spare: i64) -> Result<usize> {
    let len = len as i64;
    let position = if c.has(index) { c.fixed_int(index)? } else { len + spare - 1 };
    ensure!((-len..len + spare).contains(&position), "a sequence of {len} has no position {position}");
    Ok(if position < 0 { position + len } else { position } as usize)
}

fn insert<'g>(c: &Call<'_, 'g>) -> Result<Vec<Value<'g>>> {
    let mut items = items(c, 0)?.to_vec();
    items.insert(position(c, 2, items.len(), 1)?, c.value(1)?.clone());
    sequence(items)
}

fn erase<'g>(c: &Call<'_, 'g>) -> Result<Vec<Value<'g>>> {
    let mut items = items(c, 0)?.to_vec();
    items.remove(position(c, 1, items.len(), 0)?);
    sequence(items)
}

fn split_to_sequence<'g>(c: &Call<'_, 'g>) -> Result<Vec<Value<'g>>> {
    let x = c.input(0)?;
    let axis = c.int("axis", 0)?;
    let lens = if c.optional(1)?.is_some_and(|lens| lens.rank() > 0) {
        c.sizes(1)?
    } else {
        let size = x.size(axis)?;
        let len = if c.has(1) { c.size(1)? } else { Size::ONE };
        ensure!(c.g.assume_at_most(1, &len), "the parts' length must be positive");
        let parts = steps(c.g, &size.div_ceil(&len))?;
        (1..=parts).map(|part| if part < parts { len.clone() } else { &size - &len * (parts - 1) }).collect()
    };
    let keeps_axis = c.flag("keepdims", true)? || c.has(1);
    let item = |part: Var<'g>| Ok(if keeps_axis { part } else { part.squeeze(&[axis])? }.into());
    sequence(split_into(x, axis, &lens)?.into_iter().map(item).collect::<Result<_>>()?)
}

fn concat_from_sequence<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let parts = items(c, 0)?.iter().map(|item| item.var(c.g)).collect::<Result<Vec<_>>>()?;
    let axis = c.required_int("axis")?;
    if c.flag("new_axis", false)? { stack(c.g, &parts, axis) } else { c.g.concat(&parts, axis) }
}

fn sequence_map<'g>(c: &Call<'_, 'g>) -> Result<Vec<Value<'g>>> {
    let body = c.graph("body")?;
    let len = items(c, 0)?.len();
    let mut results = vec![Vec::new(); body.outputs.len()];
    for position in 0..len {
        let argument = |index: usize| match c.value(index)? {
            Value::Sequence(items) if items.len() == len => Ok(items[position].clone()),
            Value::Sequence(_) => Err(invalid!("the sequences differ in length")),
            shared => Ok(shared.clone()),
        };
        let outputs = c.run(body, (0..c.values().len()).map(argument).collect::<Result<_>>()?)?;
        for (items, item) in results.iter_mut().zip(outputs) {
            items.push(item);
        }
    }
    results.into_iter().map(Value::sequence).collect()
}

fn content<'g>(c: &Call<'_, 'g>) -> Result<Value<'g>> {
    let present = c.value(0).ok().filter(|value| !matches!(value, Value::EmptyOptional));
    present.cloned().ok_or_else(|| c.or_needs_example(invalid!("the optional is empty")))
}
