//! A GEMM's prologue: the kernel that computes its left operand. Fusing it into the GEMM's loads saves a dispatch.

use cubecl::prelude::ComptimeOption;

use super::{Lowering, common_width};
use crate::access::{Fused, Fusion};
use crate::kernels::norm::{FusedNorm, NormRows, RowOp};

/// What a norm adds to the instructions for each element.
const NORM_WORK: usize = 4;

pub(crate) struct Prologue {
    /// It has one output, which is dense.
    pub(crate) program: Fusion,
    /// A norm along K, of which the program is the epilogue.
    pub(crate) norm: Option<Norm>,
}

/// A softmax or a norm along the last axis.
pub(crate) struct Norm {
    pub(crate) op: RowOp,
    pub(crate) epsilon: f32,
    pub(crate) input: Fusion,
}

/// What the choice of a GEMM's kernel needs to know of a prologue.
#[derive(Clone, Copy, Debug)]
pub(super) struct PrologueCost {
    pub(super) elements: usize,
    /// The instructions for each.
    pub(super) work: usize,
    /// Whether an element depends on its whole row.
    pub(super) is_norm: bool,
}

impl Norm {
    /// The length of a row.
    pub(super) fn len(&self) -> usize {
        self.input.shape().last().copied().unwrap_or(1)
    }

    pub(super) fn rows(&self, width: usize) -> NormRows {
        let Self { op, epsilon, ref input } = *self;
        NormRows { input: input.build(width), count: input.elements() / self.len(), len: self.len(), epsilon, op }
    }
}

impl Prologue {
    pub(super) fn cost(&self) -> PrologueCost {
        let elements = self.program.elements();
        let is_norm = self.norm.is_some();
        PrologueCost { elements, work: self.program.work() + if is_norm { NORM_WORK } else { 0 }, is_norm }
    }

    /// The widest vector that it can compute.
    pub(super) fn widest(&self) -> usize {
        match &self.norm {
            Some(norm) => common_width(norm.len(), &[&norm.input, &self.program]),
            None => self.program.clone().in_order_of_output().widest(),
        }
    }

    /// The fused form: a program that gives `width` elements by their position, and the norm to apply to those, if any.
    pub(super) fn inlined(&self, width: usize) -> (Fused, ComptimeOption<FusedNorm>) {
        let Some(norm) = &self.norm else {
            return (self.program.clone().in_order_of_output().unstored().build(width), ComptimeOption::None);
        };
        let rows = norm.rows(self.widest());
        let epilogue = self.program.clone().unstored().build(width);
        (norm.input.build(width), ComptimeOption::Some(FusedNorm { rows, epilogue }))
    }
}

impl Lowering<'_> {
    /// Runs the prologue, if there is one, as a kernel of its own.
    pub(super) fn run_prologue(&mut self) {
        match self.prologue.take() {
            Some(Prologue { program, norm: Some(norm) }) => self.row_norm(&norm, &program),
            Some(Prologue { program, norm: None }) => self.map(program),
            None => {}
        }
    }
}
