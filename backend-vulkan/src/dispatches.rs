//! Launches made ready to record: compiled, given their arguments, and sorted into waves.
//!
//! A barrier costs ten times as much as a dispatch, and leaves the device idle while the last workgroups finish. So
//! each launch goes into the earliest wave that follows all it conflicts with, and barriers stand only between waves.

use std::ops::Range;
use std::sync::Arc;

use crate::driver::{ArgumentBuffer, Device, MAX_ARGUMENT_BYTES, Pipeline, Recorder};
use crate::error::Result;
use crate::shader::Launch;
use crate::transfer::Transfer;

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
    arguments: Option<ArgumentBuffer>,
}

impl Dispatches {
    pub(crate) fn new(device: &Arc<Device>, launches: &[Launch], pipelines: Vec<Arc<Pipeline>>) -> Result<Self> {
        let limits = &device.adapter.limits;
        let mut buffered = Vec::new();
        let mut place = |block: Vec<u8>| {
            if block.len() <= limits.push_constant_bytes {
                return Block::Pushed(block);
            }
            let offset = buffered.len().next_multiple_of(limits.uniform_alignment);
            buffered.resize(offset, 0);
            buffered.extend(block);
            Block::Buffered(offset as u32)
        };
        let compiled = launches.iter().zip(pipelines).zip(waves(launches));
        let dispatches = compiled
            .map(|((launch, pipeline), wave)| Dispatch {
                pipeline,
                block: place(launch.block()),
                grid: launch.grid(),
                wave,
            })
            .collect();
        if buffered.is_empty() {
            return Ok(Self { dispatches, arguments: None });
        }
        buffered.resize(buffered.len() + MAX_ARGUMENT_BYTES, 0);
        let arguments = ArgumentBuffer::new(device, Transfer::sized(device, buffered.len())?.upload(&buffered)?)?;
        Ok(Self { dispatches, arguments: Some(arguments) })
    }

    pub(crate) fn len(&self) -> usize {
        self.dispatches.len()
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
                    recorder.bind_arguments(self.arguments.as_ref().expect("a block is buffered"), *offset);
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
