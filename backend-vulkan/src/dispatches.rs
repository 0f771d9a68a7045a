//! Launches made ready to record: compiled, given their arguments, and sorted into waves.
//!
//! A barrier costs ten times as much as a dispatch, and leaves the device idle while the last workgroups finish. So
//! each launch goes into the earliest wave that follows all it conflicts with, and barriers stand only between waves.

use std::ops::Range;
use std::sync::Arc;

use crate::driver::{ArgumentBuffer, Buffer, Device, Location, MAX_ARGUMENT_BYTES, Pipeline, Recorder, Region};
use crate::error::Result;
use crate::shader::{Launch, grid};

/// A launch is compared with this many before it, and follows all that are older. That keeps long plans quick to make.
const WINDOW: usize = 256;

enum ArgumentBlock {
    Pushed(Vec<u8>),
    /// At this offset of the argument buffer.
    Buffered(u32),
}

struct Dispatch {
    pipeline: Arc<Pipeline>,
    block: ArgumentBlock,
    workgroups: usize,
    wave: usize,
}

pub(crate) struct Dispatches {
    dispatches: Vec<Dispatch>,
    arguments: Option<BufferedArguments>,
}

/// The blocks that are not pushed.
struct BufferedArguments {
    buffer: ArgumentBuffer,
    /// The host's copy, and whether the device's differs from it.
    staging: Buffer,
    is_stale: bool,
    /// The offset of each address of a port, with the port's number.
    ports: Vec<(usize, usize)>,
}

impl Dispatches {
    pub(crate) fn new(
        device: &Arc<Device>,
        launches: &[Launch],
        pipelines: impl Iterator<Item = Arc<Pipeline>>,
    ) -> Result<Self> {
        let limits = &device.adapter.limits;
        let mut buffered = Vec::new();
        let mut ports = Vec::new();
        let mut dispatches = Vec::with_capacity(launches.len());
        for ((launch, pipeline), wave) in launches.iter().zip(pipelines).zip(waves(launches)) {
            let block = if launch.is_pushed(limits) {
                ArgumentBlock::Pushed(launch.block())
            } else {
                let offset = buffered.len().next_multiple_of(limits.uniform_alignment);
                buffered.resize(offset, 0);
                buffered.extend(launch.block());
                ports.extend(launch.ports().map(|(at, port)| (offset + at, port)));
                ArgumentBlock::Buffered(offset as u32)
            };
            dispatches.push(Dispatch { pipeline, block, workgroups: launch.workgroups, wave });
        }
        if buffered.is_empty() {
            return Ok(Self { dispatches, arguments: None });
        }
        let mut staging = Buffer::pooled(device, buffered.len(), Location::Host)?;
        staging.bytes_mut().copy_from_slice(&buffered);
        let buffer = Buffer::new(device, buffered.len() + MAX_ARGUMENT_BYTES, Location::Device)?;
        let arguments =
            BufferedArguments { buffer: ArgumentBuffer::new(device, buffer)?, staging, is_stale: true, ports };
        Ok(Self { dispatches, arguments: Some(arguments) })
    }

    pub(crate) fn argument_bytes(&self) -> usize {
        self.arguments.as_ref().map_or(0, |arguments| arguments.buffer.contents.capacity())
    }

    pub(crate) fn workgroups(&self, launch: usize) -> usize {
        self.dispatches[launch].workgroups
    }

    /// Gives an adjustable launch the scalars of `new`, which is otherwise the same.
    pub(crate) fn adjust(&mut self, launch: usize, new: &Launch) {
        let (ArgumentBlock::Buffered(offset), Some(arguments)) = (&self.dispatches[launch].block, &mut self.arguments)
        else {
            unreachable!("an adjustable launch has its arguments in the buffer")
        };
        let (start, words) = new.words();
        arguments.staging.bytes_mut()[*offset as usize + start..][..words.len()].copy_from_slice(words);
        arguments.is_stale = true;
    }

    /// Says where each port is in the next run.
    pub(crate) fn point_at(&mut self, regions: &[Region]) {
        let Some(BufferedArguments { staging, is_stale, ports, .. }) = &mut self.arguments else { return };
        let bytes = staging.bytes_mut();
        for &(at, port) in &*ports {
            let slot = &mut bytes[at..at + size_of::<u64>()];
            let address = regions[port].address.to_ne_bytes();
            *is_stale |= *slot != address;
            slot.copy_from_slice(&address);
        }
    }

    /// The source and the target of a copy that must come before the next run.
    pub(crate) fn arguments_to_copy(&self) -> Option<[&Buffer; 2]> {
        let arguments = self.arguments.as_ref().filter(|arguments| arguments.is_stale)?;
        Some([&arguments.staging, &arguments.buffer.contents])
    }

    /// Records that copy, for launches that need no other.
    pub(crate) fn record_arguments(&self, recorder: &mut Recorder<'_>) {
        recorder.copy_all(self.arguments_to_copy());
        recorder.full_barrier();
    }

    pub(crate) fn arguments_are_copied(&mut self) {
        if let Some(arguments) = &mut self.arguments {
            arguments.is_stale = false;
        }
    }

    /// Records some of the launches, with barriers between their waves but none before or after.
    pub(crate) fn record(&self, recorder: &mut Recorder<'_>, launches: Range<usize>) {
        let mut sorted: Vec<&Dispatch> = self.dispatches[launches].iter().collect();
        sorted.sort_by_key(|dispatch| dispatch.wave);
        for (i, dispatch) in sorted.iter().enumerate() {
            if i > 0 && sorted[i - 1].wave != dispatch.wave {
                recorder.kernel_barrier();
            }
            let [columns, rows] = grid(dispatch.workgroups, 1);
            self.dispatch(recorder, dispatch, columns, 0..rows);
        }
    }

    /// Records one row of a launch's grid.
    pub(crate) fn record_row(&self, recorder: &mut Recorder<'_>, launch: usize, columns: u32, row: u32) {
        self.dispatch(recorder, &self.dispatches[launch], columns, row..row + 1);
    }

    fn dispatch(&self, recorder: &mut Recorder<'_>, dispatch: &Dispatch, columns: u32, rows: Range<u32>) {
        match &dispatch.block {
            ArgumentBlock::Pushed(bytes) => recorder.push_arguments(bytes),
            ArgumentBlock::Buffered(offset) => {
                recorder.bind_arguments(&self.arguments.as_ref().expect("a block is buffered").buffer, *offset);
            }
        }
        recorder.dispatch(&dispatch.pipeline, columns, rows);
    }
}

fn waves(launches: &[Launch]) -> Vec<usize> {
    let mut waves = Vec::<usize>::with_capacity(launches.len());
    let mut earliest = 0;
    for (number, launch) in launches.iter().enumerate() {
        if number > WINDOW {
            earliest = earliest.max(waves[number - WINDOW - 1] + 1);
        }
        let mut wave = earliest;
        for (earlier, &earlier_wave) in launches.iter().zip(&waves).rev().take(WINDOW) {
            if earlier_wave >= wave && launch.conflicts_with(earlier) {
                wave = earlier_wave + 1;
            }
        }
        waves.push(wave);
    }
    waves
}
