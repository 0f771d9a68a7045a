//! Training on any backend: reverse-mode automatic differentiation (autodiff), losses, optimisers and checkpoints.
//!
//! A [`Training`] is one graph that holds the forward pass, the backward pass and the update. A [`Trainer`] runs it,
//! with the weights and the optimiser's state staying on the device. [`gradients`] alone differentiates any graph that
//! is being built.
//!
//! ```
//! use std::sync::Arc;
//! use ferrule_runtime::graph::{DType, Tensor};
//! use ferrule_runtime::{Options, Reference};
//! use ferrule_train::{Recipe, Training};
//!
//! let training = Training::new(&Recipe::sgd(0.1), |net| {
//!     let x = net.input("x", DType::F32, [2])?;
//!     let y = net.input("y", DType::F32, [2])?;
//!     let slope = net.parameter("slope", Tensor::scalar(0.0f32))?;
//!     net.mean_squared_error((x * slope)?, y)
//! })?;
//! let mut trainer = training.start([Arc::new(Reference) as _], Options::default())?;
//! for _ in 0..30 {
//!     trainer.step([("x", Tensor::vector(vec![1.0f32, 2.0])), ("y", Tensor::vector(vec![3.0f32, 6.0]))])?;
//! }
//! assert!((trainer.weights()?[0].1.at(0).to_f64() - 3.0).abs() < 1e-5);
//! # Ok::<(), ferrule_train::Error>(())
//! ```
//!
//! | Module | Job |
//! | --- | --- |
//! | `autodiff` | The backward pass: one vector-Jacobian product (VJP) rule for each operation |
//! | `net`, `layers`, `losses` | Describing the model and its loss |
//! | `recipe`, `update`, `custom`, `loss_scale` | The hyperparameters, and the optimiser's part of the graph |
//! | `replica` | The all-reduces of data-parallel training |
//! | `trainer`, `checkpoint` | Running steps, saving and resuming |

mod all_reduce;
mod autodiff;
mod checkpoint;
mod custom;
mod error;
mod layers;
mod loss_scale;
mod losses;
mod net;
mod recipe;
mod replica;
mod trainer;
mod update;

pub use autodiff::{gradients, without_gradient};
pub use custom::{CustomOptimizer, Update};
pub use error::{Error, Result};
pub use ferrule_nn::BatchNorm;
pub use layers::Layer;
pub use losses::IGNORED_LABEL;
pub use net::{NamedTensors, Net, Network, inference};
pub use recipe::{Group, Optimizer, Recipe, Schedule};
pub use replica::Replica;
pub use trainer::{Evaluation, StepResult, Trainer, Training};
