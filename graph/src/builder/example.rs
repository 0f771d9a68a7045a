//! The values that nodes have for a builder's example, where the graph's structure depends on them.
//!
//! Nothing is computed before a comparison of sizes, or a lowering, asks for it. The interpreter then computes the small
//! values, and the thread's [`Evaluator`](crate::Evaluator) the network before those.

use std::collections::BTreeSet;

use super::fold::MAX_SMALL_ELEMENTS;
use super::{Builder, BuilderState, Var};
use crate::evaluator::evaluate_quickly;
use crate::interpreter::evaluate_ancestors;
use crate::{Bindings, DType, Error, Graph, Node, Op, Result, Size, Tensor, Value};

impl Builder {
    /// The value of `size` for the example, if there is one. It may run the nodes that bind its symbols.
    pub(super) fn size_in_example(&self, size: &Size) -> Option<i64> {
        loop {
            let value = size.eval(&self.0.borrow().example.as_ref()?.1);
            if value.is_some() || !self.bind_next() {
                return value;
            }
        }
    }

    /// Fails if running the example has failed, in a method that could not say so.
    pub(super) fn check_example(&self) -> Result<()> {
        self.0.borrow_mut().example_failure.take().map_or(Ok(()), Err)
    }

    /// Notes that `vars` bind symbols, whose values a later question may need.
    pub(super) fn bind_when_needed(&self, vars: &[Var<'_>]) {
        let state = &mut *self.0.borrow_mut();
        if state.example.is_some() && vars.iter().any(|var| state.graph.node(var.value).binds_symbols()) {
            state.unbound.push_back(vars.iter().map(|var| var.value).collect());
        }
    }

    /// Runs the first control flow whose symbols are unbound, and says whether there was any.
    fn bind_next(&self) -> bool {
        let Some(roots) = self.0.borrow_mut().unbound.pop_front() else { return false };
        if let Err(error) = self.evaluate(&roots) {
            let state = &mut *self.0.borrow_mut();
            state.unbound.clear();
            state.example_failure = Some(error);
        }
        true
    }

    fn eval_on_example(&self, vars: &[Var<'_>]) -> Result<Vec<Tensor>> {
        while self.bind_next() {}
        self.check_example()?;
        self.evaluate(&vars.iter().map(|var| var.value).collect::<Vec<_>>())
    }

    fn has_heavy_nodes(&self, values: &BTreeSet<Value>) -> bool {
        let BuilderState { graph, example, constant, .. } = &*self.0.borrow();
        let Some((_, sizes)) = example else { return false };
        values.iter().any(|&value| !constant[value.0] && is_heavy(graph.node(value), sizes))
    }

    /// The values of `roots`, whose earlier symbols are bound. It binds those that they bind.
    fn evaluate(&self, roots: &[Value]) -> Result<Vec<Tensor>> {
        self.evaluate_heavy_nodes(roots)?;
        let BuilderState { graph, example, evaluated, .. } = &mut *self.0.borrow_mut();
        let mut unbound = Bindings::default();
        let bindings = example.as_mut().map_or(&mut unbound, |(_, bindings)| bindings);
        // Cache small values, so that the next evaluation need not start from the inputs again.
        let mut small = Vec::new();
        let keep = |node: Node<'_>, tensor: &Tensor, _: &Bindings| {
            if tensor.len() <= MAX_SMALL_ELEMENTS as usize && !node.op().is_control_flow() {
                small.push((node.value(), tensor.clone()));
            }
            Ok(())
        };
        let tensors = evaluate_ancestors(graph, evaluated, roots, bindings, keep)?;
        evaluated.extend(small);
        evaluated.extend(roots.iter().copied().zip(tensors.iter().cloned()));
        Ok(tensors)
    }

    /// Has the evaluator run the heavy nodes that `roots` need, and all before them.
    fn evaluate_heavy_nodes(&self, roots: &[Value]) -> Result<()> {
        let BuilderState { graph, example, evaluated, constant, .. } = &mut *self.0.borrow_mut();
        let Some((_, sizes)) = example else { return Ok(()) };
        // Weights stay constants, so that they are packed as they will be in the whole graph.
        let is_known = |value: Value| evaluated.contains_key(&value) && !constant[value.0];
        let needed = graph.ancestors(roots, is_known);
        let is_work = |value: &Value| !constant[value.0] && is_heavy(graph.node(*value), sizes);
        let heavy: Vec<Value> = needed.iter().copied().filter(is_work).collect();
        let network = graph.ancestors(&heavy, is_known);
        if network.is_empty() || network.iter().any(|&value| *graph.node(value).op() == Op::Input) {
            return Ok(());
        }
        let operands = |value: &Value| graph.nodes[value.0].inputs.iter().copied();
        let wanted = needed.difference(&network).flat_map(operands).chain(roots.iter().copied());
        let outputs: BTreeSet<Value> = wanted.filter(|value| network.contains(value) && !constant[value.0]).collect();
        let outputs: Vec<Value> = outputs.into_iter().collect();
        let inputs: BTreeSet<Value> = network.iter().flat_map(operands).filter(|&value| is_known(value)).collect();
        let inputs: Vec<Value> = inputs.into_iter().collect();

        let deferred_symbols = graph.deferred_symbols.clone();
        let part = Graph { deferred_symbols, ..graph.subgraph(&inputs, &outputs) };
        let arguments: Vec<Tensor> = inputs.iter().map(|value| evaluated[value].clone()).collect();
        for (value, tensor) in outputs.into_iter().zip(evaluate_quickly(&part, &arguments, sizes)?) {
            if let Op::TupleElement { shape, .. } = graph.node(value).op() {
                sizes.observe(shape, tensor.shape())?;
            }
            evaluated.insert(value, tensor);
        }
        Ok(())
    }
}

/// Whether a node is a layer of a network, runs other graphs, or works on more than a few numbers.
fn is_heavy(node: Node<'_>, sizes: &Bindings) -> bool {
    let is_large = |node: Node<'_>| Size::product(node.shape()).eval(sizes).is_none_or(|len| len > MAX_SMALL_ELEMENTS);
    let op = node.op();
    matches!(op, Op::MatMul | Op::Control(_) | Op::TupleElement { .. })
        || op.is_composite()
        || is_large(node)
        || node.inputs().any(is_large)
}

impl Node<'_> {
    fn binds_symbols(self) -> bool {
        matches!(self.op(), Op::BindDim(_)) || self.ty().elements().is_none()
    }
}

