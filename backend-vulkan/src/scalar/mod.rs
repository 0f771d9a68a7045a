//! The graph's scalar functions as shader code, with the interpreter's meaning on every type.

mod convert;
mod double;
mod double_trigonometry;
mod elementary;
mod operators;
pub(crate) mod rough;
pub(crate) mod subnormal;
mod trigonometry;

pub(crate) use convert::{cast, decode, encode, encode_bf16, from_half, use_native_f16};
pub(crate) use elementary::{divide, exp, sigmoid, tanh};
pub(crate) use operators::{Order, binary, fold, has_binary, has_unary, precedes, unary};
