//! Attention.

use ferrule_runtime::graph::DType;

use super::Lowering;
use crate::access::{Divisor, Fusion, Memory, View};
use crate::error::Result;
use crate::kernels::attention::{Attention, Ending, Merge};
use crate::kernels::sweep::Sweep;
use crate::shader::Launch;

/// The most workgroups that share the keys of one query.
const MOST_SPLITS: usize = 32;

/// The operation, with its sizes bound.
pub(crate) struct Attending {
    /// The queries, keys and values.
    pub(crate) inputs: [View; 3],
    pub(crate) scores: Fusion,
    pub(crate) guarded: bool,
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
        let (scoring, mixing) = (sweep.depth, sweep.across * sweep.vectors());
        let step =
            (scoring + mixing) * (21 * sweep.rows + 20) + 250 * sweep.rows + 8 * sweep.step() * sweep.pitch() / 16;
        (self.workgroups(sweep).div_ceil(cores) * step).max(step + 1500) / sweep.step()
    }
}

impl Lowering<'_> {
    pub(crate) fn attention(&mut self, attending: &Attending, output: &Fusion) -> Result<()> {
        let Attending { inputs, scores, guarded, keys_vary } = attending;
        let ([.., depth], [groups @ .., len, width]) = (inputs[0].shape(), inputs[2].shape()) else {
            unreachable!("attention has three axes or more")
        };
        let groups: usize = groups.iter().product();
        let problem = Problem { groups, rows: output.elements() / width / groups, len: *len };
        let cores = self.limits.cores;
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
        let ending = if *guarded || problem.len == 0 { Ending::Guarded } else { Ending::Plain };
        let [queries, keys, values] = inputs.each_ref().map(|view| Fusion::load(view).build(4));
        let (workgroups, unroll) = (problem.workgroups(sweep) * splits, !self.limits.software);
        let kernel = |output: &Fusion, ending: Ending| Attention {
            queries,
            keys,
            values,
            scores: scores.build(1),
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
        let parts = self.workspace.take(DType::F32, &[groups * problem.rows * splits * (width + 4)])?;
        self.launches.push(Launch::new(kernel(&Fusion::store(&parts), Ending::Partial), workgroups));
        let (parts, vectors, width) = (Memory::reading(&parts, 4), output.elements() / 4, Divisor::new(sweep.width));
        self.launches
            .push(Launch::over(Merge { parts, splits, width, vectors, output: output.build(4), ending }, vectors));
        Ok(())
    }
}
