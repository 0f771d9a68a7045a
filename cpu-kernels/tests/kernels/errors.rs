//! Wrong lengths, shapes and parameters are errors, and limits apply.

use ferrule_cpu_kernels::{
    Attention, AttentionOptions, Conv2d, Conv2dOptions, DType, Engine, EngineOptions, Epilogue, Error, Int8Matrix,
    Layout, PackedMatrix, QuantizedMatrix, Result, SimdLevel, Tensor, TensorView, WeightFormat,
};
use ferrule_tensor_core::limits::{Budget, Interrupt};

static ZEROS: [f32; 64] = [0.0; 64];

fn zeros(shape: &[usize]) -> TensorView<'static> {
    TensorView::new(&ZEROS[..shape.iter().product()], shape).unwrap()
}

fn engine() -> Engine {
    Engine::new(EngineOptions { threads: Some(1), ..EngineOptions::default() }).unwrap()
}

#[test]
fn engines() {
    let foreign = if cfg!(target_arch = "aarch64") { SimdLevel::Avx2 } else { SimdLevel::Neon };
    assert!(matches!(engine().at_level(foreign), Err(Error::LevelUnavailable { level }) if level == foreign));
    let no_threads = EngineOptions { threads: Some(0), ..EngineOptions::default() };
    assert!(matches!(Engine::new(no_threads), Err(Error::ThreadCount { threads: 0, .. })));
}

#[test]
fn views() {
    assert!(matches!(TensorView::new(&ZEROS, &[7, 9]), Err(Error::Length { expected: 63, actual: 64, .. })));
    assert!(matches!(TensorView::new(&[], &[0, usize::MAX]), Err(Error::TooLarge { .. })));
    let outside = [Layout::new([(2, 64)], 0), Layout::new([(2, -1)], 0), Layout::dense(&[4]).slice(0, 5, 0, 1)];
    for layout in outside {
        assert!(matches!(TensorView::strided(&ZEROS, &layout), Err(Error::OutOfBounds { .. })), "{layout:?}");
    }
}

#[test]
fn gemm() -> Result<()> {
    let engine = engine();
    assert!(matches!(PackedMatrix::new(&engine, &zeros(&[6])), Err(Error::Shape { .. })));
    let packed = PackedMatrix::new(&engine, &zeros(&[3, 2]))?;
    let multiply =
        |a: &TensorView<'_>, len: usize, epilogue: Epilogue<'_>| packed.multiply(a, &mut vec![0.0; len], &epilogue);
    let a = zeros(&[4, 3]);
    let plain = Epilogue::default();
    let column_major = TensorView::strided(&ZEROS, &Layout::dense(&[3, 4]).permute(&[1, 0]))?;
    multiply(&a, 8, plain)?;
    assert!(matches!(multiply(&zeros(&[4, 2]), 8, plain), Err(Error::Shape { .. })));
    assert!(matches!(multiply(&column_major, 8, plain), Err(Error::NotContiguous { .. })));
    assert!(matches!(multiply(&a, 7, plain), Err(Error::Length { expected: 8, .. })));
    assert!(matches!(
        multiply(&a, 8, Epilogue { bias: Some(&[0.0]), ..plain }),
        Err(Error::Length { expected: 2, .. })
    ));
    assert!(matches!(
        multiply(&a, 8, Epilogue { residual: Some(&[0.0; 2]), ..plain }),
        Err(Error::Length { expected: 8, .. })
    ));
    Ok(())
}

