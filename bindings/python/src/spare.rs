//! The memory of large output arrays that Python has dropped, which a session's next call fills again.
//!
//! Fresh pages cost a fault each, and a GPU's output would be copied to them by one thread.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use bytes::BytesMut;
use ferrule_api::graph::Port;
use ferrule_api::runtime::Data;
use ferrule_api::tensor_core::limits::{self, Idle};
use ferrule_api::tensor_core::sync::Mutex;
use ferrule_api::{DType, Outputs, Session, Shape, Tensor};

/// The allocator is as good at reusing anything smaller.
const MIN_BYTES: usize = 256 << 10;

/// At most one buffer for each output, with the shape that it last had.
#[derive(Default)]
pub(crate) struct SpareMemory(Mutex<HashMap<String, (Shape, BytesMut)>>);

/// Where the memory of one array goes when that is dropped.
pub(crate) struct Home {
    spare: Weak<SpareMemory>,
    output: String,
    shape: Shape,
}

impl SpareMemory {
    pub(crate) fn new() -> Arc<Self> {
        let spare = Arc::<Self>::default();
        limits::offer_idle(Arc::downgrade(&spare) as _);
        spare
    }

    /// `None` unless the output is large, and its array has the tensor's own bytes in every call.
    pub(crate) fn home(self: &Arc<Self>, port: &Port, tensor: &Tensor) -> Option<Home> {
        let dtype = tensor.dtype();
        let is_plain = port.dtype == Some(dtype) && dtype != DType::String && !dtype.is_storage() && !port.sequence;
        if !is_plain || tensor.bytes().len() < MIN_BYTES {
            return None;
        }
        Some(Home { spare: Arc::downgrade(self), output: port.name.clone(), shape: tensor.shape().clone() })
    }

    /// Runs the session. An output goes to its spare buffer if it has the same shape again.
    pub(crate) fn run(&self, session: &Session, inputs: Vec<(String, Data)>) -> ferrule_api::Result<Outputs<Data>> {
        let mut buffers = std::mem::take(&mut *self.0.lock());
        if !buffers.is_empty() {
            let shapes = session.output_shapes(inputs.clone())?;
            buffers.retain(|name, (shape, _)| shapes.as_ref().and_then(|shapes| shapes.get(name)) == Some(shape));
        }
        if buffers.is_empty() {
            return session.run_keeping(inputs, &[]);
        }
        let lent = buffers.iter_mut().map(|(name, (_, bytes))| (name.as_str(), &mut bytes[..]));
        session.run_into(inputs, lent)?.try_map(|name, data| match buffers.remove(name) {
            Some((shape, bytes)) => Ok(Tensor::from_bytes(data.dtype(), shape, bytes)?.into()),
            None => Ok(data.clone()),
        })
    }
}

impl Idle for SpareMemory {
    fn free(&self) {
        self.0.lock().clear();
    }
}

impl Home {
    pub(crate) fn give_back(self, bytes: BytesMut) {
        if let Some(spare) = self.spare.upgrade() {
            spare.0.lock().insert(self.output, (self.shape, bytes));
        }
    }
}
