//! 3 × 3 convolutions in `f32` as [Winograd's transforms](crate::kernels::winograd) and GEMMs.
//!
//! The transformed values take 2¼ times the memory, so tiles pass through in as many rounds as the workspace limit
//! needs. Weights are transformed in each run, so that the model holds only one copy.

use ferrule_runtime::graph::DType;
use ferrule_runtime::tensor_core::Layout;

use super::convolution::window;
use super::cost::{pass_cycles, streaming_cycles};
use super::tiling::{GemmProblem, TileConfig};
use super::{Lowering, WindowGeometry};
use crate::access::{Divisor, Fusion, Memory, View, check_size};
use crate::error::Result;
use crate::kernels::winograd::{
    FilterTransform, FlagTiles, InputPatches, InputTransform, OutputTransform, PATCH, PIXEL_GROUP, POINTS, PixelAbsMax,
    Planes, SIDE,
};
use crate::shader::Launch;

/// Winograd is a little less accurate, so it must be estimated to take at most this share of the implicit GEMM's time.
const MAX_TIME_RATIO: f64 = 0.9;

/// The number of images of `output`, and the tiles down and across each.
fn tiles(output: &Fusion) -> [usize; 3] {
    [output.shape()[0], output.shape()[1].div_ceil(SIDE), output.shape()[2].div_ceil(SIDE)]
}

impl Lowering<'_> {
    /// The tiles in one round, if Winograd is quicker than the implicit GEMM `direct`.
    pub(super) fn winograd_round(&mut self, direct: GemmProblem, output: &Fusion) -> Option<usize> {
        let channels = direct.k / 9;
        let out_channels = direct.columns;
        let all = tiles(output).iter().product::<usize>();
        let tile_configs: Vec<_> = self.context.tiles.iter().copied().map(TileConfig::Simt).collect();
        let allowed = MAX_TIME_RATIO * direct.min_cycles(&tile_configs, self.limits);
        let round_within = |workspace_limit: usize| {
            let elements = (workspace_limit / size_of::<f32>()).min(i32::MAX as usize) / POINTS;
            let max_tiles = elements.checked_sub(channels * out_channels)? / (channels + out_channels);
            if max_tiles <= 1 {
                return None;
            }
            let rounds = all.div_ceil(max_tiles);
            let rows = all.div_ceil(rounds);
            let gemm = GemmProblem {
                batches: POINTS,
                rows,
                columns: out_channels,
                k: channels,
                widths: [4, 4],
                prologue: None,
            };
            let multiplying = gemm
                .min_cycles(&tile_configs, self.limits)
                .max(streaming_cycles(POINTS * rows * (channels + out_channels), self.limits));
            let passes =
                [channels, out_channels].map(|count| pass_cycles((POINTS + SIDE * SIDE) * rows * count, self.limits));
            let once = pass_cycles((POINTS + 9) * channels * out_channels, self.limits);
            (once + rounds as f64 * (passes[0] + multiplying + passes[1]) < allowed).then_some(rows)
        };
        if !channels.is_multiple_of(4)
            || !out_channels.is_multiple_of(4)
            || channels == 0
            || check_size(channels * out_channels).is_err()
        {
            return None;
        }
        round_within(usize::MAX)?;
        self.valid_limits = Some(self.workspace_limit..=self.workspace_limit);
        let flag_bytes = all * (SIDE * SIDE + 1) * size_of::<u32>();
        round_within(self.workspace_limit.saturating_sub(self.temporaries.iter().sum::<usize>() + flag_bytes))
    }

    /// `weights` is dense, `[1, 3, 3, channels, out_channels]`.
    pub(super) fn winograd(
        &mut self,
        [image, weights]: [&View; 2],
        geometry: [WindowGeometry; 2],
        round: usize,
        output: &Fusion,
    ) -> Result<()> {
        self.run_prologue();
        let [images, down, across] = tiles(output);
        let channels = image.shape()[3];
        let out_channels = output.shape()[3];
        let transformed_weights = self.temporary(DType::F32, &[POINTS, channels, out_channels])?;
        let patches = self.temporary(DType::F32, &[POINTS, round, channels])?;
        let results = self.temporary(DType::F32, &[POINTS, round, out_channels])?;
        let planes = |view: &View, open: fn(&View, usize) -> Memory| Planes {
            memory: open(view, 1),
            len: view.elements() / POINTS,
        };
        let taps = Planes { memory: Memory::reading(weights, 1), len: channels * out_channels };
        self.launches.push(Launch::over(
            FilterTransform { taps, points: planes(&transformed_weights, Memory::writing) },
            channels * out_channels,
        ));

        let flags = self.flag_tiles(image, geometry, output)?;
        for first in (0..images * down * across).step_by(round) {
            let rows = round.min(images * down * across - first);
            let patches = patches.with(Layout::dense(&[POINTS, rows, channels]));
            let results = results.with(Layout::dense(&[POINTS, rows, out_channels]));
            let before = InputTransform {
                patches: patches_of(image, geometry, output),
                first,
                channels: Divisor::new(channels),
                points: planes(&patches, Memory::writing),
            };
            self.launches.push(Launch::over(before, rows * channels));
            self.matmul(&patches, &transformed_weights, &Fusion::store(&results))?;
            let after = OutputTransform {
                points: planes(&results, Memory::reading),
                first,
                out_channels: Divisor::new(out_channels),
                down: Divisor::new(down),
                across: Divisor::new(across),
                height: output.shape()[1],
                width: output.shape()[2],
                output: output.build(1),
                flags: Memory::reading(&flags, 1),
                patches: patches_of(image, geometry, output),
                weights: Memory::reading(weights, 1),
                channels,
            };
            self.launches.push(Launch::over(after, rows * out_channels));
        }
        Ok(())
    }

    /// Flags the tiles that must be convolved directly.
    fn flag_tiles(&mut self, image: &View, geometry: [WindowGeometry; 2], output: &Fusion) -> Result<View> {
        let shape = image.shape();
        let tiles = tiles(output).iter().product::<usize>();
        let magnitudes = self.temporary(DType::U32, &[shape[0], shape[1], shape[2], 1])?;
        let flags = self.temporary(DType::U32, &[tiles])?;
        let input = Fusion::load(image);
        let pixels = magnitudes.elements();
        let abs_max = PixelAbsMax {
            image: input.build(input.widest()),
            pixels,
            channels: shape[3],
            magnitudes: Memory::writing(&magnitudes, 1),
        };
        self.launches.push(Launch::over(abs_max, pixels * PIXEL_GROUP.size));
        let flag = FlagTiles {
            magnitudes: patches_of(&magnitudes, geometry, output),
            tiles,
            height: output.shape()[1],
            width: output.shape()[2],
            flags: Memory::writing(&flags, 1),
        };
        self.launches.push(Launch::over(flag, tiles));
        Ok(flags)
    }
}

fn patches_of(image: &View, geometry: [WindowGeometry; 2], output: &Fusion) -> InputPatches {
    let [_, down, across] = tiles(output);
    InputPatches {
        image: Memory::reading(image, 1),
        offset: image.layout.offset(),
        channel_stride: image.layout.strides()[3] as usize,
        window: window(
            image,
            &geometry.map(|axis| WindowGeometry { taps: PATCH, step: SIDE, ..axis }),
            &[down, across],
        ),
    }
}
