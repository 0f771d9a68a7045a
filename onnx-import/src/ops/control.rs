//! If, Loop and Scan. A branch that is known at import is inlined, and a short loop is unrolled. The rest is decided at
//! run time, unless its body cannot be a graph of its own: then it is inlined too, and the graph is valid only for
//! calls that take the same path.

use ferrule_graph::limits::{self, MAX_UNROLLED_ITERATIONS};
use ferrule_graph::{Builder, DType, Dim, Error, Result, Size, Var};

use super::sampling::select_index;
use super::{Operator, many, values};
use crate::error::{ensure, invalid, unsupported};
use crate::file::{Body, Declared};
use crate::lower::{BodyKind, Call, Value};

pub(super) const OPERATORS: &[Operator] = &[values("If", branch), values("Loop", while_loop), many("Scan", scan)];

/// The most iterations that are unrolled by choice.
pub(super) const MAX_SHORT_LOOP: i64 = 32;

/// The number of iterations to unroll for `size`. The graph is specialised on it.
pub(super) fn steps(g: &Builder, size: &Size) -> Result<i64> {
    let steps = g.fix_size(size)?;
    if steps > MAX_UNROLLED_ITERATIONS { Err(too_many_iterations()) } else { Ok(steps) }
}

fn too_many_iterations() -> Error {
    limits::exceeded("a loop that must be unrolled", MAX_UNROLLED_ITERATIONS, "iterations")
}

/// Whether a condition needs no data.
fn is_known_at_import(condition: &Value<'_>) -> bool {
    condition.as_sizes().is_some()
}

/// The value of a condition. One on sizes is assumed to be what it is for their estimates, so that it needs no example.
fn holds<'g>(g: &'g Builder, condition: &Value<'g>) -> Result<bool> {
    match condition {
        Value::Sizes(sizes) if sizes.elements.len() == 1 => Ok(super::sizes::is_at_most(g, 1, &sizes.elements[0])),
        _ => Ok(g.fix_size(&condition.elements(g)?.cast(DType::Bool)?.to_size()?)? != 0),
    }
}

fn as_values(vars: Vec<Var<'_>>) -> Vec<Value<'_>> {
    vars.into_iter().map(Value::from).collect()
}

/// The results of a node that runs its bodies as graphs of their own, unless those cannot be such. Running out of memory
/// or time is no reason to inline them.
fn unless_inlined<T>(c: &Call<'_, '_>, results: Result<T>) -> Result<Option<T>> {
    use ferrule_graph::tensor_core::Error::{File, OutOfMemory, Stopped};
    match results {
        Err(error) if matches!(error.cause(), Error::Tensor(Stopped(_) | OutOfMemory { .. } | File { .. })) => {
            Err(error)
        }
        Err(why) => {
            log::info!("node {:?} is inlined, since its body cannot stand alone: {why}", c.origin().name());
            Ok(None)
        }
        Ok(results) => Ok(Some(results)),
    }
}

fn branch<'g>(c: &Call<'_, 'g>) -> Result<Vec<Value<'g>>> {
    let condition = c.value(0)?;
    let then = c.graph("then_branch")?;
    let otherwise = c.graph("else_branch")?;
    let takes_inputs = |body: &Body| body.inputs.iter().any(|input| !body.weights.contains_key(&input.port.name));
    ensure!(!takes_inputs(then) && !takes_inputs(otherwise), "a branch cannot have inputs");
    if !is_known_at_import(condition)
        && let Some(results) = unless_inlined(c, c.branch(c.scalar(0)?, [then, otherwise]))?
    {
        return Ok(results);
    }
    let results = c.run(if holds(c.g, condition)? { then } else { otherwise }, Vec::new());
    results.map_err(|error| if matches!(condition, Value::Sizes(_)) { c.or_needs_example(error) } else { error })
}

fn while_loop<'g>(c: &Call<'_, 'g>) -> Result<Vec<Value<'g>>> {
    ensure!(c.has(0) || c.has(1), "it has neither a limit nor a condition, and would never end");
    let limit = if c.has(0) { c.scalar(0)?.cast(DType::I64)? } else { c.g.size(i64::MAX)? };
    let is_short = limit.is_constant() && c.g.fix_size(&limit.to_size()?)? <= MAX_SHORT_LOOP;
    if is_short && let Some(results) = unroll(c, limit, false)? {
        return Ok(results);
    }
    let at_run_time = || {
        let condition = if c.has(1) { c.scalar(1)? } else { c.g.scalar(DType::Bool, true)? };
        let carried = (2..c.values().len()).map(|index| c.value(index).cloned()).collect::<Result<Vec<_>>>()?;
        c.repeat(c.graph("body")?, BodyKind::Loop { is_conditional: c.has(1) }, [limit, condition], &carried, &[])
    };
    match unless_inlined(c, at_run_time())? {
        Some(results) => Ok(results),
        None => Ok(unroll(c, limit, true)?.unwrap_or_default()),
    }
}

/// Unrolls every iteration. Returns `None` at a condition that depends on data, unless unrolling `is_required`.
fn unroll<'g>(c: &Call<'_, 'g>, limit: Var<'g>, is_required: bool) -> Result<Option<Vec<Value<'g>>>> {
    let body = c.graph("body")?;
    let mut state = (2..c.values().len()).map(|index| c.value(index).cloned()).collect::<Result<Vec<_>>>()?;
    let carried = state.len();
    ensure!(body.outputs.len() > carried, "the body has {} outputs for {carried} carried values", body.outputs.len());
    let limit = match c.value(0) {
        Ok(Value::Sizes(_)) => c.size(0)?,
        _ => limit.clamp(0, MAX_UNROLLED_ITERATIONS + 1)?.to_size()?,
    };
    let mut condition = if c.has(1) { c.value(1)?.clone() } else { c.g.scalar(DType::Bool, true)?.into() };
    let mut scanned = vec![Vec::new(); body.outputs.len() - 1 - carried];
    for step in 0..c.g.fix_size(&limit)? {
        if c.has(1) && !is_required && !is_known_at_import(&condition) {
            return Ok(None);
        }
        if c.has(1) && !holds(c.g, &condition)? {
            break;
        }
        if step == MAX_UNROLLED_ITERATIONS {
            return Err(too_many_iterations());
        }
        let goes_on = c.g.scalar(DType::Bool, true)?;
        state = c.run(body, [vec![c.g.size(step)?.into(), goes_on.into()], state].concat())?;
        condition = state.remove(0);
        for (parts, part) in scanned.iter_mut().zip(state.split_off(carried)) {
            parts.push(part.var(c.g)?);
        }
    }
    for (parts, declared) in scanned.iter().zip(&body.outputs[1 + carried..]) {
        state.push(stacked(c.g, parts, declared)?.into());
    }
    Ok(Some(state))
}

