//! The main kernels on one core, as a share of its peak: `cargo bench -p ferrule-backend-cpu`.
//!
//! Each run counts as many items as it would take nanoseconds at the peak, so **1 Gitem/s is 100%** and 850 Mitem/s is
//! 85%. The peaks are measured first. Arithmetic is that of the plain algorithm in `f32`, so Winograd's and integer
//! products can pass 100%.

use std::hint::black_box;
use std::sync::{Arc, LazyLock};
use std::time::Instant;

use divan::Bencher;
use divan::counter::ItemsCount;
use ferrule_backend_cpu::Cpu;
use ferrule_runtime::graph::{Builder, DType, Result, Tensor, Var, Window};
use ferrule_runtime::{Options, Session};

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

fn noise(dtype: DType, shape: &[usize]) -> Tensor {
    let mut random = fastrand::Rng::with_seed(1);
    let size = if dtype.is_float() { 1.0 } else { 64.0 };
    Tensor::from_fn(dtype, shape, |_| size * (2.0 * random.f64() - 1.0)).unwrap()
}

fn weights<'g>(x: Var<'g>, dtype: DType, shape: &[usize]) -> Var<'g> {
    x.builder().constant(noise(dtype, shape))
}

/// Times `layer` of `x`, which would take `ideal` nanoseconds at the peak.
fn time(bencher: Bencher<'_, '_>, x: Tensor, ideal: f64, layer: impl for<'g> Fn(Var<'g>) -> Result<Var<'g>>) {
    let g = Builder::new();
    g.output("y", layer(g.input("x", x.dtype(), x.shape()).unwrap()).unwrap()).unwrap();
    let session = Session::new(g.finish(), [Arc::new(Cpu::with_threads(1).unwrap()) as _], Options::default()).unwrap();
    bencher.counter(ItemsCount::new(ideal as u64)).bench_local(|| session.run([("x", &x)]).unwrap());
}

/// The nanoseconds for a number of multiply-adds, given as its factors.
fn computing(factors: &[usize]) -> f64 {
    2.0 * factors.iter().product::<usize>() as f64 / *ARITHMETIC
}

#[divan::bench(args = [128, 384, 1024], max_time = 1)]
fn matmul(bencher: Bencher<'_, '_>, n: usize) {
    time(bencher, noise(DType::F32, &[n, n]), computing(&[n; 3]), |x| x.matmul(weights(x, DType::F32, &[n, n])));
}

#[divan::bench(max_time = 1)]
fn matmul_int8(bencher: Bencher<'_, '_>) {
    time(bencher, noise(DType::U8, &[1024; 2]), computing(&[1024; 3]), |x| {
        x.cast(DType::I16)?.matmul_integer(weights(x, DType::I16, &[1024; 2]))
    });
}

/// One row by weights that no cache holds, against the bandwidth.
#[divan::bench(args = [32, 16, 4], max_time = 1)]
fn decode(bencher: Bencher<'_, '_>, bits: usize) {
    let k = 1024;
    let columns = (1 << 20) / bits;
    let scale_bytes = if bits == 4 { k / 8 } else { 0 };
    let ideal = (columns * (k * bits / 8 + scale_bytes)) as f64 / *BANDWIDTH;
    time(bencher, noise(DType::F32, &[1, k]), ideal, |x| match bits {
        32 => x.matmul(weights(x, DType::F32, &[k, columns])),
        16 => x.matmul(weights(x, DType::BF16, &[k, columns]).cast(DType::F32)?),
        _ => {
            let codes = [columns, k / 32, 16];
            let scales = [columns, k / 32];
            x.matmul_quantized(weights(x, DType::U8, &codes), bits, weights(x, DType::F32, &scales), None)
        }
    });
}

/// A square window over 56×56 pixels of 64 channels, which are last in memory.
#[divan::bench(args = [1, 3, 5], max_time = 1)]
fn conv(bencher: Bencher<'_, '_>, size: usize) {
    time(bencher, noise(DType::F32, &[1, 56, 56, 64]), computing(&[56, 56, 64, 64, size, size]), |x| {
        square(x, size, 1)
    });
}

#[divan::bench(args = [3, 5], max_time = 1)]
fn depthwise(bencher: Bencher<'_, '_>, size: usize) {
    time(bencher, noise(DType::F32, &[1, 56, 56, 64]), computing(&[56, 56, 64, size, size]), |x| square(x, size, 64));
}

fn square(x: Var<'_>, size: usize, groups: usize) -> Result<Var<'_>> {
    let windows = [(); 2].map(|()| Window::new(size).padded(size / 2, size / 2));
    let out_channels = weights(x, DType::F32, &[64, 64 / groups, size, size]);
    x.permute(&[0, 3, 1, 2])?.conv(out_channels, &windows, groups)?.permute(&[0, 2, 3, 1])
}

#[divan::bench(args = [128, 1500], max_time = 1)]
fn attention(bencher: Bencher<'_, '_>, len: usize) {
    time(bencher, noise(DType::F32, &[1, 6, len, 64]), computing(&[2, 6, len, len, 64]), |x| {
        (x.matmul(x.transpose(2, 3)?)? * 0.125)?.softmax(-1)?.matmul(x)
    });
}
