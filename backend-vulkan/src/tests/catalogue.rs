//! Compiles every kind of kernel at the sizes of real models, and runs none. `cargo xtask drivers` does this on drivers that have
//! no GPU behind them, and reads the dumps.

use ferrule_runtime::cache::Cache;
use ferrule_runtime::compiler::passes::canonicalize;
use ferrule_runtime::graph::DType::{self, BF16, F16, F32, I16, I32, I64, U8};
use ferrule_runtime::graph::{
    Algorithm, BinaryOp, BlockFormat, Builder, Cell, Graph, PoolOp, QuantizedWeights, Result, Tensor, Var, Window,
};
use ferrule_runtime::tune::Choices;
use ferrule_runtime::{Backend, Options, Precision};

use super::{configured, noise};
use crate::Vulkan;
use crate::kernels::coopmat::layout::{FragmentLayout, Layouts};
use crate::kernels::gemm_tile::GEMM_TILES;
use crate::probes::Probes;

/// If this variable is 1, kernels are made as they are for MoltenVK.
const MOLTENVK: &str = "FERRULE_TEST_MOLTENVK";

type Build = for<'g> fn(&'g Builder) -> Result<Var<'g>>;

/// One graph for each of the kernels that take most of a model's time.
const SAMPLE: &[(&str, Precision, Build)] = &[
    ("gemm", Precision::F32, |g| layer(g, F32, [1024, 768, 3072])),
    ("gemm f16", Precision::F16, |g| layer(g, F16, [1024, 768, 3072])),
    ("conv f16", Precision::F16, |g| conv(g, F16, [64, 64], 1)),
    ("decode 128", Precision::F32, |g| attention(g, F32, [4, 2048, 128])),
];

/// Their other forms.
const MAIN: &[(&str, Precision, Build)] = &[
    ("gemm small", Precision::F32, |g| layer(g, F32, [16, 4096, 256])),
    ("gemm odd", Precision::F32, |g| layer(g, F32, [197, 301, 1001])),
    ("gemm f16 small", Precision::F16, |g| layer(g, F32, [16, 4096, 256])),
    ("gemm bf16", Precision::Bf16, |g| layer(g, F32, [1024, 768, 768])),
    ("gemm int8", Precision::Auto, int8_matmul),
    ("gemv", Precision::F32, |g| layer(g, F32, [1, 2048, 2048])),
    ("conv", Precision::F32, |g| conv(g, F32, [64, 128], 2)),
    ("conv rgb", Precision::F32, |g| conv(g, F32, [3, 32], 2)),
    ("conv winograd", Precision::F32, |g| conv(g, F32, [256, 256], 1)),
    ("conv f16 strided", Precision::F16, |g| conv(g, F16, [64, 128], 2)),
    ("conv f16 rgb", Precision::F16, |g| conv(g, F32, [3, 32], 2)),
    ("attention 64", Precision::F32, |g| attention(g, F32, [1024, 1024, 64])),
    ("attention 128", Precision::F32, |g| attention(g, F32, [1024, 1024, 128])),
    ("attention f16 64", Precision::F16, |g| attention(g, F16, [1024, 1024, 64])),
    ("attention f16 128", Precision::F16, |g| attention(g, F16, [1024, 1024, 128])),
    ("decode 64", Precision::F32, |g| attention(g, F32, [1, 200, 64])),
    ("decode f16 128", Precision::F16, |g| attention(g, F16, [4, 8192, 128])),
    ("quantized gemv q4_k", Precision::Auto, |g| quantized(g, BlockFormat::Q4_K, 1)),
    ("quantized gemv q6_k", Precision::Auto, |g| quantized(g, BlockFormat::Q6_K, 1)),
    ("quantized gemv q8_0 f32", Precision::F32, |g| quantized(g, BlockFormat::Q8_0, 1)),
    ("quantized gemm q4_k", Precision::Auto, |g| quantized(g, BlockFormat::Q4_K, 512)),
    ("quantized gemm q6_k", Precision::Auto, |g| quantized(g, BlockFormat::Q6_K, 128)),
    ("quantized gemm q8_0", Precision::Auto, |g| quantized(g, BlockFormat::Q8_0, 16)),
];

