//! Lowering: from a step with known sizes to launches. It chooses the kernel, its variant and the number of workgroups.

mod attention;
mod convolution;
mod coopmat_attention;
mod cost;
mod depthwise;
mod group_norm;
mod indexing;
mod matmul;
mod prologue;
mod quantized;
mod recurrent;
mod reductions;
mod slots;
mod sorting;
mod suppression;
mod tiling;
mod winograd;

use std::ops::RangeInclusive;

use cubecl::prelude::Sequence;
use ferrule_runtime::graph::{DType, Scalar};
use ferrule_runtime::tensor_core::Layout;
use ferrule_runtime::tune::Chooser;

pub(crate) use attention::AttentionOp;
pub(crate) use convolution::{WindowGeometry, weight_order};
pub(crate) use indexing::Lookup;
pub(crate) use prologue::{Norm, Prologue};
pub(crate) use quantized::QuantizedOp;
pub(crate) use slots::Slot;

use crate::access::{CHUNK, Fusion, View, check_size};
use crate::context::Context;
use crate::driver::{Fragment, Limits};
use crate::error::Result;
use crate::kernels::map::{Map, MapSegment};
use crate::shader::{Launch, THREADS};

/// Collects the launches of one step, whose output must not be empty.
pub(crate) struct Lowering<'a> {
    context: &'a Context,
    pub(crate) limits: &'a Limits,
    /// The half-precision type to which the step may round its inputs.
    pub(crate) rounds_to: Option<DType>,
    /// Whether its convolution must not use Winograd's algorithm.
    pub(crate) forbids_winograd: bool,
    chooser: Chooser<'a>,
    /// The prologue of the step's GEMM, until it is fused or launched.
    pub(crate) prologue: Option<Prologue>,
    pub(crate) launches: Vec<Launch>,
    /// The bytes of each [`Slot::Temporary`].
    pub(crate) temporaries: Vec<usize>,
    /// The bytes that the temporaries should stay within.
    workspace_limit: usize,
    /// If that limit affected a choice, the range of limits that lead to the same choice.
    pub(crate) valid_limits: Option<RangeInclusive<usize>>,
}

impl<'a> Lowering<'a> {
    pub(crate) fn new(context: &'a Context, chooser: Chooser<'a>, workspace_limit: usize) -> Self {
        Self {
            context,
            limits: context.probes.limits(&context.device),
            rounds_to: None,
            forbids_winograd: false,
            chooser,
            prologue: None,
            launches: Vec::new(),
            temporaries: Vec::new(),
            workspace_limit,
            valid_limits: None,
        }
    }

    pub(crate) fn map(&mut self, program: Fusion) {
        self.launches.extend(maps([program]));
    }

    /// The shape of the tensor cores, if the device has them and they may take these `inputs`.
    fn coopmat_for(&self, inputs: &[&View]) -> Option<Fragment> {
        let own = Some(inputs[0].dtype).filter(|&dtype| inputs.iter().all(|input| input.dtype == dtype));
        let fragment = self.context.device.adapter.fragment_of(self.rounds_to.or(own)?)?;
        (!self.context.coopmat_tiles.is_empty()).then_some(fragment)
    }

    /// `view` as aligned chunks of `dtype` along its last axis, copied if need be. The copy is padded with zeros to a whole
    /// number of chunks.
    fn in_chunks(&mut self, view: &View, dtype: DType) -> Result<View> {
        let last = view.shape().len() - 1;
        if (view.dtype == dtype && view.has_chunks_along(last)) || view.elements() == 0 {
            return Ok(view.clone());
        }
        let repeats = |axis: usize| axis < last && view.layout.strides()[axis] == 0;
        let axes =
            view.layout.axes().enumerate().map(|(i, (size, stride))| (if repeats(i) { 1 } else { size }, stride));
        let distinct = view.with(Layout::new(axes, view.layout.offset()));
        let len = view.shape()[last];
        let padded = len.next_multiple_of(CHUNK);
        let copy = self.temporary(dtype, &[&distinct.shape()[..last], &[padded]].concat())?;
        let part = |start: usize, len: usize| copy.with(copy.layout.slice(last, start, len, 1));
        let padding = (padded > len).then(|| Fusion::fill(&part(len, padded - len), Scalar::Int(0)));
        self.run_prologue();
        self.launches.extend(maps([Fusion::load(&distinct).stored_in(&part(0, len))].into_iter().chain(padding)));
        let strides = copy.layout.strides().iter().enumerate().map(|(i, &stride)| if repeats(i) { 0 } else { stride });
        let shape = view.shape()[..last].iter().copied().chain([padded]);
        Ok(copy.with(Layout::new(shape.zip(strides), 0)))
    }
}

/// Launches independent programs together, as long as 31 bits can count their threads. Neighbouring threads write
/// neighbouring elements.
pub(crate) fn maps(programs: impl IntoIterator<Item = Fusion>) -> Vec<Launch> {
    let mut launches = Vec::new();
    let mut segments = Sequence::new();
    let mut first = 0;
    for program in programs.into_iter().map(Fusion::in_order_of_output) {
        let width = program.widest();
        let threads = program.elements() / width;
        if first > 0 && check_size(first + threads).is_err() {
            launches.push(Launch::over(Map { segments: std::mem::replace(&mut segments, Sequence::new()) }, first));
            first = 0;
        }
        segments.push(MapSegment { program: program.build(width), first, threads });
        first += threads.next_multiple_of(THREADS);
    }
    if first > 0 {
        launches.push(Launch::over(Map { segments }, first));
    }
    launches
}

/// The vector width for rows of `len` elements that pass through all of `fusions`.
fn common_width(len: usize, fusions: &[&Fusion]) -> usize {
    if len.is_multiple_of(4) && fusions.iter().all(|fusion| fusion.widest() == 4) { 4 } else { 1 }
}
