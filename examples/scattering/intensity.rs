//! Builds the intensity as a ferrule model, and runs it.
//!
//! Every number is an input and every count a symbol, so a model is compiled once for a particle and a precision.

use std::collections::HashMap;

use anyhow::{Result, ensure};
use ferrule_api::graph::{self, Builder, Expr, Formula, Size, Var, shape};
use ferrule_api::train::gradients;
use ferrule_api::{DType, Device, Model, Tensor};

use crate::parameters::{Grid, Parameters};
use crate::particles::Particle;
use crate::special::{directions, quadrature_points};

/// The limit on the quadrature points of an orientational average.
const MAX_DIRECTIONS: usize = 1 << 20;

/// Where the intensity is wanted.
#[derive(Clone, Copy)]
pub(crate) enum Points<'a> {
    /// At these magnitudes of q, averaged over all orientations.
    Curve(&'a [f64]),
    /// At these `(qx, qy)`.
    Detector(&'a [[f64; 2]]),
}

/// What a model is compiled for.
#[derive(Clone)]
pub(crate) struct Description {
    pub(crate) particle: Particle,
    pub(crate) dtype: DType,
    /// Whether it computes a detector's pattern instead of a curve.
    pub(crate) is_2d: bool,
    /// The parameters of a fit. The intensity's derivative with respect to each is a further output.
    pub(crate) free: Vec<String>,
}

/// One parameter's distribution, as inputs of the graph.
struct Distribution<'g> {
    mean: Var<'g>,
    /// The standard deviation: relative for a size, and in degrees for an angle.
    width: Var<'g>,
    offsets: Var<'g>,
    weights: Var<'g>,
}

/// The quadrature rule of an orientational average, as inputs of the graph.
struct Directions<'g> {
    sines: Var<'g>,
    cosines: Var<'g>,
    weights: Var<'g>,
}

impl Description {
    /// The parameters that are inputs.
    pub(crate) fn inputs(&self) -> Vec<String> {
        let mut names: Vec<String> = vec!["scale".into(), "background".into(), "sld".into(), "sld_solvent".into()];
        for name in Parameters::dispersed(self.particle, self.is_2d) {
            names.push(name.into());
            names.push(format!("{name}_pd"));
        }
        names
    }

    /// The inputs that hold q. A curve has only its magnitude, in the first.
    fn q_inputs(&self) -> &'static [&'static str] {
        if self.is_2d { &["qx", "qy"] } else { &["qx"] }
    }

    fn averages_orientations(&self) -> bool {
        self.particle.has_axis() && !self.is_2d
    }

    pub(crate) fn model(&self) -> Result<Model> {
        let g = Builder::new();
        self.build(&g)?;
        Ok(Model::from_graph(g.finish())?)
    }

    fn build(&self, g: &Builder) -> graph::Result<()> {
        let points = g.symbol("points");
        let vector = |name: &str, len: &Size| g.input(name, self.dtype, [len]);
        let scalar = |name: &str| g.input(name, self.dtype, shape![]);

        let mut parameters = HashMap::new();
        for name in self.inputs() {
            // With a copy of a free parameter for each point, one backward pass gives a whole column of the Jacobian.
            let input = if self.free.contains(&name) { vector(&name, &points)? } else { scalar(&name)? };
            parameters.insert(name, input);
        }
        let mut distributions = Vec::new();
        for name in Parameters::dispersed(self.particle, self.is_2d) {
            let len = g.symbol(name);
            distributions.push(Distribution {
                mean: parameters[name],
                width: parameters[&format!("{name}_pd")],
                offsets: vector(&format!("{name} offsets"), &len)?,
                weights: vector(&format!("{name} weights"), &len)?,
            });
        }
        let cutoff = scalar("cutoff")?;
        let mut q = Vec::new();
        for name in self.q_inputs() {
            q.push(vector(name, &points)?);
        }
        let mut directions = None;
        if self.averages_orientations() {
            let len = g.symbol("directions");
            directions = Some(Directions {
                sines: vector("sines", &len)?,
                cosines: vector("cosines", &len)?,
                weights: vector("direction weights", &len)?,
            });
        }

        let sums = Sums { particle: self.particle, distributions, cutoff, q, directions };
        let squares = g.formula(|f| sums.squares(f))?;
        let volume = g.formula(|f| sums.volumes(f))?;
        // The factor converts the units to 1/cm.
        let contrast = ((parameters["sld"] - parameters["sld_solvent"])?.pow(2)? * 1e-4)?;
        let per_volume = volume.greater(0)?.select((squares / volume)?, 0)?;
        let intensity = ((per_volume * contrast)? * parameters["scale"] + parameters["background"])?;
        g.output("intensity", intensity)?;

        let free: Vec<_> = self.free.iter().map(|name| parameters[name]).collect();
        for (name, derivative) in self.free.iter().zip(gradients(intensity, None, &free)?) {
            g.output(name, derivative)?;
        }
        Ok(())
    }
}

