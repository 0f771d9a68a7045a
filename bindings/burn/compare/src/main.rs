//! Times burn-nn models on ferrule and on Flex, Burn's own CPU backend, and checks that the results agree.
//!
//! ```sh
//! cargo run --release --manifest-path bindings/burn/compare/Cargo.toml -- [PART OF A WORKLOAD'S NAME]
//! ```

mod models;

use std::time::{Duration, Instant};

use burn_autodiff::Autodiff;
use burn_core::module::AutodiffModule;
use burn_core::tensor::TensorData;
use burn_core::tensor::backend::Backend;
use burn_flex::Flex;
use burn_optim::{GradientsParams, Optimizer, SgdConfig};
use ferrule_burn::{Ferrule, FerruleDevice};

use self::models::{Encoder, Network, ResNet18};

const WARM_UP: usize = 3;
const ROUNDS: usize = 5;
const ROUND: Duration = Duration::from_millis(300);

/// The greatest difference between results, as a share of the greatest element.
const TOLERANCE: f32 = 1e-3;

/// One run, from an input in host memory to a result there.
type Run = Box<dyn FnMut(TensorData) -> TensorData>;

fn inference<B: Backend, N: Network<B> + 'static>(device: B::Device) -> Run {
    let network = N::seeded(&device);
    Box::new(move |input| network.forward(input, &device).into_data())
}

fn training<B: Backend, N: Network<Autodiff<B>> + AutodiffModule<Autodiff<B>> + 'static>(device: B::Device) -> Run {
    let mut network = N::seeded(&device);
    let mut optimizer = SgdConfig::new().init();
    Box::new(move |input| {
        let loss = network.forward(input, &device).square().mean();
        let gradients = GradientsParams::from_grads(loss.backward(), &network);
        network = optimizer.step(1e-5, network.clone(), gradients);
        loss.into_data()
    })
}

/// The runs on ferrule and on Flex.
macro_rules! runs {
    ($task:ident $network:ident) => {
        || [$task::<Ferrule, $network<_>>(FerruleDevice::Cpu), $task::<Flex, $network<_>>(Default::default())]
    };
}

type Workload = (&'static str, &'static [usize], fn() -> [Run; 2]);

const WORKLOADS: &[Workload] = &[
    ("ResNet-18, batch 1", &[1, 3, 224, 224], runs!(inference ResNet18)),
    ("ResNet-18, batch 4", &[4, 3, 224, 224], runs!(inference ResNet18)),
    ("Encoder, batch 1", &[1, 128, 384], runs!(inference Encoder)),
    ("Encoder, batch 4", &[4, 128, 384], runs!(inference Encoder)),
    ("ResNet-18, training on 4 of 96 × 96", &[4, 3, 96, 96], runs!(training ResNet18)),
    ("Encoder, training on 4", &[4, 128, 384], runs!(training Encoder)),
];

fn main() {
    let filter = std::env::args().nth(1).unwrap_or_default();
    println!("| Workload | ferrule, ms | Flex, ms | Speed | ferrule's warm-up, ms |");
    for (name, shape, runs) in WORKLOADS.iter().filter(|(name, ..)| name.contains(&filter)) {
        let mut rng = fastrand::Rng::with_seed(2);
        let input = TensorData::new((0..shape.iter().product()).map(|_| rng.f32() - 0.5).collect::<Vec<_>>(), *shape);
        let mut runs = runs();
        let warm_up = warm_up(&mut runs, &input);
        let rounds = [(); ROUNDS].map(|()| runs.each_mut().map(|run| round(run, &input)));
        let [ours, theirs] = [0, 1].map(|i| median(rounds.iter().map(|round| round[i]).collect()));
        println!("| {name} | {ours:.1} | {theirs:.1} | {:.2}× | {warm_up:.0} |", theirs / ours);
    }
}

/// The milliseconds that ferrule's first runs take together. Both backends must then give the same result.
fn warm_up(runs: &mut [Run; 2], input: &TensorData) -> f64 {
    let warm = |run: &mut Run| {
        let started = Instant::now();
        let last = (0..WARM_UP).fold(None, |_, _| Some(run(input.clone())));
        (last.iter().flat_map(TensorData::iter::<f32>).collect::<Vec<_>>(), milliseconds(started))
    };
    let [(ours, time), (theirs, _)] = runs.each_mut().map(warm);
    let allowed = TOLERANCE * ours.iter().fold(0.0, |greatest, x| x.abs().max(greatest));
    let agree = ours.len() == theirs.len() && ours.iter().zip(&theirs).all(|(a, b)| (a - b).abs() <= allowed);
    assert!(agree, "the results differ: they start with {} and {}", ours[0], theirs[0]);
    time
}

fn round(run: &mut Run, input: &TensorData) -> f64 {
    let begun = Instant::now();
    let mut times = Vec::new();
    while begun.elapsed() < ROUND {
        let input = input.clone();
        let started = Instant::now();
        run(input);
        times.push(milliseconds(started));
    }
    median(times)
}

fn milliseconds(since: Instant) -> f64 {
    since.elapsed().as_secs_f64() * 1e3
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}
