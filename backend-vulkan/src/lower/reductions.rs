//! Reductions, scans, softmax and normalisation.

use cubecl::prelude::ComptimeOption;
use ferrule_runtime::graph::{BinaryOp, DType, ReduceOp, Scalar};

use super::{Lowering, Norm, common_width};
use crate::access::{Constant, Divisor, Fusion, View};
use crate::error::Result;
use crate::kernels::reduce::{ArgFirst, Reduce, Scan};
use crate::kernels::rows::{HeldNorm, Normalise, RowOp};
use crate::kernels::team::Team;
use crate::scalar::Order;
use crate::shader::Launch;

/// The most elements that one thread folds in a row: it bounds the rounding error, and the time of a workgroup.
const LONGEST_RUN: usize = 1024;
/// The fewest that are worth a second launch.
const SHORTEST_RUN: usize = 32;
/// The most vectors of a row that one thread keeps in registers.
const MOST_HELD: usize = 8;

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
struct Fold {
    op: BinaryOp,
    rows: usize,
    len: usize,
    team: Team,
    /// What the result is divided by.
    count: Option<usize>,
}

impl Fold {
    fn launch(self, input: &Fusion, splits: usize, output: &Fusion) -> Launch {
        let Self { op, rows, len, team, count } = self;
        let dtype = input.dtype();
        let count = count.map(|count| Constant::new(Scalar::Int(count as i64), dtype));
        let kernel = Reduce {
            input: input.build(1),
            rows: Divisor::new(rows),
            len,
            splits,
            share: len.div_ceil(splits),
            identity: identity(op, dtype),
            count: count.map_or(ComptimeOption::None, ComptimeOption::Some),
            output: output.build(1),
            op,
            dtype,
            team,
        };
        Launch::over(kernel, rows * splits * team.size)
    }
}

impl Lowering<'_> {
    pub(crate) fn reduce(&mut self, op: ReduceOp, axes: &[usize], input: Fusion, output: &Fusion) -> Result<()> {
        let rows = output.elements();
        let len = axes.iter().map(|&axis| input.shape()[axis]).product();
        let kept: Vec<usize> = (0..input.shape().len()).filter(|axis| !axes.contains(axis)).collect();
        let dense_across =
            |view: &View| kept.iter().any(|&axis| view.shape()[axis] >= 16 && view.layout.strides()[axis] == 1);
        let team = if input.views().next().is_some_and(dense_across) {
            Team { size: if len < 8 { 1 } else { 4 }, interleaved: true }
        } else {
            Team::along(rows, len / 4)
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
                let team = if len > LONGEST_RUN { Team::along(rows, len) } else { team };
                return self.search(order, team, (rows, len), &input, output);
            }
        };
        self.fold(Fold { op, rows, len, team, count }, &input, output)
    }

    /// Rows that are long and too few to fill the device, such as a decoder's logits, are searched in parts first.
    fn search(
        &mut self,
        order: Order,
        team: Team,
        (rows, len): (usize, usize),
        input: &Fusion,
        output: &Fusion,
    ) -> Result<()> {
        let launch = |finalists: Option<&View>, share: usize, output: &Fusion| {
            let count = finalists.map_or(len, |finalists| finalists.shape()[1]);
            let finalists =
                finalists.map_or(ComptimeOption::None, |view| ComptimeOption::Some(Fusion::load(view).build(1)));
            let input = input.build(1);
            let splits = Divisor::new(count.div_ceil(share));
            let output = output.build(1);
            let threads = rows * splits.value * team.size;
            Launch::over(ArgFirst { input, rows, len, finalists, count, share, splits, output, order, team }, threads)
        };
        let splits = (self.limits.cores / rows).min(len / team.size);
        if splits <= 1 || len < SHORTEST_RUN * team.size.max(SHORTEST_RUN) {
            self.launches.push(launch(None, len.max(1), output));
            return Ok(());
        }
        let share = len.div_ceil(splits);
        let finalists = self.temporary(DType::I64, &[rows, len.div_ceil(share)])?;
        self.launches
            .extend([launch(None, share, &Fusion::store(&finalists)), launch(Some(&finalists), splits, output)]);
        Ok(())
    }

    /// Rows that are very long, or too few to fill the device, are folded in parts first.
    fn fold(&mut self, fold: Fold, input: &Fusion, output: &Fusion) -> Result<()> {
        let run = fold.len.div_ceil(fold.team.size);
        let to_fill = 4 * self.limits.cores / fold.rows.div_ceil(fold.team.count());
        let splits = to_fill.min(run / SHORTEST_RUN).max(run.div_ceil(LONGEST_RUN));
        if splits <= 1 {
            self.launches.push(fold.launch(input, 1, output));
            return Ok(());
        }
        let parts = self.temporary(input.dtype(), &[fold.rows, splits])?;
        self.launches.push(Fold { count: None, ..fold }.launch(input, splits, &Fusion::store(&parts)));
        self.fold(Fold { len: splits, team: Team::along(fold.rows, splits / 4), ..fold }, &Fusion::load(&parts), output)
    }

    pub(crate) fn scan(&mut self, op: BinaryOp, input: &Fusion, output: &Fusion) {
        let (rows, len) = rows_of(input);
        let dtype = input.dtype();
        let input = input.build(1);
        let output = output.build(1);
        let team = Team::along(rows, len);
        let kernel = Scan { input, rows, len, identity: identity(op, dtype), output, op, dtype, team };
        self.launches.push(Launch::over(kernel, rows * team.size));
    }

    pub(crate) fn normalise(&mut self, norm: &Norm, output: &Fusion) {
        let (count, len) = rows_of(&norm.input);
        let width = common_width(len, &[&norm.input, output]);
        let rows = norm.rows(width);
        let output = output.build(width);
        let team = Team::along(count, len / width);
        let subgroup = self.limits.subgroup;
        let has_subgroups = self.context.device.adapter.features.subgroups;
        let held = len.div_ceil(4 * subgroup);
        // A softmax's length often changes from call to call, and each would need a pipeline.
        let is_held =
            norm.op != RowOp::Softmax && has_subgroups && width == 4 && len >= 2 * subgroup && held <= MOST_HELD;
        self.launches.push(if is_held {
            Launch::over(HeldNorm { rows, output, subgroup, held }, count * subgroup)
        } else {
            Launch::over(Normalise { rows, output, team }, count * team.size)
        });
    }
}
