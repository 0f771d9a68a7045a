//! A language model, whose texts may be drawn by any number of iterators and threads in one batch.

use std::num::NonZeroUsize;
use std::process;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use ferrule_api::DType;
use ferrule_api::llm::{self, Finish, Message, Request, RequestId, Tokenizer};
use ferrule_api::runtime::DeviceKind;
use pyo3::prelude::*;

use crate::arrays;
use crate::errors::{self, DeviceError};
use crate::interrupt::interruptible;
use crate::settings::{Settings, choose};

#[pyclass(frozen, module = "ferrule._native")]
pub(crate) struct LanguageModel {
    shared: Arc<Shared>,
    tokenizer: Arc<Tokenizer>,
    #[pyo3(get)]
    context: usize,
}

struct Shared {
    model: Mutex<llm::LanguageModel>,
    /// Requests whose iterators are gone. Python may collect one at any time, also while this thread has the model.
    abandoned: Mutex<Vec<RequestId>>,
    /// The process that made it, unless it survives a fork.
    process: Option<u32>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Shared {
    fn is_in_a_child(&self) -> bool {
        self.process.is_some_and(|own| own != process::id())
    }

    /// Does `work` without the GIL.
    fn with_model<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut llm::LanguageModel) -> ferrule_api::Result<T> + Send,
    ) -> PyResult<T> {
        if self.is_in_a_child() {
            return Err(DeviceError::new_err(
                "a model on a GPU does not survive a fork: start processes with \"spawn\"",
            ));
        }
        interruptible(py, errors::of_call, || {
            let mut model = lock(&self.model);
            for id in std::mem::take(&mut *lock(&self.abandoned)) {
                model.cancel(id);
            }
            work(&mut model)
        })
    }
}

impl Drop for LanguageModel {
    fn drop(&mut self) {
        if self.shared.is_in_a_child() {
            std::mem::forget(self.shared.clone());
        }
    }
}

/// The arguments of `LanguageModel.generate`.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
struct Arguments {
    max_tokens: Option<usize>,
    temperature: f32,
    top_k: Option<usize>,
    top_p: f32,
    min_p: f32,
    repetition_penalty: f32,
    presence_penalty: f32,
    frequency_penalty: f32,
    seed: Option<u64>,
    stop: Vec<String>,
    schema: Option<String>,
}

#[pymethods]
impl LanguageModel {
    #[new]
    fn new(py: Python<'_>, settings: Settings, cache: Option<&str>, context: Option<NonZeroUsize>) -> PyResult<Self> {
        let types = [("f32", DType::F32), ("f16", DType::F16), ("bf16", DType::BF16), ("i8", DType::I8)];
        let mut own = llm::Settings::default();
        own.cache = cache.map(|name| choose("cache", name, &types)).transpose()?;
        own.context = context.map(usize::from);
        let path = settings.path()?;
        let options = settings.options()?;
        let backends = py.detach(|| settings.backends())?;
        let survives_a_fork = backends.iter().all(|backend| backend.device().kind == DeviceKind::Cpu);
        interruptible(py, errors::of_model, || {
            let model = llm::load(path, backends, options, &own)?;
            let tokenizer = model.tokenizer()?;
            let context = model.context();
            let process = (!survives_a_fork).then(process::id);
            let shared = Arc::new(Shared { model: Mutex::new(model), abandoned: Mutex::default(), process });
            Ok(Self { shared, tokenizer, context })
        })
    }

    fn has_chat_template(&self) -> bool {
        self.tokenizer.has_chat_template()
    }

    fn encode(&self, text: &str) -> PyResult<Vec<u32>> {
        self.tokenizer.encode(text).map_err(errors::of_call)
    }

    fn encode_chat(&self, messages: Vec<[String; 2]>) -> PyResult<Vec<u32>> {
        let messages: Vec<Message> = messages.into_iter().map(|[role, content]| Message { role, content }).collect();
        self.tokenizer.encode_chat(&messages).map_err(errors::of_call)
    }

    fn decode(&self, tokens: Vec<u32>) -> PyResult<String> {
        self.tokenizer.decode(&tokens).map_err(errors::of_call)
    }

    fn logits<'py>(&self, py: Python<'py>, tokens: Vec<u32>) -> PyResult<Bound<'py, PyAny>> {
        arrays::to_array(py, self.shared.with_model(py, |model| model.logits(&tokens))?)
    }

    fn submit(&self, py: Python<'_>, prompt: Vec<u32>, arguments: Arguments) -> PyResult<Generation> {
        let mut request = Request::new(prompt);
        request.max_tokens = arguments.max_tokens;
        request.stop = arguments.stop;
        request.schema = arguments.schema;
        let sampling = &mut request.sampling;
        sampling.temperature = arguments.temperature;
        sampling.top_k = arguments.top_k;
        sampling.top_p = arguments.top_p;
        sampling.min_p = arguments.min_p;
        sampling.repetition_penalty = arguments.repetition_penalty;
        sampling.presence_penalty = arguments.presence_penalty;
        sampling.frequency_penalty = arguments.frequency_penalty;
        sampling.seed = arguments.seed;
        let id = self.shared.with_model(py, |model| model.submit(request))?;
        Ok(Generation { shared: self.shared.clone(), id })
    }
}

/// A piece's token, its text and the reason for an end.
type Piece = (Option<u32>, String, Option<&'static str>);

#[pyclass(frozen, module = "ferrule._native")]
pub(crate) struct Generation {
    shared: Arc<Shared>,
    id: RequestId,
}

#[pymethods]
impl Generation {
    fn next_piece(&self, py: Python<'_>) -> PyResult<Option<Piece>> {
        let piece = self.shared.with_model(py, |model| model.next_piece(self.id).transpose())?;
        Ok(piece.map(|piece| (piece.token, piece.text, piece.finish.map(Finish::name))))
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        lock(&self.shared.abandoned).push(self.id);
    }
}
