//! Names the bottlenecks of a run. Each function looks for one cause.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ferrule_runtime::{DeviceKind, Report};

use crate::{Breakdown, KernelTime};

/// A cause is reported when it takes at least this share of a run.
const LARGE_SHARE: f64 = 0.3;
/// A dependent dispatch costs a few microseconds whatever it does, so a kernel this short is mostly launch overhead.
const SHORT_KERNEL: Duration = Duration::from_micros(10);

pub(crate) fn diagnose(run: &Breakdown, report: &Report) -> Vec<String> {
    let findings = [
        software_driver(report),
        fallbacks(run, report),
        transfers(run),
        launches(run),
        host_time(run),
        dominant_kernel(run),
    ];
    findings.into_iter().flatten().collect()
}

impl Breakdown {
    fn share(&self, time: Duration) -> f64 {
        time.div_duration_f64(self.total).min(1.0)
    }

    fn is_large(&self, time: Duration) -> bool {
        self.share(time) >= LARGE_SHARE
    }

    fn percent(&self, time: Duration) -> String {
        format!("{:.0}%", 100.0 * self.share(time))
    }
}

fn sum<'a>(kernels: impl IntoIterator<Item = &'a KernelTime>) -> Duration {
    kernels.into_iter().map(|kernel| kernel.time).sum()
}

fn software_driver(report: &Report) -> Option<String> {
    let device = &report.splits.iter().find(|partition| partition.device.kind == DeviceKind::SoftwareGpu)?.device.id;
    Some(format!("{device} is a software driver: these times say nothing about a real GPU, and `cpu` is faster."))
}

fn fallbacks(run: &Breakdown, report: &Report) -> Option<String> {
    let Some(fallback) = report.splits.iter().find(|partition| partition.is_fallback) else {
        let devices: BTreeSet<&str> = report.splits.iter().map(|partition| &*partition.device.id).collect();
        if devices.is_empty() {
            return None;
        }
        let devices = devices.into_iter().collect::<Vec<_>>().join(" and ");
        return Some(format!("Everything runs on {devices}, with no fallback."));
    };
    let operators: Vec<String> = report.fallback_operators().iter().map(|(name, n)| format!("{name} ×{n}")).collect();
    let is_fallback =
        |device: &str| report.splits.iter().any(|partition| partition.is_fallback && partition.device.id == device);
    let partitions = run.profile.splits.iter().filter(|timed| is_fallback(&timed.device));
    let trips = partitions.clone().count();
    let time = partitions.map(|timed| timed.duration).sum();
    Some(format!(
        "Work falls back to {} ({}). That makes {trips} round trip{} between the devices in each run; the work there \
         takes {} of it, and all transfers {}.",
        fallback.device.id,
        operators.join(", "),
        if trips == 1 { "" } else { "s" },
        run.percent(time),
        run.percent(run.upload + run.download),
    ))
}

fn transfers(run: &Breakdown) -> Option<String> {
    if !run.is_large(run.upload + run.download) {
        return None;
    }
    Some(format!(
        "Transfer-bound: uploads take {} of a run and downloads {}. Keep tensors on the device between calls, \
             or make the outputs smaller.",
        run.percent(run.upload),
        run.percent(run.download),
    ))
}

fn launches(run: &Breakdown) -> Option<String> {
    let short = run.kernels.iter().filter(|kernel| kernel.time < SHORT_KERNEL);
    let count = short.clone().count();
    let time = sum(short);
    if !run.is_large(time) {
        return None;
    }
    Some(format!(
        "Launch-bound: {count} of {} kernels take under {SHORT_KERNEL:?} each, and {} of a run together. A larger \
             batch would cost little more.",
        run.kernels.len(),
        run.percent(time),
    ))
}

fn host_time(run: &Breakdown) -> Option<String> {
    let rest = run.total.saturating_sub(sum(&run.kernels) + run.upload + run.download);
    if !run.is_large(rest) {
        return None;
    }
    Some(format!(
        "{} of a run is outside kernels and transfers: call overhead, and waiting for the device.",
        run.percent(rest)
    ))
}

fn dominant_kernel(run: &Breakdown) -> Option<String> {
    let slowest = run.kernels.iter().max_by_key(|kernel| kernel.time)?;
    let node = slowest.kernel.origins.first().map_or(String::new(), |origin| format!(", from {origin},"));
    let details = format!(
        "{}{node} with {} of a run, at {:.1} GFLOP/s and {:.1} GB/s",
        slowest.kernel.name,
        run.percent(slowest.time),
        slowest.gflops(),
        slowest.gbps(),
    );
    if run.is_large(slowest.time) {
        return Some(format!("The dominant kernel is {details}."));
    }
    let mut families: BTreeMap<&str, Duration> = BTreeMap::new();
    for KernelTime { kernel, time, .. } in &run.kernels {
        *families.entry(kernel.name.split('+').next().unwrap_or_default()).or_default() += *time;
    }
    let (family, time) = families.into_iter().max_by_key(|(_, time)| *time)?;
    Some(format!(
        "No kernel is dominant: the slowest is {details}. {family} kernels together take {}.",
        run.percent(time)
    ))
}

#[cfg(test)]
mod tests {
    use ferrule_runtime::KernelInfo;

    use super::*;

    /// The diagnosis of a run of 1000 µs.
    fn diagnosis(kernels: &[(&str, u64)], download: u64) -> Vec<String> {
        let kernel = |&(name, micros): &(&str, u64)| KernelTime {
            device: "gpu".into(),
            kernel: KernelInfo::new(name, Vec::new()),
            time: Duration::from_micros(micros),
            flops: 1_800_000,
            bytes: 900_000,
        };
        let total = Duration::from_millis(1);
        let download = Duration::from_micros(download);
        let run = Breakdown { total, download, kernels: kernels.iter().map(kernel).collect(), ..Breakdown::default() };
        diagnose(&run, &Report::default())
    }

    #[test]
    fn each_limit_is_named_only_where_it_holds() {
        let cases: [(Vec<String>, &[&str]); 4] = [
            (diagnosis(&[("Add", 50), ("Conv", 900)], 50), &["is Conv with 90% of a run, at 2.0 GFLOP/s and 1.0 GB/s"]),
            (diagnosis(&[("Conv", 350)], 600), &["Transfer-bound: uploads take 0% of a run and downloads 60%", "Conv"]),
            (diagnosis(&[("Mul+Add", 5); 180], 0), &["Launch-bound: 180 of 180", "Mul kernels together take 90%"]),
            (diagnosis(&[("Conv", 200)], 0), &["80% of a run is outside kernels", "No kernel is dominant"]),
        ];
        for (found, expected) in cases {
            let agree = found.iter().zip(expected).all(|(sentence, words)| sentence.contains(words));
            assert!(agree && found.len() == expected.len(), "{found:#?}");
        }
    }
}
