//! Profiles in Chrome's Trace Event format, which Perfetto opens too.

use std::time::Duration;

use ferrule_runtime::{EventKind, Profile};
use serde::Serialize;

/// The track that shows whole calls. Those of the devices follow it.
const CALLS_TRACK: usize = 0;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Trace<'a> {
    trace_events: Vec<TraceEvent<'a>>,
    display_time_unit: &'a str,
}

/// A track is a thread, `tid`, of process 0.
#[derive(Serialize)]
#[serde(tag = "ph")]
enum TraceEvent<'a> {
    /// A span that starts at `ts` and lasts `dur`, both in microseconds.
    #[serde(rename = "X")]
    Complete { name: String, pid: u32, tid: usize, ts: f64, dur: f64, args: Args<'a> },
    #[serde(rename = "M")]
    Metadata { name: &'a str, pid: u32, tid: usize, args: Args<'a> },
}

#[derive(Serialize)]
#[serde(untagged)]
enum Args<'a> {
    Call {},
    Work { nodes: Vec<&'a str>, flops: u64, bytes: u64 },
    Track { name: &'a str },
}

/// The JSON of a trace that shows labelled runs one after another, with a track for the calls and one for each device.
pub fn chrome_trace<'a>(runs: impl IntoIterator<Item = (&'a str, &'a Profile)>) -> String {
    let mut tracks = vec!["calls"];
    let mut events = Vec::new();
    let mut clock = Duration::ZERO;
    for (label, profile) in runs {
        events.push(span(label.into(), CALLS_TRACK, clock, profile.duration, Args::Call {}));
        for partition in &profile.splits {
            let track = tracks.iter().position(|&name| name == partition.device).unwrap_or(tracks.len());
            if track == tracks.len() {
                tracks.push(&partition.device);
            }
            for event in &partition.events {
                let (name, nodes) = match &event.kind {
                    EventKind::Kernel(kernel) => {
                        (kernel.name.clone(), kernel.origins.iter().map(|node| node.name()).collect())
                    }
                    transfer => (format!("{transfer:?}"), Vec::new()),
                };
                let args = Args::Work { nodes, flops: event.flops, bytes: event.bytes };
                events.push(span(name, track, clock + partition.start + event.start, event.duration, args));
            }
        }
        clock += profile.duration;
    }
    for (tid, name) in tracks.into_iter().enumerate() {
        events.push(TraceEvent::Metadata { name: "thread_name", pid: 0, tid, args: Args::Track { name } });
    }
    serde_json::to_string(&Trace { trace_events: events, display_time_unit: "ms" }).expect("all keys are strings")
}

fn span(name: String, track: usize, start: Duration, duration: Duration, args: Args<'_>) -> TraceEvent<'_> {
    TraceEvent::Complete { name, pid: 0, tid: track, ts: microseconds(start), dur: microseconds(duration), args }
}

fn microseconds(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e3
}
