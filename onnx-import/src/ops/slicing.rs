//! Operators that take, place or add parts of a tensor.

use ferrule_graph::{BinaryOp, Builder, DType, PadMode, Result, Size, Var, limits};

use super::sizes::Tracking::Moves;
use super::sizes::is_at_most;
use super::{Operator, many, one};
use crate::error::{ensure, invalid};
use crate::lower::{Call, Value};

pub(super) const OPERATORS: &[Operator] = &[
    one("Slice", slice).tracking(Moves),
    one("DynamicSlice", slice).tracking(Moves),
    many("Split", split).tracking(Moves),
    one("Gather", gather).tracking(Moves),
    one("GatherElements", |c| c.input(0)?.gather_elements(c.int("axis", 0)?, c.input(1)?)).tracking(Moves),
    one("GatherND", gather_nd),
    one("com.microsoft.GatherND", gather_nd),
    one("Scatter", scatter_elements),
    one("ScatterElements", scatter_elements),
    one("ScatterND", |c| scatter(c, |data, updates, combine| data.scatter_nd(c.input(1)?, updates, combine))),
    one("TensorScatter", tensor_scatter),
    one("Pad", pad),
    one("com.microsoft.Pad", pad),
    one("CenterCropPad", center_crop_pad),
    one("ReverseSequence", reverse_sequence),
];

/// Constant indices up to this are taken to lie inside an axis of symbolic size.
const MAX_NEAR_INDEX: i64 = 8;

/// Constant indices from this on are taken to lie beyond an axis of symbolic size.
const MIN_FAR_INDEX: i64 = 1 << 28;

/// The index of each element along `axis`, shaped to broadcast against `x`.
pub(super) fn positions(x: Var<'_>, axis: i64) -> Result<Var<'_>> {
    let len = x.size(axis)?;
    let later = x.rank() - 1 - x.axis(axis)?;
    x.builder().iota(&len)?.reshape([vec![len], vec![Size::ONE; later]].concat())
}

fn slice<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let mut x = c.input(0)?;
    let bounds = c.list("starts", 1)?.zip(c.list("ends", 2)?);
    let (starts, ends) = bounds.ok_or_else(|| invalid!("the starts or the ends are missing"))?;
    let axes = c.axes(3)?.unwrap_or_else(|| (0..starts.len() as i64).collect());
    let steps = if c.has(4) { c.fixed_ints(4)? } else { vec![1; starts.len()] };
    let agree = [ends.len(), axes.len(), steps.len()] == [starts.len(); 3];
    ensure!(agree, "the starts, ends, axes and steps differ in number");
    for ((start, end), (axis, step)) in starts.iter().zip(&ends).zip(axes.into_iter().zip(steps)) {
        ensure!(step != 0, "a slice's step cannot be 0");
        let size = x.size(axis)?;
        let start = followed(c, start, &size)?;
        let end = followed(c, end, &size)?;
        // Backwards, the indices run from `size − 1` to just before 0.
        let back = i64::from(step < 0);
        let step = step.clamp(-limits::MAX_ELEMENTS, limits::MAX_ELEMENTS);
        if !c.g.speculates() {
            let start = clamped(&start, &size, 0, -back);
            let distance = (clamped(&end, &size, -back, -back) - &start) * step.signum();
            x = x.slice(axis, start, distance.max(0).div_ceil(step.abs()), step)?;
            continue;
        }
        let index = start.known();
        let start = bound(c.g, &start, &size, 0, -back);
        let end = bound(c.g, &end, &size, -back, -back);
        let distance = match index {
            // This form holds the size once, so that it does not double in length with each slice of a chain.
            Some(index @ 0..) if step > 0 && end == size && start != index && start != size => (&size - index).max(0),
            _ => (&end - &start) * step.signum(),
        };
        let is_sound = c.g.assume_at_most(0, &distance) && (step > 0 || is_at_most(c.g, 1, &size));
        x = if is_sound { x.slice(axis, start, distance.div_ceil(step.abs()), step) } else { x.slice(axis, 0, 0, 1) }?;
    }
    Ok(x)
}

