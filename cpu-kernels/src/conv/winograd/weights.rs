//! The weights of F(4×4, 3×3): for each of the 36 points, one packed matrix of input channels by output channels.
//! The untransformed weights follow, for the [`fallback`].

use ferrule_tensor_core::Layout;

use super::fallback;
use super::transforms::{self, POINTS};
use crate::engine::Engine;
use crate::gemm::{Gemm, GemmType, PanelPacking};
use crate::memory::Address;
use crate::simd::{MAX_LANES, Simd, SimdKernel, SimdLevel};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct TransformedWeights {
    /// `[out_channels, channels, 3, 3]`.
    weights: Layout,
    lanes: usize,
    plain: PanelPacking,
}

impl TransformedWeights {
    pub(in crate::conv) fn new(weights: &Layout, level: SimdLevel) -> Self {
        Self { weights: weights.clone(), lanes: level.lanes(), plain: fallback::packing(weights, level) }
    }

    pub(crate) fn floats(&self) -> usize {
        POINTS
            .saturating_mul(self.weights.shape()[1] * self.weights.shape()[0].next_multiple_of(self.lanes))
            .saturating_add(self.plain.floats())
    }

    /// # Safety
    /// `from` is the first weight, and `to` is valid for [`floats`](Self::floats).
    pub(crate) unsafe fn pack(&self, engine: &Engine, from: Address, to: Address) {
        let out_channels = self.weights.shape()[0];
        let channels = self.weights.shape()[1];
        let strides = self.weights.strides();
        let gemm = Gemm::for_packing(engine.level(), GemmType::F32, channels, out_channels);
        // SAFETY: the caller upholds this function's contract.
        unsafe { self.plain.pack(engine, from, to.plus(POINTS * gemm.matrix_floats() * size_of::<f32>())) };
        let transform = engine.level().dispatch::<FilterTransform>();
        engine.split(gemm.panels() * channels, POINTS * gemm.width(), |rows, _| {
            for (panel, channel) in rows.map(|row| (gemm.columns_of(row / channels), row % channels)) {
                let row = panel.start * channels + channel * panel.len().next_multiple_of(self.lanes);
                for first in panel.clone().step_by(self.lanes) {
                    let mut taps = [[0.0; MAX_LANES]; 9];
                    for (lane, out_channel) in (first..panel.end).take(self.lanes).enumerate() {
                        let start = out_channel as isize * strides[0] + channel as isize * strides[1];
                        for (tap, lanes) in (0..).zip(&mut taps) {
                            let offset = start + tap / 3 * strides[2] + tap % 3 * strides[3];
                            // SAFETY: it is an element of the caller's weights.
                            lanes[lane] = unsafe { from.at::<f32>(0).offset(offset).read_unaligned() };
                        }
                    }
                    // SAFETY: it writes one vector of this task's row in each of the caller's matrices.
                    unsafe {
                        transform(&FilterTransform {
                            taps,
                            points: to.at(row + first - panel.start),
                            point_stride: gemm.matrix_floats(),
                        })
                    };
                }
            }
        });
    }
}

/// Transforms the filters of one input channel and a vector of output channels.
struct FilterTransform {
    taps: [[f32; MAX_LANES]; 9],
    points: *mut f32,
    point_stride: usize,
}

impl SimdKernel for FilterTransform {
    type Args = Self;

    #[inline(always)]
    unsafe fn run<S: Simd>(Self { taps, points, point_stride }: &Self) {
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            let mut partial = [[S::splat(0.0); 3]; 6];
            for x in 0..3 {
                let column = [S::load(taps[x].as_ptr()), S::load(taps[3 + x].as_ptr()), S::load(taps[6 + x].as_ptr())];
                for (row, value) in partial.iter_mut().zip(transforms::filter(column)) {
                    row[x] = value;
                }
            }
            for (y, &row) in partial.iter().enumerate() {
                for (x, value) in transforms::filter(row).iter().enumerate() {
                    value.store(points.add((y * 6 + x) * point_stride));
                }
            }
        }
    }
}
