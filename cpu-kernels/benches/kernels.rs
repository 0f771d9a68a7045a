//! The main kernels on one core, as a share of its peak: `cargo bench -p ferrule-cpu-kernels`.
//!
//! Each run counts as many items as it would take nanoseconds at the peak, so **1 Gitem/s is 100%** and 850 Mitem/s is
//! 85%. The peaks are measured first. FLOPs are those of the naive algorithm in `f32`, so Winograd convolution and the
//! int8 GEMM can pass 100%.

use std::hint::black_box;
use std::sync::LazyLock;
use std::time::Instant;

use divan::Bencher;
use divan::counter::ItemsCount;
use ferrule_cpu_kernels::{
    Attention, AttentionOptions, BlockFormat, Conv2d, Conv2dOptions, DType, Engine, EngineOptions, Epilogue,
    Int8Matrix, PackedMatrix, QuantizedMatrix, Result, Tensor, TensorView, WeightFormat,
};

/// Floating-point operations in a nanosecond.
static ARITHMETIC: LazyLock<f64> = LazyLock::new(|| best_rate(multiply_adds));

/// Bytes from memory in a nanosecond, along four streams.
static BANDWIDTH: LazyLock<f64> = LazyLock::new(|| {
    let lines = vec![[1u64; 8]; 6 << 20];
    let streams: [_; 4] = std::array::from_fn(|stream| &lines[stream * lines.len() / 4..][..lines.len() / 4]);
    best_rate(|| {
        black_box(
            (0..lines.len() / 4).map(|line| streams.iter().map(|stream| stream[line][0]).sum::<u64>()).sum::<u64>(),
        );
        size_of_val(&*lines)
    })
});

fn main() {
    println!("One core's peaks: {:.0} GFLOP/s and {:.1} GB/s. 1 Gitem/s is all of one.", *ARITHMETIC, *BANDWIDTH);
    divan::main();
}

fn best_rate(work: impl Fn() -> usize) -> f64 {
    let rate = |_| {
        let start = Instant::now();
        work() as f64 / start.elapsed().as_nanos() as f64
    };
    (0..15).map(rate).fold(0.0, f64::max)
}

/// Runs twelve independent vectors of multiply-adds, and gives their number of operations.
#[allow(unsafe_code, reason = "the widest vectors are known only at run time")]
fn multiply_adds() -> usize {
    #[inline(always)]
    fn of<const LANES: usize>() -> usize {
        const STEPS: usize = 1 << 20;
        let mut sums = black_box([[1.0f32; LANES]; 12]);
        let factor = black_box(0.5);
        for _ in 0..STEPS {
            for vector in &mut sums {
                for sum in vector {
                    *sum = sum.mul_add(factor, factor);
                }
            }
        }
        2 * STEPS * black_box(sums).as_flattened().len()
    }
    #[cfg(target_arch = "x86_64")]
    {
        #[target_feature(enable = "avx512f")]
        fn avx512() -> usize {
            of::<16>()
        }
        #[target_feature(enable = "avx2,fma")]
        fn avx2() -> usize {
            of::<8>()
        }
        if is_x86_feature_detected!("avx512f") {
            // SAFETY: the processor has the instructions.
            return unsafe { avx512() };
        } else if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") {
            // SAFETY: as above.
            return unsafe { avx2() };
        }
    }
    of::<4>()
}

/// Numbers in −1..1.
fn noise(len: usize) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(1);
    (0..len).map(|_| 2.0 * random.f32() - 1.0).collect()
}

fn engine() -> Engine {
    Engine::new(EngineOptions { threads: Some(1), ..EngineOptions::default() }).unwrap()
}

/// Times `kernel`, which would take `ideal` nanoseconds at the peak.
fn time(bencher: Bencher<'_, '_>, ideal: f64, mut kernel: impl FnMut() -> Result<()>) {
    bencher.counter(ItemsCount::new(ideal as u64)).bench_local(|| kernel().unwrap());
}

/// The nanoseconds for a number of multiply-adds, given as its factors.
fn computing(factors: &[usize]) -> f64 {
    2.0 * factors.iter().product::<usize>() as f64 / *ARITHMETIC
}

