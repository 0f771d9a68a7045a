//! A graph's constants on the device. They are uploaded unless the device's weight store has them already.
//!
//! The right operand of a GEMM is prepacked so that it is read in vectors along its columns. That layout does not
//! depend on the tile, so one copy serves all sizes. Where half precision is allowed it is also rounded,
//! unless a weight is too large for `f16`. One that was widened from half precision is stored so again.
//! [Int8 weights](crate::int8_ranges) become `f16` too, for tensor cores. Quantised
//! weights are packed into [panels](crate::kernels::panels).

use std::collections::HashMap;
use std::sync::Arc;

use ferrule_runtime::graph::{DType, Instr, Op, Size, Tensor, WeightFormat};
use ferrule_runtime::schedule::{self, Kernel, Operand, Schedule};
use ferrule_runtime::tensor_core::blocks::{Packer, PanelLayout};
use ferrule_runtime::tensor_core::{HostBuffer, Layout};
use ferrule_runtime::{Precision, WeightId};
use half::f16;
use half::slice::HalfFloatSliceExt;
use parking_lot::Mutex;

use crate::access::{CHUNK, View};
use crate::context::{Context, Failure};
use crate::driver::{Buffer, Region};
use crate::half_precision::{half_type, rounded};
use crate::int8_ranges::{fits_int8, int8_buffers};
use crate::kernels::gemm_args::is_tiled;
use crate::kernels::panels::PANEL;
use crate::lower::weight_order;
use crate::transfer::Transfer;

/// The fewest bytes of panels that are worth a thread.
const BYTES_PER_THREAD: usize = 1 << 19;

/// The way in which a weight is packed.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Packing {
    /// With `is_exact`, the type is taken only if it holds every weight.
    Matrix {
        order: Layout,
        dtype: DType,
        is_exact: bool,
    },
    Panels {
        format: WeightFormat,
        matrices: usize,
    },
}

/// What a kernel reads in place of its second input.
#[derive(Clone)]
pub(crate) enum Packed {
    /// Dense, with its last axis padded.
    Matrix(View),
    Panels(Region, PanelLayout),
}

impl Packed {
    pub(crate) fn region(&self) -> Region {
        match self {
            Self::Matrix(view) => view.region,
            Self::Panels(region, _) => *region,
        }
    }

    /// The same in other memory.
    pub(crate) fn moved(self, region: Region) -> Self {
        match self {
            Self::Matrix(view) => Self::Matrix(View { region, ..view }),
            Self::Panels(_, layout) => Self::Panels(region, layout),
        }
    }
}

/// A weight on the device.
pub(crate) struct Uploaded {
    buffer: Buffer,
    stored: Stored,
}

/// The form of a weight on the device, which may depend on its values.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Stored {
    /// Its packing's type, or its own if it does not fit that.
    Elements(DType),
    Panels(PanelLayout),
}

#[derive(Default)]
pub(crate) struct Weights {
    /// Those that are read as they are, by their buffer in the schedule.
    plain: HashMap<usize, Arc<Uploaded>>,
    /// The packing of a kernel's second input and its result, by the kernel's position.
    packed: HashMap<usize, (Packing, Arc<Uploaded>)>,
}

impl Weights {
    pub(crate) fn upload(context: &Context, schedule: &Schedule, precision: Precision) -> Result<Self, Failure> {
        let mut weights = Self::default();
        let mut transfer = Transfer::new(&context.device)?;
        let adds_exactly = context.device.adapter.features.exact_int8;
        let has_int8 = adds_exactly && context.coopmat_tiles.iter().any(|tile| tile.can_add_integers());
        let is_int8 = if has_int8 { int8_buffers(schedule) } else { Vec::new() };
        let mut ids: HashMap<usize, Option<WeightId>> = HashMap::new();
        for (position, kernel) in schedule.kernels.iter().enumerate() {
            let is_int8 = kernel.inputs.first().is_some_and(|left| is_int8.get(left.buffer) == Some(&true));
            let rounding = half_type(precision).filter(|_| !rounded(kernel, precision).is_empty());
            let half = if is_int8 { Some(DType::F16) } else { rounding };
            let parts = kernel.weight_parts();
            if let Some(Op::QuantizedMatMul { format, experts, .. }) = kernel.op
                && let Some(id) = WeightId::of_operands(schedule, parts)
            {
                let matrices = experts.unwrap_or(1);
                let packing = Packing::Panels { format, matrices };
                let upload = || Uploaded::panels(&mut transfer, format, &schedule.weight_parts(kernel)?, matrices);
                weights.packed.insert(position, (packing.clone(), shared(context, id, Some(packing), upload)?));
            }
            for (number, operand) in
                kernel.touches().enumerate().filter(|(number, _)| !(1..=parts.len()).contains(number))
            {
                let buffer = &schedule.buffers[operand.buffer];
                let Some(id) = *ids.entry(operand.buffer).or_insert_with(|| WeightId::of(buffer)) else { continue };
                let packing = if number == 1 { packing(kernel, buffer, half) } else { None };
                let uploaded = shared(context, id, packing.clone(), || {
                    let tensor = buffer.weight()?.expect("only a weight has an identity");
                    let uploaded = Uploaded::new(&mut transfer, &tensor, packing.as_ref());
                    tensor.evict();
                    uploaded
                })?;
                match packing {
                    Some(packing) => drop(weights.packed.insert(position, (packing, uploaded))),
                    None => drop(weights.plain.insert(operand.buffer, uploaded)),
                }
            }
        }
        Ok(weights)
    }

