//! What is done with each kind of file.
//!
//! A model or a module that does not compile is left out of the corpus, since what is made from it seldom does.

use std::hint::black_box;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};
use std::{env, fs, process};

use ferrule_backend_cpu::Cpu;
use ferrule_llm::{Checkpoint, LanguageModel, Message, Request, Settings};
use ferrule_onnx_import::{Model, read_tensor, read_value};
use ferrule_parallel::{Cluster, plan};
use ferrule_runtime::cache::{Cache, Kind};
use ferrule_runtime::graph::module::Module;
use ferrule_runtime::graph::{self, Builder, DType, Example, Graph, Port, Source, Tensor, shape};
use ferrule_runtime::tune::Tune;
use ferrule_runtime::{Backend, Budget, Interrupt, Options, Session};
use ferrule_tensor_core::files;
use libfuzzer_sys::Corpus;
use xxhash_rust::xxh3::xxh3_64;

use crate::inputs::fitting;
use crate::mutate::{TensorFormat, protobuf};
use crate::work_limit::WorkLimited;

/// How often a session may ask whether it is to stop. A count ends an endless loop at the same place in every run.
const MAX_CHECKS: usize = 2000;
const BUDGET: usize = 16 << 20;

static CPU: LazyLock<Arc<dyn Backend>> = LazyLock::new(|| Arc::new(WorkLimited(cpu())));

fn cpu() -> Cpu {
    Cpu::with_threads(1).expect("the host has a processor")
}

/// A path in this process's own folder.
fn scratch(name: &str) -> PathBuf {
    let folder = env::temp_dir().join(format!("ferrule-fuzz-{}", process::id()));
    fs::create_dir_all(&folder).expect("the temporary folder can be written");
    folder.join(name)
}

/// A new file, since an old one may still be mapped.
fn written(path: PathBuf, content: &[u8]) -> PathBuf {
    let _may_be_missing = fs::remove_file(&path);
    fs::write(&path, content).expect("the temporary folder can be written");
    path
}

fn options() -> Options {
    let mut options = Options::default();
    let checks = AtomicUsize::new(0);
    options.cache = Cache::disabled();
    options.budget = Some(Budget::new(BUDGET));
    options.interrupt = Some(Interrupt::when(move || checks.fetch_add(1, Ordering::Relaxed) > MAX_CHECKS));
    options
}

/// Compiles a model, and runs it with the sizes of `given` and with one other for all that are free.
fn run(source: impl Source + 'static, given: &Example, choice: u64) -> Corpus {
    let Ok(session) = Session::new(source, [CPU.clone()], options()) else { return Corpus::Reject };
    let other = [0, 1, 2, 8, 17][choice as usize % 5];
    let first = fitting(session.signature(), given, None);
    let second = fitting(session.signature(), given, Some(other));
    let second = if second == first { None } else { second };
    for inputs in first.iter().chain(&second) {
        let _an_error_is_no_finding = black_box(session.run(inputs.clone()));
    }
    if session.report().is_some() { Corpus::Keep } else { Corpus::Reject }
}

/// An ONNX model, with its inputs in [a field of their own](protobuf::INPUTS): imported, compiled and run.
pub fn onnx(file: &[u8]) -> Corpus {
    let Ok(mut model) = Budget::new(BUDGET).cover(|| Model::from_bytes(file.to_vec())) else { return Corpus::Reject };
    let read = |tensor: Vec<u8>| read_tensor(written(scratch("input.pb"), &tensor)).ok();
    let given: Example = protobuf::inputs(file).into_iter().filter_map(read).collect();
    for (name, tensor) in &given {
        let _may_not_fit = model.override_shape(name, tensor.shape());
    }
    drop(black_box(model.weights()));
    run(model, &given, xxh3_64(file))
}

/// A module: opened, and each of its functions compiled and run.
pub fn module(file: &[u8]) -> Corpus {
    let Ok(module) = Module::from_bytes(file.to_vec()) else { return Corpus::Reject };
    let mut verdict = Corpus::Reject;
    for name in module.names() {
        let function = module.function(name).expect("it lists that name");
        verdict = run(function, &Example::new(), xxh3_64(file));
    }
    verdict
}

/// A GGUF file: opened, compiled, and asked for a few tokens.
pub fn gguf(file: &[u8]) -> Corpus {
    let path = written(scratch("model.gguf"), file);
    let Ok(checkpoint) = Budget::new(BUDGET).cover(|| Checkpoint::open(path)) else { return Corpus::Reject };
    let prompt = checkpoint.tokenizer().and_then(|tokenizer| tokenizer.encode_chat(&[Message::user("the sky")]));
    let mut request = Request::new(prompt.unwrap_or(vec![0, 1]));
    request.max_tokens = Some(2);
    if let Ok(mut model) = LanguageModel::new(&checkpoint, vec![CPU.clone()], options(), &Settings::default()) {
        let _an_error_is_no_finding = black_box(model.generate(request).map(Iterator::count));
    }
    Corpus::Keep
}

