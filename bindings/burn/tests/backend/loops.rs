//! A loop compiles only a few graphs, and their constants never go stale.

use burn_tensor::Tensor;
use burn_tensor::backend::Backend;
use ferrule_burn::{Ferrule, statistics};

use crate::{CPU, Matrix, assert_close, noise, values};

fn gemv(row: &[f32], matrix: &[f32]) -> Vec<f32> {
    let columns = matrix.len() / row.len();
    (0..columns).map(|j| row.iter().enumerate().map(|(i, x)| x * matrix[i * columns + j]).sum()).collect()
}

fn check_matmul(weights: &Matrix) {
    let x = noise([1, weights.dims()[0]]);
    assert_close(&values(x.clone().matmul(weights.clone())), &gemv(&values(x), &values(weights.clone())));
}

#[test]
fn work_waits_for_a_read_and_runs_together() {
    let x = Tensor::<Ferrule, 1>::from_floats([1.0, 4.0], CPU);
    let roots = x.clone().sqrt();
    let total = (x * 2.0).sum();
    assert_eq!(statistics().runs, 0);
    assert_eq!((values(roots), values(total)), (vec![1.0, 2.0], vec![10.0]));
    assert_eq!(statistics().runs, 1);
}

#[test]
fn a_changing_scalar_compiles_twice() {
    let x = Tensor::<Ferrule, 1>::from_floats([1.0, 2.0, 3.0], CPU);
    for step in [0.0, 0.0, 1.0, 2.0, 0.0, 3.0] {
        assert_eq!(values(x.clone() * step + 0.5), [step + 0.5, 2.0 * step + 0.5, 3.0 * step + 0.5]);
    }
    assert_eq!(statistics().compilations, 2);
}

#[test]
fn weights_that_stay_are_packed_until_they_change() {
    for round in 1..=2 {
        let weights = noise([17, 5]);
        for _ in 0..40 {
            check_matmul(&weights);
        }
        assert_eq!((statistics().compilations, statistics().packed_runs), (1 + round, 38 * round));
    }
}

#[test]
fn weights_that_keep_changing_are_left_unpacked() {
    for _ in 0..30 {
        let weights = noise([19, 5]);
        for _ in 0..4 {
            check_matmul(&weights);
        }
    }
    assert_eq!(statistics().compilations, 2);
}

#[test]
fn an_input_that_comes_back_stays_an_input() {
    let weights = noise([23, 5]);
    let x = noise([1, 23]);
    for _ in 0..5 {
        values(x.clone().matmul(weights.clone()));
    }
    check_matmul(&weights);
    assert_eq!((statistics().compilations, statistics().packed_runs), (2, 4));
}

#[test]
fn a_loop_that_reads_nothing_is_flushed_in_the_same_place() {
    let mut x = Tensor::<Ferrule, 1>::zeros([7], CPU);
    for _ in 0..10_000 {
        x = (x + 3.0).abs() - 2.0;
    }
    assert!(statistics().runs >= 10 && statistics().compilations == 1, "{:?}", statistics());
    assert_eq!(values(x), [10_000.0; 7]);
}

#[test]
fn a_long_chain_of_views_is_computed() {
    let x = (0..1001).fold(Matrix::from_floats([[1.0, 2.0], [3.0, 4.0]], CPU), |x, _| x.transpose());
    Ferrule::sync(CPU).unwrap();
    assert_eq!(values(x), [1.0, 3.0, 2.0, 4.0]);
}

#[test]
fn threads_share_pending_work() {
    let shared = Tensor::<Ferrule, 1>::from_floats([1.0, 2.0, 3.0, 4.0, 5.0], CPU).square();
    std::thread::scope(|scope| {
        for offset in [1.0, 2.0, 3.0, 4.0] {
            let shared = shared.clone();
            scope.spawn(move || assert_eq!((shared + offset).sum().into_scalar(), 55.0 + 5.0 * offset));
        }
    });
}
