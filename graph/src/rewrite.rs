//! The engine under every graph pass: copy a graph node by node, and let a rule build something else for some.
//!
//! ```
//! use ferrule_graph::rewrite::rewrite;
//! use ferrule_graph::{Builder, DType, Op};
//!
//! let g = Builder::new();
//! g.output("y", g.input("x", DType::F32, [4])?.softmax(-1)?)?;
//!
//! // Decomposes each softmax into primitives.
//! let plain = rewrite(&g.finish(), |new, node| match node.op() {
//!     Op::Softmax => new.builder().decompose(node.op(), &new.inputs(node), node.ty()),
//!     _ => Ok(None),
//! })?;
//! assert!(plain.nodes().all(|node| *node.op() != Op::Softmax));
//! # Ok::<(), ferrule_graph::Error>(())
//! ```

use std::cell::RefCell;
use std::collections::HashMap;

use crate::error::ensure;
use crate::{Builder, DType, Graph, Node, Op, Result, Tensor, Var};

/// The new graph as a rule sees it, with the mapping from old nodes to new values.
pub struct Rewriter<'b> {
    builder: &'b Builder,
    /// The new value for each old node so far.
    copies: Vec<Var<'b>>,
    /// What has been built once for an old node.
    made: RefCell<HashMap<usize, Var<'b>>>,
}

impl<'b> Rewriter<'b> {
    /// The new graph.
    pub fn builder(&self) -> &'b Builder {
        self.builder
    }

    /// The new value of an old node that comes before the current one.
    pub fn var(&self, node: Node<'_>) -> Var<'b> {
        self.copies[node.index()]
    }

    /// The new value of an old node that is made of constants alone, even if it comes after the current one.
    pub fn weight(&self, node: Node<'_>) -> Result<Var<'b>> {
        self.once(node, || {
            copy(self.builder, node, &node.inputs().map(|input| self.weight(input)).collect::<Result<Vec<_>>>()?)
        })
    }

    /// Memoises `make` by `node`: it runs only the first time that it is asked for that node.
    pub fn once(&self, node: Node<'_>, make: impl FnOnce() -> Result<Var<'b>>) -> Result<Var<'b>> {
        let known = self.made.borrow().get(&node.index()).copied();
        let var = known.map_or_else(make, Ok)?;
        self.made.borrow_mut().insert(node.index(), var);
        Ok(var)
    }

    /// The new values of an old node's inputs.
    pub fn inputs(&self, node: Node<'_>) -> Vec<Var<'b>> {
        node.inputs().map(|input| self.var(input)).collect()
    }

    /// Attributes the nodes that the rule builds next to the source nodes of all of `nodes`. Call it when fusing them.
    pub fn set_origins(&self, nodes: &[Node<'_>]) {
        let mut origins: Vec<_> = nodes.iter().flat_map(|node| node.origins()).cloned().collect();
        origins.dedup();
        self.builder.set_origins(&origins);
    }
}

/// Copies `graph`. Where `rule` returns a value for a node, that takes its place; it must have the node's type.
pub fn rewrite<'g>(
    graph: &'g Graph,
    rule: impl for<'b> Fn(&Rewriter<'b>, Node<'g>) -> Result<Option<Var<'b>>>,
) -> Result<Graph> {
    rewrite_with(Builder::like(graph), graph, rule)
}

/// Like [`rewrite`], but work on large constants is not folded and stays in the graph, so that no weight is read or
/// copied.
pub fn rewrite_deferring<'g>(
    graph: &'g Graph,
    rule: impl for<'b> Fn(&Rewriter<'b>, Node<'g>) -> Result<Option<Var<'b>>>,
) -> Result<Graph> {
    rewrite_with(Builder::rebuilding(graph), graph, rule)
}