/// Stacks the outputs of the iterations. With none, only the declared type is known.
fn stacked<'g>(g: &'g Builder, parts: &[Var<'g>], declared: &Declared) -> Result<Var<'g>> {
    if !parts.is_empty() {
        return g.stack(parts, 0);
    }
    let dtype = declared.port.dtype.ok_or_else(|| invalid!("no step is run, and an output declares no type"))?;
    let sizes = declared.port.shape.iter().flatten().map(|dim| if let Dim::Fixed(size) = dim { *size } else { 0 });
    g.full(dtype, [0].into_iter().chain(sizes), 0)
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
    let entry =
        |entry| scan_one(c, inputs.iter().map(|&x| select_index(x, 0, entry)).collect::<Result<_>>()?, "directions");
    let entries = (0..steps(c.g, &c.input(1)?.size(0)?)?).map(entry).collect::<Result<Vec<_>>>()?;
    let output = |index: usize| c.g.stack(&entries.iter().map(|results| results[index]).collect::<Vec<_>>(), 0);
    (0..c.graph("body")?.outputs.len()).map(output).collect()
}

fn scan_one<'g>(c: &Call<'_, 'g>, mut state: Vec<Var<'g>>, directions: &str) -> Result<Vec<Var<'g>>> {
    let body = c.graph("body")?;
    let count = c.count("num_scan_inputs", None)?;
    let carried = state.len().checked_sub(count).filter(|&carried| carried <= body.outputs.len());
    let carried = carried.ok_or_else(|| invalid!("its inputs, num_scan_inputs and its body's outputs do not agree"))?;
    let setting =
        |name: &str, index: usize| Result::<_>::Ok(c.ints(name)?.and_then(|all| all.get(index).copied()).unwrap_or(0));
    let oriented = |x: Var<'g>, direction: i64| if direction == 0 { Ok(x) } else { x.flip(0) };
    c.ignore(&["scan_output_axes", "scan_output_directions"]);

    let mut sequences = Vec::new();
    for (index, x) in state.split_off(carried).into_iter().enumerate() {
        let axis = x.axis(setting("scan_input_axes", index)?)?;
        let order: Vec<usize> = [axis].into_iter().chain((0..x.rank()).filter(|&other| other != axis)).collect();
        sequences.push(oriented(x.permute(&order)?, setting(directions, index)?)?);
    }
    let mut results = scan_rows(c, state, &sequences)?;
    for (index, rows) in results[carried..].iter_mut().enumerate() {
        let axis = rows.axis(setting("scan_output_axes", index)?)?;
        let order: Vec<usize> = (1..=axis).chain([0]).chain(axis + 1..rows.rank()).collect();
        *rows = oriented(*rows, setting("scan_output_directions", index)?)?.permute(&order)?;
    }
    Ok(results)
}

/// Scans forwards along the first axis of everything.
fn scan_rows<'g>(c: &Call<'_, 'g>, mut state: Vec<Var<'g>>, sequences: &[Var<'g>]) -> Result<Vec<Var<'g>>> {
    let body = c.graph("body")?;
    let carried = state.len();
    let len = sequences[0].size(0)?;
    ensure!(sequences.iter().all(|x| c.g.assume_equal(&x.shape()[0], &len)), "the scanned inputs differ in length");
    if !matches!(len.known(), Some(1..=MAX_SHORT_LOOP)) {
        let kind = BodyKind::Scan { sequences: sequences.len() };
        let bounds = [c.g.size(&len)?, c.g.scalar(DType::Bool, true)?];
        let results = c.repeat(body, kind, bounds, &as_values(state.clone()), sequences);
        let results = results.and_then(|results| results.iter().map(|result| result.var(c.g)).collect());
        if let Some(results) = unless_inlined(c, results)? {
            return Ok(results);
        }
    }
    let mut scanned = vec![Vec::new(); body.outputs.len() - carried];
    for step in 0..steps(c.g, &len)? {
        let rows = sequences.iter().map(|&x| select_index(x, 0, step)).collect::<Result<_>>()?;
        state = c.run(body, as_values([state, rows].concat()))?.iter().map(|x| x.var(c.g)).collect::<Result<_>>()?;
        for (parts, part) in scanned.iter_mut().zip(state.split_off(carried)) {
            parts.push(part);
        }
    }
    let stacks = scanned.iter().zip(&body.outputs[carried..]).map(|(parts, declared)| stacked(c.g, parts, declared));
    state.into_iter().map(Ok).chain(stacks).collect()
}
