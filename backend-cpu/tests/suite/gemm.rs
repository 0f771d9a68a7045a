//! GEMV, and weights that are stored narrower than `f32`.

use std::sync::Arc;

use ferrule_backend_cpu::Cpu;
use ferrule_runtime::graph::{Builder, DType, QuantizedWeights, Tensor};
use ferrule_runtime::{Backend, Call, Options};

use crate::check;

#[test]
fn layers_of_one_shape_may_differ_in_how_their_weights_are_stored() {
    for [m, k, n] in [[1, 70, 330], [2, 33, 200], [3, 5, 129], [13, 2100, 21]] {
        check([m, k, n], |case| {
            let layer = |dtype: DType| {
                let weights = case.g.constant(case.tensor(dtype, &[k, n])?.cast(DType::F32)?);
                case.input(DType::F32, &[m, k])?.matmul(weights)? + case.input(DType::F32, &[m, n])
            };
            [DType::BF16, DType::F32, DType::F16].into_iter().map(layer).collect()
        });
    }
}

#[test]
fn weights_are_stored_in_16_bits_only_if_every_one_fits() -> ferrule_runtime::Result<()> {
    let cpu: Arc<dyn Backend> = Arc::new(Cpu::with_threads(2)?);
    for (last, bytes_each) in [(1.0, 2), (1.0 + f32::EPSILON, 4)] {
        let g = Builder::new();
        let len = 512 * 256;
        let weights = Tensor::from_fn(DType::F32, [512, 256], |i| if i + 1 == len { last } else { 0.0 })?;
        g.output("y", g.input("x", DType::F32, [1, 512])?.matmul(g.constant(weights))?)?;
        let mut plan = cpu.compile(&g.finish(), &Options::default())?.bind(&Default::default())?;
        assert_eq!(plan.stats().weight_bytes / len, bytes_each);
        let ones = Tensor::from_fn(DType::F32, [1, 512], |_| 1.0)?;
        assert_eq!(plan.run(Call::new(&[ones.into()]))?[0].to_host()?.to_vec::<f32>()?[255], last);
    }
    Ok(())
}

#[test]
fn gemv_with_quantized_weights() {
    for problem @ (rows, bits, block, columns) in [(1, 2, 16, 41), (2, 4, 32, 100), (3, 4, 64, 7), (1, 8, 96, 64)] {
        check(problem, |case| {
            let codes = case.g.constant(case.tensor(DType::U8, &[columns, 6, block * bits / 8])?);
            let x = case.input(DType::F32, &[rows, 6 * block])?;
            let scales = case.weights(&[columns, 6])?;
            let zeros = (case.weights(&[columns, 6])? + 2.0)?;
            Ok(vec![
                x.matmul_quantized(&QuantizedWeights::planar(codes, bits, scales, None)?)?,
                x.matmul_quantized(&QuantizedWeights::planar(codes, bits, scales, Some(zeros))?)?.gelu()?,
            ])
        });
    }
}