#[test]
fn quantized_gemm() -> Result<()> {
    let engine = engine();
    assert!(matches!(Int8Matrix::new(&engine, &[0; 5], [2, 3]), Err(Error::Length { .. })));
    let int8 = Int8Matrix::new(&engine, &[0; 6], [2, 3])?;
    assert!(matches!(int8.multiply(&[0; 3], 2, &mut [0; 6]), Err(Error::Length { expected: 4, .. })));
    assert!(matches!(int8.multiply(&[0; 4], 2, &mut [0; 5]), Err(Error::Length { expected: 6, .. })));

    let pack = |bits: usize, block: usize, codes: [usize; 3], scales: [usize; 2]| {
        let parts = [Tensor::zeros(DType::U8, codes)?, Tensor::zeros(DType::F32, scales)?];
        QuantizedMatrix::new(&engine, WeightFormat::Planar { bits, block }, &parts)
    };
    pack(4, 16, [1, 2, 8], [1, 2])?;
    for (bits, block, codes, scales) in [
        (3, 32, [1, 2, 12], [1, 2]),
        (4, 0, [1, 2, 0], [1, 2]),
        (4, 24, [1, 4, 12], [1, 4]),
        (4, 16, [1, 2, 7], [1, 2]),
        (4, 16, [1, 2, 8], [1, 1]),
    ] {
        let refused = pack(bits, block, codes, scales);
        assert!(matches!(refused, Err(Error::Tensor(_))), "{bits} bits in blocks of {block}");
    }
    Ok(())
}

#[test]
fn conv() -> Result<()> {
    let engine = engine();
    let plain = Conv2dOptions::default();
    let prepare = |size: [usize; 2], options: Conv2dOptions| Conv2d::new(&engine, &zeros(&[3, 2, 2, 2]), size, options);
    let wrong = [
        Conv2dOptions { groups: 0, ..plain },
        Conv2dOptions { groups: 2, ..plain },
        Conv2dOptions { strides: [1, 0], ..plain },
        Conv2dOptions { dilations: [3, 1], ..plain },
        Conv2dOptions { padding_after: [usize::MAX, 0], ..plain },
    ];
    for options in wrong {
        assert!(matches!(prepare([3, 3], options), Err(Error::Parameter { .. })), "{options:?}");
    }
    let conv = prepare([3, 3], plain)?;
    let run = |shape: [usize; 4], len: usize| conv.run(&zeros(&shape), &mut vec![0.0; len], &Epilogue::default());
    run([1, 3, 3, 2], 12)?;
    assert!(matches!(run([1, 3, 2, 3], 12), Err(Error::Shape { .. })));
    assert!(matches!(run([2, 3, 3, 2], 12), Err(Error::Length { expected: 24, .. })));
    Ok(())
}

#[test]
fn attention() -> Result<()> {
    let attention = Attention::new(&engine(), AttentionOptions { causal: true, scale: None });
    let run = |keys: [usize; 4], values: [usize; 4], len: usize| {
        attention.run(&zeros(&[1, 3, 2, 4]), &zeros(&keys), &zeros(&values), &mut vec![0.0; len])
    };
    run([1, 1, 2, 4], [1, 1, 2, 5], 30)?;
    for keys in [[2, 1, 2, 4], [1, 2, 2, 4], [1, 0, 2, 4], [1, 1, 1, 4], [1, 1, 2, 3], [1, 1, 3, 4]] {
        assert!(matches!(run(keys, [1, 1, 2, 5], 30), Err(Error::Shape { .. })), "{keys:?}");
    }
    assert!(matches!(run([1, 1, 2, 4], [1, 1, 2, 5], 29), Err(Error::Length { .. })));
    Ok(())
}

#[test]
fn budgets_and_interrupts_apply() -> Result<()> {
    let engine = engine();
    assert!(matches!(Budget::new(16).cover(|| PackedMatrix::new(&engine, &zeros(&[8, 8]))), Err(Error::Tensor(_))));
    let packed = PackedMatrix::new(&engine, &zeros(&[8, 8]))?;
    let interrupt = Interrupt::new();
    interrupt.cancel();
    let outcome = interrupt.watch(|| packed.multiply(&zeros(&[1, 8]), &mut [0.0; 8], &Epilogue::default()));
    assert!(matches!(outcome, Err(Error::Tensor(_))));
    Ok(())
}
