//! A backend that is made to use candidates which only tuning would choose.

use std::collections::BTreeSet;
use std::sync::Arc;

use ferrule_graph::{Bindings, Graph, Node};
use ferrule_tensor_core::sync::Mutex;

use crate::tune::Choices;
use crate::{Backend, DeviceInfo, Executable, KernelInfo, Options, Plan, Result};

/// Gives each kernel that has so many its candidate number `trial`.
#[derive(Clone)]
pub(super) struct Forcing<T> {
    inner: T,
    trial: usize,
    forced: Arc<Mutex<BTreeSet<String>>>,
}

impl Forcing<Arc<dyn Backend>> {
    pub(super) fn new(backend: Arc<dyn Backend>, trial: usize) -> Self {
        Self { inner: backend, trial, forced: Arc::default() }
    }

    /// The names of the candidates that it has forced so far.
    pub(super) fn forced(&self) -> BTreeSet<String> {
        self.forced.lock().clone()
    }
}

impl Backend for Forcing<Arc<dyn Backend>> {
    fn device(&self) -> DeviceInfo {
        self.inner.device()
    }

    fn supports(&self, node: Node<'_>) -> bool {
        self.inner.supports(node)
    }

    fn compile(&self, graph: &Graph, options: &Options) -> Result<Box<dyn Executable>> {
        let inner = self.inner.compile(graph, options)?;
        Ok(Box::new(Forcing { inner, trial: self.trial, forced: self.forced.clone() }))
    }
}

impl Executable for Forcing<Box<dyn Executable>> {
    fn kernels(&self) -> Vec<KernelInfo> {
        self.inner.kernels()
    }

    fn bind(&self, sizes: &Bindings) -> Result<Box<dyn Plan>> {
        let Some(tunable) = self.inner.tunable() else { return self.inner.bind(sizes) };
        let schedule = tunable.schedule();
        let listing = Choices::listing(schedule.kernels.len());
        drop(tunable.bind_with(sizes, &listing)?);
        let request = |kernel: usize| listing.offers(schedule.duplicate_of(kernel)).get(self.trial).cloned();
        let requests: Vec<Option<String>> = (0..schedule.kernels.len()).map(request).collect();
        self.forced.lock().extend(requests.iter().flatten().cloned());
        tunable.bind_with(sizes, &Choices::requesting(requests))
    }
}
