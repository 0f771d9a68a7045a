//! Non-maximum suppression.

use ferrule_runtime::graph::{DType, Scalar};

use super::Lowering;
use crate::access::{Divisor, Fusion, Memory, View};
use crate::error::Result;
use crate::kernels::suppression::Suppress;
use crate::shader::Launch;

impl Lowering<'_> {
    pub(crate) fn non_max_suppression(&mut self, inputs: &[View], selected: &View) -> Result<()> {
        let ([boxes, scores, threshold], &[images, classes, limit]) = (inputs, selected.shape()) else {
            unreachable!("the node was validated")
        };
        self.map(Fusion::fill(selected, Scalar::Int(-1)));
        let len = scores.shape()[2];
        if len == 0 {
            return Ok(());
        }
        let numbers = self.temporary(DType::F32, scores.shape())?;
        self.map(Fusion::load(scores).replacing_nan(Scalar::lowest(DType::F32)).stored_in(&numbers));
        let order = self.sorting_order(&numbers, true, len)?;
        let kernel = Suppress {
            boxes: Fusion::load(boxes).build(4),
            scores: Memory::reading(&numbers, 1),
            threshold: Fusion::load(threshold).build(1),
            order: Memory::reading(&order, 1),
            classes: Divisor::new(classes),
            rows: images * classes,
            len,
            limit,
            selected: Memory::writing(selected, 1),
            offset: selected.layout.offset(),
        };
        self.launches.push(Launch::new(kernel, images * classes));
        Ok(())
    }
}
