//! Building graphs. Every method checks its types and shapes, so a mistake fails at the call that makes it.

mod array;
mod assume;
mod broadcasts;
mod control;
mod divisors;
mod example;
mod fold;
mod formula;
mod indexing;
mod layers;
mod loop_body;
mod outputs;
mod parts;
mod pointwise;
mod reductions;
mod reuse;
mod text;
mod views;

use std::cell::RefCell;
use std::collections::{HashMap, HashSet, VecDeque};
use std::fmt;
use std::hash::{BuildHasher, Hash, Hasher};

use smallvec::{SmallVec, smallvec};

pub use array::Array;
pub(crate) use broadcasts::OpenGraph;
pub(crate) use fold::is_static;
pub use formula::{Expr, Formula, IntoExpr, Table};
pub use layers::*;
pub use loop_body::LoopBody;
pub use pointwise::IntoVar;

use crate::error::ensure;
use crate::ir::{Input, NodeData};
use crate::size::{Guard, Relation, Symbol};
use crate::{
    Bindings, DType, Error, Example, Graph, Op, Origin, Result, Shape, Size, Tensor, Type, Value, limits, tensor_core,
};

/// A graph under construction. See the [crate's example](crate).
///
/// The builder folds constants and eliminates common subexpressions as nodes are added.
///
/// The examples of most methods apply them to constants, and read the result with [`Var::fix_value`]. They work in the
/// same way on inputs.
#[derive(Default)]
pub struct Builder(RefCell<BuilderState>);

#[derive(Default)]
struct BuilderState {
    graph: Graph,
    /// The source nodes that new nodes are attributed to.
    origins: SmallVec<[Origin; 1]>,
    /// For common subexpression elimination.
    shared: HashMap<NodeKey, Value>,
    /// For each node, whether it is a constant, or a view or a widening of one.
    constant: Vec<bool>,
    /// Each input by its name.
    inputs: HashMap<String, Value>,
    substitutions: assume::Substitutions,
    assumed: HashSet<(Size, Relation, Size)>,
    /// The call that the graph must hold for, and its sizes.
    example: Option<(Example, Bindings)>,
    /// The values that nodes have for the example, where they were needed.
    evaluated: HashMap<Value, Tensor>,
    /// The results of the control flow that has not been run on the example yet, in order.
    unbound: VecDeque<Vec<Value>>,
    /// Why running it failed, until a method can report that.
    example_failure: Option<Error>,
    /// The symbol that each value has been [bound](Var::to_size) to.
    bound_sizes: HashMap<Value, Size>,
    assumptions: Assumptions,
    /// The broadcasts in which either size may be 1, if there are any.
    open_broadcasts: Option<Vec<broadcasts::OpenBroadcast>>,
    /// The nodes whose sizes and inputs have been [fixed](Var::fix_value).
    fixed: HashSet<Value>,
    /// Whether work on large constants stays in the graph instead of being folded.
    defers_weights: bool,
    /// The steps spent on constant folding, less the allowance for the constants that were added.
    folded: i64,
    /// The errors that [`Array`]s hold.
    failures: Vec<Error>,
    /// The values that become the last outputs.
    taps: Vec<(String, Value)>,
}

/// What a builder does where it cannot prove a relation between sizes, and has no example to look it up in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Assumptions {
    /// It assumes the usual case, except that a size of 1 still broadcasts. This suits a graph that is its own
    /// [`Source`](crate::Source).
    #[default]
    Broadcasting,
    /// It assumes the usual case. This suits a source that builds another graph when a guard fails.
    Usual,
    /// Likewise, but callers should [avoid](Builder::speculates) the guards that only make the graph faster.
    Fewest,
}

/// What identifies a node, with a cached hash so that growing the table does not compute it again.
#[derive(PartialEq, Eq)]
struct NodeKey {
    hash: u64,
    op: Op,
    inputs: SmallVec<[Value; 2]>,
    ty: Type,
}

impl Hash for NodeKey {
    fn hash<H: Hasher>(&self, state: &mut H) {
        state.write_u64(self.hash);
    }
}

