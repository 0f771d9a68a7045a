//! Constant folding, and evaluating a value on the example when the graph's structure depends on it.

use std::collections::BTreeSet;

use super::{Builder, BuilderState, Var};
use crate::interpreter::{evaluate, evaluate_ancestors};
use crate::{Bindings, DType, Error, Node, Op, Result, Size, Tensor, Type, Value, limits};

/// Results of up to this many elements are always folded.
pub(super) const MAX_SMALL_ELEMENTS: i64 = 4096;

/// Work this small is folded even past [`limits::FOLDING_BUDGET`], since the graph's structure may depend on it.
const MAX_TINY_STEPS: i64 = 64;

/// The most multiplications that are spent on folding one matmul or convolution.
const MAX_MATMUL_STEPS: i64 = 1 << 26;

/// Whether neither the operation nor its type holds a symbol.
pub(crate) fn is_static(op: &Op, ty: &Type) -> bool {
    ty.elements().is_some() && op.clone().sizes_mut().iter().all(|size| size.known().is_some())
}

impl Builder {
    /// The value of a node with constant inputs, if storing it is better than computing it in each call.
    ///
    /// Views of large weights stay views, so that a backend packs straight from the file. Likewise f16 and bf16 weights
    /// are not widened, nor are the int8 weights of an integer matmul. Nothing is folded that would be much larger than
    /// its inputs.
    pub(super) fn fold(&self, op: &Op, inputs: &[Var<'_>], ty: &Type) -> Result<Option<Tensor>> {
        if !inputs.iter().all(|input| input.is_constant()) || !is_static(op, ty) || op.is_control_flow() {
            return Ok(None);
        }
        let elements = ty.elements().unwrap_or(i64::MAX);
        let read = inputs.iter().filter_map(|input| input.read(|node| node.ty.elements())).max().unwrap_or(0);
        let steps = match op {
            Op::MatMul => elements.saturating_mul(inputs[0].size(-1)?.known().unwrap_or(0)),
            Op::Conv { windows, .. } | Op::Pool { windows, .. } => {
                let padding = Size::product(&windows.iter().map(|w| &w.before + &w.after + 1).collect::<Vec<_>>());
                elements.saturating_mul(read.max(padding.known().unwrap_or(0)))
            }
            Op::QuantizedMatMul { .. } | Op::Attention { .. } => elements.saturating_mul(read),
            _ => elements.max(read),
        };
        let worthwhile = match op {
            Op::Formula { .. } | Op::Custom(_) => false,
            _ if self.0.borrow().defers_weights => elements <= MAX_SMALL_ELEMENTS,
            Op::View(_) => elements <= MAX_SMALL_ELEMENTS,
            _ if op.is_widening() => elements <= MAX_SMALL_ELEMENTS,
            Op::Map(_) if ty.dtype == DType::I16 && inputs.iter().all(|input| input.dtype().bits() == 8) => {
                elements <= MAX_SMALL_ELEMENTS
            }
            Op::MatMul | Op::Conv { .. } | Op::Pool { .. } | Op::QuantizedMatMul { .. } | Op::Attention { .. } => {
                steps <= MAX_MATMUL_STEPS
            }
            _ => true,
        };
        let stored = || inputs.iter().map(|input| input.stored_elements()).fold(0, i64::saturating_add);
        let allowed = || if let Op::Pad { .. } = op { stored().saturating_mul(2) } else { stored() };
        if !worthwhile || elements.max(read) > allowed().max(MAX_SMALL_ELEMENTS) {
            return Ok(None);
        }
        if steps > MAX_TINY_STEPS && self.0.borrow().folded > limits::FOLDING_BUDGET {
            return Ok(None);
        }
        self.0.borrow_mut().folded += steps;
        let tensors = inputs.iter().map(|input| input.fix_value()).collect::<Result<Vec<_>>>()?;
        evaluate(op, &tensors, ty, &Bindings::default()).map(Some)
    }

    /// Evaluates `vars` on the example with the interpreter, which also binds their data-dependent symbols.
    pub(super) fn eval_on_example(&self, vars: &[Var<'_>]) -> Result<Vec<Tensor>> {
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
        let roots: Vec<Value> = vars.iter().map(|var| var.value).collect();
        let tensors = evaluate_ancestors(graph, evaluated, &roots, bindings, keep)?;
        evaluated.extend(small);
        evaluated.extend(roots.into_iter().zip(tensors.iter().cloned()));
        Ok(tensors)
    }
}

impl Var<'_> {
    /// Whether the value is the same in every call, and known now.
    pub fn is_constant(self) -> bool {
        self.builder.0.borrow().constant[self.value.0]
    }

    /// The value of a tensor, now, while the graph is built. Use it to read a constant, or a value on which the graph's
    /// structure depends, such as a list of axes.
    ///
    /// A value that is not constant is computed from the builder's example. The graph is then specialised: it is valid
    /// only for calls with the same values of the inputs and sizes that this one is computed from.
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

    /// This value and those that it is a view or a widening of, ending with the one that is neither.
    fn view_chain(self) -> impl Iterator<Item = Self> {
        std::iter::successors(Some(self), |var| match var.op_and_input() {
            (Op::View(_), source) => source,
            (op, source) if op.is_widening() => source,
            _ => None,
        })
    }

    /// The number of elements in memory behind a constant, which a broadcast view may repeat.
    fn stored_elements(self) -> i64 {
        self.view_chain().filter_map(|var| var.read(|node| node.ty.elements())).min().unwrap_or(0)
    }

    fn constant_value(self) -> Result<Tensor> {
        let mut tensors = Vec::new();
        for var in self.view_chain().collect::<Vec<_>>().into_iter().rev() {
            tensors = vec![var.read(|node| evaluate(&node.op, &tensors, &node.ty, &Bindings::default()))?];
        }
        Ok(tensors.remove(0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn past_the_limit_only_tiny_steps_are_folded() {
        let g = Builder::new();
        let tiny = g.constant(Tensor::vector(vec![1i32; 2]));
        let long = g.constant(Tensor::vector(vec![1i32; 100]));
        g.0.borrow_mut().folded = limits::FOLDING_BUDGET - 150;
        let sums = std::iter::successors(Some(long), |sum| (-*sum).ok()).skip(1);
        assert_eq!(sums.take(3).map(Var::is_constant).collect::<Vec<_>>(), [true, true, false]);
        assert!((tiny + 1).unwrap().is_constant());
    }
}
