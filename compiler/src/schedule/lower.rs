//! Layout assignment: turns fused groups into kernels, and gives every value a place in a buffer.
//!
//! A result takes the order of axes that costs least: channels-last after a convolution, that of its operands
//! after a map, and that of its reader where a transposition follows. A copy is made only where a kernel needs an
//! order that its input lacks, or where strides cannot express a reshape.

use std::collections::{HashMap, HashSet};

use ferrule_graph::{DType, Graph, Instr, Node, Op, Program, Reg, Shape, Size, View};

use super::KernelInfo;
use super::destination::{borders, hosts};
use super::exactness::needs_plain_sums;
use super::fuse::{Group, program_of, tables_of};
use super::operand::{channels_last, row_major};
use super::updates::{self, Update};
use super::{Buffer, Kernel, Operand, Schedule, Storage};

pub(super) struct Lowering<'g> {
    schedule: Schedule,
    /// Where each node's value lies, by the node's index. Values inside a kernel lie nowhere.
    pub(super) places: HashMap<usize, Operand>,
    /// The nodes that read each node, by its index, and as which of their inputs.
    pub(super) readers: Vec<Vec<(Node<'g>, usize)>>,
    /// Where each input of a concatenation starts, by the node's index.
    pub(super) starts: HashMap<usize, Vec<Size>>,
    /// The longest concatenation that begins with all the parts of another, by the index of that one, which lies in it.
    pub(super) hosts: HashMap<usize, Node<'g>>,
    /// How many parts of each such concatenation are in their places.
    joined: HashMap<usize, usize>,
    /// The buffers that hold a value which is read beside the concatenation that it is a part of.
    pub(super) shared: HashSet<usize>,
    /// Dense copies that have been made, by the node's index and the order.
    copies: HashMap<(usize, Vec<usize>), Operand>,
    /// How often nodes and the graph's outputs read each node.
    reads: Vec<usize>,
    /// For each node that [updates] an input, by its index, the symbol that says whether it copies that.
    update_copies: HashMap<usize, Size>,
}

