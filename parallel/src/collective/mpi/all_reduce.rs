//! The all-reduce of a large tensor, by MPI's own collectives.
//!
//! `MPI_Ialltoallv` gives each rank one block of all tensors, which it adds in the order of the ranks. `MPI_Iallgatherv` then hands
//! the sums around. `MPI_Iallreduce` itself promises neither an order nor the same bits on all ranks.
//!
//! A collective cannot be cancelled, and one that a failed rank never joins would block all later ones. So each rank first says
//! that it is ready, which commits its progress thread whatever its caller does next. Every rank hears the same messages from each
//! other, in the same order. So either all start the collective, or all give it up.

use std::collections::VecDeque;
use std::ops::Range;

use ferrule_runtime::graph::{DType, Tensor};
use ferrule_runtime::tensor_core::split_range;
use ferrule_runtime::{Error, Result};
use mpi::topology::SimpleCommunicator;
use mpi::traits::Communicator;

use super::buffers::{BufferPool, PooledBuffer};
use super::header::{Header, Kind};
use super::request::{Progress, Requests};
use crate::collective::mailbox::PeerError;
use crate::collective::takes_one_step;

/// Whether a tensor is summed in this way. The offset of a block must fit an `int`.
pub(super) fn suits(tensor: &Tensor, ranks: usize) -> bool {
    let bytes = tensor.bytes().len();
    matches!(tensor.dtype(), DType::F32 | DType::F64 | DType::I32) && !takes_one_step(bytes, ranks) && bytes < 1 << 30
}

/// The all-reduces of this rank, one at a time.
pub(super) struct AllReduces {
    rank: usize,
    waiting: VecDeque<Job>,
    running: Option<(Job, Requests)>,
    /// What is known of each rank, this one included.
    peers: Vec<Peer>,
}

#[derive(Default)]
struct Peer {
    /// The all-reduces that it is ready for.
    ready: VecDeque<Header>,
    /// It will be ready for no more in any round before this.
    first_open_round: u64,
}

pub(super) struct Job {
    round: u64,
    tensor: Tensor,
    /// For this rank's block of all tensors, and for the result. Each is taken as its collective starts.
    blocks: Option<PooledBuffer>,
    result: Option<PooledBuffer>,
}

impl Job {
    /// It has its memory before the others are told of it.
    pub(super) fn new(round: u64, tensor: Tensor, world: &SimpleCommunicator, pool: &BufferPool) -> Result<Self> {
        let ranks = world.size() as usize;
        let own_bytes = split_range(tensor.len(), ranks, world.rank() as usize).len() * tensor.dtype().bytes();
        let blocks = Some(pool.take(ranks * own_bytes)?);
        Ok(Self { round, blocks, result: Some(pool.take(tensor.bytes().len())?), tensor })
    }

    pub(super) fn header(&self) -> Header {
        Header::of(Kind::Ready, self.round, &self.tensor)
    }

    /// The bytes of each rank's block.
    fn ranges(&self, ranks: usize) -> Vec<Range<usize>> {
        let width = self.tensor.dtype().bytes();
        let ranges = (0..ranks).map(|rank| split_range(self.tensor.len(), ranks, rank));
        ranges.map(|range| range.start * width..range.end * width).collect()
    }
}

impl AllReduces {
    pub(super) fn new(rank: usize, ranks: usize) -> Self {
        Self { rank, waiting: VecDeque::new(), running: None, peers: (0..ranks).map(|_| Peer::default()).collect() }
    }

    pub(super) fn push(&mut self, job: Job) {
        self.note(self.rank, &job.header());
        self.waiting.push_back(job);
    }

    /// Takes note of any message of a rank.
    pub(super) fn note(&mut self, from: usize, header: &Header) {
        let peer = &mut self.peers[from];
        if header.kind == Kind::Ready && header.round >= peer.first_open_round {
            peer.ready.push_back(header.clone());
        }
        peer.first_open_round = peer.first_open_round.max(match header.kind {
            Kind::Closed => u64::MAX,
            Kind::Failed => header.round + 1,
            Kind::Tensor | Kind::Ready | Kind::Alive => header.round,
        });
    }

