//! Gives a scheduled kernel its sizes and addresses, and hands it to the lowering.

use ferrule_runtime::Precision;
use ferrule_runtime::graph::{Bindings, DType, Op, PoolOp, Window};
use ferrule_runtime::schedule::{Kernel, Operand};
use ferrule_runtime::tensor_core::Layout;

use super::faults::Faults;
use crate::access::{Fusion, View, check_size};
use crate::context::Fault;
use crate::custom::CubeKernel;
use crate::driver::Region;
use crate::halves::rounded;
use crate::kernels::rows::RowOp;
use crate::lower::{Attending, Geometry, Lookup, Lowering, maps};
use crate::shader::Launch;

const CHANNELS_LAST: [usize; 4] = [0, 2, 3, 1];

/// Lavapipe ends a thread's loops after 65,535 turns without saying so. Some are left for the scalar functions.
const SOFTWARE_TURNS: usize = 60_000;

pub(super) struct Binder<'a> {
    pub(super) sizes: &'a Bindings,
    pub(super) precision: Precision,
    /// Where each buffer of the schedule lies, except a constant that is on the device only in packed form.
    pub(super) regions: Vec<Option<Region>>,
    pub(super) faults: &'a mut Faults,
    pub(super) lowering: Lowering<'a>,
}

impl Binder<'_> {
    /// The launches of one step of the schedule. `packed` stands in for the second input of its kernel.
    pub(super) fn step(&mut self, kernels: &[Kernel], packed: Option<View>) -> Result<Vec<Launch>, Fault> {
        if kernels[0].op.is_none() {
            let programs = kernels.iter().map(|kernel| self.map(kernel)).collect::<Result<Vec<_>, _>>()?;
            return Ok(Vec::from_iter(maps(programs.into_iter().flatten())));
        }
        let has_large_weights = packed.as_ref().is_some_and(|weights| weights.dtype != DType::F16);
        self.lowering.rounds = !rounded(&kernels[0], self.precision).is_empty() && !has_large_weights;
        self.lowering.prologue = kernels[0].prologue.as_deref().map(|map| self.map(map)).transpose()?.flatten();
        self.kernel(&kernels[0], packed)?;
        // The clearing is recorded with the kernels, so that every run starts from zeros.
        let sums = self.lowering.launches.iter().find_map(|launch| launch.accumulates.as_ref());
        Ok(maps(sums.map(Fusion::clear)).into_iter().chain(self.lowering.launches.drain(..)).collect())
    }

    /// A kernel's program with its outputs, unless those are empty.
    fn map(&self, kernel: &Kernel) -> Result<Option<Fusion>, Fault> {
        let program = self.program(kernel, self.views(&kernel.outputs)?)?;
        Ok(Some(program).filter(|program| program.elements() > 0))
    }

    fn program(&self, kernel: &Kernel, outputs: Vec<View>) -> Result<Fusion, Fault> {
        let (shape, operands) = (self.sizes.shape(&kernel.shape)?, self.views(&kernel.operands)?);
        check_size(shape.elements())?;
        if kernel.program.has_loops() {
            let turns = self.sizes.size(&kernel.program.turns())?;
            check_size(turns)?;
            if self.lowering.limits.software && turns > SOFTWARE_TURNS {
                let reason =
                    format!("its sums take {turns} turns in one thread, and a software driver allows {SOFTWARE_TURNS}");
                return Err(ferrule_runtime::Error::invalid(&kernel.info.origins[0], reason).into());
            }
        }
        let fusion = Fusion::new(&kernel.program, &shape, (operands, outputs), |size| self.sizes.value(size))?;
        Ok(fusion.with_tables(self.views(&kernel.tables)?))
    }

    fn kernel(&mut self, kernel: &Kernel, packed: Option<View>) -> Result<(), Fault> {
        let outputs = self.views(&kernel.outputs)?;
        if let Some(Op::Scatter { axis, combine }) = kernel.op {
            let (indices, updates) = (self.view(&kernel.inputs[0])?, self.view(&kernel.inputs[1])?);
            if updates.elements() > 0 {
                let lookup = self.lookup(kernel, &outputs[0], axis, indices)?;
                self.lowering.scatter(&outputs[0], &lookup, &updates, combine)?;
            }
            return Ok(());
        }
        if outputs[0].elements() == 0 {
            return Ok(());
        }
        match &kernel.op {
            None => self.lowering.map(self.program(kernel, outputs)?),
            Some(Op::Reduce { op, axes }) => {
                self.lowering.reduce(*op, axes, self.program(kernel, Vec::new())?, &Fusion::store(&outputs[0]))?;
            }
            Some(Op::Custom(operator)) if let Some(own) = operator.kernel::<CubeKernel>() => {
                self.lowering.launches.push(own.launch(&self.views(&kernel.inputs)?, &outputs[0]));
            }
            Some(op) => self.operation(op, kernel, packed, self.program(kernel, outputs)?)?,
        }
        Ok(())
    }

    /// An operation with inputs of its own, whose results go to `output`.
    fn operation(&mut self, op: &Op, kernel: &Kernel, packed: Option<View>, output: Fusion) -> Result<(), Fault> {
        let input = self.view(&kernel.inputs[0])?;
        let image = || input.with(input.layout.permute(&CHANNELS_LAST));
        match op {
            Op::MatMul => {
                let right = match packed {
                    Some(matrix) => for_each_batch(&matrix, &input),
                    None => self.view(&kernel.inputs[1])?,
                };
                self.lowering.matmul(&input, &right, &output)?;
            }
            Op::Conv { windows, groups } => {
                let filters = match packed {
                    Some(filters) => filters,
                    None => self.lowering.pack_filters(&self.view(&kernel.inputs[1])?, *groups)?,
                };
                let geometry = self.geometry(windows)?;
                self.lowering.conv([&image(), &filters], geometry, *groups, &output.permute(&CHANNELS_LAST))?;
            }
            Op::Pool { op, windows } => {
                let geometry = self.geometry(windows)?;
                self.lowering.pool(&image(), geometry, *op == PoolOp::Max, &output.permute(&CHANNELS_LAST));
            }
            Op::PackedMatMul { bits, .. } => {
                self.lowering.packed_matmul(&self.views(&kernel.inputs)?, *bits, &output)?
            }
            Op::Attention { scores, guarded } => {
                let (keys, values) = (self.view(&kernel.inputs[1])?, self.view(&kernel.inputs[2])?);
                let (mut shape, last) = (input.shape().to_vec(), input.shape().len() - 1);
                shape[last] = keys.shape()[last - 1];
                [shape.iter().product(), input.elements(), keys.elements(), values.elements()]
                    .into_iter()
                    .try_for_each(check_size)?;
                let operands = (self.views(&kernel.inputs[3..])?, Vec::new());
                let scores = Fusion::new(scores, &shape, operands, |size| self.sizes.value(size))?;
                let keys_vary = kernel.inputs[1].shape[last - 1].known().is_none();
                self.lowering.attention(
                    &Attending { inputs: [input, keys, values], scores, guarded: *guarded, keys_vary },
                    &output,
                )?;
            }
            Op::Softmax => self.lowering.normalise(RowOp::Softmax, 0.0, &Fusion::load(&input), &output),
            Op::Norm { centered, epsilon } => {
                let op = if *centered { RowOp::LayerNorm } else { RowOp::RmsNorm };
                self.lowering.normalise(op, epsilon.to_f64() as f32, &Fusion::load(&input), &output);
            }
            Op::Scan(op) => self.lowering.scan(*op, &Fusion::load(&input), &output),
            Op::Sort { descending } => self.lowering.sort(&input, *descending, &self.view(&kernel.outputs[0])?)?,
            Op::Gather { axis } => {
                let lookup = self.lookup(kernel, &input, *axis, self.view(&kernel.inputs[1])?)?;
                self.lowering.gather(&input, &lookup, &output);
            }
            _ => return Err(ferrule_runtime::Error::Unsupported(format!("Vulkan has no {}", op.name())).into()),
        }
        Ok(())
    }

    fn view(&self, operand: &Operand) -> Result<View, Fault> {
        let region = self.regions[operand.buffer].expect("a constant that is read as it is has been uploaded");
        check_size(region.len / operand.dtype.bytes())?;
        Ok(View { region, dtype: operand.dtype, layout: operand.bind(self.sizes)? })
    }

    fn views(&self, operands: &[Operand]) -> Result<Vec<View>, Fault> {
        operands.iter().map(|operand| self.view(operand)).collect()
    }

    fn geometry(&self, windows: &[Window]) -> Result<[Geometry; 2], Fault> {
        let axis = |window: &Window| -> Result<Geometry, Fault> {
            let (padding, extent) = (self.sizes.size(&window.before)?, self.sizes.size(&window.extent())?);
            check_size(padding.max(extent).max(self.sizes.size(&window.after)?))?;
            Ok(Geometry { taps: window.size, step: window.stride, dilation: window.dilation, padding })
        };
        check_size(windows[0].size.saturating_mul(windows[1].size))?;
        Ok([axis(&windows[0])?, axis(&windows[1])?])
    }

    fn lookup(&mut self, kernel: &Kernel, data: &View, axis: usize, indices: View) -> Result<Lookup, Fault> {
        let (origin, size) = (&kernel.info.origins[0], data.shape()[axis]);
        if size == 0 {
            return Err(ferrule_runtime::Error::invalid(origin, "every index is out of range for a size of 0").into());
        }
        Ok(Lookup { axis, fault: self.faults.watch(origin, indices.dtype, size), indices })
    }
}

/// One matrix, repeated for each matrix of `left`.
fn for_each_batch(matrix: &View, left: &View) -> View {
    let batches = left.shape()[..left.shape().len() - 2].iter().map(|&size| (size, 0));
    matrix.with(Layout::new(batches.chain(matrix.layout.axes()), 0))
}
