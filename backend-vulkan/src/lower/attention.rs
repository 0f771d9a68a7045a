//! Attention.

use ferrule_runtime::graph::DType;
use ferrule_runtime::tensor_core::Layout;

use super::{Lowering, common_width};
use crate::access::{Axes, CHUNK, Divisor, Fusion, Memory, Strides, View};
use crate::driver::Limits;
use crate::error::Result;
use crate::kernels::attention::{Attention, Ending, Merge, Rows};
use crate::kernels::cooperative::attention::MatrixAttention;
use crate::kernels::cooperative::sweep::MatrixSweep;
use crate::kernels::glance::{Gaze, Glance};
use crate::kernels::sweep::Sweep;
use crate::shader::Launch;

/// The most workgroups that share the keys of one query.
const MOST_SPLITS: usize = 32;
/// The most keys that matrix units walk past without a split, where there are too few queries to fill the device.
const LONGEST_WALK: usize = 2048;
/// The most steps of a workgroup with one query. Beyond them a split is faster, though it takes a second dispatch.
const LONGEST_GLANCE: usize = 4;

/// The operation, with its sizes bound.
pub(crate) struct Attending {
    /// The queries, keys and values.
    pub(crate) inputs: [View; 3],
    pub(crate) scores: Fusion,
    pub(crate) safe_softmax: bool,
    /// Whether other calls have other numbers of keys, which should not need other pipelines.
    pub(crate) keys_vary: bool,
}

#[derive(Clone, Copy)]
struct Problem {
    groups: usize,
    rows: usize,
    len: usize,
}

impl Problem {
    fn workgroups(self, sweep: Sweep) -> usize {
        self.groups * self.rows.div_ceil(sweep.height())
    }

    /// The cycles, roughly, that the busiest core spends on each key. A shared vector costs five multiply-adds, and a
    /// core that holds few workgroups also waits for their barriers and fetches.
    fn cycles(self, sweep: Sweep, cores: usize) -> usize {
        let scoring = sweep.depth;
        let mixing = sweep.across * sweep.vectors();
        let step =
            (scoring + mixing) * (21 * sweep.rows + 20) + 250 * sweep.rows + 8 * sweep.step() * sweep.pitch() / 16;
        (self.workgroups(sweep).div_ceil(cores) * step).max(step + 1500) / sweep.step()
    }

    /// Likewise for all keys on matrix units, where the softmax costs more than the products.
    fn matrix_cycles(self, sweep: MatrixSweep, limits: &Limits) -> usize {
        let workgroups = (self.groups * self.rows.div_ceil(sweep.height())).div_ceil(limits.cores);
        let step = sweep.step * (5 * sweep.height() + (sweep.depth + sweep.width) / 2) / 16;
        let alone = 2 * step * 128 / sweep.threads() + 800;
        self.len.div_ceil(sweep.step)
            * (workgroups * step).max(workgroups.div_ceil(limits.shared_bytes / (16 * sweep.shared())) * alone)
    }
}