    pub(crate) fn bytes(&self) -> usize {
        let all = self.plain.values().chain(self.packed.values().map(|(_, weight)| weight));
        let distinct: HashMap<_, _> = all.map(|weight| (Arc::as_ptr(weight), weight.buffer.len())).collect();
        distinct.values().sum()
    }

    /// A constant as it is, if some kernel reads it so.
    pub(crate) fn plain(&self, buffer: usize) -> Option<Region> {
        self.plain.get(&buffer).map(|weight| weight.buffer.region())
    }

    /// The form of the second input of the kernel at `position`, if it is packed.
    pub(crate) fn stored(&self, position: usize) -> Option<Stored> {
        self.packed.get(&position).map(|(_, weight)| weight.stored)
    }

    /// That input.
    pub(crate) fn packed(&self, position: usize) -> Option<Packed> {
        let (packing, weight) = self.packed.get(&position)?;
        let region = weight.buffer.region();
        match (packing, weight.stored) {
            (Packing::Matrix { order, .. }, Stored::Elements(dtype)) => {
                Some(Packed::Matrix(View { region, dtype, layout: padded(order, dtype) }))
            }
            (_, Stored::Panels(layout)) => Some(Packed::Panels(region, layout)),
            (Packing::Panels { .. }, Stored::Elements(_)) => None,
        }
    }
}

/// The weight in the device's store, or else the one that `upload` makes.
fn shared(
    context: &Context,
    id: WeightId,
    packing: Option<Packing>,
    upload: impl FnOnce() -> Result<Uploaded, Failure>,
) -> Result<Arc<Uploaded>, Failure> {
    if let Some(stored) = context.weights.get(id, packing.clone()) {
        return Ok(stored);
    }
    let uploaded = Arc::new(upload()?);
    context.weights.insert(id, packing, &uploaded);
    Ok(uploaded)
}

impl Uploaded {
    fn new(transfer: &mut Transfer, tensor: &Tensor, packing: Option<&Packing>) -> Result<Self, Failure> {
        let Some(Packing::Matrix { order, dtype, is_exact }) = packing else {
            return Ok(Self { buffer: transfer.upload(tensor.bytes())?, stored: Stored::Elements(tensor.dtype()) });
        };
        let converted = if *dtype == tensor.dtype() {
            None
        } else if *is_exact {
            let narrow = tensor.cast(*dtype)?;
            if narrow.cast(tensor.dtype())? == *tensor { Some(narrow) } else { None }
        } else if *dtype == DType::BF16 {
            Some(tensor.cast(DType::BF16)?)
        } else {
            to_f16(tensor)?
        };
        let source = converted.as_ref().unwrap_or(tensor);
        let pack = if source.dtype().bytes() == 2 { pack::<2> } else { pack::<4> };
        Ok(Self { buffer: transfer.upload(&pack(source, order)?)?, stored: Stored::Elements(source.dtype()) })
    }

    fn panels(
        transfer: &mut Transfer,
        format: WeightFormat,
        parts: &[Tensor],
        matrices: usize,
    ) -> Result<Self, Failure> {
        let packer = Packer::new(format, parts, matrices, PANEL)?;
        let mut panels = HostBuffer::zeroed(packer.panels() * packer.panel_bytes())?;
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(panels.len() / BYTES_PER_THREAD);
        let queue = Mutex::new(panels.chunks_exact_mut(packer.panel_bytes()).enumerate());
        let next = || queue.lock().next();
        let work = || {
            while let Some((panel, bytes)) = next() {
                packer.pack(panel, bytes);
            }
        };
        std::thread::scope(|scope| {
            for _ in 1..threads {
                // The others do the work of a thread that cannot be started.
                let _ = std::thread::Builder::new().spawn_scoped(scope, work);
            }
            work();
        });
        for part in parts {
            part.evict();
        }
        Ok(Self { buffer: transfer.upload(&panels)?, stored: Stored::Panels(packer.layout()) })
    }
}

/// How to pack the second input of `kernel`, if that is the same for all sizes. The kernel may take it as `half`.
fn packing(kernel: &Kernel, weight: &schedule::Buffer, half: Option<DType>) -> Option<Packing> {
    let produced = kernel.program.instrs().find(|(instr, _)| **instr == Instr::Produced);
    let right = kernel.inputs.get(1).filter(|right| produced.is_some_and(|(_, sums)| is_tiled(right.dtype, sums)))?;
    let is_f32_matmul = kernel.op == Some(Op::MatMul) && right.dtype == DType::F32;
    let exact = if is_f32_matmul && half.is_none() { half_source(weight) } else { None };
    let dtype = exact.or(half).unwrap_or(right.dtype);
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
    (order.shape().elements() > 0).then_some(Packing::Matrix { order, dtype, is_exact: exact.is_some() })
}

/// The half-precision type that all constants of a weight's recipe have, if there is one.
fn half_source(weight: &schedule::Buffer) -> Option<DType> {
    let schedule::Storage::Derived(recipe) = &weight.storage else { return None };
    let mut dtypes = recipe.nodes().filter(|node| matches!(node.op(), Op::Constant(_))).map(|node| node.dtype());
    dtypes.next().filter(|first| first.is_half() && dtypes.all(|other| other == *first))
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
    shape[last] = shape[last].next_multiple_of(if dtype.is_half() { CHUNK } else { 4 });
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