#[divan::bench(args = [128, 384, 1024], max_time = 1)]
fn gemm(bencher: Bencher<'_, '_>, n: usize) {
    let data = noise(n * n);
    let matrix = TensorView::new(&data, &[n, n]).unwrap();
    let packed = PackedMatrix::new(&engine(), &matrix).unwrap();
    let mut output = vec![0.0; n * n];
    time(bencher, computing(&[n; 3]), || packed.multiply(&matrix, &mut output, &Epilogue::default()));
}

#[divan::bench(max_time = 1)]
fn gemm_int8(bencher: Bencher<'_, '_>) {
    let n = 1024;
    let weights: Vec<i8> = noise(n * n).into_iter().map(|x| (64.0 * x) as i8).collect();
    let a: Vec<u8> = weights.iter().map(|weight| weight.unsigned_abs()).collect();
    let packed = Int8Matrix::new(&engine(), &weights, [n, n]).unwrap();
    let mut output = vec![0; n * n];
    time(bencher, computing(&[n; 3]), || packed.multiply(&a, n, &mut output));
}

/// A decoder's step: one row by weights of so many bits that no cache holds, against the bandwidth.
#[divan::bench(args = [32, 16, 4], max_time = 1)]
fn gemv(bencher: Bencher<'_, '_>, bits: usize) {
    let k = 1024;
    let n = (1 << 20) / bits;
    let row = noise(k);
    let row = TensorView::new(&row, &[1, k]).unwrap();
    let mut output = vec![0.0; n];
    if bits == 4 {
        let format = BlockFormat::Q4_0;
        let blocks = Tensor::from_fn(DType::U8, [n, k / format.weights, format.bytes], |i| (i % 61) as i64).unwrap();
        let ideal = blocks.len() as f64 / *BANDWIDTH;
        let packed = QuantizedMatrix::new(&engine(), WeightFormat::Blocks(format), &[blocks]).unwrap().rounding_input();
        time(bencher, ideal, || packed.multiply(&row, &mut output, &Epilogue::default()));
    } else {
        let mask = u32::MAX << (32 - bits);
        let weights: Vec<f32> = noise(k * n).into_iter().map(|x| f32::from_bits(x.to_bits() & mask)).collect();
        let packed = PackedMatrix::compact(&engine(), &TensorView::new(&weights, &[k, n]).unwrap()).unwrap();
        let ideal = (k * n * bits / 8) as f64 / *BANDWIDTH;
        time(bencher, ideal, || packed.multiply(&row, &mut output, &Epilogue::default()));
    }
}

#[divan::bench(args = [1, 3, 5], max_time = 1)]
fn conv(bencher: Bencher<'_, '_>, size: usize) {
    time_conv(bencher, size, 1);
}

#[divan::bench(args = [3, 5], max_time = 1)]
fn depthwise(bencher: Bencher<'_, '_>, size: usize) {
    time_conv(bencher, size, 64);
}

/// A square window over 56×56 pixels of 64 channels.
fn time_conv(bencher: Bencher<'_, '_>, size: usize, groups: usize) {
    let shape = [64, 64 / groups, size, size];
    let weights = noise(shape.iter().product());
    let padding = [size / 2; 2];
    let options = Conv2dOptions { padding_before: padding, padding_after: padding, groups, ..Conv2dOptions::default() };
    let conv = Conv2d::new(&engine(), &TensorView::new(&weights, &shape).unwrap(), [56, 56], options).unwrap();
    let pixels = noise(56 * 56 * 64);
    let image = TensorView::new(&pixels, &[1, 56, 56, 64]).unwrap();
    let mut output = vec![0.0; pixels.len()];
    time(bencher, computing(&[56, 56, weights.len()]), || conv.run(&image, &mut output, &Epilogue::default()));
}

#[divan::bench(args = [128, 1500], max_time = 1)]
fn attention(bencher: Bencher<'_, '_>, len: usize) {
    let data = noise(6 * len * 64);
    let x = TensorView::new(&data, &[1, 6, len, 64]).unwrap();
    let attention = Attention::new(&engine(), AttentionOptions::default());
    let mut output = vec![0.0; data.len()];
    time(bencher, computing(&[2, 6, len, len, 64]), || attention.run(&x, &x, &x, &mut output));
}
