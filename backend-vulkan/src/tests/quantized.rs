//! Every tile of the kernels for quantised weights.

use ferrule_runtime::graph::{BlockFormat, DType, QuantizedWeights, Tensor};
use ferrule_runtime::suite::Suite;

use super::{VULKAN, graph_of, noise};

#[test]
fn every_tile_multiplies_quantised_weights() {
    let suite = Suite::new(std::sync::Arc::new(VULKAN.clone()));
    let blocks = BlockFormat::Q5_0.encode(&noise(&[40, 1056])).unwrap();
    for rows in [1, 19] {
        // Rounding to 8 bits does not change these.
        let code = |i: usize| if i.is_multiple_of(16) { 127.0 } else { (i * i % 251) as f64 - 125.0 };
        let x = [Tensor::from_fn(DType::F32, [rows, 1056], |i| code(i) / 128.0).unwrap()];
        let graph = graph_of(&x, |[x]| {
            let weights = QuantizedWeights::blocks(x.builder().constant(blocks.clone()), BlockFormat::Q5_0)?;
            x.matmul_quantized(&weights.rounding_input())?.cast(DType::F16)
        });
        assert!(suite.check_candidates(&graph, &[x.into()]).unwrap().len() > 1);
    }
}
