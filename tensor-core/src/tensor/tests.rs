use super::*;

#[test]
fn bad_sizes_are_errors() {
    let matrix = Tensor::zeros(DType::U8, [2, 3]).unwrap();
    let rows = Layout::dense(matrix.shape());
    let cases = [
        (Tensor::new([2, 2], vec![1.0f32; 3]), "needs 16 bytes, but 12"),
        (Tensor::zeros(DType::F32, [1 << 62, 4]), "overflows"),
        (Tensor::zeros(DType::F32, [0, 1 << 62, 4]), "overflows"),
        (Tensor::zeros(DType::U8, [1 << 60]), "out of memory"),
        (Tensor::vector(vec![1u8; 4]).select(&Layout::new([(3, 2)], 0)), "outside"),
        (matrix.select(&rows.slice(1, 2, 2, 1)), "beyond the ends"),
        (matrix.select(&rows.slice(1, 0, 2, -1).slice(0, 1, 1, 1)), "beyond the ends"),
        (matrix.select(&rows.slice(1, 4, 0, 1)), "beyond the ends"),
        (matrix.select(&rows.slice(2, 0, 1, 1).permute(&[1, 0])), "beyond the ends"),
        (matrix.select(&rows.broadcast(&[2, 2])), "does not fit"),
        (matrix.select(&rows.broadcast(&[3])), "does not fit"),
    ];
    for (result, message) in cases {
        let error = result.unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn only_the_last_owner_may_write_to_a_buffer() {
    let tensor = Tensor::zeros(DType::F32, [5]).unwrap();
    let start = tensor.bytes().as_ptr();
    assert!(tensor.clone().into_bytes().try_into_mut().is_err());
    assert_eq!(tensor.into_bytes().try_into_mut().unwrap().as_ptr(), start);
}

#[test]
fn narrow_elements_are_packed() {
    let tensor = Tensor::from_fn(DType::I4, [3], |i| [1, -2, 7][i]).unwrap();
    assert_eq!(tensor.bytes(), [0xe1, 0x07]);
    let reversed = tensor.select(&Layout::dense(&[3]).slice(0, 2, 3, -1)).unwrap();
    assert_eq!(reversed.cast(DType::I8).unwrap(), Tensor::vector(vec![7i8, -2, 1]));
    assert!(tensor.reshape([4]).is_err());
}

#[test]
#[allow(clippy::reversed_empty_ranges, reason = "a negative end counts from the end")]
fn indices_count_and_are_cut_as_in_numpy() {
    let cube = Tensor::from_fn(DType::I32, [2, 3, 4], |i| i as i64).unwrap();
    let cases = [
        (cube.i((1, -1)), vec![4], vec![20, 21, 22, 23]),
        (cube.i((0, ..-1, 3)), vec![2], vec![3, 7]),
        (cube.i((-1, 2, Index::step(1.., 2))), vec![2], vec![21, 23]),
        (cube.i((Index::Rest, 1, -100..1)), vec![2, 1], vec![4, 16]),
        (cube.i((0, 0, 2..=-1)), vec![2], vec![2, 3]),
        (cube.i((0, 7.., 0)), vec![0], vec![]),
        (cube.i((1, 1, 1)), vec![], vec![17]),
    ];
    for (part, shape, values) in cases {
        assert_eq!(part.unwrap(), Tensor::new(shape, values).unwrap());
    }
    let wrong = [cube.i(2), cube.i((0, -4)), cube.i((0, 0, 0, 0)), cube.i(Index::step(.., 0))];
    assert!(wrong.iter().all(|part| matches!(part, Err(Error::Index { .. }))));
    assert!(matches!(cube.slice(3, ..), Err(Error::Axis { axis: 3, .. })));
}

#[test]
fn a_shared_or_partial_vector_is_copied() {
    let tensor = Tensor::vector(vec![1, 2, 3]);
    assert_eq!(tensor.i(1..).unwrap().into_vec::<i32>().unwrap(), [2, 3]);
    assert_eq!(tensor.clone().into_vec::<i32>().unwrap(), [1, 2, 3]);
    assert!(matches!(tensor.into_vec::<u32>(), Err(Error::Type { .. })));
}

#[test]
fn views_reverse_and_repeat() {
    let tensor = Tensor::vector(vec![1i16, 2, 3]);
    let view = Layout::dense(&[3]).slice(0, 2, 2, -2).broadcast(&[2, 2]);
    assert_eq!(tensor.select(&view).unwrap(), Tensor::new([2, 2], vec![3i16, 1, 3, 1]).unwrap());
}
