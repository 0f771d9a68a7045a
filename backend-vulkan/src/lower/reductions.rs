//! Reductions, scans, softmax and normalisation.

use cubecl::prelude::ComptimeOption;
use ferrule_runtime::graph::{BinaryOp, DType, ReduceOp, Scalar};

use super::{Lowering, Norm, common_width};
use crate::access::{Constant, Divisor, Fusion, Memory, View};
use crate::error::Result;
use crate::kernels::norm::{RowNorm, RowOp, SubgroupNorm};
use crate::kernels::reduce::{ArgReduce, Reduce, Scan};
use crate::kernels::reduction_group::ReductionGroup;
use crate::kernels::split_softmax::{RowSplits, SoftmaxPartials, SplitSoftmax};
use crate::scalar::Order;
use crate::shader::{Launch, THREADS};

/// The most elements that one thread reduces in sequence. It bounds the rounding error, and the time of a workgroup.
const MAX_PER_THREAD: usize = 1024;
/// The fewest that are worth a second launch.
const MIN_PER_THREAD: usize = 32;
/// The same for a scan, whose every element costs barriers.
const MIN_SCANNED_PER_THREAD: usize = 8;
/// The most vectors of a row that one thread keeps in registers.
const MAX_VECTORS_PER_THREAD: usize = 8;
/// The shortest row of a norm or a softmax that is worth more dispatches.
const MIN_SPREAD_LEN: usize = 1 << 15;

fn identity(op: BinaryOp, dtype: DType) -> Constant {
    let value = match op {
        BinaryOp::Mul => Scalar::Int(1),
        BinaryOp::Min => Scalar::highest(dtype),
        BinaryOp::Max => Scalar::lowest(dtype),
        _ => Scalar::Int(0),
    };
    Constant::new(value, dtype)
}

/// The number of rows along the last axis, and their length.
fn rows_of(fusion: &Fusion) -> (usize, usize) {
    let len = fusion.shape().last().copied().unwrap_or(1);
    (fusion.elements() / len, len)
}

/// A reduction of `[rows, len]`.
#[derive(Clone, Copy)]
struct RowReduction {
    op: BinaryOp,
    rows: usize,
    len: usize,
    group: ReductionGroup,
    /// What the result is divided by.
    count: Option<usize>,
}

impl RowReduction {
    fn launch(self, input: &Fusion, splits: usize, output: &Fusion) -> Launch {
        let Self { op, rows, len, group, count } = self;
        let dtype = input.dtype();
        let count = count.map(|count| Constant::new(Scalar::Int(count as i64), dtype));
        let kernel = Reduce {
            input: input.build(1),
            rows: Divisor::new(rows),
            len,
            splits,
            split_len: len.div_ceil(splits),
            identity: identity(op, dtype),
            count: count.map_or(ComptimeOption::None, ComptimeOption::Some),
            output: output.build(1),
            op,
            dtype,
            group,
        };
        Launch::over(kernel, rows * splits * group.size)
    }
}