    pub(super) fn is_running(&self) -> bool {
        self.running.is_some()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.running.is_none() && self.waiting.is_empty()
    }

    /// Does what can be done now. Gives the round and the outcome of an all-reduce that has ended.
    pub(super) fn advance(&mut self, world: &SimpleCommunicator) -> Option<(u64, Result<Tensor>)> {
        let ranks = self.peers.len();
        let Some((job, requests)) = &mut self.running else {
            let verdict = self.verdict()?;
            let mut job = self.waiting.pop_front()?;
            if let Err(error) = verdict {
                return Some((job.round, Err(error)));
            }
            let sent = job.ranges(ranks);
            let len = sent[self.rank].len();
            let received: Vec<_> = (0..ranks).map(|rank| rank * len..(rank + 1) * len).collect();
            let blocks = job.blocks.take()?;
            let requests = Requests::all_to_all(world, (&job.tensor, &sent), (blocks, &received));
            self.running = Some((job, requests));
            return None;
        };
        if requests.test() != Progress::Done {
            return None;
        }
        let mut received = requests.take_target()?;
        let Some(result) = job.result.take() else {
            let (job, _) = self.running.take()?;
            return Some((job.round, received.into_tensor(job.tensor.dtype(), job.tensor.shape())));
        };
        // The others count on this sum, so making it must not fail for want of memory.
        let blocks = received.bytes_mut();
        match job.tensor.dtype() {
            DType::F32 => {
                add_to_first(blocks, ranks, |a, b| (f32::from_le_bytes(a) + f32::from_le_bytes(b)).to_le_bytes())
            }
            DType::F64 => {
                add_to_first(blocks, ranks, |a, b| (f64::from_le_bytes(a) + f64::from_le_bytes(b)).to_le_bytes())
            }
            _ => add_to_first(blocks, ranks, |a, b| {
                i32::from_le_bytes(a).wrapping_add(i32::from_le_bytes(b)).to_le_bytes()
            }),
        }
        *requests = Requests::all_gather(world, received, result, &job.ranges(ranks));
        None
    }

    /// Whether the next all-reduce starts or is given up, once that is known.
    fn verdict(&mut self) -> Option<Result<()>> {
        let own = self.waiting.front()?.header();
        let mut is_known = true;
        for (rank, peer) in self.peers.iter_mut().enumerate() {
            while peer.ready.pop_front_if(|header| header.round < own.round).is_some() {}
            if peer.ready.front().is_none_or(|header| header.round > own.round) {
                if peer.first_open_round > own.round {
                    return Some(Err(Error::device(format!("rank {rank}"), PeerError::Ended)));
                }
                is_known = false;
            }
        }
        if !is_known {
            return None;
        }
        let headers: Vec<Header> = self.peers.iter_mut().filter_map(|peer| peer.ready.pop_front()).collect();
        Some(match headers.iter().find(|&other| *other != own) {
            Some(other) => {
                Err(Error::Input(format!("cannot add {} {} and {} {}", own.dtype, own.shape, other.dtype, other.shape)))
            }
            None => Ok(()),
        })
    }
}

/// Adds the other `count` − 1 equal blocks to the first, in order.
fn add_to_first<const N: usize>(blocks: &mut [u8], count: usize, add: impl Fn([u8; N], [u8; N]) -> [u8; N]) {
    let elements = blocks.as_chunks_mut::<N>().0;
    let len = elements.len() / count;
    let (sums, others) = elements.split_at_mut(len);
    for other in others.chunks(len.max(1)) {
        for (sum, &value) in sums.iter_mut().zip(other) {
            *sum = add(*sum, value);
        }
    }
}
