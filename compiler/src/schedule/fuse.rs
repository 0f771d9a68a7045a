//! Operator fusion: groups the nodes of a graph into kernels.
//!
//! A group is a set of maps of one shape, perhaps headed by an operation whose epilogue they are, or ended by a
//! reduction whose prologue they are. It usually runs at the place of its last node. That is sound as long as nothing
//! outside has read from it before, so a group is *open* to new members only until something does. Its values that
//! are read later become extra outputs: nothing is ever computed twice.

use ferrule_graph::{Graph, Node, Op, Program, Size};

/// Bounds the size of generated kernels and the time to compile them. An epilogue has at most so many steps.
const MAX_NODES: usize = 48;
/// Bounds the number of buffers that a kernel takes, which a GPU passes in a small block of constants.
const MAX_BUFFERS: usize = 10;
/// The same for a kernel that is only a map, and has no other constants. An optimiser's update fits.
const MAX_MAP_BUFFERS: usize = 14;

pub(super) struct Group<'g> {
    /// In the graph's order.
    pub(super) nodes: Vec<Node<'g>>,
    /// Those whose values are read outside.
    pub(super) outputs: Vec<Node<'g>>,
}

struct Fuser<'g> {
    /// The members of the group that ends with each node; empty for other nodes.
    members: Vec<Vec<Node<'g>>>,
    /// For each node, the last node of its group.
    last: Vec<usize>,
    /// For the last node of each group, whether more may join.
    open: Vec<bool>,
    /// For each node, how often other nodes and the graph's outputs read it.
    reads: Vec<usize>,
    /// For each node, whether a reduction is all that reads it.
    is_only_reduced: Vec<bool>,
}

/// Every node in exactly one group, and the groups in an order in which they can run. A weight is alone in its
/// group, and without `takes_epilogue` every node is.
pub(super) fn fuse<'g>(
    graph: &'g Graph,
    is_weight: &[bool],
    takes_epilogue: Option<&dyn Fn(Node<'_>) -> bool>,
) -> Vec<Group<'g>> {
    let mut reads = vec![0; graph.len()];
    let all_reads = graph.nodes().flat_map(Node::inputs).chain(graph.outputs().map(|(_, node)| node));
    for node in all_reads {
        reads[node.index()] += 1;
    }
    let members = graph.nodes().map(|node| vec![node]).collect();
    let mut is_only_reduced = vec![false; graph.len()];
    for reduced in graph.nodes().filter(|node| matches!(node.op(), Op::Reduce { .. })).map(|node| node.input(0).index())
    {
        is_only_reduced[reduced] = reads[reduced] == 1;
    }
    let open = vec![false; graph.len()];
    let mut fuser = Fuser { members, last: (0..graph.len()).collect(), open, reads, is_only_reduced };

    for node in graph.nodes().filter(|node| !is_weight[node.index()]) {
        let is_map = program_of(node).is_some();
        if is_map || matches!(node.op(), Op::Reduce { .. }) {
            // The latest input first: of two convolutions that meet in a sum, the later one then takes it.
            let mut inputs: Vec<Node<'_>> = node.inputs().collect();
            inputs.sort_by_key(|input| std::cmp::Reverse(fuser.last[input.index()]));
            for input in inputs {
                fuser.try_join(input, node);
            }
        }
        fuser.close_inputs_of(node);
        let is_head = node.op().may_take_epilogue();
        fuser.open[node.index()] =
            takes_epilogue.is_some_and(|takes_epilogue| is_map || (is_head && takes_epilogue(node)));
    }
    let places = fuser.places();
    let mut order: Vec<usize> = (0..graph.len()).filter(|&last| !fuser.members[last].is_empty()).collect();
    order.sort_by_key(|&last| places[last]);
    let groups = order.into_iter().map(|last| &fuser.members[last]);
    groups.map(|nodes| Group { nodes: nodes.clone(), outputs: fuser.read_outside(nodes) }).collect()
}

