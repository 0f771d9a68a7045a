#![doc = include_str!("../README.md")]

#[cfg(target_family = "wasm")]
mod session;
#[cfg(target_family = "wasm")]
mod tensor;

#[cfg(target_family = "wasm")]
pub use self::{session::Session, tensor::decode_tensor};
