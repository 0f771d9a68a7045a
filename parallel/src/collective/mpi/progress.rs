//! The progress thread, which makes every MPI call.
//!
//! A message is a header, followed by a tensor's bytes in chunks. The design follows from these rules of MPI:
//!
//! - Sends from one rank with one tag arrive in order. So chunks need no number, and `Closed` is a rank's last message.
//! - A send of any size may wait until it is received. So the thread receives whether or not anyone has asked yet.
//! - Nothing tells of a link that has stalled. So ranks send signs of life.
//! - The thread that initialises MPI must finalise it, with no message in flight.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use ferrule_runtime::graph::Tensor;
use ferrule_runtime::{Data, Result};
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, Source};

use super::all_reduce::{AllReduces, Job};
use super::buffers::BufferPool;
use super::header::{Header, Kind};
use super::request::{CHUNK_BYTES, Progress, Requests};
use crate::collective::mailbox::{Mailbox, Message};

const HEADER_TAG: i32 = 0;
const CHUNK_TAG: i32 = 1;

/// How long the thread busy-polls after a command or a message.
const SPIN_TIME: Duration = Duration::from_millis(2);
/// How often it polls at other times.
const POLL_INTERVAL: Duration = Duration::from_micros(200);
/// The signs of life that a rank sends within the timeout.
const BEATS: u32 = 10;

pub(super) enum Command {
    Send {
        to: usize,
        message: Message,
    },
    AllReduce {
        round: u64,
        tensor: Tensor,
    },
    /// A receiver is waiting, so poll without pauses for a while.
    Poll,
    Shutdown,
}

pub(super) struct ProgressThread {
    world: SimpleCommunicator,
    rank: usize,
    mailbox: Arc<Mailbox>,
    peers: Vec<Peer>,
    all_reduces: AllReduces,
    pool: BufferPool,
    /// Receives the chunks of a tensor that could not be allocated. Its pages are not touched until then.
    discard_buffer: Vec<u8>,
    timeout: Duration,
    last_beat: Instant,
    is_closed: bool,
    has_lost_a_peer: bool,
}

#[derive(Default)]
struct Peer {
    sends: VecDeque<Requests>,
    /// Its messages whose payloads are still arriving, and those behind them.
    receives: VecDeque<(Header, Option<Result<Requests>>)>,
    /// This rank's own beats since it last heard from the peer. A process that was suspended thus blames no other.
    silent_beats: u32,
    is_closed: bool,
}

impl ProgressThread {
    pub(super) fn new(world: SimpleCommunicator, mailbox: Arc<Mailbox>, timeout: Duration) -> Self {
        let rank = world.rank() as usize;
        let ranks = world.size() as usize;
        Self {
            world,
            rank,
            mailbox,
            peers: (0..ranks).map(|other| Peer { is_closed: other == rank, ..Peer::default() }).collect(),
            all_reduces: AllReduces::new(rank, ranks),
            pool: BufferPool::default(),
            discard_buffer: vec![0; CHUNK_BYTES],
            timeout,
            last_beat: Instant::now(),
            is_closed: false,
            has_lost_a_peer: false,
        }
    }

    /// Sends and receives until it is shut down and all other ranks have closed. Says whether they have, or one went silent.
    pub(super) fn serve(mut self, commands: &Receiver<Command>) -> bool {
        let mut last_event = Instant::now();
        loop {
            if self.poll() {
                last_event = Instant::now();
            }
            let is_busy = !self.has_lost_a_peer && (self.is_transferring() || last_event.elapsed() < SPIN_TIME);
            match commands.recv_timeout(if is_busy { Duration::ZERO } else { POLL_INTERVAL }) {
                Ok(Command::Send { to, message }) => self.send(to, message),
                Ok(Command::AllReduce { round, tensor }) => self.start_all_reduce(round, tensor),
                Ok(Command::Poll) => last_event = Instant::now(),
                Ok(Command::Shutdown) | Err(RecvTimeoutError::Disconnected) => break,
                Err(RecvTimeoutError::Timeout) => std::thread::yield_now(),
            }
        }
        self.broadcast(&Header::bare(Kind::Closed));
        self.all_reduces.note(self.rank, &Header::bare(Kind::Closed));
        self.is_closed = true;
        // The others may still be sending.
        while !self.has_lost_a_peer {
            if self.peers.iter().all(|peer| peer.is_closed) && !self.is_transferring() && self.all_reduces.is_idle() {
                return true;
            }
            if !self.poll() {
                std::thread::sleep(POLL_INTERVAL);
            }
        }
        false
    }

    fn is_transferring(&self) -> bool {
        self.all_reduces.is_running()
            || self.peers.iter().any(|peer| !peer.sends.is_empty() || !peer.receives.is_empty())
    }

    fn send(&mut self, to: usize, message: Message) {
        let reason = |text: String| Tensor::vector(text.into_bytes());
        let (kind, round, payload) = match message {
            Message::Tensor { round, tensor } => match tensor.and_then(|data| data.to_host()) {
                Ok(tensor) => (Kind::Tensor, round, tensor),
                Err(error) => (Kind::Failed, round, reason(error.to_string())),
            },
            Message::Failed { round, reason: text } => (Kind::Failed, round, reason(text)),
            Message::Closed | Message::Silent(_) => return,
        };
        let header = Header::of(kind, round, &payload);
        if to == self.rank {
            return self.deliver(to, &header, Ok(payload));
        }
        self.post(to, HEADER_TAG, &header.encode());
        self.post(to, CHUNK_TAG, &payload);
    }

