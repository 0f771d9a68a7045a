//! Ranks in other processes.
//!
//! One thread makes every MPI call, so that tensors travel while the rank computes. It uses only sends and receives:
//! MPI's own collectives cannot be woken when a rank fails, and do not promise the order of a sum.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Sender};
use std::thread::JoinHandle;

use ferrule_runtime::{Error, Result};
use mpi::Threading;
use mpi::traits::Communicator;

use super::Endpoint;
use super::endpoint::Post;
use super::mailbox::{Letter, Mailbox};
use super::progress::{Courier, Order};

/// This process's place among those that `mpirun` started. Clones share it. When the last of them and of its
/// [`Endpoint`]s is dropped, it waits for the other ranks to do the same, and ends MPI.
#[derive(Clone)]
pub struct Mpi {
    connection: Arc<Connection>,
    local_size: usize,
}

struct Connection {
    rank: usize,
    names: Arc<[String]>,
    rounds: AtomicU64,
    mailbox: Arc<Mailbox>,
    orders: Sender<Order>,
    courier: Option<JoinHandle<()>>,
}

impl Mpi {
    /// Starts MPI, which a process can do once. Without `mpirun` it is the only rank.
    pub fn init() -> Result<Self> {
        let (orders, inbox) = mpsc::channel();
        let (started, start) = mpsc::channel();
        let serve = move || {
            let Some((universe, threading)) = mpi::initialize_with_threading(Threading::Funneled) else { return };
            if threading < Threading::Funneled {
                return drop(started.send(Err("the library does not allow a process to have threads")));
            }
            let world = universe.world();
            let rank = world.rank() as usize;
            let size = world.size() as usize;
            let mailbox = Arc::new(Mailbox::new(size));
            let local_size = world.split_shared(0).size() as usize;
            let _ = started.send(Ok((rank, size, local_size, mailbox.clone())));
            Courier::new(world, mailbox).serve(&inbox);
        };
        let courier = std::thread::Builder::new().name("ferrule-mpi".into()).spawn(serve);
        let courier = courier.map_err(|error| Error::device("MPI", error))?;
        let (rank, size, local_size, mailbox) = match start.recv().unwrap_or(Err("this process has already started it"))
        {
            Ok(place) => place,
            Err(reason) => {
                drop(courier.join());
                return Err(Error::device("MPI", reason));
            }
        };
        let names = (0..size).map(|rank| format!("rank {rank}")).collect();
        let connection = Connection { rank, names, rounds: AtomicU64::new(0), mailbox, orders, courier: Some(courier) };
        Ok(Self { connection: Arc::new(connection), local_size })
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
    pub fn local_size(&self) -> usize {
        self.local_size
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
