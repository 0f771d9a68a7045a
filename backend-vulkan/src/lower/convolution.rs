//! Convolution. Images are `[batch, height, width, channels]`, with any strides, and volumes have a depth before the height.

use cubecl::prelude::ComptimeOption;
use ferrule_runtime::graph::DType;
use ferrule_runtime::tensor_core::Layout;

use super::Lowering;
use super::matmul::{BatchedGemm, widest_load};
use super::tiling::TileConfig;
use crate::access::{Divisor, Fusion, Memory, View};
use crate::driver::Fragment;
use crate::error::Result;
use crate::kernels::coopmat::conv_tile::ConvTile;
use crate::kernels::gemm_args::Im2col;
use crate::kernels::window::{Window, WindowAxis, WindowDepth};

/// A window along one axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct WindowGeometry {
    pub(crate) taps: usize,
    pub(crate) step: usize,
    pub(crate) dilation: usize,
    pub(crate) padding: usize,
}

/// The order in which kernels read `[out_channels, channels, window…]` weights: as
/// `[groups, window…, channels, out_channels of a group]`, except that depthwise weights all form one group.
pub(crate) fn weight_order(weights: &Layout, dtype: DType, groups: usize) -> Layout {
    let axes: Vec<_> = weights.axes().collect();
    let (out_channels, stride) = axes[0];
    let groups = if is_depthwise(dtype, axes[1].0, out_channels, groups) { 1 } else { groups };
    let each = out_channels / groups;
    Layout::new(
        [&[(groups, stride * each as isize)], &axes[2..], &[axes[1], (each, stride)]].concat(),
        weights.offset(),
    )
}

fn is_depthwise(dtype: DType, group_channels: usize, out_channels: usize, groups: usize) -> bool {
    dtype.is_float() && group_channels == 1 && out_channels == groups
}

/// `positions` are the numbers of the window's positions along each axis.
pub(super) fn window(image: &View, geometry: &[WindowGeometry], positions: &[usize]) -> Window {
    let axis_of = |axis: usize| WindowAxis {
        size: image.shape()[axis + 1],
        stride: image.layout.strides()[axis + 1] as usize,
        positions: Divisor::new(positions[axis]),
        step: geometry[axis].step,
        dilation: geometry[axis].dilation,
        padding: geometry[axis].padding,
    };
    let y = geometry.len() - 2;
    let depth = match y {
        0 => ComptimeOption::None,
        _ => ComptimeOption::Some(WindowDepth { z: axis_of(0), rows: Divisor::new(geometry[y].taps) }),
    };
    let image_stride = image.layout.strides()[0] as usize;
    Window { y: axis_of(y), x: axis_of(y + 1), columns: Divisor::new(geometry[y + 1].taps), depth, image_stride }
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
        geometry: &[WindowGeometry],
        groups: usize,
        output: &Fusion,
    ) -> Result<()> {
        let last = image.shape().len() - 1;
        let channels = image.shape()[last] / groups;
        let columns = output.shape()[last] / groups;
        if is_depthwise(image.dtype, channels, output.shape()[last], groups) {
            self.run_prologue();
            self.depthwise(image, geometry, weights, output);
            return Ok(());
        }
        let k = geometry.iter().map(|axis| axis.taps).product::<usize>() * channels;
        let right = weights.with(Layout::dense(&[groups, k, weights.shape()[last + 1]]));

        let mut pixels = [Layout::new(image.layout.axes().take(last), 0)];
        Layout::coalesce(&mut pixels);
        let point = WindowGeometry { taps: 1, step: 1, dilation: 1, padding: 0 };
        let pointwise = geometry.iter().all(|axis| *axis == point)
            && image.shape()[..last] == output.shape()[..last]
            && pixels[0].strides().len() <= 1;
        let rows = (output.shape()[..last].iter().product(), pixels[0].strides().last().copied().unwrap_or(0));
        let stride = image.layout.strides()[last];
        let axes = [(groups, stride * channels as isize), rows, (k, stride)];
        let mut gemm =
            BatchedGemm::new(&image.with(Layout::new(axes, image.layout.offset())), &right, columns, output.produced());
        gemm.interleaved = true;
        if !pointwise {
            let width = widest_load(image, channels);
            gemm.left.memory = Memory::reading(image, width);
            gemm.problem.widths[0] = width;
            let window = window(image, geometry, &output.shape()[1..last]);
            gemm.im2col = Some(Im2col { window, channels: Divisor::new(channels) });
        }
        let fragment = self.coopmat_for(&[image, weights]);
        if let &[y, x] = geometry
            && geometry.iter().all(|axis| axis.step == 1 && axis.dilation == 1)
        {
            let taps = [y.taps, x.taps];
            if let Some(fragment) = fragment.filter(|_| taps != [1, 1]) {
                gemm.pixel_tiles = self.pixel_tiles(fragment, taps, channels, [output.shape()[1], output.shape()[2]]);
            }
            if taps == [3, 3]
                && groups == 1
                && fragment.is_none()
                && !self.forbids_winograd
                && [image.dtype, weights.dtype] == [DType::F32; 2]
                && let Some(round) = self.winograd_round(gemm.problem, output)
            {
                return self.winograd([image, weights], [y, x], round, output);
            }
        }
        self.gemm(gemm, fragment, output)
    }

    /// The tiles of the direct convolution that fit, for output images of this `size`.
    fn pixel_tiles(&self, fragment: Fragment, taps: [usize; 2], channels: usize, size: [usize; 2]) -> Vec<TileConfig> {
        let tiles = self.context.conv_tiles.iter().filter(|tile| channels > 0 && channels.is_multiple_of(tile.k()));
        let convs =
            tiles.map(|tile| ConvTile { tile: tile.with(fragment), taps }).filter(|conv| conv.fits(self.limits));
        convs.map(|conv| TileConfig::DirectConv(conv, size)).collect()
    }
}
