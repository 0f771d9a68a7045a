//! What a kernel is bound with: its operands' sizes, the packed weights and the tuner's choices.

use ferrule_cpu_kernels::Engine;
use ferrule_cpu_kernels::gemm::Blocking;
use ferrule_runtime::Result;
use ferrule_runtime::graph::Bindings;
use ferrule_runtime::schedule::{Kernel, Operand};
use ferrule_runtime::tune::Chooser;

use crate::view::{Place, View};
use crate::weights::Weights;

/// One kernel of a schedule, about to be bound.
#[derive(Clone, Copy)]
pub(crate) struct Binder<'a> {
    pub(crate) engine: &'a Engine,
    pub(crate) weights: &'a Weights,
    /// The kernel's position in the schedule.
    pub(crate) step: usize,
    pub(crate) kernel: &'a Kernel,
    /// Where its operands start among the buffers of its [frame](crate::frame::Frame).
    pub(crate) first_slot: usize,
    pub(crate) sizes: &'a Bindings,
    pub(crate) chooser: Chooser<'a>,
}

impl Binder<'_> {
    /// The binder of the kernel's prologue, if it has one.
    pub(crate) fn prologue(self) -> Option<Self> {
        let first_slot = self.kernel.reads().count() + self.kernel.outputs.len();
        Some(Self { kernel: self.kernel.prologue.as_deref()?, first_slot, ..self })
    }

    pub(crate) fn input(&self, index: usize) -> Result<View> {
        self.view(index, &self.kernel.inputs[index])
    }

    pub(crate) fn operand(&self, index: usize) -> Result<View> {
        self.view(self.kernel.inputs.len() + index, &self.kernel.operands[index])
    }

    pub(crate) fn table(&self, index: usize) -> Result<View> {
        self.view(self.kernel.inputs.len() + self.kernel.operands.len() + index, &self.kernel.tables[index])
    }

    pub(crate) fn outputs(&self) -> Result<Vec<View>> {
        (self.kernel.reads().count()..)
            .zip(&self.kernel.outputs)
            .map(|(slot, output)| self.view(slot, output))
            .collect()
    }

    pub(crate) fn output(&self) -> Result<View> {
        self.view(self.kernel.reads().count(), &self.kernel.outputs[0])
    }

    fn view(&self, slot: usize, operand: &Operand) -> Result<View> {
        let layout = operand.bind(self.sizes)?;
        Ok(View { place: Place::Buffer(self.first_slot + slot), dtype: operand.dtype, layout })
    }

    /// The number of elements in a row, and the number of rows, of the kernel's shape.
    pub(crate) fn rows(&self) -> Result<(usize, usize)> {
        let shape = self.sizes.shape(&self.kernel.shape)?;
        let len = shape.last().copied().unwrap_or(1);
        Ok((len, shape.elements() / len))
    }

    /// The cache blocking of the kernel's GEMM: the default, or what tuning has chosen.
    pub(crate) fn blocking(&self) -> Blocking {
        self.chooser.pick(Blocking::DEFAULT, Blocking::candidates, Blocking::to_string)
    }
}
