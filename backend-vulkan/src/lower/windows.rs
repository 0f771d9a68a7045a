//! Convolution and pooling. Images are `[batch, height, width, channels]`, with any strides.

use cubecl::prelude::ComptimeOption;
use ferrule_runtime::graph::DType;
use ferrule_runtime::tensor_core::Layout;

use super::products::{Product, widest_load};
use super::tiling::Cut;
use super::{Lowering, common_width};
use crate::access::{CHUNK, Divisor, Fusion, Memory, View};
use crate::error::Result;
use crate::kernels::cooperative::halo::Halo;
use crate::kernels::product::Patches;
use crate::kernels::window::{Channelwise, Slide, Window};
use crate::shader::Launch;

/// A window along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Geometry {
    pub(crate) taps: usize,
    pub(crate) step: usize,
    pub(crate) dilation: usize,
    pub(crate) padding: usize,
}

/// The order in which kernels read `[filters, channels, height, width]` weights: as
/// `[groups, height, width, channels, filters of a group]`, except that depthwise filters all form one group.
pub(crate) fn filter_order(weights: &Layout, dtype: DType, groups: usize) -> Layout {
    let axes: Vec<_> = weights.axes().collect();
    let (filters, stride) = axes[0];
    let groups = if is_depthwise(dtype, axes[1].0, filters, groups) { 1 } else { groups };
    let each = filters / groups;
    Layout::new([(groups, stride * each as isize), axes[2], axes[3], axes[1], (each, stride)], weights.offset())
}

fn is_depthwise(dtype: DType, group_channels: usize, filters: usize, groups: usize) -> bool {
    dtype.is_float() && group_channels == 1 && filters == groups
}

/// `positions` are those down and across.
pub(super) fn window(image: &View, [y, x]: [Geometry; 2], positions: [usize; 2]) -> Window {
    let slide = |axis: usize, geometry: Geometry| Slide {
        size: image.shape()[axis],
        stride: image.layout.strides()[axis] as usize,
        positions: Divisor::new(positions[axis - 1]),
        step: geometry.step,
        dilation: geometry.dilation,
        padding: geometry.padding,
    };
    let image_stride = image.layout.strides()[0] as usize;
    Window { y: slide(1, y), x: slide(2, x), columns: Divisor::new(x.taps), image_stride }
}

impl Lowering<'_> {
    /// Copies weights that are known only at run time into their [`filter_order`].
    pub(crate) fn pack_filters(&mut self, weights: &View, groups: usize) -> Result<View> {
        let source = weights.with(filter_order(&weights.layout, weights.dtype, groups));
        let packed = self.temporary(weights.dtype, source.shape())?;
        self.map(Fusion::load(&source).stored_in(&packed));
        Ok(packed)
    }

    /// `filters` is dense in its [`filter_order`], and may have padding at the end of its last axis.
    pub(crate) fn conv(
        &mut self,
        [image, filters]: [&View; 2],
        geometry: [Geometry; 2],
        groups: usize,
        output: &Fusion,
    ) -> Result<()> {
        let channels = image.shape()[3] / groups;
        let columns = output.shape()[3] / groups;
        if is_depthwise(image.dtype, channels, output.shape()[3], groups) {
            self.run_prologue();
            self.channelwise(image, geometry, Some(filters), false, output);
            return Ok(());
        }
        let depth = geometry[0].taps * geometry[1].taps * channels;
        let right = filters.with(Layout::dense(&[groups, depth, filters.shape()[4]]));

        let mut pixels = [Layout::new(image.layout.axes().take(3), 0)];
        Layout::coalesce(&mut pixels);
        let point = Geometry { taps: 1, step: 1, dilation: 1, padding: 0 };
        let pointwise =
            geometry == [point; 2] && image.shape()[..3] == output.shape()[..3] && pixels[0].strides().len() <= 1;
        let rows = (output.shape()[..3].iter().product(), pixels[0].strides().last().copied().unwrap_or(0));
        let stride = image.layout.strides()[3];
        let axes = [(groups, stride * channels as isize), rows, (depth, stride)];
        let mut product =
            Product::new(&image.with(Layout::new(axes, image.layout.offset())), &right, columns, output.produced());
        product.interleaved = true;
        if !pointwise {
            let width = widest_load(image, channels);
            (product.left.memory, product.problem.widths[0]) = (Memory::reading(image, width), width);
            product.patches = Some(Patches {
                window: window(image, geometry, [output.shape()[1], output.shape()[2]]),
                channels: Divisor::new(channels),
            });
        }
        let taps = geometry.map(|axis| axis.taps);
        let on_units = self.units_for(&[image, filters]).is_some();
        let is_dense = geometry.iter().all(|axis| (axis.step, axis.dilation) == (1, 1));
        if is_dense && taps != [1, 1] && (product.problem.widths, product.sums) == ([CHUNK; 2], DType::F32) {
            product.frames = self.frames(taps, channels, [output.shape()[1], output.shape()[2]]);
        }
        if is_dense
            && (taps, groups) == ([3, 3], 1)
            && !on_units
            && !self.needs_plain_sums
            && [image.dtype, filters.dtype] == [DType::F32; 2]
            && let Some(round) = self.winograd_round(product.problem, output)
        {
            return self.winograd([image, filters], geometry, round, output);
        }
        self.product(product, on_units, output)
    }

    /// The ways to cut images of some `size` into rectangles, for a window that moves by one pixel.
    fn frames(&self, taps: [usize; 2], channels: usize, size: [usize; 2]) -> Vec<Cut> {
        let tiles = self.context.halo_tiles.iter().filter(|tile| channels > 0 && channels.is_multiple_of(tile.depth()));
        let halos = tiles.map(|&tile| Halo { tile, taps }).filter(|halo| halo.fits(self.limits));
        halos.map(|halo| Cut::Pixels(halo, size)).collect()
    }

    pub(crate) fn pool(&mut self, image: &View, geometry: [Geometry; 2], max: bool, output: &Fusion) {
        self.channelwise(image, geometry, None, max, output);
    }

    fn channelwise(
        &mut self,
        image: &View,
        geometry: [Geometry; 2],
        weights: Option<&View>,
        max: bool,
        output: &Fusion,
    ) {
        let channels = image.shape()[3];
        let elements = output.elements();
        let width = if image.has_vectors_along(3) { common_width(channels, &[output]) } else { 1 };
        let taps = geometry[0].taps * geometry[1].taps;
        let kernel = Channelwise {
            image: Memory::reading(image, width),
            offset: image.layout.offset(),
            channel_stride: image.layout.strides()[3] as usize,
            window: window(image, geometry, [output.shape()[1], output.shape()[2]]),
            taps,
            weights: weights.map_or(ComptimeOption::None, |view| ComptimeOption::Some(Memory::reading(view, width))),
            weight_stride: weights.map_or(0, |view| view.shape()[4]),
            channels: Divisor::new(channels),
            elements,
            output: output.build(width),
            max,
            burst: [9, 7, 5, 4, 3].into_iter().find(|&burst| taps.is_multiple_of(burst)).unwrap_or(1),
        };
        self.launches.push(Launch::over(kernel, elements / width));
    }
}
