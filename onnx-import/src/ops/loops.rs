//! Loops inside the lowering of one operator, such as an LSTM, whose body is Rust code.

use std::sync::Arc;

use ferrule_graph::{Assumptions, Builder, DType, Result, Size, Var};

use super::control::{MAX_SHORT_LOOP, stack};
use crate::lower::Call;

/// A loop's body. It takes the iteration number, the states and the loop-invariant values, and returns the new states
/// and then its other results.
pub(super) type LoopBody<'a> = &'a dyn for<'b> Fn(Var<'b>, &[Var<'b>], &[Option<Var<'b>>]) -> Result<Vec<Var<'b>>>;

/// The final states after `len` iterations, and each other result stacked. A short loop is unrolled.
pub(super) fn for_loop<'g>(
    c: &Call<'_, 'g>,
    len: &Size,
    mut states: Vec<Var<'g>>,
    shared: &[Option<Var<'g>>],
    body: LoopBody<'_>,
) -> Result<Vec<Var<'g>>> {
    let Some(len @ 1..=MAX_SHORT_LOOP) = len.known() else {
        let endless: LoopBody<'_> = &|iteration, states, shared| {
            Ok([vec![iteration.builder().scalar(DType::Bool, true)?], body(iteration, states, shared)?].concat())
        };
        let mut results = while_loop(c, c.g.size(len)?, &states, shared, endless)?;
        for stacked in &mut results[states.len()..] {
            *stacked = stacked.reshape([std::slice::from_ref(len), &stacked.shape()[1..]].concat())?;
        }
        return Ok(results);
    };
    let carried = states.len();
    let mut others = Vec::new();
    for iteration in 0..len {
        states = body(c.g.size(iteration)?, &states, shared)?;
        others.push(states.split_off(carried));
    }
    for index in 0..others[0].len() {
        states.push(stack(c.g, &others.iter().map(|results| results[index]).collect::<Vec<_>>(), 0)?);
    }
    Ok(states)
}

/// Like [`for_loop`] for up to `limit` iterations. The body's first result says whether to continue. States keep their
/// shapes.
pub(super) fn while_loop<'g>(
    c: &Call<'_, 'g>,
    limit: Var<'g>,
    states: &[Var<'g>],
    shared: &[Option<Var<'g>>],
    body: LoopBody<'_>,
) -> Result<Vec<Var<'g>>> {
    let inner = Builder::assuming(Assumptions::Usual);
    inner.set_origin(c.origin().clone());
    let mut body_inputs = BodyInputs { inner: &inner, sizes: Vec::new(), inputs: 0 };
    let yes = c.g.scalar(DType::Bool, true)?;
    let leading = [&[c.g.size(0)?, yes], states].concat();
    let leading = leading.into_iter().map(|var| body_inputs.input(var)).collect::<Result<Vec<_>>>()?;
    let within = shared.iter().map(|var| var.map(|var| body_inputs.constant_or_input(var)).transpose());
    let outputs = body(leading[0], &leading[2..], &within.collect::<Result<Vec<_>>>()?)?;
    for (index, &output) in outputs.iter().enumerate() {
        inner.output(&index.to_string(), output)?;
    }
    let shapes: Vec<Vec<Option<Size>>> =
        outputs[1..].iter().map(|output| output.shape().iter().map(|size| body_inputs.outer(size)).collect()).collect();

    let captured: Vec<Var<'g>> = shared.iter().flatten().copied().filter(|var| !var.is_constant()).collect();
    let results = c.g.repeat(limit, yes, Arc::new(inner.finish()), states, &captured)?;
    // The loop gives new symbols for sizes that are in fact the outer graph's own.
    let restore = |(result, sizes): (Var<'g>, Vec<Option<Size>>)| {
        let mut shape = result.shape();
        for (size, outer) in shape.iter_mut().rev().zip(sizes.into_iter().rev()) {
            *size = outer.unwrap_or(size.clone());
        }
        result.reshape(shape)
    };
    results.into_iter().zip(shapes).map(restore).collect()
}

/// Brings values of the outer graph into a loop's body.
struct BodyInputs<'b> {
    inner: &'b Builder,
    /// Each symbolic size outside, and its symbol inside.
    sizes: Vec<(Size, Size)>,
    inputs: usize,
}

impl<'b> BodyInputs<'b> {
    fn input(&mut self, var: Var<'_>) -> Result<Var<'b>> {
        let shape: Vec<Size> = var.shape().iter().map(|size| self.inner_size(size)).collect();
        self.inputs += 1;
        self.inner.input(&self.inputs.to_string(), var.dtype(), shape)
    }

    fn constant_or_input(&mut self, var: Var<'_>) -> Result<Var<'b>> {
        if var.is_constant() { Ok(self.inner.constant(var.fix_value()?)) } else { self.input(var) }
    }

    fn inner_size(&mut self, size: &Size) -> Size {
        if size.known().is_none() && self.sizes.iter().all(|(outer, _)| outer != size) {
            self.sizes.push((size.clone(), self.inner.symbol(&size.to_string())));
        }
        self.sizes.iter().find(|(outer, _)| outer == size).map_or(size, |(_, inner)| inner).clone()
    }

    fn outer(&self, size: &Size) -> Option<Size> {
        let mirrored = self.sizes.iter().find(|(_, inner)| self.inner.simplify(inner) == *size);
        size.known().map(Size::from).or(mirrored.map(|(outer, _)| outer.clone()))
    }
}