impl Lowering<'_> {
    pub(crate) fn reduce(&mut self, op: ReduceOp, axes: &[usize], input: Fusion, output: &Fusion) -> Result<()> {
        let rows = output.elements();
        let len = axes.iter().map(|&axis| input.shape()[axis]).product();
        let kept: Vec<usize> = (0..input.shape().len()).filter(|axis| !axes.contains(axis)).collect();
        let dense_across =
            |view: &View| kept.iter().any(|&axis| view.shape()[axis] >= 16 && view.layout.strides()[axis] == 1);
        let group = if input.views().next().is_some_and(dense_across) {
            ReductionGroup { size: if len < 8 { 1 } else { 4 }, interleaved: true, subgroup: None }
        } else {
            ReductionGroup::along(rows, len / 4)
        };
        let input = input.permute(&[&kept, axes].concat());
        let count = (op == ReduceOp::Mean).then_some(len);
        let op = match op {
            ReduceOp::Sum | ReduceOp::Mean => BinaryOp::Add,
            ReduceOp::Product => BinaryOp::Mul,
            ReduceOp::Min => BinaryOp::Min,
            ReduceOp::Max => BinaryOp::Max,
            _ => {
                let order = Order { dtype: input.dtype(), descending: op == ReduceOp::ArgMax, nan_first: true };
                let group = if len > MAX_PER_THREAD { ReductionGroup::along(rows, len) } else { group };
                return self.arg_reduce(order, group, rows, len, &input, output);
            }
        };
        self.reduce_rows(RowReduction { op, rows, len, group, count }, &input, output)
    }

    /// Rows that are long and too few to fill the device, such as a decoder's logits, are searched in two stages.
    fn arg_reduce(
        &mut self,
        order: Order,
        group: ReductionGroup,
        rows: usize,
        len: usize,
        input: &Fusion,
        output: &Fusion,
    ) -> Result<()> {
        let launch = |candidates: Option<&View>, split_len: usize, output: &Fusion| {
            let count = candidates.map_or(len, |candidates| candidates.shape()[1]);
            let candidates =
                candidates.map_or(ComptimeOption::None, |view| ComptimeOption::Some(Fusion::load(view).build(1)));
            let input = input.build(1);
            let splits = Divisor::new(count.div_ceil(split_len));
            let output = output.build(1);
            let threads = rows * splits.value * group.size;
            Launch::over(
                ArgReduce { input, rows, len, candidates, count, split_len, splits, output, order, group },
                threads,
            )
        };
        let splits = (self.limits.cores / rows).min(len / group.size);
        if splits <= 1 || len < MIN_PER_THREAD * group.size.max(MIN_PER_THREAD) {
            self.launches.push(launch(None, len.max(1), output));
            return Ok(());
        }
        let split_len = len.div_ceil(splits);
        let candidates = self.temporary(DType::I64, &[rows, len.div_ceil(split_len)])?;
        self.launches.push(launch(None, split_len, &Fusion::store(&candidates)));
        self.launches.push(launch(Some(&candidates), splits, output));
        Ok(())
    }

    /// Rows that are very long, or too few to fill the device, are reduced in two stages.
    fn reduce_rows(&mut self, reduction: RowReduction, input: &Fusion, output: &Fusion) -> Result<()> {
        let RowReduction { rows, len, group, .. } = reduction;
        let per_thread = len.div_ceil(group.size);
        let to_fill = 4 * self.limits.cores / rows.div_ceil(group.count());
        let splits = to_fill.min(per_thread / MIN_PER_THREAD).max(per_thread.div_ceil(MAX_PER_THREAD));
        if splits <= 1 {
            self.launches.push(reduction.launch(input, 1, output));
            return Ok(());
        }
        let partials = self.temporary(input.dtype(), &[rows, splits])?;
        let first_stage = RowReduction { count: None, ..reduction };
        self.launches.push(first_stage.launch(input, splits, &Fusion::store(&partials)));
        let second_stage = RowReduction { len: splits, group: ReductionGroup::along(rows, splits / 4), ..reduction };
        self.reduce_rows(second_stage, &Fusion::load(&partials), output)
    }

    /// Rows that are long and too few to fill the device are cut into parts, whose totals are scanned first.
    pub(crate) fn scan(&mut self, op: BinaryOp, input: &Fusion, output: &Fusion) -> Result<()> {
        let (rows, len) = rows_of(input);
        let dtype = input.dtype();
        let group = ReductionGroup::along(rows, len);
        let per_thread = len.div_ceil(group.size);
        let to_fill = (16 * self.limits.cores / rows).min(per_thread / MIN_SCANNED_PER_THREAD);
        let splits = to_fill.max(per_thread.div_ceil(MAX_PER_THREAD)).max(1);
        let mut totals = ComptimeOption::None;
        if splits > 1 {
            // Half precision is `f32` in registers, and must not be rounded between the stages.
            let wide = if dtype.is_half() { DType::F32 } else { dtype };
            let parts = self.temporary(wide, &[rows, splits])?;
            let scanned = self.temporary(wide, &[rows, splits])?;
            let reduction = RowReduction { op, rows, len, group, count: None };
            self.launches.push(reduction.launch(input, splits, &Fusion::store(&parts)));
            self.scan(op, &Fusion::load(&parts), &Fusion::store(&scanned))?;
            totals = ComptimeOption::Some(Fusion::load(&scanned).build(1));
        }
        let kernel = Scan {
            input: input.build(1),
            rows,
            len,
            splits: Divisor::new(splits),
            split_len: len.div_ceil(splits),
            totals,
            identity: identity(op, dtype),
            output: output.build(1),
            op,
            dtype,
            group,
        };
        self.launches.push(Launch::over(kernel, rows * splits * group.size));
        Ok(())
    }

    /// Rows that are long and too few to fill the device are each spread over many workgroups.
    pub(crate) fn norm(&mut self, norm: &Norm, output: &Fusion) -> Result<()> {
        let (count, len) = rows_of(&norm.input);
        if len < MIN_SPREAD_LEN || count >= 8 * self.limits.cores {
            self.row_norm(norm, output);
            return Ok(());
        }
        let width = common_width(len, &[&norm.input, output]);
        match norm.op {
            RowOp::Softmax => self.split_softmax(&norm.input, width, output),
            RowOp::LayerNorm | RowOp::RmsNorm => self.group_norm(norm, [count, len / width, width], 1, output),
        }
    }

    fn split_softmax(&mut self, input: &Fusion, width: usize, output: &Fusion) -> Result<()> {
        let (rows, len) = rows_of(input);
        let wanted_splits = (8 * self.limits.cores).div_ceil(rows);
        let per_thread = len.div_ceil(wanted_splits * THREADS).min(MAX_PER_THREAD);
        let split_len = per_thread.next_multiple_of(width) * THREADS;
        let splits = len.div_ceil(split_len);
        let partials = self.temporary(DType::F32, &[rows, splits, 2])?;
        let row_splits = || RowSplits { input: input.build(width), rows, len, splits: Divisor::new(splits), split_len };
        let first = SoftmaxPartials { rows: row_splits(), partials: Memory::writing(&partials, 1) };
        self.launches.push(Launch::new(first, rows * splits));
        let second =
            SplitSoftmax { rows: row_splits(), partials: Memory::reading(&partials, 1), output: output.build(width) };
        self.launches.push(Launch::new(second, rows * splits));
        Ok(())
    }

    pub(super) fn row_norm(&mut self, norm: &Norm, output: &Fusion) {
        let (count, len) = rows_of(&norm.input);
        let width = common_width(len, &[&norm.input, output]);
        let rows = norm.rows(width);
        let output = output.build(width);
        let group = ReductionGroup::along(count, len / width);
        let subgroup = self.limits.subgroup;
        let has_subgroups = self.context.device.adapter.features.subgroups;
        let vectors = len.div_ceil(4 * subgroup);
        // A softmax's length often changes from call to call, and each would need a pipeline.
        let fits_subgroup = norm.op != RowOp::Softmax
            && has_subgroups
            && width == 4
            && len >= 2 * subgroup
            && vectors <= MAX_VECTORS_PER_THREAD;
        self.launches.push(if fits_subgroup {
            Launch::over(SubgroupNorm { rows, output, subgroup, vectors }, count * subgroup)
        } else {
            Launch::over(RowNorm { rows, output, group }, count * group.size)
        });
    }
}
