//! Recording commands, running them, and timing them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ash::vk::{self, AccessFlags as Access, PipelineStageFlags as Stage};

use super::device::MAX_IDLE_POOLS;
use super::queue::Batch;
use super::{ArgumentBuffer, Buffer, Device, Event, Pipeline};
use crate::error::{Error, Result};

/// How long to poll a fence before sleeping on it. Waking costs some tens of microseconds, which
/// only a short run notices.
const SPIN: Duration = Duration::from_millis(3);

/// A command buffer with a pool of its own, so that threads record without a lock.
pub(crate) struct Commands {
    device: Arc<Device>,
    pool: vk::CommandPool,
    raw: vk::CommandBuffer,
}

impl Commands {
    pub(crate) fn new(device: &Arc<Device>) -> Result<Self> {
        if let Some((pool, raw)) = device.idle_command_pools.lock().pop() {
            return Ok(Self { device: device.clone(), pool, raw });
        }
        let family = device.adapter.queue_family;
        let info = vk::CommandPoolCreateInfo::default().queue_family_index(family);
        // SAFETY: the family is that of the device's queue, and `drop` destroys the pool.
        let pool = unsafe { device.raw.create_command_pool(&info, None) }?;
        let mut commands = Self { device: device.clone(), pool, raw: vk::CommandBuffer::null() };
        let info = vk::CommandBufferAllocateInfo::default().command_pool(pool);
        // SAFETY: nobody else has the pool.
        commands.raw = unsafe { device.raw.allocate_command_buffers(&info.command_buffer_count(1)) }?[0];
        Ok(commands)
    }

    /// Replaces the commands by those that `write` gives.
    pub(crate) fn record(&mut self, write: impl FnOnce(&mut Recorder<'_>)) -> Result<()> {
        let api = &self.device.raw;
        // SAFETY: `&mut self` excludes other users of the pool, and no submission is pending.
        unsafe {
            api.reset_command_pool(self.pool, vk::CommandPoolResetFlags::empty())?;
            api.begin_command_buffer(self.raw, &vk::CommandBufferBeginInfo::default())?;
            write(&mut Recorder { device: &self.device, raw: self.raw });
            Ok(api.end_command_buffer(self.raw)?)
        }
    }
}

impl Drop for Commands {
    fn drop(&mut self) {
        let mut idle = self.device.idle_command_pools.lock();
        if idle.len() < MAX_IDLE_POOLS && self.raw != vk::CommandBuffer::null() {
            return idle.push((self.pool, self.raw));
        }
        // SAFETY: submissions end before `Fence::run` returns, so the device is not using it.
        unsafe { self.device.raw.destroy_command_pool(self.pool, None) };
    }
}

/// A command buffer that is being recorded.
pub(crate) struct Recorder<'a> {
    device: &'a Device,
    raw: vk::CommandBuffer,
}

