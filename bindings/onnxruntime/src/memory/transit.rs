//! Values that only pass through GPU memory.
//!
//! If a caller gives and takes host memory, ONNX Runtime copies each input to the GPU and each output back, within the
//! run. As transfers of their own, each would wait for the GPU, where a plan carries them along with its kernels. So what
//! is copied in during a run stays in host memory, and so does an output that was copied out during the run before.
//! Values that a caller binds are copied outside runs, and are not affected.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

thread_local! {
    /// While this thread is in a run of ONNX Runtime, the address of each output so far.
    static RUN: RefCell<Option<Vec<(usize, Destination)>>> = const { RefCell::new(None) };
}

/// Where an output of a partition went the last time. A wrong guess costs only time.
#[derive(Clone, Default)]
pub(crate) struct Destination(Arc<AtomicBool>);

impl Destination {
    pub(crate) fn is_host(&self) -> bool {
        self.0.load(Relaxed)
    }

    /// Finds out where the output at `address` goes in this run.
    pub(crate) fn watch(&self, address: usize) {
        self.0.store(false, Relaxed);
        RUN.with_borrow_mut(|run| run.as_mut().map(|outputs| outputs.push((address, self.clone()))));
    }
}

pub(crate) fn start_run() {
    RUN.set(Some(Vec::new()));
}

pub(crate) fn end_run() {
    RUN.set(None);
}

pub(super) fn is_in_run() -> bool {
    RUN.with_borrow(Option::is_some)
}

/// Notes that the value at `address` is being copied to the host.
pub(super) fn note_download(address: usize) {
    RUN.with_borrow(|run| {
        if let Some((_, destination)) = run.iter().flatten().rfind(|(own, _)| *own == address) {
            destination.0.store(true, Relaxed);
        }
    });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_download_within_the_run_counts() {
        let [fetched, bound] = [Destination::default(), Destination::default()];
        start_run();
        fetched.watch(64);
        bound.watch(128);
        note_download(64);
        end_run();
        note_download(128);
        assert!(fetched.is_host() && !bound.is_host());
        fetched.watch(64);
        assert!(!fetched.is_host());
    }
}
