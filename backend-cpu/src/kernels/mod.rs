//! The kernels that are neither maps nor `f32` products.

pub(crate) mod custom;
pub(crate) mod indexing;
pub(crate) mod norm;
pub(crate) mod ordered;
pub(crate) mod plain_matmul;
pub(crate) mod reduce;
mod rows;
pub(crate) mod softmax;
mod summed_map;

use ferrule_runtime::Result;

use crate::launch::{Frame, Launch};

/// A launch that is a closure.
pub(crate) fn launch(run: impl Fn(&Frame<'_>) -> Result<()> + Send + Sync + 'static) -> Box<dyn Launch> {
    struct Closure<F>(F);

    impl<F: Fn(&Frame<'_>) -> Result<()> + Send + Sync> Launch for Closure<F> {
        fn run(&self, frame: &Frame<'_>) -> Result<()> {
            self.0(frame)
        }
    }
    Box::new(Closure(run))
}
