//! A device's queues, and the order between them.

use ash::vk;
use parking_lot::Mutex;

use super::Device;
use crate::error::Result;

/// A second queue lets two ranks of a split work on one device at once.
pub(super) const MAX_QUEUES: usize = 2;

pub(super) struct Queue {
    /// With the number of submissions that have signalled the timeline.
    raw: Mutex<(vk::Queue, u64)>,
    timeline: vk::Semaphore,
}

/// The end of a submission that has been made, for which another queue can wait.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Event {
    queue: usize,
    value: u64,
}

/// One batch of commands for a queue.
pub(super) struct Batch<'a> {
    pub(super) queue: usize,
    pub(super) commands: &'a [vk::CommandBuffer],
    /// What must have ended before it starts. Barriers order the work of one queue, so only the others' events count.
    pub(super) after: &'a [Event],
    /// Null, or a fence that is not signalled.
    pub(super) fence: vk::Fence,
    pub(super) has_event: bool,
}

impl Queue {
    /// # Safety
    /// The device must have been created with this queue.
    pub(super) unsafe fn new(device: &ash::Device, family: u32, index: u32) -> Result<Self> {
        let mut kind = vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        // SAFETY: the caller vouches for the queue, and timeline semaphores are enabled.
        unsafe {
            let timeline = device.create_semaphore(&vk::SemaphoreCreateInfo::default().push_next(&mut kind), None)?;
            Ok(Self { raw: Mutex::new((device.get_device_queue(family, index), 0)), timeline })
        }
    }

    /// # Safety
    /// All its work must have ended, and it must not be used again.
    pub(super) unsafe fn destroy(&self, device: &ash::Device) {
        // SAFETY: the caller vouches that no submission names the semaphore.
        unsafe { device.destroy_semaphore(self.timeline, None) };
    }
}

impl Device {
    /// The queue of a lane. Lanes take turns if there are too few.
    pub(crate) fn queue_of_lane(&self, lane: usize) -> usize {
        lane % self.raw.queues.len()
    }

    /// Waits for all submitted work, after something has failed.
    pub(crate) fn wait(&self) {
        for queue in &self.raw.queues {
            // SAFETY: the lock guards the queue. The call fails only if the device is lost, and then nothing runs.
            let _ = unsafe { self.raw.queue_wait_idle(queue.raw.lock().0) };
        }
    }

    /// Gives the batch's event, if it is to have one. If this fails, all earlier work has ended.
    ///
    /// # Safety
    /// As for [`Fence::run`](super::Fence::run).
    pub(super) unsafe fn submit(&self, batch: Batch<'_>) -> Result<Option<Event>> {
        self.check().inspect_err(|_| self.wait())?;
        let queues = &self.raw.queues;
        let mut waits = Vec::new();
        let mut wait_values = Vec::new();
        for other in (0..queues.len()).filter(|&other| other != batch.queue) {
            if let Some(latest) = batch.after.iter().filter(|event| event.queue == other).map(|event| event.value).max()
            {
                waits.push(queues[other].timeline);
                wait_values.push(latest);
            }
        }
        let stages = [vk::PipelineStageFlags::ALL_COMMANDS; MAX_QUEUES];
        let queue = &queues[batch.queue];
        let mut guard = queue.raw.lock();
        let (raw, signalled) = &mut *guard;
        let signal_count = usize::from(batch.has_event && queues.len() > 1);
        let signals = [queue.timeline];
        let signal_values = [*signalled + 1];
        let mut values = vk::TimelineSemaphoreSubmitInfo::default()
            .wait_semaphore_values(&wait_values)
            .signal_semaphore_values(&signal_values[..signal_count]);
        let info = vk::SubmitInfo::default()
            .command_buffers(batch.commands)
            .wait_semaphores(&waits)
            .wait_dst_stage_mask(&stages[..waits.len()])
            .signal_semaphores(&signals[..signal_count])
            .push_next(&mut values);
        // SAFETY: the caller vouches for the commands and the fence, and the lock guards the queue. Each wait is for a signal
        // that has been submitted already.
        if let Err(code) = unsafe { self.raw.queue_submit(*raw, &[info], batch.fence) } {
            drop(guard);
            return Err(self.failure(code));
        }
        *signalled += signal_count as u64;
        Ok((signal_count > 0).then_some(Event { queue: batch.queue, value: *signalled }))
    }
}
