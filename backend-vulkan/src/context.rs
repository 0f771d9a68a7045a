//! What a backend, its executables and their plans share.

use std::sync::Arc;

use ferrule_runtime::WeightStore;

use crate::driver::{Adapter, Device};
use crate::error::{Error, Result};
use crate::kernels::coopmat::conv_tile::ConvTile;
use crate::kernels::coopmat::gemm_tile::CoopmatTile;
use crate::kernels::gemm_tile::GemmTile;
use crate::probes::Probes;
use crate::shader::Pipelines;
use crate::weights::{Packing, Uploaded};

pub(crate) struct Context {
    /// The name by which users ask for the device.
    pub(crate) id: String,
    pub(crate) device: Arc<Device>,
    pub(crate) pipelines: Arc<Pipelines>,
    pub(crate) probes: Probes,
    /// Weights without a packing lie as they are.
    pub(crate) weights: WeightStore<Option<Packing>, Uploaded>,
    /// The tiles of the SIMT GEMM that fit the device.
    pub(crate) tiles: Vec<GemmTile>,
    /// The tiles of the tensor-core GEMM that fit it. A device without tensor cores has none.
    pub(crate) coopmat_tiles: Vec<CoopmatTile>,
    /// Those for quantised weights.
    pub(crate) panel_tiles: Vec<CoopmatTile>,
    /// The tiles of a [`ConvTile`]. Whether one fits depends on the window.
    pub(crate) conv_tiles: Vec<CoopmatTile>,
    /// The number of submissions of each recording that has been made.
    #[cfg(test)]
    pub(crate) recordings: parking_lot::Mutex<Vec<usize>>,
}

impl Context {
    pub(crate) fn new(id: String, adapter: Adapter, tiles: &[GemmTile]) -> Result<Arc<Self>> {
        let tiles = GemmTile::all(tiles, &adapter.limits);
        let mut coopmat_tiles = Vec::new();
        let mut panel_tiles = Vec::new();
        let mut conv_tiles = Vec::new();
        if let Some(fragment) = adapter.fragment() {
            coopmat_tiles.extend(CoopmatTile::all(fragment, &adapter.limits));
            panel_tiles.extend(CoopmatTile::for_panels(fragment, &adapter.limits));
            conv_tiles.extend(ConvTile::tiles(fragment, &adapter.limits));
        }
        let device = Device::open(adapter)?;
        Ok(Arc::new(Self {
            id,
            pipelines: Arc::new(Pipelines::new(device.clone())),
            device,
            probes: Probes::default(),
            weights: WeightStore::default(),
            tiles,
            coopmat_tiles,
            panel_tiles,
            conv_tiles,
            #[cfg(test)]
            recordings: Default::default(),
        }))
    }

    /// Converts a failure to the runtime's error, which names the device.
    pub(crate) fn report(&self, failure: impl Into<Failure>) -> ferrule_runtime::Error {
        match failure.into() {
            Failure::Device(Error::Stopped(stop)) => stop.into(),
            Failure::Device(Error::DeviceLost) => ferrule_runtime::Error::DeviceLost { device: self.id.clone() },
            Failure::Device(Error::OutOfMemory { bytes }) => {
                ferrule_runtime::Error::OutOfMemory { device: self.id.clone(), bytes: Some(bytes as usize) }
            }
            Failure::Device(Error::DriverOutOfMemory) => {
                ferrule_runtime::Error::OutOfMemory { device: self.id.clone(), bytes: None }
            }
            Failure::Device(error @ (Error::Compile { .. } | Error::TooLarge { .. })) => {
                ferrule_runtime::Error::Kernel { device: self.id.clone(), cause: error.into() }
            }
            Failure::Device(error) => ferrule_runtime::Error::device(&self.id, error),
            Failure::Runtime(error) => error,
        }
    }
}

/// An error of the device or of the runtime, before [`Context::report`] converts it.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub(crate) enum Failure {
    Device(#[from] Error),
    Runtime(#[from] ferrule_runtime::Error),
}

impl From<ferrule_runtime::graph::Error> for Failure {
    fn from(error: ferrule_runtime::graph::Error) -> Self {
        Self::Runtime(error.into())
    }
}

impl From<ferrule_runtime::tensor_core::Error> for Failure {
    fn from(error: ferrule_runtime::tensor_core::Error) -> Self {
        Self::Runtime(error.into())
    }
}