pub(super) fn lower<'g>(graph: &'g Graph, is_weight: &[bool], groups: &[Group<'g>], has_updates: bool) -> Schedule {
    let mut readers = vec![Vec::new(); graph.len()];
    for node in graph.nodes() {
        for (position, input) in node.inputs().enumerate() {
            readers[input.index()].push((node, position));
        }
    }
    let ty = |(_, node): (&str, Node<'_>)| (node.dtype(), node.shape().clone());
    let inputs = graph.inputs().map(ty).collect();
    let outputs = graph.outputs().map(ty).collect();
    let mut reads: Vec<usize> = readers.iter().map(Vec::len).collect();
    for (_, node) in graph.outputs() {
        reads[node.index()] += 1;
    }
    let (found, updates) = if has_updates { updates::find(graph, &reads) } else { Default::default() };
    let updated: HashSet<usize> = found.iter().map(|update| update.node.index()).collect();
    let joins_in_place = |node: Node<'_>| !is_weight[node.index()] && !updated.contains(&node.index());
    let mut lowering = Lowering {
        schedule: Schedule { inputs, outputs, updates, ..Schedule::default() },
        places: HashMap::new(),
        readers,
        starts: HashMap::new(),
        hosts: hosts(graph, &joins_in_place),
        joined: HashMap::new(),
        shared: HashSet::new(),
        copies: HashMap::new(),
        reads,
        update_copies: HashMap::new(),
    };
    for update in &found {
        lowering.place_update(update);
    }
    for (position, (_, node)) in graph.inputs().enumerate() {
        let (dtype, stored) = lowering.schedule.inputs[position].clone();
        let whole = lowering.allocate(Storage::Input(position), dtype, &stored, &row_major(stored.rank()));
        lowering.places.insert(node.index(), Operand { shape: node.shape().clone(), ..whole });
    }
    for group in groups {
        let node = group.nodes[0];
        let needs_kernel = || match node.op() {
            Op::View(view) => lowering.at(node.input(0)).view(view, node.shape()).is_none(),
            _ => true,
        };
        let storage = match node.op() {
            Op::Constant(tensor) => Storage::Constant(tensor.clone()),
            _ if is_weight[node.index()] && needs_kernel() => {
                Storage::Derived(Box::new(graph.subgraph(&[], &[node.value()])))
            }
            _ => {
                lowering.group(group);
                continue;
            }
        };
        lowering.place(node, storage, &row_major(node.shape().rank()));
    }
    for (position, (_, node)) in graph.outputs().enumerate() {
        lowering.output(position, node);
    }
    lowering.schedule
}

impl<'g> Lowering<'g> {
    /// Puts an update in its output's buffer. If it grows, both of its ports get a capacity.
    fn place_update(&mut self, &Update { input, output, node, group }: &Update<'g>) {
        let Schedule { inputs, outputs, updates, .. } = &mut self.schedule;
        let mut stored = node.shape().clone();
        if let Some(growth) = &updates[group].growth {
            inputs[input].1[growth.axis] = growth.old_capacity.clone();
            stored[growth.axis] = growth.new_capacity.clone();
            outputs[output].1 = stored.clone();
        }
        self.update_copies.insert(node.index(), updates[group].copies.clone());
        let whole = self.allocate(Storage::Output(output), node.dtype(), &stored, &row_major(stored.rank()));
        self.places.insert(node.index(), Operand { shape: node.shape().clone(), ..whole });
    }

    /// Copies the value that a concatenation or a scatter starts from, which an update in place need not do.
    fn copy_start(&mut self, from: Operand, mut to: Operand, node: Node<'g>) {
        if let Some(copies) = self.update_copies.get(&node.index()) {
            to.shape[0] = &to.shape[0] * copies;
        }
        self.copy(from, to, node);
    }

    fn group(&mut self, group: &Group<'g>) {
        let node = group.nodes.iter().copied().find(|&node| program_of(node).is_none()).unwrap_or(group.nodes[0]);
        match node.op() {
            Op::Input => {}
            Op::View(view) => self.view(node, view),
            Op::Pad { .. } | Op::Concat { .. } => self.join(node),
            Op::Scatter { .. } => self.scatter(node),
            Op::Gather { .. } | Op::Algorithm(_) if self.along_own_order(node) => {}
            _ => self.compute(group, node),
        }
    }

    /// Runs an operation that works along one axis in the order in which its data lies, so that an image stays
    /// channels-last. Returns whether that order is another than the usual, and it has done so.
    fn along_own_order(&mut self, node: Node<'g>) -> bool {
        let data = self.at(node.input(0));
        let order = data.order();
        let rank = order.len();
        let mut op = node.op().clone();
        let axis = match &mut op {
            Op::Gather { axis } if node.shape().rank() == rank => Some(axis),
            Op::Algorithm(algorithm) => algorithm.axis_mut(),
            _ => None,
        };
        let is_stored =
            matches!(self.schedule.buffers[data.buffer].storage, Storage::Constant(_) | Storage::Derived(_));
        let Some(axis) = axis.filter(|_| order != row_major(rank) && data.is_dense_in(&order) && !is_stored) else {
            return false;
        };
        *axis = order.iter().take_while(|own| *own != axis).count();
        let permuted = |operand: &Operand| {
            let shape = order.iter().map(|&axis| operand.shape[axis].clone()).collect();
            Operand {
                offset: operand.offset.clone(),
                ..Operand::dense(operand.buffer, operand.dtype, &shape, &row_major(rank))
            }
        };
        let mut inputs = vec![permuted(&data)];
        inputs.extend(node.inputs().skip(1).map(|input| self.dense(input, &row_major(input.shape().rank()), node)));
        let output = permuted(&self.outputs(&Group { nodes: vec![node], outputs: vec![node] }, node, &order)[0]);
        self.push_plain(op, inputs, output, node);
        true
    }

    /// Adds a kernel without an epilogue.
    fn push_plain(&mut self, op: Op, inputs: Vec<Operand>, output: Operand, node: Node<'g>) {
        self.schedule.kernels.push(Kernel {
            op: Some(op),
            prologue: None,
            inputs,
            program: Program::single(Instr::Produced, node.dtype()),
            operands: Vec::new(),
            tables: Vec::new(),
            shape: output.shape.clone(),
            outputs: vec![output],
            needs_plain_sums: false,
            info: info(&[node]),
        });
    }

    fn view(&mut self, node: Node<'g>, view: &View) {
        let source = node.input(0);
        let viewed =
            self.at(source).view(view, node.shape()).or_else(|| self.reshaped_image(node)).unwrap_or_else(|| {
                let dense = self.dense(source, &row_major(source.shape().rank()), node);
                let reshaped = Operand::dense(dense.buffer, dense.dtype, node.shape(), &row_major(node.shape().rank()));
                Operand { offset: dense.offset, ..reshaped }
            });
        self.places.insert(node.index(), viewed);
    }

    /// Copies a channels-last image into a reshape that keeps its channels, as a resizing or a pixel shuffle does,
    /// so that it stays channels-last.
    fn reshaped_image(&mut self, node: Node<'g>) -> Option<Operand> {
        let from = self.at(node.input(0));
        let shape = node.shape();
        let channels = shape.get(1).filter(|channels| shape.rank() > 2 && **channels != 1)?;
        let axis = (1..from.shape.rank()).find(|&axis| from.shape[axis] != 1)?;
        if from.shape[0] != shape[0] || from.shape[axis] != *channels || from.strides[axis] != 1 {
            return None;
        }
        let order = channels_last(shape.rank());
        if self.order_for_reader(node).is_some_and(|wanted| wanted != order) {
            return None;
        }
        let as_source = |place: &Operand| place.view(&View::Reshape, &from.shape);
        as_source(&Operand::dense(0, node.dtype(), shape, &order))?;
        let destination = self.destination(node, &order).filter(|place| as_source(place).is_some());
        let place = destination.unwrap_or_else(|| self.allocate(Storage::Scratch, node.dtype(), shape, &order));
        let to = as_source(&place)?;
        self.copy(from, to, node);
        Some(place)
    }

    /// Completes a concatenation or a padding with the parts that were not written in place.
    fn join(&mut self, node: Node<'g>) {
        let parts: Vec<Operand> = node.inputs().map(|part| self.at(part)).collect();
        let whole = self.whole(node, &order_like(&parts, node.shape()));
        let joined = self.joined.entry(self.host(node).index()).or_default();
        let first = std::mem::replace(joined, parts.len().max(*joined));
        for (input, from) in parts.into_iter().enumerate().skip(first) {
            let to = self.part(&whole, node, input);
            if from.buffer == to.buffer && from.offset == to.offset {
                continue;
            }
            if input == 0 {
                self.copy_start(from, to, node);
            } else {
                self.copy(from, to, node);
            }
        }
        if let Op::Pad { before, value } = node.op() {
            for border in borders(&whole, before, node.input(0).shape()) {
                let program = Program::single(Instr::Const(*value), node.dtype());
                let info = KernelInfo::new("Fill", node.origins().into());
                self.schedule.kernels.push(Kernel::map(program, Vec::new(), border, info));
            }
        }
    }

    fn scatter(&mut self, node: Node<'g>) {
        let indices = self.dense(node.input(1), &[0], node);
        let mut updates = self.at(node.input(2));
        let dense = Operand::dense(0, updates.dtype, &updates.shape, &row_major(updates.shape.rank()));
        let has_dense_rows = updates.strides.iter().skip(2).eq(dense.strides.iter().skip(2));
        if !has_dense_rows || !matches!(node.op(), Op::Scatter { axis: 1, .. }) {
            updates = self.dense(node.input(2), &row_major(updates.shape.rank()), node);
        }
        let inputs = vec![indices, updates];
        let order = row_major(node.shape().rank());
        let data = self.at(node.input(0));
        let output = if self.is_dead_after_read(node.input(0)) && data.is_dense_in(&order) {
            Operand { offset: data.offset, ..Operand::dense(data.buffer, data.dtype, node.shape(), &order) }
        } else {
            let placed = self.places.get(&node.index()).cloned();
            let output = placed.unwrap_or_else(|| self.allocate(Storage::Scratch, node.dtype(), node.shape(), &order));
            self.copy_start(data, output.clone(), node);
            output
        };
        self.places.insert(node.index(), output.clone());
        self.push_plain(node.op().clone(), inputs, output, node);
    }

    /// Whether the only reader of `node` may overwrite its buffer.
    fn is_dead_after_read(&self, node: Node<'g>) -> bool {
        let is_own = updates::unshared(node, &self.reads).is_some_and(|source| !matches!(source.op(), Op::View(_)));
        let buffer = self.at(node).buffer;
        is_own && matches!(self.schedule.buffers[buffer].storage, Storage::Scratch) && !self.shared.contains(&buffer)
    }

    /// The kernel of a group whose one node that is no map, or else whose first node, is `main`.
    fn compute(&mut self, group: &Group<'g>, main: Node<'g>) {
        let rank = main.shape().rank();
        let is_reduce = matches!(main.op(), Op::Reduce { .. });
        let shape = if is_reduce { main.input(0).shape() } else { main.shape() };
        let results = if is_reduce { &[main.input(0)][..] } else { &group.outputs };
        let mut tables: Vec<_> = group.nodes.iter().flat_map(|&node| tables_of(node)).collect();
        tables.sort_by_key(|table| table.index());
        tables.dedup();
        let (program, operands) = self.program(&group.nodes, &tables, results, shape);
        let tables = tables.into_iter().map(|table| self.dense(table, &[0], main)).collect();

        let wanted = self.order_for_reader(group.outputs[0]);
        let by_rows = || wanted.clone().filter(|order| order[rank - 1] == rank - 1).unwrap_or_else(|| row_major(rank));
        let (inputs, order) = match main.op() {
            Op::Map(_) | Op::Formula { .. } => (Vec::new(), wanted.unwrap_or_else(|| order_like(&operands, shape))),
            Op::Reduce { .. } => (Vec::new(), order_like(&operands, shape)),
            Op::MatMul => (main.inputs().map(|input| self.at(input)).collect(), by_rows()),
            Op::Attention { .. } => (self.attention_inputs(main), by_rows()),
            Op::Conv { .. } | Op::Pool { .. } | Op::GroupNorm { .. } => {
                let image = self.dense(main.input(0), &channels_last(rank), main);
                let weights = main.inputs().skip(1).map(|weights| self.at(weights));
                ([image].into_iter().chain(weights).collect(), channels_last(rank))
            }
            _ => {
                let inputs = main.inputs().map(|input| self.dense(input, &row_major(input.shape().rank()), main));
                (inputs.collect(), row_major(rank))
            }
        };
        let outputs = self.outputs(group, main, &order);
        let op = if program_of(main).is_some() { None } else { Some(main.op().clone()) };
        let shape = shape.clone();
        let info = info(&group.nodes);
        self.schedule.kernels.push(Kernel {
            op,
            prologue: None,
            inputs,
            program,
            operands,
            tables,
            shape,
            outputs,
            needs_plain_sums: needs_plain_sums(main, &self.readers),
            info,
        });
    }

    fn attention_inputs(&mut self, node: Node<'g>) -> Vec<Operand> {
        let mut scores = node.shape().clone();
        let last = node.shape().rank() - 1;
        let has_slots = matches!(node.op(), Op::Attention { has_slots: true, .. });
        scores[last] = if has_slots { &node.input(3).shape()[1] } else { &node.input(1).shape()[last - 1] }.clone();
        let input = |(position, input): (usize, Node<'g>)| match self.at(input) {
            _ if has_slots && position == 3 => self.dense(input, &row_major(2), node),
            operand if position > 2 => operand.broadcast(&scores),
            operand if operand.is_adjacent_along(last) => operand,
            _ => self.dense(input, &row_major(last + 1), node),
        };
        node.inputs().enumerate().map(input).collect()
    }

    /// Places a group's outputs in `order`, or its only one where it is going if the kernel can write it there.
    fn outputs(&mut self, group: &Group<'g>, main: Node<'g>, order: &[usize]) -> Vec<Operand> {
        let takes_strides = |destination: &Operand| match main.op() {
            Op::Map(_) | Op::Formula { .. } | Op::Reduce { .. } => true,
            Op::MatMul | Op::Attention { .. } | Op::Conv { .. } | Op::Pool { .. } | Op::GroupNorm { .. } => {
                destination.is_adjacent_along(order[order.len() - 1])
            }
            _ => destination.is_dense_in(order),
        };
        if let [node] = group.outputs[..]
            && let Some(destination) = self.destination(node, order).filter(takes_strides)
        {
            self.places.insert(node.index(), destination.clone());
            return vec![destination];
        }
        group.outputs.iter().map(|&node| self.place(node, Storage::Scratch, order)).collect()
    }

    /// The maps among `nodes` as one program that gives `results`, and what it reads.
    fn program(
        &self,
        nodes: &[Node<'g>],
        tables: &[Node<'g>],
        results: &[Node<'g>],
        shape: &Shape<Size>,
    ) -> (Program, Vec<Operand>) {
        let mut program = Program::default();
        let mut operands = Vec::new();
        let mut regs = HashMap::<usize, Reg>::new();
        let mut read = |node: Node<'g>, program: &mut Program, regs: &HashMap<usize, Reg>| {
            regs.get(&node.index()).copied().unwrap_or_else(|| {
                let operand = self.at(node).broadcast(shape);
                let position = operands.iter().take_while(|known| **known != operand).count();
                if position == operands.len() {
                    operands.push(operand);
                }
                program.push(Instr::Operand(position), node.dtype())
            })
        };
        for &node in nodes {
            let reg = match node.op() {
                Op::Map(step) | Op::Formula { program: step, .. } => {
                    let own: Vec<_> =
                        tables_of(node).filter_map(|own| tables.iter().position(|table| *table == own)).collect();
                    let inputs = node.inputs().take(node.inputs().len() - own.len());
                    let inputs: Vec<Reg> = inputs.map(|input| read(input, &mut program, &regs)).collect();
                    program.inline_with_tables(step, &inputs, &own)[0]
                }
                Op::Reduce { .. } => continue,
                _ => program.push(Instr::Produced, node.dtype()),
            };
            regs.insert(node.index(), reg);
        }
        for &result in results {
            let reg = read(result, &mut program, &regs);
            program.push_output(reg);
        }
        (program, operands)
    }

    /// The order in which the first reader of `node` that cares would like to find it.
    pub(super) fn order_for_reader(&self, node: Node<'g>) -> Option<Vec<usize>> {
        let rank = node.shape().rank();
        let preference = |(reader, _): &(Node<'g>, usize)| match reader.op() {
            Op::Conv { .. } | Op::Pool { .. } | Op::GroupNorm { .. } if reader.input(0) == node => {
                Some(channels_last(rank))
            }
            Op::Softmax | Op::Norm { .. } | Op::Attention { .. } => Some(row_major(rank)),
            Op::View(View::Permute(order)) => {
                let is_reshape = |(next, _): &(Node<'_>, usize)| *next.op() == Op::View(View::Reshape);
                let next = &self.readers[reader.index()];
                (self.readers[node.index()].len() == 1 && next.iter().all(is_reshape)).then(|| order.clone())
            }
            _ => None,
        };
        match &self.readers[node.index()][..] {
            [] => Some(row_major(rank)),
            readers => readers.iter().find_map(preference),
        }
    }

    /// Hands over the buffer that holds a graph's output as it is, or else copies.
    fn output(&mut self, position: usize, node: Node<'g>) {
        let value = self.at(node);
        let order = row_major(node.shape().rank());
        let buffer = &mut self.schedule.buffers[value.buffer];
        if matches!(buffer.storage, Storage::Output(own) if own == position) {
            return;
        }
        let fills_buffer = value.offset == 0 && value.is_dense_in(&order) && buffer.len == Size::product(node.shape());
        if fills_buffer && matches!(buffer.storage, Storage::Scratch) {
            buffer.storage = Storage::Output(position);
        } else {
            let output = self.allocate(Storage::Output(position), node.dtype(), node.shape(), &order);
            self.copy(value, output, node);
        }
    }

    /// The value of `node` without gaps in `order`, copied for `reader` if need be.
    fn dense(&mut self, node: Node<'g>, order: &[usize], reader: Node<'g>) -> Operand {
        let value = self.at(node);
        let key = (node.index(), order.to_vec());
        if value.is_dense_in(order) {
            return Operand { offset: value.offset, ..Operand::dense(value.buffer, value.dtype, &value.shape, order) };
        }
        if !self.copies.contains_key(&key) {
            let copy = self.allocate(Storage::Scratch, node.dtype(), node.shape(), order);
            self.copy(value, copy.clone(), reader);
            self.copies.insert(key.clone(), copy);
        }
        self.copies[&key].clone()
    }

    fn copy(&mut self, from: Operand, to: Operand, node: Node<'g>) {
        self.schedule.kernels.push(Kernel::copy(from, to, node.origins().into()));
    }

    pub(super) fn at(&self, node: Node<'g>) -> Operand {
        self.places[&node.index()].clone()
    }

    fn place(&mut self, node: Node<'g>, storage: Storage, order: &[usize]) -> Operand {
        let operand = self.allocate(storage, node.dtype(), node.shape(), order);
        self.places.insert(node.index(), operand.clone());
        operand
    }

    pub(super) fn allocate(&mut self, storage: Storage, dtype: DType, shape: &Shape<Size>, order: &[usize]) -> Operand {
        self.schedule.buffers.push(Buffer { storage, dtype, len: Size::product(shape) });
        Operand::dense(self.schedule.buffers.len() - 1, dtype, shape, order)
    }
}

/// The order of the first operand that has an element for each of the result's.
fn order_like(operands: &[Operand], shape: &Shape<Size>) -> Vec<usize> {
    operands.iter().find(|operand| !operand.repeats()).map_or_else(|| row_major(shape.rank()), Operand::order)
}

pub(super) fn info(nodes: &[Node<'_>]) -> KernelInfo {
    const MAX_NAMED: usize = 5;
    let mut nodes = nodes.to_vec();
    nodes.sort_by_key(|node| matches!(node.op(), Op::Map(_)));
    let mut names: Vec<String> = nodes.iter().take(MAX_NAMED).map(|node| node.op().name()).collect();
    if nodes.len() > MAX_NAMED {
        names.push(format!("{} more", nodes.len() - MAX_NAMED));
    }
    let mut seen = HashSet::new();
    let origins = nodes.iter().flat_map(|node| node.origins()).filter(|&origin| seen.insert(origin));
    KernelInfo::new(names.join("+"), origins.cloned().collect())
}
