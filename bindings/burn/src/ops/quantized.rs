//! Burn's quantised tensors, which this backend does not support.

use burn_backend::ops::QTensorOps;
use burn_backend::quantization::{QuantScheme, QuantizationParametersPrimitive};
use burn_backend::{DType, ExecutionError, FloatDType, QTensorPrimitive, Shape, Slice, TensorData, TensorMetadata};

use crate::{Ferrule, FerruleDevice, FerruleTensor as Tensor};

const UNSUPPORTED: &str = "ferrule's backend for Burn has no quantised tensors";

/// The type that Burn requires for quantised tensors. It has no values, since this backend does not support them.
#[derive(Clone, Debug)]
pub enum NoQuantizedTensor {}

/// Defines functions that can never be called, since their first argument cannot exist.
macro_rules! impossible {
    ($($name:ident($first:ty $(, $other:ty)*) -> $result:ty;)*) => {$(
        fn $name(_: $first $(, _: $other)*) -> $result {
            unreachable!("{UNSUPPORTED}")
        }
    )*};
}

impl TensorMetadata for NoQuantizedTensor {
    fn dtype(&self) -> DType {
        match *self {}
    }

    fn shape(&self) -> Shape {
        match *self {}
    }
}

impl QTensorPrimitive for NoQuantizedTensor {
    fn scheme(&self) -> &QuantScheme {
        match *self {}
    }
}

type Never = NoQuantizedTensor;

impl QTensorOps<Self> for Ferrule {
    fn q_from_data(_: TensorData, _: &FerruleDevice) -> Never {
        panic!("{UNSUPPORTED}")
    }

    fn quantize(_: Tensor, _: &QuantScheme, _: QuantizationParametersPrimitive<Self>) -> Never {
        panic!("{UNSUPPORTED}")
    }

    async fn q_into_data(never: Never) -> Result<TensorData, ExecutionError> {
        match never {}
    }

    impossible! {
        dequantize(Never, FloatDType) -> Tensor;
        q_device(&Never) -> FerruleDevice;
        q_to_device(Never, &FerruleDevice) -> Never;
        q_reshape(Never, Shape) -> Never;
        q_expand(Never, Shape) -> Never;
        q_swap_dims(Never, usize, usize) -> Never;
        q_permute(Never, &[usize]) -> Never;
        q_flip(Never, &[usize]) -> Never;
        q_select(Never, usize, Tensor) -> Never;
        q_slice(Never, &[Slice]) -> Never;
    }
}
