//! From tasks with known sizes to launches: which kernel, which of its variants, and how many workgroups.

mod attention;
mod indexing;
mod packed;
mod products;
mod reductions;
mod tiling;
mod windows;
mod workspace;

use cubecl::prelude::Sequence;
use ferrule_runtime::tune::Chooser;

pub(crate) use attention::Attending;
pub(crate) use indexing::Lookup;
pub(crate) use windows::{Geometry, filter_order};
pub(crate) use workspace::Workspace;

use crate::access::Fusion;
use crate::driver::Limits;
use crate::kernels::map::{Map, Part};
use crate::kernels::tile::Tile;
use crate::shader::{Launch, THREADS};

/// Collects the launches of one task, whose output must not be empty.
pub(crate) struct Lowering<'a> {
    pub(crate) limits: &'a Limits,
    /// The tiles that products may use.
    pub(crate) tiles: &'a [Tile],
    pub(crate) workspace: &'a mut Workspace,
    pub(crate) chooser: Chooser<'a>,
    /// The map that makes the left operand of the task's product, until that takes it.
    pub(crate) prologue: Option<Fusion>,
    pub(crate) launches: Vec<Launch>,
}

impl Lowering<'_> {
    pub(crate) fn map(&mut self, program: Fusion) {
        self.launches.extend(maps([program]));
    }

    /// Runs the prologue, if there is one, as a kernel of its own.
    fn run_prologue(&mut self) {
        self.launches.extend(maps(self.prologue.take()));
    }
}

/// One launch for independent programs, if there are any. Neighbouring threads write neighbouring elements.
pub(crate) fn maps(programs: impl IntoIterator<Item = Fusion>) -> Option<Launch> {
    let (mut parts, mut first) = (Sequence::new(), 0);
    for program in programs.into_iter().map(Fusion::in_order_of_output) {
        let (width, threads) = (program.widest(), program.elements() / program.widest());
        parts.push(Part { program: program.build(width), first, threads });
        first += threads.next_multiple_of(THREADS);
    }
    (first > 0).then(|| Launch::over(Map { parts }, first))
}

/// The vector width for rows of `len` elements that pass through all of `fusions`.
fn common_width(len: usize, fusions: &[&Fusion]) -> usize {
    if len.is_multiple_of(4) && fusions.iter().all(|fusion| fusion.widest() == 4) { 4 } else { 1 }
}
