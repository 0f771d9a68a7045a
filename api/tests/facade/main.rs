//! The facade from the outside. Tests with `on_vulkan` in their name need a Vulkan driver.
//!
//! Those of `limits` are a program of their own, because they replace the allocator.

#[cfg(feature = "vulkan")]
mod custom_kernels;
mod errors;
#[cfg(feature = "schema")]
mod language_models;
mod layers;
mod long_graphs;
mod long_sequences;
mod replicas;
mod streams;
mod training;
mod weights;
