//! Profiles in the trace format that Chrome and Perfetto open.

use std::time::Duration;

use ferrule_runtime::{Event, EventKind, Profile};
use serde_json::{Value, json};

/// The JSON of a trace that shows labelled runs one after another, with a track for the calls and one for each device.
pub fn chrome_trace<'a>(runs: impl IntoIterator<Item = (&'a str, &'a Profile)>) -> String {
    let mut tracks = vec!["calls"];
    let mut events = Vec::new();
    let mut clock = Duration::ZERO;
    for (label, profile) in runs {
        events.push(span(label, 0, clock, profile.duration, json!({})));
        for split in &profile.splits {
            let track = tracks.iter().position(|&name| name == split.device).unwrap_or_else(|| {
                tracks.push(&split.device);
                tracks.len() - 1
            });
            events.extend(split.events.iter().map(|event| event_span(event, track, clock + split.start)));
        }
        clock += profile.duration;
    }
    let names = (0..)
        .zip(tracks)
        .map(|(track, name)| json!({"ph": "M", "name": "thread_name", "pid": 0, "tid": track, "args": {"name": name}}));
    events.extend(names);
    json!({"traceEvents": events, "displayTimeUnit": "ms"}).to_string()
}

fn event_span(event: &Event, track: usize, split_start: Duration) -> Value {
    let (name, nodes) = match &event.kind {
        EventKind::Kernel(kernel) => (kernel.name.clone(), kernel.origins.iter().map(|node| node.name()).collect()),
        transfer => (format!("{transfer:?}"), Vec::new()),
    };
    let details = json!({"nodes": nodes, "flops": event.flops, "bytes": event.bytes});
    span(&name, track, split_start + event.start, event.duration, details)
}

fn span(name: &str, track: usize, start: Duration, duration: Duration, details: Value) -> Value {
    let [start, duration] = [start, duration].map(|time| time.as_nanos() as f64 / 1e3);
    json!({"ph": "X", "name": name, "pid": 0, "tid": track, "ts": start, "dur": duration, "args": details})
}
