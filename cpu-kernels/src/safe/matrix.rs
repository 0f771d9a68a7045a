//! `f32` GEMM with prepacked weights.

use ferrule_tensor_core::Layout;

use super::epilogue::{Epilogue, SliceEpilogue};
use super::runner::Runner;
use super::view::TensorView;
use crate::context::Workspace;
use crate::engine::Engine;
use crate::error::Result;
use crate::gemm::{BatchedGemm, Blocking, GemmType, HalfFormat, PackedWeights};
use crate::memory::PageBuffer;

/// The K × N matrix B of a GEMM, packed once for any number of multiplications. The [crate's example](crate) uses one.
pub struct PackedMatrix {
    runner: Runner,
    k: usize,
    n: usize,
    packed: PageBuffer,
    half: Option<HalfFormat>,
}

impl PackedMatrix {
    /// Packs `weights`, which are K × N with any strides. For weights that are stored N × K, pass a
    /// [transposed view](TensorView::strided).
    pub fn new(engine: &Engine, weights: &TensorView<'_>) -> Result<Self> {
        Self::pack(engine, weights, None)
    }

    /// The same, but stores the weights as `f16` or `bf16` if that holds every element of the view's slice exactly.
    ///
    /// The arithmetic is still `f32`. A GEMV then reads half as much memory, and a GEMM with many rows is slightly
    /// slower.
    pub fn compact(engine: &Engine, weights: &TensorView<'_>) -> Result<Self> {
        Self::pack(engine, weights, HalfFormat::lossless_for(bytemuck::cast_slice(weights.data()), engine))
    }

    fn pack(engine: &Engine, weights: &TensorView<'_>, half: Option<HalfFormat>) -> Result<Self> {
        let [k, n] = weights.sizes("the weights")?;
        let runner = Runner::new(engine);
        let packing = BatchedGemm::packing(weights.layout(), GemmType::F32, engine.level());
        let packed = match half {
            // SAFETY: the packing was made for this view.
            None => unsafe { runner.pack(&packing, weights.start()) }?,
            Some(format) => {
                let packed = PageBuffer::new(packing.floats().saturating_mul(size_of::<u16>()))?;
                // SAFETY: the packing was made for this view, and the buffer has its size in 16 bits.
                unsafe { packing.pack_half(engine, weights.start(), packed.start(), format) }?;
                packed
            }
        };
        Ok(Self { runner, k, n, packed, half })
    }

    /// K and N.
    pub fn shape(&self) -> [usize; 2] {
        [self.k, self.n]
    }

    /// The format of the weights, if they are stored in 16 bits.
    pub fn half_format(&self) -> Option<HalfFormat> {
        self.half
    }

    /// Writes `epilogue(A · B)` to `output`, which is M × N and row-major. `a` is M × K, with contiguous rows.
    pub fn multiply(&self, a: &TensorView<'_>, output: &mut [f32], epilogue: &Epilogue<'_>) -> Result<()> {
        let engine = &self.runner.engine;
        let [m, k] = a.sizes("A")?;
        if k != self.k {
            return Err(a.wrong_shape("A", format!("{} columns", self.k)));
        }
        a.require_contiguous_rows("A")?;
        let epilogue = SliceEpilogue::new(epilogue, output, m, self.n, engine.level())?;
        if m == 0 || self.n == 0 {
            return Ok(());
        }
        let mut workspace = Workspace::default();
        let right = Layout::dense(&self.shape());
        let gemm = BatchedGemm::new(engine, GemmType::F32, a.layout(), &right, Blocking::DEFAULT, &mut workspace)?;
        let weights = PackedWeights { start: self.packed.start(), half: self.half };
        self.runner.run(workspace, |context| {
            // SAFETY: the view lies in its slice, the weights were packed for these sizes, and the output is M × N.
            unsafe { gemm.run(context, a.base(), weights, None, &epilogue) }
        })
    }
}