/// An index into an axis whose size may have been overridden. One near either end keeps its distance from that end.
fn followed(c: &Call<'_, '_>, index: &Size, size: &Size) -> Result<Size> {
    let overrides = c.overrides();
    let (Some(constant), true) = (index.known(), overrides.is_freed(size)) else { return Ok(index.clone()) };
    let distance = constant.saturating_abs();
    match overrides.declared(size).known() {
        Some(declared) if distance >= declared => Ok(size * constant.signum()),
        Some(declared) if distance > MAX_NEAR_INDEX || distance * 2 >= declared => {
            Err(overrides.ambiguous(format_args!("the index {constant} is fixed for an axis of {declared}")))
        }
        _ => Ok(index.clone()),
    }
}

/// `index` counted from the start and limited to `least..=size + beyond`, whatever the two are.
fn clamped(index: &Size, size: &Size, least: i64, beyond: i64) -> Size {
    let index = index.max(-limits::MAX_ELEMENTS).min(limits::MAX_ELEMENTS);
    let is_negative = (-&index).max(0).min(1);
    (index + size * is_negative).max(least).min(size + beyond)
}

/// Like [`clamped`], but assuming which side of a limit it lies
/// on keeps the sizes simple; that is done only where the other side is rare, since it would need a second graph.
fn bound(g: &Builder, index: &Size, size: &Size, least: i64, beyond: i64) -> Size {
    let most = size + beyond;
    let distance = index.known().map_or(0, i64::saturating_abs);
    let from_end = !is_at_most(g, 0, index);
    match (from_end, distance) {
        (false, _) if index.bounds().start() >= most.bounds().end() => most,
        (false, MIN_FAR_INDEX..) if g.assume_at_most(&most, index) => most,
        (true, MIN_FAR_INDEX..) if g.assume_at_most(size + index, least) => least.into(),
        (false, ..=MAX_NEAR_INDEX) if g.assume_at_most(index, &most) => index.clone(),
        (true, ..=MAX_NEAR_INDEX) if g.assume_at_most(least, size + index) => size + index,
        // The opposite has just been assumed.
        (false, ..=MAX_NEAR_INDEX) => most,
        (true, ..=MAX_NEAR_INDEX) => least.into(),
        (false, _) => index.min(most),
        (true, _) => (size + index).max(least),
    }
}

fn split<'g>(c: &Call<'_, 'g>) -> Result<Vec<Var<'g>>> {
    let x = c.input(0)?;
    let axis = c.int("axis", 0)?;
    let parts = c.count("num_outputs", Some(c.output_count() as i64))?;
    ensure!(parts == c.output_count(), "it has {} outputs for {parts} parts", c.output_count());
    let lens = match c.list("split", 1)?.filter(|lens| !lens.is_empty()) {
        Some(lens) => lens,
        None => {
            let size = x.size(axis)?;
            let len = size.div_ceil(parts);
            if c.opset < 18 {
                ensure!(c.g.assume_equal(&len * parts, &size), "{size} is not {parts} equal parts");
                vec![len; parts]
            } else {
                let end = |part: usize| if is_at_most(c.g, &len * part, &size) { &len * part } else { size.clone() };
                (0..parts)
                    .map(|part| if part + 1 == parts { size.clone() } else { end(part + 1) } - end(part))
                    .collect()
            }
        }
    };
    split_into(x, axis, &lens)
}

/// Consecutive parts that fill the axis.
pub(super) fn split_into<'g>(x: Var<'g>, axis: i64, lens: &[Size]) -> Result<Vec<Var<'g>>> {
    let mut start = Size::ZERO;
    let mut parts = Vec::new();
    let total = lens.iter().fold(Size::ZERO, |total, len| total + len);
    let g = x.builder();
    ensure!(
        g.assume_equal(total, x.size(axis)?),
        "cannot split axis {axis} of {} into {lens:?}",
        g.display_shape(&x.shape())
    );
    for len in lens {
        parts.push(x.slice(axis, &start, len, 1)?);
        start = start + len;
    }
    Ok(parts)
}

