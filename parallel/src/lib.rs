//! Splits a model over devices and machines, with the same answers as on one.
//!
//! [`Parallel`] is a backend made of others, so a split model is an ordinary session. Its [`Strategy`] cuts a graph
//! into stages, its products into shards, its batch into rows, or all three. [`pipeline`] takes stages by hand,
//! [`plan`] says beforehand whether a split will pay, and [`collective`] is how ranks talk.
//!
//! ```
//! use std::sync::Arc;
//! use ferrule_parallel::{Parallel, Strategy};
//! use ferrule_runtime::graph::{Builder, DType, Tensor};
//! use ferrule_runtime::{Options, Reference, Session};
//!
//! let g = Builder::new();
//! let ones = |shape: [usize; 2]| Tensor::from_fn(DType::F32, shape, |_| 1.0);
//! let hidden = g.input("x", DType::F32, [1, 8])?.matmul(g.constant(ones([8, 32])?))?.relu()?;
//! g.output("y", hidden.matmul(g.constant(ones([32, 1])?))?)?;
//!
//! let both = Parallel::new([vec![Arc::new(Reference) as _], vec![Arc::new(Reference) as _]], Strategy::Tensor)?;
//! let session = Session::new(g.finish(), [Arc::new(both) as _], Options::default())?;
//! assert_eq!(session.run([("x", ones([1, 8])?)])?["y"].to_vec::<f32>()?, [256.0]);
//! # Ok::<(), ferrule_runtime::Error>(())
//! ```

mod backend;
pub mod collective;
mod cost;
mod cut;
mod executable;
mod manual_pipeline;
mod mesh;
mod process_group;
mod rank_context;
mod rank_program;
mod shard;
mod sharding_plan;
mod stages;

pub use backend::Parallel;
pub use cost::{Cluster, CostEstimate, DeviceSpeed, Link, SplitEstimates, plan};
pub use manual_pipeline::pipeline;
pub use mesh::{Mesh, Strategy};
