//! What a device does not report, and is asked by running a small kernel when a graph first needs to know.

#![allow(unsafe_code, reason = "submits commands")]

use std::sync::{Arc, OnceLock};

use ferrule_runtime::Options;
use ferrule_runtime::graph::DType;
use ferrule_runtime::tensor_core::Layout;

use crate::access::{Memory, View};
use crate::dispatches::Dispatches;
use crate::driver::{Buffer, Commands, Device, Fence, Fragment, Limits, Location};
use crate::error::{Error, Result};
use crate::kernels::coopmat::layout::{FragmentLayout, Layouts};
use crate::kernels::coopmat::probe::{LayoutProbe, MAX_ELEMENTS, PROBED, sides};
use crate::rates::Rates;
use crate::shader::{Launch, Pipelines};

#[derive(Default)]
pub(crate) struct Probes {
    /// For operands of `f16`, and of `bf16`.
    layouts: [OnceLock<Option<Layouts>>; 2],
    limits: OnceLock<Limits>,
}

impl Probes {
    /// Measures the device's rates, unless they are known. Those of a software driver would only show the host's load.
    pub(crate) fn find_limits(&self, device: &Arc<Device>, options: &Options) -> Result<()> {
        let adapter = &device.adapter;
        if self.limits.get().is_none() && !adapter.limits.software && adapter.timestamp_bits > 0 {
            let limits = match Rates::of(device, options) {
                Ok(rates) => rates.applied_to(adapter.limits),
                // Timestamps that do not work cost only speed.
                Err(Error::Driver(reason)) => {
                    log::debug!("the device's rates are guessed: {reason}");
                    adapter.limits
                }
                Err(error) => return Err(error),
            };
            self.limits.get_or_init(|| limits);
        }
        Ok(())
    }

    /// The limits of `device`, with the rates that have been measured.
    pub(crate) fn limits<'a>(&'a self, device: &'a Device) -> &'a Limits {
        self.limits.get().unwrap_or(&device.adapter.limits)
    }

    /// Finds the layouts of a fragment, unless they are known.
    pub(crate) fn find_layouts(&self, device: &Arc<Device>, fragment: Fragment, options: &Options) -> Result<()> {
        if self.slot(fragment).get().is_none() {
            let layouts =
                if device.adapter.features.fragment_layouts { layouts(device, fragment, options)? } else { None };
            log::debug!("the fragments of {} have {layouts:?}", fragment.operands);
            self.slot(fragment).get_or_init(|| layouts);
        }
        Ok(())
    }

    /// Takes these in place of what a driver that runs nothing would answer.
    #[cfg(test)]
    pub(crate) fn assume_layouts(&self, fragment: Fragment, layouts: Option<Layouts>) {
        self.slot(fragment).get_or_init(|| layouts);
    }

    /// Those that have been found, if kernels can use them.
    pub(crate) fn layouts(&self, fragment: Fragment) -> Option<Layouts> {
        *self.slot(fragment).get()?
    }

    fn slot(&self, fragment: Fragment) -> &OnceLock<Option<Layouts>> {
        &self.layouts[usize::from(fragment.operands == DType::BF16)]
    }
}

fn layouts(device: &Arc<Device>, fragment: Fragment, options: &Options) -> Result<Option<Layouts>> {
    let len = PROBED.len() * MAX_ELEMENTS;
    let buffer = Buffer::new(device, len * size_of::<f32>(), Location::Host)?;
    let view = View { region: buffer.region(), dtype: DType::F32, layout: Layout::dense(&[len]) };
    let launch = Launch::new(LayoutProbe { places: Memory::writing(&view, 1), stride: MAX_ELEMENTS, fragment }, 1);
    let pipelines = Pipelines::new(device.clone()).get(&[&launch], options)?;
    let dispatches = Dispatches::new(device, &[launch], pipelines.into_iter())?;
    let mut commands = Commands::new(device)?;
    commands.record(|recorder| {
        dispatches.record_arguments(recorder);
        dispatches.record(recorder, 0..1);
        recorder.host_barrier();
    })?;
    // SAFETY: the dispatches and the buffer are alive, and the kernel keeps within that buffer.
    unsafe { Fence::new(device)?.run([&commands]) }?;

    let places: Vec<f32> = bytemuck::pod_collect_to_vec(buffer.bytes());
    let [left, sums] = std::array::from_fn(|number| {
        let (rows, columns) = sides(PROBED[number], fragment);
        let own = places[number * MAX_ELEMENTS..][..rows * columns].iter().map(|&place| place as usize);
        FragmentLayout::new(&own.collect::<Vec<_>>(), fragment.subgroup, columns)
    });
    Ok(left.zip(sums).map(|(left, sums)| Layouts { left, sums }))
}
