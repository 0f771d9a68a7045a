//! Checks of training that need programs of their own.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::files;
use crate::shell::{self, Run};
use crate::zoo::Zoo;

/// Two MPI ranks, with two rows and with three, get the same losses as one device.
pub(super) fn mpi_matches_one_device() -> Result<()> {
    let batch = shell::target().join("tmp/batch.safetensors");
    files::write(&batch, images(&[("image", 8), ("target", 24)]))?;
    let losses = |mut program: std::process::Command, flags: &[&str]| -> Result<Vec<f64>> {
        let report = program.arg("assets/upscaler.onnx").arg(&batch).args(flags).read()?;
        let report: Value = serde_json::from_str(&report)?;
        Ok(report["losses"].as_array().context("there are no losses")?.iter().filter_map(Value::as_f64).collect())
    };
    let alone = losses(shell::example("train_steps"), &[])?;
    let distributed = losses(shell::on_two_ranks(&shell::example("train_steps")), &["--mpi", "--threads=1"])?;
    let agree =
        alone.len() == distributed.len() && alone.iter().zip(&distributed).all(|(a, b)| (a / b - 1.0).abs() < 1e-4);
    ensure!(
        agree && alone.last() < alone.first(),
        "one device has the losses {alone:?}, and two ranks {distributed:?}"
    );
    Ok(())
}

/// Ten steps on five models get the same losses as PyTorch.
pub(super) fn matches_pytorch(zoo: &Zoo) -> Result<()> {
    let mut script = zoo.python_with_pytorch()?;
    script.arg("xtask/scripts/training.py").arg(shell::example("train_steps").get_program());
    script.arg("--dir").arg(shell::target().join("training")).run()
}

/// A safetensors file with five square images under each name.
fn images(sides: &[(&str, usize)]) -> Vec<u8> {
    let mut header = json!({});
    let mut data = Vec::new();
    for &(name, side) in sides {
        let start = data.len();
        data.extend((0..5 * 3 * side * side).flat_map(|i| (i as f32 * 0.01).sin().abs().to_le_bytes()));
        header[name] = json!({ "dtype": "F32", "shape": [5, 3, side, side], "data_offsets": [start, data.len()] });
    }
    let header = header.to_string().into_bytes();
    [(header.len() as u64).to_le_bytes().into(), header, data].concat()
}
