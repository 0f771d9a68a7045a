use std::time::Duration;

use ferrule_runtime::graph::DType;
use ferrule_runtime::{ErrorKind, Interrupt};

use super::mailbox::{Letter, Mailbox};
use super::*;

fn on_each<T: Send>(count: usize, work: impl Fn(Endpoint) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let ranks: Vec<_> = threads(count).into_iter().map(|all| scope.spawn(|| work(all))).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

fn counting<const RANK: usize>(dtype: DType, shape: [usize; RANK], factor: usize) -> Tensor {
    Tensor::from_fn(dtype, shape, |i| (i % 50 * factor) as i64).unwrap()
}

#[test]
fn sums_of_any_size_and_type_reach_every_rank() {
    for (dtype, len) in [(DType::F32, 0), (DType::F32, 10_001), (DType::F16, 7), (DType::I64, 5000), (DType::I32, 2)] {
        let sums = on_each(3, |all| all.all_reduce(&counting(dtype, [len, 1], all.rank() + 1)).unwrap());
        assert!(sums.iter().all(|sum| *sum == counting(dtype, [len, 1], 6)), "{len} of {dtype}");
    }
}

#[test]
fn uneven_shares_are_scattered_and_gathered() {
    on_each(3, |all| {
        let own = all.reduce_scatter(&counting(DType::F32, [4, 2, 3], 1), 1).unwrap();
        assert_eq!(*own.shape(), [4, usize::from(all.rank() < 2), 3]);
        assert_eq!(all.all_gather(&own, 1).unwrap(), counting(DType::F32, [4, 2, 3], 3));
        assert_eq!(all.broadcast(1, &Tensor::scalar(all.rank() as i32)).unwrap(), Tensor::scalar(1));
    });
}

#[test]
fn tensors_that_do_not_fit_are_errors() {
    on_each(2, |all| {
        let own = counting(DType::F32, [all.rank() + 1, 2], 1);
        assert!(all.all_reduce(&own).unwrap_err().to_string().contains("f32 [1, 2] and f32 [2, 2]"));
        assert!(all.all_gather(&own, 1).is_err() && all.reduce_scatter(&own, 2).is_err() && all.send(2, &own).is_err());
    });
}

#[test]
fn a_rank_that_fails_or_ends_is_named_to_those_who_wait() {
    let wait = |all: &Endpoint| all.receive(2).unwrap_err().to_string();
    let failed = on_each(3, |all| {
        (all.rank() == 2).then(|| all.fail("it is on fire"));
        wait(&all)
    });
    assert_eq!(failed, ["rank 2: it is on fire"; 3]);
    assert!(on_each(3, |all| all.rank() == 2 || wait(&all).starts_with("rank 2: it has ended")).iter().all(|&is| is));
}

#[test]
fn a_deadline_ends_the_wait_for_a_rank_that_hangs() {
    let ranks = threads(2);
    let error = Interrupt::after(Duration::from_millis(1)).watch(|| ranks[0].receive(1)).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::DeadlinePassed);
}

#[test]
fn a_failed_round_leaves_nothing_to_the_next() {
    let mailbox = Mailbox::new(1);
    let letter = |round: u64| Letter::Tensor(round, Ok(Tensor::scalar(round)));
    for letter in [letter(0), Letter::Failed(0, "no".into()), letter(1), letter(2)] {
        mailbox.deliver(0, letter);
    }
    let take = |round| mailbox.take(0, round, &["rank 0".into()]).map_err(|error| error.to_string());
    assert_eq!(take(0), Err("rank 0: no".into()));
    assert_eq!(take(1), Ok(Tensor::scalar(1u64)));
    assert!(take(1).is_err());
}
