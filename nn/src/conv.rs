//! Convolutions over `[batch, channels, spatial…]`, with any number of spatial axes.

use ferrule_graph::{Array, Result, Size, Var, Window};

use crate::scope::fixed_size;
use crate::{Init, Scope, ensure};

/// One number for all spatial axes, or an array with one for each.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PerAxis(Vec<usize>);

impl From<usize> for PerAxis {
    fn from(all: usize) -> Self {
        Self(vec![all])
    }
}

impl<const AXES: usize> From<[usize; AXES]> for PerAxis {
    fn from(each: [usize; AXES]) -> Self {
        Self(each.into())
    }
}

impl PerAxis {
    fn of(&self, axis: usize, axes: usize) -> Result<usize> {
        ensure!(self.0.len() == 1 || self.0.len() == axes, "{:?} does not fit {axes} spatial axes", self.0);
        Ok(self.0[axis % self.0.len()])
    }
}

/// The geometry of a convolution, with PyTorch's defaults: `Conv::new(3).stride(2).padding(1)`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Conv {
    kernel: PerAxis,
    stride: PerAxis,
    padding: PerAxis,
    dilation: PerAxis,
    output_padding: PerAxis,
    groups: usize,
}

impl Conv {
    /// A kernel of this size.
    pub fn new(kernel: impl Into<PerAxis>) -> Self {
        Self {
            kernel: kernel.into(),
            stride: 1.into(),
            padding: 0.into(),
            dilation: 1.into(),
            output_padding: 0.into(),
            groups: 1,
        }
    }

    /// The distance between windows.
    pub fn stride(self, stride: impl Into<PerAxis>) -> Self {
        Self { stride: stride.into(), ..self }
    }

    /// The zeros at both ends of an axis.
    pub fn padding(self, padding: impl Into<PerAxis>) -> Self {
        Self { padding: padding.into(), ..self }
    }

    /// The distance between taps.
    pub fn dilation(self, dilation: impl Into<PerAxis>) -> Self {
        Self { dilation: dilation.into(), ..self }
    }

    /// For a transposed convolution, the positions that are added at the end of an axis.
    pub fn output_padding(self, output_padding: impl Into<PerAxis>) -> Self {
        Self { output_padding: output_padding.into(), ..self }
    }

    /// The number of independent groups of channels.
    pub fn groups(self, groups: usize) -> Self {
        Self { groups, ..self }
    }

    /// The window of each of so many spatial axes, as for [`Array::pool`].
    pub fn windows(&self, axes: usize) -> Result<Vec<Window>> {
        let window = |axis: usize| {
            let padding = Size::from(self.padding.of(axis, axes)?);
            let window = Window::new(self.kernel.of(axis, axes)?).strided(self.stride.of(axis, axes)?);
            let after = &padding - self.output_padding.of(axis, axes)?;
            Ok(window.dilated(self.dilation.of(axis, axes)?).padded(padding, after))
        };
        (0..axes).map(window).collect()
    }

    fn apply<'g>(&self, x: Var<'g>, scope: &Scope<'g>, is_transposed: bool) -> Result<Var<'g>> {
        ensure!(x.rank() > 2, "{} is not a batch, channels and spatial axes", x.shape());
        ensure!(
            is_transposed || self.output_padding == 0.into(),
            "only a transposed convolution has an output padding"
        );
        let windows = self.windows(x.rank() - 2)?;
        let groups = self.groups;
        let inputs = fixed_size(x, 1)?;
        let divides = groups > 0 && inputs % groups == 0 && scope.features.is_none_or(|outputs| outputs % groups == 0);
        ensure!(divides, "the channels are not {groups} equal groups");
        let mut shape = if is_transposed {
            vec![Some(inputs), scope.features.map(|outputs| outputs / groups)]
        } else {
            vec![scope.features, Some(inputs / groups)]
        };
        shape.extend(windows.iter().map(|window| Some(window.size)));
        let init = Init::for_fan_in(shape[1..].iter().flatten().product());
        let has_bias = scope.wants_bias("bias", "weight", true);
        let weight = scope.find("weight", &shape, init)?;
        let result =
            if is_transposed { x.conv_transpose(weight, &windows, groups)? } else { x.conv(weight, &windows, groups)? };
        if !has_bias {
            return Ok(result);
        }
        result + per_channel(scope.find("bias", &[Some(fixed_size(result, 1)?)], init)?, result)
    }
}

/// A vector of channels, shaped to broadcast against `x`.
pub(crate) fn per_channel<'g>(values: Var<'g>, x: Var<'g>) -> Result<Var<'g>> {
    values.reshape([vec![x.size(1)?], vec![Size::ONE; x.rank() - 2]].concat())
}

/// A convolution. The number of spatial axes is that of `x`.
#[doc(alias("conv1d", "conv2d", "conv3d"))]
pub fn conv<'g>(x: impl Into<Array<'g>>, scope: Scope<'g>, conv: &Conv) -> Array<'g> {
    scope.layer("Conv", || conv.apply(x.into().var()?, &scope, false))
}

/// A transposed convolution.
#[doc(alias = "deconv")]
pub fn conv_transpose<'g>(x: impl Into<Array<'g>>, scope: Scope<'g>, conv: &Conv) -> Array<'g> {
    scope.layer("ConvTranspose", || conv.apply(x.into().var()?, &scope, true))
}
