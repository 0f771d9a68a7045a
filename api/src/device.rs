//! An open device, with the programs that have been compiled for it.

use std::collections::HashMap;
use std::sync::Arc;

use crate::runtime::{Data, DeviceInfo};
use crate::tensor_core::sync::{Mutex, WorkLock};
use crate::{Backend, Model, Options, Outputs, Result, Session};

#[derive(Default)]
struct Program {
    /// `None` until the first call has compiled it.
    session: Mutex<Option<Arc<Session>>>,
    compiling: WorkLock,
}

/// A device that compiles each [`Model`] at its first call, and keeps the program. Clones share the programs.
///
/// Models of equal content share one program. Other models never do, even under the same name. New values or sizes of
/// the inputs need no compilation.
///
/// ```
/// use ferrule_api::graph::{Builder, shape};
/// use ferrule_api::{DType, Device, Model, Tensor};
///
/// let g = Builder::new();
/// let x = g.input("x", DType::F64, shape![g.symbol("n")])?;
/// g.output("y", g.formula(|f| f.each(x).square() + 1)?)?;
/// let model = Model::from_graph(g.finish())?;
/// let device = Device::open("reference")?;
///
/// assert_eq!(device.run(&model, [("x", Tensor::vector(vec![2.0f64]))])?["y"].to_vec::<f64>()?, [5.0]);
/// device.run(&Model::from_bytes(model.to_bytes()?)?, [("x", Tensor::vector(vec![3.0f64, 4.0]))])?;
/// assert_eq!(device.programs(), 1);
/// assert!(device.release(&model));
/// # Ok::<(), ferrule_api::Error>(())
/// ```
#[derive(Clone)]
pub struct Device(Arc<Shared>);

struct Shared {
    backends: Vec<Arc<dyn Backend>>,
    options: Options,
    programs: Mutex<HashMap<u128, Arc<Program>>>,
}

impl Device {
    /// Opens a device by its name, as [`backends`](crate::backends) reads it, with default options.
    pub fn open(name: &str) -> Result<Self> {
        Ok(Self::new(crate::backends(name, None)?, Options::default()))
    }

    /// A device whose programs are sessions on `backends` with `options`.
    pub fn new(backends: Vec<Arc<dyn Backend>>, options: Options) -> Self {
        Self(Arc::new(Shared { backends, options, programs: Mutex::default() }))
    }

    /// Describes the first of its backends.
    pub fn info(&self) -> Option<DeviceInfo> {
        self.0.backends.first().map(|backend| backend.device())
    }

    /// Runs a model as [`Session::run`] does.
    pub fn run(
        &self,
        model: &Model,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Data>)>,
    ) -> Result<Outputs> {
        self.program(model)?.run(inputs)
    }

    /// The program of a model, which is compiled on first use. Concurrent callers wait for that one compilation.
    pub fn program(&self, model: &Model) -> Result<Arc<Session>> {
        let key = model.key();
        let program = self.0.programs.lock().entry(key).or_default().clone();
        if let Some(session) = program.session.lock().clone() {
            return Ok(session);
        }
        let _guard = program.compiling.lock()?;
        if let Some(session) = program.session.lock().clone() {
            return Ok(session);
        }
        let session = match Session::new(model.clone(), self.0.backends.clone(), self.0.options.clone()) {
            Ok(session) => Arc::new(session),
            Err(error) => {
                self.0.programs.lock().remove(&key);
                return Err(error);
            }
        };
        *program.session.lock() = Some(session.clone());
        Ok(session)
    }

    /// Frees a model's program once the calls that are using it have ended, and says whether there was one.
    /// A later call compiles it again.
    pub fn release(&self, model: &Model) -> bool {
        let key = model.key();
        let program = self.0.programs.lock().remove(&key);
        program.is_some()
    }

    /// The number of programs that it holds.
    pub fn programs(&self) -> usize {
        self.0.programs.lock().len()
    }
}
