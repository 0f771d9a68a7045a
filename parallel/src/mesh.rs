//! The device mesh: how ranks are arranged along the axes of data, pipeline and tensor parallelism.

use std::fmt;
use std::str::FromStr;

use ferrule_runtime::{Error, Result};

/// How a model is split. It parses from a name in lower case, or from a mesh such as `data=2,tensor=2`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Strategy {
    /// Pipeline parallelism: each device has consecutive layers, and micro-batches pass through them.
    Pipeline,
    /// Tensor parallelism: each device has a shard of every matmul and convolution.
    Tensor,
    /// Data parallelism: each device has the whole model, and some rows of the batch.
    Data,
    /// Whichever is predicted to be fastest for the first call, which may be one device alone.
    Auto,
    /// All three at once.
    Mesh(Mesh),
}

/// Devices in a grid: replicas of a pipeline, each of whose stages is tensor-parallel.
///
/// Neighbouring ranks share a stage, since they communicate most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Mesh {
    /// The number of replicas of the model.
    pub data: usize,
    /// The number of pipeline stages in each replica.
    pub pipeline: usize,
    /// The number of tensor-parallel devices in each stage.
    pub tensor: usize,
}

/// A rank's position along each axis of a [`Mesh`].
#[derive(Clone, Copy)]
pub(crate) struct Coordinates {
    pub(crate) replica: usize,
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

    /// Whether a rank runs its micro-batches two at a time, in turns. A stage could not, since the next expects them in order.
    pub(crate) fn interleaves(self) -> bool {
        self.pipeline == 1 && self.tensor > 1
    }

    /// Every mesh with this number of devices.
    pub(crate) fn all(devices: usize) -> impl Iterator<Item = Self> {
        let divisors = |of: usize| (1..=of).filter(move |&divisor| of.is_multiple_of(divisor));
        divisors(devices).flat_map(move |tensor| {
            divisors(devices / tensor).map(move |pipeline| Self::new(devices / tensor / pipeline, pipeline, tensor))
        })
    }

    /// `None` for a rank outside the mesh, which has no work.
    pub(crate) fn coordinates(self, rank: usize) -> Option<Coordinates> {
        if rank >= self.devices() {
            return None;
        }
        let group = rank / self.tensor;
        Some(Coordinates { replica: group / self.pipeline, stage: group % self.pipeline, shard: rank % self.tensor })
    }

    /// The coordinates of every rank, in order.
    pub(crate) fn all_coordinates(self) -> impl Iterator<Item = Coordinates> {
        (0..).map_while(move |rank| self.coordinates(rank))
    }

    /// Those of one replica's ranks.
    pub(crate) fn of_replica(self, replica: usize) -> impl Iterator<Item = Coordinates> {
        let ranks = self.pipeline * self.tensor;
        (replica * ranks..(replica + 1) * ranks).filter_map(move |rank| self.coordinates(rank))
    }

    pub(crate) fn rank(self, Coordinates { replica, stage, shard }: Coordinates) -> usize {
        (replica * self.pipeline + stage) * self.tensor + shard
    }

    /// Reads a mesh such as `data=2,tensor=2`. An axis that is left out has size 1.
    fn parse(text: &str) -> Option<Self> {
        let mut data = None;
        let mut pipeline = None;
        let mut tensor = None;
        for entry in text.split(',') {
            let (name, size) = entry.trim().split_once('=')?;
            let size: usize = size.parse().ok()?;
            let axis = match name {
                "data" => &mut data,
                "pipeline" => &mut pipeline,
                "tensor" => &mut tensor,
                _ => return None,
            };
            if size == 0 || axis.is_some() {
                return None;
            }
            *axis = Some(size);
        }
        Some(Self::new(data.unwrap_or(1), pipeline.unwrap_or(1), tensor.unwrap_or(1)))
    }
}

impl Strategy {
    /// Its mesh on this number of devices, or `None` if the mesh is chosen later.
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
            axes.iter().filter(|(_, size)| *size != 1).map(|(name, size)| format!("{name}={size}")).collect();
        f.pad(&if axes.is_empty() { "one device".into() } else { axes.join(",") })
    }
}

impl FromStr for Strategy {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let expected = "expected pipeline, tensor, data, auto, or a mesh such as data=2,tensor=2";
        match text {
            "pipeline" => Ok(Self::Pipeline),
            "tensor" => Ok(Self::Tensor),
            "data" => Ok(Self::Data),
            "auto" => Ok(Self::Auto),
            _ => Mesh::parse(text)
                .map(Self::Mesh)
                .ok_or_else(|| Error::Input(format!("{text:?} is no split: {expected}"))),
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
            assert!((0..12).all(|rank| mesh.rank(mesh.coordinates(rank).unwrap()) == rank));
            assert!(mesh.coordinates(12).is_none());
        }
        assert_eq!(Mesh::all(12).count(), 18);
        for bad in ["", "model", "data=0", "data=2,data=2", "data=2,", "rows=2"] {
            assert!(bad.parse::<Strategy>().is_err(), "{bad}");
        }
    }
}
