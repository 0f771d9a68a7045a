//! Faults that kernels report straight into host memory: indices out of range, and loops that the driver ended early.

use std::sync::Arc;

use ferrule_runtime::graph::DType;

use super::templates::StepTemplates;
use crate::driver::{Buffer, Device, Location, Region};
use crate::error::Result;
use crate::executable::CompiledGraph;

const SLOT_BYTES: usize = 8;

/// Two slots for each step. One holds zero or an index out of range, and the other whether the loop limit was reached.
pub(super) struct FaultReports(Buffer);

impl FaultReports {
    pub(super) fn new(device: &Arc<Device>, steps: usize) -> Result<Self> {
        let mut slots = Buffer::pooled(device, 2 * steps * SLOT_BYTES, Location::Host)?;
        slots.bytes_mut().fill(0);
        Ok(Self(slots))
    }

    pub(super) fn index(&self, step: usize) -> Region {
        self.0.region().part(2 * step * SLOT_BYTES, SLOT_BYTES)
    }

    pub(super) fn loop_limit(&self, step: usize) -> Region {
        self.0.region().part((2 * step + 1) * SLOT_BYTES, SLOT_BYTES)
    }

    /// Reports the first fault since the last check, and forgets them all.
    pub(super) fn check(&mut self, compiled: &CompiledGraph, templates: &StepTemplates) -> ferrule_runtime::Result<()> {
        let slots = self.0.bytes().as_chunks::<SLOT_BYTES>().0;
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
