//! Language models that are split over devices, or do not fit one.

use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::Arc;

use ferrule_api::llm::{self, Checkpoint, LanguageModel, Request, Settings};
use ferrule_api::parallel::Parallel;
use ferrule_api::vulkan::{DeviceOptions, Feature, Vulkan};
use ferrule_api::{Backend, Options, Precision, Result, backends, split};

use super::{checkpoints, distance, exact, logits, tokens};

fn load(path: &Path, backends: Vec<Arc<dyn Backend>>) -> Result<LanguageModel> {
    let mut options = Options::default();
    options.precision = Precision::F32;
    let mut settings = Settings::default();
    settings.chunk = NonZeroUsize::new(79).unwrap();
    llm::load(path, backends, options, &settings)
}

/// Tokens that are drawn on the devices, for three sequences at once, so that the cache must grow.
fn text(model: &mut LanguageModel) -> Result<Vec<u32>> {
    for first in 0..3 {
        let mut request = Request::new(tokens().repeat(3)[first..][..158].into());
        request.max_tokens = Some(12);
        request.ignores_end = true;
        request.sampling.temperature = 0.7;
        request.sampling.seed = Some(5);
        model.submit(request)?;
    }
    let mut drawn = Vec::new();
    while !model.is_idle() {
        for (_, piece) in model.step()? {
            drawn.extend(piece?.token);
        }
    }
    Ok(drawn)
}

#[track_caller]
fn assert_like_one_device(path: &Path, model: &mut LanguageModel, case: &str) {
    let error = distance(&logits(model).unwrap(), &logits(&mut exact(path, "cpu").unwrap()).unwrap());
    assert!(error < 1e-4, "{case}: {error}");
}

fn folder_of(name: &str) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    checkpoints::write(name, folder.path());
    folder
}

#[test]
fn every_architecture_can_be_split() -> Result<()> {
    for name in checkpoints::cases().keys() {
        let folder = folder_of(name);
        for (devices, strategy) in [("cpu,cpu", "pipeline"), ("cpu,cpu", "tensor"), ("cpu,cpu,cpu", "tensor")] {
            let mut model = load(folder.path(), vec![Arc::new(split(devices, None, strategy.parse()?)?)])?;
            assert_like_one_device(folder.path(), &mut model, &format!("{name}, {strategy} on {devices}"));
        }
    }
    Ok(())
}

#[test]
fn a_quantized_file_draws_the_same_tokens_in_any_split() -> Result<()> {
    for name in ["llama", "qwen3-moe"] {
        let folder = folder_of(name);
        let file = folder.path().join("model.gguf");
        llm::quantize(&Checkpoint::open(folder.path())?, "Q8_0".parse()?, &file, |_, _| ())?;
        let expected = text(&mut load(&file, backends("cpu", None)?)?)?;
        for strategy in ["pipeline", "tensor"] {
            let mut model = load(&file, vec![Arc::new(split("cpu,cpu", None, strategy.parse()?)?)])?;
            assert_eq!(text(&mut model)?, expected, "{name}, {strategy}");
        }
    }
    Ok(())
}

#[test]
fn each_link_carries_a_decoder_on_vulkan() -> Result<()> {
    let folder = folder_of("llama");
    let expected = text(&mut load(folder.path(), backends("cpu", None)?)?)?;
    let open = |disabled: &[Feature]| -> Arc<dyn Backend> {
        let mut options = DeviceOptions::from_env().unwrap();
        options.disabled_features.extend(disabled);
        Arc::new(Vulkan::open_with(None, &options).unwrap())
    };
    let shared = open(&[]);
    let forced = open(&[Feature::Sharing, Feature::Mapping]);
    let cases = [
        (&shared, &shared, "tensor", Some("the device's own memory")),
        (&shared, &forced, "tensor", Some("imported host memory")),
        (&forced, &forced, "pipeline", Some("imported host memory")),
        (&shared, &open(&[Feature::HostImport]), "pipeline", None),
    ];
    for (first, second, strategy, link) in cases {
        let devices = Parallel::new([vec![first.clone()], vec![second.clone()]], strategy.parse()?)?;
        let mut model = load(folder.path(), vec![Arc::new(devices.clone())])?;
        assert_eq!(devices.link(0, 1), link);
        assert_eq!(text(&mut model)?, expected, "{strategy} through {link:?}");
    }
    Ok(())
}

#[test]
fn a_model_that_does_not_fit_runs_on_vulkan() -> Result<()> {
    // Each buffer takes at least a page, so the limit is on what the device reports, and leaves it room for the rest.
    struct Small(Arc<dyn Backend>, u64);
    impl Backend for Small {
        fn device(&self) -> ferrule_api::runtime::DeviceInfo {
            self.0.device()
        }
        fn memory(&self) -> ferrule_api::runtime::Memory {
            let mut memory = ferrule_api::runtime::Memory::default();
            memory.total = Some(self.1);
            memory
        }
        fn lane(&self, number: usize) -> Option<Arc<dyn Backend>> {
            self.0.lane(number)
        }
        fn supports(&self, node: ferrule_api::graph::Node<'_>) -> bool {
            self.0.supports(node)
        }
        fn compile(
            &self,
            graph: &ferrule_api::graph::Graph,
            options: &Options,
        ) -> Result<Box<dyn ferrule_api::runtime::Executable>> {
            self.0.compile(graph, options)
        }
    }
    let [gpu, cpu] = <[_; 2]>::try_from(backends("vulkan", None)?).ok().unwrap();
    for name in ["llama", "qwen3-moe"] {
        let folder = folder_of(name);
        let size = std::fs::metadata(folder.path().join("model.safetensors")).unwrap().len();
        let mut model = load(folder.path(), vec![Arc::new(Small(gpu.clone(), size * 2 / 3)), cpu.clone()])?;
        let mut devices: Vec<_> =
            model.session().report().unwrap().splits.into_iter().map(|part| part.device.id).collect();
        devices.sort();
        devices.dedup();
        assert_eq!(devices, ["cpu".into(), gpu.device().id], "{name}");
        assert_eq!(text(&mut model)?, text(&mut load(folder.path(), vec![cpu.clone()])?)?, "{name}");
    }
    Ok(())
}
