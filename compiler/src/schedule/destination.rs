//! Lets a kernel write straight into the concatenation or padding that its result goes to.

use std::collections::HashMap;
use std::mem::replace;

use ferrule_graph::{Graph, Node, Op, Size, View};

use super::lower::Lowering;
use super::operand::row_major;
use super::{Operand, Storage};

/// The most views, concatenations and paddings that a result is written through.
const MAX_STEPS: usize = 32;

impl<'g> Lowering<'g> {
    /// The part of a larger buffer where `node` ends up, if one concatenation or padding reads it, and else only maps.
    /// `order` is how the node would lie by itself.
    pub(super) fn destination(&mut self, node: Node<'g>, order: &[usize]) -> Option<Operand> {
        self.destination_within(MAX_STEPS, node, order)
    }

    /// The place of a concatenation or a padding, which the first of its parts to need it settles.
    pub(super) fn whole(&mut self, node: Node<'g>, order: &[usize]) -> Operand {
        self.whole_within(MAX_STEPS, node, order)
    }

    fn destination_within(&mut self, steps: usize, node: Node<'g>, order: &[usize]) -> Option<Operand> {
        let steps = steps.checked_sub(1)?;
        let [(reader, input)] = self.readers[node.index()][..] else {
            let (host, input) = self.only_concatenation(node)?;
            let whole = self.whole_within(steps, host, order);
            self.shared.insert(whole.buffer);
            return Some(self.part(&whole, host, input));
        };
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

    /// The concatenation that `node` is a part of and its position there, if only maps read it besides.
    fn only_concatenation(&self, node: Node<'g>) -> Option<(Node<'g>, usize)> {
        let readers = self.readers[node.index()].iter().filter(|(reader, _)| !matches!(reader.op(), Op::Map(_)));
        let mut places = readers.map(|&(reader, input)| (self.host(reader), input));
        let first = places.next().filter(|(host, _)| matches!(host.op(), Op::Concat { .. }))?;
        places.all(|place| place == first).then_some(first)
    }

    /// The concatenation at whose start `node` lies, or else `node` itself.
    pub(super) fn host(&self, node: Node<'g>) -> Node<'g> {
        self.hosts.get(&node.index()).copied().unwrap_or(node)
    }

    fn whole_within(&mut self, steps: usize, node: Node<'g>, order: &[usize]) -> Operand {
        if let (Some(&host), &Op::Concat { axis }) = (self.hosts.get(&node.index()), node.op()) {
            let start = self.whole_within(steps, host, order).slice(axis, &Size::ZERO, &node.shape()[axis], 1);
            self.shared.insert(start.buffer);
            self.places.insert(node.index(), start);
        }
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

/// For the `eligible` concatenations whose parts begin a longer one, as in a DenseNet, the longest such.
pub(super) fn hosts<'g>(graph: &'g Graph, eligible: &dyn Fn(Node<'_>) -> bool) -> HashMap<usize, Node<'g>> {
    let mut families: HashMap<(usize, usize), Vec<Node<'g>>> = HashMap::new();
    for node in graph.nodes().filter(|&node| eligible(node)) {
        if let Op::Concat { axis } = *node.op() {
            families.entry((axis, node.input(0).index())).or_default().push(node);
        }
    }
    let mut hosts = HashMap::new();
    for mut family in families.into_values() {
        family.sort_by_key(|node| node.inputs().len());
        let Some(host) = family.pop() else { continue };
        let begins_host = |node: &Node<'g>| node.inputs().zip(host.inputs()).all(|(own, other)| own == other);
        hosts.extend(family.into_iter().filter(begins_host).map(|node| (node.index(), host)));
    }
    hosts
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
