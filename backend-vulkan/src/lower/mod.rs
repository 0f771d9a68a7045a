//! From tasks with known sizes to launches: which kernel, which of its variants, and how many workgroups.

mod attention;
mod estimate;
mod indexing;
mod packed;
mod products;
mod reductions;
mod tiling;
mod windows;
mod workspace;

use cubecl::prelude::Sequence;
use ferrule_runtime::graph::DType;
use ferrule_runtime::tensor_core::Layout;
use ferrule_runtime::tune::Chooser;

pub(crate) use attention::Attending;
pub(crate) use indexing::Lookup;
pub(crate) use windows::{Geometry, filter_order};
pub(crate) use workspace::Workspace;

use crate::access::{CHUNK, Fusion, View};
use crate::context::Context;
use crate::driver::{Fragment, Limits};
use crate::error::Result;
use crate::kernels::map::{Map, Part};
use crate::shader::{Launch, THREADS};

/// Collects the launches of one task, whose output must not be empty.
pub(crate) struct Lowering<'a> {
    context: &'a Context,
    pub(crate) limits: &'a Limits,
    workspace: &'a mut Workspace,
    /// Whether the task may round its inputs to half precision.
    pub(crate) rounds: bool,
    pub(crate) chooser: Chooser<'a>,
    /// The map that makes the left operand of the task's product, until that takes it.
    pub(crate) prologue: Option<Fusion>,
    pub(crate) launches: Vec<Launch>,
}

impl<'a> Lowering<'a> {
    pub(crate) fn new(context: &'a Context, workspace: &'a mut Workspace) -> Self {
        let (rounds, chooser, prologue, launches) = Default::default();
        Self { context, limits: &context.device.adapter.limits, workspace, rounds, chooser, prologue, launches }
    }

    pub(crate) fn map(&mut self, program: Fusion) {
        self.launches.extend(maps([program]));
    }

    /// The shape of the matrix units, if the device has them and may give them these `inputs`.
    fn units_for(&self, inputs: &[&View]) -> Option<Fragment> {
        let is_allowed = self.rounds || inputs.iter().all(|input| input.dtype == DType::F16);
        self.context.matrix_tiles.first().filter(|_| is_allowed).map(|tile| tile.fragment)
    }

    /// `view` in chunks along its last axis, copied if need be. Where that axis has no whole chunks it stays as it is.
    fn in_chunks(&mut self, view: &View) -> Result<View> {
        let last = view.shape().len() - 1;
        if view.has_chunks_along(last) || !view.shape()[last].is_multiple_of(CHUNK) || view.elements() == 0 {
            return Ok(view.clone());
        }
        let repeats = |axis: usize| axis < last && view.layout.strides()[axis] == 0;
        let axes =
            view.layout.axes().enumerate().map(|(i, (size, stride))| (if repeats(i) { 1 } else { size }, stride));
        let distinct = view.with(Layout::new(axes, view.layout.offset()));
        let copy = self.workspace.take(DType::F16, distinct.shape())?;
        self.run_prologue();
        self.map(Fusion::load(&distinct).stored_in(&copy));
        let strides = copy.layout.strides().iter().enumerate().map(|(i, &stride)| if repeats(i) { 0 } else { stride });
        Ok(copy.with(Layout::new(view.shape().iter().copied().zip(strides), 0)))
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
