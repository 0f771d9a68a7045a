//! The intermediate representation: a list of nodes, each with one operation and one result.

mod algorithm;
mod control;
mod deferred_guards;
mod display;
mod loops;
mod op;
mod operator;
mod order;
mod origin;
mod program;
mod scalar_op;
mod subgraph;
mod text;

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use smallvec::SmallVec;

pub use algorithm::{Algorithm, Cell};
pub use control::Control;
pub(crate) use control::ControlKind;
pub use deferred_guards::DeferredGuards;
pub(crate) use loops::MAX_LOOP_DEPTH;
pub use loops::{Loop, Statement};
pub use op::{Op, PoolOp, ReduceOp, View, Window};
pub use operator::Operator;
pub use origin::Origin;
pub use program::{Instr, Program, Reg};
pub use scalar_op::{BinaryOp, UnaryOp};
pub use text::{Pattern, Text, Tokenizer};

use crate::builder::OpenGraph;
use crate::error::ensure;
use crate::size::Guard;
use crate::{Argument, Bindings, DType, Result, Shape, Size, Tensor};

/// The result of one node, and that node's position in its graph.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Value(pub(crate) usize);

impl Value {
    /// The node's position: less than [`Graph::len`], and greater than that of each of its inputs.
    pub fn index(self) -> usize {
        self.0
    }
}

/// The element type and symbolic shape of a value.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Type {
    /// The type of the elements.
    pub dtype: DType,
    /// The size of each axis.
    pub shape: Shape<Size>,
}

impl Type {
    /// The type of a tensor of `dtype` and `shape`.
    pub fn new(dtype: DType, shape: impl Into<Shape<Size>>) -> Self {
        Self { dtype, shape: shape.into() }
    }

    /// The number of elements, if it depends on no symbol.
    pub fn elements(&self) -> Option<i64> {
        self.shape.iter().try_fold(1i64, |product, size| Some(product.saturating_mul(size.known()?)))
    }
}

#[derive(Clone, Debug)]
pub(crate) struct NodeData {
    pub(crate) op: Op,
    pub(crate) inputs: SmallVec<[Value; 2]>,
    pub(crate) ty: Type,
    /// Never empty.
    pub(crate) origins: SmallVec<[Origin; 1]>,
}

#[derive(Clone, Debug)]
pub(crate) struct Input {
    pub(crate) name: String,
    pub(crate) value: Value,
    /// The shape that binds symbols. The node's own may since have been found equal to a simpler one.
    pub(crate) declared: Shape<Size>,
    /// The one value for which this variant of the graph holds.
    pub(crate) pinned: Option<Tensor>,
}

/// An immutable computation with named inputs and outputs. Each node comes after its inputs.
///
/// Make one with a [`Builder`](crate::Builder). It prints as readable text.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    pub(crate) nodes: Vec<NodeData>,
    pub(crate) inputs: Vec<Input>,
    pub(crate) outputs: Vec<(String, Value)>,
    pub(crate) guards: Vec<Guard>,
    pub(crate) symbols: usize,
    /// The ids of the symbols that control-flow nodes bind while the graph runs.
    pub(crate) deferred_symbols: BTreeSet<usize>,
    /// If it assumes that free sizes which it broadcasts are equal, the form from which it is built for other calls.
    pub(crate) open: Option<Arc<OpenGraph>>,
}

