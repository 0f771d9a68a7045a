//! Burn's operation traits. An operation is one row of a table; those without a row keep Burn's own definitions.

/// Defines functions that record an operation. A row has Burn's signature, and a body that builds the result in a
/// graph. In the body, each [argument](crate::lazy::Argument) has its lowered type: a tensor is a `Var`.
macro_rules! operations {
    ($($name:ident($($argument:ident: $type:ty),*) => $body:expr;)*) => {$(
        fn $name($($argument: $type),*) -> crate::FerruleTensor {
            let mut recorder = crate::lazy::OpRecorder::new(stringify!($name));
            let arguments = ($(crate::lazy::Argument::record($argument, &mut recorder),)*);
            recorder.finish(arguments, |($($argument,)*), inputs| {
                $(let $argument = crate::lazy::Recorded::lower($argument, inputs);)*
                $body
            })
        }
    )*};
}

/// Defines the functions that move one kind of tensor in, out and between devices.
macro_rules! transfers {
    ($from_data:ident, $into_data:ident, $device:ident, $to_device:ident) => {
        fn $from_data(data: burn_backend::TensorData, device: &FerruleDevice) -> Tensor {
            Tensor::from_host(crate::convert::tensor(data), *device)
        }

        async fn $into_data(x: Tensor) -> Result<burn_backend::TensorData, burn_backend::ExecutionError> {
            x.into_data()
        }

        fn $device(x: &Tensor) -> FerruleDevice {
            x.device()
        }

        fn $to_device(x: Tensor, device: &FerruleDevice) -> Tensor {
            x.on_device(*device)
        }
    };
}

mod activations;
mod booleans;
mod floats;
mod integers;
mod modules;
mod quantized;

use burn_backend::ops::TransactionOps;
use burn_backend::{DType, Distribution, IntDType, Scalar, Shape, get_device_settings};

pub use quantized::NoQuantizedTensor;

use crate::{Ferrule, FerruleDevice, FerruleTensor as Tensor, convert, random};

/// A filled tensor of up to this many elements is stored, so that a newly initialised bias gives the same graph as a
/// trained one. Larger ones are broadcasts.
const MAX_STORED_FILL: usize = 4096;

/// The first read computes all the other tensors too, so nothing is gained by batching reads.
impl TransactionOps<Self> for Ferrule {}

operations! {
    broadcast_scalar(scalar: Tensor, shape: Shape) => scalar.broadcast_to(shape);
}

fn full(shape: Shape, value: impl Into<Scalar>, device: &FerruleDevice, dtype: impl Into<DType>) -> Tensor {
    let value = convert::scalar(value.into());
    let dtype = convert::dtype(dtype);
    if ferrule_api::Shape::from(&shape[..]).elements() > MAX_STORED_FILL {
        return broadcast_scalar(Tensor::scalar(value, dtype, *device), shape);
    }
    Tensor::from_host(convert::or_panic("full", ferrule_api::Tensor::from_fn(dtype, &shape[..], |_| value)), *device)
}

fn random_tensor(shape: Shape, distribution: Distribution, device: &FerruleDevice, dtype: impl Into<DType>) -> Tensor {
    Tensor::from_host(random::generate(distribution, convert::dtype(dtype), &shape), *device)
}

/// The type of indices into `x`, where Burn does not name one.
fn index_type(x: &Tensor) -> IntDType {
    get_device_settings::<Ferrule>(&x.device()).int_dtype
}
