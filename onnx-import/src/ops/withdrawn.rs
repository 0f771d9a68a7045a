//! The experimental operators that opset 10 withdrew. Converters of that time wrote them into published models.

use ferrule_graph::{Result, Size, Tensor, Var};

use super::activations::softplus;
use super::{Operator, formula, one, per_channel};
use crate::error::invalid;
use crate::lower::Call;

pub(super) const OPERATORS: &[Operator] = &[
    one("Affine", |c| formula(c, |x| (x * c.float("alpha", 1.0)?)? + c.float("beta", 0.0)?)),
    one("Scale", |c| c.input(0)? * c.float("scale", 1.0)?),
    one("ScaledTanh", |c| formula(c, |x| (x * c.float("beta", 1.0)?)?.tanh()? * c.float("alpha", 1.0)?)),
    one("ParametricSoftplus", |c| formula(c, |x| softplus((x * c.float("beta", 1.0)?)?)? * c.float("alpha", 1.0)?)),
    one("ImageScaler", |c| formula(c, |x| image_scaler(c, x))),
    one("Crop", crop),
];

fn image_scaler<'g>(c: &Call<'_, 'g>, x: Var<'g>) -> Result<Var<'g>> {
    let bias = c.g.constant(Tensor::vector(c.floats("bias")?.unwrap_or(&[0.0]).to_vec()));
    (x * c.float("scale", 1.0)?)? + per_channel(bias.cast(x.dtype())?, x.rank())
}

/// `scale` is the height and the width of the result, which then need no far borders.
fn crop<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let x = c.ranked(0, 4)?;
    let Some(&[left, top, right, bottom]) = c.ints("border")? else { return Err(invalid!("the border needs 4 sizes")) };
    let (height, width) = match c.ints("scale")?.unwrap_or_default() {
        [] => (x.size(2)? - top - bottom, x.size(3)? - left - right),
        [height, width] => (Size::from(height), Size::from(width)),
        other => return Err(invalid!("the scale must be a height and a width, not {other:?}")),
    };
    x.slice(2, top, height, 1)?.slice(3, left, width, 1)
}
