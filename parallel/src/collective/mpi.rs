//! Ranks in other processes.
//!
//! One thread makes every MPI call, so that tensors travel while the rank computes. It uses only sends and receives:
//! MPI's own collectives cannot be woken when a rank fails, and do not promise the order of a sum.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use ferrule_runtime::graph::{DType, Shape, Tensor};
use ferrule_runtime::tensor_core::HostBuffer;
use ferrule_runtime::{Error, Result};
use mpi::Threading;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, Destination, Source};

use super::Endpoint;
use super::endpoint::Post;
use super::mailbox::{Letter, Mailbox};

/// A letter is a header, `[kind, round, type, sizes…]`, and then a tensor's bytes in chunks that MPI can count.
const HEADER: i32 = 0;
const CHUNK: i32 = 1;
const CHUNK_BYTES: usize = 1 << 30;
const TENSOR: u64 = 0;
const FAILED: u64 = 1;
const LEFT: u64 = 2;

/// The thread polls without a pause for this long after it was needed, and later at this interval.
const EAGER: Duration = Duration::from_millis(2);
const INTERVAL: Duration = Duration::from_micros(400);

/// This process's place among those that `mpirun` started. Clones share it. When the last of them and of its
/// [`Endpoint`]s is dropped, it waits for the other ranks to do the same, and ends MPI.
#[derive(Clone)]
pub struct Mpi {
    connection: Arc<Connection>,
    neighbours: usize,
}

struct Connection {
    rank: usize,
    names: Arc<[String]>,
    rounds: AtomicU64,
    mailbox: Arc<Mailbox>,
    orders: Sender<Order>,
    courier: Option<JoinHandle<()>>,
}

enum Order {
    Send(usize, Letter),
    /// Somebody waits for a letter.
    Hurry,
    Leave,
}

impl Mpi {
    /// Starts MPI, which a process can do once. Without `mpirun` it is the only rank.
    pub fn init() -> Result<Self> {
        let ((orders, inbox), (started, start)) = (mpsc::channel(), mpsc::channel());
        let serve = move || {
            let Some((universe, _)) = mpi::initialize_with_threading(Threading::Funneled) else { return };
            let world = universe.world();
            let (rank, size) = (world.rank() as usize, world.size() as usize);
            let (mailbox, neighbours) = (Arc::new(Mailbox::new(size)), world.split_shared(0).size() as usize);
            let _ = started.send((rank, size, neighbours, mailbox.clone()));
            Courier { world, mailbox, present: size - 1 }.serve(&inbox);
        };
        let courier = std::thread::Builder::new().name("ferrule-mpi".into()).spawn(serve);
        let courier = Some(courier.map_err(|error| Error::device("MPI", error))?);
        let (rank, size, neighbours, mailbox) =
            start.recv().map_err(|_| Error::device("MPI", "this process has already started it"))?;
        let names = (0..size).map(|rank| format!("rank {rank}")).collect();
        let connection = Connection { rank, names, rounds: AtomicU64::new(0), mailbox, orders, courier };
        Ok(Self { connection: Arc::new(connection), neighbours })
    }

    /// This process's rank.
    pub fn rank(&self) -> usize {
        self.connection.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.connection.names.len()
    }

    /// The number of ranks on this machine.
    pub fn neighbours(&self) -> usize {
        self.neighbours
    }

    /// Starts the next round of talk, as every rank must. A failure ends one round, and the next starts afresh.
    pub fn round(&self) -> Endpoint {
        let Connection { rank, names, rounds, .. } = &*self.connection;
        let round = rounds.fetch_add(1, Ordering::Relaxed);
        Endpoint { rank: *rank, round, names: names.clone(), post: self.connection.clone() }
    }
}

/// The courier outlives the connection, so an order always arrives.
impl Post for Connection {
    fn post(&self, to: usize, letter: Letter) {
        if to == self.rank { self.mailbox.deliver(to, letter) } else { drop(self.orders.send(Order::Send(to, letter))) }
    }

