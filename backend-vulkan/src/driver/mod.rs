//! Safe owners of Vulkan objects.
//!
//! Every object holds an `Arc` of its [`Device`], so they may be dropped in any order.

#![allow(unsafe_code)]

mod adapter;
mod bfloat16;
mod buffer;
mod commands;
mod device;
#[cfg(test)]
pub(crate) mod faulty;
mod instance;
mod loader;
mod pipeline;
mod queue;
mod shared_memory;
mod statistics;

pub(crate) use adapter::{Adapter, Features, Fragment, Limits};
pub(crate) use buffer::{Buffer, Location, Region};
pub(crate) use commands::{Commands, Fence, Recorder, Timestamps};
pub(crate) use device::Device;
pub(crate) use instance::Instance;
pub(crate) use pipeline::{ArgumentBuffer, MAX_ARGUMENT_BYTES, Pipeline};
pub(crate) use queue::Event;
pub(crate) use shared_memory::SharedMemory;
