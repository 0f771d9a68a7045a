//! Fused elementwise kernels, with horizontal fusion: independent programs share one dispatch.
//!
//! A thread computes one vector of the output, and neighbouring threads write neighbouring vectors, so accesses
//! coalesce. For the unfused form, compare `ggml/src/ggml-vulkan/vulkan-shaders/add.comp`.

use cubecl::prelude::*;

use crate::access::Fused;
use crate::shader::{Kernel, argument, thread};

argument! {
    /// A scalar program, and the threads that run it.
    struct MapSegment {
        program: Fused,
        first: usize,
        threads: usize,
    }
}

argument! {
    /// Scalar programs that are independent of each other.
    struct Map {
        segments: Sequence<MapSegment>,
    }
}

impl Kernel for Map {
    const NAME: &'static str = "map";

    fn expand(scope: &Scope, this: &MapExpand) {
        map::expand(scope, this);
    }
}

#[cube]
fn map(this: &Map) {
    #[unroll]
    for i in 0..this.segments.len() {
        let segment = &this.segments[i];
        // For the threads of earlier segments this wraps to a large number.
        let number = thread() - segment.first;
        if number < segment.threads {
            segment.program.run(number * segment.program.width());
        }
    }
}
