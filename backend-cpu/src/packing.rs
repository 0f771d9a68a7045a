//! Which inputs of a scheduled kernel are packed, and how.

use ferrule_cpu_kernels::attention::FlashAttention;
use ferrule_cpu_kernels::conv::{ConvAlgorithm, ConvLayer, ConvPacking};
use ferrule_cpu_kernels::gemm::{BatchedGemm, GemmType, PanelPacking};
use ferrule_cpu_kernels::memory::Address;
use ferrule_cpu_kernels::{Engine, SimdLevel};
use ferrule_runtime::graph::{DType, Instr, Op, Window};
use ferrule_runtime::schedule::Kernel;
use ferrule_runtime::tensor_core::Layout;

use crate::ops::is_narrow;

/// The positions of the keys and the values among the inputs of attention.
pub(crate) const KEYS: usize = 1;
pub(crate) const VALUES: usize = 2;

/// How an input of a GEMM or a convolution is rearranged.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Packing {
    Panels(PanelPacking),
    Conv(ConvPacking),
}

impl Packing {
    /// The packing of a kernel's input, other than its first, that has this type and layout; `None` if it is read in
    /// place.
    pub(crate) fn of(kernel: &Kernel, input: usize, dtype: DType, layout: &Layout, level: SimdLevel) -> Option<Self> {
        let gemm_type = GemmType::of(kernel.inputs[0].dtype);
        let panels = |packing: PanelPacking| Self::Panels(if dtype == DType::F32 { packing.of_f32() } else { packing });
        Some(match kernel.op.as_ref()? {
            Op::MatMul if uses_gemm(kernel) => panels(BatchedGemm::packing(layout, gemm_type, level)),
            Op::Conv { windows, groups } => {
                let algorithm = conv_algorithm(kernel, windows, *groups, layout, level);
                let dtype = if gemm_type == GemmType::Bf16 { DType::BF16 } else { dtype };
                Self::Conv(ConvPacking::new(algorithm, layout, dtype, *groups, level))
            }
            Op::Attention { .. } if input == KEYS => panels(FlashAttention::key_packing(layout, gemm_type, level)),
            Op::Attention { .. } if input == VALUES => panels(FlashAttention::value_packing(layout, gemm_type, level)),
            _ => return None,
        })
    }

    /// The size of the packed form, in 32-bit words.
    pub(crate) fn floats(&self) -> usize {
        match self {
            Self::Panels(packing) => packing.floats(),
            Self::Conv(packing) => packing.floats(),
        }
    }

    /// # Safety
    /// `from` is the first element of the packing's layout, and `to` is aligned and valid for the packed form.
    pub(crate) unsafe fn pack(&self, engine: &Engine, from: Address, to: Address) {
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            match self {
                Self::Panels(packing) => packing.pack(engine, from, to),
                Self::Conv(packing) => packing.pack(engine, from, to),
            }
        }
    }
}

/// Whether the GEMM kernels take a `MatMul`: one of `f32` that is not narrow, of `bf16`, or of `i16` or int8 to `i32`.
pub(crate) fn uses_gemm(kernel: &Kernel) -> bool {
    if kernel.program.instrs().len() == 1 && is_narrow(kernel.inputs[1].dtype, &kernel.inputs[1].shape) {
        return false;
    }
    let produced = kernel.program.instrs().find(|(instr, _)| **instr == Instr::Produced).map(|(_, dtype)| dtype);
    matches!(
        (kernel.inputs[0].dtype, produced),
        (DType::F32 | DType::BF16, _) | (DType::I16 | DType::U8, Some(DType::I32))
    )
}

/// The algorithm for a 2-D convolution. It depends on no bound size, so that constant weights are packed only once.
pub(crate) fn conv_algorithm(
    kernel: &Kernel,
    windows: &[Window],
    groups: usize,
    weights: &Layout,
    level: SimdLevel,
) -> ConvAlgorithm {
    ConvAlgorithm::select(&conv_layer(kernel, windows, groups, [weights.shape()[0], weights.shape()[1]]), level)
}

/// What is known of a 2-D convolution with so many output channels, and input channels in a group.
pub(crate) fn conv_layer(
    kernel: &Kernel,
    windows: &[Window],
    groups: usize,
    [out_channels, channels]: [usize; 2],
) -> ConvLayer {
    let estimate = |axis: usize| kernel.shape[axis].estimate().max(0) as usize;
    ConvLayer {
        dtype: kernel.inputs[0].dtype,
        weights: [out_channels, channels, windows[0].size, windows[1].size],
        groups,
        strides: [windows[0].stride, windows[1].stride],
        dilations: [windows[0].dilation, windows[1].dilation],
        output_estimate: [estimate(2), estimate(3)],
        output_width: kernel.shape[3].known().map(|width| width as usize),
        allows_winograd: !kernel.needs_plain_sums,
    }
}
