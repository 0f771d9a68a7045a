//! Three processes under Open MPI, on this machine alone.

use std::process::Command;

use ferrule_parallel::collective::{Collectives, Mpi};
use ferrule_runtime::Result;
use ferrule_runtime::graph::{DType, Tensor};

/// Starts itself again as the ranks.
#[test]
fn ranks_communicate_fail_and_exit() -> Result<()> {
    if std::env::var_os("OMPI_COMM_WORLD_RANK").is_some() {
        return as_a_rank();
    }
    let flags =
        "-n 3 --oversubscribe --timeout 120 --mca btl self,tcp --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo";
    let mut mpirun = Command::new("mpirun");
    mpirun.envs([("OMPI_ALLOW_RUN_AS_ROOT", "1"), ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")]);
    let output = mpirun.args(flags.split(' ')).arg(std::env::current_exe().unwrap()).output().unwrap();
    let out = String::from_utf8_lossy(&output.stdout);
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && out.matches("1 passed").count() == 3, "{out}{errors}");
    Ok(())
}

fn as_a_rank() -> Result<()> {
    let mpi = Mpi::init()?;
    assert!(Mpi::init().is_err_and(|error| error.to_string().contains("already started")));
    let rank = mpi.rank();
    let next = (rank + 1) % 3;
    let other = (rank + 2) % 3;

    // All send before any receives: nothing, one element, and several chunks with a remainder.
    let world = mpi.round();
    let lens = [0, 1, (33 << 20) + 5];
    let pattern = |len: usize, rank: usize| {
        let mut bytes = (0..251 - rank as u8).collect::<Vec<_>>().repeat(len / 250 + 1);
        bytes.truncate(len);
        Tensor::vector(bytes)
    };
    for len in lens {
        world.send(next, &pattern(len, rank))?;
    }
    for len in lens {
        assert!(world.receive(other)? == pattern(len, other), "{len} bytes");
    }

    // A failure wakes a waiting receiver, and what is left of its round does not reach the next.
    let world = mpi.round();
    world.send(next, &Tensor::scalar(0))?;
    if rank == 1 {
        world.fail("it is on fire");
    }
    assert_eq!(world.receive(rank).unwrap_err().to_string(), "rank 1: it is on fire");
    assert_eq!(mpi.round().all_reduce(&Tensor::scalar(rank as i32 + 1))?, Tensor::scalar(6));

    // A large sum goes through MPI's collectives. One that a rank never joins, or that cannot be made, blocks no later one.
    let large = |dtype: DType, len: usize, factor: usize| Tensor::from_fn(dtype, [len], |i| (i % 1000 * factor) as i64);
    let world = mpi.round();
    if rank == 2 {
        world.fail("it is on fire");
    } else {
        assert!(world.all_reduce(&large(DType::F32, 50_000, 1)?).unwrap_err().to_string().starts_with("rank 2: "));
    }
    let world = mpi.round();
    assert!(world.all_reduce(&large(DType::F32, 50_000 + rank, 1)?).unwrap_err().to_string().contains("cannot add"));
    for dtype in [DType::F32, DType::F64, DType::I32] {
        assert!(world.all_reduce(&large(dtype, 50_000, rank + 1)?)? == large(dtype, 50_000, 6)?, "{dtype}");
    }

    if rank == 0 {
        assert!(mpi.round().receive(1).unwrap_err().to_string().starts_with("rank 1: it has ended"));
    }
    Ok(())
}