fn gather<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let x = c.input(0)?;
    let axis = c.int("axis", 0)?;
    let constants = c.value(1).ok().and_then(Value::as_sizes);
    for index in constants.iter().flat_map(|indices| &indices.elements) {
        followed(c, index, &x.size(axis)?)?;
    }
    x.gather(axis, c.input(1)?)
}

fn gather_nd<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let shared = usize::try_from(c.int("batch_dims", 0)?).map_err(|_| invalid!("batch_dims is negative"))?;
    c.input(0)?.gather_nd(c.input(1)?, shared)
}

fn scatter_elements<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    scatter(c, |data, updates, combine| data.scatter_elements(c.int("axis", 0)?, c.input(1)?, updates, combine))
}

/// Lets `place` combine the updates with the data as the node's `reduction` says.
fn scatter<'g>(
    c: &Call<'_, 'g>,
    place: impl Fn(Var<'g>, Var<'g>, Option<BinaryOp>) -> Result<Var<'g>>,
) -> Result<Var<'g>> {
    use BinaryOp::{Add, Max, Min, Mul};
    let data = c.input(0)?;
    let updates = c.input(2)?;
    if c.optional_text("reduction")? != Some("mean") {
        let (add, mul) = if data.dtype() == DType::Bool { (Max, Min) } else { (Add, Mul) };
        let named = [("none", None), ("add", Some(add)), ("mul", Some(mul)), ("max", Some(Max)), ("min", Some(Min))];
        return place(data, updates, c.choice("reduction", &named)?);
    }
    let wide = if data.dtype().is_signed() {
        DType::I64
    } else if data.dtype().is_unsigned() {
        DType::U64
    } else {
        data.widened()?.dtype()
    };
    let sums = place(data.cast(wide)?, updates.cast(wide)?, Some(Add))?;
    let counts = place(c.g.full(wide, data.shape(), 1)?, c.g.full(wide, updates.shape(), 1)?, Some(Add))?;
    let rounds_up = if wide == DType::I64 { (sums % counts)?.less(0)?.cast(wide) } else { c.g.scalar(wide, 0) };
    ((sums / counts)? - rounds_up)?.cast(data.dtype())
}

/// A KV cache update: writes each batch entry's new rows into the cache, from that entry's own position.
fn tensor_scatter<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let cache = c.input(0)?;
    let update = c.input(1)?;
    let axis = c.int("axis", -2)?;
    let is_circular = c.choice("mode", &[("linear", false), ("circular", true)])?;
    let position = cache.axis(axis)?;
    ensure!(position > 0 && update.rank() == cache.rank(), "the cache needs a batch axis, and an update of its rank");
    let capacity = cache.size(axis)?;
    let mut slots = c.g.iota(update.size(axis)?)?.unsqueeze(0)?;
    if let Some(starts) = c.optional(2)? {
        slots = (slots + starts.reshape([-1, 1]))?;
    }
    if is_circular {
        slots = (slots % capacity.clone())?;
    }
    if slots.size(0)? == 1 {
        return cache.scatter(axis, slots.squeeze(&[0])?, update, None);
    }
    // Each index names a whole row, among those of all batch entries and heads.
    let shape = cache.shape();
    let heads = Size::product(&shape[1..position]);
    let first_rows =
        (c.g.iota(&shape[0] * &heads)? * capacity.clone())?.reshape([shape[0].clone(), heads, Size::ONE])?;
    let rows = (first_rows + c.g.iota(&capacity)?.gather(0, slots)?.unsqueeze(1))?;
    let by_rows =
        |x: Var<'g>| x.reshape([&[Size::product(&x.shape()[..=position])], &x.shape()[position + 1..]].concat());
    by_rows(cache)?.scatter(0, rows.reshape([Size::product(&rows.shape())])?, by_rows(update)?, None)?.reshape(shape)
}

