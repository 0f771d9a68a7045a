//! Gives a scheduled kernel its sizes and slots, and hands it to the lowering.

use ferrule_runtime::graph::{Algorithm, Bindings, DType, Op, PoolOp, Shape, Window};
use ferrule_runtime::schedule::{Kernel, Operand};
use ferrule_runtime::tensor_core::Layout;
use ferrule_runtime::tune::Choices;

use super::sizes::Sizes;
use super::templates::StepTemplate;
use crate::access::{Fusion, View, check_size};
use crate::context::Failure;
use crate::custom::CubeKernel;
use crate::executable::CompiledGraph;
use crate::half_precision::{half_type, may_overflow, rounded};
use crate::kernels::norm::RowOp;
use crate::lower::{AttentionOp, Lookup, Lowering, Norm, Prologue, QuantizedOp, Slot, WindowGeometry, maps};
use crate::weights::Packed;

pub(super) struct Binder<'a> {
    compiled: &'a CompiledGraph,
    sizes: Sizes<'a>,
    /// The schedule's buffer in each slot, and the bytes that it must have.
    buffers: &'a [usize],
    bytes: Vec<usize>,
    lookup: Option<(DType, usize)>,
    lowering: Lowering<'a>,
    emulates_subnormals: bool,
}

impl<'a> Binder<'a> {
    /// Lowers one step of the schedule, whose temporaries should stay within `workspace_limit` bytes.
    pub(super) fn lower(
        compiled: &'a CompiledGraph,
        step: usize,
        sizes: &'a Bindings,
        choices: &'a Choices,
        workspace_limit: usize,
    ) -> Result<StepTemplate, Failure> {
        let positions = compiled.schedule.steps()[step].clone();
        let buffers = &compiled.steps[step].buffers;
        let lowering = Lowering::new(&compiled.context, choices.of(positions.start), workspace_limit);
        let bytes = vec![0; buffers.len()];
        let emulates_subnormals = compiled.steps[step].emulates_subnormals;
        let own_sizes = Sizes::new(sizes);
        let mut binder =
            Self { compiled, sizes: own_sizes, buffers, bytes, lookup: None, lowering, emulates_subnormals };
        let packed = compiled.weights.packed(positions.start);
        let kernels = &compiled.schedule.kernels[positions];
        let in_its_slot = |packed: Packed| {
            let len = packed.region().len;
            packed.moved(Slot::PackedWeights.region(len))
        };
        binder.step(kernels, packed.map(in_its_slot))?;

        let Lowering { mut launches, temporaries, valid_limits, limits, .. } = binder.lowering;
        let is_watched = |kernel| !compiled.options.allow_overflow && may_overflow(kernel, compiled.precision);
        let overflow = kernels.iter().any(is_watched).then(|| scalar(Slot::Overflow, DType::U32));
        let loop_limit = limits.software.then(|| scalar(Slot::LoopLimit, DType::U32));
        for launch in &mut launches {
            check_size(launch.workgroups)?;
            launch.detect(overflow.as_ref(), loop_limit.as_ref());
        }
        let add = |sum: (u64, u64), own: (u64, u64)| (sum.0.saturating_add(own.0), sum.1.saturating_add(own.1));
        let cost = kernels.iter().try_fold((0, 0), |sum, kernel| kernel.cost(sizes).map(|own| add(sum, own)))?;
        Ok(StepTemplate {
            step,
            launches,
            buffers: binder.bytes,
            temporaries,
            cost,
            lookup: binder.lookup,
            sizes: binder.sizes.into_read(),
            valid_limits,
            ..StepTemplate::default()
        })
    }

