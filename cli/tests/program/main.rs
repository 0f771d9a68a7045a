//! The `ferrule` program from the outside. Tests with `on_vulkan` in their name need a Vulkan driver.

mod cache;
mod check;
mod completions;
mod debugging;
mod devices;
mod errors;
mod files;
#[cfg(all(feature = "mpi", target_os = "linux"))]
mod hosts;
mod hub;
#[cfg(feature = "llm")]
mod language_models;
mod measure;
mod modules;
mod names;
mod onnx;
mod quantize;
mod run;
mod splits;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use ferrule_api::Tensor;
use ferrule_api::tensor_core::files::{read, write};
use serde_json::Value;
use tempfile::TempDir;

/// A folder in which the program runs. It starts with the README's demo and the models of [`onnx`].
struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        for asset in ["upscaler.onnx", "lighthouse.png"] {
            fs::copy(Path::new(env!("CARGO_MANIFEST_DIR")).join("../assets").join(asset), folder.path(asset)).unwrap();
        }
        folder.write("sum.onnx", onnx::sum_and_product());
        folder.write("relu.onnx", onnx::unary("Relu"));
        folder.write("shuffle.onnx", onnx::fixed_pixel_shuffle());
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    fn save(&self, name: &str, tensors: &[(&str, Tensor)]) {
        let tensors: Vec<_> = tensors.iter().map(|(name, tensor)| (name.to_string(), tensor.clone())).collect();
        write(self.path(name), &tensors).unwrap();
    }

    fn load(&self, name: &str) -> Vec<Tensor> {
        read(self.path(name)).unwrap().into_iter().map(|(_, tensor)| tensor).collect()
    }

    /// The program with space-separated arguments.
    fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_ferrule"));
        command.current_dir(&self.0).args(arguments.split(' '));
        command.env("FERRULE_CACHE_DIR", self.path("cache")).env_remove("FERRULE_LOG").env_remove("FERRULE_DUMP");
        command
    }

    fn ferrule(&self, arguments: &str) -> Ran {
        Ran::of(&mut self.command(arguments))
    }
}

#[derive(Debug)]
struct Ran {
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

impl Ran {
    fn of(command: &mut Command) -> Self {
        let Output { status, stdout, stderr } = command.output().unwrap();
        Self {
            status: status.code(),
            stdout: String::from_utf8(stdout).unwrap(),
            stderr: String::from_utf8(stderr).unwrap(),
        }
    }

    #[track_caller]
    fn succeeds(self) -> Self {
        assert_eq!(self.status, Some(0), "{self:#?}");
        self
    }

    #[track_caller]
    fn prints(self, phrases: &[&str]) {
        for phrase in phrases {
            assert!(self.stdout.contains(phrase), "no {phrase:?} in\n{}{}", self.stdout, self.stderr);
        }
        self.succeeds();
    }

    /// Exit status 1, with one line of error that has these phrases, and no other output.
    #[track_caller]
    fn fails_with(self, phrases: &[&str]) {
        let one_line = self.stderr.starts_with("error: ") && self.stderr.lines().count() == 1;
        assert!(self.status == Some(1) && one_line && self.stdout.is_empty(), "{self:#?}");
        assert!(phrases.iter().all(|phrase| self.stderr.contains(phrase)), "not all of {phrases:?} in {}", self.stderr);
    }

    fn json(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

fn floats(shape: &[usize], values: &[f32]) -> Tensor {
    Tensor::new(shape, values.to_vec()).unwrap()
}
