//! The values of a particle's parameters, and the grids of those that are dispersed.

use anyhow::{Context, Result, bail, ensure};

use crate::particles::{ANGLES, Particle};

/// The most points over all parameters, and the most in their grid.
const MOST_POINTS: usize = 4096;
const LARGEST_GRID: usize = 1 << 22;

#[derive(Clone, Debug)]
pub(crate) struct Parameters {
    pub(crate) particle: Particle,
    values: Vec<(String, f64)>,
}

/// The points of one parameter, each as its distance from the centre in standard deviations, and its weight.
pub(crate) type Grid = Vec<(f64, f64)>;

impl Parameters {
    /// The defaults, changed by words such as `radius=120`.
    pub(crate) fn parse(particle: Particle, words: &[String]) -> Result<Self> {
        let [sld, solvent] = particle.densities();
        let mut values = Vec::from(
            [("scale", 1.0), ("background", 0.001), ("sld", sld), ("sld_solvent", solvent)]
                .map(|(name, value)| (name.to_owned(), value)),
        );
        let angles = ANGLES.iter().filter(|_| particle.has_axis()).map(|&(name, _)| (name, 60.0));
        for (name, value) in particle.sizes().iter().copied().chain(angles) {
            values.extend(
                [("", value), ("_pd", 0.0), ("_pd_n", 35.0), ("_pd_nsigma", 3.0)]
                    .map(|(end, value)| (format!("{name}{end}"), value)),
            );
        }
        let mut parameters = Self { particle, values };
        for word in words {
            let (name, text) = word.split_once('=').with_context(|| format!("expected NAME=VALUE, not {word:?}"))?;
            if name.strip_suffix("_pd_type").is_some_and(|base| parameters.has(&format!("{base}_pd"))) {
                ensure!(text == "gaussian", "{name} can only be gaussian, not {text:?}");
                continue;
            }
            let value = text.parse().ok().filter(|value: &f64| value.is_finite());
            parameters.set(name, value.with_context(|| format!("{name} must be a number, not {text:?}"))?)?;
        }
        Ok(parameters)
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.values.iter().any(|(own, _)| own == name)
    }

    /// The value of a parameter that it [has](Self::has).
    pub(crate) fn get(&self, name: &str) -> f64 {
        self.values.iter().find(|(own, _)| own == name).map_or(f64::NAN, |(_, value)| *value)
    }

    /// Whether a parameter is a size or describes a dispersion, and so cannot be negative.
    pub(crate) fn is_magnitude(&self, name: &str) -> bool {
        name.contains("_pd") || self.particle.sizes().iter().any(|(own, _)| *own == name)
    }

    pub(crate) fn set(&mut self, name: &str, value: f64) -> Result<()> {
        let Some(position) = self.values.iter().position(|(own, _)| own == name) else {
            let known: Vec<_> = self.values.iter().map(|(name, _)| &**name).collect();
            bail!("there is no parameter {name:?}; there are {}", known.join(", "));
        };
        ensure!(value >= 0.0 || !self.is_magnitude(name), "{name} cannot be negative: {value}");
        ensure!(value.fract() == 0.0 || !name.ends_with("_pd_n"), "{name} must be a whole number, not {value}");
        self.values[position].1 = value;
        Ok(())
    }

    /// The parameters that can disperse, from the outermost sum to the innermost. Orientation does only in a plane.
    pub(crate) fn dispersed(particle: Particle, is_planar: bool) -> Vec<&'static str> {
        let angles = ANGLES.iter().filter(|_| is_planar && particle.has_axis());
        angles.chain(particle.sizes()).map(|(name, _)| *name).collect()
    }

    /// The grid of each [dispersed](Self::dispersed) parameter.
    pub(crate) fn grids(&self, is_planar: bool) -> Result<Vec<Grid>> {
        let names = Self::dispersed(self.particle, is_planar);
        let count = |name: &&str| {
            if self.get(&format!("{name}_pd")) > 0.0 { (self.get(&format!("{name}_pd_n")) as usize).max(1) } else { 1 }
        };
        let counts: Vec<_> = names.iter().map(count).collect();
        let points = counts.iter().filter(|&&count| count > 1).fold(0, |sum: usize, &count| sum.saturating_add(count));
        let grid = counts.iter().fold(1, |product: usize, &count| product.saturating_mul(count));
        if points > MOST_POINTS || grid > LARGEST_GRID {
            let each =
                names.iter().zip(&counts).map(|(name, count)| format!("{name} {count}")).collect::<Vec<_>>().join(", ");
            bail!(
                "too many polydispersity points: {points} ({each}) in a grid of {grid}; the limits are {MOST_POINTS} and {LARGEST_GRID}"
            );
        }
        names.iter().zip(counts).map(|(name, count)| self.gaussian(name, count)).collect()
    }

    /// Evenly spaced points, without those at which a size would be negative or an angle past its limit.
    fn gaussian(&self, name: &str, count: usize) -> Result<Grid> {
        let width = self.get(&format!("{name}_pd"));
        let reach = self.get(&format!("{name}_pd_nsigma"));
        let limit = ANGLES.iter().find(|(own, _)| *own == name).map(|(_, limit)| *limit);
        let distances =
            (0..count).map(|i| if count == 1 { 0.0 } else { reach * ((2 * i) as f64 / (count - 1) as f64 - 1.0) });
        let exists = |z: &f64| limit.map_or(1.0 + z * width >= 0.0, |limit| (z * width).abs() <= limit);
        let points: Vec<_> = distances.filter(exists).map(|z| (z, (-z * z / 2.0).exp())).collect();
        let total: f64 = points.iter().map(|(_, weight)| weight).sum();
        ensure!(total > 0.0, "no point of {name}'s dispersion is within its limits");
        // The rings of latitude shrink as the axis tilts.
        let ring = |z: f64| if name == "theta" { (z * width).to_radians().cos().abs() } else { 1.0 };
        Ok(points.into_iter().map(|(z, weight)| (z, weight / total * ring(z))).collect())
    }
}
