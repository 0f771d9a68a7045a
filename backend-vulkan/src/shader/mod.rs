//! From a `#[cube]` function and its arguments to a pipeline.
//!
//! A [`Kernel`] is a plain struct that holds both what a shader is specialised on and what it is given at run time.
//! One walk over its fields yields the key of the pipeline cache and the block of arguments; the same walk declares
//! them to cubecl, so the three cannot disagree.

mod argument;
mod cache;
mod compile;
pub(crate) mod elements;
mod launch;
mod loop_limit;
mod overflow;
mod spirv;

pub(crate) use argument::{Argument, Arguments, argument, opaque_type};
pub(crate) use cache::Pipelines;
pub(crate) use launch::{Kernel, Launch, THREADS, grid, opaque_one, thread, workgroup};
pub(crate) use overflow::note_rounding;