impl Lowering<'_> {
    pub(crate) fn attention(&mut self, attending: &Attending, output: &Fusion) -> Result<()> {
        let Attending { inputs, scores, safe_softmax, keys_vary } = attending;
        let ([.., depth], [groups @ .., len, width]) = (inputs[0].shape(), inputs[2].shape()) else {
            unreachable!("attention has three axes or more")
        };
        let groups: usize = groups.iter().product();
        let problem = Problem { groups, rows: output.elements() / width / groups, len: *len };
        let ending = if *safe_softmax || problem.len == 0 { Ending::Guarded } else { Ending::Plain };
        let cores = self.limits.cores;
        let on_units = self.units_for(&inputs.each_ref()).filter(|fragment| {
            let fills_device = 2 * groups * problem.rows >= cores * fragment.rows;
            problem.rows >= fragment.rows && *len > 0 && (fills_device || *len <= LONGEST_WALK)
        });
        let sweeps = on_units.map_or(Vec::new(), |fragment| MatrixSweep::all([*depth, *width], fragment, self.limits));
        if !sweeps.is_empty() {
            return self.matrix_attention(attending, problem, sweeps, ending, output);
        }
        let queries = groups * problem.rows;
        let has_subgroups = self.context.device.adapter.features.subgroups;
        let gaze = Gaze::new([*depth, *width], self.limits).filter(|gaze| {
            let is_aligned = inputs.iter().all(|input| input.has_vectors_along(input.shape().len() - 1));
            has_subgroups && is_aligned && queries <= 2 * cores && (1..=LONGEST_GLANCE * gaze.step()).contains(len)
        });
        if let Some(gaze) = gaze {
            let ([queries, keys, values], count) = (inputs.each_ref().map(|view| rows(view, 4)), queries);
            let scores = scores.build(1);
            let rows = Divisor::new(problem.rows);
            let output = output.build(4);
            let kernel = Glance { queries, keys, values, scores, rows, len: *len, count, output, gaze, ending };
            self.launches.push(Launch::new(kernel, count));
            return Ok(());
        }
        let mut sweeps = Sweep::all([*depth, *width], self.limits);
        // The last step costs as much as a full one.
        let walked = |sweep: Sweep| if *keys_vary { 1 } else { len.next_multiple_of(sweep.step()) };
        sweeps.sort_by_key(|&sweep| problem.cycles(sweep, cores) * walked(sweep));

        let is_worth_splitting =
            |sweep: Sweep| 2 * problem.workgroups(sweep) <= cores && (*keys_vary || *len > 2 * sweep.step());
        let best = (sweeps[0], is_worth_splitting(sweeps[0]));
        let others = || sweeps.iter().flat_map(|&sweep| [(sweep, false), (sweep, true)]).collect();
        let name = |&(sweep, splits): &(Sweep, bool)| {
            format!("{}x{}{}", sweep.height(), sweep.step(), if splits { " split" } else { "" })
        };
        let (sweep, is_split) = self.chooser.pick(best, others, name);

        let wanted = if is_split { (cores / problem.workgroups(sweep)).clamp(2, MOST_SPLITS) } else { 1 };
        let share = problem.len.div_ceil(wanted).max(1).next_multiple_of(sweep.step());
        let splits = problem.len.div_ceil(share).max(1);
        let [queries, keys, values] = inputs.each_ref().map(|view| Fusion::load(view).build(4));
        let workgroups = problem.workgroups(sweep) * splits;
        let unroll = !self.limits.software;
        let scores = scores.build(if *keys_vary { 1 } else { common_width(problem.len, &[scores]) });
        let kernel = |output: &Fusion, ending: Ending| Attention {
            queries,
            keys,
            values,
            scores: scores.clone(),
            rows: problem.rows,
            len: problem.len,
            share,
            blocks: Divisor::new(problem.rows.div_ceil(sweep.height())),
            splits: Divisor::new(splits),
            workgroups,
            output: output.build(4),
            sweep,
            ending,
            unroll,
        };
        if !is_split {
            self.launches.push(Launch::new(kernel(output, ending), workgroups));
            return Ok(());
        }
        let parts = self.temporary(DType::F32, &[groups * problem.rows * splits * (width + 4)])?;
        self.launches.push(Launch::new(kernel(&Fusion::store(&parts), Ending::Partial), workgroups));
        let parts = Memory::reading(&parts, 4);
        let vectors = output.elements() / 4;
        let width = Divisor::new(sweep.width);
        self.launches
            .push(Launch::over(Merge { parts, splits, width, vectors, output: output.build(4), ending }, vectors));
        Ok(())
    }

    fn matrix_attention(
        &mut self,
        attending: &Attending,
        problem: Problem,
        mut sweeps: Vec<MatrixSweep>,
        ending: Ending,
        output: &Fusion,
    ) -> Result<()> {
        sweeps.sort_by_key(|&sweep| problem.matrix_cycles(sweep, self.limits));
        let name = |sweep: &MatrixSweep| format!("{}x{} matrices {}", sweep.height(), sweep.step, sweep.threads());
        let sweep = self.chooser.pick(sweeps[0], || sweeps.clone(), name);
        let mut rows = |input: usize| self.in_chunks(&attending.inputs[input]).map(|view| rows(&view, CHUNK));
        let blocks = problem.rows.div_ceil(sweep.height());
        let scores = &attending.scores;
        let kernel = MatrixAttention {
            queries: rows(0)?,
            keys: rows(1)?,
            values: rows(2)?,
            scores: scores.build(common_width(problem.len, &[scores])),
            rows: problem.rows,
            len: problem.len,
            blocks: Divisor::new(blocks),
            workgroups: problem.groups * blocks,
            output: output.build(4),
            sweep,
            ending,
        };
        self.launches.push(Launch::new(kernel, problem.groups * blocks));
        Ok(())
    }
}

fn rows(view: &View, width: usize) -> Rows {
    let mut starts = [Layout::new(view.layout.axes().take(view.shape().len() - 1), view.layout.offset())];
    Rows { memory: Memory::reading(view, width), axes: Axes::coalesce(&mut starts), strides: Strides::new(&starts[0]) }
}
