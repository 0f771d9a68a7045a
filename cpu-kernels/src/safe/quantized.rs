//! `f32` GEMM with quantised weights.

use ferrule_tensor_core::Tensor;
use ferrule_tensor_core::blocks::{Packer, WeightFormat};

use super::epilogue::{Epilogue, SliceEpilogue};
use super::runner::Runner;
use super::view::TensorView;
use crate::context::Workspace;
use crate::engine::Engine;
use crate::error::Result;
use crate::gemm::{PackedPanels, QuantizedGemm, QuantizedShape};
use crate::memory::PageBuffer;

/// A K × N matrix of quantised weights, which stay quantised in memory.
///
/// ```
/// use ferrule_cpu_kernels::{BlockFormat, Engine, EngineOptions, Epilogue, QuantizedMatrix, Tensor, TensorView, WeightFormat};
///
/// let engine = Engine::new(EngineOptions::default())?;
/// // One column of one block, with the scale 1 and the codes 0 to 31.
/// let blocks = Tensor::new([1, 1, 34], [0x00, 0x3c].into_iter().chain(0..32u8).collect())?;
/// let weights = QuantizedMatrix::new(&engine, WeightFormat::Blocks(BlockFormat::Q8_0), &[blocks])?;
/// let mut output = [0.0];
/// weights.multiply(&TensorView::new(&[1.0; 32], &[1, 32])?, &mut output, &Epilogue::default())?;
/// assert_eq!(output, [496.0]);
/// # Ok::<(), ferrule_cpu_kernels::Error>(())
/// ```
pub struct QuantizedMatrix {
    runner: Runner,
    k: usize,
    n: usize,
    rounds: bool,
    panels: PackedPanels,
    _memory: PageBuffer,
}

impl QuantizedMatrix {
    /// Packs the `parts` of weights, which have a row for each of the N columns. K must be a multiple of 32.
    pub fn new(engine: &Engine, format: WeightFormat, parts: &[Tensor]) -> Result<Self> {
        let packer = Packer::new(format, parts, 1, engine.level().lanes())?;
        let memory = PageBuffer::new(packer.panels() * packer.panel_bytes())?;
        // SAFETY: the buffer is new, and has the size of all panels.
        let panels = unsafe { PackedPanels::pack(engine, &packer, memory.start()) };
        let shape = parts[0].shape();
        let k = shape[1] * format.block();
        let rounds = false;
        Ok(Self { runner: Runner::new(engine), k, n: shape[0], rounds, panels, _memory: memory })
    }

    /// Lets [`multiply`](Self::multiply) round A to 8 bits, with a scale for each 32 elements or fewer. That is several times
    /// as fast for more than a few rows.
    pub fn rounding_input(self) -> Self {
        Self { rounds: true, ..self }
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
        let shape = QuantizedShape { rows: m, columns: self.n, k, matrices: 1, rounds: self.rounds };
        let mut workspace = Workspace::default();
        let gemm = QuantizedGemm::new(engine, shape, &mut workspace)?;
        self.runner.run(workspace, |context| {
            // SAFETY: A is dense, the weights were packed for these sizes, and the output is M × N.
            unsafe { gemm.run(context, a.start(), self.panels, None, &epilogue) }
        })
    }
}
