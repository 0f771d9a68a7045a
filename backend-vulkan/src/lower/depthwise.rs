//! Depthwise convolution and pooling.

use cubecl::prelude::ComptimeOption;

use super::convolution::{WindowGeometry, window};
use super::{Lowering, common_width};
use crate::access::{Divisor, Fusion, Memory, View};
use crate::kernels::depthwise::Depthwise;
use crate::kernels::depthwise_rows::DepthwiseRows;
use crate::shader::Launch;

/// The most pixels of a row that a thread holds.
const MAX_ROW_PIXELS: usize = 16;
/// The threads that a core needs to hide the latency of their loads.
const THREADS_PER_CORE: usize = 256;

impl Lowering<'_> {
    pub(crate) fn pool(&mut self, image: &View, geometry: &[WindowGeometry], max: bool, output: &Fusion) {
        self.pixelwise(image, geometry, None, max, output);
    }

    pub(super) fn depthwise(&mut self, image: &View, geometry: &[WindowGeometry], weights: &View, output: &Fusion) {
        let (&[y, x], &[images, height, width, channels]) = (geometry, output.shape()) else {
            return self.pixelwise(image, geometry, Some(weights), false, output);
        };
        let threads = |run: usize| images * height * width.div_ceil(run) * channels / 4;
        let suits = |&run: &usize| {
            let fills_device = threads(run) >= THREADS_PER_CORE * self.limits.cores;
            let has_registers = run <= 2 || !self.limits.is_lean();
            (run == 1 || (fills_device && has_registers && run <= width))
                && (run - 1) * x.step + x.taps <= MAX_ROW_PIXELS
        };
        let has_vectors = image.has_vectors_along(3) && common_width(channels, &[output]) == 4;
        let Some(run) = [4, 2, 1].into_iter().find(suits).filter(|_| has_vectors && x.dilation == 1) else {
            return self.pixelwise(image, geometry, Some(weights), false, output);
        };
        let kernel = DepthwiseRows {
            image: Memory::reading(image, 4),
            offset: image.layout.offset(),
            window: window(image, &[y, WindowGeometry { step: run * x.step, ..x }], &[height, width.div_ceil(run)]),
            weights: Memory::reading(weights, 4),
            weight_stride: weights.shape()[4],
            vectors: Divisor::new(channels / 4),
            width,
            threads: threads(run),
            output: output.build(4),
            taps: (y.taps, x.taps),
            step: x.step,
            run,
        };
        self.launches.push(Launch::over(kernel, threads(run)));
    }

    /// A thread for each vector of the output.
    fn pixelwise(
        &mut self,
        image: &View,
        geometry: &[WindowGeometry],
        weights: Option<&View>,
        max: bool,
        output: &Fusion,
    ) {
        let last = image.shape().len() - 1;
        let channels = image.shape()[last];
        let elements = output.elements();
        let width = if image.has_vectors_along(last) { common_width(channels, &[output]) } else { 1 };
        let taps: usize = geometry.iter().map(|axis| axis.taps).product();
        let kernel = Depthwise {
            image: Memory::reading(image, width),
            offset: image.layout.offset(),
            channel_stride: image.layout.strides()[last] as usize,
            window: window(image, geometry, &output.shape()[1..last]),
            taps,
            weights: weights.map_or(ComptimeOption::None, |view| ComptimeOption::Some(Memory::reading(view, width))),
            weight_stride: weights.map_or(0, |view| view.shape()[last + 1]),
            channels: Divisor::new(channels),
            elements,
            output: output.build(width),
            max,
            loads_in_flight: [9, 7, 5, 4, 3].into_iter().find(|&count| taps.is_multiple_of(count)).unwrap_or(1),
        };
        self.launches.push(Launch::over(kernel, elements / width));
    }
}
