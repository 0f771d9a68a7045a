//! From tasks with known sizes to launches: which kernel, which of its variants, and how many workgroups.

mod indexing;
mod packed;
mod products;
mod reductions;
mod tiling;
mod windows;
mod workspace;

use std::cmp::Reverse;

pub(crate) use indexing::Lookup;
pub(crate) use windows::{Geometry, filter_order};
pub(crate) use workspace::Workspace;

use crate::access::Fusion;
use crate::driver::Limits;
use crate::kernels::map::Map;
use crate::kernels::tile::Tile;
use crate::shader::Launch;

/// Collects the launches of one task, whose output must not be empty.
pub(crate) struct Lowering<'a> {
    pub(crate) limits: &'a Limits,
    /// The tiles that products may use.
    pub(crate) tiles: &'a [Tile],
    pub(crate) workspace: &'a mut Workspace,
    pub(crate) launches: Vec<Launch>,
}

impl Lowering<'_> {
    /// Neighbouring threads write neighbouring elements of the first output.
    pub(crate) fn map(&mut self, program: Fusion) {
        let mut order: Vec<usize> = (0..program.shape().len()).collect();
        if let Some(output) = program.views().next() {
            order.sort_by_key(|&axis| Reverse(output.layout.strides()[axis].unsigned_abs()));
        }
        let program = program.permute(&order);
        let (elements, width) = (program.elements(), program.widest());
        self.launches.push(Launch::over(Map { program: program.build(width), elements }, elements / width));
    }
}

/// The vector width for rows of `len` elements that pass through all of `fusions`.
fn common_width(len: usize, fusions: &[&Fusion]) -> usize {
    if len.is_multiple_of(4) && fusions.iter().all(|fusion| fusion.widest() == 4) { 4 } else { 1 }
}