impl Var<'_> {
    /// The value of a tensor, now, while the graph is built. Use it to read a constant, or a value on which the graph's
    /// structure depends, such as a list of axes.
    ///
    /// A value that is not constant is computed from the builder's example. The graph is then specialised: it is valid
    /// only for calls in which the value is the same. If a few small inputs give it, those are pinned. If a network
    /// computes it, each call checks it when it is there.
    ///
    /// # Errors
    /// [`Error::NeedsExample`] if it depends on an input and the builder has no example.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let x = g.constant(Tensor::vector(vec![1, 2]));
    /// assert_eq!((x * 3)?.fix_value()?.to_vec::<i32>()?, [3, 6]);
    /// assert!(matches!(g.input("y", DType::I32, [2])?.fix_value(), Err(Error::NeedsExample)));
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias("specialise", "specialize"))]
    pub fn fix_value(self) -> Result<Tensor> {
        if self.is_constant() {
            return self.constant_value();
        }
        let needed = {
            let BuilderState { graph, fixed, .. } = &*self.builder.0.borrow();
            graph.ancestors(&[self.value], |value| fixed.contains(&value))
        };
        if self.builder.0.borrow().example.is_some() && self.builder.has_heavy_nodes(&needed) {
            return self.guarded_value();
        }
        for size in self.sizes_in(&needed) {
            self.builder.fix_size(&size)?;
        }
        {
            let BuilderState { graph, example, fixed, .. } = &mut *self.builder.0.borrow_mut();
            for value in &needed {
                let Ok(position) = graph.inputs.binary_search_by_key(value, |input| input.value) else { continue };
                let input = &mut graph.inputs[position];
                input.pinned = example.as_ref().ok_or(Error::NeedsExample)?.0.get(&input.name).cloned();
            }
            fixed.extend(needed);
        }
        Ok(self.builder.eval_on_example(&[self])?.remove(0))
    }

    /// The value for the example, with a guard that each call has the same.
    fn guarded_value(self) -> Result<Tensor> {
        let g = self.builder;
        let shape = self.shape().iter().map(|size| g.fix_size(size)).collect::<Result<Vec<i64>>>()?;
        let value = g.eval_on_example(&[self])?.remove(0);
        let dtype = if self.dtype().is_storage() { DType::F32 } else { self.dtype() };
        let actual = self.reshape(shape)?.cast(dtype)?;
        let expected = g.constant(value.cast(dtype)?);
        let mut agrees = actual.equal(expected)?;
        if dtype.is_float() {
            agrees = agrees.or(actual.is_nan()?.and(expected.is_nan()))?;
        }
        let differences = (!agrees)?.cast(DType::I32)?.reshape([-1])?.sum(&[0])?.to_size()?;
        g.assume_equal(differences, 0);
        Ok(value)
    }

    /// The symbolic sizes in the nodes of `values`.
    fn sizes_in(self, values: &BTreeSet<Value>) -> Vec<Size> {
        let nodes = &mut self.builder.0.borrow_mut().graph.nodes;
        let mut sizes = Vec::new();
        for value in values {
            let node = &mut nodes[value.0];
            let own = node.op.sizes_mut().into_iter().chain(node.ty.shape.iter_mut());
            sizes.extend(own.filter(|size| size.known().is_none()).map(|size| size.clone()));
        }
        sizes
    }
}