impl<'g> Fuser<'g> {
    /// Where each group runs, by its last node. One whose head frees more than it writes, as the gradient of a weight does,
    /// runs as soon as it can, however late its epilogue stands in the graph.
    fn places(&self) -> Vec<usize> {
        let mut places: Vec<usize> = (0..self.members.len()).collect();
        let elements = |node: Node<'_>| Size::product(node.shape()).estimate();
        for (last, nodes) in self.members.iter().enumerate() {
            if nodes.iter().any(|node| matches!(node.op(), Op::Input | Op::Constant(_))) {
                places[last] = 0;
                continue;
            }
            let Some(&head) = nodes.iter().find(|node| program_of(**node).is_none()) else { continue };
            let is_reduction = matches!(head.op(), Op::Reduce { .. });
            if is_reduction || nodes.len() == 1 || head.inputs().any(|input| elements(input) <= elements(head)) {
                continue;
            }
            let operands = nodes.iter().flat_map(|node| node.inputs()).filter(|input| self.last[input.index()] != last);
            places[last] = operands.map(|input| places[self.last[input.index()]]).fold(head.index(), usize::max);
        }
        places
    }

    /// Moves the group of `input` into that of `node`, if they can be one kernel.
    fn try_join(&mut self, input: Node<'g>, node: Node<'g>) {
        let from = self.last[input.index()];
        let to = node.index();
        if from == to || !self.open[from] {
            return;
        }
        // As the reduction's prologue the map is not stored, and `input` is stored anyway.
        let reads_nothing_else = || node.inputs().all(|own| own == input || own.shape() != node.shape());
        let is_read_elsewhere = self.reads[input.index()] > node.inputs().filter(|own| *own == input).count();
        if self.is_only_reduced[to] && is_read_elsewhere && reads_nothing_else() {
            return;
        }
        let mut nodes = [&self.members[from][..], &self.members[to]].concat();
        nodes.sort_by_key(|node| node.index());
        let outputs = self.read_outside(&nodes);
        let operations = nodes.iter().filter(|node| program_of(**node).is_none()).count();
        let programs = || nodes.iter().filter_map(|node| program_of(*node));
        let is_too_large_to_attach = || {
            let steps = programs().flat_map(Program::instrs).filter(|(instr, _)| instr.reads().next().is_some());
            programs().any(Program::has_loops) || (steps.count() > MAX_NODES && !matches!(node.op(), Op::Reduce { .. }))
        };
        let makes_a_table = nodes.iter().flat_map(|member| tables_of(*member)).any(|table| nodes.contains(&table));
        if makes_a_table || (operations > 0 && is_too_large_to_attach()) {
            return;
        }
        let fits = match node.op() {
            Op::Reduce { .. } => outputs == [node],
            _ => input.shape() == node.shape(),
        };
        let buffers = if operations == 0 { MAX_MAP_BUFFERS } else { MAX_BUFFERS };
        let is_small = nodes.len() <= MAX_NODES && outputs.len() + external_inputs(&nodes).len() <= buffers;
        if fits && is_small && operations <= 1 {
            for member in nodes.iter() {
                self.last[member.index()] = to;
            }
            self.members[from].clear();
            self.members[to] = nodes;
        }
    }

    fn close_inputs_of(&mut self, node: Node<'g>) {
        for input in node.inputs() {
            self.open[self.last[input.index()]] = false;
        }
    }

    fn read_outside(&self, nodes: &[Node<'g>]) -> Vec<Node<'g>> {
        let inside =
            |node: &Node<'g>| nodes.iter().flat_map(|user| user.inputs()).filter(|input| input == node).count();
        nodes.iter().filter(|node| self.reads[node.index()] > inside(node)).copied().collect()
    }
}

/// The program of a map or a formula.
pub(super) fn program_of(node: Node<'_>) -> Option<&Program> {
    if let Op::Map(program) | Op::Formula { program, .. } = node.op() { Some(program) } else { None }
}

/// The inputs that a formula takes as tables.
pub(super) fn tables_of(node: Node<'_>) -> impl ExactSizeIterator<Item = Node<'_>> {
    let tables = if let Op::Formula { tables, .. } = node.op() { *tables } else { 0 };
    node.inputs().skip(node.inputs().len() - tables)
}

fn external_inputs(nodes: &[Node<'_>]) -> Vec<usize> {
    let inputs = nodes.iter().flat_map(|node| node.inputs()).filter(|input| !nodes.contains(input));
    let mut indices: Vec<usize> = inputs.map(Node::index).collect();
    indices.sort_unstable();
    indices.dedup();
    indices
}
