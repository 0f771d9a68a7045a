//! `--split`, `--mpi` and `ferrule plan`.

use ferrule_api::Tensor;

use crate::Folder;

const UPSCALE: &str = "upscaler.onnx --shape 3x3x12x10";

#[track_caller]
pub(crate) fn assert_like_one_device(folder: &Folder, written: &str) {
    folder.ferrule(&format!("run {UPSCALE} --device cpu --output one.npy")).succeeds();
    let [got, expected]: [Tensor; 2] = [written, "one.npy"].map(|name| folder.load(name).remove(0));
    assert_eq!(got.shape(), expected.shape());
    assert!(got.scalars().zip(expected.scalars()).all(|(a, b)| (a.to_f64() - b.to_f64()).abs() < 1e-4), "{written}");
}

fn each_split_agrees(devices: &str) {
    let folder = Folder::new();
    for split in ["pipeline --micro-batches 2", "tensor", "data"] {
        folder.ferrule(&format!("run {UPSCALE} --device {devices} --split {split} --output y.npy")).succeeds();
        assert_like_one_device(&folder, "y.npy");
    }
}

#[test]
fn each_split_gives_the_results_of_one_device() {
    each_split_agrees("cpu,cpu");
}

#[cfg(feature = "vulkan")]
#[test]
fn each_split_gives_them_on_the_cpu_and_on_vulkan() {
    each_split_agrees("vulkan,cpu");
}

#[cfg(feature = "vulkan")]
#[test]
fn what_does_not_fit_goes_to_the_cpu_on_vulkan() {
    let folder = Folder::new();
    let limited = |megabytes: &str, flags: &str| {
        let mut command = folder.command(&format!("run {UPSCALE} --device vulkan {flags}"));
        crate::Ran::of(command.env("FERRULE_VULKAN_MEMORY_MB", megabytes))
    };
    let ran = limited("0.01", "--output y.npy").succeeds();
    assert!(
        ran.stderr.contains("note: the model's weights do not fit vulkan:0") && ran.stderr.contains("on cpu"),
        "{ran:#?}"
    );
    assert_like_one_device(&folder, "y.npy");
    limited("0.01", "--strict").fails_with(&["out of memory"]);
    limited("2G", "--strict").fails_with(&["FERRULE_VULKAN_MEMORY_MB"]);
}

#[test]
fn transfers_are_counted_and_idle_devices_are_mentioned() {
    let folder = Folder::new();
    let staged = folder.ferrule("bench upscaler.onnx --shape 1x3x9x9 --device cpu,cpu --split pipeline --json");
    let staged = staged.succeeds().json().remove(0);
    assert!(staged["splits"] == 2 && staged["transfers"] == 1 && staged["transfer_bytes"] != 0, "{staged}");
    let few = folder.ferrule(&format!("run {UPSCALE} --device cpu,cpu,cpu,cpu --split data")).succeeds();
    assert_eq!(few.stderr, "note: a batch of 3 uses 3 of the 4 devices\n");
    folder
        .ferrule(&format!("run {UPSCALE} --device cpu,cpu --split data=2,tensor=2"))
        .fails_with(&["4 devices, not 2"]);
    assert_eq!(folder.ferrule(&format!("run {UPSCALE} --split rows")).status, Some(2));
}

#[test]
fn a_plan_is_measured_or_described() {
    let folder = Folder::new();
    let lines = folder.ferrule(&format!("plan {UPSCALE} --device cpu,cpu --json")).succeeds().json();
    assert_eq!(
        lines.iter().map(|line| &line["strategy"]).collect::<Vec<_>>(),
        ["single", "data", "pipeline", "tensor"]
    );
    assert_eq!(lines.iter().filter(|line| line["best"] == true).count(), 1);
    let auto = folder.ferrule(&format!("run {UPSCALE} --device cpu,cpu --split auto --output y.npy")).succeeds();
    assert!(auto.stderr.contains("the best split is"), "{auto:#?}");
    assert_like_one_device(&folder, "y.npy");

    let device = "device = { gflops = 30000, gbps = 2500, memory_gib = 80, host_gbps = 20 }";
    let links = "inside = { gbps = 20, latency_us = 200 }\nbetween = { gbps = 10, latency_us = 500 }";
    folder.write("cluster.toml", format!("nodes = 8\ndevices_per_node = 8\n{device}\n{links}"));
    let described = folder.ferrule(&format!("plan {UPSCALE} --cluster cluster.toml"));
    described.prints(&["A prediction", "64 devices", "data=4,pipeline=2,tensor=8", "One device is better"]);
    folder.write("cluster.toml", format!("devices_per_node = 8\n{device}"));
    folder.ferrule(&format!("plan {UPSCALE} --cluster cluster.toml")).fails_with(&["cluster.toml", "inside"]);
}

