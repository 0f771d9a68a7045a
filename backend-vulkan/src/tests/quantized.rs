//! Quantised weights with zero points, which the shared suite has only among weights that are not constant.

use ferrule_runtime::graph::{DType, Tensor};

use super::{VULKAN, check, noise};

#[test]
fn zero_points_apply_to_few_rows_and_to_many() {
    let codes = Tensor::from_fn(DType::U8, [12, 5, 8], |i| (i * 37 % 256) as i64).unwrap();
    for rows in [2, 19] {
        check(&VULKAN, [noise(&[rows, 80]), noise(&[12, 5]), noise(&[60])], |[x, scales, zeros]| {
            x.matmul_quantized(x.builder().constant(codes.clone()), 4, scales, Some(zeros))
        });
    }
}