    /// `packed` replaces the second input of the step's kernel.
    fn step(&mut self, kernels: &[Kernel], packed: Option<Packed>) -> Result<(), Failure> {
        let Some(op) = &kernels[0].op else {
            let programs = kernels.iter().map(|kernel| self.map(kernel)).collect::<Result<Vec<_>, _>>()?;
            self.lowering.launches = maps(programs.into_iter().flatten());
            return Ok(());
        };
        let precision = self.compiled.precision;
        let rounding = half_type(precision).filter(|_| !rounded(&kernels[0], precision).is_empty());
        self.lowering.rounds_to = match &packed {
            Some(Packed::Matrix(weights)) => {
                let left = kernels[0].inputs[0].dtype;
                let suits = rounding == Some(weights.dtype) || left == weights.dtype || left.is_integer();
                (suits && weights.dtype.is_half()).then_some(weights.dtype)
            }
            _ => rounding,
        };
        self.lowering.forbids_winograd = kernels[0].needs_plain_sums;
        if let Some(prologue) = &kernels[0].prologue {
            self.lowering.prologue = self.prologue(prologue)?;
        }
        self.kernel(op, &kernels[0], packed)
    }

    fn prologue(&mut self, kernel: &Kernel) -> Result<Option<Prologue>, Failure> {
        let norm = match &kernel.op {
            Some(op) => Some(norm(op, &self.view(&kernel.inputs[0])?)),
            None => None,
        };
        Ok(self.map(kernel)?.map(|program| Prologue { program, norm }))
    }

    /// A kernel's program with its outputs, unless those are empty.
    fn map(&mut self, kernel: &Kernel) -> Result<Option<Fusion>, Failure> {
        let outputs = self.views(&kernel.outputs)?;
        let program = self.program(kernel, outputs)?;
        Ok((program.elements() > 0).then_some(program))
    }

    fn program(&mut self, kernel: &Kernel, outputs: Vec<View>) -> Result<Fusion, Failure> {
        let shape = self.sizes.shape(&kernel.shape)?;
        let operands = self.views(&kernel.operands)?;
        check_size(shape.elements())?;
        check_size(self.sizes.size(&kernel.program.loop_iterations())?)?;
        let tables = self.views(&kernel.tables)?;
        if shape.elements() > 0 && tables.iter().any(|table| table.elements() == 0) {
            return Err(ferrule_runtime::Error::invalid(&kernel.info.origins[0], "a table is empty").into());
        }
        let fusion = Fusion::new(&kernel.program, &shape, operands, outputs, |size| self.sizes.value(size))?;
        Ok(fusion.with_tables(tables).emulating_subnormals(self.emulates_subnormals))
    }

    fn kernel(&mut self, op: &Op, kernel: &Kernel, packed: Option<Packed>) -> Result<(), Failure> {
        let outputs = self.views(&kernel.outputs)?;
        if let Op::Scatter { axis, combine } = *op {
            let indices = self.view(&kernel.inputs[0])?;
            let updates = self.view(&kernel.inputs[1])?;
            if updates.elements() > 0 {
                let lookup = self.lookup(kernel, &outputs[0], axis, indices)?;
                self.lowering.scatter(&outputs[0], &lookup, &updates, combine)?;
            }
            return Ok(());
        }
        if outputs[0].elements() == 0 {
            return Ok(());
        }
        if let Op::Reduce { op, axes } = op {
            let input = self.program(kernel, Vec::new())?;
            return Ok(self.lowering.reduce(*op, axes, input, &Fusion::store(&outputs[0]))?);
        }
        if *op == Op::Algorithm(Algorithm::NonMaxSuppression) {
            let inputs = self.views(&kernel.inputs)?;
            return Ok(self.lowering.non_max_suppression(&inputs, &outputs[0])?);
        }
        if let Op::Custom(operator) = op
            && let Some(custom) = operator.kernel::<CubeKernel>()
        {
            let launch = custom.launch(&self.views(&kernel.inputs)?, &outputs[0]);
            self.lowering.launches.push(launch);
            return Ok(());
        }
        let output = self.program(kernel, outputs)?;
        self.operation(op, kernel, packed, output)
    }

