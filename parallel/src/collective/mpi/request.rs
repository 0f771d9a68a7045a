//! MPI's non-blocking operations, as values that own their buffers.
//!
//! The `mpi` crate ties a request to a scope, which would have to end before the next command is taken. Errors inside MPI end
//! the job, as is its default, so no call's code is looked at.

#![allow(unsafe_code, reason = "calls the MPI library")]

use std::collections::VecDeque;
use std::ffi::c_int;
use std::ops::Range;

use ferrule_runtime::graph::Tensor;
use mpi::ffi::{self, MPI_Request, RSMPI_REQUEST_NULL, RSMPI_STATUS_IGNORE, RSMPI_UINT8_T};
use mpi::raw::AsRaw;
use mpi::topology::SimpleCommunicator;
use mpi::traits::Communicator;

use super::buffers::PooledBuffer;

/// A count is an `int`, so a long tensor is sent in chunks.
pub(super) const CHUNK_BYTES: usize = 16 << 20;

/// Operations that are under way, and the memory that they use.
pub(super) struct Requests {
    pending: VecDeque<MPI_Request>,
    memory: Memory,
}

/// None of it moves when this does.
#[derive(Default)]
struct Memory {
    _source: Option<Tensor>,
    /// A source that is no tensor.
    block: Option<PooledBuffer>,
    target: Option<PooledBuffer>,
    /// The counts and the offsets of a collective's blocks.
    layout: Vec<Vec<c_int>>,
}

/// What [`Requests::test`] has found.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Progress {
    None,
    Some,
    Done,
}

/// The counts and the offsets of blocks, which must lie within `len` bytes and an `int`'s range.
fn layout_of(blocks: &[Range<usize>], len: usize, world: &SimpleCommunicator) -> [Vec<c_int>; 2] {
    assert!(blocks.len() == world.size() as usize);
    assert!(len <= c_int::MAX as usize && blocks.iter().all(|block| block.end <= len));
    [
        blocks.iter().map(|block| block.len() as c_int).collect(),
        blocks.iter().map(|block| block.start as c_int).collect(),
    ]
}

impl Requests {
    fn new(mut memory: Memory, post: impl FnOnce(&mut Memory) -> VecDeque<MPI_Request>) -> Self {
        Self { pending: post(&mut memory), memory }
    }

    /// Sends a tensor's bytes in chunks.
    pub(super) fn send(world: &SimpleCommunicator, to: usize, tag: c_int, tensor: &Tensor) -> Self {
        let post = |chunk: &[u8]| {
            // SAFETY: the result holds a clone of the tensor, whose bytes never change, until the request has ended.
            unsafe {
                let mut request = RSMPI_REQUEST_NULL;
                let count = chunk.len() as c_int;
                ffi::MPI_Isend(
                    chunk.as_ptr().cast(),
                    count,
                    RSMPI_UINT8_T,
                    to as c_int,
                    tag,
                    world.as_raw(),
                    &mut request,
                );
                request
            }
        };
        let memory = Memory { _source: Some(tensor.clone()), ..Memory::default() };
        Self::new(memory, |_| tensor.bytes().chunks(CHUNK_BYTES).map(post).collect())
    }

    /// Fills a buffer with the chunks of such a send.
    pub(super) fn receive(world: &SimpleCommunicator, from: usize, tag: c_int, target: PooledBuffer) -> Self {
        let post = |chunk: &mut [u8]| {
            // SAFETY: the result owns the buffer, and nothing else reaches it until the request has ended.
            unsafe {
                let mut request = RSMPI_REQUEST_NULL;
                let count = chunk.len() as c_int;
                ffi::MPI_Irecv(
                    chunk.as_mut_ptr().cast(),
                    count,
                    RSMPI_UINT8_T,
                    from as c_int,
                    tag,
                    world.as_raw(),
                    &mut request,
                );
                request
            }
        };
        Self::new(Memory::default(), |memory| {
            memory.target.insert(target).bytes_mut().chunks_mut(CHUNK_BYTES).map(post).collect()
        })
    }

    /// `MPI_Ialltoallv`: each rank gets its block of `source`, and fills its block of `target`.
    pub(super) fn all_to_all(
        world: &SimpleCommunicator,
        (source, sent): (&Tensor, &[Range<usize>]),
        (target, received): (PooledBuffer, &[Range<usize>]),
    ) -> Self {
        let layout =
            [layout_of(sent, source.bytes().len(), world), layout_of(received, target.as_ref().len(), world)].concat();
        Self::new(
            Memory { _source: Some(source.clone()), layout, ..Memory::default() },
            |Memory { target: slot, layout, .. }| {
                // SAFETY: there is a block for each rank, within its buffer. The result holds both buffers and the layout until
                // the request has ended.
                unsafe {
                    let mut request = RSMPI_REQUEST_NULL;
                    ffi::MPI_Ialltoallv(
                        source.bytes().as_ptr().cast(),
                        layout[0].as_ptr(),
                        layout[1].as_ptr(),
                        RSMPI_UINT8_T,
                        slot.insert(target).bytes_mut().as_mut_ptr().cast(),
                        layout[2].as_ptr(),
                        layout[3].as_ptr(),
                        RSMPI_UINT8_T,
                        world.as_raw(),
                        &mut request,
                    );
                    [request].into()
                }
            },
        )
    }

    /// `MPI_Iallgatherv`: each rank fills its block of `target` with the start of its `source`.
    pub(super) fn all_gather(
        world: &SimpleCommunicator,
        source: PooledBuffer,
        target: PooledBuffer,
        blocks: &[Range<usize>],
    ) -> Self {
        let layout = layout_of(blocks, target.as_ref().len(), world).into();
        Self::new(Memory { layout, ..Memory::default() }, |Memory { block, target: slot, layout, .. }| {
            let own = &block.insert(source).bytes_mut()[..blocks[world.rank() as usize].len()];
            // SAFETY: there is a block for each rank, within the target, and `own` has the length of this rank's. The result
            // holds both buffers and the layout until the request has ended.
            unsafe {
                let mut request = RSMPI_REQUEST_NULL;
                ffi::MPI_Iallgatherv(
                    own.as_ptr().cast(),
                    own.len() as c_int,
                    RSMPI_UINT8_T,
                    slot.insert(target).bytes_mut().as_mut_ptr().cast(),
                    layout[0].as_ptr(),
                    layout[1].as_ptr(),
                    RSMPI_UINT8_T,
                    world.as_raw(),
                    &mut request,
                );
                [request].into()
            }
        })
    }

    /// Lets MPI work, and forgets the requests that have ended.
    pub(super) fn test(&mut self) -> Progress {
        let mut progress = Progress::None;
        while let Some(request) = self.pending.front_mut() {
            let mut has_ended = 0;
            // SAFETY: the request is active, and this is the thread that makes all MPI calls.
            unsafe { ffi::MPI_Test(request, &mut has_ended, RSMPI_STATUS_IGNORE) };
            if has_ended == 0 {
                return progress;
            }
            self.pending.pop_front();
            progress = Progress::Some;
        }
        Progress::Done
    }

    /// What has been received, once all requests have ended.
    pub(super) fn take_target(&mut self) -> Option<PooledBuffer> {
        self.memory.target.take_if(|_| self.pending.is_empty())
    }
}

impl Drop for Requests {
    fn drop(&mut self) {
        if !self.pending.is_empty() {
            // A peer has gone silent, and MPI may yet use the memory.
            std::mem::forget(std::mem::take(&mut self.memory));
        }
    }
}
