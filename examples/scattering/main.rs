//! Small-angle scattering of spheres, cylinders and ellipsoids, written as portable kernels. `docs/scattering.md` has more.
//!
//!     cargo run --release --example scattering -- sphere radius=120 radius_pd=0.2 --q 0.01,0.1,0.2

mod fit;
mod intensity;
mod measurement;
mod parameters;
mod particles;
#[path = "../plot/mod.rs"]
mod plot;
mod special;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io::Write;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Parser;
use ferrule_api::{DType, Device, Options, backends};
use serde::Serialize;

use crate::intensity::{Calculator, Description, Points};
use crate::measurement::Measurement;
use crate::parameters::Parameters;
use crate::particles::Particle;
use crate::plot::{Axes, Line};

const CURVE_AXES: Axes = Axes { x: "q, 1/Å", y: "I, 1/cm" };
const DETECTOR_AXES: Axes = Axes { x: "qx, 1/Å", y: "qy, 1/Å" };

/// Computes, draws or fits the small-angle scattering of a particle, with sasmodels' parameters.
#[derive(Parser)]
struct Arguments {
    particle: Particle,
    /// NAME=VALUE, such as radius=120. NAME_pd, NAME_pd_n and NAME_pd_nsigma set the polydispersity of a size or an angle.
    parameters: Vec<String>,
    /// The magnitudes of q for a curve, in 1/Å. Without any points, there are 200 from 0.001 to 0.5.
    #[arg(long, value_delimiter = ',', allow_hyphen_values = true, group = "points")]
    q: Vec<f64>,
    /// Points on the detector, for oriented particles.
    #[arg(long, value_delimiter = ',', allow_hyphen_values = true, requires = "qy", group = "points")]
    qx: Vec<f64>,
    /// One for each of --qx.
    #[arg(long, value_delimiter = ',', allow_hyphen_values = true, requires = "qx")]
    qy: Vec<f64>,
    /// A square detector of so many pixels a side, out to --q-max, row by row.
    #[arg(long, value_parser = clap::value_parser!(u16).range(2..=4096), group = "points")]
    detector: Option<u16>,
    /// The q at the detector's edges, in 1/Å.
    #[arg(long, default_value_t = 0.1)]
    q_max: f64,
    /// Fits a text file whose columns are q, I and dI, starting from the parameters.
    #[arg(long, value_name = "FILE", group = "points")]
    fit: Option<PathBuf>,
    /// What a fit may change. By default the scale, the background, the sizes, and their widths that are above 0.
    #[arg(long, value_delimiter = ',', requires = "fit")]
    free: Vec<String>,
    /// Leaves out the polydispersity points whose weight is not above this.
    #[arg(long, default_value_t = 1e-5)]
    cutoff: f64,
    /// The precision.
    #[arg(long, default_value = "f64", value_parser = ["f32", "f64"])]
    dtype: String,
    /// auto, cpu, vulkan or vulkan:N
    #[arg(long, default_value = "auto")]
    device: String,
    /// The threads of the CPU device.
    #[arg(long)]
    threads: Option<NonZeroUsize>,
    /// Draws the curve or the detector's image.
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "scattering.png")]
    plot: Option<PathBuf>,
    /// Repeats the computation so many times, and reports the median time and the peak memory.
    #[arg(long, conflicts_with = "fit")]
    runs: Option<NonZeroUsize>,
    /// Prints the result as JSON.
    #[arg(long)]
    json: bool,
}

/// What `--json` prints.
#[derive(Serialize)]
struct IntensityReport<'a> {
    intensity: &'a [f64],
    #[serde(flatten)]
    timing: Option<Timing>,
}

#[derive(Serialize)]
struct Timing {
    median_ms: f64,
    peak_memory_bytes: Option<u64>,
}

/// What `--json` prints with `--fit`.
#[derive(Serialize)]
struct FitReport<'a> {
    parameters: BTreeMap<&'a str, f64>,
    errors: BTreeMap<&'a str, f64>,
    reduced_chi_square: f64,
    intensity: &'a [f64],
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let parameters = Parameters::parse(arguments.particle, &arguments.parameters)?;
    let detector = arguments.detector_points()?;
    // Check the arguments before a device is opened, which takes a while.
    parameters.grids(detector.is_some())?;
    let mut all_q = arguments.q.iter().chain(detector.iter().flatten().flatten());
    ensure!(all_q.all(|q| q.is_finite()), "every q must be finite");
    ensure!(arguments.cutoff >= 0.0, "the cutoff cannot be {}", arguments.cutoff);

    let mut options = Options::default();
    options.strict = true;
    let device = Device::new(backends(&arguments.device, arguments.threads)?, options);
    let dtype = if arguments.dtype == "f32" { DType::F32 } else { DType::F64 };
    let description = Description { particle: arguments.particle, dtype, is_2d: detector.is_some(), free: Vec::new() };
    let text = match &arguments.fit {
        Some(file) => run_fit(&arguments, description, &device, &parameters, file)?,
        None => compute(&arguments, description, &device, &parameters, detector.as_deref())?,
    };
    Ok(writeln!(std::io::stdout(), "{text}")?)
}

