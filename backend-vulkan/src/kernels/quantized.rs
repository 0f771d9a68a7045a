//! Weight-only quantisation in blocks, with 2, 4 or 8 bits: a GEMV that dequantises in registers, and a kernel that
//! dequantises for a GEMM. Compare `ggml/src/ggml-vulkan/vulkan-shaders/mul_mat_vec.comp`.
//!
//! The weights of one output channel are a run of 32-bit words. A word holds neighbours along K, which share a scale.
//! Neighbouring threads of the GEMV read neighbouring words, so accesses coalesce.

use cubecl::prelude::*;
use ferrule_runtime::graph::{BinaryOp, DType};

use super::norm::{FusedNorm, normed, register_norm, statistics};
use super::reduction_group::{ReductionGroup, group_index, group_lane, group_reduce};
use crate::access::{Divisor, Fused, Memory};
use crate::shader::{Kernel, argument, thread};

argument! {
    struct QuantizedWeights {
        /// Dense `u32`, `[outputs, words]`.
        codes: Memory,
        outputs: Divisor,
        words: usize,
        /// The words that share a scale and a zero point.
        block: Divisor,
        scales: Fused,
        zeros: ComptimeOption<Fused>,
    }
    comptime {
        bits: usize,
    }
}

#[cube]
impl QuantizedWeights {
    /// The weights in word number `word` of `output`.
    fn weights(&self, output: usize, word: usize) -> Sequence<f32> {
        let at = output * self.words + word;
        let codes = self.codes.read::<u32>(at);
        let (block, _) = self.block.divide(at);
        let scale = self.scales.read::<f32>(block);
        let mut zero = comptime![(1 << (self.bits - 1)) as f32].runtime();
        #[comptime]
        if let ComptimeOption::Some(zeros) = &self.zeros {
            zero = zeros.read::<f32>(block);
        }
        let mut weights = Sequence::<f32>::new();
        #[unroll]
        for i in 0..comptime![32 / self.bits] {
            let code = (codes >> comptime![(i * self.bits) as u32]) & comptime![(1u32 << self.bits) - 1];
            weights.push((f32::cast_from(code) - zero) * scale);
        }
        weights
    }
}

argument! {
    /// For few rows, where reading the weights is the cost. A reduction group computes one result.
    struct QuantizedGemv {
        input: Fused,
        norm: ComptimeOption<FusedNorm>,
        weights: QuantizedWeights,
        elements: usize,
        output: Fused,
    }
    comptime {
        group: ReductionGroup,
    }
}

impl Kernel for QuantizedGemv {
    const NAME: &'static str = "quantized_gemv";

    fn expand(scope: &Scope, this: &QuantizedGemvExpand) {
        register_norm(scope, &this.norm);
        quantized_gemv::expand(scope, this, this.group);
    }
}

#[cube]
fn quantized_gemv(this: &QuantizedGemv, #[comptime] group: ReductionGroup) {
    let index = group_index(group);
    let (row, output) = this.weights.outputs.divide(index);
    let words = select(index < this.elements, this.weights.words, 0usize);
    let first = row * this.weights.words * comptime![32 / this.weights.bits];
    let statistics = statistics(&this.norm, first, group);
    let mut sum = 0.0f32;
    for word in range_stepped(group_lane(group), words, group.size) {
        let weights = this.weights.weights(output, word);
        let start = first + word * weights.len();
        #[unroll]
        for vector in 0..comptime![weights.len() / 4] {
            let at = start + comptime![4 * vector];
            let values = normed::<Const<4>>(&this.norm, &statistics, at, this.input.read::<Vector<f32, Const<4>>>(at));
            #[unroll]
            for lane in 0..4usize {
                sum = fma(values.extract(lane), weights[comptime![4 * vector + lane]], sum);
            }
        }
    }
    let total = group_reduce::<f32>(sum, group, comptime![(BinaryOp::Add, DType::F32)]);
    if (index < this.elements) && (group_lane(group) == 0) {
        this.output.write::<f32>(index, total);
    }
}

argument! {
    /// For many rows: writes the weights as a dense `[k, outputs]` matrix for the tiled GEMM.
    struct Dequantize {
        weights: QuantizedWeights,
        matrix: Memory,
    }
}

impl Kernel for Dequantize {
    const NAME: &'static str = "dequantize";

    fn expand(scope: &Scope, this: &DequantizeExpand) {
        dequantize::expand(scope, this);
    }
}

#[cube]
fn dequantize(this: &Dequantize) {
    let (word, output) = this.weights.outputs.divide(thread());
    if word < this.weights.words {
        let weights = this.weights.weights(output, word);
        #[unroll]
        for i in 0..weights.len() {
            this.matrix.write::<f32>((word * weights.len() + i) * this.weights.outputs.value + output, weights[i]);
        }
    }
}