impl Graph {
    /// The number of nodes, inputs and constants included.
    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    /// Whether there is no node.
    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    /// The node that makes `value`, which must be of this graph.
    pub fn node(&self, value: Value) -> Node<'_> {
        Node { graph: self, value }
    }

    /// The nodes, each after its inputs.
    pub fn nodes(&self) -> impl DoubleEndedIterator<Item = Node<'_>> + ExactSizeIterator {
        (0..self.len()).map(|index| self.node(Value(index)))
    }

    /// The inputs, in order.
    pub fn inputs(&self) -> impl ExactSizeIterator<Item = (&str, Node<'_>)> {
        self.inputs.iter().map(|input| (input.name.as_str(), self.node(input.value)))
    }

    /// The input that `value` is, if any. Inputs are in the order of their nodes.
    pub(crate) fn input_at(&self, value: Value) -> Option<&Input> {
        Some(&self.inputs[self.inputs.binary_search_by_key(&value, |input| input.value).ok()?])
    }

    /// The shape by which input number `position` binds symbols. Its node's may have been found equal to a simpler one.
    pub fn declared_shape(&self, position: usize) -> &Shape<Size> {
        &self.inputs[position].declared
    }

    /// The one value of input number `position` for which the graph holds, if it is specialised on that.
    pub fn pinned_value(&self, position: usize) -> Option<&Tensor> {
        self.inputs[position].pinned.as_ref()
    }

    /// What the graph assumes of its sizes.
    pub fn guards(&self) -> &[Guard] {
        &self.guards
    }

    /// Whether `size` has a symbol that is bound only while the graph runs.
    pub fn depends_on_data(&self, size: &Size) -> bool {
        size.symbols().iter().any(|symbol| self.deferred_symbols.contains(&symbol.id))
    }

    /// The outputs, in order.
    pub fn outputs(&self) -> impl ExactSizeIterator<Item = (&str, Node<'_>)> {
        self.outputs.iter().map(|(name, value)| (name.as_str(), self.node(*value)))
    }

    /// Binds the symbols to the shapes of `arguments`, one for each input, and checks the graph's guards.
    pub fn bind(&self, arguments: &[impl Argument]) -> Result<Bindings> {
        let wanted = self.inputs.len();
        let given = arguments.len();
        ensure!(wanted == given, "the graph takes {wanted} inputs, but {given} were given");
        let mut bindings = Bindings::default();
        // An expression such as `2·n` may come before the input that binds its symbols.
        for (input, argument) in self.inputs.iter().zip(arguments) {
            bindings.unify(&input.declared, argument.shape());
        }
        for (Input { name, value, declared, pinned }, argument) in self.inputs.iter().zip(arguments) {
            let dtype = self.node(*value).dtype();
            let shape = argument.shape();
            ensure!(argument.dtype() == dtype, "input {name:?} must be {dtype}, not {}", argument.dtype());
            ensure!(
                bindings.unify(declared, shape),
                "input {name:?} must have the shape {declared}{}, not {shape}",
                display::as_bound(declared, &bindings),
            );
            if let Some(tensor) = pinned {
                ensure!(argument.equals(tensor), "this graph holds only where input {name:?} is {tensor:?}");
            }
        }
        for guard in &self.guards {
            guard.check(&bindings)?;
        }
        Ok(bindings)
    }

    /// Whether it lacks a guard that `other` has, and so may hold for calls for which that does not.
    pub fn lacks_a_guard_of(&self, other: &Self) -> bool {
        let own: HashSet<_> = self.guards.iter().map(|guard| (&guard.left, guard.relation, &guard.right)).collect();
        other.guards.iter().any(|guard| !own.contains(&(&guard.left, guard.relation, &guard.right)))
    }

    /// Fails if a constant lies in a file that has changed since it was loaded.
    pub fn check_unchanged(&self) -> Result<()> {
        Ok(Tensor::check_all_unchanged(self.constants())?)
    }

    /// [Evicts](Tensor::evict) every constant.
    pub fn evict(&self) {
        for tensor in self.constants() {
            tensor.evict();
        }
    }

    fn constants(&self) -> impl Iterator<Item = &Tensor> {
        self.nodes.iter().filter_map(|node| match &node.op {
            Op::Constant(tensor) => Some(tensor),
            _ => None,
        })
    }

    /// The same graph with constants that [depend on no file](Tensor::detached).
    pub fn detached(mut self) -> Result<Self> {
        self.open = None;
        for node in &mut self.nodes {
            if let Op::Constant(tensor) = &mut node.op {
                *tensor = tensor.detached()?;
            }
        }
        Ok(self)
    }

    /// Only the graph's inputs and guards, which is all that [`bind`](Self::bind) needs. Keep this instead of the whole
    /// graph after compiling, so that the weights can be freed.
    pub fn interface(self) -> Self {
        Self { outputs: Vec::new(), open: None, ..self }.keeping(|_| false)
    }

    /// `roots` and all that they depend on, stopping before each node that `is_known`. The time taken does not depend
    /// on the rest of the graph.
    pub(crate) fn ancestors(&self, roots: &[Value], is_known: impl Fn(Value) -> bool) -> BTreeSet<Value> {
        let mut needed = BTreeSet::new();
        let mut pending = roots.to_vec();
        while let Some(value) = pending.pop() {
            if !is_known(value) && needed.insert(value) {
                pending.extend(&self.nodes[value.0].inputs);
            }
        }
        needed
    }

    /// Dead code elimination. Inputs stay, and so does control flow, which binds symbols.
    pub(crate) fn pruned(self) -> Self {
        self.keeping(Op::is_control_flow)
    }

    fn keeping(mut self, is_kept: fn(&Op) -> bool) -> Self {
        let mut needed: Vec<_> = self.nodes.iter().map(|node| is_kept(&node.op)).collect();
        let ports = self.outputs.iter().map(|output| output.1).chain(self.inputs.iter().map(|input| input.value));
        for port in ports {
            needed[port.0] = true;
        }
        for (index, node) in self.nodes.iter().enumerate().rev() {
            for input in &node.inputs {
                needed[input.0] |= needed[index];
            }
        }
        let mut moved = Vec::with_capacity(self.len());
        for (mut node, needed) in std::mem::take(&mut self.nodes).into_iter().zip(needed) {
            moved.push(Value(self.nodes.len()));
            if needed {
                for input in &mut node.inputs {
                    *input = moved[input.0];
                }
                self.nodes.push(node);
            }
        }
        for input in &mut self.inputs {
            input.value = moved[input.value.0];
        }
        for (_, value) in &mut self.outputs {
            *value = moved[value.0];
        }
        self
    }
}

