//! Moves maps in front of the reshapes and permutations that they follow, up to the operation that feeds those.
//!
//! Such a view only renames elements, so `f(view(y), z) = view(f(y, view⁻¹(z)))` for any element-wise `f`. The map
//! then touches the operation and can be its epilogue: the bias of a 1-D convolution, the activation after a matmul
//! of flattened rows, the scale of attention's queries. It is moved only where undoing the view copies nothing.

use std::ops::Range;

use ferrule_graph::rewrite::{Rewriter, rewrite_deferring};
use ferrule_graph::{Graph, Node, Op, Result, Shape, Size, Var, View};

use super::pattern::{Readers, has_index};

/// The most views that one map is moved through.
const MAX_VIEWS: usize = 4;

pub(super) fn hoist_maps(graph: &Graph) -> Result<Graph> {
    // Whether each node is a matmul or a composite, or follows from one by maps and views of its own size.
    let mut follows_operation = vec![false; graph.len()];
    for node in graph.nodes() {
        follows_operation[node.index()] = match node.op() {
            Op::View(View::Reshape | View::Permute(_)) => follows_operation[node.input(0).index()],
            Op::Map(_) => node.inputs().any(|input| follows_operation[input.index()] && input.shape() == node.shape()),
            Op::Formula { .. } => false,
            op => op.may_take_epilogue(),
        };
    }
    let readers = Readers::of(graph);
    // Whether a value is a view of one that something else reads too. The map cannot be its epilogue then, and moving
    // it would only part it from the maps that follow.
    let views_a_shared_value = |mut node: Node<'_>| {
        let is_view = matches!(node.op(), Op::View(_));
        while let Op::View(_) = node.op() {
            node = node.input(0);
        }
        is_view && readers.count(node) > 1
    };
    rewrite_deferring(graph, |new, node| {
        let Op::Map(program) = node.op() else { return Ok(undone_reshape(new, node)) };
        let is_main = |&i: &usize| follows_operation[node.input(i).index()] && node.input(i).shape() == node.shape();
        let main = (0..node.inputs().len()).filter(is_main).max_by_key(|&i| node.input(i).index());
        let Some(main) = main.filter(|&main| !views_a_shared_value(node.input(main))) else { return Ok(None) };
        if has_index(program) {
            return Ok(None);
        }
        let mut operands = new.inputs(node);
        let mut views = Vec::new();
        loop {
            let (view, source) = match operands[main].op_and_input() {
                (Op::Map(_), _) => break,
                (op, _) if op.may_take_epilogue() => break,
                (Op::View(view), Some(source)) => (view, source),
                _ => return Ok(None),
            };
            let before = source.shape();
            let after = operands[main].shape();
            let undone = operands.iter().map(|&operand| undo(&view, &before, &after, operand));
            let Some(undone) = undone.collect::<Result<Option<Vec<_>>>>()? else { return Ok(None) };
            if views.len() == MAX_VIEWS {
                return Ok(None);
            }
            operands = undone;
            operands[main] = source;
            views.push((view, after));
        }
        let mut value = new.builder().node(node.op().clone(), &operands, node.dtype(), operands[main].shape())?;
        for (view, shape) in views.into_iter().rev() {
            value = value.apply_view(view, shape)?;
        }
        Ok(Some(value))
    })
}

/// The value that `node` restores, if it is a reshape that takes back another. Maps that stood between the two have moved.
fn undone_reshape<'b>(new: &Rewriter<'b>, node: Node<'_>) -> Option<Var<'b>> {
    let reshaped = node.inputs().next().filter(|_| *node.op() == Op::View(View::Reshape))?;
    match new.var(reshaped).op_and_input() {
        (Op::View(View::Reshape), source) => source.filter(|source| source.shape() == *node.shape()),
        _ => None,
    }
}

