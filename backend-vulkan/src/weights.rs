//! A graph's constants on the device. They are uploaded unless the device's weight store has them already.
//!
//! The right operand of a GEMM is prepacked so that it is read in vectors along its columns. That layout does not
//! depend on the tile, so one copy serves all sizes. Where half precision is allowed it is also rounded to `f16`,
//! unless a weight is too large for that. [Int8 weights](crate::int8_ranges) become `f16` too, for tensor cores.

use std::collections::HashMap;
use std::sync::Arc;

use ferrule_runtime::graph::{DType, Instr, Op, Size, Tensor};
use ferrule_runtime::schedule::{Kernel, Operand, Schedule};
use ferrule_runtime::tensor_core::{HostBuffer, Layout};
use ferrule_runtime::{Precision, WeightId};
use half::f16;
use half::slice::HalfFloatSliceExt;

use crate::access::{CHUNK, View};
use crate::context::{Context, Failure};
use crate::driver::{Buffer, Region};
use crate::half_precision::rounded;
use crate::int8_ranges::{fits_int8, int8_buffers};
use crate::kernels::gemm_args::is_tiled;
use crate::lower::weight_order;
use crate::transfer::Transfer;

/// The order and the type in which a weight is packed.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Packing {
    order: Layout,
    dtype: DType,
}

/// A weight on the device.
pub(crate) struct Uploaded {
    buffer: Buffer,
    /// Its packing's type, or its own if it does not fit that.
    dtype: DType,
}

#[derive(Default)]
pub(crate) struct Weights {
    /// By their buffer in the schedule, and their packing unless they are read as they are.
    uploaded: HashMap<(usize, Option<Packing>), Arc<Uploaded>>,
    /// The buffer and the packing of a kernel's second input, by the kernel's position.
    packings: HashMap<usize, (usize, Option<Packing>)>,
}

impl Weights {
    pub(crate) fn upload(context: &Context, schedule: &Schedule, precision: Precision) -> Result<Self, Failure> {
        let mut weights = Self::default();
        let mut transfer = Transfer::new(&context.device)?;
        let is_int8 = if context.coopmat_tiles.is_empty() { Vec::new() } else { int8_buffers(schedule) };
        for (position, kernel) in schedule.kernels.iter().enumerate() {
            let takes_f16 = !rounded(kernel, precision).is_empty()
                || kernel.inputs.first().is_some_and(|left| is_int8.get(left.buffer) == Some(&true));
            for (number, operand) in kernel.touches().enumerate() {
                let buffer = &schedule.buffers[operand.buffer];
                let packing = if number == 1 && buffer.is_weight() { packing(kernel, takes_f16) } else { None };
                let key = (operand.buffer, packing.clone());
                if packing.is_some() {
                    weights.packings.insert(position, key.clone());
                }
                if weights.uploaded.contains_key(&key) {
                    continue;
                }
                let Some(id) = WeightId::of(buffer) else { continue };
                if let Some(stored) = context.weights.get(id, packing.clone()) {
                    weights.uploaded.insert(key, stored);
                } else if let Some(tensor) = buffer.weight()? {
                    let uploaded = Arc::new(Uploaded::new(&mut transfer, &tensor, packing.as_ref())?);
                    tensor.evict();
                    context.weights.insert(id, packing, &uploaded);
                    weights.uploaded.insert(key, uploaded);
                }
            }
        }
        Ok(weights)
    }

    pub(crate) fn bytes(&self) -> usize {
        let distinct: HashMap<_, _> =
            self.uploaded.values().map(|weight| (Arc::as_ptr(weight), weight.buffer.len())).collect();
        distinct.values().sum()
    }

    /// A constant as it is, if some kernel reads it so.
    pub(crate) fn plain(&self, buffer: usize) -> Option<Region> {
        self.uploaded.get(&(buffer, None)).map(|weight| weight.buffer.region())
    }

    /// The second input of the kernel at `position`, if it is packed: dense, with its last axis padded.
    pub(crate) fn packed(&self, position: usize) -> Option<View> {
        let key @ (_, packing) = self.packings.get(&position)?;
        let Uploaded { buffer, dtype } = &*self.uploaded[key];
        Some(View { region: buffer.region(), dtype: *dtype, layout: padded(&packing.as_ref()?.order, *dtype) })
    }
}

