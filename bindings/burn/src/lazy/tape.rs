//! When recorded work runs.
//!
//! Each thread notes its operations on a tape for each device. Reading a tensor runs all of the tape that is still
//! wanted, so state that nothing reads, such as a running mean, keeps up, and each pass of a loop gives the same graph.
//!
//! A loop that reads nothing is cut as well. A cut after a fixed number of operations would fall somewhere else in the
//! loop's body each time, and make a new graph. So a long tape is cut where its own beginning comes round again.

use std::cell::RefCell;
use std::collections::HashMap;
use std::sync::{Arc, Weak};

use ferrule_api::Result;

use super::Engine;
use super::fingerprint::Fingerprint;
use super::tensor::Node;
use super::trace::Trace;
use crate::FerruleDevice;

/// A tape is long from this many operations, or once it holds on to this many bytes of new inputs.
const LONG: (usize, usize) = (2048, 256 << 20);

/// At this many times that, it is cut wherever it stands.
const OVERLONG: usize = 4;

/// The operations that must agree for the beginning to have come round.
const BEGINNING: usize = 64;

#[derive(Default)]
struct Tape {
    keys: Vec<Fingerprint>,
    nodes: Vec<Weak<Node>>,
    input_bytes: usize,
}

impl Tape {
    /// The number of operations that should run now.
    fn due(&self) -> usize {
        let len = self.keys.len();
        let fullness = (len / LONG.0).max(self.input_bytes / LONG.1);
        let beginning = &self.keys[..BEGINNING.min(len / 2)];
        match fullness {
            OVERLONG.. => len,
            1.. if self.keys.ends_with(beginning) => len - beginning.len(),
            _ => 0,
        }
    }

    fn take(&mut self, count: usize) -> Vec<Weak<Node>> {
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

pub(super) fn note_input(device: FerruleDevice, bytes: usize) {
    with_tape(device, |tape| tape.input_bytes += if tape.keys.is_empty() { 0 } else { bytes });
}

/// Notes a new operation, and runs the tape if it is time.
pub(super) fn append(node: &Arc<Node>, key: Fingerprint) -> Result<()> {
    let due = with_tape(node.device, |tape| {
        tape.keys.push(key);
        tape.nodes.push(Arc::downgrade(node));
        Some(tape.due()).filter(|&count| count > 0).map(|count| tape.take(count))
    });
    due.map_or(Ok(()), |nodes| run(node.device, &nodes, None))
}

/// Runs all that this thread has recorded for the device.
pub(crate) fn sync(device: FerruleDevice) -> Result<()> {
    run(device, &take_all(device), None)
}

/// Makes `target` ready. If the tape fails, the fault may lie with another tensor, so it is tried alone.
pub(super) fn compute(target: &Arc<Node>) -> Result<()> {
    run(target.device, &take_all(target.device), Some(target)).or_else(|_| run(target.device, &[], Some(target)))
}

fn take_all(device: FerruleDevice) -> Vec<Weak<Node>> {
    with_tape(device, |tape| tape.take(tape.keys.len()))
}

fn run(device: FerruleDevice, nodes: &[Weak<Node>], target: Option<&Arc<Node>>) -> Result<()> {
    let trace = Trace::new(nodes.iter().filter_map(Weak::upgrade), target);
    if trace.outputs().next().is_none() { Ok(()) } else { Engine::of(device)?.run(&trace) }
}
