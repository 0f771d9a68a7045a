//! Sequences and optionals. They exist only during import, except that a sequence whose length is not known by then is a
//! [`List`].

use std::rc::Rc;

use ferrule_graph::limits::MAX_UNROLLED_ITERATIONS;
use ferrule_graph::{DType, Result, Size, Var};

use super::slicing::split_into;
use super::{Operator, one, values};
use crate::error::{ensure, invalid};
use crate::lower::{Call, List, Sizes, Value};

pub(super) const OPERATORS: &[Operator] = &[
    values("SequenceEmpty", |c| {
        c.ignore(&["dtype"]);
        sequence(Vec::new())
    }),
    values("SequenceConstruct", |c| sequence(c.values().iter().flatten().cloned().collect())),
    values("SequenceInsert", insert),
    values("SequenceErase", erase),
    values("SequenceAt", at),
    values("SequenceLength", length),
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

fn items<'g>(c: &Call<'_, 'g>, index: usize) -> Result<Rc<[Value<'g>]>> {
    ensure!(c.value(index)?.is_sequence(), "input {index} must be a sequence");
    c.value(index)?.items(c.g)
}

fn at<'g>(c: &Call<'_, 'g>) -> Result<Vec<Value<'g>>> {
    let is_computed = c.value(1)?.as_sizes().is_none() || matches!(c.value(0)?, Value::List(_));
    if is_computed && let Ok(Some(list)) = c.value(0)?.list(c.g) {
        return Ok(vec![list.item(c.scalar(1)?)?.into()]);
    }
    let items = items(c, 0)?;
    Ok(vec![items[position(c, 1, items.len(), 0)?].clone()])
}

fn length<'g>(c: &Call<'_, 'g>) -> Result<Vec<Value<'g>>> {
    let count = if let Value::List(list) = c.value(0)? { list.count()? } else { items(c, 0)?.len().into() };
    Ok(vec![Sizes::new(DType::I64, [0usize; 0], vec![count]).into_value(c.g)?])
}

/// The position that input `index` gives among `len` items and `spare` more places after them; by default the last.
fn position(c: &Call<'_, '_>, index: usize, len: usize, spare: i64) -> Result<usize> {
    let len = len as i64;
    let position = if c.has(index) { c.fixed_int(index)? } else { len + spare - 1 };
    ensure!((-len..len + spare).contains(&position), "a sequence of {len} has no position {position}");
    Ok(if position < 0 { position + len } else { position } as usize)
}

fn insert<'g>(c: &Call<'_, 'g>) -> Result<Vec<Value<'g>>> {
    if let Value::List(list) = c.value(0)?
        && (!c.has(2) || c.g.assume_equal(c.size(2)?, list.count()?))
    {
        return Ok(vec![list.extended(&[c.input(1)?])?.into()]);
    }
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
    let keeps_axis = c.flag("keepdims", true)? || c.has(1);
    let known = |count: &Size| c.g.simplify(count).known().filter(|&count| count <= MAX_UNROLLED_ITERATIONS);
    let lens = if let Some(lens) = c.optional(1)?.filter(|lens| lens.rank() > 0) {
        let count = Size::product(&lens.shape());
        if known(&count).is_none_or(|count| !lens.is_constant() && count > Sizes::MAX_ELEMENTS as i64) {
            return Ok(vec![List::split(x, x.axis(axis)?, lens.cast(DType::I64)?.reshape([count])?, None)?.into()]);
        }
        c.sizes(1)?
    } else {
        let size = x.size(axis)?;
        let len = if c.has(1) { c.size(1)? } else { Size::ONE };
        ensure!(c.g.assume_at_most(1, &len), "the parts' length must be positive");
        let count = size.div_ceil(&len);
        let Some(parts) = known(&count) else {
            if !keeps_axis {
                return Ok(vec![List::unstack(x, x.axis(axis)?)?.into()]);
            }
            let lens = (c.g.size(size)? - (c.g.iota(count)? * len.clone()))?.minimum(len.clone())?;
            return Ok(vec![List::split(x, x.axis(axis)?, lens, Some(len).filter(|len| *len == 1))?.into()]);
        };
        (1..=parts).map(|part| if part < parts { len.clone() } else { &size - &len * (parts - 1) }).collect()
    };
    let item = |part: Var<'g>| Ok(if keeps_axis { part } else { part.squeeze(&[axis])? }.into());
    sequence(split_into(x, axis, &lens)?.into_iter().map(item).collect::<Result<_>>()?)
}

fn concat_from_sequence<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let axis = c.required_int("axis")?;
    let is_new = c.flag("new_axis", false)?;
    if let Value::List(list) = c.value(0)? {
        return if is_new { list.stack(axis) } else { list.concat(axis) };
    }
    let parts = items(c, 0)?.iter().map(|item| item.var(c.g)).collect::<Result<Vec<_>>>()?;
    if is_new { c.g.stack(&parts, axis) } else { c.g.concat(&parts, axis) }
}

fn sequence_map<'g>(c: &Call<'_, 'g>) -> Result<Vec<Value<'g>>> {
    let body = c.graph("body")?;
    let len = items(c, 0)?.len();
    let mut results = vec![Vec::new(); body.outputs.len()];
    let mut inputs = Vec::new();
    for index in 0..c.values().len() {
        let value = c.value(index)?;
        inputs.push(if value.is_sequence() { Value::Sequence(value.items(c.g)?) } else { value.clone() });
    }
    for position in 0..len {
        let argument = |index: usize| match &inputs[index] {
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
