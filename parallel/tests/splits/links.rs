//! A link between devices is used only if it delivers a known pattern.

use std::sync::Arc;

use ferrule_runtime::graph::interpret;
use ferrule_runtime::{Options, Session};

use crate::gpu::{self, MockGpu, Wire, take_copied};
use crate::state::assert_close;
use crate::{noise, transformer};

#[test]
fn a_link_that_delivers_zeros_is_not_used() {
    let graph = transformer(2);
    let x = noise(&[1, 5, 36]);
    let expected = interpret(&graph, std::slice::from_ref(&x)).unwrap();
    for (wire, downloads) in [(Wire::Sound, 1), (Wire::Broken, 2)] {
        let mut gpus = MockGpu::several(2);
        gpus[1].wire = wire;
        let session =
            Session::new(graph.clone(), [Arc::new(gpu::split(&gpus, "pipeline")) as _], Options::default()).unwrap();
        take_copied(&gpus);
        assert_close(&session.run([("x", &x)]).unwrap()[0], &expected[0]);
        assert_eq!(take_copied(&gpus).1, downloads * x.bytes().len());
    }
}
