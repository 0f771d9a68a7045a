//! Records one operation. Its result's type is inferred by lowering it alone, so a wrong shape panics in the call that
//! has it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use ferrule_api::graph::{self, Bindings, Builder, Op, Scalar, Var};
use ferrule_api::{DType, Shape};

use super::fingerprint::{Fingerprint, Fingerprinter};
use super::tensor::{LazyNode, Lowering, NodeState, PendingOp};
use super::{FerruleTensor, tape};
use crate::convert::or_panic;

/// The longest chain of views that is left uncomputed, so that a loop cannot grow a chain without limit.
const MAX_VIEW_DEPTH: u8 = 8;

/// The capacity of each thread's cache of result types.
const MAX_CACHED_TYPES: usize = 1 << 16;

#[derive(Clone)]
struct ResultType {
    dtype: DType,
    shape: Shape,
    is_view: bool,
}

thread_local! {
    static RESULT_TYPES: RefCell<HashMap<Fingerprint, ResultType>> = RefCell::default();
}

/// An operation whose arguments are being recorded.
pub(crate) struct OpRecorder {
    /// Unique to the operation, since it is part of the cache key.
    name: &'static str,
    inputs: Vec<Arc<LazyNode>>,
}

impl OpRecorder {
    pub(crate) fn new(name: &'static str) -> Self {
        Self { name, inputs: Vec::new() }
    }

    pub(super) fn push(&mut self, tensor: FerruleTensor) -> usize {
        let first = self.inputs.first().unwrap_or(&tensor.0).device;
        let device = tensor.device();
        assert!(first == device, "{}: one tensor is on {first} and another on {device}", self.name);
        self.inputs.push(tensor.0);
        self.inputs.len() - 1
    }

    pub(super) fn push_scalar(&mut self, value: Scalar) -> usize {
        let first = self.inputs.first().expect("a tensor comes before any scalar");
        self.push(FerruleTensor::scalar(value, first.dtype, first.device))
    }

    /// Returns the pending result. `lower` is a function pointer, so it can depend on nothing but the hashed
    /// `arguments`.
    pub(crate) fn finish<A: Hash + Send + Sync + 'static>(
        self,
        arguments: A,
        lower: for<'g> fn(&A, &[Var<'g>]) -> graph::Result<Var<'g>>,
    ) -> FerruleTensor {
        let mut key = Fingerprinter::new();
        key.add((self.name, &arguments));
        self.pending(key, Box::new(move |inputs| lower(&arguments, inputs)))
    }

    fn pending(self, mut key: Fingerprinter, lower: Lowering) -> FerruleTensor {
        for input in &self.inputs {
            key.add((input.dtype, &input.shape));
        }
        let key = key.fingerprint();
        let ResultType { dtype, shape, is_view } = RESULT_TYPES.with_borrow_mut(|cache| {
            if cache.len() == MAX_CACHED_TYPES {
                cache.clear();
            }
            cache.entry(key).or_insert_with(|| or_panic(self.name, self.infer_type(&lower))).clone()
        });
        // Past the limit the depth wraps to 0, so that this view is stored like any other result.
        let view_depth = if is_view { (self.input_view_depth() + 1) % (MAX_VIEW_DEPTH + 1) } else { 0 };
        let Self { name, inputs } = self;
        let device = inputs[0].device;
        let op = PendingOp { name, key, lower, inputs, view_depth };
        let node = LazyNode::new(device, dtype, shape, NodeState::Pending(Arc::new(op)));
        or_panic(name, tape::append(&node, key));
        FerruleTensor(node)
    }

    fn infer_type(&self, lower: &Lowering) -> graph::Result<ResultType> {
        let g = Builder::new();
        let mut inputs = Vec::new();
        for (position, input) in self.inputs.iter().enumerate() {
            inputs.push(g.input(&position.to_string(), input.dtype, &input.shape)?);
        }
        let result = lower(&inputs)?;
        let dtype = result.dtype();
        let shape = Bindings::default().shape(&result.shape())?;
        g.output("result", result)?;
        let is_view =
            self.inputs.len() == 1 && g.finish().nodes().all(|node| matches!(node.op(), Op::Input | Op::View(_)));
        Ok(ResultType { dtype, shape, is_view })
    }

    fn input_view_depth(&self) -> u8 {
        if let NodeState::Pending(op) = &*self.inputs[0].state.lock() { op.view_depth } else { 0 }
    }
}
