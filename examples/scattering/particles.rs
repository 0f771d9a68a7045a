//! The particles: their parameters, with sasmodels' names and defaults, and their amplitudes.
//!
//! Lengths are in Å, q in 1/Å, scattering length densities in 10⁻⁶/Å², angles in degrees and intensities in 1/cm. The
//! formulas are Guinier and Fournet's (Small-Angle Scattering of X-Rays, 1955).

use std::f64::consts::PI;

use ferrule_api::graph::Expr;

use crate::special::{disc_amplitude, sphere_amplitude};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub(crate) enum Particle {
    Sphere,
    Cylinder,
    Ellipsoid,
}

/// The orientation of a particle's axis, with how far each angle may jitter.
pub(crate) const ANGLES: [(&str, f64); 2] = [("theta", 180.0), ("phi", 360.0)];

impl Particle {
    /// The lengths that describe it, with their defaults.
    pub(crate) fn sizes(self) -> &'static [(&'static str, f64)] {
        match self {
            Self::Sphere => &[("radius", 50.0)],
            Self::Cylinder => &[("radius", 20.0), ("length", 400.0)],
            Self::Ellipsoid => &[("radius_polar", 20.0), ("radius_equatorial", 400.0)],
        }
    }

    /// The default scattering length densities (SLDs) of the particle and of the solvent.
    pub(crate) fn default_slds(self) -> (f64, f64) {
        if self.has_axis() { (4.0, 1.0) } else { (1.0, 6.0) }
    }

    pub(crate) fn has_axis(self) -> bool {
        self != Self::Sphere
    }

    /// The greatest distance between two of its points.
    pub(crate) fn diameter(self, sizes: &[f64]) -> f64 {
        match self {
            Self::Cylinder => sizes[1].hypot(2.0 * sizes[0]),
            Self::Sphere | Self::Ellipsoid => 2.0 * sizes.iter().copied().fold(0.0, f64::max),
        }
    }

    pub(crate) fn volume<'f>(self, sizes: &[Expr<'f>]) -> Expr<'f> {
        match self {
            Self::Sphere => sizes[0] * sizes[0].square() * (4.0 / 3.0 * PI),
            Self::Cylinder => sizes[0].square() * PI * sizes[1],
            Self::Ellipsoid => sizes[0] * (4.0 / 3.0 * PI) * sizes[1].square(),
        }
    }

    /// The form factor amplitude F at unit contrast, for the components of q across the axis and along it.
    pub(crate) fn amplitude<'f>(self, sizes: &[Expr<'f>], across: Expr<'f>, along: Expr<'f>) -> Expr<'f> {
        match self {
            Self::Sphere => self.volume(sizes) * sphere_amplitude(across * sizes[0]),
            Self::Cylinder => {
                // Only the last factor depends on the length, so the rest is computed outside the sum over lengths.
                let half = along.abs() * 0.5 + 1e-15;
                sizes[0].square() * PI * disc_amplitude(across * sizes[0]) / half * (half * sizes[1]).sin()
            }
            Self::Ellipsoid => {
                let square = (along * sizes[0]).square() + 1e-30 + (across * sizes[1]).square();
                self.volume(sizes) * sphere_amplitude(square.sqrt())
            }
        }
    }
}
