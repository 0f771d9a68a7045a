//! Tensors: nodes that hold either their elements or the work that gives them.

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
pub struct FerruleTensor(pub(super) Arc<Node>);

pub(super) struct Node {
    pub(super) device: FerruleDevice,
    pub(super) dtype: DType,
    pub(super) shape: Shape,
    pub(super) state: Mutex<State>,
}

#[derive(Clone)]
pub(super) enum State {
    /// The scalar argument of an operation.
    Number(Scalar),
    Ready(Data),
    Pending(Arc<Work>),
}

/// Adds an operation to a graph, given the values of its inputs.
pub(super) type Lowering = Box<dyn for<'g> Fn(&[Var<'g>]) -> graph::Result<Var<'g>> + Send + Sync>;

pub(super) struct Work {
    pub(super) name: &'static str,
    /// Stands for the operation, its plain arguments, and the types and shapes of its inputs.
    pub(super) key: Fingerprint,
    pub(super) lower: Lowering,
    pub(super) inputs: Vec<Arc<Node>>,
    /// The length of the chain of views that ends here. A view is never stored for later: its source is.
    pub(super) views: u8,
}

impl Node {
    pub(super) fn new(device: FerruleDevice, dtype: DType, shape: Shape, state: State) -> Arc<Self> {
        Arc::new(Self { device, dtype, shape, state: Mutex::new(state) })
    }

    pub(super) fn state(&self) -> State {
        self.state.lock().clone()
    }

    pub(super) fn set(&self, data: Data) {
        *self.state.lock() = State::Ready(data);
    }

    pub(super) fn bytes(&self) -> usize {
        self.shape.elements() * self.dtype.bytes()
    }
}

/// Takes a long chain apart in a loop, where recursion would overflow the stack.
impl Drop for Work {
    fn drop(&mut self) {
        while let Some(input) = self.inputs.pop() {
            if let Some(State::Pending(work)) = Arc::into_inner(input).map(|node| node.state.into_inner())
                && let Some(mut work) = Arc::into_inner(work)
            {
                self.inputs.append(&mut work.inputs);
            }
        }
    }
}

impl FerruleTensor {
    pub(crate) fn from_host(tensor: Tensor, device: FerruleDevice) -> Self {
        tape::note_input(device, tensor.bytes().len());
        Self(Node::new(device, tensor.dtype(), tensor.shape().clone(), State::Ready(tensor.into())))
    }

    /// An operand with no axes, whose value a compiled graph may hold as a constant.
    pub(crate) fn number(value: Scalar, dtype: DType, device: FerruleDevice) -> Self {
        Self(Node::new(device, dtype, Shape::scalar(), State::Number(value.cast(dtype))))
    }

    pub(crate) fn device(&self) -> FerruleDevice {
        self.0.device
    }

    pub(crate) fn moved_to(self, device: FerruleDevice) -> Self {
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
        if matches!(self.0.state(), State::Pending(_)) {
            tape::compute(&self.0)?;
        }
        let State::Ready(data) = self.0.state() else { unreachable!("it was just computed, and Burn holds no number") };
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
