//! The values of a particle's parameters, and the polydispersity grids of its sizes and angles.

use anyhow::{Context, Result, bail, ensure};

use crate::particles::{ANGLES, Particle};

/// The limit on the sum of all parameters' numbers of points.
const MAX_POINTS: usize = 4096;
/// The limit on their product.
const MAX_GRID_SIZE: usize = 1 << 22;

#[derive(Clone, Debug)]
pub(crate) struct Parameters {
    pub(crate) particle: Particle,
    values: Vec<(String, f64)>,
}

/// The points of one parameter's distribution.
#[derive(Debug, Default)]
pub(crate) struct Grid {
    /// Each point's distance from the mean, in standard deviations.
    pub(crate) offsets: Vec<f64>,
    pub(crate) weights: Vec<f64>,
}

impl Parameters {
    fn defaults(particle: Particle) -> Self {
        let (sld, sld_solvent) = particle.default_slds();
        let mut values = vec![
            ("scale".into(), 1.0),
            ("background".into(), 0.001),
            ("sld".into(), sld),
            ("sld_solvent".into(), sld_solvent),
        ];
        let mut dispersible = particle.sizes().to_vec();
        if particle.has_axis() {
            dispersible.extend(ANGLES.map(|(name, _)| (name, 60.0)));
        }
        for (name, value) in dispersible {
            values.push((name.into(), value));
            values.push((format!("{name}_pd"), 0.0));
            values.push((format!("{name}_pd_n"), 35.0));
            values.push((format!("{name}_pd_nsigma"), 3.0));
        }
        Self { particle, values }
    }

    /// The defaults, changed by words such as `radius=120`.
    pub(crate) fn parse(particle: Particle, words: &[String]) -> Result<Self> {
        let mut parameters = Self::defaults(particle);
        for word in words {
            let (name, text) = word.split_once('=').with_context(|| format!("expected NAME=VALUE, not {word:?}"))?;
            if name.strip_suffix("_pd_type").is_some_and(|base| parameters.has(&format!("{base}_pd"))) {
                ensure!(text == "gaussian", "{name} can only be gaussian, not {text:?}");
                continue;
            }
            match text.parse::<f64>() {
                Ok(value) if value.is_finite() => parameters.set(name, value)?,
                _ => bail!("{name} must be a number, not {text:?}"),
            }
        }
        Ok(parameters)
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.values.iter().any(|(known, _)| known == name)
    }

    /// The value of a parameter that it [has](Self::has).
    pub(crate) fn get(&self, name: &str) -> f64 {
        self.values.iter().find(|(known, _)| known == name).map_or(f64::NAN, |(_, value)| *value)
    }

    /// Whether a parameter is a size or describes a distribution, and so cannot be negative.
    pub(crate) fn is_magnitude(&self, name: &str) -> bool {
        name.contains("_pd") || self.particle.sizes().iter().any(|(known, _)| *known == name)
    }

    pub(crate) fn set(&mut self, name: &str, value: f64) -> Result<()> {
        let Some(position) = self.values.iter().position(|(known, _)| known == name) else {
            let known: Vec<_> = self.values.iter().map(|(name, _)| &**name).collect();
            bail!("there is no parameter {name:?}; there are {}", known.join(", "));
        };
        ensure!(value >= 0.0 || !self.is_magnitude(name), "{name} cannot be negative: {value}");
        ensure!(value.fract() == 0.0 || !name.ends_with("_pd_n"), "{name} must be a whole number, not {value}");
        self.values[position].1 = value;
        Ok(())
    }

    /// The parameters that can have a distribution, from the outermost sum to the innermost. Angles can only in 2-D.
    pub(crate) fn dispersed(particle: Particle, is_2d: bool) -> Vec<&'static str> {
        let mut names = Vec::new();
        if is_2d && particle.has_axis() {
            names.extend(ANGLES.map(|(name, _)| name));
        }
        names.extend(particle.sizes().iter().map(|&(name, _)| name));
        names
    }

    /// The grid of each [dispersed](Self::dispersed) parameter.
    pub(crate) fn grids(&self, is_2d: bool) -> Result<Vec<Grid>> {
        let names = Self::dispersed(self.particle, is_2d);
        let mut points: usize = 0;
        let mut grid_size: usize = 1;
        for name in &names {
            let count = self.point_count(name);
            if count > 1 {
                points = points.saturating_add(count);
                grid_size = grid_size.saturating_mul(count);
            }
        }
        if points > MAX_POINTS || grid_size > MAX_GRID_SIZE {
            let counts: Vec<_> = names.iter().map(|name| format!("{name} {}", self.point_count(name))).collect();
            bail!(
                "too many polydispersity points: {points} ({}) in a grid of {grid_size}; the limits are {MAX_POINTS} and \
                 {MAX_GRID_SIZE}",
                counts.join(", ")
            );
        }
        names.iter().map(|name| self.gaussian(name)).collect()
    }

    fn point_count(&self, name: &str) -> usize {
        if self.get(&format!("{name}_pd")) > 0.0 { (self.get(&format!("{name}_pd_n")) as usize).max(1) } else { 1 }
    }

    /// Evenly spaced points, without those at which a size would be negative or an angle past its limit.
    fn gaussian(&self, name: &str) -> Result<Grid> {
        let count = self.point_count(name);
        let width = self.get(&format!("{name}_pd"));
        let sigmas = self.get(&format!("{name}_pd_nsigma"));
        let angle = ANGLES.iter().find(|(known, _)| *known == name);
        let mut grid = Grid::default();
        for i in 0..count {
            let z = if count == 1 { 0.0 } else { sigmas * ((2 * i) as f64 / (count - 1) as f64 - 1.0) };
            let is_valid = match angle {
                Some(&(_, limit)) => (z * width).abs() <= limit,
                None => 1.0 + z * width >= 0.0,
            };
            if is_valid {
                grid.offsets.push(z);
                grid.weights.push((-z * z / 2.0).exp());
            }
        }
        let total: f64 = grid.weights.iter().sum();
        ensure!(total > 0.0, "no point of {name}'s dispersion is within its limits");
        for (weight, z) in grid.weights.iter_mut().zip(&grid.offsets) {
            *weight /= total;
            if name == "theta" {
                // The rings of latitude shrink as the axis tilts.
                *weight *= (z * width).to_radians().cos().abs();
            }
        }
        Ok(grid)
    }
}
