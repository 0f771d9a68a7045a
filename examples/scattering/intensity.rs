//! The intensity as a ferrule model, and running that.
//!
//! Every number is an input and every count a symbol, so a model is compiled once for a particle and a precision.

use anyhow::{Result, ensure};
use ferrule_api::graph::{self, Builder, Expr, Formula, Size, Var};
use ferrule_api::train::gradients;
use ferrule_api::{DType, Device, Model, Tensor};

use crate::parameters::Parameters;
use crate::particles::Particle;
use crate::special::{directions, points_for};

/// The most directions in an average over orientations.
const MOST_DIRECTIONS: usize = 1 << 20;

/// Where the intensity is wanted.
#[derive(Clone, Copy)]
pub(crate) enum Points<'a> {
    /// At these sizes of q, averaged over all orientations.
    Curve(&'a [f64]),
    /// At these `(qx, qy)`.
    Plane(&'a [[f64; 2]]),
}

/// The form of a model.
#[derive(Clone)]
pub(crate) struct Description {
    pub(crate) particle: Particle,
    pub(crate) dtype: DType,
    pub(crate) is_planar: bool,
    /// The parameters by which the intensity's derivatives are further outputs.
    pub(crate) free: Vec<String>,
}

/// One parameter's dispersion in a graph.
struct Dispersion<'g> {
    centre: Var<'g>,
    width: Var<'g>,
    distances: Var<'g>,
    weights: Var<'g>,
}

impl Description {
    /// The parameters that are inputs.
    pub(crate) fn inputs(&self) -> Vec<String> {
        let dispersed = Parameters::dispersed(self.particle, self.is_planar)
            .into_iter()
            .flat_map(|name| [name.into(), format!("{name}_pd")]);
        ["scale", "background", "sld", "sld_solvent"].map(String::from).into_iter().chain(dispersed).collect()
    }

    fn averages(&self) -> bool {
        self.particle.has_axis() && !self.is_planar
    }

    pub(crate) fn model(&self) -> Result<Model> {
        let g = Builder::new();
        let names = self.inputs();
        let count = g.symbol("points");
        let vector = |name: &str, len: &Size| g.input(name, self.dtype, [len]);
        // With a copy of a parameter for each point, one backward pass gives a whole column of the Jacobian.
        let declare = |name: &String| g.input(name, self.dtype, self.free.contains(name).then_some(&count));
        let values = names.iter().map(declare).collect::<graph::Result<Vec<_>>>()?;
        let dispersion = |(name, pair): (&str, &[_])| {
            let len = g.symbol(name);
            let distances = vector(&format!("{name} distances"), &len)?;
            let weights = vector(&format!("{name} weights"), &len)?;
            Ok(Dispersion { centre: pair[0], width: pair[1], distances, weights })
        };
        let dispersed = Parameters::dispersed(self.particle, self.is_planar).into_iter().zip(values[4..].chunks(2));
        let mut sums = Sums {
            particle: self.particle,
            dispersions: dispersed.map(dispersion).collect::<graph::Result<_>>()?,
            cutoff: g.input("cutoff", self.dtype, [0; 0])?,
            q: ["qx", "qy"]
                .iter()
                .take(1 + usize::from(self.is_planar))
                .map(|name| vector(name, &count))
                .collect::<graph::Result<_>>()?,
            directions: None,
        };
        if self.averages() {
            let len = g.symbol("directions");
            sums.directions = Some([vector("sines", &len)?, vector("cosines", &len)?, vector("shares", &len)?]);
        }

        let squares = g.formula(|f| sums.squares(f))?;
        let volume = g.formula(|f| sums.volumes(f))?;
        let contrast = ((values[2] - values[3])?.pow(2)? * 1e-4)?;
        let intensity = ((volume.greater(0)?.select((squares / volume)?, 0)? * contrast)? * values[0] + values[1])?;
        g.output("intensity", intensity)?;
        let free = self.free.iter().filter_map(|name| Some(values[names.iter().position(|own| own == name)?]));
        for (name, slope) in self.free.iter().zip(gradients(intensity, None, &Vec::from_iter(free))?) {
            g.output(name, slope)?;
        }
        drop(sums);
        Ok(Model::from_graph(g.finish())?)
    }
}

