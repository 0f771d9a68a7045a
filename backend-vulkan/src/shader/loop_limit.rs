//! Detects that a software driver has ended a loop early.
//!
//! Lavapipe allows a thread 65,535 iterations in all its loops together. From then on it silently leaves every loop
//! after one iteration. A last loop of two iterations therefore shows whether any earlier one was ended.

use cubecl::prelude::*;

use super::opaque_one;
use crate::access::Memory;

/// Writes 1 to `report` if this thread has used up its iterations.
#[cube]
pub(super) fn report_loop_limit(report: &Memory) {
    let mut bits = 0u32;
    for _ in 0..opaque_one() + 1 {
        bits = 2 * bits + 1;
    }
    if bits != 3 {
        report.write::<u32>(0usize, 1u32);
    }
}
