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

use std::io::Write;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::Parser;
use ferrule_api::{DType, Device, Options, backends};
use serde_json::json;

use crate::intensity::{Calculator, Description, Points};
use crate::measurement::Measurement;
use crate::parameters::Parameters;
use crate::particles::Particle;
use crate::plot::Axis;

const CURVE_AXES: [Axis<'_>; 2] =
    [Axis { label: "q, 1/A", is_logarithmic: true }, Axis { label: "I, 1/cm", is_logarithmic: true }];

/// Computes, draws or fits the small-angle scattering of a particle, with sasmodels' parameters.
#[derive(Parser)]
struct Arguments {
    particle: Particle,
    /// NAME=VALUE, such as radius=120. NAME_pd, NAME_pd_n and NAME_pd_nsigma disperse a size or an angle.
    parameters: Vec<String>,
    /// The sizes of q for a curve, in 1/Å. Without any points, there are 200 from 0.001 to 0.5.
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
    #[arg(long, default_value_t = 0.1)]
    q_max: f64,
    /// Fits a text file whose columns are q, I and dI, starting from the parameters.
    #[arg(long, value_name = "FILE", group = "points")]
    fit: Option<PathBuf>,
    /// What a fit may change. By default the scale, the background, the sizes, and their widths that are above 0.
    #[arg(long, value_delimiter = ',', requires = "fit")]
    free: Vec<String>,
    /// Leaves out the dispersion's points whose weight is not above this.
    #[arg(long, default_value_t = 1e-5)]
    cutoff: f64,
    #[arg(long, default_value = "f64", value_parser = ["f32", "f64"])]
    dtype: String,
    #[arg(long, default_value = "auto")]
    device: String,
    #[arg(long)]
    threads: Option<NonZeroUsize>,
    /// Draws the curve or the detector's image.
    #[arg(long, value_name = "FILE", num_args = 0..=1, default_missing_value = "scattering.png")]
    plot: Option<PathBuf>,
    /// Computes it so many more times, and gives their median time and the peak memory.
    #[arg(long, conflicts_with = "fit")]
    runs: Option<NonZeroUsize>,
    #[arg(long)]
    json: bool,
}

fn main() -> Result<()> {
    let arguments = Arguments::parse();
    let parameters = Parameters::parse(arguments.particle, &arguments.parameters)?;
    let plane = arguments.plane()?;
    // Before a device is opened, so that a refusal is quick.
    parameters.grids(plane.is_some())?;
    ensure!(
        arguments.q.iter().chain(plane.iter().flatten().flatten()).all(|q| q.is_finite()),
        "every q must be finite"
    );
    ensure!(arguments.cutoff >= 0.0, "the cutoff cannot be {}", arguments.cutoff);

    let mut options = Options::default();
    options.strict = true;
    let device = Device::new(backends(&arguments.device, arguments.threads)?, options);
    let dtype = if arguments.dtype == "f32" { DType::F32 } else { DType::F64 };
    let description = Description { particle: arguments.particle, dtype, is_planar: plane.is_some(), free: Vec::new() };
    let text = match &arguments.fit {
        Some(file) => fitted(&arguments, description, &device, &parameters, file)?,
        None => computed(&arguments, description, &device, &parameters, plane)?,
    };
    Ok(writeln!(std::io::stdout(), "{text}")?)
}

impl Arguments {
    fn plane(&self) -> Result<Option<Vec<[f64; 2]>>> {
        if let Some(side) = self.detector {
            let along = || (0..side).map(|i| self.q_max * (2.0 * f64::from(i) / f64::from(side - 1) - 1.0));
            return Ok(Some(along().flat_map(|qy| along().map(move |qx| [qx, qy])).collect()));
        }
        ensure!(self.qx.len() == self.qy.len(), "there are {} values of qx and {} of qy", self.qx.len(), self.qy.len());
        Ok((!self.qx.is_empty()).then(|| self.qx.iter().zip(&self.qy).map(|(&qx, &qy)| [qx, qy]).collect()))
    }
}

fn curve(q: &[f64], intensity: &[f64]) -> Vec<[f64; 2]> {
    q.iter().zip(intensity).map(|(&q, &intensity)| [q, intensity]).collect()
}

fn computed(
    arguments: &Arguments,
    description: Description,
    device: &Device,
    parameters: &Parameters,
    plane: Option<Vec<[f64; 2]>>,
) -> Result<String> {
    let usual = || (0..200).map(|i| 0.001 * 500f64.powf(f64::from(i) / 199.0)).collect();
    let q: Vec<f64> = if arguments.q.is_empty() { usual() } else { arguments.q.clone() };
    let points = plane.as_deref().map_or(Points::Curve(&q), Points::Plane);
    let dtype = description.dtype;
    let calculator = Calculator::new(description, device.clone(), arguments.cutoff)?;
    let intensity = calculator.run(parameters, points)?.remove(0);
    ensure!(intensity.iter().all(|value| value.is_finite()), "the intensity overflows {dtype} for these parameters");

    let mut report = json!({ "intensity": intensity });
    if let Some(runs) = arguments.runs {
        let timed = |_| {
            let started = Instant::now();
            calculator.run(parameters, points).map(|_| started.elapsed())
        };
        let mut times = (0..runs.get()).map(timed).collect::<Result<Vec<_>>>()?;
        times.sort();
        report["median_ms"] = json!(times[times.len() / 2].as_secs_f64() * 1e3);
        report["peak_memory_bytes"] = json!(backends("cpu", NonZeroUsize::new(1))?[0].memory().peak);
        eprintln!("{} ms, {} bytes at the peak", report["median_ms"], report["peak_memory_bytes"]);
    }
    match (&arguments.plot, &plane) {
        (Some(path), Some(plane)) => {
            let axes = ["qx, 1/A", "qy, 1/A"].map(|label| Axis { label, is_logarithmic: false });
            plot::heat_map(path, axes, plane, &intensity)?;
        }
        (Some(path), None) => plot::lines(path, CURVE_AXES, &[curve(&q, &intensity)])?,
        (None, _) => {}
    }
    let place = |point: usize| {
        plane.as_ref().map_or_else(
            || format!("{:.6e}", q[point]),
            |plane| format!("{:.6e} {:.6e}", plane[point][0], plane[point][1]),
        )
    };
    let lines = intensity.iter().enumerate().map(|(point, value)| format!("{} {value:.9e}", place(point)));
    Ok(if arguments.json { report.to_string() } else { Vec::from_iter(lines).join("\n") })
}

fn fitted(
    arguments: &Arguments,
    mut description: Description,
    device: &Device,
    start: &Parameters,
    file: &Path,
) -> Result<String> {
    let data = Measurement::read(file)?;
    if data.skipped > 0 {
        eprintln!("{}: left out {} rows that are not finite or whose dI is not positive", file.display(), data.skipped);
    }
    let is_usual = |name: &String| !name.starts_with("sld") && (!name.ends_with("_pd") || start.get(name) > 0.0);
    description.free = if arguments.free.is_empty() {
        description.inputs().into_iter().filter(is_usual).collect()
    } else {
        arguments.free.clone()
    };
    let fit = fit::fit(&description, device, arguments.cutoff, start, &data)?;
    if let Some(path) = &arguments.plot {
        plot::lines(path, CURVE_AXES, &[curve(&data.q, &data.intensity), curve(&data.q, &fit.intensity)])?;
    }
    let found = || {
        description.free.iter().zip(&fit.errors).map(|(name, error)| (name.clone(), fit.parameters.get(name), *error))
    };
    if arguments.json {
        let (values, errors): (serde_json::Map<_, _>, serde_json::Map<_, _>) =
            found().map(|(name, value, error)| ((name.clone(), json!(value)), (name, json!(error)))).unzip();
        return Ok(json!({ "parameters": values, "errors": errors, "reduced_chi_square": fit.reduced_chi_square, "intensity": fit.intensity }).to_string());
    }
    let lines = found().map(|(name, value, error)| format!("{name} = {value:.6e} ± {error:.1e}\n"));
    Ok(format!("{}χ² for each degree of freedom: {:.4}", String::from_iter(lines), fit.reduced_chi_square))
}
