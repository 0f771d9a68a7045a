//! Pipeline, tensor and data parallelism: one model on several devices and machines, with the results of one device.
//!
//! [`Parallel`] is a backend made of other backends, so a split model is an ordinary session. Its [`Strategy`] cuts a
//! graph into pipeline stages, shards its matmuls, shards its batch, or does all three. [`pipeline`] takes stages that
//! you have cut yourself, [`plan`] predicts which split is fastest, and [`collective`] has all-reduce and the other
//! collectives.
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
//!
//! A *rank* is one device, with the thread or process that drives it. A graph passes through these modules:
//!
//! | Module | Job |
//! | --- | --- |
//! | `backend`, `executable` | Implement the runtime's traits |
//! | `mesh` | Arranges the ranks along the data, pipeline and tensor axes |
//! | `sharding_plan` | Divides the graph into stages, and a batch into micro-batches |
//! | `shares` | Divides work among devices that differ |
//! | `stages`, `manual_pipeline`, `cut` | Assign nodes to stages, by cost or as the user says, and cut the graph there |
//! | `shard`, `rank_graph`, `channel` | Build each rank's graph, in which collectives are nodes. The runtime compiles and runs it. |
//! | `distribution`, `sharded_tensor` | Say which rank has which piece of an input or an output, and keep state in such pieces |
//! | `call` | Hands each rank its pieces of a call, and collects the outputs |
//! | `process_group`, `workers`, `links` | The ranks, their threads, and the links between their devices |
//! | `cost` | Measures devices, and estimates the time and memory of a split |

mod backend;
mod call;
mod channel;
pub mod collective;
mod cost;
mod cut;
mod distribution;
mod executable;
mod links;
mod manual_pipeline;
mod mesh;
mod process_group;
mod rank_graph;
mod shard;
mod sharded_tensor;
mod sharding_plan;
mod shares;
mod spin;
mod stages;
mod workers;

pub use backend::Parallel;
pub use cost::{Cluster, CostEstimate, DeviceSpeed, Link, SplitEstimates, plan};
pub use manual_pipeline::pipeline;
pub use mesh::{Mesh, Strategy};
