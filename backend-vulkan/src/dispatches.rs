//! Launches made ready to record: compiled, given their arguments, and sorted into waves.
//!
//! A barrier costs ten times as much as a dispatch, and leaves the device idle while the last workgroups finish. So
//! each launch goes into the earliest wave that follows all it conflicts with, and barriers stand only between waves.

use std::ops::Range;
use std::sync::Arc;

use crate::driver::{ArgumentBuffer, Buffer, Device, Location, MAX_ARGUMENT_BYTES, Pipeline, Recorder, Region};
use crate::error::Result;
use crate::shader::Launch;

enum Block {
    Pushed(Vec<u8>),
    /// At this offset of the argument buffer.
    Buffered(u32),
}

struct Dispatch {
    pipeline: Arc<Pipeline>,
    block: Block,
    grid: [u32; 2],
    wave: usize,
}

pub(crate) struct Dispatches {
    dispatches: Vec<Dispatch>,
    arguments: Option<Arguments>,
}

/// The blocks that are not pushed.
struct Arguments {
    buffer: ArgumentBuffer,
    /// The host's copy, and whether the device's differs from it.
    staging: Buffer,
    is_stale: bool,
    /// Each place that has the address of a port, with the number of that.
    ports: Vec<(usize, usize)>,
}

impl Dispatches {
    pub(crate) fn new(device: &Arc<Device>, launches: &[Launch], pipelines: &[Arc<Pipeline>]) -> Result<Self> {
        let (limits, mut buffered, mut ports) = (&device.adapter.limits, Vec::new(), Vec::new());
        let mut place = |launch: &Launch| {
            if launch.is_pushed(limits) {
                return Block::Pushed(launch.block());
            }
            let offset = buffered.len().next_multiple_of(limits.uniform_alignment);
            buffered.resize(offset, 0);
            buffered.extend(launch.block());
            ports.extend(launch.ports().map(|(at, port)| (offset + at, port)));
            Block::Buffered(offset as u32)
        };
        let compiled = launches.iter().zip(pipelines.iter().cloned()).zip(waves(launches));
        let dispatches = compiled
            .map(|((launch, pipeline), wave)| Dispatch { pipeline, block: place(launch), grid: launch.grid(), wave })
            .collect();
        if buffered.is_empty() {
            return Ok(Self { dispatches, arguments: None });
        }
        let mut staging = Buffer::recycled(device, buffered.len(), Location::Host)?;
        staging.bytes_mut().copy_from_slice(&buffered);
        let buffer = Buffer::recycled(device, buffered.len() + MAX_ARGUMENT_BYTES, Location::Device)?;
        let arguments = Arguments { buffer: ArgumentBuffer::new(device, buffer)?, staging, is_stale: true, ports };
        Ok(Self { dispatches, arguments: Some(arguments) })
    }

    /// Says where each port is in the next run.
    pub(crate) fn point_at(&mut self, regions: &[Region]) {
        let Some(Arguments { staging, is_stale, ports, .. }) = &mut self.arguments else { return };
        let bytes = staging.bytes_mut();
        for &(at, port) in &*ports {
            let (slot, address) = (&mut bytes[at..at + size_of::<u64>()], regions[port].address.to_ne_bytes());
            *is_stale |= *slot != address;
            slot.copy_from_slice(&address);
        }
    }

    /// Both ends of a copy that must come before the next run.
    pub(crate) fn arguments_to_copy(&self) -> Option<[&Buffer; 2]> {
        let arguments = self.arguments.as_ref().filter(|arguments| arguments.is_stale)?;
        Some([&arguments.staging, &arguments.buffer.contents])
    }

    pub(crate) fn arguments_are_copied(&mut self) {
        self.arguments.iter_mut().for_each(|arguments| arguments.is_stale = false);
    }

    /// Records some of the launches, with barriers between their waves but none before or after.
    pub(crate) fn record(&self, recorder: &mut Recorder<'_>, launches: Range<usize>) {
        let mut sorted: Vec<&Dispatch> = self.dispatches[launches].iter().collect();
        sorted.sort_by_key(|dispatch| dispatch.wave);
        for (i, dispatch) in sorted.iter().enumerate() {
            if i > 0 && sorted[i - 1].wave != dispatch.wave {
                recorder.kernel_barrier();
            }
            match &dispatch.block {
                Block::Pushed(bytes) => recorder.push_arguments(bytes),
                Block::Buffered(offset) => {
                    recorder.bind_arguments(&self.arguments.as_ref().expect("a block is buffered").buffer, *offset);
                }
            }
            recorder.dispatch(&dispatch.pipeline, dispatch.grid);
        }
    }
}

fn waves(launches: &[Launch]) -> Vec<usize> {
    let mut waves: Vec<usize> = Vec::with_capacity(launches.len());
    for launch in launches {
        let later = |wave: usize, (earlier, &its): (&Launch, &usize)| {
            if its >= wave && launch.conflicts_with(earlier) { its + 1 } else { wave }
        };
        waves.push(launches.iter().zip(&waves).rev().fold(0, later));
    }
    waves
}
