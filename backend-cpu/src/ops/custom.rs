//! Custom operators, whose functions take and return tensors of their own.

use ferrule_runtime::Result;
use ferrule_runtime::graph::{Operator, Tensor};
use ferrule_runtime::tensor_core::HostBuffer;

use crate::binder::Binder;
use crate::frame::{Frame, Launch, launch};
use crate::view::View;

pub(crate) fn bind(binder: Binder<'_>, operator: Operator) -> Result<Box<dyn Launch>> {
    let inputs = (0..binder.kernel.inputs.len()).map(|input| binder.input(input)).collect::<Result<Vec<_>>>()?;
    let output = binder.output()?;
    Ok(launch(move |frame| call(&operator, &inputs, &output, frame)))
}

fn call(operator: &Operator, inputs: &[View], output: &View, frame: &Frame<'_>) -> Result<()> {
    let tensor = |view: &View| -> Result<Tensor> {
        let len = view.layout.shape().elements() * view.dtype.bytes();
        // SAFETY: the operand is dense, and binding has checked that it lies in its buffer.
        let bytes = if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(frame.start(view).0, len) } };
        Ok(Tensor::from_buffer(view.dtype, view.layout.shape(), HostBuffer::copy_of(bytes)?)?)
    };
    let inputs = inputs.iter().map(tensor).collect::<Result<Vec<_>>>()?;
    let result = operator.call(&inputs, output.dtype, output.layout.shape())?;
    // SAFETY: the output is dense, and `call` has checked that the result has its type and shape.
    unsafe { frame.start(output).0.copy_from_nonoverlapping(result.bytes().as_ptr(), result.bytes().len()) };
    Ok(())
}
