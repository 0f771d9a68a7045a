//! Where the time of one run went.

use std::time::Duration;

use crate::KernelInfo;

/// Something that a device spent time on.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// What it was.
    pub kind: EventKind,
    /// When it began, after the start of its plan's run.
    pub start: Duration,
    /// How long it took, by the device's own clock where it has one.
    pub duration: Duration,
    /// The arithmetic that it stands for; a multiply-add is two.
    pub flops: u64,
    /// The bytes that it must read and write.
    pub bytes: u64,
}

impl Event {
    /// An event whose `cost` is its flops and its bytes.
    pub fn new(kind: EventKind, start: Duration, duration: Duration, cost: (u64, u64)) -> Self {
        Self { kind, start, duration, flops: cost.0, bytes: cost.1 }
    }
}

/// What an [`Event`] was.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum EventKind {
    /// A step of the plan.
    Kernel(KernelInfo),
    /// Copying inputs to the device.
    Upload,
    /// Copying outputs to the host.
    Download,
}

/// One timed run of a session.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Profile {
    /// The wall-clock time of the whole call.
    pub duration: Duration,
    /// The parts of the model in the order in which they ran. Each pass of a loop is a part.
    pub splits: Vec<PartitionProfile>,
}

/// The run of one part of a model on one device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PartitionProfile {
    /// The device's [`id`](crate::DeviceInfo::id).
    pub device: String,
    /// When it began, after the start of the call.
    pub start: Duration,
    /// Its wall-clock time.
    pub duration: Duration,
    /// Its kernels and transfers.
    pub events: Vec<Event>,
    /// Figures about its plan.
    pub stats: crate::PlanStats,
}