impl Recorder<'_> {
    /// Copies `len` bytes between two places, each a buffer and an offset.
    pub(crate) fn copy(&mut self, from: (&Buffer, usize), to: (&Buffer, usize), len: usize) {
        assert!(from.1 + len <= from.0.len() && to.1 + len <= to.0.len());
        let src_offset = from.1 as u64;
        let dst_offset = to.1 as u64;
        let size = len as u64;
        if size > 0 {
            let region = [vk::BufferCopy { src_offset, dst_offset, size }];
            // SAFETY: recording is under way, and the region lies in both buffers.
            unsafe { self.device.raw.cmd_copy_buffer(self.raw, from.0.raw(), to.0.raw(), &region) };
        }
    }

    /// Makes each `[from, to]` copy, of as many bytes as the shorter buffer has, after all earlier work.
    pub(crate) fn copy_all<'a>(&mut self, copies: impl IntoIterator<Item = [&'a Buffer; 2]>) {
        self.full_barrier();
        for [from, to] in copies {
            self.copy((from, 0), (to, 0), from.len().min(to.len()));
        }
    }

    /// Fills a whole buffer with zeros.
    pub(crate) fn clear(&mut self, buffer: &Buffer) {
        // SAFETY: recording is under way, and every buffer may be the target of a transfer.
        unsafe { self.device.raw.cmd_fill_buffer(self.raw, buffer.raw(), 0, vk::WHOLE_SIZE, 0) };
    }

    /// Gives the next dispatch its arguments as push constants.
    pub(crate) fn push_arguments(&mut self, bytes: &[u8]) {
        assert!(bytes.len() <= self.device.adapter.limits.push_constant_bytes);
        let api = &self.device.raw;
        let stage = vk::ShaderStageFlags::COMPUTE;
        // SAFETY: recording is under way, and the bytes fit the layout's range.
        unsafe { api.cmd_push_constants(self.raw, api.pipeline_layout, stage, 0, bytes) };
    }

    /// Gives the next dispatch the block of arguments at `offset`.
    pub(crate) fn bind_arguments(&mut self, buffer: &ArgumentBuffer, offset: u32) {
        let api = &self.device.raw;
        let point = vk::PipelineBindPoint::COMPUTE;
        let layout = api.pipeline_layout;
        let sets = [buffer.set];
        // SAFETY: recording is under way, and the set was made for this layout.
        unsafe { api.cmd_bind_descriptor_sets(self.raw, point, layout, 0, &sets, &[offset]) };
    }

    /// Runs some `rows` of a grid of workgroups.
    pub(crate) fn dispatch(&mut self, pipeline: &Pipeline, columns: u32, rows: std::ops::Range<u32>) {
        let api = &self.device.raw;
        // SAFETY: recording is under way, and the pipeline belongs to this device and allows a base.
        unsafe {
            api.cmd_bind_pipeline(self.raw, vk::PipelineBindPoint::COMPUTE, pipeline.raw);
            api.cmd_dispatch_base(self.raw, 0, rows.start, 0, columns, rows.len() as u32, 1);
        }
    }

    /// Later kernels wait for earlier ones, and see what they wrote.
    pub(crate) fn kernel_barrier(&mut self) {
        let stage = Stage::COMPUTE_SHADER;
        let access = Access::SHADER_READ | Access::SHADER_WRITE;
        self.barrier((stage, Access::SHADER_WRITE), (stage, access));
    }

    /// Later kernels and copies wait for all earlier ones, those of other submissions included.
    pub(crate) fn full_barrier(&mut self) {
        let stages = Stage::COMPUTE_SHADER | Stage::TRANSFER;
        let writes = Access::SHADER_WRITE | Access::TRANSFER_WRITE;
        let reads = Access::SHADER_READ | Access::UNIFORM_READ | Access::TRANSFER_READ;
        self.barrier((stages, writes), (stages, reads | writes));
    }

    /// The host sees what was written so far, once the fence has signalled.
    pub(crate) fn host_barrier(&mut self) {
        let stages = Stage::COMPUTE_SHADER | Stage::TRANSFER;
        let writes = Access::SHADER_WRITE | Access::TRANSFER_WRITE;
        self.barrier((stages, writes), (Stage::HOST, Access::HOST_READ));
    }

    fn barrier(&mut self, before: (Stage, Access), after: (Stage, Access)) {
        let all = [vk::MemoryBarrier::default().src_access_mask(before.1).dst_access_mask(after.1)];
        let api = &self.device.raw;
        let flags = vk::DependencyFlags::empty();
        // SAFETY: recording is under way, and each access belongs to its stages.
        unsafe { api.cmd_pipeline_barrier(self.raw, before.0, after.0, flags, &all, &[], &[]) };
    }

    /// Notes in slot `index` when all earlier commands have finished.
    pub(crate) fn timestamp(&mut self, timestamps: &Timestamps, index: usize) {
        assert!(index < timestamps.count);
        let api = &self.device.raw;
        let index = index as u32;
        // SAFETY: recording is under way, and the slot exists and is reset before it is written.
        unsafe {
            if index == 0 {
                api.cmd_reset_query_pool(self.raw, timestamps.raw, 0, timestamps.count as u32);
            }
            api.cmd_write_timestamp(self.raw, Stage::BOTTOM_OF_PIPE, timestamps.raw, index);
        }
    }
}

/// Runs commands to their end, on one queue.
pub(crate) struct Fence {
    device: Arc<Device>,
    queue: usize,
    /// What the next submission waits for.
    after: Vec<Event>,
    raw: vk::Fence,
}

impl Fence {
    /// A fence for the first queue.
    pub(crate) fn new(device: &Arc<Device>) -> Result<Self> {
        Self::on_queue(device, 0)
    }

    pub(crate) fn on_queue(device: &Arc<Device>, queue: usize) -> Result<Self> {
        // SAFETY: the default is a valid description, and `drop` destroys the fence.
        let raw = unsafe { device.raw.create_fence(&vk::FenceCreateInfo::default(), None) }?;
        Ok(Self { device: device.clone(), queue, after: Vec::new(), raw })
    }

    /// Has the next submission wait until `buffer` is written, if another queue does that.
    pub(crate) fn after_writes_to(&mut self, buffer: &Buffer) {
        self.after.extend(buffer.written_by());
    }