    /// An operation with inputs of its own, whose results go to `output`.
    fn operation(&mut self, op: &Op, kernel: &Kernel, packed: Option<Packed>, output: Fusion) -> Result<(), Failure> {
        let input = self.view(&kernel.inputs[0])?;
        let channels_last: Vec<usize> = [0].into_iter().chain(2..input.shape().len()).chain([1]).collect();
        let image = || input.with(input.layout.permute(&channels_last));
        match op {
            Op::MatMul => {
                let right = match packed {
                    Some(Packed::Matrix(matrix)) => for_each_batch(&matrix, &input),
                    _ => self.view(&kernel.inputs[1])?,
                };
                self.lowering.matmul(&input, &right, &output)?;
            }
            Op::Conv { windows, groups } => {
                let packed_weights = match packed {
                    Some(Packed::Matrix(packed_weights)) => packed_weights,
                    _ => {
                        let weights = self.view(&kernel.inputs[1])?;
                        self.lowering.pack_conv_weights(&weights, *groups)?
                    }
                };
                let geometry = self.geometry(windows, &input)?;
                self.lowering.conv([&image(), &packed_weights], &geometry, *groups, &output.permute(&channels_last))?;
            }
            Op::Pool { op, windows } => {
                let geometry = self.geometry(windows, &input)?;
                self.lowering.pool(&image(), &geometry, *op == PoolOp::Max, &output.permute(&channels_last));
            }
            &Op::QuantizedMatMul { experts, may_round, .. } if let Some(Packed::Panels(region, layout)) = packed => {
                let choices = experts.map(|_| self.view(&kernel.inputs[kernel.inputs.len() - 1])).transpose()?;
                let op = QuantizedOp { input, region, layout, experts: experts.zip(choices), may_round };
                self.lowering.quantized_matmul(&op, &output)?;
            }
            &Op::Attention { ref scores, safe_softmax, has_key_bounds, has_slots } => {
                let keys = self.view(&kernel.inputs[1])?;
                let values = self.view(&kernel.inputs[2])?;
                let mut operands = self.views(&kernel.inputs[3..])?;
                let slots = if has_slots { Some(operands.remove(0)) } else { None };
                let mut shape = input.shape().to_vec();
                let last = input.shape().len() - 1;
                shape[last] = slots.as_ref().map_or(keys.shape()[last - 1], |slots| slots.shape()[1]);
                check_size(Shape::from(&shape[..]).elements())?;
                for view in [&input, &keys, &values] {
                    check_size(view.elements())?;
                }
                let key_bounds =
                    operands.split_off(operands.len() - if has_key_bounds { 2 } else { 0 }).try_into().ok();
                let scores = Fusion::new(scores, &shape, operands, Vec::new(), |size| self.sizes.value(size))?;
                let kv_len_varies = has_slots || kernel.inputs[1].shape[last - 1].known().is_none();
                let inputs = [input, keys, values];
                let op = AttentionOp { inputs, slots, scores, key_bounds, safe_softmax, kv_len_varies };
                self.lowering.attention(&op, &output)?;
            }
            Op::Softmax | Op::Norm { .. } => self.lowering.norm(&norm(op, &input), &output)?,
            Op::GroupNorm { groups, .. } => {
                let shape = [input.shape()[0], input.shape()[2..].iter().product(), input.shape()[1]];
                self.lowering.group_norm(&norm(op, &image()), shape, *groups, &output.permute(&channels_last))?;
            }
            Op::Scan(op) => self.lowering.scan(*op, &Fusion::load(&input), &output)?,
            Op::Sort { descending } | Op::Algorithm(Algorithm::TopK { descending }) => {
                let indices = self.view(&kernel.outputs[0])?;
                self.lowering.sort(&input, *descending, &indices)?;
            }
            Op::Gather { axis } => {
                let indices = self.view(&kernel.inputs[1])?;
                let lookup = self.lookup(kernel, &input, *axis, indices)?;
                self.lowering.gather(&input, &lookup, &output);
            }
            Op::Algorithm(Algorithm::GatherElements { axis }) => {
                let indices = self.view(&kernel.inputs[1])?;
                let lookup = self.lookup(kernel, &input, *axis, indices)?;
                self.lowering.gather_elements(&input, &lookup, &output);
            }
            Op::Algorithm(Algorithm::Recurrent(cell)) => {
                let inputs = self.views(&kernel.inputs)?;
                let results = self.view(&kernel.outputs[0])?;
                self.lowering.recurrent(*cell, &inputs, &results)?;
            }
            _ => return Err(ferrule_runtime::Error::Unsupported(format!("Vulkan has no {}", op.name())).into()),
        }
        Ok(())
    }

