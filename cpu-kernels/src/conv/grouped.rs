//! Convolutions whose groups have a few channels each, as many in as out. They would leave most lanes of a GEMM empty.
//!
//! A vector holds whole groups, so such a layer is one [depthwise](super::depthwise) pass for each channel of a group.
//! Before each pass the sums are rotated by one lane within their groups, so that each meets every input channel once,
//! and then lies in its own lane again. All passes over one line of a window follow each other, so that its inputs stay
//! in the L1 cache. The weights are packed to match.

use ferrule_tensor_core::Layout;

use crate::engine::Engine;
use crate::memory::Address;
use crate::simd::{MAX_LANES, SimdLevel};

/// Whether the depthwise kernels take groups of so many output and input channels.
pub(super) fn fits_vectors(out_channels: usize, channels: usize, level: SimdLevel) -> bool {
    out_channels == channels && level.lanes().is_multiple_of(channels)
}

/// For each lane, the next one in its group of `size`.
pub(super) fn rotation(size: usize) -> [u32; MAX_LANES] {
    std::array::from_fn(|lane| (lane - lane % size + (lane + 1) % size) as u32)
}

/// For each pass and each tap, a row of channels that is padded to whole vectors.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct RotatedWeights {
    /// Of `f32`, by output channels, input channels of a group, height and width.
    layout: Layout,
    padded_channels: usize,
}

impl RotatedWeights {
    pub(super) fn new(layout: &Layout, level: SimdLevel) -> Self {
        Self {
            layout: Layout::new(layout.axes(), 0),
            padded_channels: layout.shape()[0].next_multiple_of(level.lanes()),
        }
    }

    pub(super) fn floats(&self) -> usize {
        self.layout.shape()[1..].iter().product::<usize>() * self.padded_channels
    }

    /// # Safety
    /// As for [`ConvPacking::pack`](super::ConvPacking::pack).
    pub(super) unsafe fn pack(&self, engine: &Engine, from: Address, to: Address) {
        let shape = self.layout.shape();
        let strides = self.layout.strides();
        let size = shape[1];
        let taps = shape[2] * shape[3];
        engine.split(size * taps, self.padded_channels, |rows, _| {
            for row in rows {
                let pass = row / taps;
                let tap = row % taps;
                // SAFETY: the row lies in the caller's destination, and no other task has it.
                let packed =
                    unsafe { std::slice::from_raw_parts_mut(to.at(row * self.padded_channels), self.padded_channels) };
                packed.fill(0.0);
                for (lane, weight) in packed[..shape[0]].iter_mut().enumerate() {
                    // The size of a group is a power of two.
                    let channel = lane & (size - 1);
                    let out_channel = lane - channel + ((channel + pass + 1) & (size - 1));
                    let index = [out_channel, channel, tap / shape[3], tap % shape[3]];
                    let position = index.into_iter().zip(strides).map(|(index, stride)| index as isize * stride).sum();
                    // SAFETY: it is an element of the caller's weights.
                    *weight = unsafe { from.at::<f32>(0).offset(position).read_unaligned() };
                }
            }
        });
    }
}
