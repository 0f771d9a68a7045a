//! Notices that a kernel has rounded a finite value to an infinite `f16`.
//!
//! Each thread keeps the greatest magnitude that it has rounded, which costs one instruction for each.

use cubecl::ir::ExpandValue;
use cubecl::ir::dialect::memory::StoreOp;
use cubecl::ir::pliron::r#type::Typed;
use cubecl::ir::pliron::value::Value;
use cubecl::ir::prelude::ContextExt;
use cubecl::prelude::*;

use crate::access::Memory;

/// The least magnitude that rounds to infinity.
const OVERFLOW: f32 = 65520.0;

/// The variable with that magnitude, in a kernel that watches.
#[derive(Clone, Copy)]
struct Greatest(Option<Value>);

/// Every kernel begins with this.
pub(super) fn begin(scope: &Scope, watches: bool) {
    let variable = || {
        let zero = zero::expand(scope).read_value(scope);
        let variable = scope.create_local_mut(zero.get_type(scope.ctx()), None);
        scope.register(&StoreOp::new(scope.ctx_mut(), variable, zero));
        variable
    };
    let greatest = Greatest(watches.then(variable));
    scope.ctx_mut().set_aux_ty(greatest);
}

/// Takes note of an `f32` that is about to be rounded.
pub(crate) fn note_rounding(scope: &Scope, value: Value) {
    if let Greatest(Some(variable)) = *scope.ctx().aux_ty() {
        let old = ExpandValue::from(variable).read_value(scope);
        let new = greater::expand(scope, old.into(), value.into()).read_value(scope);
        scope.register(&StoreOp::new(scope.ctx_mut(), variable, new));
    }
}

/// Writes 1 to `report` if this thread has met an overflow.
pub(super) fn end(scope: &Scope, report: &<Memory as CubeType>::ExpandType) {
    if let Greatest(Some(variable)) = *scope.ctx().aux_ty() {
        report_overflow::expand(scope, report, ExpandValue::from(variable).read_value(scope).into());
    }
}

#[cube]
fn zero() -> f32 {
    0.0f32.runtime()
}

#[cube]
fn greater(greatest: f32, value: f32) -> f32 {
    max(greatest, value.abs())
}

/// A value that was infinite already is not this kernel's doing.
#[cube]
#[allow(clippy::manual_range_contains, reason = "a kernel has no range values")]
fn report_overflow(report: &Memory, greatest: f32) {
    if (greatest >= OVERFLOW) && (greatest < f32::INFINITY) {
        report.write::<u32>(0usize, 1u32);
    }
}
