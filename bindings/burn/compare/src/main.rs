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

const WARM_UP_RUNS: usize = 3;
const ROUNDS: usize = 5;
const ROUND_TIME: Duration = Duration::from_millis(300);

/// The largest allowed difference between results, relative to the largest element.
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

struct Workload {
    name: &'static str,
    input_shape: &'static [usize],
    /// Builds the runs on ferrule and on Flex.
    runs: fn() -> [Run; 2],
}

const WORKLOADS: &[Workload] = &[
    Workload { name: "ResNet-18, batch 1", input_shape: &[1, 3, 224, 224], runs: runs!(inference ResNet18) },
    Workload { name: "ResNet-18, batch 4", input_shape: &[4, 3, 224, 224], runs: runs!(inference ResNet18) },
    Workload { name: "Encoder, batch 1", input_shape: &[1, 128, 384], runs: runs!(inference Encoder) },
    Workload { name: "Encoder, batch 4", input_shape: &[4, 128, 384], runs: runs!(inference Encoder) },
    Workload {
        name: "ResNet-18, training on 4 of 96 × 96",
        input_shape: &[4, 3, 96, 96],
        runs: runs!(training ResNet18),
    },
    Workload { name: "Encoder, training on 4", input_shape: &[4, 128, 384], runs: runs!(training Encoder) },
];

fn main() {
    let filter = std::env::args().nth(1).unwrap_or_default();
    println!("| Workload | ferrule, ms | Flex, ms | Speed | ferrule's warm-up, ms |");
    for Workload { name, input_shape, runs } in WORKLOADS.iter().filter(|workload| workload.name.contains(&filter)) {
        let mut rng = fastrand::Rng::with_seed(2);
        let values: Vec<_> = (0..input_shape.iter().product()).map(|_| rng.f32() - 0.5).collect();
        let input = TensorData::new(values, *input_shape);
        let [mut ferrule, mut flex] = runs();

        let (ferrule_result, warm_up_ms) = warm_up(&mut ferrule, &input);
        let (flex_result, _) = warm_up(&mut flex, &input);
        assert_close(&ferrule_result, &flex_result);

        // The backends alternate, since a machine's speed drifts.
        let mut ferrule_times = Vec::new();
        let mut flex_times = Vec::new();
        for _ in 0..ROUNDS {
            ferrule_times.push(time_one_round(&mut ferrule, &input));
            flex_times.push(time_one_round(&mut flex, &input));
        }
        let ferrule_ms = median(ferrule_times);
        let flex_ms = median(flex_times);
        println!("| {name} | {ferrule_ms:.1} | {flex_ms:.1} | {:.2}× | {warm_up_ms:.0} |", flex_ms / ferrule_ms);
    }
}

/// The result of the last warm-up run, and the milliseconds that all of them take together.
fn warm_up(run: &mut Run, input: &TensorData) -> (Vec<f32>, f64) {
    let started = Instant::now();
    for _ in 1..WARM_UP_RUNS {
        run(input.clone());
    }
    let result = run(input.clone()).iter::<f32>().collect();
    (result, milliseconds(started))
}

fn assert_close(ours: &[f32], theirs: &[f32]) {
    let allowed = TOLERANCE * ours.iter().fold(0.0, |largest, x| x.abs().max(largest));
    let agree = ours.len() == theirs.len() && ours.iter().zip(theirs).all(|(a, b)| (a - b).abs() <= allowed);
    assert!(agree, "the results differ: they start with {} and {}", ours[0], theirs[0]);
}

/// The median milliseconds of a run.
fn time_one_round(run: &mut Run, input: &TensorData) -> f64 {
    let round_start = Instant::now();
    let mut times = Vec::new();
    while round_start.elapsed() < ROUND_TIME {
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