impl Arguments {
    /// The `[qx, qy]` of a 2-D pattern, or `None` for a 1-D curve.
    fn detector_points(&self) -> Result<Option<Vec<[f64; 2]>>> {
        if let Some(side) = self.detector {
            let q_at = |pixel: u16| self.q_max * (2.0 * f64::from(pixel) / f64::from(side - 1) - 1.0);
            let mut points = Vec::new();
            for row in 0..side {
                for column in 0..side {
                    points.push([q_at(column), q_at(row)]);
                }
            }
            return Ok(Some(points));
        }
        ensure!(self.qx.len() == self.qy.len(), "there are {} values of qx and {} of qy", self.qx.len(), self.qy.len());
        if self.qx.is_empty() {
            return Ok(None);
        }
        Ok(Some(self.qx.iter().zip(&self.qy).map(|(&qx, &qy)| [qx, qy]).collect()))
    }

    /// The q of a 1-D curve. The default ones are evenly spaced on a logarithmic axis.
    fn curve_points(&self) -> Vec<f64> {
        if self.q.is_empty() {
            (0..200).map(|i| 0.001 * 500f64.powf(f64::from(i) / 199.0)).collect()
        } else {
            self.q.clone()
        }
    }
}

fn line(name: &'static str, q: &[f64], intensity: &[f64]) -> Line {
    Line { name, points: q.iter().copied().zip(intensity.iter().copied()).collect() }
}

/// Computes the intensity for given parameters, and returns the text to print.
fn compute(
    arguments: &Arguments,
    description: Description,
    device: &Device,
    parameters: &Parameters,
    detector: Option<&[[f64; 2]]>,
) -> Result<String> {
    let q = arguments.curve_points();
    let points = match detector {
        Some(pixels) => Points::Detector(pixels),
        None => Points::Curve(&q),
    };
    let dtype = description.dtype;
    let calculator = Calculator::new(description, device.clone(), arguments.cutoff)?;
    let intensity = calculator.run(parameters, points)?.remove(0);
    ensure!(intensity.iter().all(|value| value.is_finite()), "the intensity overflows {dtype} for these parameters");

    let mut timing = None;
    if let Some(runs) = arguments.runs {
        let mut times = Vec::new();
        for _ in 0..runs.get() {
            let started = Instant::now();
            calculator.run(parameters, points)?;
            times.push(started.elapsed());
        }
        times.sort();
        let median_ms = times[times.len() / 2].as_secs_f64() * 1e3;
        let peak_memory_bytes = backends("cpu", NonZeroUsize::new(1))?[0].memory().peak;
        match peak_memory_bytes {
            Some(bytes) => eprintln!("{median_ms} ms, {bytes} bytes at the peak"),
            None => eprintln!("{median_ms} ms"),
        }
        timing = Some(Timing { median_ms, peak_memory_bytes });
    }
    if let Some(path) = &arguments.plot {
        match points {
            Points::Detector(pixels) => plot::heat_map(path, &DETECTOR_AXES, pixels, &intensity)?,
            Points::Curve(q) => plot::log_log(path, &CURVE_AXES, vec![line("model", q, &intensity)])?,
        }
    }
    if arguments.json {
        return Ok(serde_json::to_string(&IntensityReport { intensity: &intensity, timing })?);
    }
    let mut rows = Vec::new();
    for (i, value) in intensity.iter().enumerate() {
        rows.push(match points {
            Points::Detector(pixels) => format!("{:.6e} {:.6e} {value:.9e}", pixels[i][0], pixels[i][1]),
            Points::Curve(q) => format!("{:.6e} {value:.9e}", q[i]),
        });
    }
    Ok(rows.join("\n"))
}

/// Fits the measurement in `file`, and returns the text to print.
fn run_fit(
    arguments: &Arguments,
    mut description: Description,
    device: &Device,
    start: &Parameters,
    file: &Path,
) -> Result<String> {
    let data = Measurement::read(file)?;
    if data.skipped > 0 {
        eprintln!(
            "{}: left out {} rows that are incomplete or not finite, or whose dI is not positive",
            file.display(),
            data.skipped
        );
    }
    if arguments.free.is_empty() {
        description.free = description.inputs();
        description.free.retain(|name| !name.starts_with("sld") && (!name.ends_with("_pd") || start.get(name) > 0.0));
    } else {
        description.free.clone_from(&arguments.free);
    }
    let fit = fit::fit(&description, device, arguments.cutoff, start, &data)?;
    if let Some(path) = &arguments.plot {
        let lines = vec![line("measured", &data.q, &data.intensity), line("fit", &data.q, &fit.intensity)];
        plot::log_log(path, &CURVE_AXES, lines)?;
    }

    if arguments.json {
        let names = || description.free.iter().map(String::as_str);
        let report = FitReport {
            parameters: names().map(|name| (name, fit.parameters.get(name))).collect(),
            errors: names().zip(fit.errors.iter().copied()).collect(),
            reduced_chi_square: fit.reduced_chi_square,
            intensity: &fit.intensity,
        };
        return Ok(serde_json::to_string(&report)?);
    }
    let mut rows = Vec::new();
    for (name, error) in description.free.iter().zip(&fit.errors) {
        rows.push(format!("{name} = {:.6e} ± {error:.1e}", fit.parameters.get(name)));
    }
    rows.push(format!("χ² for each degree of freedom: {:.4}", fit.reduced_chi_square));
    Ok(rows.join("\n"))
}
