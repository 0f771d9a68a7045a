//! The weights of 1-D Winograd: for each point, one packed matrix whose K runs over the window's lines, their chunks
//! and the input channels. The untransformed weights follow, for the [`fallback`].

use ferrule_tensor_core::Layout;

use super::chunking::{Chunking, POINTS, ROOTS};
use super::fallback;
use crate::engine::Engine;
use crate::gemm::{Gemm, GemmType};
use crate::memory::Address;
use crate::simd::SimdLevel;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TransformedWeights {
    /// `[out_channels, channels, height, width]`.
    weights: Layout,
    level: SimdLevel,
}

impl TransformedWeights {
    pub(in crate::conv) fn new(weights: &Layout, level: SimdLevel) -> Self {
        Self { weights: weights.clone(), level }
    }

    fn gemm(&self) -> Gemm {
        let shape = self.weights.shape();
        let len = shape[2] * Chunking::of(shape[3]).chunks * shape[1];
        Gemm::for_packing(self.level, GemmType::F32, len, shape[0])
    }

    pub(crate) fn floats(&self) -> usize {
        POINTS * self.gemm().matrix_floats() + fallback::packing(&self.weights, self.level).floats()
    }

    /// # Safety
    /// `from` is the first weight, and `to` is valid for [`floats`](Self::floats).
    pub(crate) unsafe fn pack(&self, engine: &Engine, from: Address, to: Address) {
        let shape = self.weights.shape();
        let strides = self.weights.strides();
        let gemm = self.gemm();
        let channels = shape[1];
        let chunking = Chunking::of(shape[3]);
        let lanes = self.level.lanes();
        let k = shape[2] * chunking.chunks * channels;
        let factors = filter_transform(chunking.taps);
        let matrix = gemm.matrix_floats();
        let plain = to.plus(POINTS * matrix * size_of::<f32>());
        // SAFETY: the caller upholds this function's contract.
        unsafe { fallback::packing(&self.weights, self.level).pack(engine, from, plain) };
        engine.split(gemm.panels() * k, POINTS * gemm.width(), |rows, _| {
            for (panel, row) in rows.map(|row| (gemm.columns_of(row / k), row % k)) {
                let line = row / channels / chunking.chunks;
                let first = row / channels % chunking.chunks * chunking.taps;
                let width = panel.len().next_multiple_of(lanes);
                let start = (row % channels) as isize * strides[1] + line as isize * strides[2];
                for out_channel in panel.start..panel.start + width {
                    let mut points = [0.0; POINTS];
                    // The columns that pad the panel stay zero.
                    if out_channel < panel.end {
                        for (tap, factors) in (first..shape[3]).zip(&factors) {
                            let offset = start + out_channel as isize * strides[0] + tap as isize * strides[3];
                            // SAFETY: it is an element of the caller's weights.
                            let weight = f64::from(unsafe { from.at::<f32>(0).offset(offset).read_unaligned() });
                            for (point, factor) in points.iter_mut().zip(factors) {
                                *point += weight * factor;
                            }
                        }
                    }
                    let at = panel.start * k + row * width + out_channel - panel.start;
                    for (point, value) in points.into_iter().enumerate() {
                        // SAFETY: it is in this task's row of one of the caller's matrices.
                        unsafe { to.at::<f32>(point * matrix + at).write(value as f32) };
                    }
                }
            }
        });
    }
}

/// What each tap adds to each point: the point's power, over the product of its distances from the other points.
fn filter_transform(taps: usize) -> Vec<[f64; POINTS]> {
    let mut finite = vec![0.0];
    for root in ROOTS {
        finite.extend([f64::from(root), -f64::from(root)]);
    }
    let distances = |own: f64| finite.iter().filter(|&&other| other != own).map(|other| own - other).product::<f64>();
    let factor = |tap: usize, point: usize| match finite.get(point) {
        Some(&own) => own.powi(tap as i32) / distances(own),
        None => f64::from(tap + 1 == taps),
    };
    (0..taps).map(|tap| std::array::from_fn(|point| factor(tap, point))).collect()
}
