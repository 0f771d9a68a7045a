//! One dispatch of one kernel.

use std::sync::Arc;

use cubecl::ir::settings::Dim3;
use cubecl::prelude::*;

use super::loop_limit::report_loop_limit;
use super::{Argument, Arguments, overflow};
use crate::access::{Memory, View, use_wide_products};
use crate::driver::{Features, Limits, Region};
use crate::scalar::use_native_f16;

/// The most workgroups along one axis that every device allows.
const MAX_GROUPS: usize = 65535;

/// This many idle workgroups cost next to nothing.
const MIN_PADDED_WORKGROUPS: usize = 64;

/// The most threads of a workgroup that every device allows.
pub(crate) const THREADS: usize = 128;

/// A `#[cube]` function together with its arguments.
pub(crate) trait Kernel: Argument + Send + Sync + 'static {
    const NAME: &'static str;
    /// Whether the threads of a subgroup work together, so that each must be full.
    const SUBGROUPS: bool = false;
    /// Whether it has unrolled all that should be. A driver may otherwise repeat a long main loop eight times, and then
    /// waits for instructions.
    const ROLLED: bool = false;

    /// The threads of one workgroup.
    fn threads(&self) -> usize {
        THREADS
    }

    /// Generates the body.
    fn expand(scope: &Scope, this: &Self::ExpandType);
}

/// A [`Kernel`] without its type.
pub(super) trait KernelSource: Send + Sync {
    fn define(&self, features: Features, reports: &Reports) -> KernelDefinition;
}

impl<K: Kernel> KernelSource for K {
    fn define(&self, features: Features, reports: &Reports) -> KernelDefinition {
        let threads = Dim3::new_1d(self.threads() as u32);
        let settings = KernelSettings::new(threads, ExecutionMode::Unchecked, AddressType::U32);
        let mut builder = KernelBuilder::new(settings.kernel_name("main"));
        if features.float16 {
            use_native_f16(&builder);
        }
        if features.metal && features.int64 {
            use_wide_products(&builder);
        }
        let this = self.declare(&mut builder);
        let overflow = reports.overflow.as_ref().map(|report| report.declare(&mut builder));
        let loop_limit = reports.loop_limit.as_ref().map(|report| report.declare(&mut builder));
        overflow::begin(&builder, overflow.is_some());
        K::expand(&builder, &this);
        if let Some(report) = &overflow {
            overflow::end(&builder, report);
        }
        if let Some(report) = &loop_limit {
            report_loop_limit::expand(&builder, report);
        }
        builder.build()
    }
}

/// Where a kernel writes a `u32` of 1 if it meets a fault.
#[derive(Clone, Default)]
pub(super) struct Reports {
    /// It has rounded a finite value to an infinite `f16`.
    overflow: Option<Memory>,
    /// The driver has ended one of its loops early.
    loop_limit: Option<Memory>,
}

#[derive(Clone)]
pub(crate) struct Launch {
    pub(super) name: &'static str,
    pub(super) source: Arc<dyn KernelSource>,
    pub(super) arguments: Arguments,
    pub(super) subgroups: bool,
    pub(super) is_rolled: bool,
    pub(crate) workgroups: usize,
    pub(super) reports: Reports,
    /// Whether its arguments may change once it is recorded.
    pub(crate) is_adjustable: bool,
    /// Whether its key says all about its code, so that the disk cache may hold that.
    pub(super) is_cached: bool,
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
            is_rolled: K::ROLLED,
            workgroups,
            reports: Reports::default(),
            is_adjustable: false,
            is_cached: true,
        }
    }

    /// A launch with one thread for each of `items`.
    pub(crate) fn over<K: Kernel>(kernel: K, items: usize) -> Self {
        let workgroups = items.div_ceil(kernel.threads());
        Self::new(kernel, workgroups)
    }

    /// The same with full subgroups if they are `needed`, for a kernel that uses them only in some variants.
    pub(crate) fn with_subgroups(self, needed: bool) -> Self {
        Self { subgroups: needed, ..self }
    }

    /// The same for a kernel that is [rolled](Kernel::ROLLED) only in some variants.
    pub(crate) fn rolled(self, is_rolled: bool) -> Self {
        Self { is_rolled, ..self }
    }

    pub(crate) fn uncached(self) -> Self {
        Self { is_cached: false, ..self }
    }

    /// The same work in other memory.
    pub(crate) fn moved(&self, place: impl Fn(Region) -> Region) -> Self {
        let mut launch = self.clone();
        for (region, _) in &mut launch.arguments.regions {
            *region = place(*region);
        }
        launch
    }

    /// Has it look out for the faults that it is given a place to report.
    pub(crate) fn detect(&mut self, overflow: Option<&View>, loop_limit: Option<&View>) {
        let [overflow, loop_limit] = [overflow, loop_limit].map(|view| view.map(|view| Memory::writing(view, 1)));
        self.arguments.specialise(&[overflow.is_some(), loop_limit.is_some()]);
        for report in overflow.iter().chain(&loop_limit) {
            report.collect(&mut self.arguments);
        }
        self.reports = Reports { overflow, loop_limit };
    }

    /// Adds idle workgroups, so that its grid also serves for more work.
    pub(crate) fn pad_grid(&mut self) {
        self.workgroups =
            self.workgroups.next_power_of_two().clamp(MIN_PADDED_WORKGROUPS, self.workgroups.max(MAX_GROUPS));
    }

    pub(crate) fn regions(&self) -> impl Iterator<Item = Region> {
        self.arguments.regions.iter().map(|&(region, _)| region)
    }

    /// The scalars that end its block, and where they start in that.
    pub(crate) fn words(&self) -> (usize, &[u8]) {
        (size_of::<u64>() * self.arguments.regions.len(), bytemuck::cast_slice(&self.arguments.words))
    }

    /// The buffers' addresses, then the words, as the shader expects them.
    pub(crate) fn block(&self) -> Vec<u8> {
        self.regions().flat_map(|region| region.address.to_ne_bytes()).chain(self.words().1.iter().copied()).collect()
    }

    /// Where its block has the address of a [port](Region::placeholder_index), with the number of that.
    pub(crate) fn ports(&self) -> impl Iterator<Item = (usize, usize)> {
        self.regions().enumerate().filter_map(|(i, region)| Some((i * size_of::<u64>(), region.placeholder_index()?)))
    }

    /// Whether its arguments are push constants. Otherwise they lie in a uniform buffer, which is larger and can
    /// change.
    pub(crate) fn is_pushed(&self, limits: &Limits) -> bool {
        let (start, words) = self.words();
        start + words.len() <= limits.push_constant_bytes && !self.is_adjustable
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

/// The columns and rows of a grid of at least this many `workgroups`. It has about `rows` rows, if those are enough.
pub(crate) fn grid(workgroups: usize, rows: usize) -> [u32; 2] {
    let rows = workgroups.div_ceil(MAX_GROUPS).max(rows.clamp(1, MAX_GROUPS));
    let columns = workgroups.div_ceil(rows);
    [columns as u32, workgroups.div_ceil(columns.max(1)) as u32]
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

/// One, which the driver's compiler cannot know: a grid is one workgroup deep.
///
/// A compiler that saves registers moves each load down to its use, where it waits for memory alone. It moves none into a
/// loop. So a [rolled](Kernel::ROLLED) kernel uses a batch of loads in a loop of this many iterations.
#[cube]
pub(crate) fn opaque_one() -> usize {
    CUBE_COUNT_Z as usize
}
