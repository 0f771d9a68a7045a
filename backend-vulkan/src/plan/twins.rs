//! Binds each kind of step once. A model's layers repeat, and the launches of a repeated step are those of its first
//! occurrence at other addresses. That keeps a new length cheap for a decoder, which meets one in every call.

use std::collections::HashMap;
use std::ops::Range;

use ferrule_runtime::graph::{DType, Op};
use ferrule_runtime::schedule::Kernel;
use ferrule_runtime::tune::Choices;

use super::bind::Binder;
use super::recording::{Kernels, Step};
use crate::context::Fault;
use crate::driver::Region;
use crate::executable::Compiled;
use crate::shader::Launch;

/// The memory that a step touches, in the order of its operands.
type Touched = Vec<(Region, DType)>;

pub(super) fn bind_all<'a>(
    compiled: &Compiled,
    binder: &mut Binder<'a>,
    choices: &'a Choices,
) -> Result<Kernels, Fault> {
    let (schedule, mut steps, mut launches) = (&compiled.schedule, Vec::<Step>::new(), Vec::<Launch>::new());
    let mut firsts = HashMap::<Vec<usize>, (usize, Touched)>::new();
    for positions in schedule.steps() {
        let (kernels, start) = (&schedule.kernels[positions.clone()], launches.len());
        let (kind, own) =
            (positions.clone().map(|at| schedule.twin(at)).collect(), touched(compiled, binder, positions));
        let cost = match firsts.get(&kind).filter(|(_, theirs)| !reports_faults(&kernels[0]) && are_alike(theirs, &own))
        {
            Some((first, theirs)) => {
                let place = |region| theirs.iter().position(|(old, _)| *old == region).map_or(region, |i| own[i].0);
                for number in steps[*first].launches.clone() {
                    launches.push(launches[number].moved(place));
                }
                steps[*first].cost
            }
            None => {
                binder.lowering.chooser = choices.of(positions.start);
                launches.extend(binder.step(kernels, compiled.weights.packed(positions.start))?);
                firsts.insert(kind, (steps.len(), own));
                let add = |sum: (u64, u64), own: (u64, u64)| (sum.0.saturating_add(own.0), sum.1.saturating_add(own.1));
                kernels.iter().try_fold((0, 0), |sum, kernel| kernel.cost(binder.sizes).map(|own| add(sum, own)))?
            }
        };
        steps.push(Step { cost, launches: start..launches.len() });
    }
    let pipelines = compiled.context.pipelines.get(&launches, &compiled.cache)?;
    Ok(Kernels { steps, launches, pipelines, first_output: schedule.inputs.len() })
}

fn touched(compiled: &Compiled, binder: &Binder<'_>, positions: &Range<usize>) -> Touched {
    let packed = compiled.weights.packed(positions.start).map(|view| (view.region, view.dtype));
    let operands = compiled.schedule.kernels[positions.clone()].iter().flat_map(Kernel::touches).enumerate();
    let places = operands.filter_map(|(number, operand)| {
        packed.filter(|_| number == 1).or_else(|| Some((binder.regions[operand.buffer]?, operand.dtype)))
    });
    places.collect()
}

/// Each such kernel has a slot of its own to report in.
fn reports_faults(kernel: &Kernel) -> bool {
    matches!(kernel.op, Some(Op::Gather { .. } | Op::Scatter { .. }))
}

/// Whether each region of `first` has one counterpart in `second`, of the same size and type.
fn are_alike(first: &Touched, second: &Touched) -> bool {
    let pairs = || first.iter().zip(second);
    let has_one_counterpart = |(from, to)| pairs().all(|pair| pair.0 != from || pair.1 == to);
    first.len() == second.len()
        && pairs().all(|(a, b)| (a.0.len, a.1) == (b.0.len, b.1))
        && pairs().all(has_one_counterpart)
}
