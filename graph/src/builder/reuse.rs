//! Building from other graphs: whole ones, and single nodes for passes outside this crate.

use std::cell::RefCell;
use std::collections::HashMap;

use smallvec::SmallVec;

use super::{Builder, Var};
use crate::decompose::{decompose, define};
use crate::error::ensure;
use crate::ir::NodeData;
use crate::size::{Guard, Relation};
use crate::validate::requirements;
use crate::{
    Algorithm, Control, DType, Error, Graph, Node, Op, Origin, RandomState, Result, Shape, Size, Type, Value, View,
};

impl Builder {
    /// An empty graph with the symbols and guards of `graph`, for a pass that rebuilds it. Work on large constants is
    /// not folded but stays in the graph, so that no weight is read or copied.
    pub fn rebuilding(graph: &Graph) -> Self {
        let builder = Self::like(graph);
        builder.0.borrow_mut().defers_weights = true;
        builder
    }

    /// An empty graph with the symbols of `graph` and none of its assumptions, to try something out on its sizes.
    pub fn with_symbols_of(graph: &Graph) -> Self {
        Self::like(&Graph { symbols: graph.symbols, ..Graph::default() })
    }

    /// Adds any primitive or composite, given the type of its result. The type is checked, and what the operation needs
    /// of symbolic sizes becomes guards.
    pub fn node(&self, op: Op, inputs: &[Var<'_>], dtype: DType, shape: Shape<Size>) -> Result<Var<'_>> {
        self.checked_node(op, inputs, Type::new(dtype, shape), |input| input)
    }

    /// Like [`node`](Self::node), for an [`Algorithm`].
    pub fn algorithm(
        &self,
        algorithm: Algorithm,
        inputs: &[Var<'_>],
        dtype: DType,
        shape: impl IntoIterator<Item: Into<Size>>,
    ) -> Result<Var<'_>> {
        self.node(Op::Algorithm(algorithm), inputs, dtype, super::sizes(shape))
    }

    /// Like [`node`](Self::node), for a kernel that widens its inputs as it loads them: `F16` or `BF16` for a result of
    /// `F32`, and `U8` or `I8` for a result of `I32`.
    ///
    /// A backend makes such nodes in its own part of a graph, just before it schedules it. The interpreter, modules
    /// and other backends do not take them.
    pub fn mixed_precision_node(&self, op: Op, inputs: &[Var<'_>], ty: Type) -> Result<Var<'_>> {
        let result = ty.dtype;
        self.checked_node(op, inputs, ty, |input| match (input, result) {
            (DType::F16 | DType::BF16, DType::F32) => DType::F32,
            (DType::U8 | DType::I8, DType::I32) => DType::I16,
            _ => input,
        })
    }

    /// Adds what a composite or a user's operator is made of. That may hold simpler composites, and loops. Gives `None` for any other operation.
    /// `ty` is the type of the node that it replaces.
    pub fn decompose<'g>(&'g self, op: &Op, inputs: &[Var<'g>], ty: &Type) -> Result<Option<Var<'g>>> {
        self.require(op, inputs, ty, |input| input)?;
        decompose(self, op, inputs, ty)
    }

    fn checked_node(&self, op: Op, inputs: &[Var<'_>], ty: Type, loaded: impl Fn(DType) -> DType) -> Result<Var<'_>> {
        self.require(&op, inputs, &ty, loaded)?;
        match op {
            Op::Constant(tensor) => Ok(self.constant(tensor)),
            Op::View(view) => Var { builder: self, value: inputs[0].value }.view(view, ty.shape),
            op => self.push(op, inputs, ty),
        }
    }

    /// Checks a node, with each input as the type that it is `loaded` as, and assumes what it needs of symbolic sizes.
    fn require(&self, op: &Op, inputs: &[Var<'_>], ty: &Type, loaded: impl Fn(DType) -> DType) -> Result<()> {
        self.own(inputs)?;
        ensure!(*op != Op::Input && !op.is_control_flow(), "{} is not a primitive or a composite", op.name());
        let origin = self.0.borrow().origins.first().cloned();
        let origin = origin.unwrap_or_else(|| Origin::new("", op.name()));
        let data = |op, inputs, ty| NodeData { op, inputs, ty, origins: [origin.clone()].into() };
        let given = inputs
            .iter()
            .map(|input| data(Op::Input, SmallVec::new(), Type::new(loaded(input.dtype()), input.shape())));
        let nodes = given.chain([data(op.clone(), (0..inputs.len()).map(Value).collect(), ty.clone())]).collect();
        let alone = Graph { nodes, ..Graph::default() };
        for guard in requirements(alone.node(Value(inputs.len()))).map_err(|error| error.at(&origin))? {
            self.assume(&guard.left, guard.relation, &guard.right)?;
        }
        Ok(())
    }

    /// Adds the nodes of `graph`, and gives its outputs.
    ///
    /// Each input of `graph` is the value that `given` returns for its name. If there is none, it is this graph's input
    /// of that name, which is added if need be. The names of the source nodes are prefixed with `prefix`.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let square = Builder::new();
    /// let x = square.input("x", DType::I32, [square.symbol("n")])?;
    /// square.output("y", (x * x)?)?;
    /// let square = square.finish();
    ///
    /// let argument = g.constant(Tensor::vector(vec![2, 3]));
    /// let results = g.inline(&square, "square/", |_name| Some(argument))?;
    /// assert_eq!(results[0].fix_value()?.to_vec::<i32>()?, [4, 9]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn inline<'g>(
        &'g self,
        graph: &Graph,
        prefix: &str,
        given: impl Fn(&str) -> Option<Var<'g>>,
    ) -> Result<Vec<Var<'g>>> {
        self.inline_replacing(graph, prefix, given, |_, copy| Ok(copy))
    }

    /// Like [`inline`](Self::inline), but `replace` sees each node that has a value, other than an input, with its copy.
    /// What it returns takes the copy's place.
    pub fn inline_replacing<'g>(
        &'g self,
        graph: &Graph,
        prefix: &str,
        given: impl Fn(&str) -> Option<Var<'g>>,
        mut replace: impl FnMut(Node<'_>, Var<'g>) -> Result<Var<'g>>,
    ) -> Result<Vec<Var<'g>>> {
        let random_state = match graph.random_state_position() {
            Some(_) => Some(given(RandomState::INPUT).map_or_else(|| self.random_state_of_copy(), Ok)?),
            None => None,
        };
        let given = |name: &str| match name {
            RandomState::INPUT => random_state,
            _ => given(name).or_else(|| self.input_named(name)),
        };
        let mut sizes = HashMap::new();
        for (input, var) in graph.inputs.iter().filter_map(|input| Some((input, given(&input.name)?))) {
            let pairs = input.declared.iter().zip(var.shape());
            sizes.extend(pairs.filter_map(|(declared, size)| Some((declared.as_symbol()?.id, size))));
        }
        for symbol in graph.inputs.iter().flat_map(|input| &input.declared).flat_map(Size::symbols) {
            sizes.entry(symbol.id).or_insert_with(|| self.symbol(&symbol.name));
        }
        let sizes = RefCell::new(sizes);
        let own = |size: &Size| size.substitute(&|symbol| sizes.borrow().get(&symbol.id).cloned());
        let own_shape = |shape: &Shape<Size>| -> Shape<Size> { shape.iter().map(own).collect() };

        let mut copies = HashMap::new();
        for input in &graph.inputs {
            let name = &input.name;
            let dtype = graph.node(input.value).dtype();
            let shape = own_shape(&input.declared);
            ensure!(input.pinned.is_none(), "the graph holds for only one value of its input {name:?}");
            let var = given(name).map_or_else(|| self.input(name, dtype, &shape), Ok)?;
            let agree = || var.shape().iter().zip(&shape).all(|(a, b)| self.assume_equal(a, b));
            let fits = var.dtype() == dtype && var.rank() == shape.rank() && agree();
            ensure!(
                fits,
                "{prefix}{} must be {dtype} {shape}, not {} {}",
                name.escape_debug(),
                var.dtype(),
                var.display_shape()
            );
            copies.insert(input.value, var);
        }
        // Each guard is assumed as soon as all its symbols stand for sizes of this graph.
        let mut waiting: Vec<&Guard> = graph.guards.iter().collect();
        let mut assume_guards = || -> Result<()> {
            let is_ready = |guard: &mut &Guard| {
                Size::symbols_in([&guard.left, &guard.right]).iter().all(|own| sizes.borrow().contains_key(&own.id))
            };
            for guard in waiting.extract_if(.., is_ready) {
                self.assume(&own(&guard.left), guard.relation, &own(&guard.right))?;
            }
            Ok(())
        };
        assume_guards()?;
        let origins = self.origins();
        for node in graph.nodes().filter(|node| *node.op() != Op::Input) {
            let renamed = |origin: &Origin| origin.renamed(format!("{prefix}{}", origin.name()));
            self.set_origins(&node.origins().iter().map(renamed).collect::<Vec<_>>());
            if let Op::BindDim(size) = node.op()
                && let Some(symbol) = size.as_symbol()
            {
                let bound = copies[&node.input(0).value()].to_size()?;
                sizes.borrow_mut().insert(symbol.id, bound);
                assume_guards()?;
                continue;
            }
            if let Op::TupleElement { shape, .. } = node.op() {
                for symbol in shape.iter().filter_map(Size::as_symbol) {
                    sizes.borrow_mut().entry(symbol.id).or_insert_with(|| self.deferred_symbol());
                }
            }
            let mut op = node.op().clone();
            for size in op.sizes_mut() {
                *size = own(size);
            }
            let inputs: Vec<_> = node.inputs().map(|input| copies[&input.value()]).collect();
            let copy = match op {
                // A new identity keeps two copies from being merged.
                Op::Control(control) => {
                    self.push(Op::Control(Control::new(control.kind().clone())), &inputs, node.ty().clone())
                }
                Op::TupleElement { index, shape } => {
                    let result = inputs[0].tuple_element(index, Type::new(node.dtype(), shape))?;
                    self.bind_when_needed(&[result]);
                    assume_guards().and_then(|()| replace(node, result.reshape(own_shape(node.shape()))?))
                }
                op => {
                    self.node(op, &inputs, node.dtype(), own_shape(node.shape())).and_then(|copy| replace(node, copy))
                }
            };
            copies.insert(node.value(), copy.map_err(|error| error.at(&node.origins()[0]))?);
        }
        self.set_origins(&origins);
        Ok(graph.outputs().map(|(_, node)| copies[&node.value()]).collect())
    }

    /// The random state for a graph that is inlined next, so that two copies of it draw different numbers.
    fn random_state_of_copy(&self) -> Result<Var<'_>> {
        let position = self.0.borrow().graph.len() as i64;
        self.random_state()?.hash_combine(self.scalar(DType::U32, position)?)
    }

    pub(super) fn input_named(&self, name: &str) -> Option<Var<'_>> {
        let value = *self.0.borrow().inputs.get(name)?;
        Some(Var { builder: self, value })
    }

    fn assume(&self, left: &Size, relation: Relation, right: &Size) -> Result<()> {
        let holds = self.answer(&self.simplify(left), relation, &self.simplify(right));
        if holds { Ok(()) } else { Err(Error::Invalid(format!("it needs {left} {relation} {right}"))) }
    }
}

/// For transformations that work inside a builder, as differentiation does.
impl Var<'_> {
    /// Its position among the builder's values, which is greater than those of its inputs.
    pub fn index(self) -> usize {
        self.value.0
    }

    /// The operation that makes it.
    pub fn op(self) -> Op {
        self.read(|node| node.op.clone())
    }

    /// What that operation reads.
    pub fn inputs(self) -> Vec<Self> {
        self.read(|node| node.inputs.iter().map(|&value| Self { value, ..self }).collect())
    }

    /// A view of it that has `shape`. It is checked as any [node](Builder::node) is.
    pub fn apply_view(self, view: View, shape: Shape<Size>) -> Result<Self> {
        self.builder.node(Op::View(view), &[self], self.dtype(), shape)
    }

    /// The source nodes that it stands for: at least one.
    pub fn origins(self) -> Vec<Origin> {
        self.read(|node| node.origins.to_vec())
    }

    /// The same value, rebuilt from simpler operations. `None` for a primitive. Automatic differentiation uses this for
    /// composites that have no gradient rule of their own.
    pub fn definition(self) -> Result<Option<Self>> {
        define(self.builder, &self.op(), &self.inputs(), &self.ty())
    }
}
