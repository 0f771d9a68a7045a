//! The epilogue of the safe interface, which writes to a slice.

use std::marker::PhantomData;

use super::checks;
use crate::epilogue::{OutputBlock, PostOps, RawEpilogue, Region, Term};
use crate::error::Result;
use crate::memory::{Address, Plane};
use crate::simd::{KernelFn, Simd, SimdKernel, SimdLevel, math};

/// A function that finishes results in place. It gets a row, the first column, and a run of that row's results.
///
/// It sees each result once. Runs come in no particular order, and from several threads at a time.
pub type CustomEpilogue<'a> = dyn Fn(usize, usize, &mut [f32]) + Sync + 'a;

/// What is fused after a GEMM or a convolution: `custom(activation(x · scale + bias + residual))`. The default does
/// nothing.
///
/// Results are a row-major matrix: M × N for a GEMM, and all pixels by the output channels for a convolution. The
/// scale, the bias, the residual and a clamp are applied in registers, and the rest to blocks that are still in cache.
///
/// ```
/// use ferrule_cpu_kernels::{Engine, EngineOptions, Epilogue, PackedMatrix, TensorView};
///
/// let engine = Engine::new(EngineOptions::default())?;
/// let identity = PackedMatrix::new(&engine, &TensorView::new(&[1.0, 0.0, 0.0, 1.0], &[2, 2])?)?;
/// let square = |_row: usize, _column: usize, results: &mut [f32]| {
///     for x in results {
///         *x *= *x;
///     }
/// };
/// let epilogue = Epilogue { scale: Some(2.0), custom: Some(&square), ..Epilogue::default() };
/// let mut output = [0.0; 2];
/// identity.multiply(&TensorView::new(&[1.0, -3.0], &[1, 2])?, &mut output, &epilogue)?;
/// assert_eq!(output, [4.0, 36.0]);
/// # Ok::<(), ferrule_cpu_kernels::Error>(())
/// ```
#[derive(Clone, Copy, Default)]
pub struct Epilogue<'a> {
    /// A factor for every result.
    pub scale: Option<f32>,
    /// One term for each column.
    pub bias: Option<&'a [f32]>,
    /// One term for each result.
    pub residual: Option<&'a [f32]>,
    /// What is applied to the sum.
    pub activation: Activation,
    /// The caller's own function, which comes last.
    pub custom: Option<&'a CustomEpilogue<'a>>,
}

/// An activation function.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum Activation {
    /// `x`.
    #[default]
    Identity,
    /// `max(x, 0)`.
    Relu,
    /// `x` limited to a lower and an upper bound, as in ReLU6.
    Clamp(f32, f32),
    /// `1 / (1 + e⁻ˣ)`.
    Sigmoid,
    /// `x · sigmoid(x)`.
    Silu,
    /// The hyperbolic tangent.
    Tanh,
    /// The exact GELU, `x · Φ(x)`.
    Gelu,
}

/// An [`Epilogue`] whose lengths have been checked, with the slice that it writes.
pub(super) struct SliceEpilogue<'a> {
    epilogue: Epilogue<'a>,
    output: Plane,
    /// The activation, unless the post-ops apply it.
    activate: Option<KernelFn<Row>>,
    _output: PhantomData<&'a mut [u8]>,
}

impl<'a> SliceEpilogue<'a> {
    /// For `rows` by `columns` results of `f32`.
    pub(super) fn new(
        epilogue: &Epilogue<'a>,
        output: &'a mut [f32],
        rows: usize,
        columns: usize,
        level: SimdLevel,
    ) -> Result<Self> {
        checks::length("the output", output.len(), &[rows, columns])?;
        if let Some(bias) = epilogue.bias {
            checks::length("the bias", bias.len(), &[columns])?;
        }
        if let Some(residual) = epilogue.residual {
            checks::length("the residual", residual.len(), &[rows, columns])?;
        }
        Ok(Self {
            epilogue: *epilogue,
            output: Plane::of_rows(output.as_mut_ptr(), columns as isize),
            activate: epilogue.activation.kernel(level),
            _output: PhantomData,
        })
    }
}

impl RawEpilogue for SliceEpilogue<'_> {
    fn open(&self, _thread: usize, _slot: usize, region: &Region) -> OutputBlock {
        let width = size_of::<f32>();
        let in_region = |plane: Plane| plane.from(region.rows.start, region.columns.start, width);
        let operand = |data: &[f32], row_stride: isize| {
            in_region(Plane { start: Address::of(bytemuck::cast_slice(data)), row_stride, column_stride: 1 })
        };
        let bias = self.epilogue.bias.map(|bias| operand(bias, 0));
        let residual = self.epilogue.residual.map(|residual| operand(residual, self.output.row_stride));
        let post_ops = PostOps {
            scale: self.epilogue.scale.map(Term::Number),
            terms: [bias.map(Term::Operand), residual.map(Term::Operand)],
            bounds: self.epilogue.activation.bounds(),
        };
        let mut block = OutputBlock::new(in_region(self.output), post_ops);
        block.prefetched[0] = (block.plane, width);
        if let Some(residual) = residual {
            block.prefetched[1] = (residual, width);
        }
        block
    }

    unsafe fn close(&self, _thread: usize, block: &OutputBlock, region: &Region) {
        if self.activate.is_none() && self.epilogue.custom.is_none() {
            return;
        }
        for (index, row) in region.rows.clone().enumerate() {
            let results = std::ptr::slice_from_raw_parts_mut(block.plane.at::<f32>(index, 0), region.columns.len());
            if let Some(activate) = self.activate {
                // SAFETY: the region lies in the output, and by the caller's contract no other thread uses it.
                unsafe { activate(&Row(results)) };
            }
            if let Some(custom) = self.epilogue.custom {
                // SAFETY: as above.
                custom(row, region.columns.start, unsafe { &mut *results });
            }
        }
    }
}

/// Results that an activation changes in place.
struct Row(*mut [f32]);

impl Activation {
    fn bounds(self) -> Option<(f32, f32)> {
        match self {
            Self::Relu => Some((0.0, f32::INFINITY)),
            Self::Clamp(low, high) => Some((low, high)),
            _ => None,
        }
    }

    fn kernel(self, level: SimdLevel) -> Option<KernelFn<Row>> {
        macro_rules! kernel {
            (|$x:ident| $body:expr) => {{
                struct Function;

                impl SimdKernel for Function {
                    type Args = Row;

                    #[inline(always)]
                    unsafe fn run<S: Simd>(&Row(row): &Row) {
                        for at in (0..row.len().div_ceil(S::LANES)).map(|vector| vector * S::LANES) {
                            // SAFETY: by the caller's contract; only lanes inside the row are touched.
                            unsafe {
                                let address = row.cast::<f32>().add(at);
                                let $x = S::load_up_to(address, row.len() - at);
                                S::store_up_to($body, address, row.len() - at);
                            }
                        }
                    }
                }
                Some(level.dispatch::<Function>())
            }};
        }
        match self {
            Self::Identity | Self::Relu | Self::Clamp(..) => None,
            Self::Sigmoid => kernel!(|x| math::sigmoid(x)),
            Self::Silu => kernel!(|x| math::silu(x)),
            Self::Tanh => kernel!(|x| math::tanh(x)),
            Self::Gelu => kernel!(|x| math::gelu(x)),
        }
    }
}
