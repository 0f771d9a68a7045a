//! Constant folding.

use super::{Builder, Var};
use crate::interpreter::evaluate;
use crate::{Algorithm, Bindings, DType, Op, Result, Size, Tensor, Type, limits};

/// Results of up to this many elements are always folded.
pub(super) const MAX_SMALL_ELEMENTS: i64 = 4096;

/// Work this small is folded even past [`limits::FOLDING_BUDGET`], since the graph's structure may depend on it.
const MAX_TINY_STEPS: i64 = 64;

/// The most multiplications that are spent on folding one matmul or convolution.
const MAX_MATMUL_STEPS: i64 = 1 << 26;

/// Larger constants, such as a layer's experts, are joined only as a backend packs them, so that they are not held twice.
const MAX_JOINED_ELEMENTS: i64 = 1 << 22;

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
            Op::Conv { windows, .. } | Op::Pool { windows, .. } => {
                let padding = Size::product(&windows.iter().map(|w| &w.before + &w.after + 1).collect::<Vec<_>>());
                elements.saturating_mul(read.max(padding.known().unwrap_or(0)))
            }
            Op::MatMul | Op::QuantizedMatMul { .. } | Op::Attention { .. } => {
                let shapes: Vec<_> = inputs.iter().map(|input| input.shape()).collect();
                let shapes: Vec<&[Size]> = shapes.iter().map(|shape| &shape[..]).collect();
                op.multiply_adds(&shapes, &ty.shape).known().unwrap_or(i64::MAX)
            }
            _ => elements.max(read),
        };
        let worthwhile = match op {
            Op::Formula { .. } | Op::Custom(_) => false,
            Op::Algorithm(Algorithm::Determinant | Algorithm::Inverse | Algorithm::NonMaxSuppression)
            | Op::Algorithm(Algorithm::Recurrent(_) | Algorithm::TreeEnsemble { .. }) => steps <= MAX_SMALL_ELEMENTS,
            _ if self.0.borrow().defers_weights => elements <= MAX_SMALL_ELEMENTS,
            Op::View(_) => elements <= MAX_SMALL_ELEMENTS,
            Op::Concat { .. } if elements > MAX_JOINED_ELEMENTS => false,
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
}

impl Var<'_> {
    /// Whether the value is the same in every call, and known now.
    pub fn is_constant(self) -> bool {
        self.builder.0.borrow().constant[self.value.0]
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

    pub(super) fn constant_value(self) -> Result<Tensor> {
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
