//! Recovers parameters from a measurement by Levenberg and Marquardt's method, on exact derivatives.
//!
//! The fringes of a form factor give χ² many minima, so the search also starts from the best of a coarse scan of sizes,
//! and then hops from fringe to fringe.

use anyhow::{Context, Result, ensure};
use ferrule_api::Device;

use crate::intensity::{Calculator, Description, Points};
use crate::measurement::Measurement;
use crate::parameters::Parameters;

/// The scan covers sizes from so many times less to so many times more than the given ones.
const SCAN_REACH: f64 = 8.0;
/// A hop looks so many times `1 / q` to each side of a size, for the greatest q. Minima lie π or 2π of those apart.
const HOP_REACH: i32 = 32;
const MOST_STEPS: usize = 100;

pub(crate) struct Fit {
    pub(crate) parameters: Parameters,
    /// The standard error of each free parameter: NaN where the data does not determine them.
    pub(crate) errors: Vec<f64>,
    /// χ² for each degree of freedom.
    pub(crate) reduced_chi_square: f64,
    pub(crate) intensity: Vec<f64>,
}

struct Problem<'a> {
    data: &'a Measurement,
    free: &'a [String],
    values: Calculator,
    slopes: Calculator,
}

pub(crate) fn fit(
    description: &Description,
    device: &Device,
    cutoff: f64,
    start: &Parameters,
    data: &Measurement,
) -> Result<Fit> {
    let free = &description.free;
    let inputs = description.inputs();
    for (position, name) in free.iter().enumerate() {
        ensure!(inputs.contains(name), "{name:?} cannot be fitted; these can: {}", inputs.join(", "));
        ensure!(!free[..position].contains(name), "{name} is listed twice");
        ensure!(!name.ends_with("_pd") || start.get(name) > 0.0, "{name} needs a start above 0 to be fitted");
    }
    ensure!(data.q.len() > free.len(), "{} points cannot determine {} parameters", data.q.len(), free.len());
    let calculator = |description: Description| Calculator::new(description, device.clone(), cutoff);
    let values = calculator(Description { free: Vec::new(), ..description.clone() })?;
    let problem = Problem { data, free, values, slopes: calculator(description.clone())? };
    let ends = problem.starts(start)?.into_iter().map(|start| problem.descend(start)).collect::<Result<Vec<_>>>()?;
    let best = ends.into_iter().filter(|fit| fit.reduced_chi_square.is_finite());
    let best = best.min_by(|a, b| a.reduced_chi_square.total_cmp(&b.reduced_chi_square));
    problem.hop(best.context("the model is not finite at the start")?)
}