/// The inputs of the two sums in `I = Σ w·F² / Σ w·V`.
struct Sums<'g> {
    particle: Particle,
    /// Any angles, then the sizes.
    distributions: Vec<Distribution<'g>>,
    cutoff: Var<'g>,
    q: Vec<Var<'g>>,
    directions: Option<Directions<'g>>,
}

/// One point of the polydispersity grid.
struct GridPoint<'f> {
    /// What the angles jitter by, in radians.
    jitter: Vec<Expr<'f>>,
    sizes: Vec<Expr<'f>>,
    /// The index of the direction, in an orientational average.
    direction: Expr<'f>,
}

impl Sums<'_> {
    /// `Σ w·term` over the grid and over so many directions, without the points whose weight is not above the cutoff.
    ///
    /// The directions and all distributions but the last are flattened into one sum, which threads can share. The last
    /// is an inner sum, so whatever does not depend on that size is computed once for all its points.
    fn over_grid<'f>(&self, f: &'f Formula, directions: Size, term: impl Fn(&GridPoint<'f>) -> Expr<'f>) -> Expr<'f> {
        let len = |distribution: &Distribution<'_>| f.table(distribution.weights).len();
        let (outer, inner) = self.distributions.split_at((self.distributions.len() - 1).max(1));
        let outer_len = outer.iter().fold(directions, |product, distribution| product * len(distribution));
        f.sum(outer_len, |mut flat_index| {
            let mut indices = Vec::new();
            for distribution in outer {
                indices.push(flat_index % len(distribution));
                flat_index = flat_index / len(distribution);
            }
            let direction = flat_index;
            let weighted_term = |indices: &[Expr<'f>]| {
                let (weight, point) = self.grid_point(f, indices, direction);
                weight.greater(f.each(self.cutoff)).select(weight, 0) * term(&point)
            };
            match inner.first() {
                Some(last) => f.sum(len(last), |index| weighted_term(&[&indices[..], &[index]].concat())),
                None => weighted_term(&indices),
            }
        })
    }

    /// The weight and the point at an index into each distribution.
    fn grid_point<'f>(&self, f: &'f Formula, indices: &[Expr<'f>], direction: Expr<'f>) -> (Expr<'f>, GridPoint<'f>) {
        let angles = self.distributions.len() - self.particle.sizes().len();
        let mut point = GridPoint { jitter: Vec::new(), sizes: Vec::new(), direction };
        let mut weight = f.table(self.distributions[0].weights).at(indices[0]);
        for (i, (distribution, &index)) in self.distributions.iter().zip(indices).enumerate() {
            if i > 0 {
                weight = weight * f.table(distribution.weights).at(index);
            }
            let offset = f.table(distribution.offsets).at(index);
            if i < angles {
                point.jitter.push(f.each(distribution.width) * offset * 1f64.to_radians());
            } else {
                let mean = f.each(distribution.mean);
                point.sizes.push(mean + mean * f.each(distribution.width) * offset);
            }
        }
        (weight, point)
    }

    /// `Σ w·V`
    fn volumes<'f>(&self, f: &'f Formula) -> Expr<'f> {
        self.over_grid(f, Size::ONE, |point| self.particle.volume(&point.sizes))
    }

    /// `Σ w·F²`
    fn squares<'f>(&self, f: &'f Formula) -> Expr<'f> {
        let q: Vec<_> = self.q.iter().map(|&q| f.each(q)).collect();
        if let Some(directions) = &self.directions {
            let sines = f.table(directions.sines);
            let cosines = f.table(directions.cosines);
            let weights = f.table(directions.weights);
            return self.over_grid(f, weights.len(), |point| {
                let across = q[0].abs() * sines.at(point.direction);
                let along = q[0] * cosines.at(point.direction);
                self.particle.amplitude(&point.sizes, across, along).square() * weights.at(point.direction)
            });
        }
        let q_squared = q[1..].iter().fold(q[0].square(), |sum, q| sum + q.square());
        self.over_grid(f, Size::ONE, |point| {
            let along = if point.jitter.is_empty() { q_squared.of(0) } else { self.along_axis(f, &q, &point.jitter) };
            let across = (q_squared - along.square()).maximum(0).sqrt();
            self.particle.amplitude(&point.sizes, across, along).square()
        })
    }

    /// The component of q along the particle's axis. The axis starts along the beam, jitters about y and then x, is
    /// tilted by theta, and is rotated about the beam by phi.
    fn along_axis<'f>(&self, f: &'f Formula, q: &[Expr<'f>], jitter: &[Expr<'f>]) -> Expr<'f> {
        let theta = f.each(self.distributions[0].mean) * 1f64.to_radians();
        let phi = f.each(self.distributions[1].mean) * 1f64.to_radians();
        let axis = [jitter[0].sin(), -jitter[0].cos() * jitter[1].sin(), jitter[0].cos() * jitter[1].cos()];
        let rotated_q = [q[0] * phi.cos() + q[1] * phi.sin(), q[1] * phi.cos() - q[0] * phi.sin()];
        (axis[0] * theta.cos() + axis[2] * theta.sin()) * rotated_q[0] + axis[1] * rotated_q[1]
    }
}