/// The operand that broadcasts to `before` as `operand` does to `after`, where `view` turns the one into the other.
fn undo<'g>(view: &View, before: &Shape<Size>, after: &Shape<Size>, operand: Var<'g>) -> Result<Option<Var<'g>>> {
    let mut shape: Shape<Size> =
        std::iter::repeat_n(Size::ONE, after.rank() - operand.rank()).chain(operand.shape()).collect();
    let aligned = operand.apply_view(View::Reshape, shape.clone())?;
    match view {
        View::Permute(order) => {
            let mut inverse = vec![0; order.len()];
            for (axis, &source) in order.iter().enumerate() {
                inverse[source] = axis;
            }
            // An operand whose elements keep their order can still be reshaped further up.
            let keeps_order = inverse.iter().filter(|&&axis| shape[axis] != 1).is_sorted();
            let moved = inverse.iter().map(|&axis| shape[axis].clone()).collect();
            if keeps_order { aligned.apply_view(View::Reshape, moved) } else { aligned.permute(&inverse) }.map(Some)
        }
        View::Reshape => {
            let mut target = before.clone();
            for (old, new) in groups(before, after) {
                let own = &shape[new.clone()];
                let is_permuted =
                    || matches!(operand.op(), Op::View(View::Permute(_) | View::Slice { .. } | View::Broadcast));
                let merges = after[new.clone()].iter().filter(|size| **size != 1).count() > 1;
                if own.iter().all(|size| *size == 1) {
                    target[old].fill(Size::ONE);
                } else if *own != after[new.clone()] || (merges && is_permuted()) {
                    // Only a constant can be spelled out along the axes that it shares with the group.
                    let spelled_out = Size::product(&after[new.clone()]).known().filter(|&len| len <= 4096);
                    if spelled_out.is_none() || !operand.is_constant() {
                        return Ok(None);
                    }
                    shape[new.clone()].clone_from_slice(&after[new]);
                }
            }
            aligned.apply_view(View::Broadcast, shape)?.apply_view(View::Reshape, target).map(Some)
        }
        _ => Ok(None),
    }
}

/// Cuts two shapes of one size into the shortest runs of axes whose products are equal.
fn groups(a: &[Size], b: &[Size]) -> Vec<(Range<usize>, Range<usize>)> {
    let mut cuts = vec![(0, 0)];
    for i in 1..a.len() {
        let product = Size::product(&a[..i]);
        let from = cuts.last().map_or(0, |cut| cut.1);
        // A product of 0 says nothing about where elements go.
        let same = (from + 1..b.len()).find(|&j| Size::product(&b[..j]) == product && product != 0);
        if let Some(j) = same {
            cuts.push((i, j));
        }
    }
    cuts.push((a.len(), b.len()));
    cuts.windows(2).map(|pair| (pair[0].0..pair[1].0, pair[0].1..pair[1].1)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use ferrule_graph::{Builder, DType, Tensor, interpret, shape};

    fn counting(shape: &[usize]) -> Tensor {
        Tensor::from_fn(DType::I64, shape, |i| (i * i % 17) as i64).unwrap()
    }

    #[test]
    fn maps_reach_their_matmul_where_the_operand_allows() -> Result<()> {
        // The other operand's shape, whether it is constant, and whether the map can move.
        let cases: [(&[usize], bool, bool); 6] = [
            (&[], false, true),
            (&[2, 1, 4], false, true),
            (&[2, 1, 1], true, true),
            (&[2, 1, 1], false, false),
            (&[5, 1, 3, 1], false, true),
            (&[3, 1], false, false),
        ];
        for (shape, is_constant, moves) in cases {
            let g = Builder::new();
            let x = g.input("x", DType::I64, shape![g.symbol("n"), 3, 6])?;
            let fed = g.input("z", DType::I64, shape)?;
            let rows = x.reshape([-1, 6])?.matmul(g.constant(counting(&[6, 8])))?;
            let heads = rows.reshape(shape![x.size(0)?, 3, 2, 4])?.transpose(1, 2)?;
            g.output("y", ((heads - if is_constant { g.constant(counting(shape)) } else { fed })? * 3)?)?;
            let graph = g.finish();
            let inputs = [counting(&[5, 3, 6]), counting(shape)];

            let hoisted = hoist_maps(&graph)?;
            assert_eq!(interpret(&hoisted, &inputs)?, interpret(&graph, &inputs)?, "{hoisted}");
            let reads_matmul =
                |node: ferrule_graph::Node<'_>| node.op().name() == "Sub" && *node.input(0).op() == Op::MatMul;
            assert_eq!(hoisted.nodes().any(reads_matmul), moves, "{shape:?}: {hoisted}");
        }
        Ok(())
    }
}
