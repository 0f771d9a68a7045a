//! Non-maximum suppression as a loop. Each pass selects the best remaining box of every class, and suppresses those
//! that overlap it.

use crate::{DType, LoopBody, ReduceOp, Result, Size, Var};

/// The score of a box that has been suppressed or selected already.
const SUPPRESSED: f64 = f64::NEG_INFINITY;

pub(super) fn non_max_suppression<'g>(
    boxes: Var<'g>,
    scores: Var<'g>,
    threshold: Var<'g>,
    shape: &[Size],
) -> Result<Var<'g>> {
    let g = boxes.builder();
    // Add one suppressed box, so that the arg-max has an element even if there are no boxes.
    let one_more = [(0, 0), (0, 0), (0, 1)].map(|(before, after)| (Size::from(before), Size::from(after)));
    let scores = scores.greater(SUPPRESSED)?.select(scores, SUPPRESSED)?.pad(&one_more, SUPPRESSED)?;
    let edges = boxes.transpose(1, 2)?.pad(&one_more, 0)?;

    let body = LoopBody::new(g)?;
    let remaining = body.carry(scores)?;
    let selected = body.carry(g.full(DType::I32, shape, -1)?)?;
    let best = remaining.reduce(ReduceOp::ArgMax, &[2])?;
    let is_gone = overlaps(body.capture(edges)?, best, body.capture(threshold)?)?;
    let next = (!is_gone.or(remaining.axis_indices(2)?.equal(best))?)?.select(remaining, SUPPRESSED)?;
    let has_one = remaining.reduce(ReduceOp::Max, &[2])?.greater(SUPPRESSED)?;
    let is_its_place = has_one.and(selected.axis_indices(2)?.equal(body.iteration()))?;
    body.continue_if(next.max(&[0, 1, 2])?.greater(SUPPRESSED)?)?;
    body.update(remaining, next)?;
    let result = body.update(selected, is_its_place.select(best.cast(DType::I32)?, selected)?)?;
    Ok(body.finish(&shape[2])?[result])
}

/// For `edges` of `[batch, 4, boxes]`, whether each box overlaps the `best` of each class too much.
fn overlaps<'g>(edges: Var<'g>, best: Var<'g>, threshold: Var<'g>) -> Result<Var<'g>> {
    let all = edges.chunks(1, 4)?;
    let of_best = |edge: &Var<'g>| edge.squeeze(&[1])?.gather_nd(best, 1)?.unsqueeze(2);
    let taken = all.iter().map(of_best).collect::<Result<Vec<_>>>()?;
    let area = |edges: &[Var<'g>]| (edges[2] - edges[0])? * (edges[3] - edges[1]);
    let common = |axis: usize| (all[axis + 2].minimum(taken[axis + 2])? - all[axis].maximum(taken[axis]))?.relu();
    let common = (common(0)? * common(1))?;
    (common / ((area(&all)? + area(&taken))? - common))?.greater(threshold)?.and(common.greater(0))
}
