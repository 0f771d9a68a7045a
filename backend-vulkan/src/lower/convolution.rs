//! Convolution and pooling. Images are `[batch, height, width, channels]`, with any strides.

use cubecl::prelude::ComptimeOption;
use ferrule_runtime::graph::DType;
use ferrule_runtime::tensor_core::Layout;

use super::matmul::{BatchedGemm, widest_load};
use super::tiling::TileConfig;
use super::{Lowering, common_width};
use crate::access::{CHUNK, Divisor, Fusion, Memory, View};
use crate::error::Result;
use crate::kernels::coopmat::conv_tile::ConvTile;
use crate::kernels::depthwise::Depthwise;
use crate::kernels::gemm_args::Im2col;
use crate::kernels::window::{Window, WindowAxis};
use crate::shader::Launch;

/// A window along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WindowGeometry {
    pub(crate) taps: usize,
    pub(crate) step: usize,
    pub(crate) dilation: usize,
    pub(crate) padding: usize,
}

/// The order in which kernels read `[out_channels, channels, height, width]` weights: as
/// `[groups, height, width, channels, out_channels of a group]`, except that depthwise weights all form one group.
pub(crate) fn weight_order(weights: &Layout, dtype: DType, groups: usize) -> Layout {
    let axes: Vec<_> = weights.axes().collect();
    let (out_channels, stride) = axes[0];
    let groups = if is_depthwise(dtype, axes[1].0, out_channels, groups) { 1 } else { groups };
    let each = out_channels / groups;
    Layout::new([(groups, stride * each as isize), axes[2], axes[3], axes[1], (each, stride)], weights.offset())
}

fn is_depthwise(dtype: DType, group_channels: usize, out_channels: usize, groups: usize) -> bool {
    dtype.is_float() && group_channels == 1 && out_channels == groups
}

/// `positions` are the numbers of the window's positions down and across.
pub(super) fn window(image: &View, [y, x]: [WindowGeometry; 2], positions: [usize; 2]) -> Window {
    let axis_of = |axis: usize, geometry: WindowGeometry| WindowAxis {
        size: image.shape()[axis],
        stride: image.layout.strides()[axis] as usize,
        positions: Divisor::new(positions[axis - 1]),
        step: geometry.step,
        dilation: geometry.dilation,
        padding: geometry.padding,
    };
    let image_stride = image.layout.strides()[0] as usize;
    Window { y: axis_of(1, y), x: axis_of(2, x), columns: Divisor::new(x.taps), image_stride }
}

impl Lowering<'_> {
    /// Copies weights that are known only at run time into their [`weight_order`].
    pub(crate) fn pack_conv_weights(&mut self, weights: &View, groups: usize) -> Result<View> {
        let source = weights.with(weight_order(&weights.layout, weights.dtype, groups));
        let packed = self.temporary(weights.dtype, source.shape())?;
        self.map(Fusion::load(&source).stored_in(&packed));
        Ok(packed)
    }

    /// `weights` is dense in its [`weight_order`], and may have padding at the end of its last axis.
    pub(crate) fn conv(
        &mut self,
        [image, weights]: [&View; 2],
        geometry: [WindowGeometry; 2],
        groups: usize,
        output: &Fusion,
    ) -> Result<()> {
        let channels = image.shape()[3] / groups;
        let columns = output.shape()[3] / groups;
        if is_depthwise(image.dtype, channels, output.shape()[3], groups) {
            self.run_prologue();
            self.depthwise(image, geometry, Some(weights), false, output);
            return Ok(());
        }
        let k = geometry[0].taps * geometry[1].taps * channels;
        let right = weights.with(Layout::dense(&[groups, k, weights.shape()[4]]));

        let mut pixels = [Layout::new(image.layout.axes().take(3), 0)];
        Layout::coalesce(&mut pixels);
        let point = WindowGeometry { taps: 1, step: 1, dilation: 1, padding: 0 };
        let pointwise =
            geometry == [point; 2] && image.shape()[..3] == output.shape()[..3] && pixels[0].strides().len() <= 1;
        let rows = (output.shape()[..3].iter().product(), pixels[0].strides().last().copied().unwrap_or(0));
        let stride = image.layout.strides()[3];
        let axes = [(groups, stride * channels as isize), rows, (k, stride)];
        let mut gemm =
            BatchedGemm::new(&image.with(Layout::new(axes, image.layout.offset())), &right, columns, output.produced());
        gemm.interleaved = true;
        if !pointwise {
            let width = widest_load(image, channels);
            gemm.left.memory = Memory::reading(image, width);
            gemm.problem.widths[0] = width;
            gemm.im2col = Some(Im2col {
                window: window(image, geometry, [output.shape()[1], output.shape()[2]]),
                channels: Divisor::new(channels),
            });
        }
        let taps = geometry.map(|axis| axis.taps);
        let use_coopmat = self.coopmat_for(&[image, weights]).is_some();
        let is_dense = geometry.iter().all(|axis| axis.step == 1 && axis.dilation == 1);
        if is_dense && taps != [1, 1] && gemm.problem.widths == [CHUNK; 2] && gemm.sums == DType::F32 {
            gemm.pixel_tiles = self.pixel_tiles(taps, channels, [output.shape()[1], output.shape()[2]]);
        }
        if is_dense
            && taps == [3, 3]
            && groups == 1
            && !use_coopmat
            && !self.forbids_winograd
            && [image.dtype, weights.dtype] == [DType::F32; 2]
            && let Some(round) = self.winograd_round(gemm.problem, output)
        {
            return self.winograd([image, weights], geometry, round, output);
        }
        self.gemm(gemm, use_coopmat, output)
    }

    /// The tiles of the direct convolution that fit, for output images of this `size`.
    fn pixel_tiles(&self, taps: [usize; 2], channels: usize, size: [usize; 2]) -> Vec<TileConfig> {
        let tiles = self.context.conv_tiles.iter().filter(|tile| channels > 0 && channels.is_multiple_of(tile.k()));
        let convs = tiles.map(|&tile| ConvTile { tile, taps }).filter(|conv| conv.fits(self.limits));
        convs.map(|conv| TileConfig::DirectConv(conv, size)).collect()
    }

    pub(crate) fn pool(&mut self, image: &View, geometry: [WindowGeometry; 2], max: bool, output: &Fusion) {
        self.depthwise(image, geometry, None, max, output);
    }

    fn depthwise(
        &mut self,
        image: &View,
        geometry: [WindowGeometry; 2],
        weights: Option<&View>,
        max: bool,
        output: &Fusion,
    ) {
        let channels = image.shape()[3];
        let elements = output.elements();
        let width = if image.has_vectors_along(3) { common_width(channels, &[output]) } else { 1 };
        let taps = geometry[0].taps * geometry[1].taps;
        let kernel = Depthwise {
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
            loads_in_flight: [9, 7, 5, 4, 3].into_iter().find(|&count| taps.is_multiple_of(count)).unwrap_or(1),
        };
        self.launches.push(Launch::over(kernel, elements / width));
    }
}