fn pad<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let x = c.input(0)?;
    let amounts = c.list("pads", 1)?.ok_or_else(|| invalid!("the pads are missing"))?;
    let axes = c.axes(3)?.unwrap_or_else(|| super::axes_from(x, 0));
    ensure!(amounts.len() == 2 * axes.len(), "{} pads do not fit {} axes", amounts.len(), axes.len());
    let mut padding = vec![(Size::ZERO, Size::ZERO); x.rank()];
    for (i, &axis) in axes.iter().enumerate() {
        padding[x.axis(axis)?] = (amounts[i].clone(), amounts[i + axes.len()].clone());
    }
    let (growth, cuts) = by_sign(c.g, &padding);
    let filling = c.float("value", 0.0)?;
    let modes = [("edge", Some(PadMode::Edge)), ("reflect", Some(PadMode::Reflect)), ("wrap", Some(PadMode::Wrap))];
    if let Some(border) = c.choice("mode", &[[("constant", None)].as_slice(), &modes].concat())? {
        return cropped(x, &cuts)?.pad_with(&growth, border);
    }
    let padded = match c.optional(2)?.filter(|value| Size::product(&value.shape()) != 0) {
        Some(value) if value.is_constant() => x.pad(&growth, c.scalar(2)?.fix_value()?.at(0)),
        Some(_) => c.g.full(DType::Bool, x.shape(), true)?.pad(&growth, false)?.select(x.pad(&growth, 0)?, c.scalar(2)),
        None => x.pad(&growth, filling),
    };
    cropped(padded?, &cuts)
}

/// The amounts before and after each axis.
type Margins = Vec<(Size, Size)>;

/// What the positive amounts add, and what the negative ones take off.
fn by_sign(g: &Builder, padding: &[(Size, Size)]) -> (Margins, Margins) {
    let added = |amount: &Size| if is_at_most(g, 0, amount) { amount.clone() } else { Size::ZERO };
    let both = |(before, after): &(Size, Size)| {
        ((added(before), added(after)), (added(before) - before, added(after) - after))
    };
    padding.iter().map(both).unzip()
}

fn cropped<'g>(x: Var<'g>, cuts: &[(Size, Size)]) -> Result<Var<'g>> {
    (0..).zip(cuts).try_fold(x, |x, (axis, (front, back))| x.slice(axis, front, x.size(axis)? - front - back, 1))
}

fn center_crop_pad<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let x = c.input(0)?;
    let sizes = c.sizes(1)?;
    let axes = c.ints("axes")?.map_or_else(|| super::axes_from(x, 0), <[i64]>::to_vec);
    ensure!(sizes.len() == axes.len(), "{} sizes do not fit {} axes", sizes.len(), axes.len());
    let mut padding = vec![(Size::ZERO, Size::ZERO); x.rank()];
    for (axis, size) in axes.into_iter().zip(sizes) {
        let growth = size - x.size(axis)?;
        let before = if is_at_most(c.g, 0, &growth) { &growth / 2 } else { -(-&growth / 2) };
        padding[x.axis(axis)?] = (before.clone(), growth - before);
    }
    let (growth, cuts) = by_sign(c.g, &padding);
    cropped(x, &cuts)?.pad(&growth, 0)
}

fn reverse_sequence<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let x = c.input(0)?;
    let time = c.int("time_axis", 0)?;
    let batch = c.int("batch_axis", 1)?;
    ensure!(x.rank() >= 2 && matches!((time, batch), (0, 1) | (1, 0)), "time and batch must be the first two axes");
    let rows = c.g.iota(x.size(0)? * x.size(1)?)?.reshape(&x.shape()[..2])?;
    let lens = c.ranked(1, 1)?.cast(DType::I64)?.reshape(positions(rows, batch)?.shape())?;
    let steps = positions(rows, time)?;
    let sources = steps.less(lens)?.select(((lens - 1)? - steps)?, steps)?.broadcast_to(rows.shape())?;
    x.flatten(0, 1)?.gather(0, rows.gather_elements(time, sources)?)
}
