//! Lowers Burn's operations to calls of the graph builder, where that takes more than a line.

mod arithmetic;
mod conv;
mod gradient;
mod movement;
mod signals;

use ferrule_api::graph::{Result, Var};

pub(crate) use self::arithmetic::*;
pub(crate) use self::conv::*;
pub(crate) use self::gradient::gradient;
pub(crate) use self::movement::*;
pub(crate) use self::signals::*;

/// The size of an axis, which in these graphs is never symbolic.
pub(crate) fn len(x: Var<'_>, axis: i64) -> Result<usize> {
    Ok(x.builder().fix_size(&x.size(axis)?)? as usize)
}
