//! Exact `u8` × `i8` GEMM with prepacked weights.

use bytemuck::Zeroable;
use ferrule_tensor_core::Layout;
use ferrule_tensor_core::limits::{self, Charge};

use super::checks;
use super::epilogue::{Epilogue, SliceEpilogue};
use super::runner::Runner;
use crate::context::Workspace;
use crate::engine::Engine;
use crate::error::Result;
use crate::gemm::{BatchedGemm, Blocking, GemmType, PackedWeights};
use crate::memory::{Address, PageBuffer};

/// A K × N matrix of `i8`, packed for multiplying rows of `u8` by it. Sums are exact, unless they overflow `i32` and
/// wrap.
///
/// It uses int8 dot products if the weights are within [the level's limit](crate::SimdLevel::int8_weight_limit), and
/// else widens both operands to `i16`.
///
/// ```
/// use ferrule_cpu_kernels::{Engine, EngineOptions, Int8Matrix};
///
/// let engine = Engine::new(EngineOptions::default())?;
/// let weights = Int8Matrix::new(&engine, &[1, -128, 2, 127], [2, 2])?;
/// let mut sums = [0; 2];
/// weights.multiply(&[255, 1], 1, &mut sums)?;
/// assert_eq!(sums, [257, -32513]);
/// # Ok::<(), ferrule_cpu_kernels::Error>(())
/// ```
pub struct Int8Matrix {
    runner: Runner,
    gemm_type: GemmType,
    k: usize,
    /// K, rounded up to whole 32-bit words.
    padded_k: usize,
    n: usize,
    packed: PageBuffer,
}

impl Int8Matrix {
    /// Packs row-major `weights` of the shape `[k, n]`.
    pub fn new(engine: &Engine, weights: &[i8], [k, n]: [usize; 2]) -> Result<Self> {
        checks::length("the weights", weights.len(), &[k, n])?;
        let limit = engine.level().int8_weight_limit();
        let is_int8 = limit.is_some_and(|limit| weights.iter().all(|weight| (-limit..=limit).contains(weight)));
        let gemm_type = if is_int8 { GemmType::Int8 } else { GemmType::Int16 };
        let padded_k = k.next_multiple_of(gemm_type.elements());
        let runner = Runner::new(engine);
        let packing = BatchedGemm::packing(&Layout::dense(&[padded_k, n]), gemm_type, engine.level());
        // SAFETY: the packing was made for a dense matrix of `padded_k` rows of this type, and that is what it gets.
        let pack = |bytes: &[u8]| unsafe { runner.pack(&packing, Address::of(bytes)) };
        // The padding is more rows, so it goes after the whole matrix.
        let packed = if is_int8 {
            pack(bytemuck::cast_slice(&pad_rows::<i8, i8>(weights, 1, padded_k * n)?.0))?
        } else {
            pack(bytemuck::cast_slice(&pad_rows::<i8, i16>(weights, 1, padded_k * n)?.0))?
        };
        Ok(Self { runner, gemm_type, k, padded_k, n, packed })
    }

    /// K and N.
    pub fn shape(&self) -> [usize; 2] {
        [self.k, self.n]
    }

    /// Writes `A · B` to `output`. `a` is `m` × K and `output` is `m` × N, both row-major.
    pub fn multiply(&self, a: &[u8], m: usize, output: &mut [i32]) -> Result<()> {
        checks::length("A", a.len(), &[m, self.k])?;
        checks::length("the output", output.len(), &[m, self.n])?;
        if output.is_empty() {
            return Ok(());
        }
        match self.gemm_type {
            GemmType::Int8 if self.k == self.padded_k => self.multiply_padded(a, m, output),
            GemmType::Int8 => self.multiply_padded(&pad_rows::<u8, u8>(a, m, self.padded_k)?.0, m, output),
            _ => self.multiply_padded(bytemuck::cast_slice(&pad_rows::<u8, i16>(a, m, self.padded_k)?.0), m, output),
        }
    }

    /// `a` is the bytes of `m` rows of `padded_k` elements of the GEMM's type.
    fn multiply_padded(&self, a: &[u8], m: usize, output: &mut [i32]) -> Result<()> {
        let engine = &self.runner.engine;
        // An empty epilogue stores 32-bit results as they are.
        let epilogue =
            SliceEpilogue::new(&Epilogue::default(), bytemuck::cast_slice_mut(output), m, self.n, engine.level())?;
        let left = Layout::dense(&[m, self.padded_k]);
        let right = Layout::dense(&[self.padded_k, self.n]);
        let mut workspace = Workspace::default();
        let gemm = BatchedGemm::new(engine, self.gemm_type, &left, &right, Blocking::DEFAULT, &mut workspace)?;
        let weights = PackedWeights { start: self.packed.start(), half: None };
        self.runner.run(workspace, |context| {
            // SAFETY: `multiply` passes a dense A of this layout, and the weights were packed for these sizes.
            unsafe { gemm.run(context, Address::of(a), weights, None, &epilogue) }
        })
    }
}

/// Converts `rows` equal rows, of which there is at least one, and pads each with zeros to `padded_len`.
fn pad_rows<A: Copy, B: From<A> + Zeroable + Clone>(
    data: &[A],
    rows: usize,
    padded_len: usize,
) -> Result<(Vec<B>, Charge)> {
    let len = data.len() / rows;
    let (mut padded, charge) = limits::reserve(rows * padded_len)?;
    for row in 0..rows {
        padded.extend(data[row * len..][..len].iter().map(|&element| B::from(element)));
        padded.resize((row + 1) * padded_len, B::zeroed());
    }
    Ok((padded, charge))
}
