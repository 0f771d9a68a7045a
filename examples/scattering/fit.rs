//! Least-squares fitting with the Levenberg–Marquardt method, on a Jacobian from automatic differentiation.
//!
//! The fringes of a form factor give χ² many local minima, so the fit also starts from the best points of a coarse
//! scan of sizes, and then hops from fringe to fringe.

use anyhow::{Context, Result, ensure};
use ferrule_api::Device;

use crate::intensity::{Calculator, Description, Points};
use crate::measurement::Measurement;
use crate::parameters::Parameters;

/// The scan covers the given sizes divided and multiplied by up to this factor.
const SCAN_FACTOR: f64 = 8.0;
/// The number of the scan's best points from which a fit starts.
const SCAN_STARTS: usize = 4;
/// A hop looks so many times `1 / q` to each side of a size, for the greatest q. Minima lie π or 2π of those apart.
const HOP_RANGE: i32 = 32;
const MAX_ITERATIONS: usize = 100;
const MAX_DAMPING: f64 = 1e9;

pub(crate) struct Fit {
    pub(crate) parameters: Parameters,
    /// The standard error of each free parameter: NaN where the data does not determine them.
    pub(crate) errors: Vec<f64>,
    /// χ² per degree of freedom.
    pub(crate) reduced_chi_square: f64,
    pub(crate) intensity: Vec<f64>,
}

/// A possible starting point.
struct Candidate {
    parameters: Parameters,
    chi_square: f64,
}

struct Problem<'a> {
    data: &'a Measurement,
    free: &'a [String],
    /// Computes the intensity alone.
    model: Calculator,
    /// Computes the intensity and the columns of its Jacobian.
    model_with_jacobian: Calculator,
}

/// Fits the description's free parameters to `data`.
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

    let without_jacobian = Description { free: Vec::new(), ..description.clone() };
    let problem = Problem {
        data,
        free,
        model: Calculator::new(without_jacobian, device.clone(), cutoff)?,
        model_with_jacobian: Calculator::new(description.clone(), device.clone(), cutoff)?,
    };
    let mut fits = Vec::new();
    for candidate in problem.starting_points(start)? {
        let fit = problem.levenberg_marquardt(candidate.parameters)?;
        if fit.reduced_chi_square.is_finite() {
            fits.push(fit);
        }
    }
    let best = fits.into_iter().min_by(|a, b| a.reduced_chi_square.total_cmp(&b.reduced_chi_square));
    problem.hop(best.context("the model is not finite at the start")?)
}

