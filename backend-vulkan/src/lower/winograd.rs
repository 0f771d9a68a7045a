//! Convolutions of 3 × 3 in `f32` as Winograd's transforms and products.
//!
//! The transformed values take 2¼ times the memory, so tiles pass through in as many rounds as the room for temporaries
//! needs. Filters are transformed in each run, and so are stored only once.

use ferrule_runtime::graph::DType;
use ferrule_runtime::tensor_core::Layout;

use super::estimate::{pass_cycles, streaming_cycles};
use super::tiling::{Cut, Problem};
use super::windows::window;
use super::{Geometry, Lowering};
use crate::access::{Divisor, Fusion, Memory, View, check_size};
use crate::error::Result;
use crate::kernels::winograd::{
    JudgeTiles, MeasurePixels, PATCH, PIXEL_TEAM, POINTS, Patches, Planes, SIDE, TransformFilters, TransformPatches,
    TransformResults,
};
use crate::shader::Launch;

/// It must be estimated to take at most this share of the direct product's time, as it is a little less accurate.
const WORTHWHILE: f64 = 0.9;

/// The tiles down and across each of the images of `output`.
fn tiles(output: &Fusion) -> [usize; 3] {
    [output.shape()[0], output.shape()[1].div_ceil(SIDE), output.shape()[2].div_ceil(SIDE)]
}

impl Lowering<'_> {
    /// The tiles of one round, if that way is quicker than the `direct` product.
    pub(super) fn winograd_round(&mut self, direct: Problem, output: &Fusion) -> Option<usize> {
        let channels = direct.depth / 9;
        let filters = direct.columns;
        let all = tiles(output).iter().product::<usize>();
        let cuts: Vec<_> = self.context.tiles.iter().copied().map(Cut::Lanes).collect();
        let allowed = WORTHWHILE * direct.least_cycles(&cuts, self.limits);
        let round_within = |room: usize| {
            let elements = (room / size_of::<f32>()).min(i32::MAX as usize) / POINTS;
            let most = elements.checked_sub(channels * filters)? / (channels + filters);
            let rounds = all.div_ceil(Some(most).filter(|&most| most > 1)?);
            let rows = all.div_ceil(rounds);
            let product =
                Problem { batches: POINTS, rows, columns: filters, depth: channels, widths: [4, 4], prologue: None };
            let multiplying = product
                .least_cycles(&cuts, self.limits)
                .max(streaming_cycles(POINTS * rows * (channels + filters), self.limits));
            let passes =
                [channels, filters].map(|count| pass_cycles((POINTS + SIDE * SIDE) * rows * count, self.limits));
            let once = pass_cycles((POINTS + 9) * channels * filters, self.limits);
            (once + rounds as f64 * (passes[0] + multiplying + passes[1]) < allowed).then_some(rows)
        };
        if !channels.is_multiple_of(4)
            || !filters.is_multiple_of(4)
            || channels == 0
            || check_size(channels * filters).is_err()
        {
            return None;
        }
        round_within(usize::MAX)?;
        self.rooms = Some(self.room..=self.room);
        let for_verdicts = all * (SIDE * SIDE + 1) * size_of::<u32>();
        round_within(self.room.saturating_sub(self.temporaries.iter().sum::<usize>() + for_verdicts))
    }

    /// `filters` is dense, `[1, 3, 3, channels, filters]`.
    pub(super) fn winograd(
        &mut self,
        [image, filters]: [&View; 2],
        geometry: [Geometry; 2],
        round: usize,
        output: &Fusion,
    ) -> Result<()> {
        self.run_prologue();
        let [images, down, across] = tiles(output);
        let channels = image.shape()[3];
        let count = output.shape()[3];
        let weights = self.temporary(DType::F32, &[POINTS, channels, count])?;
        let patches = self.temporary(DType::F32, &[POINTS, round, channels])?;
        let results = self.temporary(DType::F32, &[POINTS, round, count])?;
        let planes = |view: &View, open: fn(&View, usize) -> Memory| Planes {
            memory: open(view, 1),
            len: view.elements() / POINTS,
        };
        let taps = Planes { memory: Memory::reading(filters, 1), len: channels * count };
        self.launches
            .push(Launch::over(TransformFilters { taps, points: planes(&weights, Memory::writing) }, channels * count));

        let verdicts = self.judge_tiles(image, geometry, output)?;
        for first in (0..images * down * across).step_by(round) {
            let rows = round.min(images * down * across - first);
            let [patches, results] =
                [&patches, &results].map(|all| all.with(Layout::dense(&[POINTS, rows, all.shape()[2]])));
            let before = TransformPatches {
                patches: patches_of(image, geometry, output),
                first,
                channels: Divisor::new(channels),
                points: planes(&patches, Memory::writing),
            };
            self.launches.push(Launch::over(before, rows * channels));
            self.matmul(&patches, &weights, &Fusion::store(&results))?;
            let after = TransformResults {
                points: planes(&results, Memory::reading),
                first,
                filters: Divisor::new(count),
                down: Divisor::new(down),
                across: Divisor::new(across),
                height: output.shape()[1],
                width: output.shape()[2],
                output: output.build(1),
                verdicts: Memory::reading(&verdicts, 1),
                patches: patches_of(image, geometry, output),
                weights: Memory::reading(filters, 1),
                channels,
            };
            self.launches.push(Launch::over(after, rows * count));
        }
        Ok(())
    }

    /// Finds the uneven tiles.
    fn judge_tiles(&mut self, image: &View, geometry: [Geometry; 2], output: &Fusion) -> Result<View> {
        let shape = image.shape();
        let tiles = tiles(output).iter().product::<usize>();
        let magnitudes = self.temporary(DType::U32, &[shape[0], shape[1], shape[2], 1])?;
        let verdicts = self.temporary(DType::U32, &[tiles])?;
        let input = Fusion::load(image);
        let pixels = magnitudes.elements();
        let measure = MeasurePixels {
            image: input.build(input.widest()),
            pixels,
            channels: shape[3],
            magnitudes: Memory::writing(&magnitudes, 1),
        };
        self.launches.push(Launch::over(measure, pixels * PIXEL_TEAM.size));
        let judge = JudgeTiles {
            magnitudes: patches_of(&magnitudes, geometry, output),
            tiles,
            height: output.shape()[1],
            width: output.shape()[2],
            verdicts: Memory::writing(&verdicts, 1),
        };
        self.launches.push(Launch::over(judge, tiles));
        Ok(verdicts)
    }
}

fn patches_of(image: &View, geometry: [Geometry; 2], output: &Fusion) -> Patches {
    let [_, down, across] = tiles(output);
    Patches {
        image: Memory::reading(image, 1),
        offset: image.layout.offset(),
        channel_stride: image.layout.strides()[3] as usize,
        window: window(image, geometry.map(|axis| Geometry { taps: PATCH, step: SIDE, ..axis }), [down, across]),
    }
}
