//! Conversions between element types.

use ferrule_graph::{DType, Result, Scalar, Var};

use super::sizes::{self, Tracking};
use super::{Operator, values};
use crate::lower::{Call, Value};

const ON_SIZES: Tracking = Tracking::Whole(|c, x| Ok(sizes::cast(c, x, target(c)?)));

pub(super) const OPERATORS: &[Operator] =
    &[values("Cast", cast).tracking(ON_SIZES), values("CastLike", cast).tracking(ON_SIZES)];

fn cast<'g>(c: &Call<'_, 'g>) -> Result<Vec<Value<'g>>> {
    let result = convert(c, c.value(0)?.elements(c.g)?, target(c)?)?;
    Ok(vec![match c.value(0)? {
        Value::Joined(_, parts) if result.dtype() == DType::I64 => Value::Joined(result, parts.clone()),
        Value::ScalarOrVector(_) => Value::ScalarOrVector(result),
        _ => result.into(),
    }])
}

/// The two attributes bear only on 8-bit floats.
fn target(c: &Call<'_, '_>) -> Result<DType> {
    c.ignore(&["saturate", "round_mode"]);
    c.dtype("to")?.map_or_else(|| Ok(c.input(1)?.dtype()), Ok)
}

/// `x` as `dtype`, saturated and rounded as the node says.
pub(super) fn convert<'g>(c: &Call<'_, 'g>, x: Var<'g>, dtype: DType) -> Result<Var<'g>> {
    let saturates = c.flag("saturate", true)?;
    let greatest = match dtype {
        _ if dtype == x.dtype() => return Ok(x),
        DType::F8E8M0 => return power_of_two(c, x.cast(DType::F64)?, saturates),
        DType::F8E4M3FN if saturates => 448.0,
        DType::F8E4M3FNUZ if saturates => 240.0,
        DType::F8E5M2 | DType::F8E5M2FNUZ if saturates => 57344.0,
        // The result is undefined beyond the range; ONNX's own evaluator gives 0.
        DType::I4 | DType::U4 | DType::I2 | DType::U2 if x.dtype().is_float() => {
            let whole = x.cast(DType::I32)?;
            return whole
                .equal(whole.clamp(Scalar::lowest(dtype), Scalar::highest(dtype)))?
                .select(whole, 0)?
                .cast(dtype);
        }
        _ => return x.cast(dtype),
    };
    x.cast(if x.dtype() == DType::F64 { DType::F64 } else { DType::F32 })?.clamp(-greatest, greatest)?.cast(dtype)
}

/// Works in `F64`, where the least of these powers is a normal number.
fn power_of_two<'g>(c: &Call<'_, 'g>, x: Var<'g>, saturates: bool) -> Result<Var<'g>> {
    let inside = x.clamp(2f64.powi(-127), 2f64.powi(127))?;
    let nearest = inside.cast(DType::F8E8M0)?.cast(DType::F64)?;
    let below = nearest.greater(inside)?.select((nearest * 0.5)?, nearest)?;
    // How far above a power a value must be to round up.
    let threshold = c.choice("round_mode", &[("up", 1f64.next_up()), ("nearest", 1.5), ("down", 2.0)])?;
    let rounded = inside.less(below * threshold)?.select(below, below * 2)?;
    inside.equal(x)?.or(saturates)?.select(rounded, f64::NAN)?.cast(DType::F8E8M0)
}