impl Uploaded {
    fn new(transfer: &mut Transfer, tensor: &Tensor, packing: Option<&Packing>) -> Result<Self, Failure> {
        let Some(Packing { order, dtype }) = packing else {
            return Ok(Self { buffer: transfer.upload(tensor.bytes())?, dtype: tensor.dtype() });
        };
        let converted = if *dtype == tensor.dtype() { None } else { to_f16(tensor)? };
        let source = converted.as_ref().unwrap_or(tensor);
        let pack = if source.dtype().bytes() == 2 { pack::<2> } else { pack::<4> };
        Ok(Self { buffer: transfer.upload(&pack(source, order)?)?, dtype: source.dtype() })
    }
}

/// How to pack the second input of `kernel`, if that is the same for all sizes.
fn packing(kernel: &Kernel, takes_f16: bool) -> Option<Packing> {
    let produced = kernel.program.instrs().find(|(instr, _)| **instr == Instr::Produced);
    let right = kernel.inputs.get(1).filter(|right| produced.is_some_and(|(_, sums)| is_tiled(right.dtype, sums)))?;
    let dtype = if takes_f16 { DType::F16 } else { right.dtype };
    let order = match kernel.op.as_ref()? {
        Op::Conv { groups, .. } => weight_order(&fixed_layout(right, 0)?, right.dtype, *groups),
        Op::MatMul => {
            let batch_axes = right.shape.rank() - 2;
            let is_shared = (0..batch_axes).all(|axis| right.strides[axis] == 0 || right.shape[axis] == 1);
            let is_ready = |matrix: &Layout| dtype == right.dtype && *matrix == padded(matrix, dtype);
            fixed_layout(right, batch_axes).filter(|matrix| is_shared && !is_ready(matrix))?
        }
        _ => return None,
    };
    (order.shape().elements() > 0).then_some(Packing { order, dtype })
}

/// The weights as `f16`, unless a float overflows or an integer is outside −255..=255.
fn to_f16(tensor: &Tensor) -> Result<Option<Tensor>, Failure> {
    if tensor.dtype() == DType::I16 {
        if !fits_int8(tensor) {
            return Ok(None);
        }
        let values = tensor.values::<i16>()?.iter().map(|&value| f16::from_f32(value.into())).collect();
        return Ok(Some(Tensor::new(tensor.shape(), values)?));
    }
    let mut bytes = HostBuffer::zeroed(Tensor::bytes_needed(DType::F16, tensor.shape())?)?;
    let values: &mut [f16] = bytemuck::cast_slice_mut(&mut bytes);
    values.convert_from_f32_slice(&tensor.values::<f32>()?);
    // Unlike `any`, a fold has no early exit, and so can be vectorised.
    let overflows = values.iter().fold(false, |any, value| any | value.is_infinite());
    if overflows {
        return Ok(None);
    }
    Ok(Some(Tensor::from_buffer(DType::F16, tensor.shape(), bytes)?))
}

/// The axes of `operand` from `first` on, if no symbol is in them.
fn fixed_layout(operand: &Operand, first: usize) -> Option<Layout> {
    let axis = |(size, stride): (&Size, &Size)| Some((size.known()? as usize, stride.known()? as isize));
    let axes = operand.shape.iter().zip(&operand.strides).skip(first).map(axis).collect::<Option<Vec<_>>>()?;
    Some(Layout::new(axes, operand.offset.known()? as usize))
}

fn padded(order: &Layout, dtype: DType) -> Layout {
    let mut shape = order.shape().to_vec();
    let last = shape.len() - 1;
    shape[last] = shape[last].next_multiple_of(if dtype == DType::F16 { CHUNK } else { 4 });
    Layout::dense(&shape)
}

fn pack<const BYTES: usize>(tensor: &Tensor, order: &Layout) -> Result<HostBuffer, Failure> {
    let values = tensor.bytes().as_chunks::<BYTES>().0;
    let padded = padded(order, tensor.dtype());
    let mut packed = HostBuffer::zeroed(Tensor::bytes_needed(tensor.dtype(), padded.shape())?)?;
    let last = order.strides().len() - 1;
    let columns = order.shape()[last];
    let stride = order.strides()[last];
    let pitch = padded.shape()[last];
    let starts: Vec<usize> = Layout::new(order.axes().take(last), order.offset()).positions().collect();
    let rows = packed.as_chunks_mut::<BYTES>().0;
    // Most packing is a transposition, so it goes a few columns at a time to keep their cache lines in use.
    for first in (0..columns).step_by(16) {
        for (row, &start) in rows.chunks_mut(pitch).zip(&starts) {
            for (column, slot) in (first..).zip(&mut row[first..columns.min(first + 16)]) {
                *slot = values[start.wrapping_add_signed(column as isize * stride)];
            }
        }
    }
    Ok(packed)
}
