use std::sync::Arc;
use std::time::Duration;

use ferrule_runtime::graph::DType;
use ferrule_runtime::{Error, ErrorKind, Interrupt};
use parking_lot::Mutex;

use super::mailbox::{Mailbox, Message};
use super::*;

fn on_each_rank<T: Send>(count: usize, work: impl Fn(Endpoint) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let ranks: Vec<_> = threads(count).into_iter().map(|world| scope.spawn(|| work(world))).collect();
        ranks.into_iter().map(|rank| rank.join().unwrap()).collect()
    })
}

fn counting<const RANK: usize>(dtype: DType, shape: [usize; RANK], factor: usize) -> Tensor {
    Tensor::from_fn(dtype, shape, |i| (i % 50 * factor) as i64).unwrap()
}

#[test]
fn sums_of_any_size_and_type_reach_every_rank() {
    for (dtype, len) in [(DType::F32, 0), (DType::F32, 20_001), (DType::F16, 7), (DType::I64, 9000), (DType::I32, 2)] {
        let sums = on_each_rank(3, |world| world.all_reduce(&counting(dtype, [len, 1], world.rank() + 1)).unwrap());
        assert!(sums.iter().all(|sum| *sum == counting(dtype, [len, 1], 6)), "{len} of {dtype}");
    }
}

#[test]
fn uneven_slices_are_scattered_and_gathered() {
    on_each_rank(3, |world| {
        let local = world.reduce_scatter(&counting(DType::F32, [4, 2, 3], 1), 1).unwrap();
        assert_eq!(*local.shape(), [4, usize::from(world.rank() < 2), 3]);
        assert_eq!(world.all_gather(&local, 1).unwrap(), counting(DType::F32, [4, 2, 3], 3));
        assert_eq!(world.broadcast(1, &Tensor::scalar(world.rank() as i32)).unwrap(), Tensor::scalar(1));
    });
}

fn in_turns<T: Send>(world: &Endpoint, work: impl Fn(usize, &Arc<Endpoint>) -> Result<T> + Sync) -> [Result<T>; 2] {
    std::thread::scope(|scope| world.interleave(&work).map(|task| scope.spawn(task)).map(|side| side.join().unwrap()))
}

#[test]
fn two_threads_of_a_rank_take_turns_and_get_their_own_sums() {
    on_each_rank(3, |world| {
        let order = Mutex::new(Vec::new());
        // The first side's all-reduces take two steps, and the second's one.
        let results = in_turns(&world, |side, world| {
            for _ in 0..2 {
                order.lock().push(side);
                let part = |factor| counting(DType::F32, [[20_000, 7][side]], factor);
                assert_eq!(world.all_reduce(&part(world.rank() + 1))?, part(6));
            }
            Ok(())
        });
        assert!(results.iter().all(Result::is_ok));
        assert_eq!(*order.lock(), [0, 1, 1, 0]);
    });
}

#[test]
fn a_thread_that_fails_stops_its_partner() {
    let ranks = threads(2);
    for failing in 0..2 {
        let results = in_turns(&ranks[0], |side, world| {
            if side == failing { Err(Error::Input("no".into())) } else { world.all_reduce(&Tensor::scalar(1)) }
        });
        let is_abandoned = results.map(|result| is_caused_by::<Abandoned>(&result.unwrap_err()));
        assert_eq!(is_abandoned, [failing == 1, failing == 0]);
    }
}

#[test]
fn tensors_that_do_not_fit_are_errors() {
    on_each_rank(2, |world| {
        let local = counting(DType::F32, [world.rank() + 1, 2], 1);
        assert!(world.all_reduce(&local).unwrap_err().to_string().contains("f32 [1, 2] and f32 [2, 2]"));
        assert!(
            world.all_gather(&local, 1).is_err()
                && world.reduce_scatter(&local, 2).is_err()
                && world.send(2, &local).is_err()
        );
    });
}

#[test]
fn a_rank_that_fails_or_ends_is_named_to_those_who_wait() {
    let wait = |world: &Endpoint| world.receive(2).unwrap_err().to_string();
    let failed = on_each_rank(3, |world| {
        if world.rank() == 2 {
            world.fail("it is on fire");
        }
        wait(&world)
    });
    assert_eq!(failed, ["rank 2: it is on fire"; 3]);
    assert!(
        on_each_rank(3, |world| world.rank() == 2 || wait(&world).starts_with("rank 2: it has ended"))
            .iter()
            .all(|&is| is)
    );
}

#[test]
fn errors_that_another_rank_causes_are_told_by_their_type() {
    let mut ranks = threads(2);
    drop(ranks.pop());
    assert!(is_caused_by::<PeerError>(&ranks[0].receive(1).unwrap_err()));
    ranks[0].fail("it is on fire");
    assert!(is_caused_by::<PeerError>(&ranks[0].receive(0).unwrap_err()));
    // A name that looks like a rank's is not enough.
    assert!(!is_caused_by::<PeerError>(&Error::device("rank 1", "it is on fire")));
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
    let message = |round: u64| Message::Tensor { round, tensor: Ok(Tensor::scalar(round).into()) };
    for message in [message(0), Message::Failed { round: 0, reason: "no".into() }, message(1), message(2)] {
        mailbox.deliver(0, message);
    }
    let receive = |round| {
        mailbox.receive(0, round, &["rank 0".into()]).and_then(|data| data.to_host()).map_err(|error| error.to_string())
    };
    assert_eq!(receive(0), Err("rank 0: no".into()));
    assert_eq!(receive(1), Ok(Tensor::scalar(1u64)));
    assert!(receive(1).is_err());
}