/// The remaining kinds of kernel.
const OTHERS: &[(&str, Build)] = &[
    ("dequantize", |g| quantized(g, BlockFormat::Q4_0, 64)),
    ("naive gemm", |g| g.input("a", I64, [64, 64])?.matmul(g.input("b", I64, [64, 64])?)),
    ("long cache", |g| {
        let cache = g.input("cache", F32, [1, 1, 8192, 64])?;
        g.input("q", F32, [1, 1, 1, 64])?.attention(cache, cache, 0.125, None)
    }),
    ("depthwise", |g| image(g, F32, 64)?.conv(g.constant(noise(&[64, 1, 3, 3])), &same(1), 64)),
    ("pool", |g| image(g, F32, 64)?.pool(PoolOp::Max, &same(2))),
    ("functions", |g| rows(g, 1024)?.sin()?.gelu()?.tanh()?.log()?.cast(BF16)),
    ("softmax", |g| rows(g, 1000)?.softmax(-1)),
    ("long softmax", |g| g.input("x", F32, [1, 151_936])?.softmax(-1)),
    ("short norm", |g| rows(g, 128)?.layer_norm(-1, 1e-5)),
    ("long norm", |g| g.input("x", F32, [2, 1 << 18])?.layer_norm(-1, 1e-5)),
    ("sum", |g| rows(g, 1024)?.sum(&[1])),
    ("argmax", |g| rows(g, 1024)?.argmax(1)),
    ("scan", |g| rows(g, 1024)?.scan(BinaryOp::Add, 1)),
    ("short sort", |g| rows(g, 32)?.argsort(1, false)),
    ("long sort", |g| g.input("x", F32, [2, 8192])?.argsort(1, false)),
    ("gather", |g| rows(g, 64)?.gather(0, g.input("at", I64, [300])?)),
    ("scatter few", |g| rows(g, 64)?.scatter(0, g.input("at", I64, [3])?, g.input("new", F32, [3, 64])?, None)),
    ("scatter", |g| rows(g, 64)?.scatter(0, g.input("at", I32, [999])?, g.input("new", F32, [999, 64])?, None)),
    ("suppression", suppression),
    ("lstm", lstm),
];

fn rows(g: &Builder, len: usize) -> Result<Var<'_>> {
    g.input("x", F32, [512, len])
}

fn zeros<'g>(g: &'g Builder, dtype: DType, shape: &[usize]) -> Result<Var<'g>> {
    Ok(g.constant(Tensor::zeros(dtype, shape)?))
}

fn layer(g: &Builder, dtype: DType, [rows, k, columns]: [usize; 3]) -> Result<Var<'_>> {
    let product = g.input("x", dtype, [rows, k])?.matmul(zeros(g, dtype, &[k, columns])?)?;
    (product + g.input("bias", dtype, [columns])?)?.gelu()
}

fn int8_matmul(g: &Builder) -> Result<Var<'_>> {
    (g.input("x", U8, [512, 768])?.cast(I16)? - 128)?.matmul_integer(zeros(g, I16, &[768, 768])?)
}

fn image(g: &Builder, dtype: DType, channels: usize) -> Result<Var<'_>> {
    g.input("x", dtype, [8, 56, 56, channels])?.permute(&[0, 3, 1, 2])
}

fn same(stride: usize) -> [Window; 2] {
    [0, 1].map(|_| Window::new(3).strided(stride).padded(1, 1))
}

fn conv(g: &Builder, dtype: DType, [from, to]: [usize; 2], stride: usize) -> Result<Var<'_>> {
    let sums = image(g, dtype, from)?.conv(zeros(g, dtype, &[to, from, 3, 3])?, &same(stride), 1)?;
    (sums + g.input("bias", dtype, [to, 1, 1])?)?.relu()?.permute(&[0, 2, 3, 1])
}

fn attention(g: &Builder, dtype: DType, [queries, keys, head]: [usize; 3]) -> Result<Var<'_>> {
    let heads = |name, len: usize| g.input(name, dtype, [1, 32, len, head]);
    let bias = g.input("bias", dtype, [1, 1, queries, keys])?;
    heads("q", queries)?.attention(heads("k", keys)?, heads("v", keys)?, 0.125, Some(bias))
}

fn quantized(g: &Builder, format: BlockFormat, rows: usize) -> Result<Var<'_>> {
    let blocks = g.constant(format.encode(&Tensor::zeros(F32, [512, 2048])?)?);
    let x = (g.input("x", F32, [rows, 2048])?.rms_norm(-1, 1e-5)? * g.input("scale", F32, [2048])?)?;
    x.matmul_quantized(&QuantizedWeights::blocks(blocks, format)?.rounding_input())
}

fn suppression(g: &Builder) -> Result<Var<'_>> {
    let scores = g.input("scores", F32, [1, 3, 900])?;
    g.input("boxes", F32, [1, 900, 4])?.non_max_suppression(scores, g.scalar(F32, 0.5)?, 100)
}