    /// Kernels do no bounds checks, so this checks that a view lies in its buffer, and that its sizes fit 31 bits.
    fn view(&mut self, operand: &Operand) -> Result<View, Failure> {
        let len = self.sizes.size(&self.compiled.schedule.buffers[operand.buffer].len)?;
        let layout = self.sizes.layout(operand)?;
        for &size in layout.shape().iter().chain([&len]) {
            check_size(size)?;
        }
        if layout.span().is_none_or(|span| span.end > len) {
            return Err(ferrule_runtime::graph::Error::Invalid(format!("{operand} lies outside its buffer")).into());
        }
        let slot = self.buffers.iter().position(|&buffer| buffer == operand.buffer).expect("a step lists its buffers");
        self.bytes[slot] = len * operand.dtype.bytes();
        Ok(View { region: Slot::Buffer(slot).region(self.bytes[slot]), dtype: operand.dtype, layout })
    }

    fn views(&mut self, operands: &[Operand]) -> Result<Vec<View>, Failure> {
        operands.iter().map(|operand| self.view(operand)).collect()
    }

    fn geometry(&self, windows: &[Window], image: &View) -> Result<Vec<WindowGeometry>, Failure> {
        let axis = |window: &Window, size: usize| -> Result<WindowGeometry, Failure> {
            let padding = self.sizes.size(&window.before)?;
            let extent = self.sizes.size(&window.extent())?;
            check_size(extent.max(size.saturating_add(padding).saturating_add(self.sizes.size(&window.after)?)))?;
            Ok(WindowGeometry { taps: window.size, step: window.stride, dilation: window.dilation, padding })
        };
        check_size(windows.iter().fold(1, |taps, window| window.size.saturating_mul(taps)))?;
        windows.iter().zip(&image.shape()[2..]).map(|(window, &size)| axis(window, size)).collect()
    }

    fn lookup(&mut self, kernel: &Kernel, data: &View, axis: usize, indices: View) -> Result<Lookup, Failure> {
        let origin = &kernel.info.origins[0];
        let size = data.shape()[axis];
        if size == 0 {
            return Err(ferrule_runtime::Error::invalid(origin, "every index is out of range for a size of 0").into());
        }
        self.lookup = Some((indices.dtype, size));
        Ok(Lookup { axis, fault: scalar(Slot::IndexFault, indices.dtype), indices })
    }
}

/// `op` is a softmax or a norm.
fn norm(op: &Op, input: &View) -> Norm {
    let (op, epsilon) = match *op {
        Op::Norm { centered: true, epsilon } | Op::GroupNorm { epsilon, .. } => (RowOp::LayerNorm, epsilon.to_f64()),
        Op::Norm { centered: false, epsilon } => (RowOp::RmsNorm, epsilon.to_f64()),
        _ => (RowOp::Softmax, 0.0),
    };
    // The device may flush a subnormal epsilon to zero, and then divide by it.
    let epsilon = if epsilon > 0.0 { (epsilon as f32).max(f32::MIN_POSITIVE) } else { epsilon as f32 };
    Norm { op, epsilon, input: Fusion::load(input) }
}

fn scalar(slot: Slot, dtype: DType) -> View {
    View { region: slot.region(dtype.bytes()), dtype, layout: Layout::dense(&[1]) }
}

/// One matrix, repeated for each matrix of `left`.
fn for_each_batch(matrix: &View, left: &View) -> View {
    let batches = left.shape()[..left.shape().len() - 2].iter().map(|&size| (size, 0));
    matrix.with(Layout::new(batches.chain(matrix.layout.axes()), 0))
}
