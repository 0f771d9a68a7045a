//! Data-dependent control flow: branches and while loops.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use ferrule_tensor_core::{HostBuffer, limits};

use crate::error::ensure;
use crate::{DType, Error, Result, Shape, Source, Tensor};

/// A branch or a loop, as [`Builder::branch`](crate::Builder::branch) and
/// [`Builder::repeat`](crate::Builder::repeat) describe them.
///
/// A body is a [`Source`] with symbols of its own, so its sizes may change from one iteration to the next.
#[derive(Clone)]
pub struct Control(Arc<ControlKind>);

#[derive(Clone)]
pub(crate) enum ControlKind {
    /// The bodies for true and for false.
    Branch([Arc<dyn Source>; 2]),
    Loop {
        body: Arc<dyn Source>,
        carried: usize,
        /// What each stacked result is after zero iterations.
        empty: Vec<Tensor>,
    },
}

impl Control {
    pub(crate) fn new(kind: ControlKind) -> Self {
        Self(Arc::new(kind))
    }

    pub(crate) fn kind(&self) -> &ControlKind {
        &self.0
    }

    pub(crate) fn name(&self) -> &'static str {
        if let ControlKind::Branch(_) = *self.0 { "If" } else { "Loop" }
    }

    /// The bodies: those for true and for false of a branch, or the one of a loop. They take their inputs by position.
    pub fn bodies(&self) -> &[Arc<dyn Source>] {
        match &*self.0 {
            ControlKind::Branch(bodies) => bodies,
            ControlKind::Loop { body, .. } => std::slice::from_ref(body),
        }
    }

    /// The number of carried values, if it is a loop.
    pub fn carried(&self) -> Option<usize> {
        if let ControlKind::Loop { carried, .. } = *self.0 { Some(carried) } else { None }
    }

    /// Runs the branch or loop on the node's `inputs`, and returns its results. This is all that an executor needs to
    /// implement control flow.
    ///
    /// `T` is the executor's handle of a value, which may lie on any device. `read` copies a value to the host, and
    /// `call(i, arguments)` runs body number `i` of [`bodies`](Self::bodies).
    pub fn run<T: Clone + From<Tensor>, E: From<Error>>(
        &self,
        inputs: &[T],
        read: impl Fn(&T) -> Result<Tensor, E>,
        mut call: impl FnMut(usize, Vec<T>) -> Result<Vec<T>, E>,
    ) -> Result<Vec<T>, E> {
        let number = |value: &T| -> Result<i64, E> { Ok(only_element(&read(value)?)?) };
        let ControlKind::Loop { carried, empty, .. } = &*self.0 else {
            return call(usize::from(number(&inputs[0])? == 0), inputs[1..].to_vec());
        };
        // The condition, then the carried values.
        let mut state = inputs[1..2 + carried].to_vec();
        let captured = &inputs[2 + carried..];
        let mut collected: Vec<_> = empty.iter().map(Stack::new).collect();
        for iteration in 0..number(&inputs[0])? {
            limits::check().map_err(Error::from)?;
            if number(&state[0])? == 0 {
                break;
            }
            let counters = [Tensor::scalar(iteration).into(), Tensor::scalar(true).into()];
            state = call(0, [&counters, &state[1..], captured].concat())?;
            for (stack, part) in collected.iter_mut().zip(state.split_off(1 + carried)) {
                stack.push(&read(&part)?)?;
            }
        }
        for (stack, empty) in collected.into_iter().zip(empty) {
            state.push(if stack.iterations == 0 { empty.clone() } else { stack.finish()? }.into());
        }
        Ok(state.split_off(1))
    }
}

fn only_element(tensor: &Tensor) -> Result<i64> {
    ensure!(tensor.len() == 1, "a condition or a count must be one element, not {}", tensor.shape());
    Ok(tensor.at(0).to_i64())
}

/// One stacked result of a loop: the values of all iterations, one after the other.
struct Stack {
    dtype: DType,
    item_shape: Shape,
    iterations: usize,
    /// With spare capacity.
    bytes: HostBuffer,
}

impl Stack {
    fn new(empty: &Tensor) -> Self {
        Self { dtype: empty.dtype(), item_shape: Shape::scalar(), iterations: 0, bytes: HostBuffer::default() }
    }

    fn push(&mut self, part: &Tensor) -> Result<()> {
        if self.iterations == 0 {
            self.dtype = part.dtype();
            self.item_shape = part.shape().clone();
        }
        let Self { dtype, item_shape, iterations, .. } = &*self;
        let fits = (part.dtype(), part.shape()) == (*dtype, item_shape);
        ensure!(
            fits,
            "iteration {iterations} gives {} {} to stack on {dtype} {item_shape}",
            part.dtype(),
            part.shape()
        );
        let codes = part.codes()?;
        let len = codes.bytes().len();
        let start = iterations * len;
        if start + len > self.bytes.len() {
            self.resize(start + start.max(len))?;
        }
        self.bytes[start..][..len].copy_from_slice(codes.bytes());
        self.iterations += 1;
        Ok(())
    }

    fn resize(&mut self, len: usize) -> Result<()> {
        let mut bytes = HostBuffer::zeroed(len)?;
        let kept = len.min(self.bytes.len());
        bytes[..kept].copy_from_slice(&self.bytes[..kept]);
        self.bytes = bytes;
        Ok(())
    }

    fn finish(mut self) -> Result<Tensor> {
        let shape: Shape = [self.iterations].iter().chain(&self.item_shape).copied().collect();
        let unpacked = if self.dtype.is_storage() { DType::U8 } else { self.dtype };
        self.resize(Tensor::bytes_needed(unpacked, &shape)?)?;
        Ok(Tensor::from_codes(self.dtype, &Tensor::from_buffer(unpacked, shape, self.bytes)?)?)
    }
}

impl PartialEq for Control {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Control {}

impl Hash for Control {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

impl fmt::Debug for Control {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
