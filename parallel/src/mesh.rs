//! Ways to arrange devices.

use std::fmt;
use std::str::FromStr;

use ferrule_runtime::{Error, Result};

/// How a model is split. It parses from the names in lower case, and a mesh from `data=2,tensor=2`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Strategy {
    /// Each device has a run of layers, and micro-batches pass through them.
    Pipeline,
    /// Each device has a share of every product.
    Tensor,
    /// Each device has the whole model, and some rows of the batch.
    Data,
    /// Whichever is predicted to be fastest for the first call, which may be one device alone.
    Auto,
    /// All three at once.
    Mesh(Mesh),
}

/// Devices in a grid: copies of a pipeline, each of whose stages is split by tensor.
///
/// Neighbouring ranks share a stage, since they talk most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Mesh {
    /// The copies of the model.
    pub data: usize,
    /// The stages of each.
    pub pipeline: usize,
    /// The devices of each stage.
    pub tensor: usize,
}

/// A rank's position along each axis of a [`Mesh`].
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub(crate) copy: usize,
    pub(crate) stage: usize,
    pub(crate) shard: usize,
}

impl Mesh {
    /// One device alone.
    pub const SINGLE: Self = Self::new(1, 1, 1);

    /// A mesh with these sizes.
    pub const fn new(data: usize, pipeline: usize, tensor: usize) -> Self {
        Self { data, pipeline, tensor }
    }

    /// The number of devices.
    pub fn devices(self) -> usize {
        self.data.saturating_mul(self.pipeline).saturating_mul(self.tensor)
    }

    /// Every mesh of so many devices.
    pub(crate) fn all(devices: usize) -> impl Iterator<Item = Self> {
        let divisors = |of: usize| (1..=of).filter(move |&divisor| of.is_multiple_of(divisor));
        divisors(devices).flat_map(move |tensor| {
            divisors(devices / tensor).map(move |pipeline| Self::new(devices / tensor / pipeline, pipeline, tensor))
        })
    }

    /// `None` for a rank beyond the mesh, which has no work.
    pub(crate) fn place(self, rank: usize) -> Option<Place> {
        let group = rank / self.tensor;
        let shard = rank % self.tensor;
        (rank < self.devices()).then_some(Place { copy: group / self.pipeline, stage: group % self.pipeline, shard })
    }

    pub(crate) fn rank(self, Place { copy, stage, shard }: Place) -> usize {
        (copy * self.pipeline + stage) * self.tensor + shard
    }
}

impl Strategy {
    /// Its mesh on so many devices, unless that is left open.
    pub(crate) fn mesh(self, devices: usize) -> Result<Option<Mesh>> {
        Ok(Some(match self {
            Self::Auto => return Ok(None),
            Self::Data => Mesh::new(devices, 1, 1),
            Self::Pipeline => Mesh::new(1, devices, 1),
            Self::Tensor => Mesh::new(1, 1, devices),
            Self::Mesh(mesh) if mesh.devices() == devices => mesh,
            Self::Mesh(mesh) => {
                return Err(Error::Input(format!("{mesh} takes {} devices, not {devices}", mesh.devices())));
            }
        }))
    }
}

impl fmt::Display for Mesh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let axes = [("data", self.data), ("pipeline", self.pipeline), ("tensor", self.tensor)];
        let axes: Vec<_> =
            axes.iter().filter(|axis| axis.1 != 1).map(|(name, size)| format!("{name}={size}")).collect();
        f.pad(&if axes.is_empty() { "one device".into() } else { axes.join(",") })
    }
}

impl FromStr for Strategy {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mesh = || {
            let mut sizes = [None; 3];
            for axis in text.split(',') {
                let (name, size) = axis.trim().split_once('=')?;
                let position = ["data", "pipeline", "tensor"].iter().position(|&known| known == name)?;
                let size = size.parse().ok().filter(|&size: &usize| size > 0)?;
                if sizes[position].replace(size).is_some() {
                    return None;
                }
            }
            let [data, pipeline, tensor] = sizes.map(|size| size.unwrap_or(1));
            Some(Self::Mesh(Mesh::new(data, pipeline, tensor)))
        };
        let expected = "expected pipeline, tensor, data, auto, or a mesh such as data=2,tensor=2";
        match text {
            "pipeline" => Ok(Self::Pipeline),
            "tensor" => Ok(Self::Tensor),
            "data" => Ok(Self::Data),
            "auto" => Ok(Self::Auto),
            _ => mesh().ok_or_else(|| Error::Input(format!("{text:?} is no split: {expected}"))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn meshes_parse_as_they_print() {
        for mesh in Mesh::all(12) {
            assert_eq!(mesh.to_string().parse::<Strategy>().unwrap(), Strategy::Mesh(mesh));
            assert!((0..12).all(|rank| mesh.rank(mesh.place(rank).unwrap()) == rank) && mesh.place(12).is_none());
        }
        assert_eq!(Mesh::all(12).count(), 18);
        for bad in ["", "model", "data=0", "data=2,data=2", "data=2,", "rows=2"] {
            assert!(bad.parse::<Strategy>().is_err(), "{bad}");
        }
    }
}