/// Like [`rewrite`], but values of storage types become their [codes](Tensor::codes), which are `U8`. Inputs do so by
/// themselves; `rule` must replace each other node that reads or gives such a type.
pub fn rewrite_on_codes(
    graph: &Graph,
    rule: impl for<'b> Fn(&Rewriter<'b>, Node<'_>) -> Result<Option<Var<'b>>>,
) -> Result<Graph> {
    let mut retyped = graph.clone();
    for input in &mut retyped.inputs {
        let ty = &mut retyped.nodes[input.value.0].ty;
        if ty.dtype.is_storage() {
            ty.dtype = DType::U8;
        }
        input.pinned = input.pinned.as_ref().map(Tensor::codes).transpose()?;
    }
    rewrite(&retyped, rule)
}

fn rewrite_with<'g>(
    builder: Builder,
    graph: &'g Graph,
    rule: impl for<'b> Fn(&Rewriter<'b>, Node<'g>) -> Result<Option<Var<'b>>>,
) -> Result<Graph> {
    let mut rewriter =
        Rewriter { builder: &builder, copies: Vec::with_capacity(graph.len()), made: RefCell::default() };
    let mut inputs = graph.inputs.iter();
    for node in graph.nodes() {
        rewriter.set_origins(&[node]);
        let declared = if *node.op() == Op::Input { inputs.next() } else { None };
        let copy = match declared {
            Some(input) => builder.declare(input.clone(), node.ty().clone()),
            None => rule(&rewriter, node)
                .and_then(|replacement| match replacement {
                    Some(replacement) => check_replacement(node, replacement),
                    None => copy(&builder, node, &rewriter.inputs(node)),
                })
                .map_err(|error| error.at(&node.origins()[0]))?,
        };
        rewriter.copies.push(copy);
    }
    for (name, node) in graph.outputs() {
        builder.output(name, rewriter.var(node))?;
    }
    Ok(builder.finish())
}

/// Copies `graph` with what `build` makes in place of each node for which `find` has something.
pub fn replace<'g, T>(
    graph: &'g Graph,
    find: impl Fn(Node<'g>) -> Option<T>,
    build: impl for<'b> Fn(&Rewriter<'b>, Node<'g>, &T) -> Result<Var<'b>>,
) -> Result<Graph> {
    replace_with(Builder::like(graph), graph, find, build)
}

/// Like [`replace`], but work on large constants stays in the graph.
pub fn replace_deferring<'g, T>(
    graph: &'g Graph,
    find: impl Fn(Node<'g>) -> Option<T>,
    build: impl for<'b> Fn(&Rewriter<'b>, Node<'g>, &T) -> Result<Var<'b>>,
) -> Result<Graph> {
    replace_with(Builder::rebuilding(graph), graph, find, build)
}

fn replace_with<'g, T>(
    builder: Builder,
    graph: &'g Graph,
    find: impl Fn(Node<'g>) -> Option<T>,
    build: impl for<'b> Fn(&Rewriter<'b>, Node<'g>, &T) -> Result<Var<'b>>,
) -> Result<Graph> {
    let found: HashMap<usize, T> = graph.nodes().filter_map(|node| Some((node.index(), find(node)?))).collect();
    if found.is_empty() {
        return Ok(graph.clone());
    }
    rewrite_with(builder, graph, |new, node| found.get(&node.index()).map(|found| build(new, node, found)).transpose())
}

/// The readers of `node` are copied without a check of their own, so its replacement must have its type.
fn check_replacement<'b>(node: Node<'_>, new: Var<'b>) -> Result<Var<'b>> {
    let same_dtype = new.dtype() == node.dtype() || (node.dtype().is_storage() && new.dtype() == DType::U8);
    let shape = new.shape();
    let mut sizes = shape.iter().zip(node.shape());
    let same_shape =
        shape.rank() == node.shape().rank() && sizes.all(|(a, b)| a == b || new.builder().assume_equal(a, b));
    ensure!(same_dtype && same_shape, "a pass replaced {} {} by {} {shape}", node.dtype(), node.shape(), new.dtype());
    Ok(new)
}

fn copy<'b>(builder: &'b Builder, node: Node<'_>, inputs: &[Var<'b>]) -> Result<Var<'b>> {
    match node.op() {
        Op::Constant(tensor) => Ok(builder.constant(tensor.clone())),
        op => builder.push(op.clone(), inputs, node.ty().clone()),
    }
}
