//! Notices that a software driver has cut a loop short.
//!
//! Lavapipe allows a thread 65,535 turns in all its loops together, and from then on leaves every loop after one turn,
//! without saying so. A last loop of two turns therefore shows whether any before it was cut.

use cubecl::prelude::*;

use crate::access::Memory;

/// Writes 1 to `report` if this thread has used up its turns.
#[cube]
pub(super) fn report_loop_limit(report: &Memory) {
    // A grid is one workgroup deep, which the driver's compiler cannot know.
    let mut bits = 0u32;
    for _ in 0..CUBE_COUNT_Z + 1 {
        bits = 2 * bits + 1;
    }
    if bits != 3 {
        report.write::<u32>(0usize, 1u32);
    }
}
