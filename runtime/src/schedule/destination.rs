//! Lets a kernel write straight into the concatenation or padding that its result goes to.

use ferrule_graph::{Node, Op, Size, View};

use super::lower::Lowering;
use super::operand::row_major;
use super::{Operand, Storage};

impl<'g> Lowering<'g> {
    /// The part of a larger buffer where `node` ends up, if one concatenation or padding is all that reads it.
    /// `order` is how the node would lie by itself.
    pub(super) fn destination(&mut self, node: Node<'g>, order: Option<&[usize]>) -> Option<Operand> {
        let [reader] = self.readers[node.index()][..] else { return None };
        match reader.op() {
            Op::View(View::Reshape) => self.destination(reader, None)?.view(&View::Reshape, node.shape()),
            Op::View(View::Permute(forth)) => {
                let back = (0..forth.len()).filter_map(|axis| forth.iter().position(|&source| source == axis));
                self.destination(reader, None)?.view(&View::Permute(back.collect()), node.shape())
            }
            Op::Concat { .. } | Op::Pad { .. } => {
                let whole = self.whole(reader, order.unwrap_or(&row_major(node.shape().rank())));
                Some(part(&whole, reader, reader.inputs().position(|input| input == node)?))
            }
            _ => None,
        }
    }

    /// The place of a concatenation or a padding, which the first of its parts to need it settles.
    pub(super) fn whole(&mut self, node: Node<'g>, order: &[usize]) -> Operand {
        if !self.places.contains_key(&node.index()) {
            let order = self.order_for_reader(node).unwrap_or_else(|| order.to_vec());
            let destination = self.destination(node, Some(&order));
            let place =
                destination.unwrap_or_else(|| self.allocate(Storage::Scratch, node.dtype(), node.shape(), &order));
            self.places.insert(node.index(), place);
        }
        self.at(node)
    }
}

/// Where input number `input` of a concatenation or a padding lies in its `whole`.
pub(super) fn part(whole: &Operand, node: Node<'_>, input: usize) -> Operand {
    let shape = node.input(input).shape();
    match node.op() {
        Op::Pad { before, .. } => {
            let axes = before.iter().zip(shape).enumerate();
            axes.fold(whole.clone(), |view, (axis, (start, len))| view.slice(axis, start, len, 1))
        }
        &Op::Concat { axis } => {
            let start = node.inputs().take(input).fold(Size::ZERO, |start, part| start + &part.shape()[axis]);
            whole.slice(axis, &start, &shape[axis], 1)
        }
        _ => whole.clone(),
    }
}

/// The blocks of a padding's `whole` that its input does not cover. No two overlap.
pub(super) fn borders(whole: &Operand, before: &[Size], inside: &[Size]) -> Vec<Operand> {
    let (mut rest, mut borders) = (whole.clone(), Vec::new());
    for (axis, (start, len)) in before.iter().zip(inside).enumerate() {
        let end = start + len;
        let sides = [(&Size::ZERO, start.clone()), (&end, &whole.shape[axis] - &end)];
        borders.extend(sides.iter().filter(|(_, len)| *len != 0).map(|(start, len)| rest.slice(axis, start, len, 1)));
        rest = rest.slice(axis, start, len, 1);
    }
    borders
}
