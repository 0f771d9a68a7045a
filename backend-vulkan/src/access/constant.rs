//! Scalars of any type as arguments.
//!
//! Constants are passed at run time so that programs which differ only in them share a pipeline, and so that cubecl
//! cannot fold `0 · x` to zero.

use cubecl::ir::pliron::value::Value;
use cubecl::prelude::*;
use ferrule_runtime::graph::{DType, Scalar as Number};

use super::register_type;
use crate::shader::argument;

argument! {
    struct Constant {
        /// The bits of the value in a register, low word first.
        words: Vec<u32>,
    }
    comptime {
        dtype: DType,
    }
}

impl Constant {
    pub(crate) fn new(value: Number, dtype: DType) -> Self {
        let bits = match value.cast(dtype) {
            Number::Float(x) if dtype == DType::F64 => x.to_bits(),
            Number::Float(x) => (x as f32).to_bits().into(),
            other => other.to_i64() as u64,
        };
        let words = [bits as u32, (bits >> 32) as u32];
        Self { words: words[..dtype.bits().div_ceil(32)].to_vec(), dtype }
    }
}

#[cube]
impl Constant {
    pub(crate) fn get<T: CubePrimitive>(&self) -> T {
        intrinsic!(|scope| self.value(scope).into())
    }
}

impl ConstantExpand {
    pub(super) fn value(&self, scope: &Scope) -> Value {
        let target = register_type(self.dtype).to_type(scope.ctx_mut());
        match self.words[..] {
            [low, high] => reinterpret_value(scope, pair::expand(scope, low, high).read_value(scope), target),
            _ if self.dtype.is_float() => reinterpret_value(scope, self.words[0].read_value(scope), target),
            _ => cast_value(scope, self.words[0].read_value(scope), target),
        }
    }
}

#[cube]
fn pair(low: u32, high: u32) -> Vector<u32, Const<2>> {
    let mut pair = Vector::<u32, Const<2>>::new(low);
    pair.insert(1usize, high);
    pair
}
