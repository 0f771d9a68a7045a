//! Faults that kernels report straight into host memory: indices out of range, loops that the driver ended early, and
//! values that were too large for `f16`.

use std::sync::Arc;

use ferrule_runtime::DeviceTensor;
use ferrule_runtime::graph::DType;

use super::templates::StepTemplates;
use crate::driver::{Buffer, Device, Location, Region};
use crate::error::Result;
use crate::executable::CompiledGraph;
use crate::tensor::GpuTensor;

const SLOT_BYTES: usize = 8;

/// Two slots for each step. One holds zero or an index out of range, and the other whether the loop limit was reached.
/// After all those, a third for each step says whether it has met an overflow.
pub(super) struct FaultReports(Buffer);

impl FaultReports {
    pub(super) fn new(device: &Arc<Device>, steps: usize) -> Result<Self> {
        let mut slots = Buffer::pooled(device, 3 * steps * SLOT_BYTES, Location::Host)?;
        slots.bytes_mut().fill(0);
        Ok(Self(slots))
    }

    pub(super) fn index(&self, step: usize) -> Region {
        self.0.region().part(2 * step * SLOT_BYTES, SLOT_BYTES)
    }

    pub(super) fn loop_limit(&self, step: usize) -> Region {
        self.0.region().part((2 * step + 1) * SLOT_BYTES, SLOT_BYTES)
    }

    pub(super) fn overflow(&self, step: usize) -> Region {
        self.0.region().part(self.overflows_at() + step * SLOT_BYTES, SLOT_BYTES)
    }

    fn overflows_at(&self) -> usize {
        self.0.len() / 3 * 2
    }

    /// Reports the first overflow since the last check, if one of a run's `results` has a NaN. Otherwise it did no harm.
    pub(super) fn check_overflows(
        &mut self,
        compiled: &CompiledGraph,
        results: impl Iterator<Item = GpuTensor>,
    ) -> ferrule_runtime::Result<()> {
        let start = self.overflows_at();
        let slots = &mut self.0.bytes_mut()[start..];
        let Some(step) = slots.as_chunks::<SLOT_BYTES>().0.iter().position(|slot| *slot != [0; SLOT_BYTES]) else {
            return Ok(());
        };
        slots.fill(0);
        let is_state = |output: usize| {
            compiled.schedule.updates.iter().flat_map(|updates| &updates.ports).any(|&(_, own)| own == output)
        };
        for (_, result) in results.enumerate().filter(|(output, result)| result.dtype.is_float() && !is_state(*output))
        {
            if result.download()?.scalars().any(|value| value.to_f64().is_nan()) {
                let message = "a value above 65,504 became infinite as it was rounded to f16, and made a result NaN; \
                               use the precision bf16 or f32";
                return Err(ferrule_runtime::Error::invalid(&compiled.infos[step].origins[0], message));
            }
        }
        Ok(())
    }

    /// Reports the first other fault since the last check, and forgets them all.
    pub(super) fn check(&mut self, compiled: &CompiledGraph, templates: &StepTemplates) -> ferrule_runtime::Result<()> {
        let slots = self.0.bytes()[..self.overflows_at()].as_chunks::<SLOT_BYTES>().0;
        let Some(at) = slots.iter().position(|slot| *slot != [0; SLOT_BYTES]) else { return Ok(()) };
        let step = at / 2;
        let slot = slots[at];
        self.0.bytes_mut().fill(0);
        let is_index_fault = at % 2 == 0;
        let lookup = if is_index_fault { templates.0[compiled.steps[step].template].lookup } else { None };
        let message = match lookup {
            Some((DType::I32, size)) => out_of_range(bytemuck::pod_read_unaligned::<i32>(&slot[..4]).into(), size),
            Some((_, size)) => out_of_range(i64::from_ne_bytes(slot), size),
            None => "one thread needs more than the 65,535 loop iterations that this software driver allows".into(),
        };
        Err(ferrule_runtime::Error::invalid(&compiled.infos[step].origins[0], message))
    }
}

fn out_of_range(index: i64, size: usize) -> String {
    format!("index {index} is out of range for a size of {size}")
}
