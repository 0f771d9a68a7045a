//! Lazy tensors: nodes that hold either their elements or the operation that computes them.

use std::fmt;
use std::sync::Arc;

use burn_backend::{ExecutionError, TensorData, TensorMetadata};
use ferrule_api::graph::{self, Scalar, Var};
use ferrule_api::runtime::Data;
use ferrule_api::{DType, Result, Shape, Tensor};
use parking_lot::Mutex;

use super::fingerprint::Fingerprint;
use super::tape;
use crate::{FerruleDevice, convert};

/// A tensor of any kind on [`Ferrule`](crate::Ferrule), which may not be computed yet. Clones share it.
#[derive(Clone)]
pub struct FerruleTensor(pub(super) Arc<LazyNode>);

pub(super) struct LazyNode {
    pub(super) device: FerruleDevice,
    pub(super) dtype: DType,
    pub(super) shape: Shape,
    pub(super) state: Mutex<NodeState>,
}

#[derive(Clone)]
pub(super) enum NodeState {
    /// The scalar argument of an operation.
    Scalar(Scalar),
    Ready(Data),
    Pending(Arc<PendingOp>),
}

/// Adds an operation to a graph, given the values of its inputs.
pub(super) type Lowering = Box<dyn for<'g> Fn(&[Var<'g>]) -> graph::Result<Var<'g>> + Send + Sync>;

pub(super) struct PendingOp {
    pub(super) name: &'static str,
    /// A hash of the operation, its plain arguments, and the types and shapes of its inputs.
    pub(super) key: Fingerprint,
    pub(super) lower: Lowering,
    pub(super) inputs: Vec<Arc<LazyNode>>,
    /// The length of the chain of views that ends here, or 0 if this is to be stored. For a view, its source is stored.
    pub(super) view_depth: u8,
}

impl LazyNode {
    pub(super) fn new(device: FerruleDevice, dtype: DType, shape: Shape, state: NodeState) -> Arc<Self> {
        Arc::new(Self { device, dtype, shape, state: Mutex::new(state) })
    }

    pub(super) fn state(&self) -> NodeState {
        self.state.lock().clone()
    }

    pub(super) fn set(&self, data: Data) {
        *self.state.lock() = NodeState::Ready(data);
    }

    pub(super) fn bytes(&self) -> usize {
        self.shape.elements() * self.dtype.bytes()
    }
}

/// Drops a long chain of nodes in a loop, since recursion would overflow the stack.
impl Drop for PendingOp {
    fn drop(&mut self) {
        while let Some(input) = self.inputs.pop() {
            if let Some(NodeState::Pending(op)) = Arc::into_inner(input).map(|node| node.state.into_inner())
                && let Some(mut op) = Arc::into_inner(op)
            {
                self.inputs.append(&mut op.inputs);
            }
        }
    }
}

impl FerruleTensor {
    pub(crate) fn from_host(tensor: Tensor, device: FerruleDevice) -> Self {
        tape::note_input(device, tensor.bytes().len());
        Self(LazyNode::new(device, tensor.dtype(), tensor.shape().clone(), NodeState::Ready(tensor.into())))
    }

    /// A scalar operand, whose value a compiled graph may hold as a constant.
    pub(crate) fn scalar(value: Scalar, dtype: DType, device: FerruleDevice) -> Self {
        Self(LazyNode::new(device, dtype, Shape::scalar(), NodeState::Scalar(value.cast(dtype))))
    }

    pub(crate) fn device(&self) -> FerruleDevice {
        self.0.device
    }

    pub(crate) fn on_device(self, device: FerruleDevice) -> Self {
        if device == self.device() {
            self
        } else {
            Self::from_host(convert::or_panic("to_device", self.read()), device)
        }
    }

    pub(crate) fn into_data(self) -> Result<TensorData, ExecutionError> {
        self.read().map(|tensor| convert::data(&tensor)).map_err(convert::execution_error)
    }

    fn read(&self) -> Result<Tensor> {
        if matches!(self.0.state(), NodeState::Pending(_)) {
            tape::compute(&self.0)?;
        }
        let NodeState::Ready(data) = self.0.state() else {
            unreachable!("it was just computed, and Burn holds no scalar operand")
        };
        data.to_host()
    }
}

impl TensorMetadata for FerruleTensor {
    fn dtype(&self) -> burn_backend::DType {
        convert::burn_dtype(self.0.dtype)
    }

    fn shape(&self) -> burn_backend::Shape {
        self.0.shape[..].into()
    }

    fn rank(&self) -> usize {
        self.0.shape.rank()
    }
}

impl fmt::Debug for FerruleTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} on {}", self.0.dtype, self.0.shape, self.0.device)
    }
}
