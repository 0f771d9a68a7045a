//! One dispatch of one kernel.

use cubecl::ir::settings::Dim3;
use cubecl::prelude::*;

use super::{Argument, Arguments};
use crate::access::View;
use crate::driver::Region;

/// The most workgroups along one axis that every device allows.
const MAX_GROUPS: usize = 65535;

/// The most threads of a workgroup that every device allows.
pub(crate) const THREADS: usize = 128;

/// A `#[cube]` function together with its arguments.
pub(crate) trait Kernel: Argument + Send + Sync + 'static {
    const NAME: &'static str;

    /// The threads of one workgroup.
    fn threads(&self) -> usize {
        THREADS
    }

    /// Generates the body.
    fn expand(scope: &Scope, this: &Self::ExpandType);
}

/// A [`Kernel`] without its type.
pub(super) trait Source: Send + Sync {
    fn define(&self) -> KernelDefinition;
}

impl<K: Kernel> Source for K {
    fn define(&self) -> KernelDefinition {
        let threads = Dim3::new_1d(self.threads() as u32);
        let settings = KernelSettings::new(threads, ExecutionMode::Unchecked, AddressType::U32);
        let mut builder = KernelBuilder::new(settings.kernel_name("main"));
        let this = self.declare(&mut builder);
        K::expand(&builder, &this);
        builder.build()
    }
}

pub(crate) struct Launch {
    pub(super) name: &'static str,
    pub(super) source: Box<dyn Source>,
    pub(super) arguments: Arguments,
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
        Self { name: K::NAME, source: Box::new(kernel), arguments, workgroups, is_cached: true, accumulates: None }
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
