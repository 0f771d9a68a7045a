//! Kernels of your own, for an [`Operator`](ferrule_runtime::graph::Operator).
//!
//! ```
//! use ferrule_backend_vulkan::custom::{CubeKernel, Operands};
//! use ferrule_backend_vulkan::{Vulkan, cubecl, cubecl::prelude::*};
//! use ferrule_runtime::graph::{Operator, Tensor};
//!
//! #[cube]
//! fn reverse(operands: &Operands, element: usize) {
//!     let mirrored = operands.size(0usize, 0usize) - 1 - element;
//!     operands.write::<f32>(operands.read::<f32>(0usize, mirrored) * operands.parameter(0usize));
//! }
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let kernel = CubeKernel::new(reverse::expand).with_parameters(&[10.0]);
//! let operator = Operator::new("Reverse", |inputs| Ok(inputs[0].clone())).with_kernel(kernel);
//! let x = Tensor::vector(vec![1.0f32, 2.0]);
//! let y = ferrule_runtime::eval(&Vulkan::new()?, [&x], |[x]| x.builder().apply(&operator, &[x]))?;
//! assert_eq!(y.to_vec::<f32>()?, [20.0, 10.0]);
//! # Ok(())
//! # }
//! ```

#![allow(missing_docs, reason = "cubecl generates items without documentation")]

use cubecl::prelude::*;

use crate::access::{Memory, View, register_type};
use crate::shader::{Kernel, Launch, argument, thread};

/// What `#[cube]` makes of a `fn(&Operands, usize)`, under the name `FUNCTION::expand`.
pub type Body = fn(&Scope, &OperandsExpand, NativeExpand<usize>);

/// A `#[cube]` function that one thread runs for each element of an operator's result. It is given the element's number
/// in row-major order. Changing a size or a parameter compiles nothing.
#[derive(Clone, Debug)]
pub struct CubeKernel {
    body: Body,
    parameters: Vec<f32>,
}

impl CubeKernel {
    /// The kernel of a function.
    pub fn new(body: Body) -> Self {
        Self { body, parameters: Vec::new() }
    }

    /// With values for [`Operands::parameter`].
    pub fn with_parameters(self, parameters: &[f32]) -> Self {
        Self { parameters: parameters.into(), ..self }
    }

    /// All views are dense.
    pub(crate) fn launch(&self, inputs: &[View], output: &View) -> Launch {
        let tensor = |view: &View, open: fn(&View, usize) -> Memory| Dense {
            memory: open(view, 1),
            offset: view.layout.offset(),
            len: view.elements(),
            sizes: sequence(view.shape().iter().copied()),
        };
        let kernel = Custom {
            inputs: sequence(inputs.iter().map(|input| tensor(input, Memory::reading))),
            output: tensor(output, Memory::writing),
            parameters: sequence(self.parameters.iter().copied()),
            body: self.body,
            dtype: output.dtype,
        };
        // A function's address means nothing to another process.
        Launch::over(kernel, output.elements()).uncached()
    }
}

fn sequence<T: CubeType>(items: impl Iterator<Item = T>) -> Sequence<T> {
    let mut sequence = Sequence::new();
    for item in items {
        sequence.push(item);
    }
    sequence
}

argument! {
    struct Dense {
        memory: Memory,
        offset: usize,
        len: usize,
        sizes: Sequence<usize>,
    }
}

argument! {
    struct Custom {
        inputs: Sequence<Dense>,
        output: Dense,
        parameters: Sequence<f32>,
    }
    comptime {
        body: Body,
        dtype: ferrule_runtime::graph::DType,
    }
}

impl Kernel for Custom {
    const NAME: &'static str = "custom";

    fn expand(scope: &Scope, this: &CustomExpand) {
        scope.register_type::<Stored>(register_type(this.dtype));
        if_expand(scope, has_element::expand(scope, this), |scope| {
            (this.body)(scope, &OperandsExpand { all: this.clone_unchecked() }, thread::expand(scope));
        });
    }
}

define_scalar!(Stored);

#[cube]
fn has_element(this: &Custom) -> bool {
    thread() < this.output.len
}

/// The tensors of a [`CubeKernel`]. Nothing outside them can be reached.
#[derive(CubeType)]
pub struct Operands {
    all: Custom,
}

#[cube]
impl Operands {
    /// The element of an input at a row-major position, converted to `T`; zero beyond its end.
    pub fn read<T: Numeric>(&self, #[comptime] input: usize, position: usize) -> T {
        let tensor = &self.all.inputs[input];
        let mut value = T::from_int(0);
        if position < tensor.len {
            value = tensor.memory.read::<T>(tensor.offset + position);
        }
        value
    }

    /// The size of an input along an axis.
    pub fn size(&self, #[comptime] input: usize, #[comptime] axis: usize) -> usize {
        let tensor = &self.all.inputs[input];
        tensor.sizes[axis]
    }

    /// One of the kernel's [parameters](CubeKernel::with_parameters).
    pub fn parameter(&self, #[comptime] number: usize) -> f32 {
        self.all.parameters[number]
    }

    /// Sets this thread's element of the result.
    pub fn write<T: Numeric>(&self, value: T) {
        self.all.output.memory.write::<Stored>(self.all.output.offset + thread(), Stored::cast_from(value));
    }
}