impl Problem<'_> {
    fn is_free(&self, name: &str) -> bool {
        self.free.iter().any(|own| own == name)
    }

    fn free_sizes(&self, parameters: &Parameters) -> Vec<&'static str> {
        parameters.particle.sizes().iter().map(|(name, _)| *name).filter(|name| self.is_free(name)).collect()
    }

    fn curve(&self, parameters: &Parameters) -> Result<Vec<f64>> {
        Ok(self.values.run(parameters, Points::Curve(&self.data.q))?.remove(0))
    }

    /// The inner product of two curves, in units of the errors.
    fn dot(&self, a: &[f64], b: &[f64]) -> f64 {
        a.iter().zip(b).zip(&self.data.error).map(|((a, b), error)| a * b / (error * error)).sum()
    }

    fn residuals(&self, curve: &[f64]) -> Vec<f64> {
        self.data.intensity.iter().zip(curve).map(|(measured, model)| measured - model).collect()
    }

    fn chi_square(&self, curve: &[f64]) -> f64 {
        self.dot(&self.residuals(curve), &self.residuals(curve))
    }

    /// The normal equations for steps along `columns` from `curve`.
    fn equations(&self, columns: &[Vec<f64>], curve: &[f64]) -> (Vec<Vec<f64>>, Vec<f64>) {
        let row =
            |a: &Vec<f64>| (columns.iter().map(|b| self.dot(a, b)).collect(), self.dot(a, &self.residuals(curve)));
        columns.iter().map(row).unzip()
    }

    /// `given`, and the best few points of the scan.
    fn starts(&self, given: &Parameters) -> Result<Vec<Parameters>> {
        let sizes = self.free_sizes(given);
        let steps: usize = if sizes.len() == 1 { 97 } else { 15 };
        let mut scanned = Vec::new();
        for point in 0..steps.pow(sizes.len() as u32) {
            let mut trial = given.clone();
            for (axis, name) in (0..).zip(&sizes) {
                let share = (point / steps.pow(axis) % steps) as f64 / (steps - 1) as f64;
                trial.set(name, given.get(name) * SCAN_REACH.powf(2.0 * share - 1.0))?;
            }
            scanned.push(self.levelled(trial)?);
        }
        scanned.retain(|(chi_square, _)| chi_square.is_finite());
        scanned.sort_by(|a, b| a.0.total_cmp(&b.0));
        Ok([self.levelled(given.clone())?]
            .into_iter()
            .chain(scanned.into_iter().take(4))
            .map(|(_, trial)| trial)
            .collect())
    }

    /// Moves on to a neighbouring minimum along one size for as long as there is a lower one.
    fn hop(&self, mut best: Fit) -> Result<Fit> {
        let step = self.data.q.iter().fold(0.0, |most, q| q.abs().max(most)).recip();
        for _ in 0..MOST_STEPS {
            let mut lowest = (self.chi_square(&best.intensity) * 0.999, None);
            for name in self.free_sizes(&best.parameters) {
                let sizes = (-HOP_REACH..=HOP_REACH).map(|k| best.parameters.get(name) + f64::from(k) * step);
                for size in sizes.filter(|size| size.is_normal() && *size > 0.0) {
                    let mut trial = best.parameters.clone();
                    trial.set(name, size)?;
                    let (chi_square, trial) = self.levelled(trial)?;
                    if chi_square < lowest.0 {
                        lowest = (chi_square, Some(trial));
                    }
                }
            }
            let Some(start) = lowest.1 else { break };
            best = self.descend(start)?;
        }
        Ok(best)
    }

    /// With the best scale and background, as far as they are free, and its χ².
    fn levelled(&self, mut trial: Parameters) -> Result<(f64, Parameters)> {
        let mut curve = self.curve(&trial)?;
        let unit = curve.iter().map(|value| (value - trial.get("background")) / trial.get("scale")).collect();
        let linear = [("scale", unit), ("background", vec![1.0; curve.len()])];
        let (names, columns): (Vec<_>, Vec<Vec<f64>>) =
            linear.into_iter().filter(|(name, _)| self.is_free(name)).unzip();
        let (matrix, slope) = self.equations(&columns, &curve);
        for ((name, column), step) in names.into_iter().zip(&columns).zip(solve(matrix, slope).unwrap_or_default()) {
            trial.set(name, trial.get(name) + step)?;
            for (value, change) in curve.iter_mut().zip(column) {
                *value += step * change;
            }
        }
        Ok((self.chi_square(&curve), trial))
    }

    fn descend(&self, mut parameters: Parameters) -> Result<Fit> {
        let mut damping = 1e-3;
        let mut steps = 0;
        loop {
            let mut columns = self.slopes.run(&parameters, Points::Curve(&self.data.q))?;
            let intensity = columns.remove(0);
            let chi_square = self.chi_square(&intensity);
            let (matrix, slope) = self.equations(&columns, &intensity);
            let mut better = None;
            while better.is_none() && damping < 1e9 && steps < MOST_STEPS {
                let mut damped = matrix.clone();
                for (i, row) in damped.iter_mut().enumerate() {
                    row[i] = row[i] * (1.0 + damping) + f64::MIN_POSITIVE;
                }
                let trial = solve(damped, slope.clone()).map(|step| self.moved(&parameters, &step)).transpose()?;
                // A trial that the model refuses, such as one of huge sizes, is just no improvement.
                better = trial.filter(|trial| {
                    self.curve(trial).is_ok_and(|curve| self.chi_square(&curve) < chi_square * (1.0 - 1e-9))
                });
                damping *= if better.is_some() { 0.1 } else { 10.0 };
            }
            let Some(better) = better else {
                let variance = |i: usize| {
                    Some(solve(matrix.clone(), (0..slope.len()).map(|j| f64::from(u8::from(i == j))).collect())?[i])
                };
                let errors = (0..slope.len()).map(|i| variance(i).map_or(f64::NAN, f64::sqrt)).collect();
                let reduced_chi_square = chi_square / (intensity.len() - slope.len()) as f64;
                return Ok(Fit { parameters, errors, reduced_chi_square, intensity });
            };
            (parameters, steps) = (better, steps + 1);
        }
    }

    /// A magnitude changes at most fourfold in a step, so it stays positive.
    fn moved(&self, from: &Parameters, step: &[f64]) -> Result<Parameters> {
        let mut to = from.clone();
        for (name, change) in self.free.iter().zip(step) {
            let old = from.get(name);
            to.set(
                name,
                if from.is_magnitude(name) { (old + change).clamp(old / 4.0, old * 4.0) } else { old + change },
            )?;
        }
        Ok(to)
    }
}

/// Gaussian elimination, for a matrix that is positive definite.
fn solve(mut matrix: Vec<Vec<f64>>, mut right: Vec<f64>) -> Option<Vec<f64>> {
    for pivot in 0..right.len() {
        let row = matrix[pivot].clone();
        for other in (0..right.len()).filter(|&other| other != pivot) {
            let factor = matrix[other][pivot] / row[pivot];
            for (own, value) in matrix[other].iter_mut().zip(&row) {
                *own -= factor * value;
            }
            right[other] -= factor * right[pivot];
        }
    }
    right
        .iter()
        .enumerate()
        .map(|(i, value)| Some(value / matrix[i][i]).filter(|x| x.is_finite() && matrix[i][i] > 0.0))
        .collect()
}
