//! ONNX Runtime's C library and headers, from conda-forge into `target/onnxruntime`.

use std::env::consts::{DLL_PREFIX, DLL_SUFFIX};
use std::path::PathBuf;

use anyhow::Result;

use super::conda;
use crate::shell;

/// The oldest release that the provider serves. Python's tests have a recent one.
const PACKAGE: &str = "onnxruntime-cpp=1.24.*=*_cpu";

fn prefix() -> PathBuf {
    shell::target().join("onnxruntime")
}

pub(crate) fn library() -> PathBuf {
    prefix().join(format!("lib/{DLL_PREFIX}onnxruntime{DLL_SUFFIX}"))
}

pub(crate) fn headers() -> PathBuf {
    prefix().join("include/onnxruntime/core/session")
}

pub(super) fn install() -> Result<()> {
    conda::create(&prefix(), &[PACKAGE])
}