    fn mailbox(&self) -> &Mailbox {
        drop(self.orders.send(Order::Hurry));
        &self.mailbox
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        drop(self.orders.send(Order::Leave));
        drop(self.courier.take().map(JoinHandle::join));
    }
}

struct Courier {
    world: SimpleCommunicator,
    mailbox: Arc<Mailbox>,
    /// The other ranks that have not left.
    present: usize,
}

fn dtypes() -> impl Iterator<Item = DType> {
    DType::ARITHMETIC.iter().chain(DType::STORAGE).copied()
}

impl Courier {
    fn serve(mut self, orders: &Receiver<Order>) {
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
        let (rank, size) = (self.world.rank() as usize, self.world.size() as usize);
        (0..size).filter(|&to| to != rank).for_each(|to| self.send(to, Letter::Left));
        // The others may still be sending.
        while self.present > 0 {
            if !self.collect() {
                std::thread::sleep(INTERVAL);
            }
        }
    }

    /// It goes on collecting meanwhile, since the receiver may be sending too.
    fn send(&mut self, to: usize, letter: Letter) {
        let (kind, round, tensor) = match letter {
            Letter::Tensor(round, tensor) => (TENSOR, round, tensor),
            Letter::Failed(round, reason) => (FAILED, round, Tensor::vector(reason.into_bytes())),
            Letter::Left => (LEFT, 0, Tensor::vector(Vec::<u8>::new())),
        };
        let dtype = dtypes().position(|dtype| dtype == tensor.dtype()).unwrap_or_default() as u64;
        let header = Vec::from_iter([kind, round, dtype].into_iter().chain(tensor.shape().iter().map(|&n| n as u64)));
        mpi::request::scope(|scope| {
            let receiver = self.world.process_at_rank(to as i32);
            let head = receiver.immediate_send_with_tag(scope, &header[..], HEADER);
            let chunks = tensor.bytes().chunks(CHUNK_BYTES);
            let chunks = Vec::from_iter(chunks.map(|chunk| receiver.immediate_send_with_tag(scope, chunk, CHUNK)));
            for mut request in chunks {
                while let Err(pending) = request.test() {
                    request = pending;
                    self.collect();
                    std::thread::yield_now();
                }
            }
            head.wait();
        });
    }

    /// Delivers a letter, if one has arrived.
    fn collect(&mut self) -> bool {
        let Some(status) = self.world.any_process().immediate_probe_with_tag(HEADER) else { return false };
        let sender = self.world.process_at_rank(status.source_rank());
        let (header, _) = sender.receive_vec_with_tag::<u64>(HEADER);
        let receive = || -> Result<Tensor> {
            let dtype = dtypes().nth(header[2] as usize).unwrap_or(DType::U8);
            let shape: Shape = header[3..].iter().map(|&size| size as usize).collect();
            let mut bytes = HostBuffer::zeroed(Tensor::bytes_needed(dtype, &shape)?)?;
            for chunk in bytes.chunks_mut(CHUNK_BYTES) {
                sender.receive_into_with_tag(chunk, CHUNK);
            }
            Ok(Tensor::from_buffer(dtype, shape, bytes)?)
        };
        // A sender waits until its bytes are taken, so a rank without room for them can only end the job.
        let tensor = receive().unwrap_or_else(|error| {
            log::error!("rank {} cannot take a tensor: {error}", self.world.rank());
            self.world.abort(1)
        });
        self.present -= usize::from(header[0] == LEFT);
        let letter = match header[0] {
            TENSOR => Letter::Tensor(header[1], tensor),
            FAILED => Letter::Failed(header[1], String::from_utf8_lossy(tensor.bytes()).into()),
            _ => Letter::Left,
        };
        self.mailbox.deliver(status.source_rank() as usize, letter);
        true
    }
}