    /// Submits `commands` together, without the fence.
    ///
    /// # Safety
    /// As for [`run`](Self::run), until the fence has been waited for after a later submission.
    pub(crate) unsafe fn submit<'a>(&mut self, commands: impl IntoIterator<Item = &'a Commands>) -> Result<()> {
        // SAFETY: the caller vouches for the commands.
        unsafe { self.submit_with(commands, vk::Fence::null(), false) }.map(drop)
    }

    /// # Safety
    /// As for [`run`](Self::run). `fence` is null, or is not signalled.
    unsafe fn submit_with<'a>(
        &mut self,
        commands: impl IntoIterator<Item = &'a Commands>,
        fence: vk::Fence,
        has_event: bool,
    ) -> Result<Option<Event>> {
        let commands: Vec<_> = commands.into_iter().map(|commands| commands.raw).collect();
        let batch = Batch { queue: self.queue, commands: &commands, after: &self.after, fence, has_event };
        // SAFETY: the caller vouches for the commands and the fence.
        let event = unsafe { self.device.submit(batch) };
        self.after.clear();
        event
    }

    /// Submits `commands` together and waits for them.
    ///
    /// # Safety
    /// Each must be recorded, and not running on another thread. Everything that they name, by
    /// handle or by address, must be alive, and their kernels must stay within it. Nothing may
    /// borrow the host memory that they write.
    pub(crate) unsafe fn run<'a>(&mut self, commands: impl IntoIterator<Item = &'a Commands>) -> Result<()> {
        // SAFETY: the caller vouches for the commands, until the wait has returned.
        unsafe { self.start(commands, false) }?;
        self.wait()
    }

    /// Submits `commands` together. With `has_event`, it gives what other queues can wait for.
    ///
    /// # Safety
    /// As for [`run`](Self::run), until [`wait`](Self::wait) has returned, which must be the fence's next use.
    pub(crate) unsafe fn start<'a>(
        &mut self,
        commands: impl IntoIterator<Item = &'a Commands>,
        has_event: bool,
    ) -> Result<Option<Event>> {
        // SAFETY: the caller vouches for the commands, and `&mut self` guards the fence.
        unsafe {
            self.device.raw.reset_fences(&[self.raw]).map_err(|code| self.device.failure(code))?;
            self.submit_with(commands, self.raw, has_event)
        }
    }

    /// Whether the commands that were started have ended, or failed.
    pub(crate) fn is_done(&self) -> bool {
        // SAFETY: the fence is alive, and reading its status needs no lock.
        unsafe { self.device.raw.get_fence_status(self.raw) }.unwrap_or(true)
    }

    /// Waits for the commands that were started.
    pub(crate) fn wait(&mut self) -> Result<()> {
        let api = &self.device.raw;
        let failure = |code| self.device.failure(code);
        let spin = if self.device.adapter.limits.software { Duration::ZERO } else { SPIN };
        let start = Instant::now();
        // SAFETY: the fence is alive, and `&mut self` guards it.
        unsafe {
            while start.elapsed() < spin && !api.get_fence_status(self.raw).map_err(failure)? {
                std::hint::spin_loop();
            }
            api.wait_for_fences(&[self.raw], true, u64::MAX).map_err(failure)?;
            // A wait may succeed because the device was lost.
            api.get_fence_status(self.raw).map_err(failure)?;
        }
        self.device.adapter.instance.check()
    }

    /// Starts a submission for each of `submissions`. `first` and `last` go with the outer ones.
    ///
    /// # Safety
    /// As for [`run`](Self::run), until [`wait`](Self::wait) has returned, which must be the fence's next use.
    pub(crate) unsafe fn start_separately(
        &mut self,
        mut first: Option<&Commands>,
        submissions: &[Commands],
        last: Option<&Commands>,
        has_event: bool,
    ) -> Result<Option<Event>> {
        let (early, late) = submissions.split_at(submissions.len().saturating_sub(1));
        // SAFETY: the caller vouches for the commands, and a fence signals after all earlier submissions too.
        unsafe {
            for submission in early {
                self.submit(first.take().into_iter().chain([submission]))?;
            }
            self.start(first.into_iter().chain(late).chain(last), has_event)
        }
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        // SAFETY: submissions end before `run` returns, so the device is not using it.
        unsafe { self.device.raw.destroy_fence(self.raw, None) };
    }
}

/// Slots for readings of the device's clock. Slot 0 must be written first.
pub(crate) struct Timestamps {
    device: Arc<Device>,
    raw: vk::QueryPool,
    count: usize,
}

impl Timestamps {
    pub(crate) fn new(device: &Arc<Device>, count: usize) -> Result<Self> {
        if device.adapter.timestamp_bits == 0 {
            return Err(Error::Driver("the device has no timestamps to profile with".into()));
        }
        let info = vk::QueryPoolCreateInfo::default().query_type(vk::QueryType::TIMESTAMP).query_count(count as u32);
        // SAFETY: `info` is complete, and `drop` destroys the pool.
        let raw = unsafe { device.raw.create_query_pool(&info, None) }?;
        Ok(Self { device: device.clone(), raw, count })
    }

    /// The time from each slot to the next, after a run that wrote them all.
    pub(crate) fn intervals(&self) -> Result<Vec<Duration>> {
        let adapter = &self.device.adapter;
        let mut ticks = vec![0u64; self.count];
        let flags = vk::QueryResultFlags::TYPE_64;
        // SAFETY: `ticks` has one 64-bit place for each slot.
        unsafe { self.device.raw.get_query_pool_results(self.raw, 0, &mut ticks, flags) }?;
        let mask = u64::MAX >> (64 - adapter.timestamp_bits);
        let elapsed = ticks.windows(2).map(|pair| pair[1].wrapping_sub(pair[0]) & mask);
        let nanoseconds = elapsed.map(|ticks| ticks as f64 * adapter.timestamp_nanoseconds);
        Ok(nanoseconds.map(|n| Duration::from_nanos(n as u64)).collect())
    }
}

impl Drop for Timestamps {
    fn drop(&mut self) {
        // SAFETY: submissions end before `Fence::run` returns, so the device is not using it.
        unsafe { self.device.raw.destroy_query_pool(self.raw, None) };
    }
}
