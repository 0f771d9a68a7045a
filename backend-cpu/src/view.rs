//! An operand with its sizes bound.

use ferrule_cpu_kernels::context::Workspace;
use ferrule_runtime::graph::DType;
use ferrule_runtime::tensor_core::Layout;

/// Memory that a kernel reads or writes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Place {
    /// The buffer at this position among those that the kernel touches. Duplicate kernels can therefore share a launch.
    Buffer(usize),
    /// The shared workspace, from this byte on.
    Workspace(usize),
    /// No memory: an element's position is its value.
    Position,
}

/// A strided view of a [`Place`].
#[derive(Clone, Debug)]
pub(crate) struct View {
    pub(crate) place: Place,
    pub(crate) dtype: DType,
    pub(crate) layout: Layout,
}

impl View {
    /// Reserves a dense tensor in the shared part of the workspace.
    pub(crate) fn in_workspace(workspace: &mut Workspace, dtype: DType, shape: &[usize]) -> Self {
        let layout = Layout::dense(shape);
        let start = workspace.shared(layout.shape().elements().saturating_mul(dtype.bytes()));
        Self { place: Place::Workspace(start), dtype, layout }
    }

    pub(crate) fn with_layout(&self, layout: Layout) -> Self {
        Self { place: self.place, dtype: self.dtype, layout }
    }

    /// Its shape as three axes: those before `axis`, that one, and those after it.
    pub(crate) fn around(&self, axis: usize) -> [usize; 3] {
        let shape = self.layout.shape();
        [shape[..axis].iter().product(), shape[axis], shape[axis + 1..].iter().product()]
    }

    /// Whether no element is repeated along an axis.
    pub(crate) fn has_no_broadcast(&self) -> bool {
        self.layout.axes().all(|(size, stride)| size == 1 || stride != 0)
    }
}
