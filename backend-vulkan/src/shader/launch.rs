//! One dispatch of one kernel.

use std::sync::Arc;

use cubecl::ir::settings::Dim3;
use cubecl::prelude::*;

use super::{Argument, Arguments};
use crate::access::View;
use crate::driver::{Features, Limits, Region};
use crate::scalar::use_native_halves;

/// The most workgroups along one axis that every device allows.
const MAX_GROUPS: usize = 65535;

/// The most threads of a workgroup that every device allows.
pub(crate) const THREADS: usize = 128;

/// A `#[cube]` function together with its arguments.
pub(crate) trait Kernel: Argument + Send + Sync + 'static {
    const NAME: &'static str;
    /// Whether the threads of a subgroup work together, so that each must be full.
    const SUBGROUPS: bool = false;

    /// The threads of one workgroup.
    fn threads(&self) -> usize {
        THREADS
    }

    /// Generates the body.
    fn expand(scope: &Scope, this: &Self::ExpandType);
}

/// A [`Kernel`] without its type.
pub(super) trait Source: Send + Sync {
    fn define(&self, features: Features) -> KernelDefinition;
}

impl<K: Kernel> Source for K {
    fn define(&self, features: Features) -> KernelDefinition {
        let threads = Dim3::new_1d(self.threads() as u32);
        let settings = KernelSettings::new(threads, ExecutionMode::Unchecked, AddressType::U32);
        let mut builder = KernelBuilder::new(settings.kernel_name("main"));
        if features.float16 {
            use_native_halves(&builder);
        }
        let this = self.declare(&mut builder);
        K::expand(&builder, &this);
        builder.build()
    }
}

#[derive(Clone)]
pub(crate) struct Launch {
    pub(super) name: &'static str,
    pub(super) source: Arc<dyn Source>,
    pub(super) arguments: Arguments,
    pub(super) subgroups: bool,
    workgroups: usize,
    /// Whether its key says all about its code, so that the disk cache may hold that.
    pub(super) is_cached: bool,
    /// What it adds to, which must hold zeros before the first launch of its task that does.
    pub(crate) accumulates: Option<View>,
}

impl Launch {
    /// The grid may hold more than `workgroups`, so the kernel must check its [`workgroup`].
    pub(crate) fn new<K: Kernel>(kernel: K, workgroups: usize) -> Self {
        let mut arguments = Arguments::default();
        arguments.specialise(&(K::NAME, kernel.threads()));
        kernel.collect(&mut arguments);
        Self {
            name: K::NAME,
            source: Arc::new(kernel),
            arguments,
            subgroups: K::SUBGROUPS,
            workgroups,
            is_cached: true,
            accumulates: None,
        }
    }

    /// A launch with one thread for each of `items`.
    pub(crate) fn over<K: Kernel>(kernel: K, items: usize) -> Self {
        let workgroups = items.div_ceil(kernel.threads());
        Self::new(kernel, workgroups)
    }

    pub(crate) fn uncached(self) -> Self {
        Self { is_cached: false, ..self }
    }

    /// Declares that it adds to `view`.
    pub(crate) fn accumulating(self, view: &View) -> Self {
        Self { accumulates: Some(view.clone()), ..self }
    }

    /// The same work in other memory.
    pub(crate) fn moved(&self, place: impl Fn(Region) -> Region) -> Self {
        let mut launch = self.clone();
        launch.arguments.regions.iter_mut().for_each(|(region, _)| *region = place(*region));
        launch
    }

    pub(crate) fn grid(&self) -> [u32; 2] {
        let rows = self.workgroups.div_ceil(MAX_GROUPS).max(1);
        [self.workgroups.div_ceil(rows) as u32, rows as u32]
    }

    /// The buffers' addresses, then the words, as the shader expects them.
    pub(crate) fn block(&self) -> Vec<u8> {
        let Arguments { regions, words, .. } = &self.arguments;
        let addresses = regions.iter().flat_map(|(region, _)| region.address.to_ne_bytes());
        addresses.chain(words.iter().flat_map(|word| word.to_ne_bytes())).collect()
    }

    /// Where its block has the address of a [port](Region::port), with the number of that.
    pub(crate) fn ports(&self) -> impl Iterator<Item = (usize, usize)> {
        let regions = self.arguments.regions.iter().enumerate();
        regions.filter_map(|(i, (region, _))| Some((i * size_of::<u64>(), region.port()?)))
    }

    /// Whether its block is recorded with it. Otherwise that lies in a buffer, which has more room and can change.
    pub(crate) fn is_pushed(&self, limits: &Limits) -> bool {
        let Arguments { regions, words, .. } = &self.arguments;
        8 * regions.len() + 4 * words.len() <= limits.push_constant_bytes && self.ports().next().is_none()
    }

    /// What tells its pipeline from the others of a device.
    pub(super) fn key(&self, limits: &Limits) -> Vec<u8> {
        [&self.arguments.key[..], &[self.is_pushed(limits).into()]].concat()
    }

    /// Whether either launch writes memory that the other one uses.
    pub(crate) fn conflicts_with(&self, other: &Self) -> bool {
        let clashes = |&(mine, written): &(Region, bool)| {
            other.arguments.regions.iter().any(|&(theirs, also)| (written || also) && mine.overlaps(theirs))
        };
        self.arguments.regions.iter().any(clashes)
    }
}

/// The number of this thread's workgroup.
#[cube]
pub(crate) fn workgroup() -> usize {
    (CUBE_POS_Y * CUBE_COUNT_X + CUBE_POS_X) as usize
}

/// The number of this thread among all of the dispatch.
#[cube]
pub(crate) fn thread() -> usize {
    workgroup() * CUBE_DIM as usize + UNIT_POS as usize
}
