//! Tree ensembles. Several walks go on in lockstep without branches, so that their loads overlap (Asadi, Lin and
//! de Vries, *Runtime optimizations for tree-based machine learning models*, 2014). A block of rows goes down one tree
//! while that is in the cache; a few rows go down several trees at once.

use std::hint::select_unpredictable;

use ferrule_runtime::Result;
use ferrule_runtime::graph::BinaryOp;
use ferrule_runtime::tensor_core::limits;

use crate::binder::Binder;
use crate::frame::{Frame, Launch, launch};
use crate::number::{Float, Number, with_float};
use crate::view::View;

/// The walks in lockstep.
const LANES: usize = 8;

/// The most rows in a block.
const BLOCK: usize = 256;

struct Forest<'a, T> {
    nodes: &'a [[i32; 4]],
    thresholds: &'a [T],
    values: &'a [T],
    /// The values in a leaf.
    width: usize,
    columns: usize,
    targets: usize,
    depth: usize,
    combine: BinaryOp,
}

pub(super) fn bind(binder: Binder<'_>, combine: BinaryOp, depth: usize) -> Result<Box<dyn Launch>> {
    let inputs = (0..5).map(|input| binder.input(input)).collect::<Result<Vec<_>>>()?;
    let output = binder.output()?;
    with_float!(output.dtype, T => launch(move |frame| predict::<T>(frame, &inputs, &output, combine, depth)))
}

fn predict<T: Float>(frame: &Frame<'_>, inputs: &[View], output: &View, combine: BinaryOp, depth: usize) -> Result<()> {
    let features = frame.values::<T>(&inputs[0]);
    let trees = frame.values::<[i32; 2]>(&inputs[3]);
    let [rows, targets, _] = output.around(1);
    let columns = inputs[0].layout.shape()[1];
    let forest = Forest {
        nodes: &frame.values(&inputs[1]),
        thresholds: &frame.values(&inputs[2]),
        values: &frame.values(&inputs[4]),
        width: inputs[4].layout.shape()[1],
        columns,
        targets,
        depth,
        combine,
    };
    let identity = match combine {
        BinaryOp::Min => f64::INFINITY,
        BinaryOp::Max => f64::NEG_INFINITY,
        _ => 0.0,
    };
    let block = rows.div_ceil(frame.context.engine.threads()).next_multiple_of(LANES).min(BLOCK);
    let work = (block * trees.len()).saturating_mul(4 * depth + forest.width);
    frame.fill(output, block * targets, work, |first, results: &mut [T]| {
        let (mut totals, _charge) = limits::reserve(block * targets)?;
        for (number, results) in (first..).zip(results.chunks_mut(block * targets)) {
            totals.clear();
            totals.resize(results.len(), identity);
            let count = results.len() / targets;
            let features = &features[number * block * columns..][..count * columns];
            let in_lockstep = count / LANES * LANES;
            for (_, &tree) in trees.iter().enumerate().take_while(|(i, _)| !frame.should_stop(*i, count * depth)) {
                for first in (0..in_lockstep).step_by(LANES) {
                    forest.add(features, std::array::from_fn(|lane| (first + lane, tree)), LANES, &mut totals);
                }
            }
            for row in in_lockstep..count {
                for some in trees.chunks(LANES) {
                    let walks = std::array::from_fn(|lane| (row, some[lane.min(some.len() - 1)]));
                    forest.add(features, walks, some.len(), &mut totals);
                }
            }
            for (result, &total) in results.iter_mut().zip(&totals) {
                *result = T::narrow(total);
            }
        }
        Ok(())
    })
}

/// The index that is nearest to `index` among the first `len`.
#[inline(always)]
fn within(index: i32, len: usize) -> usize {
    (index.max(0) as usize).min(len - 1)
}

impl<T: Float> Forest<'_, T> {
    /// Takes each of `walks`, a row and a tree, to its leaf, and adds the values of the first `count` to their totals.
    #[inline(always)]
    fn add(&self, features: &[T], walks: [(usize, [i32; 2]); LANES], count: usize, totals: &mut [f64]) {
        let nodes = self.nodes;
        let thresholds = &self.thresholds[..nodes.len()];
        assert!(!nodes.is_empty() && self.columns > 0);
        let rows = walks.map(|(row, _)| &features[row * self.columns..][..self.columns]);
        let mut reached = walks.map(|(_, [root, _])| within(root, nodes.len()));
        for _ in 0..self.depth {
            let mut moves = 0;
            for (node, row) in reached.iter_mut().zip(rows) {
                let [test, if_not, if_greater, _] = nodes[*node];
                let x = row[within(test >> 1, self.columns)];
                let is_greater = (x > thresholds[*node]) | (x.is_nan() & (test > 0) & (test & 1 == 1));
                let next = within(select_unpredictable(is_greater, if_greater, if_not), nodes.len());
                moves |= next ^ *node;
                *node = next;
            }
            if moves == 0 {
                break;
            }
        }
        let leaves = self.values.len() / self.width;
        for (node, (row, [_, target])) in reached.into_iter().zip(walks).take(count) {
            let values = &self.values[within(nodes[node][3], leaves) * self.width..][..self.width];
            let totals = &mut totals[row * self.targets + within(target, self.targets - self.width + 1)..];
            for (total, value) in totals.iter_mut().zip(values) {
                *total = total.fold(self.combine, value.widen());
            }
        }
    }
}
