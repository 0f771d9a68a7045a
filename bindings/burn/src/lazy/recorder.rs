//! Records one operation. Its result's type comes from lowering it alone, so a mistake fails where it is made.

use std::cell::RefCell;
use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use ferrule_api::graph::{self, Bindings, Builder, Op, Scalar, Var};
use ferrule_api::{DType, Shape};

use super::fingerprint::{Fingerprint, Fingerprinter};
use super::tensor::{Lowering, Node, State, Work};
use super::{FerruleTensor, tape};
use crate::convert::or_panic;

/// The longest chain of views that stays uncomputed, so that a loop of views cannot grow one for ever.
const MOST_VIEWS: u8 = 8;

/// The most results that a thread remembers.
const MOST_OUTCOMES: usize = 1 << 16;

#[derive(Clone)]
struct Outcome {
    dtype: DType,
    shape: Shape,
    is_view: bool,
}

thread_local! {
    static OUTCOMES: RefCell<HashMap<Fingerprint, Outcome>> = RefCell::default();
}

/// An operation whose arguments are being gathered.
pub(crate) struct Call {
    /// No two operations have the same.
    name: &'static str,
    inputs: Vec<Arc<Node>>,
}

impl Call {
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

    pub(super) fn push_number(&mut self, value: Scalar) -> usize {
        let first = self.inputs.first().expect("a tensor comes before any scalar");
        self.push(FerruleTensor::number(value, first.dtype, first.device))
    }

    /// The pending result. `lower` is no closure, so that `arguments` are all that it can depend on.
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
        for input in self.inputs.iter() {
            key.add((input.dtype, &input.shape));
        }
        let key = key.fingerprint();
        let Outcome { dtype, shape, is_view } = OUTCOMES.with_borrow_mut(|known| {
            if known.len() == MOST_OUTCOMES {
                known.clear();
            }
            known.entry(key).or_insert_with(|| or_panic(self.name, self.outcome(&lower))).clone()
        });
        let views = if is_view { (self.views_below() + 1) % (MOST_VIEWS + 1) } else { 0 };
        let Self { name, inputs } = self;
        let device = inputs[0].device;
        let node = Node::new(device, dtype, shape, State::Pending(Arc::new(Work { name, key, lower, inputs, views })));
        or_panic(name, tape::append(&node, key));
        FerruleTensor(node)
    }

    fn outcome(&self, lower: &Lowering) -> graph::Result<Outcome> {
        let g = Builder::new();
        let inputs =
            self.inputs.iter().enumerate().map(|(i, input)| g.input(&i.to_string(), input.dtype, &input.shape));
        let result = lower(&inputs.collect::<graph::Result<Vec<_>>>()?)?;
        let dtype = result.dtype();
        let shape = Bindings::default().shape(&result.shape())?;
        g.output("result", result)?;
        let is_view =
            self.inputs.len() == 1 && g.finish().nodes().all(|node| matches!(node.op(), Op::Input | Op::View(_)));
        Ok(Outcome { dtype, shape, is_view })
    }

    fn views_below(&self) -> u8 {
        if let State::Pending(work) = &*self.inputs[0].state.lock() { work.views } else { 0 }
    }
}