impl Builder {
    /// An empty graph. Where it cannot prove a relation between sizes, it assumes the usual one.
    pub fn new() -> Self {
        Self::default()
    }

    /// An empty graph that makes these assumptions.
    pub fn assuming(assumptions: Assumptions) -> Self {
        Self(RefCell::new(BuilderState { assumptions, ..BuilderState::default() }))
    }

    /// Whether a caller should assume the usual case, behind a guard, where it could also build a slower form that
    /// holds in every case.
    pub fn speculates(&self) -> bool {
        self.0.borrow().assumptions != Assumptions::Fewest
    }

    /// An empty graph that must be valid for the inputs `example`. A relation between sizes that cannot be proved is
    /// evaluated on them.
    pub fn for_example(example: &Example) -> Self {
        Self(RefCell::new(BuilderState {
            example: Some((example.clone(), Bindings::default())),
            assumptions: Assumptions::Usual,
            ..BuilderState::default()
        }))
    }

    /// An empty graph with the symbols and assumptions of `graph`.
    pub(crate) fn like(graph: &Graph) -> Self {
        let graph = Graph {
            guards: graph.guards.clone(),
            symbols: graph.symbols,
            deferred_symbols: graph.deferred_symbols.clone(),
            ..Graph::default()
        };
        let fact = |guard: &Guard| (guard.left.clone(), guard.relation, guard.right.clone());
        let assumed = graph.guards.iter().map(fact).collect();
        Self(RefCell::new(BuilderState { graph, assumed, assumptions: Assumptions::Usual, ..BuilderState::default() }))
    }

