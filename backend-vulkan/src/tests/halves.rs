//! Half precision, on tensor cores where the device has them. Operands are multiples of 1/8, which `f16` holds exactly,
//! so that GEMMs can be checked to the accuracy of `f32`.

use std::sync::Arc;

use ferrule_runtime::cache::Cache;
use ferrule_runtime::graph::{self, DType, Graph, Node, ReduceOp, Tensor, Var, Window, interpret};
use ferrule_runtime::suite::Suite;
use ferrule_runtime::{Backend, DeviceInfo, Executable, Options, Precision, Session};

use super::{ONE_CORE, VULKAN, configured, graph_of, noise, with_tiles};
use crate::kernels::coopmat::conv_tile::ConvTile;
use crate::kernels::gemm_tile::GEMM_TILES;
use crate::{Feature, Vulkan};

/// A software driver takes seconds to compile each kernel on tensor cores, so it gets a sample of them.
pub(super) fn is_software() -> bool {
    VULKAN.context.device.adapter.limits.software
}

pub(super) fn eighths(shape: &[usize]) -> Tensor {
    let noise = noise(shape);
    Tensor::from_fn(DType::F32, shape, |i| (8.0 * noise.at(i).to_f64()).round() / 8.0).unwrap()
}

fn session(vulkan: &Vulkan, graph: Graph, precision: Precision) -> Session {
    let mut options = Options::default();
    options.precision = precision;
    options.cache = Cache::disabled();
    options.strict = true;
    Session::new(graph, [Arc::new(vulkan.clone()) as _], options).unwrap()
}

fn run(session: &Session, inputs: &[Tensor]) -> Tensor {
    session.run(inputs.iter().enumerate().map(|(i, input)| (i.to_string(), input))).unwrap().into_vec().remove(0)
}

/// The greatest error in half precision, as a share of the greatest result.
pub(super) fn error<const N: usize>(
    vulkan: &Vulkan,
    inputs: [Tensor; N],
    formula: impl for<'g> FnOnce([Var<'g>; N]) -> graph::Result<Var<'g>>,
) -> f64 {
    error_at(Precision::F16, vulkan, inputs, formula)
}

fn error_at<const N: usize>(
    precision: Precision,
    vulkan: &Vulkan,
    inputs: [Tensor; N],
    formula: impl for<'g> FnOnce([Var<'g>; N]) -> graph::Result<Var<'g>>,
) -> f64 {
    let graph = graph_of(&inputs, formula);
    let expected = interpret(&graph, &inputs).unwrap().remove(0);
    let got = run(&session(vulkan, graph, precision), &inputs);
    let errors = got.scalars().zip(expected.scalars()).map(|(a, b)| (a.to_f64() - b.to_f64()).abs());
    let abs_max = expected.scalars().map(|value| value.to_f64().abs()).fold(0.0, f64::max);
    errors.max_by(f64::total_cmp).unwrap() / abs_max
}

#[test]
fn every_coopmat_tile_multiplies_and_convolves() {
    let is_required = std::env::var_os("FERRULE_TEST_MATRIX_UNITS").is_some();
    assert!(!is_required || !VULKAN.context.coopmat_tiles.is_empty(), "the device has no tensor cores");
    for (number, &tile) in VULKAN.context.coopmat_tiles.iter().enumerate().step_by(if is_software() { 3 } else { 1 }) {
        let vulkan = with_tiles(&ONE_CORE, |context| context.coopmat_tiles = vec![tile]);
        let rows = tile.height() + 1;
        let columns = tile.width() + 8;
        let k = 3 * tile.k() + 8 * (number % 3);
        let operands = [eighths(&[2, rows, k]), eighths(&[columns])];
        let aligned = error(&vulkan, operands, |[a, bias]| {
            (a.abs()?.matmul(a.builder().constant(eighths(&[k, columns])))? + bias)?.relu()
        });
        assert_eq!(aligned, 0.0, "{tile:?}");
        if is_software() && number == 0 {
            continue;
        }
        // Odd sizes take the scalar loads and stores.
        let windows = [Window::new(3).padded(1, 1), Window::new(5).strided(2).padded(2, 1)];
        let odd = error(&vulkan, [eighths(&[2, 5, 9, 17]), eighths(&[7, 5, 3, 5])], |[x, w]| x.conv(w, &windows, 1));
        assert_eq!(odd, 0.0, "{tile:?}");
    }
}

