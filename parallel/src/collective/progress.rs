//! The thread that makes every MPI call.
//!
//! A letter is a header, `[kind, round, type, sizes…]`, and then a tensor's bytes in chunks. What this takes from the MPI
//! standard:
//!
//! - A count is an `int`, so no message is longer than a chunk. Tags up to 32,767 always exist.
//! - Messages from one rank with one tag arrive in order. So chunks need no number, and `Left` is a rank's last letter.
//! - A send of any size may wait for its receiver. So the courier takes letters in for as long as one of its own is out.
//! - The thread that starts MPI must end it, with no message under way.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use ferrule_runtime::Result;
use ferrule_runtime::graph::{DType, Shape, Tensor};
use ferrule_runtime::tensor_core::HostBuffer;
use mpi::request::{Request, Scope};
use mpi::topology::{Process, SimpleCommunicator};
use mpi::traits::{Communicator, Destination, Source};

use super::mailbox::{Letter, Mailbox};

const HEADER: i32 = 0;
const CHUNK: i32 = 1;
const CHUNK_BYTES: usize = 16 << 20;

const TENSOR: u64 = 0;
const FAILED: u64 = 1;
const LEFT: u64 = 2;

/// The thread polls without a pause for this long after it was needed, and later at this interval.
const EAGER: Duration = Duration::from_millis(2);
const INTERVAL: Duration = Duration::from_micros(400);

pub(super) enum Order {
    Send(usize, Letter),
    /// Somebody waits for a letter.
    Hurry,
    Leave,
}

pub(super) struct Courier {
    world: SimpleCommunicator,
    mailbox: Arc<Mailbox>,
    /// The other ranks that have not left.
    present: usize,
    /// Takes the chunks of a tensor for which there is no memory. Until then it has no pages.
    bin: Vec<u8>,
}

fn dtypes() -> impl Iterator<Item = DType> {
    DType::ARITHMETIC.iter().chain(DType::STORAGE).copied()
}

impl Courier {
    pub(super) fn new(world: SimpleCommunicator, mailbox: Arc<Mailbox>) -> Self {
        Self { present: world.size() as usize - 1, world, mailbox, bin: vec![0; CHUNK_BYTES] }
    }

    /// Returns when all ranks have left.
    pub(super) fn serve(mut self, orders: &Receiver<Order>) {
        let mut needed = Instant::now();
        loop {
            let pause = if self.collect() || needed.elapsed() < EAGER { Duration::ZERO } else { INTERVAL };
            match orders.recv_timeout(pause) {
                Ok(Order::Send(to, letter)) => self.send(to, letter),
                Ok(Order::Hurry) => needed = Instant::now(),
                Ok(Order::Leave) | Err(RecvTimeoutError::Disconnected) => break,
                Err(RecvTimeoutError::Timeout) => std::thread::yield_now(),
            }
        }
        let rank = self.world.rank() as usize;
        let size = self.world.size() as usize;
        for to in (0..size).filter(|&to| to != rank) {
            self.send(to, Letter::Left);
        }
        // The others may still be sending.
        while self.present > 0 {
            if !self.collect() {
                std::thread::sleep(INTERVAL);
            }
        }
    }

    fn send(&mut self, to: usize, letter: Letter) {
        let (kind, round, tensor) = match letter {
            Letter::Tensor(round, Ok(tensor)) => (TENSOR, round, tensor),
            Letter::Tensor(round, Err(error)) => (FAILED, round, Tensor::vector(error.to_string().into_bytes())),
            Letter::Failed(round, reason) => (FAILED, round, Tensor::vector(reason.into_bytes())),
            Letter::Left => (LEFT, 0, Tensor::vector(Vec::<u8>::new())),
        };
        let dtype = dtypes().position(|dtype| dtype == tensor.dtype()).unwrap_or_default() as u64;
        let header: Vec<_> = [kind, round, dtype].into_iter().chain(tensor.shape().iter().map(|&n| n as u64)).collect();
        mpi::request::scope(|scope| {
            let receiver = self.world.process_at_rank(to as i32);
            let head = receiver.immediate_send_with_tag(scope, &header[..], HEADER);
            let chunks = tensor.bytes().chunks(CHUNK_BYTES);
            let chunks: Vec<_> = chunks.map(|chunk| receiver.immediate_send_with_tag(scope, chunk, CHUNK)).collect();
            self.complete(head);
            for chunk in chunks {
                self.complete(chunk);
            }
        });
    }

    fn complete<'a, D: ?Sized>(&mut self, mut request: Request<'a, D, impl Scope<'a>>) {
        while let Err(pending) = request.test() {
            request = pending;
            self.collect();
            std::thread::yield_now();
        }
    }

    /// Delivers a letter, if one has arrived.
    fn collect(&mut self) -> bool {
        let Some(status) = self.world.any_process().immediate_probe_with_tag(HEADER) else { return false };
        let sender = self.world.process_at_rank(status.source_rank());
        let (header, _) = sender.receive_vec_with_tag::<u64>(HEADER);
        let kind = header[0];
        let round = header[1];
        let dtype = dtypes().nth(header[2] as usize).unwrap_or(DType::U8);
        let tensor = receive(&sender, dtype, header[3..].iter().map(|&size| size as usize).collect(), &mut self.bin);
        self.present -= usize::from(kind == LEFT);
        let letter = match (kind, tensor) {
            (LEFT, _) => Letter::Left,
            (FAILED, Ok(reason)) => Letter::Failed(round, String::from_utf8_lossy(reason.bytes()).into()),
            (_, tensor) => Letter::Tensor(round, tensor),
        };
        self.mailbox.deliver(status.source_rank() as usize, letter);
        true
    }
}

/// Ending MPI would wait for the other ranks, while they wait for this one.
impl Drop for Courier {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.world.abort(1);
        }
    }
}

/// The sender waits until its bytes are taken, so they are, even if there is no room for them.
fn receive(sender: &Process<'_>, dtype: DType, shape: Shape, bin: &mut [u8]) -> Result<Tensor> {
    let len = Tensor::bytes_needed(dtype, &shape)?;
    let mut bytes = HostBuffer::zeroed(len);
    for start in (0..len).step_by(CHUNK_BYTES) {
        let room = bytes.as_mut().map_or(&mut *bin, |bytes| &mut bytes[start..]);
        sender.receive_into_with_tag(&mut room[..CHUNK_BYTES.min(len - start)], CHUNK);
    }
    Ok(Tensor::from_buffer(dtype, shape, bytes?)?)
}