/// What the two sums of `I = Σ w·F² / Σ w·V` read.
struct Sums<'g> {
    particle: Particle,
    /// Any angles, then the sizes.
    dispersions: Vec<Dispersion<'g>>,
    cutoff: Var<'g>,
    q: Vec<Var<'g>>,
    /// For an average over orientations: the sines, the cosines and the weights.
    directions: Option<[Var<'g>; 3]>,
}

/// One point of the grid.
struct Point<'f> {
    /// What the angles jitter by, in radians.
    jitter: Vec<Expr<'f>>,
    sizes: Vec<Expr<'f>>,
    /// Which of the repeats of the grid it lies in.
    repeat: Expr<'f>,
}

impl Sums<'_> {
    /// `Σ w·term` over some repeats of the grid, without the points whose weight is not above the cutoff.
    ///
    /// All but the last dispersion count as one sum, which threads can share. The last is a sum inside it, so whatever
    /// does not depend on that size is computed once for all its points.
    fn over_grid<'f>(&self, f: &'f Formula, repeats: Size, term: impl Fn(&Point<'f>) -> Expr<'f>) -> Expr<'f> {
        let len = |own: &Dispersion<'_>| f.table(own.weights).len();
        let (outer, inner) = self.dispersions.split_at((self.dispersions.len() - 1).max(1));
        let weighted = |indices: &[Expr<'f>], repeat: Expr<'f>| {
            let mut point = Point { jitter: Vec::new(), sizes: Vec::new(), repeat };
            let mut weight = None;
            for (number, (own, &index)) in self.dispersions.iter().zip(indices).enumerate() {
                let share = f.table(own.weights).at(index);
                let distance = f.table(own.distances).at(index);
                weight = Some(weight.map_or(share, |others| others * share));
                if number + self.particle.sizes().len() < self.dispersions.len() {
                    point.jitter.push(f.each(own.width) * distance * 1f64.to_radians())
                } else {
                    point.sizes.push(f.each(own.centre) + f.each(own.centre) * f.each(own.width) * distance)
                }
            }
            weight.map_or(repeat, |weight| weight.greater(f.each(self.cutoff)).select(weight, 0) * term(&point))
        };
        f.sum(outer.iter().fold(repeats, |count, own| count * len(own)), |mut rest| {
            let mut indices = Vec::new();
            for own in outer {
                indices.push(rest % len(own));
                rest = rest / len(own);
            }
            match inner.first() {
                Some(last) => f.sum(len(last), |index| weighted(&[&indices[..], &[index]].concat(), rest)),
                None => weighted(&indices, rest),
            }
        })
    }

    fn volumes<'f>(&self, f: &'f Formula) -> Expr<'f> {
        self.over_grid(f, Size::ONE, |point| self.particle.volume(&point.sizes))
    }

    fn squares<'f>(&self, f: &'f Formula) -> Expr<'f> {
        let q: Vec<_> = self.q.iter().map(|&q| f.each(q)).collect();
        let square = |point: &Point<'f>, across, along| self.particle.amplitude(&point.sizes, across, along).square();
        if let Some(tables) = self.directions {
            let [sines, cosines, shares] = tables.map(|table| f.table(table));
            return self.over_grid(f, shares.len(), |point| {
                square(point, q[0].abs() * sines.at(point.repeat), q[0] * cosines.at(point.repeat))
                    * shares.at(point.repeat)
            });
        }
        let size = q[1..].iter().fold(q[0].square(), |sum, q| sum + q.square());
        self.over_grid(f, Size::ONE, |point| {
            let along = if point.jitter.is_empty() { size.of(0) } else { self.along_axis(f, &q, &point.jitter) };
            square(point, (size - along.square()).maximum(0).sqrt(), along)
        })
    }

    /// The part of q along the particle's axis. That starts along the beam, jitters about y and then x, is tilted by
    /// theta, and is turned about the beam by phi.
    fn along_axis<'f>(&self, f: &'f Formula, q: &[Expr<'f>], jitter: &[Expr<'f>]) -> Expr<'f> {
        let [theta, phi] = [0, 1].map(|angle| f.each(self.dispersions[angle].centre) * 1f64.to_radians());
        let axis = [jitter[0].sin(), -jitter[0].cos() * jitter[1].sin(), jitter[0].cos() * jitter[1].cos()];
        let turned = [q[0] * phi.cos() + q[1] * phi.sin(), q[1] * phi.cos() - q[0] * phi.sin()];
        (axis[0] * theta.cos() + axis[2] * theta.sin()) * turned[0] + axis[1] * turned[1]
    }
}