    fn post(&mut self, to: usize, tag: i32, tensor: &Tensor) {
        self.peers[to].sends.push_back(Requests::send(&self.world, to, tag, tensor));
    }

    fn broadcast(&mut self, header: &Header) {
        let rank = self.rank;
        for to in (0..self.peers.len()).filter(|&to| to != rank) {
            self.post(to, HEADER_TAG, &header.encode());
        }
    }

    fn start_all_reduce(&mut self, round: u64, tensor: Tensor) {
        match Job::new(round, tensor, &self.world, &self.pool) {
            Ok(job) => {
                self.broadcast(&job.header());
                self.all_reduces.push(job);
            }
            Err(error) => self.mailbox.deliver(self.rank, Message::Tensor { round, tensor: Err(error) }),
        }
    }

    /// Does what can be done now, and says whether a message has come.
    fn poll(&mut self) -> bool {
        let mut has_news = false;
        while let Some(status) = self.world.any_process().immediate_probe_with_tag(HEADER_TAG) {
            has_news |= self.receive(status.source_rank() as usize);
        }
        for from in 0..self.peers.len() {
            while self.peers[from].sends.pop_front_if(|send| send.test() == Progress::Done).is_some() {}
            while let Some((header, payload)) = self.peers[from].next_message() {
                has_news |= header.kind != Kind::Alive;
                self.deliver(from, &header, payload);
            }
        }
        if let Some((round, outcome)) = self.all_reduces.advance(&self.world) {
            self.mailbox.deliver(self.rank, Message::Tensor { round, tensor: outcome.map(Data::from) });
            has_news = true;
        }
        if self.last_beat.elapsed() >= self.timeout / BEATS {
            self.beat();
        }
        has_news
    }

    /// Takes a header that has arrived, and posts the receives for its payload. Says whether it is more than a sign of life.
    fn receive(&mut self, from: usize) -> bool {
        let sender = self.world.process_at_rank(from as i32);
        let header = Header::decode(&sender.receive_vec_with_tag::<u8>(HEADER_TAG).0);
        let mut payload = None;
        if header.has_payload() {
            let len = Tensor::bytes_needed(header.dtype, &header.shape).unwrap_or(0);
            let target = self.pool.take(len).inspect_err(|_| {
                // The sender waits until its chunks are received, even if there is nowhere to put them.
                for start in (0..len).step_by(CHUNK_BYTES) {
                    sender.receive_into_with_tag(&mut self.discard_buffer[..CHUNK_BYTES.min(len - start)], CHUNK_TAG);
                }
            });
            payload = Some(target.map(|target| Requests::receive(&self.world, from, CHUNK_TAG, target)));
        }
        let is_news = header.kind != Kind::Alive;
        self.peers[from].silent_beats = 0;
        self.peers[from].receives.push_back((header, payload));
        is_news
    }

    fn deliver(&mut self, from: usize, header: &Header, payload: Result<Tensor>) {
        self.all_reduces.note(from, header);
        let round = header.round;
        let message = match (header.kind, payload) {
            (Kind::Alive | Kind::Ready, _) => return,
            (Kind::Closed, _) => {
                self.peers[from].is_closed = true;
                Message::Closed
            }
            (Kind::Failed, Ok(reason)) => {
                Message::Failed { round, reason: String::from_utf8_lossy(reason.bytes()).into() }
            }
            (_, tensor) => Message::Tensor { round, tensor: tensor.map(Data::from) },
        };
        self.mailbox.deliver(from, message);
    }

    /// Sends a sign of life, and gives up the ranks from which none has come.
    fn beat(&mut self) {
        self.last_beat = Instant::now();
        if !self.is_closed && !self.has_lost_a_peer {
            self.broadcast(&Header::bare(Kind::Alive));
        }
        for (rank, peer) in self.peers.iter_mut().enumerate() {
            // One that has closed is silent by right, but must still take what is sent to it.
            peer.silent_beats = if peer.is_closed && peer.sends.is_empty() { 0 } else { peer.silent_beats + 1 };
            if peer.silent_beats > BEATS && !peer.is_closed || peer.silent_beats > BEATS * BEATS {
                self.has_lost_a_peer = true;
                self.mailbox.deliver(rank, Message::Silent(self.timeout));
            }
        }
    }
}

impl Peer {
    /// Its oldest message, if all of that has arrived.
    fn next_message(&mut self) -> Option<(Header, Result<Tensor>)> {
        if let (_, Some(Ok(requests))) = self.receives.front_mut()? {
            let progress = requests.test();
            if progress != Progress::None {
                self.silent_beats = 0;
            }
            if progress != Progress::Done {
                return None;
            }
        }
        let (header, payload) = self.receives.pop_front()?;
        let tensor = match payload.map(|requests| requests.map(|mut requests| requests.take_target())) {
            Some(Ok(Some(bytes))) => bytes.into_tensor(header.dtype, &header.shape),
            Some(Err(error)) => Err(error),
            _ => Ok(Tensor::vector(Vec::<u8>::new())),
        };
        Some((header, tensor))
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
