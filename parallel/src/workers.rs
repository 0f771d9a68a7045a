//! Threads that drive the ranks of one process. They outlive a call, since starting one takes longer than many layers do.

use std::io;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::thread::JoinHandle;

use ferrule_runtime::tensor_core::limits::Limits;
use ferrule_runtime::tensor_core::sync::Mutex;

use crate::spin::spin_for;

type Job = Box<dyn FnOnce() + Send>;

/// Idle threads. Calls at the same time each take their own.
#[derive(Default)]
pub(crate) struct Workers(Mutex<Vec<Worker>>);

struct Worker {
    process: u32,
    /// `None` only while it is dropped.
    thread: Option<(Sender<Job>, JoinHandle<()>)>,
}

impl Workers {
    /// Runs all `tasks` at once, the first on this thread, and under this thread's limits. They must not panic.
    pub(crate) fn run<T: Send + 'static>(&self, tasks: Vec<impl FnOnce() -> T + Send + 'static>) -> io::Result<Vec<T>> {
        let workers = (1..tasks.len()).map(|_| self.take()).collect::<io::Result<Vec<_>>>()?;
        let mut tasks = tasks.into_iter();
        let first = tasks.next();
        let mut pending = Vec::new();
        for (worker, task) in workers.iter().zip(tasks) {
            let (sender, result) = mpsc::channel();
            let limits = Limits::current();
            worker.start(Box::new(move || {
                let value = limits.apply(task);
                drop(limits);
                let _the_caller_waits = sender.send(value);
            }));
            pending.push(result);
        }
        let mut results: Vec<T> = first.map(|task| task()).into_iter().collect();
        for result in &pending {
            results.push(receive(result).ok_or_else(|| io::Error::other("a device's thread has ended"))?);
        }
        // Each rank gets the same thread next time, which finds its data in the same core's cache.
        self.0.lock().extend(workers.into_iter().rev());
        Ok(results)
    }

    fn take(&self) -> io::Result<Worker> {
        let idle = self.0.lock().pop();
        match idle {
            Some(worker) if worker.is_here() => Ok(worker),
            _ => Worker::new(),
        }
    }
}

impl Worker {
    fn new() -> io::Result<Self> {
        let (sender, jobs) = mpsc::channel::<Job>();
        let serve = move || {
            while let Some(job) = receive(&jobs) {
                job();
            }
        };
        let thread = std::thread::Builder::new().name("ferrule-rank".into()).spawn(serve)?;
        Ok(Self { process: std::process::id(), thread: Some((sender, thread)) })
    }

    /// A forked process has none of its parent's threads.
    fn is_here(&self) -> bool {
        self.process == std::process::id()
    }

    fn start(&self, job: Job) {
        if let Some((jobs, _)) = &self.thread {
            let _its_result_is_then_missing = jobs.send(job);
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        match self.thread.take() {
            Some((jobs, thread)) if self.is_here() => {
                drop(jobs);
                let _jobs_do_not_panic = thread.join();
            }
            of_the_parent => std::mem::forget(of_the_parent),
        }
    }
}

/// `None` once the sender is gone.
fn receive<T>(receiver: &Receiver<T>) -> Option<T> {
    let poll = || match receiver.try_recv() {
        Err(TryRecvError::Empty) => None,
        outcome => Some(outcome.ok()),
    };
    spin_for(poll).unwrap_or_else(|| receiver.recv().ok())
}