/// A model on a device.
pub(crate) struct Calculator {
    description: Description,
    model: Model,
    device: Device,
    cutoff: f64,
}

impl Calculator {
    pub(crate) fn new(description: Description, device: Device, cutoff: f64) -> Result<Self> {
        Ok(Self { model: description.model()?, description, device, cutoff })
    }

    /// The intensity at each point, and then its derivative by each free parameter.
    pub(crate) fn run(&self, parameters: &Parameters, points: Points<'_>) -> Result<Vec<Vec<f64>>> {
        let Description { particle, dtype, is_planar, ref free } = self.description;
        let names = Parameters::dispersed(particle, is_planar);
        let grids = parameters.grids(is_planar)?;
        let heaviest: f64 = grids.iter().map(|grid| grid.iter().map(|point| point.1).fold(0.0, f64::max)).product();
        ensure!(
            heaviest > self.cutoff,
            "no point has a weight above the cutoff {}: the greatest is {heaviest:e}",
            self.cutoff
        );
        let vector = |values: Vec<f64>| Tensor::vector(values).cast(dtype);
        let mut shared = vec![("cutoff".to_owned(), Tensor::scalar(self.cutoff).cast(dtype)?)];
        for (name, grid) in names.iter().zip(&grids) {
            let (distances, weights) = grid.iter().copied().unzip();
            shared.extend([
                (format!("{name} distances"), vector(distances)?),
                (format!("{name} weights"), vector(weights)?),
            ]);
        }
        let largest = names.iter().zip(&grids).map(|(name, grid)| {
            parameters.get(name) * (1.0 + parameters.get(&format!("{name}_pd")) * grid[grid.len() - 1].0)
        });
        let diameter = particle.diameter(&Vec::from_iter(largest));

        let q: Vec<[f64; 2]> = match points {
            Points::Curve(q) => q.iter().map(|&q| [q, 0.0]).collect(),
            Points::Plane(q) => q.into(),
        };
        // Small q need few directions, so the points go in runs that need as many.
        let needed =
            |&point: &usize| if self.description.averages() { points_for(q[point][0].abs() * diameter) } else { 0 };
        let mut order: Vec<_> = (0..q.len()).collect();
        let mut results = vec![vec![0.0; q.len()]; 1 + free.len()];
        order.sort_by_key(needed);
        for run in order.chunk_by(|a, b| needed(a) == needed(b)) {
            let mut inputs = shared.clone();
            let count = needed(&run[0]);
            ensure!(count <= MOST_DIRECTIONS, "q = {} is too large for a particle of {diameter} Å", q[run[0]][0]);
            for (axis, name) in ["qx", "qy"].into_iter().enumerate().take(1 + usize::from(is_planar)) {
                inputs.push((name.into(), vector(run.iter().map(|&point| q[point][axis]).collect())?));
            }
            if count > 0 {
                let (angles, shares): (Vec<f64>, _) = directions(count).into_iter().unzip();
                let [sines, cosines] = [f64::sin, f64::cos].map(|of| angles.iter().copied().map(of).collect());
                inputs.extend([
                    ("sines".into(), vector(sines)?),
                    ("cosines".into(), vector(cosines)?),
                    ("shares".into(), vector(shares)?),
                ]);
            }
            for name in self.description.inputs() {
                let shape: Vec<_> = free.contains(&name).then_some(run.len()).into_iter().collect();
                inputs.push((name.clone(), Tensor::from_fn(dtype, shape, |_| parameters.get(&name))?));
            }
            for (all, part) in results.iter_mut().zip(self.device.run(&self.model, inputs)?.into_vec()) {
                for (&point, value) in run.iter().zip(part.scalars()) {
                    all[point] = value.to_f64();
                }
            }
        }
        Ok(results)
    }
}
