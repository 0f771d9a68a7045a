//! One module for each command, with its flags and an `execute` function.

pub(crate) mod bench;
#[cfg(feature = "llm")]
mod bench_tokens;
pub(crate) mod cache;
#[cfg(feature = "llm")]
pub(crate) mod chat;
pub(crate) mod check;
pub(crate) mod compile;
pub(crate) mod completions;
pub(crate) mod devices;
pub(crate) mod export;
#[cfg(feature = "llm")]
pub(crate) mod generate;
pub(crate) mod inspect;
pub(crate) mod plan;
pub(crate) mod profile;
pub(crate) mod quantize;
pub(crate) mod run;
pub(crate) mod verify;
