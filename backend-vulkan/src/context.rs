//! What a backend, its executables and their plans share.

use std::sync::Arc;

use crate::driver::{Adapter, Device};
use crate::error::{Error, Result};
use crate::kernels::cooperative::halo::Halo;
use crate::kernels::cooperative::tile::MatrixTile;
use crate::kernels::tile::Tile;
use crate::shader::Pipelines;

pub(crate) struct Context {
    /// The name by which users ask for the device.
    pub(crate) id: String,
    pub(crate) device: Arc<Device>,
    pub(crate) pipelines: Pipelines,
    /// The tiles that products may use. All fit the device.
    pub(crate) tiles: Vec<Tile>,
    /// Likewise on matrix units. A device without those has none.
    pub(crate) matrix_tiles: Vec<MatrixTile>,
    /// The tiles of a [`Halo`]. Whether one fits depends on the window.
    pub(crate) halo_tiles: Vec<MatrixTile>,
    /// The number of parts of each recording that has been made.
    #[cfg(test)]
    pub(crate) recordings: parking_lot::Mutex<Vec<usize>>,
}

impl Context {
    pub(crate) fn new(id: String, adapter: Adapter, tiles: &[Tile]) -> Result<Arc<Self>> {
        let tiles = tiles.iter().copied().filter(|tile| tile.fits(&adapter.limits)).collect();
        let fragment = adapter.fragment().into_iter();
        let matrix_tiles = fragment.flat_map(|fragment| MatrixTile::all(fragment, &adapter.limits)).collect();
        let halo_tiles = adapter.fragment().into_iter().flat_map(Halo::tiles).collect();
        let device = Device::open(adapter)?;
        Ok(Arc::new(Self {
            id,
            pipelines: Pipelines::new(device.clone()),
            device,
            tiles,
            matrix_tiles,
            halo_tiles,
            #[cfg(test)]
            recordings: Default::default(),
        }))
    }

    /// Says which device failed.
    pub(crate) fn report(&self, fault: impl Into<Fault>) -> ferrule_runtime::Error {
        match fault.into() {
            Fault::Device(Error::Stopped(stop)) => stop.into(),
            Fault::Device(Error::DeviceLost) => ferrule_runtime::Error::DeviceLost { device: self.id.clone() },
            Fault::Device(Error::OutOfMemory { bytes }) => {
                ferrule_runtime::Error::OutOfMemory { device: self.id.clone(), bytes: Some(bytes as usize) }
            }
            Fault::Device(Error::DriverOutOfMemory) => {
                ferrule_runtime::Error::OutOfMemory { device: self.id.clone(), bytes: None }
            }
            Fault::Device(error) => ferrule_runtime::Error::device(&self.id, error),
            Fault::Runtime(error) => error,
        }
    }
}

/// An error of either side, on its way to [`Context::report`].
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub(crate) enum Fault {
    Device(#[from] Error),
    Runtime(#[from] ferrule_runtime::Error),
}

impl From<ferrule_runtime::graph::Error> for Fault {
    fn from(error: ferrule_runtime::graph::Error) -> Self {
        Self::Runtime(error.into())
    }
}

impl From<ferrule_runtime::tensor_core::Error> for Fault {
    fn from(error: ferrule_runtime::tensor_core::Error) -> Self {
        Self::Runtime(error.into())
    }
}
