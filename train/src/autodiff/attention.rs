//! The VJP of attention, in memory that is linear in the length.
//!
//! The forward pass stores no scores. The backward pass computes them again for a chunk of the queries at a time, and adds
//! up the gradients of the keys and values (Rabe and Staats, "Self-attention does not need O(n²) memory", 2021).

use ferrule_runtime::graph::{LoopBody, Result, Size, Var};

use super::Contribution;
use super::backward_loop::BackwardLoop;
use super::terms::Term;

/// The most queries whose scores exist at once.
const MAX_CHUNK: i64 = 256;

/// More chunks than this, or an unknown number, are a loop.
const MAX_UNROLLED_CHUNKS: i64 = 16;

pub(super) fn vjp<'g>(node: Var<'g>, gradient: Var<'g>, needs_grad: &[bool]) -> Result<Vec<Contribution<'g>>> {
    let queries = node.size(-2)?;
    let chunks = queries.div_ceil(MAX_CHUNK);
    let len = queries.div_ceil(&chunks);
    match chunks.known() {
        Some(..=1) => Ok(vec![(definition(node)?, Term::Dense(gradient))]),
        // Each chunk is attention again, whose rule runs when the one before has ended.
        Some(chunks @ ..=MAX_UNROLLED_CHUNKS) => {
            let chunk = |number: i64| {
                let start = &len * number;
                let rows = |all: Var<'g>| all.slice(-2, &start, len.min(&queries - &start), 1);
                Ok((of_queries(node, &node.inputs(), rows)?, Term::Dense(rows(gradient)?)))
            };
            (0..chunks).map(chunk).collect()
        }
        _ => {
            let body = LoopBody::new(node.builder())?;
            let mut backward = BackwardLoop::new(&body);
            let inputs = node
                .inputs()
                .into_iter()
                .zip(needs_grad)
                .map(|(input, &needs_grad)| backward.capture(input, needs_grad));
            let inputs = inputs.collect::<Result<Vec<_>>>()?;
            // The last chunk repeats the last query, without a gradient.
            let positions = (body.builder().iota(&len)? + body.iteration() * len.clone())?;
            let is_inside = positions.less(queries.clone())?.unsqueeze(1)?;
            let positions = positions.minimum(&queries - 1)?;
            let chunk = of_queries(node, &inputs, |all| all.gather(-2, positions))?;
            let seed = is_inside.select(body.capture(gradient)?.gather(-2, positions)?, 0)?;
            let (_, outcomes) = backward.run(&[(definition(chunk)?, seed)])?;
            let results = body.finish(chunks)?;
            outcomes.iter().map(|outcome| outcome.contribution(&results)).collect()
        }
    }
}

fn definition(node: Var<'_>) -> Result<Var<'_>> {
    Ok(node.definition()?.unwrap_or(node))
}

/// The attention of `node` on `inputs`, for the queries that `rows` picks.
fn of_queries<'b>(node: Var<'_>, inputs: &[Var<'b>], rows: impl Fn(Var<'b>) -> Result<Var<'b>>) -> Result<Var<'b>> {
    let mut inputs = inputs.to_vec();
    inputs[0] = rows(inputs[0])?;
    for operand in &mut inputs[3..] {
        if operand.rank() >= 2 && operand.size(-2)? != Size::ONE {
            *operand = rows(*operand)?;
        }
    }
    let mut shape = inputs[0].shape();
    shape[node.rank() - 1] = node.size(-1)?;
    inputs[0].builder().node(node.op(), &inputs, node.dtype(), shape)
}
