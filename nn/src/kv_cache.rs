//! The KV cache of attention: inputs and outputs of the graph, which a stream keeps on the device and updates in place.

use ferrule_graph::{Dim, Result, Shape, Signature, Tensor, Var};

use crate::{Scope, ensure};

pub(crate) const PAST: &str = "past.";
pub(crate) const PRESENT: &str = "present.";

/// The ties for `Stream::new`, which make each step's cache the next one's. The first step takes [`empty_caches`].
pub const CACHE_TIES: &[(&str, &str)] = &[("present.*", "past.*")];

/// The caches that a model with this signature starts from, for a batch of so many sequences.
pub fn empty_caches(signature: &Signature, batch: usize) -> Result<Vec<(String, Tensor)>> {
    let mut caches = Vec::new();
    for port in signature.inputs.iter().filter(|port| port.name.starts_with(PAST)) {
        let Some((dtype, [_, Dim::Fixed(heads), Dim::Free(_), Dim::Fixed(features)])) =
            port.dtype.zip(port.shape.as_deref())
        else {
            continue;
        };
        caches.push((port.name.clone(), Tensor::zeros(dtype, Shape::from([batch, *heads, 0, *features]))?));
    }
    ensure!(!caches.is_empty(), "the model has no KV cache: build it in a scope `with_cache`");
    Ok(caches)
}

/// The cached keys or values and then the `new` ones, of `[batch, heads, positions, features]`.
pub(crate) fn extended<'g>(scope: &Scope<'g>, kind: &str, new: Var<'g>) -> Result<Var<'g>> {
    let Some((dtype, past)) = &scope.cache else { return Ok(new) };
    let g = scope.builder();
    let name = scope.name_of(kind);
    let mut shape = new.shape();
    shape[2] = past.clone();
    let all = g.concat(&[g.input(&format!("{PAST}{name}"), *dtype, shape)?, new.cast(*dtype)?], 2)?;
    g.output(&format!("{PRESENT}{name}"), all)?;
    all.cast(new.dtype())
}
