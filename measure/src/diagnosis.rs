//! What limits a run, in plain words. Each function looks for one cause.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ferrule_runtime::{DeviceKind, Report};

use crate::{Breakdown, KernelTime};

/// A cause is named when it takes this share of a run.
const LARGE_SHARE: f64 = 0.3;
/// A dependent dispatch costs a few microseconds whatever it does, so a kernel this short is mostly its launch.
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

    fn percent(&self, time: Duration) -> String {
        format!("{:.0}%", 100.0 * self.share(time))
    }
}

fn sum<'a>(kernels: impl IntoIterator<Item = &'a KernelTime>) -> Duration {
    kernels.into_iter().map(|kernel| kernel.time).sum()
}

fn software_driver(report: &Report) -> Option<String> {
    let device = &report.splits.iter().find(|split| split.device.kind == DeviceKind::SoftwareGpu)?.device.id;
    Some(format!("{device} is a software driver: these times say nothing about a real GPU, and `cpu` is faster."))
}

fn fallbacks(run: &Breakdown, report: &Report) -> Option<String> {
    let Some(fallback) = report.splits.iter().find(|split| split.is_fallback) else {
        let devices = BTreeSet::from_iter(report.splits.iter().map(|split| &*split.device.id));
        let devices = devices.into_iter().map(String::from).reduce(|all, next| format!("{all} and {next}"))?;
        return Some(format!("Everything runs on {devices}, with no fallback."));
    };
    let operators: Vec<String> = report.fallback_operators().iter().map(|(name, n)| format!("{name} ×{n}")).collect();
    let is_fallback = |device: &str| report.splits.iter().any(|split| split.is_fallback && split.device.id == device);
    let splits = run.profile.splits.iter().filter(|timed| is_fallback(&timed.device));
    let trips = splits.clone().count();
    let time = splits.map(|timed| timed.duration).sum();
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
    (run.share(run.upload + run.download) >= LARGE_SHARE).then(|| {
        format!(
            "Transfer-bound: uploads take {} of a run and downloads {}. Keep tensors on the device between calls, \
             or make the outputs smaller.",
            run.percent(run.upload),
            run.percent(run.download),
        )
    })
}

fn launches(run: &Breakdown) -> Option<String> {
    let short = run.kernels.iter().filter(|kernel| kernel.time < SHORT_KERNEL);
    let count = short.clone().count();
    let time = sum(short);
    (run.share(time) >= LARGE_SHARE).then(|| {
        format!(
            "Launch-bound: {count} of {} kernels take under {SHORT_KERNEL:?} each, and {} of a run together. A larger \
             batch would cost little more.",
            run.kernels.len(),
            run.percent(time),
        )
    })
}

fn host_time(run: &Breakdown) -> Option<String> {
    let rest = run.total.saturating_sub(sum(&run.kernels) + run.upload + run.download);
    (run.share(rest) >= LARGE_SHARE).then(|| {
        format!(
            "{} of a run is outside kernels and transfers: the cost of a call, and of waiting for the device.",
            run.percent(rest)
        )
    })
}

fn dominant_kernel(run: &Breakdown) -> Option<String> {
    let slowest = run.kernels.iter().max_by_key(|kernel| kernel.time)?;
    let node = slowest.kernel.origins.first().map_or(String::new(), |origin| format!(", from {origin},"));
    let figures = format!(
        "{}{node} with {} of a run, at {:.1} GFLOP/s and {:.1} GB/s",
        slowest.kernel.name,
        run.percent(slowest.time),
        slowest.gflops(),
        slowest.gbps(),
    );
    if run.share(slowest.time) >= LARGE_SHARE {
        return Some(format!("The dominant kernel is {figures}."));
    }
    let mut families: BTreeMap<&str, Duration> = BTreeMap::new();
    for KernelTime { kernel, time, .. } in &run.kernels {
        *families.entry(kernel.name.split('+').next().unwrap_or_default()).or_default() += *time;
    }
    let (family, time) = families.into_iter().max_by_key(|(_, time)| *time)?;
    Some(format!(
        "No kernel is dominant: the slowest is {figures}. {family} kernels together take {}.",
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
