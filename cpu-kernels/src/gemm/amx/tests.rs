//! Matmuls, convolutions and attention on tiles, and on the vectors of `bf16`, against plain sums.

use ferrule_tensor_core::{DType, Layout, bf16};

use crate::attention::{AttentionLayout, FlashAttention, ScoreMod};
use crate::context::{Context, Workspace};
use crate::conv::{ConvAlgorithm, ConvAxis, ConvPacking, ConvPlan, ConvShape};
use crate::epilogue::{OutputBlock, PostOps, RawEpilogue, Region, Term};
use crate::gemm::{BatchedGemm, Blocking, GemmType, PackedWeights, PanelPacking};
use crate::interrupt::InterruptPoller;
use crate::memory::{Address, PageBuffer, Plane};
use crate::{Engine, EngineOptions, Int8Matrix, SimdLevel};

fn engines() -> Vec<Engine> {
    let levels = SimdLevel::available().into_iter().filter(|level| level.has_bf16());
    let start = |level, threads| Engine::new(EngineOptions { threads: Some(threads), simd: Some(level), cores: None });
    levels.flat_map(|level| [1, 5].map(|threads| start(level, threads).unwrap())).collect()
}

fn noise(len: usize, seed: u64) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..len).map(|_| 2.0 * random.f32() - 1.0).collect()
}

fn narrow(floats: &[f32]) -> Vec<bf16> {
    floats.iter().map(|&x| bf16::from_f32(x)).collect()
}

fn rounded(x: f32) -> f32 {
    bf16::from_f32(x).to_f32()
}

fn address<T>(elements: &[T]) -> Address {
    Address(elements.as_ptr().cast_mut().cast())
}

/// Memory full of NaN, which shows if a kernel relies on what it has not written.
fn poisoned(bytes: usize) -> PageBuffer {
    let buffer = PageBuffer::new(bytes).unwrap();
    // SAFETY: the buffer has this size.
    unsafe { buffer.start().0.write_bytes(0xff, bytes) };
    buffer
}

fn pack<T>(engine: &Engine, packing: &PanelPacking, from: &[T]) -> PageBuffer {
    let packed = poisoned(packing.floats() * size_of::<f32>());
    // SAFETY: each test passes the elements that it made the packing for.
    unsafe { packing.pack(engine, address(from), packed.start()) };
    packed
}

/// A dense matrix of results, to which a residual of `bf16` may be added. They are stored in `f32`, or else in `bf16`.
struct Results {
    columns: usize,
    wide: Address,
    narrow: Option<Address>,
    residual: Option<Address>,
}

impl RawEpilogue for Results {
    fn open(&self, _: usize, _: usize, region: &Region) -> OutputBlock {
        let plane = |start: Address, width: usize| {
            Plane::of_rows(start.at(0), self.columns as isize).from(region.rows.start, region.columns.start, width)
        };
        let terms = [self.residual.map(|residual| Term::Bf16(plane(residual, 2))), None];
        let block = OutputBlock::new(plane(self.wide, 4), PostOps { terms, ..PostOps::default() });
        OutputBlock { rounded: self.narrow.map(|narrow| plane(narrow, 2)), ..block }
    }

    unsafe fn close(&self, _: usize, _: &OutputBlock, _: &Region) {}
}