#[test]
fn every_direct_convolution_tile_convolves() {
    let device = configured(GEMM_TILES, |adapter| adapter.limits.cores = 32);
    for &tile in VULKAN.context.conv_tiles.iter().skip(is_software().into()).step_by(if is_software() { 4 } else { 1 })
    {
        let vulkan = with_tiles(&device, |context| {
            context.coopmat_tiles = vec![tile];
            context.conv_tiles = vec![tile];
        });
        // Two images and two groups. Only the channels are a multiple of the tile.
        let [height, width] = ConvTile { tile, taps: [3, 2] }.pixels();
        let channels = 2 * tile.k();
        let f16_tensor = |shape: &[usize]| eighths(shape).cast(DType::F16).unwrap();
        let inputs = [f16_tensor(&[2, height + 1, width + 3, 2 * channels])];
        let graph = graph_of(&inputs, |[x]| {
            let weights = x.builder().constant(f16_tensor(&[2 * (tile.width() + 4), channels, 3, 2]));
            x.permute(&[0, 3, 1, 2])?
                .conv(weights, &[Window::new(3).padded(2, 1), Window::new(2).padded(0, 1)], 2)?
                .relu()
        });
        let names =
            Suite::new(Arc::new(vulkan)).requiring(|_| true).check_candidates(&graph, &[inputs.into()]).unwrap();
        for is_split in [false, true] {
            assert!(
                names.iter().any(|name| name.contains("direct conv") && name.contains("split") == is_split),
                "{names:?}"
            );
        }
    }
}

#[test]
fn operands_of_any_layout_are_exact() {
    let many_cores = configured(GEMM_TILES, |adapter| adapter.limits.cores = 1000);
    let errors = [
        error(&VULKAN, [eighths(&[3, 20]), eighths(&[20, 12])], |[a, b]| a.matmul(b)),
        error(&VULKAN, [eighths(&[2, 520, 24]), eighths(&[520, 24])], |[a, b]| a.matmul(b.transpose(0, 1)?)),
        error(&VULKAN, [eighths(&[1, 900])], |[a]| a.matmul(a.builder().constant(eighths(&[900, 37])))),
        error(&many_cores, [eighths(&[5, 8200]), eighths(&[8200, 12])], |[a, b]| a.matmul(b)? + 1.0),
        error(&VULKAN, [eighths(&[2, 16, 7, 9])], |[x]| {
            let same = [Window::new(3).padded(1, 1), Window::new(3).strided(2).padded(1, 1)];
            x.conv(x.builder().constant(eighths(&[20, 8, 3, 3])), &same, 2)
        }),
    ];
    assert_eq!(errors, [0.0; 5]);
}

#[test]
fn what_would_overflow_is_not_rounded() {
    let large = || Tensor::from_fn(DType::F32, [32, 8], |i| 1e5 * (i % 5) as f64).unwrap();
    let errors = [
        error(&VULKAN, [eighths(&[4, 32])], |[a]| a.matmul(a.builder().constant(large()))),
        error(&VULKAN, [eighths(&[4, 32]), eighths(&[32, 8])], |[a, b]| (a.matmul(b)? * 1e6)?.softmax(-1)),
        error(&VULKAN, [eighths(&[4, 2]), eighths(&[2, 8])], |[a, b]| (a * 1e6)?.matmul(b)),
    ];
    assert!(errors.iter().all(|&error| error < 1e-5), "{errors:?}");
}

