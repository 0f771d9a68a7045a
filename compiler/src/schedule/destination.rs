//! Lets a kernel write straight into the concatenation or padding that its result goes to.

use std::mem::replace;

use ferrule_graph::{Node, Op, Size, View};

use super::lower::Lowering;
use super::operand::row_major;
use super::{Operand, Storage};

/// The most views, concatenations and paddings that a result is written through.
const MAX_STEPS: usize = 32;

impl<'g> Lowering<'g> {
    /// The part of a larger buffer where `node` ends up, if one concatenation or padding is all that reads it.
    /// `order` is how the node would lie by itself.
    pub(super) fn destination(&mut self, node: Node<'g>, order: &[usize]) -> Option<Operand> {
        self.destination_within(MAX_STEPS, node, order)
    }

    /// The place of a concatenation or a padding, which the first of its parts to need it settles.
    pub(super) fn whole(&mut self, node: Node<'g>, order: &[usize]) -> Operand {
        self.whole_within(MAX_STEPS, node, order)
    }

    fn destination_within(&mut self, steps: usize, node: Node<'g>, order: &[usize]) -> Option<Operand> {
        let [(reader, input)] = self.readers[node.index()][..] else { return None };
        let steps = steps.checked_sub(1)?;
        let back = match reader.op() {
            Op::View(View::Reshape) => View::Reshape,
            Op::View(View::Permute(forth)) => {
                let back = (0..forth.len()).filter_map(|axis| forth.iter().position(|&source| source == axis));
                View::Permute(back.collect())
            }
            Op::Concat { .. } | Op::Pad { .. } => {
                let whole = self.whole_within(steps, reader, order);
                return Some(self.part(&whole, reader, input));
            }
            _ => return None,
        };
        self.destination_within(steps, reader, &row_major(reader.shape().rank()))?.view(&back, node.shape())
    }

    fn whole_within(&mut self, steps: usize, node: Node<'g>, order: &[usize]) -> Operand {
        if !self.places.contains_key(&node.index()) {
            let order = self.order_for_reader(node).unwrap_or_else(|| order.to_vec());
            let destination = self.destination_within(steps, node, &order);
            let place =
                destination.unwrap_or_else(|| self.allocate(Storage::Scratch, node.dtype(), node.shape(), &order));
            self.places.insert(node.index(), place);
        }
        self.at(node)
    }

    /// Where input number `input` of a concatenation or a padding lies in its `whole`.
    pub(super) fn part(&mut self, whole: &Operand, node: Node<'_>, input: usize) -> Operand {
        let shape = node.input(input).shape();
        match node.op() {
            Op::Pad { before, .. } => {
                let axes = before.iter().zip(shape).enumerate();
                axes.fold(whole.clone(), |view, (axis, (start, len))| view.slice(axis, start, len, 1))
            }
            &Op::Concat { axis } => {
                let start = |end: &mut Size, part: Node<'_>| Some(replace(end, &*end + &part.shape()[axis]));
                let starts = || node.inputs().scan(Size::ZERO, start).collect();
                whole.slice(axis, &self.starts.entry(node.index()).or_insert_with(starts)[input], &shape[axis], 1)
            }
            _ => whole.clone(),
        }
    }
}

/// The blocks of a padding's `whole` that its input does not cover. No two overlap.
pub(super) fn borders(whole: &Operand, before: &[Size], inside: &[Size]) -> Vec<Operand> {
    let mut rest = whole.clone();
    let mut borders = Vec::new();
    for (axis, (start, len)) in before.iter().zip(inside).enumerate() {
        let end = start + len;
        let sides = [(&Size::ZERO, start.clone()), (&end, &whole.shape[axis] - &end)];
        borders.extend(sides.iter().filter(|(_, len)| *len != 0).map(|(start, len)| rest.slice(axis, start, len, 1)));
        rest = rest.slice(axis, start, len, 1);
    }
    borders
}
