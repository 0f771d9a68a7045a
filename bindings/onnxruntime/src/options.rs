//! The provider's options, which ONNX Runtime passes as config entries of the session.

use std::collections::BTreeMap;
use std::env;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use ferrule_api::parallel::Strategy;
use ferrule_api::{Backend, Budget, Options, Precision, Tune};

use crate::error::{Error, Result};

/// What ONNX Runtime puts before the name of each.
const PREFIX: &str = "ep.ferruleexecutionprovider.";

const NAMES: &str = "device, threads, precision, strict, tune, memory_budget, timeout, seed, split, micro_batches \
                     and scratch_dir";

const PRECISIONS: &[(&str, Precision)] =
    &[("auto", Precision::Auto), ("f32", Precision::F32), ("f16", Precision::F16), ("bf16", Precision::Bf16)];
const TUNING_LEVELS: &[(&str, Tune)] = &[("off", Tune::Off), ("quick", Tune::Quick), ("exhaustive", Tune::Exhaustive)];
const FLAGS: &[(&str, bool)] = &[("0", false), ("1", true), ("false", false), ("true", true)];

pub(crate) struct ProviderOptions {
    device: String,
    threads: Option<NonZeroUsize>,
    split: Option<Strategy>,
    micro_batches: Option<NonZeroUsize>,
    /// Where weights that have no file of their own get one.
    pub(crate) scratch_dir: PathBuf,
    pub(crate) session: Options,
}

impl ProviderOptions {
    /// Reads those of a session's `entries` that are ours. `device` is the default of the option of that name.
    pub(crate) fn parse(entries: &BTreeMap<String, String>, device: &str) -> Result<Self> {
        let mut options = Self {
            device: device.into(),
            threads: None,
            split: None,
            micro_batches: None,
            scratch_dir: default_scratch_dir(),
            session: Options::default(),
        };
        for (key, value) in entries {
            if let Some(name) = key.strip_prefix(PREFIX) {
                let refuse = |reason| Error::invalid(format!("the option {name}={value:?}: {reason}"));
                options.set(name, value).map_err(refuse)?;
            }
        }
        if options.micro_batches.is_some() && options.split.is_none() {
            return Err(Error::invalid("the option micro_batches needs a split"));
        }
        Ok(options)
    }

    fn set(&mut self, name: &str, value: &str) -> Result<(), String> {
        const COUNT: &str = "a positive count";
        match name {
            "device" => self.device = value.into(),
            "threads" => self.threads = Some(number(value, COUNT)?),
            "precision" => self.session.precision = choose(value, PRECISIONS)?,
            "strict" => self.session.strict = choose(value, FLAGS)?,
            "tune" => self.session.tune = choose(value, TUNING_LEVELS)?,
            "memory_budget" => {
                let bytes: NonZeroUsize = number(value, "a positive number of bytes")?;
                self.session.budget = Some(Budget::new(bytes.get()));
            }
            "timeout" => {
                let seconds = Duration::try_from_secs_f64(number(value, "seconds")?);
                self.session.timeout = Some(seconds.map_err(|_| "expected seconds, and no negative number")?);
            }
            "seed" => self.session.seed = Some(number(value, "an integer from 0 to 2^64 - 1")?),
            "split" => self.split = Some(value.parse().map_err(|reason| format!("{reason}"))?),
            "micro_batches" => self.micro_batches = Some(number(value, COUNT)?),
            "scratch_dir" => self.scratch_dir = value.into(),
            // ONNX Runtime's Python package has picked the device by it.
            "device_id" => {}
            _ => return Err(format!("there is no such option, only {NAMES}")),
        }
        Ok(())
    }

    pub(crate) fn open_backends(&self) -> Result<Vec<Arc<dyn Backend>>> {
        let Some(strategy) = &self.split else { return Ok(ferrule_api::backends(&self.device, self.threads)?) };
        let mut devices = ferrule_api::split(&self.device, self.threads, Strategy::clone(strategy))?;
        if let Some(count) = self.micro_batches {
            devices = devices.with_micro_batches(count);
        }
        Ok(vec![Arc::new(devices)])
    }
}

/// Unlike `/tmp`, `/var/tmp` is seldom held in memory.
fn default_scratch_dir() -> PathBuf {
    let on_disk = Path::new("/var/tmp");
    if cfg!(unix) && env::var_os("TMPDIR").is_none() && on_disk.is_dir() { on_disk.into() } else { env::temp_dir() }
}

fn number<T: FromStr>(value: &str, expected: &str) -> Result<T, String> {
    value.parse().map_err(|_| format!("expected {expected}"))
}

/// Any case will do, since Python writes `True`.
fn choose<T: Copy>(value: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let names: Vec<&str> = choices.iter().map(|(name, _)| *name).collect();
    let chosen = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(value));
    chosen.map(|(_, choice)| *choice).ok_or_else(|| format!("expected one of {}", names.join(", ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(entries: &[(&str, &str)]) -> Result<ProviderOptions> {
        let ours = entries.iter().map(|(name, value)| (format!("{PREFIX}{name}"), value.to_string()));
        ProviderOptions::parse(&ours.chain([("ep.other.device".into(), "npu".into())]).collect(), "cpu")
    }

    #[test]
    fn options_reach_the_session() {
        let options = parse(&[("precision", "f16"), ("strict", "True"), ("timeout", "1.5"), ("seed", "7")]).unwrap();
        assert_eq!(options.device, "cpu");
        assert_eq!(options.session.precision, Precision::F16);
        assert!(options.session.strict);
        assert_eq!(options.session.timeout, Some(Duration::from_millis(1500)));
        assert_eq!(options.session.seed, Some(7));
    }

    #[test]
    fn a_wrong_option_is_named() {
        let wrong = [("thread", "2"), ("threads", "0"), ("tune", "max"), ("timeout", "-1"), ("micro_batches", "2")];
        for (name, value) in wrong {
            let message = parse(&[(name, value)]).err().unwrap().to_string();
            assert!(message.starts_with(&format!("the option {name}")), "{message}");
        }
    }
}
