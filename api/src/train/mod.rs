//! Training: all of `ferrule-train`, ONNX models as its networks, and data-parallel trainers.
//! `docs/training.md` is the guide.

#[cfg(feature = "onnx")]
mod imported;
#[cfg(feature = "parallel")]
mod replicas;

pub use ferrule_train::*;
#[cfg(feature = "onnx")]
pub use imported::Mode;
#[cfg(feature = "parallel")]
pub use replicas::{Replicas, rows_of};
