//! The tensor graph: its builder, symbolic sizes, reference interpreter and file format.
//!
//! A [`Builder`] hands out [`Var`]s, whose methods and operators add nodes and report a wrong shape at the call that
//! causes it. An [`Array`] is a `Var` that needs no `?`. The finished [`Graph`] holds a few kinds of [`Op`], with [`Size`]s that may be expressions over symbols.
//! [`interpret`] is the slow reference implementation; `ferrule-runtime` runs a graph fast. [`rewrite`] is the engine
//! under graph passes, a [`module`] stores graphs in a file, and a [`Source`] is anything that makes graphs, such as an
//! imported model.
//!
//! ```
//! use ferrule_graph::{Builder, DType, Tensor, interpret, shape};
//!
//! let g = Builder::new();
//! let x = g.input("x", DType::F32, shape![g.symbol("batch"), 2])?;
//! let weights = g.constant(Tensor::new([2, 2], vec![1.0f32, -1.0, 2.0, -2.0])?);
//! g.output("y", (x.matmul(weights)? + 0.5)?.relu()?)?;
//! let graph = g.finish();
//!
//! let outputs = interpret(&graph, &[Tensor::new([1, 2], vec![1.0f32, 1.0])?])?;
//! assert_eq!(outputs[0].to_vec::<f32>()?, [3.5, 0.0]);
//! # Ok::<(), ferrule_graph::Error>(())
//! ```
//!
//! # How the IR grows
//!
//! [`Op`], [`View`], [`Instr`] and the enums of scalar operations get new variants, and a variant never gets a new
//! field or meaning. So a backend that declines each variant which it does not know stays right with later releases.

mod builder;
mod decompose;
mod error;
mod evaluator;
mod interpreter;
mod ir;
pub mod limits;
pub mod module;
mod random;
pub mod rewrite;
mod size;
mod source;
mod summary;
mod validate;

pub use ferrule_tensor_core as tensor_core;
pub use ferrule_tensor_core::blocks::WeightFormat;
pub use ferrule_tensor_core::{BlockFormat, DType, Index, Scalar, Shape, Tensor};

pub use builder::*;
pub use error::{Error, Result};
pub use evaluator::{Evaluator, with_evaluator};
pub use interpreter::{interpret, interpret_bound};
pub use ir::{
    Algorithm, BinaryOp, Cell, Control, DeferredGuards, Graph, Instr, Loop, Node, Op, Operator, Origin, Pattern,
    PoolOp, Program, ReduceOp, Reg, Statement, Text, Tokenizer, Type, UnaryOp, Value, View, Window,
};
pub use random::RandomState;
pub use size::{Bindings, Guard, Relation, Size, SizeExpr};
pub use source::{Argument, Dim, Example, Port, Signature, Source, with_variant};
pub use summary::Summary;
