//! Matmul with quantised weights.

use cubecl::prelude::ComptimeOption;
use ferrule_runtime::graph::DType;
use ferrule_runtime::tensor_core::Layout;

use super::Lowering;
use super::cost::is_worth_fusing;
use crate::access::{Divisor, Fusion, Memory, View};
use crate::error::Result;
use crate::kernels::quantized::{Dequantize, QuantizedGemv, QuantizedWeights};
use crate::kernels::reduction_group::ReductionGroup;
use crate::shader::Launch;

/// With more rows, dequantising once for the tiled GEMM costs less than dequantising for each row.
const FEW_ROWS: usize = 8;

impl Lowering<'_> {
    /// `inputs` are dense, as in `Op::QuantizedMatMul`. The codes start their buffer, and a block is whole words.
    pub(crate) fn quantized_matmul(&mut self, inputs: &[View], bits: usize, output: &Fusion) -> Result<()> {
        let input = &inputs[0];
        let codes = &inputs[1];
        let outputs = codes.shape()[0];
        let block = codes.shape()[2] / 4;
        let rows = output.elements() / outputs;
        let words = codes.shape()[1] * block;
        let load = |view: &View| Fusion::load(view).build(1);
        let weights = QuantizedWeights {
            codes: Memory::reading(&View { dtype: DType::U32, ..codes.clone() }, 1),
            outputs: Divisor::new(outputs),
            words,
            block: Divisor::new(block),
            scales: load(&inputs[2]),
            zeros: inputs.get(3).map(load).map_or(ComptimeOption::None, ComptimeOption::Some),
            bits,
        };
        let k = words * 32 / bits;
        let input = input.with(Layout::new(Layout::dense(&[rows, k]).axes(), input.layout.offset()));
        if rows <= FEW_ROWS || words == 0 {
            let elements = output.elements();
            let group = ReductionGroup { size: 32, interleaved: false };
            let inlined = self
                .prologue
                .take_if(|prologue| prologue.widest() == 4 && is_worth_fusing(prologue.cost(), outputs, self.limits));
            self.run_prologue();
            let (input, norm) = match inlined {
                Some(prologue) => prologue.inlined(4),
                None => (Fusion::load(&input).build(4), ComptimeOption::None),
            };
            let kernel = QuantizedGemv { input, norm, weights, elements, output: output.build(1), group };
            self.launches.push(Launch::over(kernel, elements * group.size));
            return Ok(());
        }
        let dtype = if self.rounds || input.dtype == DType::F16 { DType::F16 } else { DType::F32 };
        let matrix = self.temporary(dtype, &[k, outputs])?;
        self.launches.push(Launch::over(Dequantize { weights, matrix: Memory::writing(&matrix, 1) }, words * outputs));
        self.matmul(&input, &matrix, output)
    }
}