    /// A new symbolic size (a dynamic dimension), which an input's shape binds in each call. The name is only for
    /// display.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let x = g.input("x", DType::I32, [g.symbol("n")])?;
    /// g.output("total", x.sum(&[0])?)?;
    /// let graph = g.finish();
    /// assert_eq!(interpret(&graph, &[Tensor::vector(vec![1, 2])])?, [Tensor::scalar(3)]);
    /// assert_eq!(interpret(&graph, &[Tensor::vector(vec![1, 2, 3])])?, [Tensor::scalar(6)]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn symbol(&self, name: &str) -> Size {
        let graph = &mut self.0.borrow_mut().graph;
        graph.symbols += 1;
        Size::of_symbol(Symbol::new(graph.symbols - 1, name))
    }

    /// Adds the next input.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let a = g.input("a", DType::I32, [2])?;
    /// let b = g.input("b", DType::I32, [2])?;
    /// g.output("difference", (a - b)?)?;
    /// let outputs = interpret(&g.finish(), &[Tensor::vector(vec![5, 7]), Tensor::vector(vec![1, 2])])?;
    /// assert_eq!(outputs[0].to_vec::<i32>()?, [4, 5]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn input(&self, name: &str, dtype: DType, shape: impl IntoIterator<Item: Into<Size>>) -> Result<Var<'_>> {
        let shape = sizes(shape);
        limits::check_shape(&shape).map_err(|error| Error::Unsupported(format!("input {name:?}: {error}")))?;
        ensure!(shape.iter().all(|size| *size.bounds().end() >= 0), "input {name:?} has a negative size: {shape}");
        {
            let state = &mut *self.0.borrow_mut();
            ensure!(!state.inputs.contains_key(name), "two inputs are called {name:?}");
            if let Some((example, bindings)) = &mut state.example {
                let tensor = example.get(name).ok_or_else(|| Error::Invalid(format!("input {name:?} is missing")))?;
                let given = tensor.dtype();
                let actual = tensor.shape();
                let fits = given == dtype && bindings.unify(&shape, actual);
                ensure!(fits, "input {name:?} must be {dtype} {shape}, not {given} {actual}");
            }
        }
        let ty = Type::new(dtype, self.simplify_shape(&shape));
        Ok(self.declare(Input { name: name.into(), value: Value(0), declared: shape, pinned: None }, ty))
    }

    pub(crate) fn declare(&self, input: Input, ty: Type) -> Var<'_> {
        let var = self.append(Op::Input, SmallVec::new(), ty);
        let state = &mut *self.0.borrow_mut();
        if let Some((example, _)) = &state.example
            && let Some(tensor) = example.get(&input.name)
        {
            state.evaluated.insert(var.value, tensor.clone());
        }
        state.inputs.insert(input.name.clone(), var.value);
        state.graph.inputs.push(Input { value: var.value, ..input });
        var
    }

    /// Adds a constant, such as a weight.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let weights = g.constant(Tensor::vector(vec![1.0f32, 2.0]));
    /// assert!((weights * 2.0)?.is_constant());
    /// # Ok::<(), Error>(())
    /// ```
    pub fn constant(&self, tensor: Tensor) -> Var<'_> {
        self.0.borrow_mut().folded -= tensor.len() as i64 * limits::FOLDING_BUDGET_PER_ELEMENT;
        self.store(tensor)
    }

    fn store(&self, tensor: Tensor) -> Var<'_> {
        let ty = Type::new(tensor.dtype(), sizes(tensor.shape()));
        if tensor.len() <= fold::MAX_SMALL_ELEMENTS as usize {
            self.share(Op::Constant(tensor), SmallVec::new(), ty)
        } else {
            self.append(Op::Constant(tensor), SmallVec::new(), ty)
        }
    }

    /// Attributes the nodes that are added next to a node of the source model, which errors and profiles then name.
    pub fn set_origin(&self, origin: Origin) {
        self.set_origins(&[origin]);
    }

    /// Like [`set_origin`](Self::set_origin), for several source nodes, or for none.
    pub fn set_origins(&self, origins: &[Origin]) {
        self.0.borrow_mut().origins = origins.into();
    }

    /// The source nodes that new nodes are attributed to.
    pub fn origins(&self) -> Vec<Origin> {
        self.0.borrow().origins.to_vec()
    }

    /// Attributes the nodes that `build` adds to `origin`, and then goes back to the origins before.
    pub fn with_origin<T>(&self, origin: Origin, build: impl FnOnce() -> T) -> T {
        let before = self.origins();
        self.set_origin(origin);
        let result = build();
        self.set_origins(&before);
        result
    }

    /// The inputs so far, in order.
    pub fn inputs(&self) -> Vec<Var<'_>> {
        self.0.borrow().graph.inputs.iter().map(|input| Var { builder: self, value: input.value }).collect()
    }

    fn own(&self, vars: &[Var<'_>]) -> Result<()> {
        ensure!(vars.iter().all(|var| std::ptr::eq(var.builder, self)), "a value belongs to another builder");
        Ok(())
    }

    /// Adds a node whose type the caller has worked out and checked.
    pub(crate) fn push(&self, op: Op, inputs: &[Var<'_>], ty: Type) -> Result<Var<'_>> {
        self.own(inputs)?;
        self.check_example()?;
        if let Some(dtype) = inputs.iter().map(|input| input.dtype()).chain([ty.dtype]).find(|&dtype| !op.takes(dtype))
        {
            return Err(Error::Invalid(format!("{} is not defined for {dtype}, which must be cast first", op.name())));
        }
        let ty = Type::new(ty.dtype, self.simplify_shape(&ty.shape));
        limits::check_shape(&ty.shape)?;
        match self.0.borrow().graph.len() {
            limits::MAX_NODES.. => return Err(limits::exceeded("the graph", limits::MAX_NODES, "nodes")),
            len if len % 16 == 0 => tensor_core::limits::check()?,
            _ => {}
        }
        Ok(match self.fold(&op, inputs, &ty)? {
            Some(tensor) => self.store(tensor),
            None => self.share(op, inputs.iter().map(|input| input.value).collect(), ty),
        })
    }

    fn share(&self, op: Op, inputs: SmallVec<[Value; 2]>, ty: Type) -> Var<'_> {
        let hash = self.0.borrow().shared.hasher().hash_one((&op, &inputs, &ty));
        let key = NodeKey { hash, op, inputs, ty };
        if let Some(&value) = self.0.borrow().shared.get(&key) {
            return Var { builder: self, value };
        }
        let var = self.append(key.op.clone(), key.inputs.clone(), key.ty.clone());
        self.0.borrow_mut().shared.insert(key, var.value);
        var
    }

    fn append(&self, op: Op, inputs: SmallVec<[Value; 2]>, ty: Type) -> Var<'_> {
        let state = &mut *self.0.borrow_mut();
        let value = Value(state.graph.len());
        let origins = match &state.origins[..] {
            [] => smallvec![Origin::new(format!("%{}", value.0), op.name())],
            origins => origins.into(),
        };
        let is_deferred = matches!(op, Op::View(_)) || op.is_widening();
        let follows_constant = is_deferred && state.constant[inputs[0].0] && fold::is_static(&op, &ty);
        state.constant.push(matches!(op, Op::Constant(_)) || follows_constant);
        state.graph.nodes.push(NodeData { op, inputs, ty, origins });
        Var { builder: self, value }
    }
}

