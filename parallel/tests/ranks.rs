//! Two processes under Open MPI, on this machine alone.

use std::process::Command;

use ferrule_parallel::collective::{Collectives, Mpi};
use ferrule_runtime::Result;
use ferrule_runtime::graph::Tensor;

/// Starts itself again as the ranks.
#[test]
fn ranks_communicate_fail_and_exit() -> Result<()> {
    if std::env::var_os("OMPI_COMM_WORLD_RANK").is_some() {
        return as_a_rank();
    }
    let flags =
        "-n 2 --oversubscribe --timeout 120 --mca btl self,tcp --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo";
    let mut mpirun = Command::new("mpirun");
    mpirun.envs([("OMPI_ALLOW_RUN_AS_ROOT", "1"), ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")]);
    let output = mpirun.args(flags.split(' ')).arg(std::env::current_exe().unwrap()).output().unwrap();
    let out = String::from_utf8_lossy(&output.stdout);
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && out.matches("1 passed").count() == 2, "{out}{errors}");
    Ok(())
}

fn as_a_rank() -> Result<()> {
    let mpi = Mpi::init()?;
    assert!(Mpi::init().is_err_and(|error| error.to_string().contains("already started")));
    let rank = mpi.rank();
    let other = 1 - rank;

    // Both send before either receives: nothing, one element, and several chunks with a remainder.
    let world = mpi.round();
    let lens = [0, 1, (33 << 20) + 5];
    let pattern = |len: usize, rank: usize| {
        let mut bytes = (0..251 - rank as u8).collect::<Vec<_>>().repeat(len / 250 + 1);
        bytes.truncate(len);
        Tensor::vector(bytes)
    };
    for len in lens {
        world.send(other, &pattern(len, rank))?;
    }
    for len in lens {
        assert!(world.receive(other)? == pattern(len, other), "{len} bytes");
    }

    // A failure wakes a waiting receiver, and what is left of its round does not reach the next.
    let world = mpi.round();
    world.send(other, &Tensor::scalar(0))?;
    if rank == 1 {
        world.fail("it is on fire");
    }
    assert_eq!(world.receive(rank).unwrap_err().to_string(), "rank 1: it is on fire");
    assert_eq!(mpi.round().all_reduce(&Tensor::scalar(rank as i32 + 1))?, Tensor::scalar(3));

    if rank == 0 {
        assert!(mpi.round().receive(1).unwrap_err().to_string().starts_with("rank 1: it has ended"));
    }
    Ok(())
}
