//! Transformations of whole graphs. Each makes a new graph with the same inputs and outputs.

mod attention;
mod gelu;
mod group_norms;
mod groups;
mod half_casts;
mod heads;
mod hoist;
mod int8;
mod key_bounds;
mod kv_cache;
mod legalize;
mod lookups;
mod norms;
mod paged_cache;
mod pattern;
mod rope;
mod scales;
mod siblings;
mod storage;
mod weights;

pub use group_norms::use_group_norms;
pub use groups::merge_groups;
pub use half_casts::fold_half_casts;
pub use heads::pad_heads;
pub use int8::use_int8_matmul;
pub use key_bounds::add_key_bounds;
pub use kv_cache::read_half_caches;
pub use legalize::legalize;
pub use paged_cache::read_paged_caches;
pub use storage::lower_storage_types;
pub use weights::weights;

use ferrule_graph::{Graph, Result};

/// A transformation with a name, for logs, dumps and for finding the one that changed a result.
#[derive(Clone, Copy, Debug)]
pub struct Pass {
    /// One lower-case word.
    pub name: &'static str,
    /// Makes the new graph.
    pub run: fn(&Graph) -> Result<Graph>,
}

/// The passes of [`canonicalize`], in order.
pub const CANONICAL: &[Pass] = &[
    Pass { name: "norms", run: norms::recognize },
    Pass { name: "gelu", run: gelu::recognize },
    Pass { name: "rotary", run: rope::recognize },
    Pass { name: "attention", run: attention::recognize },
    Pass { name: "lookups", run: lookups::widen_afterwards },
    Pass { name: "hoist", run: hoist::hoist_maps },
];

/// The passes that rework [`weights`], which a backend runs on its own part of a graph as it schedules it.
pub const PREPARING: &[Pass] =
    &[Pass { name: "scales", run: scales::fold }, Pass { name: "siblings", run: siblings::merge }];

/// Brings a graph into the form that backends expect: composites that an exporter wrote as primitives are recognised, and
/// maps stand where they can fuse. Constants are folded and repeats are shared, as in any graph.
pub fn canonicalize(graph: &Graph) -> Result<Graph> {
    CANONICAL.iter().try_fold(graph.clone(), |graph, pass| (pass.run)(&graph))
}

#[cfg(test)]
mod tests;
