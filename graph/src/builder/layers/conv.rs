//! Layers that slide a window: convolution and pooling.

use crate::error::ensure;
use crate::{DType, Op, PoolOp, Result, Size, Type, Var, Window, limits};

impl Var<'_> {
    /// Convolves `[batch, channels, spatial…]` with `[out_channels, channels / groups, window…]`, with one of
    /// `windows` for each spatial axis. Add a bias of shape `[out_channels, 1, …]` afterwards: it fuses.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let image = g.constant(Tensor::new([1, 1, 2, 3], vec![1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0])?);
    /// let weights = g.full(DType::F32, [1, 1, 2, 2], 1)?;
    /// let y = image.conv(weights, &[Window::new(2), Window::new(2)], 1)?;
    /// assert_eq!(y.fix_value()?, Tensor::new([1, 1, 1, 2], vec![12.0f32, 16.0])?);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias("conv1d", "conv2d", "convolution"))]
    pub fn conv(self, weights: Self, windows: &[Window], groups: usize) -> Result<Self> {
        self.conv_as(weights, windows, groups, self.dtype())
    }

    pub(crate) fn conv_as(self, weights: Self, windows: &[Window], groups: usize, result: DType) -> Result<Self> {
        let g = self.builder;
        let dtype = self.dtype();
        let x = self.display_shape();
        let w = weights.display_shape();
        ensure!(dtype == weights.dtype() && dtype != DType::Bool, "cannot convolve {dtype} with {}", weights.dtype());
        ensure!(x.rank() == w.rank(), "cannot convolve {x} with weights {w}: their ranks differ");
        let spatial = self.window_outputs(windows)?;
        let out_channels = weights.size(0)?;
        ensure!(
            groups > 0 && g.assume_equal(self.size(1)?, weights.size(1)? * groups),
            "cannot convolve {x} with weights {w}: {} channels ≠ {groups} × {}",
            x[1],
            w[1],
        );
        ensure!(
            g.assume_equal(&out_channels / groups * groups, &out_channels),
            "{} output channels are not {groups} equal groups",
            w[0]
        );
        let taps = weights.shape().into_iter().skip(2);
        let sizes: Vec<usize> = windows.iter().map(|window| window.size).collect();
        ensure!(taps.zip(&sizes).all(|(a, b)| g.assume_equal(a, b)), "weights {w} do not fit a window of {sizes:?}");

        if let [window] = windows {
            let windows = [Window::new(1), window.clone()];
            return self.unsqueeze(2)?.conv_as(weights.unsqueeze(2)?, &windows, groups, result)?.squeeze(&[2]);
        }
        let shape = [vec![self.size(0)?, out_channels], spatial].concat();
        g.push(Op::Conv { windows: windows.into(), groups }, &[self, weights], Type::new(result, shape))
    }

    /// Reduces each window of `[batch, channels, spatial…]`, ignoring the padding.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let x = g.constant(Tensor::new([1, 1, 4], vec![1.0f32, 3.0, 9.0, 5.0])?);
    /// assert_eq!(x.pool(PoolOp::Max, &[Window::new(2).strided(2)])?.fix_value()?.to_vec::<f32>()?, [3.0, 9.0]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias = "max_pool")]
    pub fn pool(self, op: PoolOp, windows: &[Window]) -> Result<Self> {
        ensure!(self.dtype() != DType::Bool, "cannot pool bool");
        let spatial = self.window_outputs(windows)?;
        if let [window] = windows {
            return self.unsqueeze(2)?.pool(op, &[Window::new(1), window.clone()])?.squeeze(&[2]);
        }
        let shape = [&self.shape()[..2], &spatial].concat();
        self.builder.push(Op::Pool { op, windows: windows.into() }, &[self], Type::new(self.dtype(), shape))
    }

    /// The number of windows along each spatial axis.
    fn window_outputs(self, windows: &[Window]) -> Result<Vec<Size>> {
        let g = self.builder;
        let fits = !windows.is_empty() && self.rank() == windows.len() + 2;
        ensure!(fits, "{} is not a batch, channels and {} spatial axes", self.display_shape(), windows.len());
        let outputs = |(window, size): (&Window, Size)| {
            let positive = [window.size, window.stride, window.dilation].iter().all(|n| (1..1 << 31).contains(n));
            let sound = positive && g.assume_at_most(0, &window.before) && g.assume_at_most(0, &window.after);
            ensure!(sound, "the window {window} is not valid");
            let fits = g.assume_at_most(window.extent(), &size + &window.before + &window.after);
            ensure!(fits, "the window {window} is larger than its axis of {}", self.display_shape());
            Ok(window.outputs(&size))
        };
        limits::check_padded(&self.shape(), windows)?;
        windows.iter().zip(self.shape().into_iter().skip(2)).map(outputs).collect()
    }
}
