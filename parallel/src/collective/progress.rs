//! The progress thread, which makes every MPI call.
//!
//! A message is a header, `[kind, round, dtype, sizes…]`, followed by a tensor's bytes in chunks. The design follows
//! from these rules of MPI:
//!
//! - A count is an `int`, so a long tensor is sent in chunks. Tags up to 32,767 always exist.
//! - Sends from one rank with one tag arrive in order. So chunks need no number, and `Closed` is a rank's last message.
//! - A send of any size may block until it is received. So the thread keeps receiving while one of its sends is
//!   pending.
//! - The thread that initialises MPI must finalise it, with no message in flight.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use ferrule_runtime::Result;
use ferrule_runtime::graph::{DType, Shape, Tensor};
use ferrule_runtime::tensor_core::HostBuffer;
use mpi::request::{Request, Scope};
use mpi::topology::{Process, SimpleCommunicator};
use mpi::traits::{Communicator, Destination, Source};

use super::mailbox::{Mailbox, Message};

const HEADER_TAG: i32 = 0;
const CHUNK_TAG: i32 = 1;
const CHUNK_BYTES: usize = 16 << 20;

// The kinds of message, in a header.
const TENSOR: u64 = 0;
const FAILED: u64 = 1;
const CLOSED: u64 = 2;

/// How long the thread busy-polls after a [`Command::Poll`].
const SPIN_TIME: Duration = Duration::from_millis(2);
/// How often it polls at other times.
const POLL_INTERVAL: Duration = Duration::from_micros(400);

pub(super) enum Command {
    Send {
        to: usize,
        message: Message,
    },
    /// A receiver is waiting, so poll without pauses for a while.
    Poll,
    Shutdown,
}

pub(super) struct ProgressThread {
    world: SimpleCommunicator,
    mailbox: Arc<Mailbox>,
    /// The number of other ranks that have not closed their connection.
    open_peers: usize,
    /// Receives the chunks of a tensor that could not be allocated. Its pages are not touched until then.
    discard_buffer: Vec<u8>,
}

/// All element types. A header has a position in this list.
fn dtypes() -> impl Iterator<Item = DType> {
    DType::ARITHMETIC.iter().chain(DType::STORAGE).copied()
}

impl ProgressThread {
    pub(super) fn new(world: SimpleCommunicator, mailbox: Arc<Mailbox>) -> Self {
        Self { open_peers: world.size() as usize - 1, world, mailbox, discard_buffer: vec![0; CHUNK_BYTES] }
    }

    /// Sends and receives until it is shut down and all other ranks have closed.
    pub(super) fn serve(mut self, commands: &Receiver<Command>) {
        let mut spin_start = Instant::now();
        loop {
            let pause = if self.poll() || spin_start.elapsed() < SPIN_TIME { Duration::ZERO } else { POLL_INTERVAL };
            match commands.recv_timeout(pause) {
                Ok(Command::Send { to, message }) => self.send(to, message),
                Ok(Command::Poll) => spin_start = Instant::now(),
                Ok(Command::Shutdown) | Err(RecvTimeoutError::Disconnected) => break,
                Err(RecvTimeoutError::Timeout) => std::thread::yield_now(),
            }
        }
        let rank = self.world.rank() as usize;
        let size = self.world.size() as usize;
        for to in (0..size).filter(|&to| to != rank) {
            self.send(to, Message::Closed);
        }
        // The others may still be sending.
        while self.open_peers > 0 {
            if !self.poll() {
                std::thread::sleep(POLL_INTERVAL);
            }
        }
    }

    fn send(&mut self, to: usize, message: Message) {
        let (kind, round, tensor) = match message {
            Message::Tensor { round, tensor: Ok(tensor) } => (TENSOR, round, tensor),
            Message::Tensor { round, tensor: Err(error) } => {
                (FAILED, round, Tensor::vector(error.to_string().into_bytes()))
            }
            Message::Failed { round, reason } => (FAILED, round, Tensor::vector(reason.into_bytes())),
            Message::Closed => (CLOSED, 0, Tensor::vector(Vec::<u8>::new())),
        };
        let dtype = dtypes().position(|dtype| dtype == tensor.dtype()).unwrap_or_default() as u64;
        let mut header = vec![kind, round, dtype];
        header.extend(tensor.shape().iter().map(|&size| size as u64));
        mpi::request::scope(|scope| {
            let receiver = self.world.process_at_rank(to as i32);
            let header_request = receiver.immediate_send_with_tag(scope, &header[..], HEADER_TAG);
            let chunks = tensor.bytes().chunks(CHUNK_BYTES);
            let chunk_requests: Vec<_> =
                chunks.map(|chunk| receiver.immediate_send_with_tag(scope, chunk, CHUNK_TAG)).collect();
            self.wait(header_request);
            for request in chunk_requests {
                self.wait(request);
            }
        });
    }

    /// Waits for a send to complete, and receives in the meantime.
    fn wait<'a, D: ?Sized>(&mut self, mut request: Request<'a, D, impl Scope<'a>>) {
        while let Err(pending) = request.test() {
            request = pending;
            self.poll();
            std::thread::yield_now();
        }
    }

    /// Delivers a message to the mailbox, if one has arrived. Returns whether one had.
    fn poll(&mut self) -> bool {
        let Some(status) = self.world.any_process().immediate_probe_with_tag(HEADER_TAG) else { return false };
        let sender = self.world.process_at_rank(status.source_rank());
        let (header, _) = sender.receive_vec_with_tag::<u64>(HEADER_TAG);
        let kind = header[0];
        let round = header[1];
        let dtype = dtypes().nth(header[2] as usize).unwrap_or(DType::U8);
        let shape = header[3..].iter().map(|&size| size as usize).collect();
        let tensor = receive(&sender, dtype, shape, &mut self.discard_buffer);
        if kind == CLOSED {
            self.open_peers -= 1;
        }
        let message = match (kind, tensor) {
            (CLOSED, _) => Message::Closed,
            (FAILED, Ok(reason)) => Message::Failed { round, reason: String::from_utf8_lossy(reason.bytes()).into() },
            (_, tensor) => Message::Tensor { round, tensor },
        };
        self.mailbox.deliver(status.source_rank() as usize, message);
        true
    }
}

/// After a panic, finalising MPI would deadlock: it waits for the other ranks, which wait for this one.
impl Drop for ProgressThread {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.world.abort(1);
        }
    }
}

/// The sender blocks until its chunks are received, so they are received even if the tensor cannot be allocated.
fn receive(sender: &Process<'_>, dtype: DType, shape: Shape, discard_buffer: &mut [u8]) -> Result<Tensor> {
    let len = Tensor::bytes_needed(dtype, &shape)?;
    let mut bytes = HostBuffer::zeroed(len);
    for start in (0..len).step_by(CHUNK_BYTES) {
        let destination = bytes.as_mut().map_or(&mut *discard_buffer, |bytes| &mut bytes[start..]);
        sender.receive_into_with_tag(&mut destination[..CHUNK_BYTES.min(len - start)], CHUNK_TAG);
    }
    Ok(Tensor::from_buffer(dtype, shape, bytes?)?)
}