pub(super) fn attend<'g>([queries, keys, values, mask]: [Var<'g>; 4]) -> graph::Result<Var<'g>> {
    let mask = (mask.less(0.5)?.cast(mask.dtype())? - 1.0)? * 60000.0;
    ((queries.matmul(keys.transpose(1, 2)?)? * 0.125)? + mask?)?.softmax(-1)?.matmul(values)
}

/// The device with half precision allowed, which the suite's options do not ask for.
struct Rounding;

impl Backend for Rounding {
    fn device(&self) -> DeviceInfo {
        VULKAN.device()
    }

    fn supports(&self, node: Node<'_>) -> bool {
        VULKAN.supports(node)
    }

    fn compile(&self, graph: &Graph, options: &Options) -> ferrule_runtime::Result<Box<dyn Executable>> {
        let mut options = options.clone();
        options.precision = Precision::F16;
        VULKAN.compile(graph, &options)
    }
}

#[test]
fn every_flash_attention_tile_attends() {
    let suite = Suite::new(Arc::new(Rounding)).requiring(|_| true);
    let inputs = |len: usize| [[2, 37, 32], [2, len, 32], [2, len, 48], [1, 37, len]].map(|shape| noise(&shape));
    let error = error(&VULKAN, inputs(131), attend);
    assert!(error < 2e-3, "{error}");
    if !VULKAN.context.coopmat_tiles.is_empty() && !is_software() {
        let f16_inputs = inputs(140).map(|input| input.cast(DType::F16).unwrap());
        let names = suite.check_candidates(&graph_of(&f16_inputs, attend), &[f16_inputs.into()]).unwrap();
        assert!(names.iter().any(|name| name.contains("coopmat")), "{names:?}");
    }
}

#[test]
fn attention_takes_any_head_size_with_or_without_known_layouts() {
    let unknown = configured(GEMM_TILES, |adapter| adapter.features.fragment_layouts = false);
    let heads: &[[usize; 2]] =
        if is_software() { &[[12, 10]] } else { &[[12, 10], [40, 40], [80, 24], [120, 160], [256, 256]] };
    for vulkan in [&*VULKAN, &unknown] {
        for (&[qk, v], len) in heads.iter().zip([72, 131, 200, 77, 64]) {
            let inputs = [[2, 70, qk], [2, len, qk], [2, len, v], [1, 70, len]].map(|shape| noise(&shape));
            let error = error(vulkan, inputs, attend);
            assert!(error < 2e-3, "{error} with heads of {qk} and {v}");
        }
    }
}

#[test]
fn causal_attention_skips_keys_and_gives_zeros_for_a_query_without_any() {
    let len = 300;
    let bias = Tensor::from_fn(DType::F32, [len, len], |i| if i % len < i / len { 0.0 } else { f64::NEG_INFINITY });
    let inputs = [noise(&[2, len, 16]), noise(&[2, len, 16]), noise(&[2, len, 16]), bias.unwrap()];
    let error = error(&VULKAN, inputs, |[queries, keys, values, bias]| {
        let weights = (queries.matmul(keys.transpose(1, 2)?)? + bias)?.softmax(-1)?;
        weights.is_nan()?.select(weights.builder().scalar(DType::F32, 0)?, weights)?.matmul(values)
    });
    assert!(error < 2e-3, "{error}");
}

#[test]
fn bf16_rounds_operands_and_has_the_range_of_f32() {
    let inputs = || [eighths(&[2, 70, 64]), eighths(&[64, 72])];
    let large = error_at(Precision::Bf16, &VULKAN, inputs(), |[a, b]| (a * 1048576.0)?.matmul(b));
    assert_eq!(large, 0.0);
    let error = error_at(Precision::Bf16, &VULKAN, [noise(&[2, 70, 64]), noise(&[64, 64])], layer);
    let is_rounded = VULKAN.context.device.adapter.fragment_of(DType::BF16).is_some();
    assert!(error < 1e-2 && (error > 1e-5) == is_rounded, "{error}");
    super::check(&VULKAN, inputs().map(|input| input.cast(DType::BF16).unwrap()), |[a, b]| a.matmul(b));
}