#[cfg(feature = "mpi")]
mod on_mpi {
    use std::process::Command;

    use super::*;
    use crate::Ran;

    /// Two ranks on this machine, each with its own arguments.
    fn ranks(folder: &Folder, arguments: [&str; 2]) -> Ran {
        Ran::of(&mut launcher(folder, arguments))
    }

    fn launcher(folder: &Folder, arguments: [&str; 2]) -> Command {
        let mut mpirun = Command::new("mpirun");
        mpirun.current_dir(folder.path("")).env("FERRULE_CACHE_DIR", folder.path("cache"));
        mpirun.envs([("OMPI_ALLOW_RUN_AS_ROOT", "1"), ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")]);
        mpirun.args("--oversubscribe --timeout 120 --mca btl self,tcp --mca btl_tcp_if_include lo".split(' '));
        mpirun.args("--mca oob_tcp_if_include lo".split(' '));
        for (separator, own) in [None, Some(":")].into_iter().zip(arguments) {
            mpirun.args(separator).args(["-n", "1", env!("CARGO_BIN_EXE_ferrule")]).args(own.split(' '));
            mpirun.args(["--device", "cpu", "--mpi"]);
        }
        mpirun
    }

    #[test]
    fn two_ranks_give_the_results_of_one_device_and_report_once() {
        let folder = Folder::new();
        for split in ["pipeline --micro-batches 3", "tensor", "tensor --micro-batches 3", "data", "auto"] {
            let ran = ranks(&folder, [&format!("run {UPSCALE} --split {split} --output y.npy"); 2]).succeeds();
            assert_eq!(ran.stdout.lines().count(), 1, "{ran:#?}");
            assert_like_one_device(&folder, "y.npy");
        }
        let timed = ranks(&folder, [&format!("bench {UPSCALE} --split tensor --json"); 2]).succeeds().json().remove(0);
        assert!(timed["transfers"] != 0 && timed["rank_peak_memory_bytes"][1].is_u64(), "{timed}");
    }

    #[test]
    fn a_rank_that_fails_or_differs_ends_the_run_and_is_named() {
        let folder = Folder::new();
        let sound = format!("run {UPSCALE} --split pipeline");
        let others = [
            ("run upscaler.onnx --shape 3x3x12x11 --split pipeline", "rank 1: its model, inputs or flags differ"),
            ("run upscaler.onnx --shape 3x3x12x10 --split tensor", "rank 1: its model, inputs or flags differ"),
            ("run upscaler.onnx --split pipeline", "rank 1: it has ended"),
        ];
        for (other, expected) in others {
            let ran = ranks(&folder, [&sound, other]);
            assert!(ran.status == Some(1) && ran.stderr.contains(expected), "{ran:#?}");
        }
    }

    #[test]
    fn ranks_with_different_weights_are_noticed() {
        let folder = Folder::new();
        let mut model = std::fs::read(folder.path("upscaler.onnx")).unwrap();
        let middle = model.len() / 2;
        model[middle] ^= 1;
        folder.write("other.onnx", model);
        let sound = format!("run {UPSCALE} --split data");
        let ran = ranks(&folder, [&sound, &sound.replace("upscaler", "other")]);
        assert!(ran.status == Some(1) && ran.stderr.contains("rank 1: its model"), "{ran:#?}");
    }

    #[cfg(feature = "llm")]
    #[test]
    fn ranks_chat_as_one_device_does() {
        let folder = crate::language_models::with_a_model();
        folder.write("turns", "hi\nand then?\n");
        let chat = |command: &mut Command| {
            Ran::of(command.stdin(std::fs::File::open(folder.path("turns")).unwrap())).succeeds().stdout
        };
        let arguments = "chat llama --tokens 5 --temperature 1 --seed 3";
        let expected = chat(&mut folder.command(&format!("{arguments} --device cpu")));
        for split in ["pipeline", "tensor"] {
            assert_eq!(chat(&mut launcher(&folder, [&format!("{arguments} --split {split}"); 2])), expected, "{split}");
        }
        // Without a seed they must still draw alike, or they would notice that their inputs differ.
        ranks(&folder, ["generate llama --prompt hi --tokens 9 --temperature 2"; 2]).succeeds();
    }

    #[test]
    fn ranks_draw_the_same_random_numbers() {
        let folder = Folder::new();
        folder.write("noise.onnx", crate::onnx::unary("RandomNormalLike"));
        ranks(&folder, ["run noise.onnx --shape 8 --split pipeline"; 2]).succeeds();
    }
}

#[cfg(not(feature = "mpi"))]
#[test]
fn mpi_says_how_to_get_it() {
    Folder::new().ferrule(&format!("run {UPSCALE} --mpi")).fails_with(&["--features mpi"]);
}