/// One node of a [`Graph`].
#[derive(Clone, Copy)]
pub struct Node<'g> {
    graph: &'g Graph,
    value: Value,
}

impl<'g> Node<'g> {
    pub(crate) fn data(self) -> &'g NodeData {
        &self.graph.nodes[self.value.0]
    }

    /// The node's result.
    pub fn value(self) -> Value {
        self.value
    }

    /// The node's position in its graph.
    pub fn index(self) -> usize {
        self.value.0
    }

    /// What the node computes.
    pub fn op(self) -> &'g Op {
        &self.data().op
    }

    /// The nodes whose results it reads, in the order that its [`Op`] describes.
    pub fn inputs(self) -> impl DoubleEndedIterator<Item = Node<'g>> + ExactSizeIterator + Clone {
        self.data().inputs.iter().map(move |&input| self.graph.node(input))
    }

    /// Input number `index`.
    ///
    /// # Panics
    /// If the node has no such input.
    pub fn input(self, index: usize) -> Node<'g> {
        self.graph.node(self.data().inputs[index])
    }

    /// The type of the result.
    pub fn ty(self) -> &'g Type {
        &self.data().ty
    }

    /// The element type of the result.
    pub fn dtype(self) -> DType {
        self.ty().dtype
    }

    /// The shape of the result.
    pub fn shape(self) -> &'g Shape<Size> {
        &self.ty().shape
    }

    /// Whether neither its operation nor its type holds a symbol.
    pub fn is_static(self) -> bool {
        crate::builder::is_static(self.op(), self.ty())
    }

    /// Whether it reads or gives strings. The runtime runs such a node on the host.
    pub fn has_strings(self) -> bool {
        self.dtype() == DType::String || self.inputs().any(|input| input.dtype() == DType::String)
    }

    /// Every element type that the node reads, computes in or writes. Some may repeat.
    pub fn dtypes(self) -> impl Iterator<Item = DType> {
        let program = match self.op() {
            Op::Map(program) | Op::Formula { program, .. } | Op::Attention { scores: program, .. } => Some(program),
            _ => None,
        };
        let inner = program.into_iter().flat_map(|program| program.instrs().map(|(_, dtype)| dtype));
        self.inputs().map(Node::dtype).chain(inner).chain([self.dtype()])
    }

    /// The source nodes that this one stands for: at least one.
    pub fn origins(self) -> &'g [Origin] {
        &self.data().origins
    }
}

impl PartialEq for Node<'_> {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.graph, other.graph) && self.value == other.value
    }
}
