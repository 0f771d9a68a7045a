//! Decides when recorded operations run.
//!
//! Each thread appends its operations to a tape for each device. Reading a tensor flushes the tape, which runs every
//! operation whose result is still referenced. So state that nothing reads, such as a running mean, stays up to date,
//! and each iteration of a loop gives the same graph.
//!
//! The tape of a loop that reads nothing must be flushed too. A flush after a fixed number of operations would fall at
//! a different point of the loop's body each time, and compile a new graph. So a long tape is flushed at the point
//! where its first operations repeat.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::{Arc, Weak};

use ferrule_api::Result;

use super::Engine;
use super::fingerprint::Fingerprint;
use super::tensor::LazyNode;
use super::trace::Trace;
use crate::FerruleDevice;

/// A tape is long once it has this many operations, or keeps this many bytes of new inputs alive.
const LONG_TAPE_OPS: usize = 2048;
const LONG_TAPE_BYTES: usize = 256 << 20;

/// At this multiple of either limit, it is flushed even if nothing repeats.
const FORCED_FLUSH_FACTOR: usize = 4;

/// How many operations must match those at the start of the tape to count as a repeat.
const PREFIX_LEN: usize = 64;

#[derive(Default)]
struct Tape {
    keys: Vec<Fingerprint>,
    nodes: Vec<Weak<LazyNode>>,
    input_bytes: usize,
}

impl Tape {
    /// The number of operations that should run now.
    fn due(&self) -> usize {
        let len = self.keys.len();
        let fullness = (len / LONG_TAPE_OPS).max(self.input_bytes / LONG_TAPE_BYTES);
        let prefix = &self.keys[..PREFIX_LEN.min(len / 2)];
        match fullness {
            FORCED_FLUSH_FACTOR.. => len,
            1.. if self.keys.ends_with(prefix) => len - prefix.len(),
            _ => 0,
        }
    }

    fn take(&mut self, count: usize) -> Vec<Weak<LazyNode>> {
        self.input_bytes = 0;
        self.keys.drain(..count);
        self.nodes.drain(..count).collect()
    }
}

fn with_tape<T>(device: FerruleDevice, act: impl FnOnce(&mut Tape) -> T) -> T {
    thread_local! {
        static TAPES: RefCell<HashMap<FerruleDevice, Tape>> = RefCell::default();
    }
    TAPES.with_borrow_mut(|tapes| act(tapes.entry(device).or_default()))
}

/// Counts a new input that pending operations may keep alive.
pub(super) fn note_input(device: FerruleDevice, bytes: usize) {
    with_tape(device, |tape| {
        if !tape.keys.is_empty() {
            tape.input_bytes += bytes;
        }
    });
}

/// Appends a new operation, and flushes the tape if that is due.
pub(super) fn append(node: &Arc<LazyNode>, key: Fingerprint) -> Result<()> {
    let due = with_tape(node.device, |tape| {
        tape.keys.push(key);
        tape.nodes.push(Arc::downgrade(node));
        match tape.due() {
            0 => Vec::new(),
            count => tape.take(count),
        }
    });
    if due.is_empty() { Ok(()) } else { run(node.device, &due, None) }
}

/// Runs everything that this thread has recorded for the device.
pub(crate) fn sync(device: FerruleDevice) -> Result<()> {
    run(device, &take_all(device), None)
}

/// Computes `target`. If the whole tape fails, the fault may lie with another tensor, so `target` is then tried alone.
pub(super) fn compute(target: &Arc<LazyNode>) -> Result<()> {
    run(target.device, &take_all(target.device), Some(target)).or_else(|_| run(target.device, &[], Some(target)))
}

fn take_all(device: FerruleDevice) -> Vec<Weak<LazyNode>> {
    with_tape(device, |tape| tape.take(tape.keys.len()))
}

fn run(device: FerruleDevice, nodes: &[Weak<LazyNode>], target: Option<&Arc<LazyNode>>) -> Result<()> {
    let trace = Trace::new(nodes.iter().filter_map(Weak::upgrade), target);
    if trace.outputs().next().is_none() { Ok(()) } else { Engine::of(device)?.run(&trace) }
}