/// A model on a device.
pub(crate) struct Calculator {
    description: Description,
    model: Model,
    device: Device,
    cutoff: f64,
}

type Inputs = Vec<(String, Tensor)>;

impl Calculator {
    pub(crate) fn new(description: Description, device: Device, cutoff: f64) -> Result<Self> {
        Ok(Self { model: description.model()?, description, device, cutoff })
    }

    /// The intensity at each point, and then its derivative with respect to each free parameter.
    pub(crate) fn run(&self, parameters: &Parameters, points: Points<'_>) -> Result<Vec<Vec<f64>>> {
        let grids = parameters.grids(self.description.is_2d)?;
        let grid_inputs = self.grid_inputs(&grids)?;
        let diameter = self.max_diameter(parameters, &grids);
        let q: Vec<[f64; 2]> = match points {
            Points::Curve(q) => q.iter().map(|&q| [q, 0.0]).collect(),
            Points::Detector(q) => q.into(),
        };

        // Small q need few directions, so the points go in batches that need the same number.
        let directions_at = |&point: &usize| {
            if self.description.averages_orientations() { quadrature_points(q[point][0].abs() * diameter) } else { 0 }
        };
        let mut order: Vec<_> = (0..q.len()).collect();
        order.sort_by_key(directions_at);
        let mut results = vec![vec![0.0; q.len()]; 1 + self.description.free.len()];
        for batch in order.chunk_by(|a, b| directions_at(a) == directions_at(b)) {
            let directions = directions_at(&batch[0]);
            ensure!(directions <= MAX_DIRECTIONS, "q = {} is too large for a particle of {diameter} Å", q[batch[0]][0]);
            let mut inputs = grid_inputs.clone();
            for (axis, &name) in self.description.q_inputs().iter().enumerate() {
                inputs.push((name.into(), self.vector(batch.iter().map(|&point| q[point][axis]))?));
            }
            if directions > 0 {
                inputs.extend(self.direction_inputs(directions)?);
            }
            inputs.extend(self.parameter_inputs(parameters, batch.len())?);

            let outputs = self.device.run(&self.model, inputs)?.into_vec();
            for (result, output) in results.iter_mut().zip(outputs) {
                for (&point, value) in batch.iter().zip(output.scalars()) {
                    result[point] = value.to_f64();
                }
            }
        }
        Ok(results)
    }

    fn dispersed(&self) -> Vec<&'static str> {
        Parameters::dispersed(self.description.particle, self.description.is_2d)
    }

    /// The diameter of the largest particle in the grid.
    fn max_diameter(&self, parameters: &Parameters, grids: &[Grid]) -> f64 {
        let mut sizes = Vec::new();
        for (name, grid) in self.dispersed().into_iter().zip(grids) {
            let max_offset = grid.offsets[grid.offsets.len() - 1];
            sizes.push(parameters.get(name) * (1.0 + parameters.get(&format!("{name}_pd")) * max_offset));
        }
        self.description.particle.diameter(&sizes)
    }

    fn grid_inputs(&self, grids: &[Grid]) -> Result<Inputs> {
        let cutoff = self.cutoff;
        let max_weight: f64 = grids.iter().map(|grid| grid.weights.iter().copied().fold(0.0, f64::max)).product();
        ensure!(max_weight > cutoff, "no point has a weight above the cutoff {cutoff}: the greatest is {max_weight:e}");
        let mut inputs = vec![("cutoff".into(), Tensor::scalar(cutoff).cast(self.description.dtype)?)];
        for (name, grid) in self.dispersed().into_iter().zip(grids) {
            inputs.push((format!("{name} offsets"), self.vector(grid.offsets.iter().copied())?));
            inputs.push((format!("{name} weights"), self.vector(grid.weights.iter().copied())?));
        }
        Ok(inputs)
    }

    fn direction_inputs(&self, count: usize) -> Result<Inputs> {
        let rule = directions(count);
        Ok(vec![
            ("sines".into(), self.vector(rule.iter().map(|(angle, _)| angle.sin()))?),
            ("cosines".into(), self.vector(rule.iter().map(|(angle, _)| angle.cos()))?),
            ("direction weights".into(), self.vector(rule.iter().map(|&(_, weight)| weight))?),
        ])
    }

    /// A scalar for each fixed parameter, and a copy for each of so many `points` for a free one.
    fn parameter_inputs(&self, parameters: &Parameters, points: usize) -> Result<Inputs> {
        let mut inputs = Vec::new();
        for name in self.description.inputs() {
            let value = parameters.get(&name);
            let shape = if self.description.free.contains(&name) { vec![points] } else { Vec::new() };
            inputs.push((name, Tensor::from_fn(self.description.dtype, shape, |_| value)?));
        }
        Ok(inputs)
    }

    fn vector(&self, values: impl Iterator<Item = f64>) -> Result<Tensor> {
        Ok(Tensor::vector(values.collect::<Vec<_>>()).cast(self.description.dtype)?)
    }
}
