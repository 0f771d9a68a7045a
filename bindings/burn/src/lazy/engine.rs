//! An open device, and the programs that were compiled for it.

use std::collections::{HashSet, VecDeque};
use std::num::NonZeroUsize;
use std::sync::Arc;

use ferrule_api::runtime::{Data, DeviceInfo};
use ferrule_api::{Backend, Error, Options, Result, Session};
use parking_lot::Mutex;

use super::fingerprint::Fingerprint;
use super::program::Program;
use super::statistics::count;
use super::trace::{Step, Trace};
use crate::FerruleDevice;

const MOST_PROGRAMS: usize = 64;

/// The most bytes of weights that are packed more than once, as they are for each batch size.
const MOST_REPEATED_BYTES: usize = 1 << 30;

static ENGINES: Mutex<Vec<Arc<Engine>>> = Mutex::new(Vec::new());

pub(crate) struct Engine {
    pub(crate) device: FerruleDevice,
    pub(crate) info: DeviceInfo,
    backends: Vec<Arc<dyn Backend>>,
    options: Options,
    /// The most recently used first.
    programs: Mutex<VecDeque<(Fingerprint, Arc<Mutex<Program>>)>>,
}

impl Engine {
    pub(crate) fn of(device: FerruleDevice) -> Result<Arc<Self>> {
        let open = ENGINES.lock().iter().find(|engine| engine.device == device).cloned();
        open.map_or_else(|| Self::named(&device.to_string()), Ok)
    }

    pub(crate) fn named(name: &str) -> Result<Arc<Self>> {
        let mut options = Options::default();
        options.strict = true;
        let mut engines = ENGINES.lock();
        let opened = Self::open(name, None, options)?;
        let known = engines.iter().find(|engine| engine.device == opened.device).cloned();
        Ok(known.unwrap_or_else(|| engines.push_mut(opened).clone()))
    }

    pub(crate) fn reopen(device: FerruleDevice, threads: Option<NonZeroUsize>, options: Options) -> Result<()> {
        let opened = Self::open(&device.to_string(), threads, options)?;
        let mut engines = ENGINES.lock();
        engines.retain(|engine| engine.device != device);
        engines.push(opened);
        Ok(())
    }

    fn open(name: &str, threads: Option<NonZeroUsize>, options: Options) -> Result<Arc<Self>> {
        let backends = ferrule_api::backends(name, threads)?;
        let info = backends[0].device();
        let device = FerruleDevice::called(&info.id).expect("only the CPU and Vulkan devices are opened");
        Ok(Arc::new(Self { device, info, backends, options, programs: Mutex::default() }))
    }

    /// Says whether there were any.
    pub(crate) fn forget_programs(&self) -> bool {
        !std::mem::take(&mut *self.programs.lock()).is_empty()
    }

    /// Makes the trace's outputs ready.
    pub(super) fn run(&self, trace: &Trace) -> Result<()> {
        match self.attempt(trace) {
            // Other programs may hold the very memory that the device lacks.
            Err(Error::OutOfMemory { .. }) if self.forget_programs() => self.attempt(trace),
            outcome => outcome,
        }
    }

    fn attempt(&self, trace: &Trace) -> Result<()> {
        let session = self.program(trace).lock().session(trace, |graph| {
            self.release_weights();
            count(|counts| &mut counts.compilations);
            Session::new(graph, self.backends.clone(), self.options.clone())
        })?;
        let step = |name: &str| name.parse::<usize>().expect("ports are named after steps");
        let ports = session.signature();
        let inputs = ports.inputs.iter().map(|port| Ok((&port.name, self.input(&trace.steps[step(&port.name)])?)));
        let stays = |name: &&str| self.device != FerruleDevice::Cpu && trace.target != Some(step(name));
        let kept: Vec<_> = ports.outputs.iter().map(|port| &*port.name).filter(stays).collect();
        let results = session.run_keeping(inputs.collect::<Result<Vec<_>>>()?, &kept)?;
        count(|counts| &mut counts.runs);
        for ((_, step), data) in trace.outputs().zip(results.into_vec()) {
            step.node.set(data);
        }
        Ok(())
    }

    /// The value of a step. One that the program still holds moves to the device for good.
    fn input(&self, step: &Step) -> Result<Data> {
        match step.data()?.expect("an input is not pending") {
            Data::Host(tensor) if self.device != FerruleDevice::Cpu && step.is_held() && tensor.len() > 1 => {
                let data = self.backends[0].upload(&tensor)?;
                step.node.set(data.clone());
                Ok(data)
            }
            data => Ok(data),
        }
    }

    fn program(&self, trace: &Trace) -> Arc<Mutex<Program>> {
        let key = trace.key();
        let mut programs = self.programs.lock();
        let known = programs.iter().position(|(own, _)| *own == key).and_then(|position| programs.remove(position));
        programs.push_front(known.unwrap_or_else(|| (key, Arc::new(Mutex::new(Program::new(trace))))));
        programs.truncate(MOST_PROGRAMS);
        programs[0].1.clone()
    }

    /// Frees the packed forms of weights that are gone, and the oldest of those that are packed too often.
    fn release_weights(&self) {
        let mut seen = HashSet::new();
        let mut repeated = 0;
        for mut program in self.programs.lock().iter().filter_map(|(_, program)| program.try_lock()) {
            let tensors: Option<Vec<_>> = program.packed_tensors().collect();
            let again = tensors.iter().flatten().filter(|node| !seen.insert(Arc::as_ptr(node)));
            let bytes: usize = again.map(|node| node.bytes()).sum();
            if tensors.is_none() || repeated + bytes > MOST_REPEATED_BYTES {
                program.unpack();
            } else {
                repeated += bytes;
            }
        }
    }
}