/// Runs a kernel as it is, and then with a residual and results in `bf16`.
#[track_caller]
fn check(
    engine: &Engine,
    workspace: Workspace,
    (expected, columns): (&[f32], usize),
    tolerance: f32,
    kernel: impl Fn(&Context<'_>, &Results),
) {
    let residual = narrow(&noise(expected.len(), 9));
    for is_narrow in [false, true] {
        let mut wide = vec![7.0f32; expected.len()];
        let mut halves = vec![bf16::ONE; expected.len()];
        let results = Results {
            columns,
            wide: Address(wide.as_mut_ptr().cast()),
            narrow: is_narrow.then_some(Address(halves.as_mut_ptr().cast())),
            residual: is_narrow.then_some(address(&residual)),
        };
        let scratch = poisoned(workspace.bytes(engine.threads()));
        let poller = InterruptPoller::current();
        // SAFETY: the scratch memory has the workspace's size.
        kernel(&unsafe { Context::new(engine, &poller, scratch.start(), workspace) }, &results);
        for (index, &sum) in expected.iter().enumerate() {
            let want = if is_narrow { sum + residual[index].to_f32() } else { sum };
            let got = if is_narrow { halves[index].to_f32() } else { wide[index] };
            let limit = tolerance + if is_narrow { want.abs() / 256.0 } else { 0.0 };
            let is_close = if want.is_finite() { (got - want).abs() <= limit } else { got == want };
            let place = (engine.level(), engine.threads(), index / columns, index % columns);
            assert!(is_close || got.is_nan() && want.is_nan(), "{got} is not {want} at {place:?} of {columns} columns");
        }
    }
}

#[test]
fn matmuls_of_every_size_of_tile() {
    for [m, k, n] in [[1, 2, 1], [3, 70, 200], [16, 32, 16], [17, 34, 33], [45, 1100, 81], [290, 18, 49], [5, 0, 3]] {
        let mut left = noise(m * k, 1);
        let right = noise(k * n, 2);
        if m > 16 {
            left[k] = f32::NAN;
            left[3 * k - 1] = f32::INFINITY;
        }
        let sum = |at: usize| (0..k).map(|i| rounded(left[at / n * k + i]) * rounded(right[i * n + at % n])).sum();
        let expected: Vec<f32> = (0..m * n).map(sum).collect();
        let left = narrow(&left);
        let [rows, weights] = [[m, k], [k, n]].map(|shape| Layout::dense(&shape));
        for engine in engines() {
            let packing = BatchedGemm::packing(&weights, GemmType::Bf16, engine.level());
            let mut workspace = Workspace::default();
            let gemm =
                BatchedGemm::new(&engine, GemmType::Bf16, &rows, &weights, Blocking::DEFAULT, &mut workspace).unwrap();
            for packed in [pack(&engine, &packing, &narrow(&right)), pack(&engine, &packing.of_f32(), &right)] {
                let right = PackedWeights { start: packed.start(), half: None };
                // SAFETY: the operands and the results have the planned sizes.
                check(&engine, workspace, (&expected, n), 1e-4, |context, results| unsafe {
                    gemm.run(context, address(&left), right, None, results)
                });
            }
        }
    }
}

#[test]
fn int8_matmuls_are_exact() {
    let mut random = fastrand::Rng::with_seed(3);
    for [m, k, n] in [[1, 1, 1], [32, 64, 32], [33, 67, 47], [70, 900, 150]] {
        let left: Vec<u8> = (0..m * k).map(|_| random.u8(..)).collect();
        let right: Vec<i8> = (0..k * n).map(|_| random.i8(-127..)).collect();
        let sum = |at: usize| (0..k).map(|i| i32::from(left[at / n * k + i]) * i32::from(right[i * n + at % n])).sum();
        let expected: Vec<i32> = (0..m * n).map(sum).collect();
        for engine in engines() {
            let mut sums = vec![0; m * n];
            Int8Matrix::new(&engine, &right, [k, n]).unwrap().multiply(&left, m, &mut sums).unwrap();
            assert_eq!(sums, expected, "{}", engine.level());
        }
    }
}

#[test]
fn convolutions_with_odd_channels_groups_and_strides() {
    for (channels, out_channels, groups, taps, stride) in [(3, 20, 1, 7, 2), (22, 35, 1, 3, 1), (12, 10, 2, 2, 3)] {
        let input = 13;
        let before = taps / 2;
        let output = (input + 2 * before - taps) / stride + 1;
        let axis = ConvAxis { input, output, taps, stride, dilation: 1, before };
        let shape = ConvShape { batch: 1, channels, out_channels, groups, vertical: axis, horizontal: axis };
        let own = channels / groups;
        let mut image = noise(input * input * channels, 4);
        image[(6 * input + 6) * channels] = f32::NAN;
        let weights = noise(out_channels * own * taps * taps, 5);
        let sum = |at: usize| {
            let pixel = at / out_channels;
            let filter = at % out_channels;
            let inside = |output: usize, tap: usize| (output * stride + tap).checked_sub(before).filter(|&i| i < input);
            let term = |i: usize| {
                let y = inside(pixel / output, i / taps % taps)?;
                let x = inside(pixel % output, i % taps)?;
                let channel = filter / (out_channels / groups) * own + i / (taps * taps);
                let weight = weights[filter * own * taps * taps + i];
                Some(rounded(image[(y * input + x) * channels + channel]) * rounded(weight))
            };
            (0..own * taps * taps).filter_map(term).sum()
        };
        let expected: Vec<f32> = (0..output * output * out_channels).map(sum).collect();
        let image = narrow(&image);
        let layout = Layout::dense(&[out_channels, own, taps, taps]);
        for engine in engines() {
            let packing = ConvPacking::new(ConvAlgorithm::Direct, &layout, DType::BF16, groups, engine.level());
            let packed = poisoned(packing.floats() * size_of::<f32>());
            // SAFETY: the packing was made for these weights.
            unsafe { packing.pack(&engine, address(&weights), packed.start()) };
            let mut workspace = Workspace::default();
            let plan =
                ConvPlan::new(&engine, ConvAlgorithm::Direct, shape, DType::BF16, Blocking::DEFAULT, &mut workspace);
            let plan = plan.unwrap();
            // SAFETY: the operands and the results have the planned sizes.
            check(&engine, workspace, (&expected, out_channels), 1e-4, |context, results| unsafe {
                plan.run(context, address(&image), packed.start(), None, results)
            });
        }
    }
}

/// Query `row` sees the keys from `2 · row` on. Those beyond the last key see none.
struct LaterKeys;

impl ScoreMod for LaterKeys {
    fn visible_keys(&self, rows: std::ops::Range<usize>) -> std::ops::Range<usize> {
        2 * rows.start..usize::MAX
    }

    unsafe fn apply(&self, _: usize, region: &Region, scores: Plane, multiply: &dyn Fn(&OutputBlock)) {
        multiply(&OutputBlock::new(scores, PostOps::default()));
        for (index, row) in region.rows.clone().enumerate() {
            for key in region.columns.start..region.columns.end.min(2 * row) {
                // SAFETY: the scores hold the region.
                unsafe { scores.at::<f32>(index, key - region.columns.start).write(f32::NEG_INFINITY) };
            }
        }
    }
}

#[test]
fn attention_with_odd_lengths_and_masked_keys() {
    for [rows, keys, head, width] in [[20, 33, 16, 5], [101, 197, 40, 70], [70, 160, 64, 150]] {
        let [q, k, v] =
            [(rows * head, 6), (keys * head, 7), (keys * width, 8)].map(|(len, seed)| narrow(&noise(len, seed)));
        let mut expected = Vec::new();
        for row in 0..rows {
            let score = |key: usize| (0..head).map(|i| q[row * head + i].to_f32() * k[key * head + i].to_f32()).sum();
            let weights: Vec<(usize, f32)> = (2 * row..keys).map(|key| (key, f32::exp(score(key)))).collect();
            let total: f32 = weights.iter().map(|(_, weight)| weight).sum();
            let result = |i: usize| weights.iter().map(|(key, w)| w / total * v[key * width + i].to_f32()).sum::<f32>();
            expected.extend((0..width).map(result));
        }
        let [queries, keys, values] =
            [[1, rows, head], [1, keys, head], [1, keys, width]].map(|shape| Layout::dense(&shape));
        let layout = AttentionLayout {
            queries: &queries,
            gemm_type: GemmType::Bf16,
            keys: &keys,
            values: &values,
            half: None,
            needs_packing: true,
            is_paged: false,
        };
        for engine in engines() {
            let k = pack(&engine, &FlashAttention::key_packing(&keys, GemmType::Bf16, engine.level()), &k);
            let v = pack(&engine, &FlashAttention::value_packing(&values, GemmType::Bf16, engine.level()), &v);
            let mut workspace = Workspace::default();
            let plan = FlashAttention::new(&engine, layout, true, &mut workspace).unwrap();
            // Each weight is rounded, by at most 2⁻⁸ of itself, and no value passes 1.
            // SAFETY: the operands and the results have the planned sizes.
            check(&engine, workspace, (&expected, width), 1.0 / 256.0, |context, results| unsafe {
                plan.run(context, address(&q), [k.start(), v.start()], None, &LaterKeys, results)
            });
        }
    }
}