fn lstm(g: &Builder) -> Result<Var<'_>> {
    let inputs = [
        g.input("gates", F32, [1, 6, 2, 256])?,
        zeros(g, F32, &[1, 64, 256])?,
        zeros(g, F32, &[1, 64])?,
        g.input("state", F32, [1, 2, 2, 64])?,
        g.input("is_valid", DType::Bool, [1, 6, 2])?,
    ];
    g.algorithm(Algorithm::Recurrent(Cell::Lstm), &inputs, F32, [1, 8, 2, 64])
}

fn graph(build: Build) -> Graph {
    let g = Builder::new();
    g.output("y", build(&g).unwrap()).unwrap();
    canonicalize(&g.finish()).unwrap()
}

/// Each case is dumped into a folder of its own.
fn options(name: &str, precision: Precision) -> Options {
    let mut options = Options::default();
    options.precision = precision;
    options.cache = Cache::disabled();
    options.dump = options.dump.map(|folder| folder.join(name));
    options
}

fn open() -> Vulkan {
    configured(GEMM_TILES, |adapter| {
        adapter.timestamp_bits = 0;
        if std::env::var_os(MOLTENVK).is_some_and(|value| value == "1") {
            adapter.features.metal = true;
            adapter.features.rounds_like_f16 = [true; 2];
            adapter.features.preserves_subnormals = [false; 3];
        }
    })
}

/// The device with fragments in which neighbouring threads hold neighbouring elements.
fn with_plain_layouts(vulkan: Vulkan) -> Vulkan {
    if let Some(fragment) = vulkan.context.device.adapter.fragment() {
        let layout = |columns: usize| {
            let len = fragment.rows * columns / fragment.subgroup;
            let places: Vec<_> = (0..len * fragment.subgroup).map(|i| i / len + i % len * fragment.subgroup).collect();
            FragmentLayout::new(&places, fragment.subgroup, columns).unwrap()
        };
        let layouts = Layouts { left: layout(fragment.k), sums: layout(fragment.columns) };
        vulkan.context.probes.assume_layouts(fragment, Some(layouts));
    }
    vulkan
}

/// Compiles the kernels that the device chooses, and gives the names of all candidates.
fn compile(vulkan: &Vulkan, graph: &Graph, options: &Options, candidate: Option<&str>) -> Vec<String> {
    let executable = vulkan.compile(graph, options).unwrap();
    let tunable = executable.tunable().unwrap();
    let kernels = tunable.schedule().kernels.len();
    let choices = match candidate {
        Some(name) => Choices::requesting(vec![Some(name.to_owned()); kernels]),
        None => Choices::listing(kernels),
    };
    if let Err(error) = tunable.bind_with(&Default::default(), &choices) {
        panic!("{:?}: {error}", options.dump);
    }
    (0..kernels).flat_map(|kernel| choices.offers(kernel)).cloned().collect()
}

#[test]
#[ignore = "`cargo xtask drivers` runs it"]
fn sample() {
    let vulkan = with_plain_layouts(open());
    for &(name, precision, build) in SAMPLE {
        compile(&vulkan, &graph(build), &options(name, precision), None);
    }
}

#[test]
#[ignore = "`cargo xtask drivers` runs it"]
fn every_kind() {
    let vulkan = with_plain_layouts(open());
    for &(name, precision, build) in SAMPLE.iter().chain(MAIN) {
        compile(&vulkan, &graph(build), &options(name, precision), None);
    }
    for &(name, build) in OTHERS {
        compile(&vulkan, &graph(build), &options(name, Precision::F32), None);
    }
    let device = &vulkan.context.device;
    let options = options("probes", Precision::F16);
    let timed = configured(GEMM_TILES, |_| {});
    timed.context.probes.find_limits(&timed.context.device, &options).unwrap();
    if let Some(fragment) = device.adapter.fragment() {
        Probes::default().find_layouts(device, fragment, &options).unwrap();
        let without_layouts = super::with_tiles(&vulkan, |context| context.probes.assume_layouts(fragment, None));
        compile(&without_layouts, &graph(|g| attention(g, F16, [1024, 1024, 128])), &options, None);
    }
}

#[test]
#[ignore = "`cargo xtask drivers --tiles` runs it"]
fn every_tile() {
    let vulkan = with_plain_layouts(open());
    for &(name, precision, build) in SAMPLE.iter().chain(MAIN) {
        let graph = graph(build);
        for candidate in compile(&vulkan, &graph, &options(name, precision), None) {
            if !candidate.contains("split-") {
                compile(&vulkan, &graph, &options(&format!("{name}, {candidate}"), precision), Some(&candidate));
            }
        }
    }
}
