//! One interface to all the convolution kernels.

use ferrule_tensor_core::{DType, Result};

use super::algorithm::ConvAlgorithm;
use super::depthwise::Depthwise;
use super::direct::Direct;
use super::shape::ConvShape;
use super::winograd::one_dim::Winograd1d;
use super::winograd::two_dim::Winograd;
use crate::context::{Context, Workspace};
use crate::engine::Engine;
use crate::epilogue::{BlockLimits, RawEpilogue, RawPrologue};
use crate::gemm::{Blocking, GemmType};
use crate::memory::Address;

/// The plan for a convolution.
pub struct ConvPlan(Kernel);

enum Kernel {
    Direct(Box<Direct>),
    Depthwise(Box<Depthwise>),
    Winograd(Box<Winograd>),
    Winograd1d(Box<Winograd1d>),
}

impl ConvPlan {
    /// Plans a convolution of an input of `dtype`. `algorithm` is [`Direct`](ConvAlgorithm::Direct), the only one that
    /// uses `blocking`, or what [`ConvAlgorithm::select`] gave for the layer.
    pub fn new(
        engine: &Engine,
        algorithm: ConvAlgorithm,
        shape: ConvShape,
        dtype: DType,
        blocking: Blocking,
        workspace: &mut Workspace,
    ) -> Result<Self> {
        Ok(Self(match algorithm {
            ConvAlgorithm::Direct => {
                Kernel::Direct(Direct::new(engine, shape, GemmType::of(dtype), blocking, workspace)?.into())
            }
            ConvAlgorithm::Depthwise => Kernel::Depthwise(Depthwise::convolution(engine.level(), shape, dtype).into()),
            ConvAlgorithm::Winograd => Kernel::Winograd(Winograd::new(engine, shape, dtype, workspace)?.into()),
            ConvAlgorithm::Winograd1d => Kernel::Winograd1d(Winograd1d::new(engine, shape, workspace)?.into()),
        }))
    }

    /// The blocks that [`run`](Self::run) opens.
    pub fn block_limits(&self) -> BlockLimits {
        match &self.0 {
            Kernel::Direct(kernel) => kernel.block_limits(),
            Kernel::Depthwise(kernel) => kernel.block_limits(),
            Kernel::Winograd(kernel) => kernel.block_limits(),
            Kernel::Winograd1d(kernel) => kernel.block_limits(),
        }
    }

    /// Whether each input pixel is read by one task only, so that a prologue may compute it there.
    pub fn takes_prologue(&self) -> bool {
        matches!(&self.0, Kernel::Direct(kernel) if kernel.takes_prologue())
    }

    /// Convolves.
    ///
    /// # Safety
    /// The context [fits](Context). `images` is the dense NHWC input, and `weights` is packed by the
    /// [`ConvPacking`](super::ConvPacking) of the same algorithm and level. `epilogue` opens valid blocks for the
    /// results. There is a prologue only if the plan [takes one](Self::takes_prologue).
    pub unsafe fn run(
        &self,
        context: &Context<'_>,
        images: Address,
        weights: Address,
        prologue: Option<&dyn RawPrologue>,
        epilogue: &dyn RawEpilogue,
    ) {
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            match &self.0 {
                Kernel::Direct(kernel) => kernel.run(context, images, weights, prologue, epilogue),
                Kernel::Depthwise(kernel) => kernel.run(context, images, weights, epilogue),
                Kernel::Winograd(kernel) => kernel.run(context, images, weights, epilogue),
                Kernel::Winograd1d(kernel) => kernel.run(context, images, weights, epilogue),
            }
        }
    }
}
