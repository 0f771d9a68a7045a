//! The thread on which a replica's all-reduces run, one after another, while its device goes on with the step.

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use ferrule_runtime::graph::{DType, Shape, Tensor};
use ferrule_runtime::tensor_core::limits::Limits;
use ferrule_runtime::{Data, DeviceTensor, Error, Result};

type Job = Box<dyn FnOnce() + Send>;

/// The thread starts with the first job, and ends when this is dropped.
#[derive(Default)]
pub(crate) struct AllReduceThread(OnceLock<Sender<Job>>);

impl AllReduceThread {
    /// Queues `work` under this thread's limits. Its result is a tensor of this type, whose download waits for it.
    pub(crate) fn start(
        &self,
        dtype: DType,
        shape: Shape,
        work: impl FnOnce() -> Result<Tensor> + Send + 'static,
    ) -> Result<Data> {
        if self.0.get().is_none() {
            let (sender, jobs) = mpsc::channel::<Job>();
            let thread = std::thread::Builder::new().name("ferrule-all-reduce".into());
            thread
                .spawn(move || jobs.into_iter().for_each(|job| job()))
                .map_err(|error| Error::device("a replica", error))?;
            self.0.get_or_init(|| sender);
        }
        let (sender, result) = mpsc::channel();
        let limits = Limits::current();
        let job = Box::new(move || drop(sender.send(limits.apply(work))));
        self.0.wait().send(job).map_err(|_| ended())?;
        Ok(Data::Device(Arc::new(PendingSum { dtype, shape, result: Mutex::new(result), sum: OnceLock::new() })))
    }
}

fn ended() -> Error {
    Error::device("a replica", "its all-reduce has failed")
}

struct PendingSum {
    dtype: DType,
    shape: Shape,
    result: Mutex<Receiver<Result<Tensor>>>,
    sum: OnceLock<Tensor>,
}

impl DeviceTensor for PendingSum {
    fn dtype(&self) -> DType {
        self.dtype
    }

    fn shape(&self) -> &Shape {
        &self.shape
    }

    fn download(&self) -> Result<Tensor> {
        let result = self.result.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(sum) = self.sum.get() {
            return Ok(sum.clone());
        }
        let sum = result.recv().map_err(|_| ended())??;
        Ok(self.sum.get_or_init(|| sum).clone())
    }
}

/// No all-reduce of a step that has failed may run into the next one.
impl Drop for PendingSum {
    fn drop(&mut self) {
        let _nobody_asks = self.download();
    }
}