impl Problem<'_> {
    fn is_free(&self, name: &str) -> bool {
        self.free.iter().any(|free| free == name)
    }

    fn free_sizes(&self, parameters: &Parameters) -> Vec<&'static str> {
        parameters.particle.sizes().iter().map(|(name, _)| *name).filter(|name| self.is_free(name)).collect()
    }

    fn curve(&self, parameters: &Parameters) -> Result<Vec<f64>> {
        Ok(self.model.run(parameters, Points::Curve(&self.data.q))?.remove(0))
    }

    /// The inner product of two curves, weighted by `1 / dI²`.
    fn dot(&self, a: &[f64], b: &[f64]) -> f64 {
        a.iter().zip(b).zip(&self.data.error).map(|((a, b), error)| a * b / (error * error)).sum()
    }

    fn residuals(&self, curve: &[f64]) -> Vec<f64> {
        self.data.intensity.iter().zip(curve).map(|(measured, model)| measured - model).collect()
    }

    fn chi_square(&self, curve: &[f64]) -> f64 {
        let residuals = self.residuals(curve);
        self.dot(&residuals, &residuals)
    }

    /// The equations for a step from `curve`, given the columns of the Jacobian there.
    fn normal_equations(&self, jacobian: &[Vec<f64>], curve: &[f64]) -> NormalEquations {
        let residuals = self.residuals(curve);
        let mut equations = NormalEquations { matrix: Vec::new(), right_side: Vec::new() };
        for column in jacobian {
            equations.matrix.push(jacobian.iter().map(|other| self.dot(column, other)).collect());
            equations.right_side.push(self.dot(column, &residuals));
        }
        equations
    }

    /// `given`, and the best few points of a logarithmic grid over the free sizes.
    fn starting_points(&self, given: &Parameters) -> Result<Vec<Candidate>> {
        let sizes = self.free_sizes(given);
        let steps: usize = if sizes.len() == 1 { 97 } else { 15 };
        let mut candidates = Vec::new();
        for point in 0..steps.pow(sizes.len() as u32) {
            let mut trial = given.clone();
            for (axis, name) in (0..).zip(&sizes) {
                let fraction = (point / steps.pow(axis) % steps) as f64 / (steps - 1) as f64;
                trial.set(name, given.get(name) * SCAN_FACTOR.powf(2.0 * fraction - 1.0))?;
            }
            candidates.push(self.fit_linear_parameters(trial)?);
        }
        candidates.retain(|candidate| candidate.chi_square.is_finite());
        candidates.sort_by(|a, b| a.chi_square.total_cmp(&b.chi_square));
        candidates.truncate(SCAN_STARTS);
        candidates.insert(0, self.fit_linear_parameters(given.clone())?);
        Ok(candidates)
    }

    /// Moves on to a neighbouring minimum along one size for as long as there is a lower one.
    fn hop(&self, mut best: Fit) -> Result<Fit> {
        let max_q = self.data.q.iter().fold(0.0, |max, q| q.abs().max(max));
        let step = max_q.recip();
        for _ in 0..MAX_ITERATIONS {
            let mut to_beat = self.chi_square(&best.intensity) * 0.999;
            let mut next_start = None;
            for name in self.free_sizes(&best.parameters) {
                let sizes = (-HOP_RANGE..=HOP_RANGE).map(|k| best.parameters.get(name) + f64::from(k) * step);
                for size in sizes.filter(|size| size.is_normal() && *size > 0.0) {
                    let mut trial = best.parameters.clone();
                    trial.set(name, size)?;
                    let candidate = self.fit_linear_parameters(trial)?;
                    if candidate.chi_square < to_beat {
                        to_beat = candidate.chi_square;
                        next_start = Some(candidate.parameters);
                    }
                }
            }
            let Some(start) = next_start else { break };
            best = self.levenberg_marquardt(start)?;
        }
        Ok(best)
    }

    /// Finds the best scale and background, as far as they are free. The model is linear in them, so one step does it.
    fn fit_linear_parameters(&self, mut parameters: Parameters) -> Result<Candidate> {
        let mut curve = self.curve(&parameters)?;
        let mut names = Vec::new();
        let mut jacobian: Vec<Vec<f64>> = Vec::new();
        if self.is_free("scale") {
            let scale = parameters.get("scale");
            let background = parameters.get("background");
            names.push("scale");
            jacobian.push(curve.iter().map(|value| (value - background) / scale).collect());
        }
        if self.is_free("background") {
            names.push("background");
            jacobian.push(vec![1.0; curve.len()]);
        }
        if let Some(steps) = self.normal_equations(&jacobian, &curve).solve() {
            for ((name, column), step) in names.into_iter().zip(&jacobian).zip(steps) {
                parameters.set(name, parameters.get(name) + step)?;
                for (value, derivative) in curve.iter_mut().zip(column) {
                    *value += step * derivative;
                }
            }
        }
        Ok(Candidate { parameters, chi_square: self.chi_square(&curve) })
    }

    /// Descends to the nearest local minimum of χ².
    fn levenberg_marquardt(&self, mut parameters: Parameters) -> Result<Fit> {
        let mut damping = 1e-3;
        let mut iterations = 0;
        loop {
            let mut jacobian = self.model_with_jacobian.run(&parameters, Points::Curve(&self.data.q))?;
            let intensity = jacobian.remove(0);
            let chi_square = self.chi_square(&intensity);
            let equations = self.normal_equations(&jacobian, &intensity);

            // More damping gives a shorter step. Raise it until a step lowers χ².
            let mut improved = None;
            while improved.is_none() && damping < MAX_DAMPING && iterations < MAX_ITERATIONS {
                if let Some(step) = equations.damped(damping).solve() {
                    let trial = self.apply_step(&parameters, &step)?;
                    // A trial that the model refuses, such as one of huge sizes, is just no improvement.
                    if self.curve(&trial).is_ok_and(|curve| self.chi_square(&curve) < chi_square * (1.0 - 1e-9)) {
                        improved = Some(trial);
                    }
                }
                damping *= if improved.is_some() { 0.1 } else { 10.0 };
            }
            let Some(improved) = improved else {
                let reduced_chi_square = chi_square / (intensity.len() - self.free.len()) as f64;
                return Ok(Fit { parameters, errors: equations.standard_errors(), reduced_chi_square, intensity });
            };
            parameters = improved;
            iterations += 1;
        }
    }

    /// A magnitude changes at most fourfold in a step, so it stays positive.
    fn apply_step(&self, from: &Parameters, step: &[f64]) -> Result<Parameters> {
        let mut to = from.clone();
        for (name, change) in self.free.iter().zip(step) {
            let old = from.get(name);
            let mut new = old + change;
            if from.is_magnitude(name) {
                new = new.clamp(old / 4.0, old * 4.0);
            }
            to.set(name, new)?;
        }
        Ok(to)
    }
}

/// `JᵀWJ · step = JᵀW · residuals`, for the Jacobian J and the weights W.
#[derive(Clone)]
struct NormalEquations {
    matrix: Vec<Vec<f64>>,
    right_side: Vec<f64>,
}

impl NormalEquations {
    fn damped(&self, damping: f64) -> Self {
        let mut damped = self.clone();
        for (i, row) in damped.matrix.iter_mut().enumerate() {
            row[i] = row[i] * (1.0 + damping) + f64::MIN_POSITIVE;
        }
        damped
    }

    /// Gauss–Jordan elimination. It gives `None` unless the matrix is positive definite.
    fn solve(self) -> Option<Vec<f64>> {
        let Self { mut matrix, mut right_side } = self;
        let size = right_side.len();
        for pivot in 0..size {
            let pivot_row = matrix[pivot].clone();
            for row in (0..size).filter(|&row| row != pivot) {
                let factor = matrix[row][pivot] / pivot_row[pivot];
                for (value, pivot_value) in matrix[row].iter_mut().zip(&pivot_row) {
                    *value -= factor * pivot_value;
                }
                right_side[row] -= factor * right_side[pivot];
            }
        }
        let solution: Vec<f64> = (0..size).map(|i| right_side[i] / matrix[i][i]).collect();
        let is_solved = (0..size).all(|i| matrix[i][i] > 0.0 && solution[i].is_finite());
        if is_solved { Some(solution) } else { None }
    }

    /// The square roots of the diagonal of the covariance matrix, which is the inverse of `JᵀWJ`.
    fn standard_errors(&self) -> Vec<f64> {
        let size = self.right_side.len();
        let mut errors = Vec::new();
        for i in 0..size {
            let mut unit = vec![0.0; size];
            unit[i] = 1.0;
            let column = Self { matrix: self.matrix.clone(), right_side: unit }.solve();
            errors.push(column.map_or(f64::NAN, |column| column[i].sqrt()));
        }
        errors
    }
}
