//! Branches and loops, which are resolved at import: the branch taken is inlined, and a loop is unrolled.

use ferrule_graph::{Builder, Dim, Result, Size, Var};

use super::sampling::pick;
use super::{Operator, many, values};
use crate::error::{ensure, invalid, unsupported};
use crate::file::Declared;
use crate::lower::{Call, Value};

pub(super) const OPERATORS: &[Operator] = &[values("If", branch), values("Loop", repeat), many("Scan", scan)];

/// The most iterations of a loop, or steps of a recurrent layer.
const MOST_STEPS: i64 = 10_000;

/// The number of steps that a size asks for, to which the graph is then fixed.
pub(super) fn steps(g: &Builder, size: &Size) -> Result<i64> {
    let steps = g.fix_size(size)?;
    if steps > MOST_STEPS { Err(too_many_steps()) } else { Ok(steps) }
}

fn too_many_steps() -> ferrule_graph::Error {
    unsupported!("unrolling more than {MOST_STEPS} steps")
}

/// The parts along a new axis.
pub(super) fn stack<'g>(g: &'g Builder, parts: &[Var<'g>], axis: i64) -> Result<Var<'g>> {
    g.concat(&parts.iter().map(|part| part.unsqueeze(axis)).collect::<Result<Vec<_>>>()?, axis)
}

/// A condition on sizes is assumed to be what it is for middling ones, so that it needs no example.
fn holds<'g>(g: &'g Builder, condition: &Value<'g>) -> Result<bool> {
    match condition {
        Value::Sizes(sizes) if sizes.elements.len() == 1 => Ok(super::sizes::is_at_most(g, 1, &sizes.elements[0])),
        _ => Ok(condition.var(g)?.reshape([0; 0])?.fix_value()?.at(0).to_bool()),
    }
}

fn branch<'g>(c: &Call<'_, 'g>) -> Result<Vec<Value<'g>>> {
    let (then, otherwise) = (c.graph("then_branch")?, c.graph("else_branch")?);
    let results = c.run(if holds(c.g, c.value(0)?)? { then } else { otherwise }, Vec::new());
    results.map_err(|error| if matches!(c.value(0), Ok(Value::Sizes(_))) { c.doubtful(error) } else { error })
}

fn repeat<'g>(c: &Call<'_, 'g>) -> Result<Vec<Value<'g>>> {
    let body = c.graph("body")?;
    let mut state = (2..c.values().len()).map(|index| c.value(index).cloned()).collect::<Result<Vec<_>>>()?;
    let carried = state.len();
    ensure!(body.outputs.len() > carried, "the body has {} outputs for {carried} carried values", body.outputs.len());
    let limit = if c.has(0) { c.fixed_int(0)? } else { i64::MAX };
    let mut condition =
        if c.has(1) { c.value(1)?.clone() } else { c.g.scalar(ferrule_graph::DType::Bool, true)?.into() };
    let mut scanned = vec![Vec::new(); body.outputs.len() - 1 - carried];
    for step in 0..limit {
        if c.has(1) && !holds(c.g, &condition)? {
            break;
        }
        if step == MOST_STEPS {
            return Err(too_many_steps());
        }
        state = c.run(body, [vec![c.g.size(step)?.into(), condition], state].concat())?;
        condition = state.remove(0);
        for (parts, part) in scanned.iter_mut().zip(state.split_off(carried)) {
            parts.push(part.var(c.g)?);
        }
    }
    for (parts, declared) in scanned.iter().zip(&body.outputs[1 + carried..]) {
        state.push(stacked(c.g, parts, 0, declared)?.into());
    }
    Ok(state)
}

/// With no step there is only the declared type to go by.
fn stacked<'g>(g: &'g Builder, parts: &[Var<'g>], axis: i64, declared: &Declared) -> Result<Var<'g>> {
    if !parts.is_empty() {
        return stack(g, parts, axis);
    }
    let dtype = declared.port.dtype.ok_or_else(|| invalid!("no step is run, and an output declares no type"))?;
    let sizes = declared.port.shape.iter().flatten().map(|dim| if let Dim::Fixed(size) = dim { *size } else { 0 });
    g.full(dtype, sizes, 0)?.unsqueeze(axis)?.slice(axis, 0, 0, 1)
}

fn scan<'g>(c: &Call<'_, 'g>) -> Result<Vec<Var<'g>>> {
    if c.opset >= 9 {
        return scan_one(c, c.inputs()?, "scan_input_directions");
    }
    // The first form has a batch axis on everything, and starts with the sequences' lengths.
    if c.has(0) {
        return Err(unsupported!("a length for each sequence"));
    }
    let inputs = (1..c.values().len()).map(|index| c.input(index)).collect::<Result<Vec<_>>>()?;
    let entry = |entry| scan_one(c, inputs.iter().map(|&x| pick(x, 0, entry)).collect::<Result<_>>()?, "directions");
    let entries = (0..steps(c.g, &c.input(1)?.size(0)?)?).map(entry).collect::<Result<Vec<_>>>()?;
    let output = |index: usize| stack(c.g, &entries.iter().map(|results| results[index]).collect::<Vec<_>>(), 0);
    (0..c.graph("body")?.outputs.len()).map(output).collect()
}

fn scan_one<'g>(c: &Call<'_, 'g>, mut state: Vec<Var<'g>>, directions: &str) -> Result<Vec<Var<'g>>> {
    let (body, count) = (c.graph("body")?, c.count("num_scan_inputs", None)?);
    let carried = state.len().checked_sub(count).filter(|&carried| carried <= body.outputs.len());
    let carried = carried.ok_or_else(|| invalid!("its inputs, num_scan_inputs and its body's outputs do not agree"))?;
    let setting = |name: &str, index: usize| Ok(c.ints(name)?.and_then(|all| all.get(index).copied()).unwrap_or(0));
    let oriented = |x: Var<'g>, axis: i64, direction: Result<i64>| if direction? == 0 { Ok(x) } else { x.flip(axis) };
    c.ignore(&["scan_output_axes", "scan_output_directions"]);

    let mut sequences = Vec::new();
    for (index, x) in state.split_off(carried).into_iter().enumerate() {
        let axis = setting("scan_input_axes", index)?;
        sequences.push((oriented(x, axis, setting(directions, index))?, axis, steps(c.g, &x.size(axis)?)?));
    }
    ensure!(sequences.iter().all(|sequence| sequence.2 == sequences[0].2), "the scanned inputs differ in length");
    let mut scanned = vec![Vec::new(); body.outputs.len() - carried];
    for step in 0..sequences[0].2 {
        let slices = sequences.iter().map(|&(x, axis, _)| pick(x, axis, step));
        let inputs = state.into_iter().map(Ok).chain(slices).map(|x| x.map(Value::from)).collect::<Result<_>>()?;
        state = c.run(body, inputs)?.iter().map(|value| value.var(c.g)).collect::<Result<_>>()?;
        scanned.iter_mut().zip(state.split_off(carried)).for_each(|(parts, part)| parts.push(part));
    }
    for (index, parts) in scanned.iter().enumerate() {
        let axis = setting("scan_output_axes", index)?;
        let whole = stacked(c.g, parts, axis, &body.outputs[carried + index])?;
        state.push(oriented(whole, axis, setting("scan_output_directions", index))?);
    }
    Ok(state)
}
