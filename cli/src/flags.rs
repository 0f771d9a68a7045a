//! The flags that several commands share.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use ferrule_api::image::Normalization;
use ferrule_api::parallel::{Parallel, Strategy};
use ferrule_api::runtime::tune::Progress;
use ferrule_api::{Backend, Budget, Options};
use indicatif::{ProgressBar, ProgressStyle};

use crate::shapes::{self, Shapes};

#[derive(clap::Args)]
#[command(next_help_heading = "Device")]
pub(crate) struct DeviceFlags {
    /// auto (the default: the best real GPU, else the CPU), cpu, vulkan, vulkan:N or reference
    #[arg(long, value_name = "D[,D…]")]
    device: Option<String>,
    /// Threads of each CPU device [default: its share of the physical cores that this process may use]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// auto rounds only what a quantised format's own runtime does; f32 rounds nothing; f16 and bf16 let matmuls,
    /// convolutions and attention use operands of that type [default: auto, and f32 for check and verify]
    #[arg(long)]
    precision: Option<Precision>,
    /// Fail if any tensor work would fall back to another device
    #[arg(long)]
    strict: bool,
    /// Split the model over the devices: pipeline, tensor, data, auto, or a mesh such as data=2,tensor=2
    #[arg(long, value_name = "S")]
    split: Option<Strategy>,
    /// The number of micro-batches in a split [default: the number that is predicted to be fastest]
    #[arg(long, value_name = "N")]
    pub(crate) micro_batches: Option<NonZeroUsize>,
    /// Split it over the processes that mpirun started, each with its --device [default split: auto]
    #[arg(long)]
    mpi: bool,
    /// Autotune the kernels in the first run with new sizes. Results are cached
    #[arg(long, default_value = "off")]
    tune: Tune,
    /// Seed the model's random operators and the drawing of tokens, so that results are reproducible [default: a new seed each time]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// The most memory that a model may take, on the host and the devices together, such as 500M or 2G
    #[arg(long, value_name = "BYTES", value_parser = parse_bytes)]
    memory_budget: Option<usize>,
    /// The longest that compiling may take, and each run
    #[arg(long, value_name = "SECONDS", value_parser = parse_seconds)]
    timeout: Option<Duration>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Tune {
    Off,
    Quick,
    Exhaustive,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Precision {
    Auto,
    F32,
    F16,
    Bf16,
}

impl DeviceFlags {
    pub(crate) fn backends(&self) -> Result<Vec<Arc<dyn Backend>>> {
        Ok(match self.split {
            Some(strategy) => vec![Arc::new(self.parallel(strategy)?)],
            None if self.mpi => vec![Arc::new(self.parallel(Strategy::Auto)?)],
            None if self.micro_batches.is_some() => crate::usage_error("--micro-batches needs --split"),
            None => ferrule_api::backends(self.names(), self.threads)?,
        })
    }

    fn names(&self) -> &str {
        self.device.as_deref().unwrap_or("auto")
    }

    /// The devices as one backend that splits the model over them.
    pub(crate) fn parallel(&self, strategy: Strategy) -> Result<Parallel> {
        let devices = if self.mpi {
            crate::ranks::join(self.names(), self.threads, strategy)?
        } else {
            ferrule_api::split(self.names(), self.threads, strategy)?
        };
        Ok(match self.micro_batches {
            Some(count) => devices.with_micro_batches(count),
            None => devices,
        })
    }

    /// Whether any flag has an effect only if the model is compiled for a device.
    pub(crate) fn asks_for_a_device(&self) -> bool {
        self.device.is_some() || self.strict || self.split.is_some() || self.mpi || self.tunes()
    }

    pub(crate) fn tunes(&self) -> bool {
        self.tune != Tune::Off
    }

    /// The options for comparing results with exact ones.
    pub(crate) fn exact_options(&self) -> Options {
        let mut options = self.options();
        if self.precision.is_none() {
            options.precision = ferrule_api::Precision::F32;
        }
        options
    }

    pub(crate) fn options(&self) -> Options {
        let mut options = Options::default();
        options.strict = self.strict;
        options.precision = match self.precision {
            None | Some(Precision::Auto) => ferrule_api::Precision::Auto,
            Some(Precision::F32) => ferrule_api::Precision::F32,
            Some(Precision::F16) => ferrule_api::Precision::F16,
            Some(Precision::Bf16) => ferrule_api::Precision::Bf16,
        };
        options.tune = match self.tune {
            Tune::Off => ferrule_api::Tune::Off,
            Tune::Quick => ferrule_api::Tune::Quick,
            Tune::Exhaustive => ferrule_api::Tune::Exhaustive,
        };
        options.budget = self.memory_budget.map(Budget::new);
        options.timeout = self.timeout;
        options.seed = self.seed;
        options.progress = Some(tuning_bar());
        options
    }
}

fn tuning_bar() -> Progress {
    let style = ProgressStyle::with_template("tuning {wide_bar} {pos}/{len}, {eta}").expect("the template is valid");
    let bar = ProgressBar::no_length().with_style(style);
    Progress::new(move |done, total| {
        if done == 0 {
            bar.set_length(total as u64);
            bar.reset();
        }
        bar.set_position(done as u64);
        if done == total {
            bar.finish_and_clear();
        }
    })
}

#[derive(clap::Args)]
pub(crate) struct ModelFlags {
    /// An .onnx or .gguf file, a .ferrule module, a checkpoint's folder, or hf:OWNER/REPO[@REVISION][/FILE]
    pub(crate) model: PathBuf,
    /// The function of a module [default: the only one, else main]
    #[arg(long, value_name = "NAME")]
    pub(crate) function: Option<String>,
    /// Make these values the outputs; intermediate values are allowed
    #[arg(long, value_name = "NAME[,NAME…]", value_delimiter = ',')]
    pub(crate) select: Vec<String>,
    /// An input: .npy, .pb or an image; or all of them by name in an .npz or .safetensors file
    #[arg(long, value_name = "[NAME=]FILE", help_heading = "Inputs")]
    pub(crate) input: Vec<OsString>,
    /// A test_data_set_N folder as the inputs
    #[arg(long, value_name = "DIR", conflicts_with = "input", help_heading = "Inputs")]
    pub(crate) data: Vec<PathBuf>,
    /// Seeded random inputs of this shape, where no file gives them. Overrides a size that the model declares
    #[arg(long, value_name = "[NAME=]1x3x224x224[,…]", value_parser = shapes::parse, help_heading = "Inputs")]
    pub(crate) shape: Vec<Shapes>,
    #[command(flatten)]
    pub(crate) stream: StreamFlags,
    /// Subtracted from an image's values, which lie in [0, 1]: one number, or one for each channel
    #[arg(long, value_name = "M[,M,M]", value_delimiter = ',', default_value = "0", allow_hyphen_values = true)]
    #[arg(help_heading = "Inputs")]
    mean: Vec<f32>,
    /// What an image's values are then divided by
    #[arg(long, value_name = "S[,S,S]", value_delimiter = ',', default_value = "1", help_heading = "Inputs")]
    std: Vec<f32>,
    #[command(flatten)]
    pub(crate) device: DeviceFlags,
}

impl ModelFlags {
    pub(crate) fn normalization(&self) -> Result<Normalization> {
        Ok(Normalization::new(&self.mean, &self.std)?)
    }
}

#[derive(clap::Args)]
pub(crate) struct StreamFlags {
    /// Keep an output on the device as the next run's input, as for a KV cache; * matches the rest of a name
    #[arg(long, value_name = "OUTPUT=INPUT", value_parser = parse_state, help_heading = "Inputs")]
    pub(crate) state: Vec<(String, String)>,
}

pub(crate) fn parse_tolerance(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|tolerance: &f64| *tolerance >= 0.0).ok_or("a tolerance is a number, and not negative")
}

fn parse_bytes(text: &str) -> Result<usize, &'static str> {
    const EXPECTED: &str = "expected bytes, such as 1000000, 500M or 1.5G";
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let number: f64 = number.trim().parse().map_err(|_| EXPECTED)?;
    let unit = unit.to_uppercase();
    let prefix = unit.strip_suffix('B').unwrap_or(&unit);
    let power = ["", "K", "M", "G", "T"].iter().position(|&known| known == prefix).ok_or(EXPECTED)?;
    let bytes = number * 1000f64.powi(power as i32);
    if bytes >= 1.0 { Ok(bytes as usize) } else { Err(EXPECTED) }
}

fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|&seconds: &f64| seconds > 0.0);
    seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).ok_or("expected a positive number of seconds")
}

fn parse_state(text: &str) -> Result<(String, String), &'static str> {
    let (output, input) = text.split_once('=').ok_or("expected OUTPUT=INPUT, such as present.*=past_key_values.*")?;
    Ok((output.into(), input.into()))
}
