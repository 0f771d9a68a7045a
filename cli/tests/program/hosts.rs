//! MPI ranks on two hosts, which are network namespaces.

use std::process::Command;

use crate::{Folder, Ran};

const ENDLESS: &str = "bench upscaler.onnx --shape 1x3x32x32 --split tensor --runs 100000000";

fn on_two_hosts(folder: &Folder, fault: &str, arguments: &str) -> Ran {
    folder.write("two_hosts.sh", include_str!("two_hosts.sh"));
    let mut hosts = Command::new("unshare");
    hosts.current_dir(folder.path("")).env("FERRULE_CACHE_DIR", folder.path("cache"));
    hosts.env("FERRULE_MPI_TIMEOUT", if fault == "stall" { "3" } else { "60" });
    hosts.args([
        "--user",
        "--map-root-user",
        "--net",
        "--uts",
        "bash",
        "two_hosts.sh",
        fault,
        env!("CARGO_BIN_EXE_ferrule"),
    ]);
    Ran::of(hosts.args(arguments.split(' ')).args(["--device", "cpu", "--threads", "1", "--mpi"]))
}

#[test]
fn two_hosts_give_the_results_of_one_device() {
    let folder = Folder::new();
    on_two_hosts(&folder, "none", "run upscaler.onnx --shape 3x3x12x10 --split tensor --output y.npy").succeeds();
    crate::splits::assert_like_one_device(&folder, "y.npy");
}

#[test]
fn a_rank_that_dies_ends_the_job_and_is_named() {
    let ran = on_two_hosts(&Folder::new(), "death", ENDLESS);
    assert!(ran.status != Some(0) && ran.stderr.contains("rank 1") && ran.stderr.contains("signal 9"), "{ran:#?}");
}

#[test]
fn a_link_that_stalls_ends_the_job_and_is_named() {
    let ran = on_two_hosts(&Folder::new(), "stall", ENDLESS);
    assert!(ran.status == Some(1) && ran.stderr.contains("it has not been heard for 3s"), "{ran:#?}");
}