/// A file of tensors in any of the four formats: read, and the ends of each tensor looked at.
pub fn tensors(file: &[u8]) {
    let format = TensorFormat::of(file);
    let path = written(scratch("tensors").with_extension(format.extension()), file);
    let tensors = match format {
        TensorFormat::Protobuf => protobuf_values(&path),
        _ => files::read(&path).unwrap_or_default(),
    };
    for (_, tensor) in tensors {
        black_box((tensor.to_string(), tensor.len().checked_sub(1).map(|last| tensor.at(last))));
    }
}

fn protobuf_values(path: &Path) -> Vec<(String, Tensor)> {
    let mut sequence = Port::new("sequence", None, None);
    sequence.sequence = true;
    let mut optional = Port::new("optional", None, None);
    optional.optional = true;
    let contained = [sequence, optional].into_iter().flat_map(|port| read_value(path, &port).unwrap_or_default());
    contained.chain(read_tensor(path).ok()).collect()
}

/// Two matmuls with weights, and inputs for them.
fn small_model() -> graph::Result<(Graph, Example)> {
    let g = Builder::new();
    let ones = |shape: [usize; 2]| Tensor::from_fn(DType::F32, shape, |_| 1.0);
    let hidden = g.input("x", DType::F32, shape![g.symbol("rows"), 8])?.matmul(g.constant(ones([8, 32])?))?.relu()?;
    g.output("y", hidden.matmul(g.constant(ones([32, 4])?))?)?;
    Ok((g.finish(), [("x".into(), ones([16, 8])?)].into()))
}

static SMALL_MODEL: LazyLock<(Graph, Example)> = LazyLock::new(|| small_model().expect("the model is sound"));

/// Runs the small model as tuned by `cache`, checks its answer, and gives the keys of its problems.
fn run_tuned(cache: &Cache) -> Vec<String> {
    static TUNABLE: LazyLock<Arc<dyn Backend>> = LazyLock::new(|| Arc::new(cpu()));
    let (graph, inputs) = SMALL_MODEL.clone();
    let mut options = Options::default();
    options.tune = Tune::Quick;
    options.cache = cache.clone();
    let tunings = options.tunings.clone();
    let outputs = Session::new(graph, [TUNABLE.clone()], options).and_then(|session| session.run(inputs));
    assert!(outputs.expect("no cache makes a run fail")["y"].scalars().all(|y| y.to_f64() == 256.0));
    tunings.entries().into_iter().map(|(key, _)| key).collect()
}

/// The content of a cache: first as an entry's whole file, then as a tuning result under a right checksum.
pub fn cache(content: &[u8]) {
    static TUNED: LazyLock<(Cache, Vec<String>)> = LazyLock::new(|| {
        let cache = Cache::at(scratch("cache"));
        let keys = run_tuned(&cache);
        assert!(!keys.is_empty(), "the model has nothing to tune");
        (cache, keys)
    });
    let (cache, keys) = &*TUNED;
    cache.put(Kind::Kernel, b"key", b"value");
    let entries = fs::read_dir(scratch("cache").join(Kind::Kernel.to_string())).expect("an entry was written");
    for entry in entries.flatten() {
        // The input is laid over the entry, so that part of it stays right.
        let whole = fs::read(entry.path()).expect("the entry can be read");
        let damaged: Vec<_> = content.iter().zip(whole.iter().chain([0].iter().cycle())).map(|(a, b)| a ^ b).collect();
        written(entry.path(), &damaged);
        assert_eq!(cache.get(Kind::Kernel, b"key").as_deref(), (damaged == whole).then_some(&b"value"[..]));
    }
    // A result that is not understood starts a search, which takes long, so most are made to look like one.
    let plausible = format!("Quick: {}", String::from_utf8_lossy(content));
    let result = if xxh3_64(content).is_multiple_of(256) { content } else { plausible.as_bytes() };
    for key in keys {
        cache.put(Kind::Tuning, key.as_bytes(), result);
    }
    run_tuned(cache);
}

/// The description of a cluster: read, and used to plan the split of a small model.
pub fn cluster(file: &[u8]) {
    let Ok(cluster) = String::from_utf8_lossy(file).parse::<Cluster>() else { return };
    if let Ok(forecast) = plan(&SMALL_MODEL.0, &SMALL_MODEL.1, &cluster, None, Default::default()) {
        black_box(forecast.best());
    }
}
