//! The MPI transport, for ranks in other processes.
//!
//! A progress thread makes every MPI call, so that communication overlaps computation. No call blocks: each send is posted as
//! soon as it is asked for, and the thread tests all requests in turn.

mod all_reduce;
mod buffers;
mod header;
mod progress;
mod request;

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread::JoinHandle;
use std::time::Duration;

use ferrule_runtime::graph::Tensor;
use ferrule_runtime::{Error, Result};
use mpi::Threading;
use mpi::traits::Communicator;

use self::progress::{Command, ProgressThread};
use super::Endpoint;
use super::endpoint::Transport;
use super::mailbox::{Mailbox, Message};

/// The environment variable that says for how many seconds a rank may be silent.
const TIMEOUT_VARIABLE: &str = "FERRULE_MPI_TIMEOUT";
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

/// This process's connection to the others that `mpirun` started. Clones share it.
///
/// When the last clone and the last [`Endpoint`] are dropped, it waits for the other ranks to do the same, and
/// finalises MPI.
///
/// Ranks send each other signs of life. If one is not heard for a minute, or for the seconds that `FERRULE_MPI_TIMEOUT` gives,
/// all receives fail from then on. The process can then end without waiting, and `mpirun` ends the others.
#[derive(Clone)]
pub struct Mpi {
    connection: Arc<Connection>,
    local_rank: usize,
    local_size: usize,
}

struct Connection {
    rank: usize,
    names: Arc<[String]>,
    rounds: AtomicU64,
    mailbox: Arc<Mailbox>,
    commands: Sender<Command>,
    progress_thread: Option<JoinHandle<()>>,
}

/// What the progress thread reports once MPI has started.
struct Startup {
    rank: usize,
    size: usize,
    local_rank: usize,
    local_size: usize,
    mailbox: Arc<Mailbox>,
}

/// The body of the progress thread: starts MPI, reports the outcome, and serves until all ranks have closed.
fn run_progress_thread(report: &Sender<Result<Startup>>, commands: &Receiver<Command>, timeout: Duration) {
    let Some((universe, threading)) = mpi::initialize_with_threading(Threading::Funneled) else { return };
    if threading < Threading::Funneled {
        let _ = report.send(Err(Error::device("MPI", "the library does not allow a process to have threads")));
        return;
    }
    let world = universe.world();
    let size = world.size() as usize;
    let mailbox = Arc::new(Mailbox::new(size));
    let machine = world.split_shared(0);
    let rank = world.rank() as usize;
    let local_rank = machine.rank() as usize;
    let local_size = machine.size() as usize;
    drop(machine);
    let _ = report.send(Ok(Startup { rank, size, local_rank, local_size, mailbox: mailbox.clone() }));
    if !ProgressThread::new(world, mailbox, timeout).serve(commands) {
        // Finalising would wait for the silent rank.
        std::mem::forget(universe);
    }
}

fn timeout() -> Result<Duration> {
    let Ok(text) = std::env::var(TIMEOUT_VARIABLE) else { return Ok(DEFAULT_TIMEOUT) };
    let seconds = text.trim().parse().ok().filter(|&seconds: &f64| seconds > 0.0);
    let invalid = || Error::Input(format!("{TIMEOUT_VARIABLE} takes a positive number of seconds, not {text:?}"));
    seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).ok_or_else(invalid)
}

impl Mpi {
    /// Starts MPI, which a process can do once. Without `mpirun`, this process is the only rank.
    pub fn init() -> Result<Self> {
        let timeout = timeout()?;
        let (commands, command_queue) = mpsc::channel();
        let (report, startup) = mpsc::channel();
        let thread = std::thread::Builder::new()
            .name("ferrule-mpi".into())
            .spawn(move || run_progress_thread(&report, &command_queue, timeout))
            .map_err(|error| Error::device("MPI", error))?;
        let startup =
            startup.recv().unwrap_or_else(|_| Err(Error::device("MPI", "this process has already started it")));
        let Startup { rank, size, local_rank, local_size, mailbox } = match startup {
            Ok(startup) => startup,
            Err(error) => {
                let _ = thread.join();
                return Err(error);
            }
        };
        let names = (0..size).map(|rank| format!("rank {rank}")).collect();
        let connection =
            Connection { rank, names, rounds: AtomicU64::new(0), mailbox, commands, progress_thread: Some(thread) };
        Ok(Self { connection: Arc::new(connection), local_rank, local_size })
    }

    /// This process's rank.
    pub fn rank(&self) -> usize {
        self.connection.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.connection.names.len()
    }

    /// This process's number among the ranks on its machine.
    pub fn local_rank(&self) -> usize {
        self.local_rank
    }

    /// The number of ranks on this machine.
    pub fn local_size(&self) -> usize {
        self.local_size
    }

    /// Starts the next round of communication, which every rank must do. A failure ends only the round that it is in.
    pub fn round(&self) -> Endpoint {
        let Connection { rank, names, rounds, .. } = &*self.connection;
        let round = rounds.fetch_add(1, Ordering::Relaxed);
        Endpoint::new(*rank, round, names, self.connection.clone())
    }
}

/// The progress thread outlives the connection, so sending it a command cannot fail.
impl Transport for Connection {
    fn send(&self, to: usize, message: Message) {
        if to == self.rank && matches!(message, Message::Tensor { .. }) {
            self.mailbox.deliver(to, message);
        } else {
            let _ = self.commands.send(Command::Send { to, message });
        }
    }

    fn start_all_reduce(&self, round: u64, tensor: &Tensor) -> bool {
        all_reduce::suits(tensor, self.names.len())
            && self.commands.send(Command::AllReduce { round, tensor: tensor.clone() }).is_ok()
    }

    fn mailbox(&self) -> &Mailbox {
        let _ = self.commands.send(Command::Poll);
        &self.mailbox
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let _ = self.commands.send(Command::Shutdown);
        if let Some(thread) = self.progress_thread.take() {
            let _ = thread.join();
        }
    }
}
