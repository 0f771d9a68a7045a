//! `f32` GEMM with block-quantised weights.

use super::checks;
use super::epilogue::{Epilogue, SliceEpilogue};
use super::runner::Runner;
use super::view::TensorView;
use crate::context::Workspace;
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::gemm::{QuantizedGemm, QuantizedShape, QuantizedWeights};
use crate::memory::{Address, PageBuffer};

/// How weights are quantised.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockFormat {
    /// The bits in a code: 2, 4 or 8.
    pub bits: usize,
    /// The weights, neighbours along K, that share a scale and a zero point. Their codes must fill whole 32-bit words.
    pub block: usize,
}

/// A K × N matrix of block-quantised weights, which stay quantised in memory. A weight is
/// `(code − zero point) · scale`.
///
/// ```
/// use ferrule_cpu_kernels::{BlockFormat, Engine, EngineOptions, Epilogue, QuantizedMatrix, TensorView};
///
/// let engine = Engine::new(EngineOptions::default())?;
/// // One column of eight 4-bit codes: 9, 10 and six times 8, around the default zero point of 8.
/// let format = BlockFormat { bits: 4, block: 8 };
/// let weights = QuantizedMatrix::new(&engine, format, [8, 1], &[0xa9, 0x88, 0x88, 0x88], &[0.5], None)?;
/// let mut output = [0.0];
/// weights.multiply(&TensorView::new(&[1.0; 8], &[1, 8])?, &mut output, &Epilogue::default())?;
/// assert_eq!(output, [1.5]);
/// # Ok::<(), ferrule_cpu_kernels::Error>(())
/// ```
pub struct QuantizedMatrix {
    runner: Runner,
    format: BlockFormat,
    k: usize,
    n: usize,
    codes: PageBuffer,
    scales: PageBuffer,
    zeros: Option<PageBuffer>,
}

impl QuantizedMatrix {
    /// Packs weights of the shape `[k, n]`, where `k` is whole blocks. All three slices go column by column.
    ///
    /// `codes` has the first code of a byte in its lowest bits. `scales` and `zeros` have one element for each block.
    /// Without `zeros`, each zero point is `2^(bits − 1)`.
    pub fn new(
        engine: &Engine,
        format: BlockFormat,
        [k, n]: [usize; 2],
        codes: &[u8],
        scales: &[f32],
        zeros: Option<&[f32]>,
    ) -> Result<Self> {
        let BlockFormat { bits, block } = format;
        if ![2, 4, 8].contains(&bits) {
            return Err(Error::Parameter { name: "bits", value: bits, expected: "2, 4 or 8".into() });
        }
        checks::small("block", block, 1)?;
        if !QuantizedGemm::supports(bits, block) || !k.is_multiple_of(block) {
            let expected = format!("a multiple of {} that divides K, which is {k}", 32 / bits);
            return Err(Error::Parameter { name: "block", value: block, expected });
        }
        checks::elements(&[k, n])?;
        let runner = Runner::new(engine);
        let pack = |operand: &'static str, bytes: &[u8], width: usize, shape: &[usize]| {
            checks::length(operand, bytes.len() / width, shape)?;
            // SAFETY: the slice is dense with this shape.
            unsafe { runner.pack(&QuantizedGemm::packing(shape, width, engine.level()), Address::of(bytes)) }
        };
        let per_block = [n, k / block];
        let codes = pack("the codes", codes, 1, &[n, k / block, block * bits / 8])?;
        let scales = pack("the scales", bytemuck::cast_slice(scales), size_of::<f32>(), &per_block)?;
        let zeros = match zeros {
            Some(zeros) => Some(pack("the zero points", bytemuck::cast_slice(zeros), size_of::<f32>(), &per_block)?),
            None => None,
        };
        Ok(Self { runner, format, k, n, codes, scales, zeros })
    }

    /// K and N.
    pub fn shape(&self) -> [usize; 2] {
        [self.k, self.n]
    }

    /// Writes `epilogue(A · B)` to `output`, which is M × N and row-major. `a` is M × K, and dense.
    pub fn multiply(&self, a: &TensorView<'_>, output: &mut [f32], epilogue: &Epilogue<'_>) -> Result<()> {
        let engine = &self.runner.engine;
        let [m, k] = a.sizes("A")?;
        if k != self.k {
            return Err(a.wrong_shape("A", format!("{} columns", self.k)));
        }
        a.require_dense("A")?;
        let epilogue = SliceEpilogue::new(epilogue, output, m, self.n, engine.level())?;
        if m == 0 || self.n == 0 {
            return Ok(());
        }
        let BlockFormat { bits, block } = self.format;
        let shape = QuantizedShape { rows: m, columns: self.n, bits, block, blocks: k / block };
        let mut workspace = Workspace::default();
        let gemm = QuantizedGemm::new(engine, shape, &mut workspace)?;
        let weights = QuantizedWeights {
            codes: self.codes.start(),
            scales: self.scales.start(),
            zeros: self.zeros.as_ref().map(PageBuffer::start),
        };
        self.runner.run(workspace, |context| {
            // SAFETY: A is dense, the weights were packed for these sizes, and the output is M × N.
            unsafe { gemm.run(context, a.start(), &weights, &epilogue) }
        })
    }
}
