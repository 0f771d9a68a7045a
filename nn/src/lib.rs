//! Neural-network layers, with PyTorch's weight names and initialisers.
//!
//! A layer is a function of an [`Array`] and a [`Scope`]. The scope finds the layer's weights by their prefix in some
//! [`Weights`], or makes new ones. So a model is a plain function, and the same one serves inference and training: only
//! its scope differs.
//!
//! ```
//! use ferrule_graph::{Builder, DType, Tensor, interpret, shape};
//! use ferrule_nn::{self as nn, Array, Scope, Weights};
//!
//! fn mlp<'g>(x: Array<'g>, weights: Scope<'g>) -> Array<'g> {
//!     let hidden = nn::linear(x, weights.at("fc1").features(16)).relu();
//!     nn::linear(hidden, weights.at("fc2").features(3)).softmax(-1)
//! }
//!
//! // `Weights::open("model.safetensors")?` would load them instead.
//! let weights = Weights::seeded(0);
//! let g = Builder::new();
//! let x = g.input("x", DType::F32, shape![g.symbol("batch"), 4])?;
//! g.output("y", mlp(x.array(), weights.scope(&g)))?;
//!
//! assert_eq!(*interpret(&g.finish(), &[Tensor::zeros(DType::F32, [2, 4])?])?[0].shape(), [2, 3]);
//! assert_eq!(weights.names(), ["fc1.bias", "fc1.weight", "fc2.bias", "fc2.weight"]);
//! # Ok::<(), ferrule_graph::Error>(())
//! ```
//!
//! | Layer | PyTorch's | Weights |
//! | --- | --- | --- |
//! | [`linear`] | `Linear` | `weight`, `bias`; with [`Lora`], `lora_A.weight` and `lora_B.weight` |
//! | [`embedding`] | `Embedding` | `weight` |
//! | [`conv`], [`conv_transpose`] | `Conv1d` to `Conv3d`, and their transposes | `weight`, `bias` |
//! | [`layer_norm`], [`rms_norm`], [`group_norm`] | `LayerNorm`, `RMSNorm`, `GroupNorm` | `weight`, `bias` |
//! | [`batch_norm`] | `BatchNorm1d` to `BatchNorm3d` | `weight`, `bias`, `running_mean`, `running_var` |
//! | [`dropout`] | `Dropout` | |
//! | [`attention`] | `MultiheadAttention`, or a Llama's | `q_proj`, `k_proj`, `v_proj`, `o_proj`; or `in_proj_weight`, `out_proj` |
//! | [`gated_mlp`] | A Llama's MLP | `gate_proj`, `up_proj`, `down_proj` |
//! | [`mixture_of_experts`] | A Mixtral's or a Qwen's | `gate`; `experts.gate_proj`, `experts.up_proj`, `experts.down_proj` |
//! | [`lstm`], [`gru`] | `LSTM`, `GRU` | `weight_ih_l0`, `weight_hh_l0`, `bias_ih_l0`, … |

mod attention;
mod context;
mod conv;
mod experts;
mod init;
mod kv_cache;
mod linear;
mod norms;
mod paged_cache;
mod recurrent;
mod rope;
mod scope;
mod weights;

pub use ferrule_graph::Array;

pub use attention::{Attention, attention};
pub use context::{Context, Recomputed};
pub use conv::{Conv, PerAxis, conv, conv_transpose};
pub use experts::{Routing, mixture_of_experts};
pub use init::Init;
pub use kv_cache::{CACHE_TIES, empty_caches};
pub use linear::{Lora, embedding, gated_mlp, linear};
pub use norms::{BatchNorm, batch_norm, dropout, group_norm, layer_norm, rms_norm};
pub use paged_cache::PagedCache;
pub use recurrent::{Recurrence, Recurrent, gru, lstm};
pub use rope::Rope;
pub use scope::Scope;
pub use weights::Weights;

/// Returns `Error::Invalid` with a formatted message unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err(ferrule_graph::Error::Invalid(format!($($message)*)));
        }
    };
}

use ensure;
