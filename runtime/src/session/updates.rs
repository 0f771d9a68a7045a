//! Decides, for one run, which of an executable's [`Updates`] happen in place.

use std::sync::Arc;

use ferrule_graph::{Bindings, Size};

use super::kv_cache::{CacheStorage, CacheView, capacity_for};
use super::{Donation, OutputBinding};
use crate::schedule::{Growth, Updates};
use crate::{Backend, Data, Result};

/// A run as its plan sees it: with buffers in the place of caches, and with the symbols of the updates bound.
pub(super) struct PlannedRun<'a> {
    pub(super) inputs: Vec<Data>,
    pub(super) sizes: Bindings,
    pub(super) replaces: Vec<Option<usize>>,
    /// The same sizes for a run in which no output lies in an input.
    pub(super) copying_sizes: Bindings,
    /// The storage of each input that is a cache.
    storages: &'a [Option<Arc<CacheStorage>>],
    /// The outputs that become caches.
    caches: Vec<CacheOutput>,
}

struct CacheOutput {
    input: usize,
    output: usize,
    axis: usize,
    len: usize,
}

/// Replaces each cache among `inputs` by its buffer where the executable takes that, and else by a dense tensor. Gives
/// the storage of each input that is now such a buffer.
pub(super) fn open_caches(
    updates: &[Updates],
    inputs: &mut [Data],
    backend: &dyn Backend,
) -> Result<Vec<Option<Arc<CacheStorage>>>> {
    let mut storages = vec![None; inputs.len()];
    for Updates { ports, growth, .. } in updates {
        let Some(Growth { axis, .. }) = growth else { continue };
        let storage = |&(input, _): &(usize, usize)| {
            let storage = &inputs[input].downcast::<CacheView>()?.storage;
            (storage.axis == *axis).then(|| storage.clone())
        };
        let Some(own) = ports.iter().map(storage).collect::<Option<Vec<_>>>() else { continue };
        if own.iter().all(|storage| storage.capacity() == own[0].capacity()) {
            for (&(input, _), storage) in ports.iter().zip(own) {
                inputs[input] = storage.buffer.clone();
                storages[input] = Some(storage);
            }
        }
    }
    for input in inputs {
        if let Some(view) = input.downcast::<CacheView>() {
            *input = view.dense(backend)?;
        }
    }
    Ok(storages)
}

impl<'a> PlannedRun<'a> {
    /// `inputs` and `storages` come from [`open_caches`], and the caller holds the storages' locks. `may_grow` says for
    /// each output whether it may be a cache.
    pub(super) fn new(
        updates: &[Updates],
        (inputs, storages): (Vec<Data>, &'a [Option<Arc<CacheStorage>>]),
        sizes: Bindings,
        binding: OutputBinding<'_>,
        may_grow: &[bool],
    ) -> Result<Self> {
        let mut replaces = if binding.donation == Donation::Slots { Vec::new() } else { binding.replaces.to_vec() };
        if !updates.is_empty() || binding.recycles.iter().any(Option::is_some) {
            replaces.resize(binding.keep.len(), None);
        }
        let is_updated = |input: usize| updates.iter().flat_map(|own| &own.ports).any(|&(own, _)| own == input);
        for (replaced, &recycled) in replaces.iter_mut().zip(binding.recycles) {
            *replaced = replaced.or(recycled.filter(|&input| !is_updated(input)));
        }
        let mut run = Self { inputs, copying_sizes: sizes.clone(), sizes, replaces, storages, caches: Vec::new() };
        for Updates { ports, copies, growth, .. } in updates {
            let is_in_place = match growth {
                Some(growth) => {
                    let is_kept = ports.iter().all(|&(_, output)| binding.keep[output] && may_grow[output]);
                    run.grow(ports, growth, is_kept)?
                }
                None => ports.iter().all(|&(input, output)| binding.replaces.get(output) == Some(&Some(input))),
            };
            for &(input, output) in ports {
                run.replaces[output] = is_in_place.then_some(input);
            }
            bind(&mut run.sizes, copies, usize::from(!is_in_place))?;
            bind(&mut run.copying_sizes, copies, 1)?;
        }
        Ok(run)
    }

    /// Binds the capacities of tensors that grow, and says whether they do so in place.
    fn grow(&mut self, ports: &[(usize, usize)], growth: &Growth, is_kept: bool) -> Result<bool> {
        let axis = growth.axis;
        let old_len = self.sizes.size(&growth.old_len)?;
        let new_len = self.sizes.size(&growth.new_len)?;
        let first = &self.inputs[ports[0].0];
        let old_capacity = first.shape()[axis];
        let can_append = |&(input, _): &(usize, usize)| {
            // Two inputs that are views of one buffer cannot both be appended to.
            self.storages[input].as_ref().is_some_and(|storage| {
                let users = self.storages.iter().flatten().filter(|other| Arc::ptr_eq(other, storage));
                users.count() == 1 && storage.can_append(old_len, new_len)
            })
        };
        let is_in_place = is_kept && ports.iter().all(can_append);
        // A result gets spare capacity only once it has come back as an input, since other readers need it dense.
        let has_come_back = self.storages[ports[0].0].is_some();
        let new_capacity = if is_in_place {
            old_capacity
        } else if is_kept && has_come_back {
            let others = first.shape().iter().enumerate().filter(|&(own, _)| own != axis);
            capacity_for(new_len, others.fold(first.dtype().bytes(), |bytes, (_, size)| bytes.saturating_mul(*size)))
        } else {
            new_len
        };
        for sizes in [&mut self.sizes, &mut self.copying_sizes] {
            bind(sizes, &growth.old_capacity, old_capacity)?;
            bind(sizes, &growth.new_capacity, new_capacity)?;
        }
        if is_kept {
            self.caches.extend(ports.iter().map(|&(input, output)| CacheOutput { input, output, axis, len: new_len }));
        }
        Ok(is_in_place)
    }

    /// Replaces the buffers among the plan's `outputs` by views of their filled parts.
    pub(super) fn close_caches(&self, outputs: &mut [Data]) {
        for &CacheOutput { input, output, axis, len } in &self.caches {
            let storage = match (&self.storages[input], &outputs[output], &self.inputs[input]) {
                (Some(storage), Data::Device(new), Data::Device(old)) if Arc::ptr_eq(new, old) => storage.clone(),
                (_, buffer, _) => CacheStorage::new(buffer.clone(), axis, len),
            };
            outputs[output] = storage.view(len);
        }
    }
}

fn bind(sizes: &mut Bindings, symbol: &Size, value: usize) -> Result<()> {
    Ok(sizes.observe(std::slice::from_ref(symbol), &[value])?)
}