#[test]
fn an_overflow_that_makes_a_nan_names_its_node() {
    let inputs = [eighths(&[20, 32]), eighths(&[32, 16])];
    let session_of = |keeps_nan: bool| {
        let graph = graph_of(&inputs, |[a, b]| {
            a.builder().set_origins(&[graph::Origin::new("gain", "Mul")]);
            let large = (a * 1e6)?;
            a.builder().set_origins(&[graph::Origin::new("product", "MatMul")]);
            let product = large.softmax(-1)?.matmul(b)? + large.matmul(b)?;
            if keeps_nan { product } else { product?.is_nan()?.cast(DType::F32) }
        });
        session(&VULKAN, graph, Precision::F16)
    };
    let named = || inputs.iter().enumerate().map(|(i, input)| (i.to_string(), input));
    let failing = session_of(true);
    let message = failing.run(named()).unwrap_err().to_string();
    assert!(message.contains("gain") && message.contains("65,504"), "{message}");
    let small = [Tensor::zeros(DType::F32, [20, 32]).unwrap(), inputs[1].clone()];
    assert!(run(&failing, &small).scalars().all(|value| value.to_f64().is_finite()));
    session_of(false).run(named()).unwrap();
}

#[test]
fn rough_activations_are_within_the_rounding_of_f16() {
    let x = Tensor::from_fn(DType::F32, [4001], |i| (i as f64 - 2000.0) / 128.0).unwrap();
    super::check(&VULKAN, [x.cast(DType::F16).unwrap()], |[x]| {
        x.builder().concat(&[x.gelu()?, x.gelu_tanh()?, x.sigmoid()?], 0)
    });
}

#[test]
fn narrow_groups_and_volumes_are_exact() {
    let same = Window::new(3).padded(1, 1);
    let grouped = error(&VULKAN, [eighths(&[2, 24, 7, 9])], |[x]| {
        x.conv(x.builder().constant(eighths(&[18, 4, 3, 3])), &[same.clone(), same.clone()], 6)
    });
    let volume = error(&VULKAN, [eighths(&[2, 8, 5, 6, 7])], |[x]| {
        let windows = [Window::new(2).strided(2).padded(1, 0), same.clone(), same.clone()];
        x.conv(x.builder().constant(eighths(&[16, 8, 2, 3, 3])), &windows, 1)
    });
    assert_eq!([grouped, volume], [0.0; 2]);
}

fn layer<'g>([x, weights]: [Var<'g>; 2]) -> graph::Result<Var<'g>> {
    let normal = (x / ((x * x)?.reduce(ReduceOp::Mean, &[2])? + 1e-5)?.sqrt()?)?;
    let heads = (normal.matmul(weights)? * 0.1)?;
    heads.matmul(heads.transpose(1, 2)?)?.softmax(-1)?.matmul(heads)? + x
}

#[test]
fn each_missing_feature_has_a_fallback() {
    for feature in [Feature::CooperativeMatrix, Feature::Subgroups, Feature::F16] {
        let mut features = VULKAN.context.device.adapter.features;
        feature.disable(&mut features);
        let lacks_it_anyway = features == VULKAN.context.device.adapter.features;
        let vulkan = if lacks_it_anyway {
            VULKAN.clone()
        } else {
            configured(GEMM_TILES, |adapter| adapter.features = features)
        };
        let error = error(&vulkan, [noise(&[2, 20, 64]), noise(&[64, 64])], layer);
        assert!(vulkan.context.coopmat_tiles.is_empty() && error < 2e-3, "{error}");
    }
}

#[test]
fn repeats_give_the_same_bits() {
    let (batch, repeats) = if is_software() { (1, 3) } else { (64, 1000) };
    let inputs = [noise(&[batch, 197, 64]), noise(&[64, 64])];
    let session = session(&VULKAN, graph_of(&inputs, layer), Precision::F16);
    let first = run(&session, &inputs);
    assert!((0..repeats).all(|_| run(&session, &inputs) == first));
}
