//! Greedy non-maximum suppression (NMS). The boxes that take part leave a heap by falling score, and each is tested
//! against those that have been selected, a vector at a time.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use ferrule_runtime::Result;
use ferrule_runtime::tensor_core::limits;

use crate::binder::Binder;
use crate::frame::{Frame, Launch, launch};
use crate::number::Number;

/// The selected boxes that are tested at once.
const LANES: usize = 16;

/// A box: its least corner, and its greatest.
type Edges = [f32; 4];

pub(super) fn bind(binder: Binder<'_>) -> Result<Box<dyn Launch>> {
    let inputs = [binder.input(0)?, binder.input(1)?, binder.input(2)?];
    let output = binder.output()?;
    let [_, classes, count] = inputs[1].around(1);
    let (limit, _) = binder.rows()?;
    Ok(launch(move |frame| {
        let boxes = frame.values::<Edges>(&inputs[0]);
        let scores = frame.values::<f32>(&inputs[1]);
        let threshold = frame.values::<f32>(&inputs[2])[0];
        frame.fill(&output, limit, 16 * count, |first, results: &mut [i32]| {
            for (row, selected) in (first..).zip(results.chunks_mut(limit)) {
                let boxes = &boxes[row / classes * count..][..count];
                select(frame, boxes, &scores[row * count..][..count], threshold, selected)?;
            }
            Ok(())
        })
    }))
}

fn select(frame: &Frame<'_>, boxes: &[Edges], scores: &[f32], threshold: f32, selected: &mut [i32]) -> Result<()> {
    let takes_part = |score: f32| score > f32::NEG_INFINITY;
    let (mut candidates, _charge) = limits::reserve(scores.iter().filter(|&&score| takes_part(score)).count())?;
    let numbered = (0..).zip(scores).filter(|(_, score)| takes_part(**score));
    candidates.extend(numbered.map(|(index, score): (i32, _)| (score.sort_key() as u32, Reverse(index))));
    let (mut kept, _charge) =
        limits::reserve::<[[f32; LANES]; 4]>(candidates.len().min(selected.len()).div_ceil(LANES))?;
    let mut candidates = BinaryHeap::from(candidates);
    let mut count = 0;
    selected.fill(-1);
    frame.vectorized::<f32, _>(
        #[inline(always)]
        || {
            while count < selected.len()
                && !frame.should_stop(candidates.len(), 64 + count)
                && let Some((_, Reverse(index))) = candidates.pop()
            {
                let edges = boxes[index as usize];
                if overlaps_any(&kept, edges, threshold) {
                    continue;
                }
                if count % LANES == 0 {
                    kept.push([[0.0; LANES]; 4]);
                }
                for (lanes, edge) in kept[count / LANES].iter_mut().zip(edges) {
                    lanes[count % LANES] = edge;
                }
                selected[count] = index;
                count += 1;
            }
        },
    );
    Ok(())
}

/// An empty box, such as that of an unused lane, overlaps nothing.
#[inline(always)]
fn overlaps_any(kept: &[[[f32; LANES]; 4]], edges: Edges, threshold: f32) -> bool {
    let area = (edges[2] - edges[0]) * (edges[3] - edges[1]);
    for [top, left, bottom, right] in kept {
        let mut overlaps = false;
        for lane in 0..LANES {
            let height = (bottom[lane].min(edges[2]) - top[lane].max(edges[0])).max(0.0);
            let width = (right[lane].min(edges[3]) - left[lane].max(edges[1])).max(0.0);
            let common = height * width;
            let other_area = (bottom[lane] - top[lane]) * (right[lane] - left[lane]);
            overlaps |= (common / (area + other_area - common) > threshold) & (common > 0.0);
        }
        if overlaps {
            return true;
        }
    }
    false
}