/// A value in a graph under construction.
///
/// The operators `+ - * / %` broadcast as NumPy's do and give a [`Result`]. Their other side is a `Var`, a
/// `Result<Var>` or a number, which takes the `Var`'s type. An `axis` may be negative, to count from the end. An
/// [`Array`] has the same operations without the `Result`.
///
/// ```
/// # use ferrule_graph::*;
/// let g = Builder::new();
/// let matrix = g.constant(Tensor::new([2, 2], vec![1.0f32, 2.0, 3.0, 4.0])?);
/// let row = g.constant(Tensor::vector(vec![10.0f32, 20.0]));
/// let y = ((matrix * 2.0)? + row)?;
/// assert_eq!(y.fix_value()?.to_vec::<f32>()?, [12.0, 24.0, 16.0, 28.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct Var<'g> {
    builder: &'g Builder,
    value: Value,
}

impl<'g> Var<'g> {
    /// The builder that it belongs to.
    pub fn builder(self) -> &'g Builder {
        self.builder
    }

    /// The element type and the shape.
    pub fn ty(self) -> Type {
        self.read(|node| node.ty.clone())
    }

    /// The element type.
    pub fn dtype(self) -> DType {
        self.read(|node| node.ty.dtype)
    }

    /// The shape.
    pub fn shape(self) -> Shape<Size> {
        self.read(|node| node.ty.shape.clone())
    }

    /// The number of axes.
    pub fn rank(self) -> usize {
        self.read(|node| node.ty.shape.rank())
    }

    /// The size of one axis.
    pub fn size(self, axis: i64) -> Result<Size> {
        let axis = self.axis(axis)?;
        Ok(self.read(|node| node.ty.shape[axis].clone()))
    }

    /// The position of `axis`, which may count from the end.
    pub fn axis(self, axis: i64) -> Result<usize> {
        let rank = self.rank() as i64;
        ensure!((-rank..rank).contains(&axis), "there is no axis {axis} in the shape {}", self.display_shape());
        Ok(axis.rem_euclid(rank) as usize)
    }

    fn read<T>(self, get: impl FnOnce(&NodeData) -> T) -> T {
        get(&self.builder.0.borrow().graph.nodes[self.value.0])
    }

    /// The operation that made this value, and its first input.
    pub fn op_and_input(self) -> (Op, Option<Self>) {
        self.read(|node| (node.op.clone(), node.inputs.first().map(|&value| Self { value, ..self })))
    }

    /// See [`Builder::display_shape`].
    fn display_shape(self) -> Shape<Size> {
        self.builder.display_shape(&self.shape())
    }
}

impl PartialEq for Var<'_> {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.builder, other.builder) && self.value == other.value
    }
}

impl fmt::Debug for Var<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.read(|node| write!(f, "%{}: {}", self.value.0, node.ty))
    }
}

fn sizes(shape: impl IntoIterator<Item: Into<Size>>) -> Shape<Size> {
    shape.into_iter().map(Into::into).collect()
}
