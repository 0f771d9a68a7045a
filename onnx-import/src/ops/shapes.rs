//! Operators that read a shape or rearrange a whole tensor.

use ferrule_graph::{DType, Result, Size, Var, shape};

use super::sizes::Tracking::{Joins, Moves};
use super::{Operator, one, values};
use crate::error::{ensure, invalid, unsupported};
use crate::lower::{Call, Sizes, Value};

pub(super) const OPERATORS: &[Operator] = &[
    values("Identity", |c| Ok(vec![c.value(0)?.clone()])),
    values("Shape", shape_of),
    values("Size", size_of),
    one("Reshape", reshape).tracking(Moves),
    one("Flatten", flatten).tracking(Moves),
    one("Squeeze", squeeze).tracking(Moves),
    one("Unsqueeze", unsqueeze).tracking(Moves),
    values("Transpose", transpose).tracking(Moves),
    one("Expand", expand).tracking(Moves),
    one("Tile", tile).tracking(Moves),
    values("Concat", concat).tracking(Joins),
    one("DepthToSpace", |c| c.input(0)?.depth_to_space(c.count("blocksize", None)?, block_order(c)?)),
    one("SpaceToDepth", |c| c.input(0)?.space_to_depth(c.count("blocksize", None)?, block_order(c)?)),
];

fn shape_of<'g>(c: &Call<'_, 'g>) -> Result<Vec<Value<'g>>> {
    let shape = c.input(0)?.shape();
    let rank = shape.rank() as i64;
    let position = |index: i64| (if index < 0 { index + rank } else { index }).clamp(0, rank) as usize;
    let start = position(c.int("start", 0)?);
    let end = position(c.int("end", rank)?);
    let sizes = shape[start..end.max(start)].to_vec();
    Ok(vec![Sizes::new(DType::I64, [sizes.len()], sizes).into_value(c.g)?])
}

fn size_of<'g>(c: &Call<'_, 'g>) -> Result<Vec<Value<'g>>> {
    Ok(vec![Sizes::new(DType::I64, [], vec![Size::product(&c.input(0)?.shape())]).into_value(c.g)?])
}

fn reshape<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let x = c.input(0)?;
    let mut target = c.list("shape", 1)?.ok_or_else(|| invalid!("the new shape is missing"))?;
    for size in target.iter_mut().filter(|size| *size.bounds().end() <= 0) {
        *size = c.g.fix_size(size)?.into();
    }
    if !c.flag("allowzero", false)? {
        for (size, own) in target.iter_mut().zip(x.shape()) {
            // A size that is a factor of the axis' own is 0 only where that is too.
            if own.div_exact(size).is_none() && !c.g.assume_unequal(&*size, 0) {
                *size = own;
            }
        }
    }
    x.reshape(c.overrides().reshape(&x.shape(), target)?)
}

fn flatten<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let x = c.input(0)?;
    let axis = c.int("axis", 1)?;
    let shape = x.shape();
    let (outer, inner) = shape.split_at(if axis == x.rank() as i64 { x.rank() } else { x.axis(axis)? });
    for axes in [outer, inner] {
        c.overrides().note_merge(axes);
    }
    x.reshape(shape![Size::product(outer), Size::product(inner)])
}

fn squeeze<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let x = c.input(0)?;
    if let Some(axes) = c.axes(1)?.filter(|axes| !axes.is_empty() || c.has(1)) {
        return x.squeeze(&axes);
    }
    let shape = x.shape();
    if shape.iter().any(|size| *size != 1 && c.overrides().declared(size) == 1) {
        return Err(c.overrides().ambiguous("it removes the axes of size 1, and one of those is freed"));
    }
    x.reshape(shape.into_iter().filter(|size| c.g.assume_unequal(size, 1)).collect::<Vec<_>>())
}

fn unsqueeze<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let x = c.input(0)?;
    let axes = c.axes(1)?.ok_or_else(|| invalid!("the axes are missing"))?;
    let rank = (x.rank() + axes.len()) as i64;
    let mut places: Vec<i64> = axes.iter().map(|&axis| if axis < 0 { axis + rank } else { axis }).collect();
    places.sort_unstable();
    let are_valid = places.windows(2).all(|pair| pair[0] != pair[1]) && places.iter().all(|&place| place >= 0);
    ensure!(are_valid, "cannot insert the axes {axes:?} into {}", c.g.display_shape(&x.shape()));
    places.into_iter().try_fold(x, Var::unsqueeze)
}

fn transpose<'g>(c: &Call<'_, 'g>) -> Result<Vec<Value<'g>>> {
    let x = c.quantized(0).map_or_else(|| c.input(0), |quantized| Ok(quantized.codes))?;
    let order: Vec<usize> = match c.ints("perm")? {
        Some(order) => order.iter().map(|&axis| x.axis(axis)).collect::<Result<_>>()?,
        None => (0..x.rank()).rev().collect(),
    };
    Ok(vec![match c.quantized(0) {
        Some(quantized) => quantized.permute(&order)?.into(),
        None => x.permute(&order)?.into(),
    }])
}

fn expand<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let x = c.input(0)?;
    let mut target = c.sizes(1)?;
    for (size, own) in target.iter_mut().rev().zip(x.shape().iter().rev()) {
        *size = c.overrides().follow(size, own);
    }
    x.broadcast_to(c.g.broadcast_shapes(&[x.shape(), target.into()])?)
}

fn tile<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    if c.opset < 6 {
        return Err(unsupported!("the form before opset 6"));
    }
    let x = c.input(0)?;
    let repeats = c.sizes(1)?;
    ensure!(repeats.len() == x.rank(), "cannot repeat {} by {repeats:?}", c.g.display_shape(&x.shape()));
    let mut spaced = Vec::new();
    let mut repeated = Vec::new();
    let mut result = Vec::new();
    for (size, times) in x.shape().into_iter().zip(repeats) {
        result.push(&size * &times);
        if times != 1 {
            spaced.push(Size::ONE);
            repeated.push(times);
        }
        spaced.push(size.clone());
        repeated.push(size);
    }
    x.reshape(spaced)?.broadcast_to(repeated)?.reshape(result)
}

/// A part that was made for a batch of one, such as a class token, repeats for an overridden batch.
fn concat<'g>(c: &Call<'_, 'g>) -> Result<Vec<Value<'g>>> {
    let mut parts = c.inputs()?;
    let axis = c.required_int("axis")?;
    let is_freed_one = |batch: &Size| *batch != 1 && c.overrides().declared(batch) == 1;
    let batch = parts.iter().filter_map(|part| part.size(0).ok()).find(is_freed_one);
    if let Some(batch) = batch
        && parts[0].axis(axis).is_ok_and(|axis| axis > 0)
    {
        for part in parts.iter_mut().filter(|part| part.size(0).is_ok_and(|size| size == 1)) {
            *part = part.broadcast_to([std::slice::from_ref(&batch), &part.shape()[1..]].concat())?;
        }
    }
    let whole = c.g.concat(&parts, axis)?;
    let may_be_a_shape = whole.rank() == 1 && matches!(whole.dtype(), DType::I64 | DType::I32) && !whole.is_constant();
    Ok(vec![if may_be_a_shape { Value::joined(whole, c.values().iter().flatten()) } else { whole.into() }])
}

fn block_order(c: &Call<'_, '_>) -> Result<ferrule_graph::BlockOrder> {
    use ferrule_graph::BlockOrder::{BlocksFirst, ChannelsFirst};
    c.choice("mode", &[("DCR", BlocksFirst), ("CRD", ChannelsFirst)])
}
