//! `ferrule verify`, drawings, dumps and the log.

use std::fs;
use std::path::Path;

use crate::{Folder, Ran};

const UPSCALE: &str = "upscaler.onnx --shape 1x3x9x7";

fn files(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> =
        fs::read_dir(folder).unwrap().map(|file| file.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn verify_writes_a_case_that_fails_on_the_device_alone() {
    let folder = Folder::new();
    folder.ferrule(&format!("verify {UPSCALE} --device cpu")).prints(&["upscaled", "cpu agrees"]);
    assert!(!folder.path("failing-case-1").exists());

    // Without any tolerance, the rounding errors of the first convolution count as a fault.
    let exact = folder.ferrule(&format!("verify {UPSCALE} --device cpu --rtol 0 --json"));
    let found = exact.json().remove(0);
    assert!(exact.status == Some(1) && found["status"] == "wrong" && found["operator"] == "Conv", "{exact:#?}");
    assert_eq!(found["case"], "failing-case-1");
    assert_eq!(folder.ferrule("check failing-case-1 --device cpu --json").json()[0]["status"], "wrong");
    folder.ferrule("check failing-case-1 --device reference").succeeds();
    folder.ferrule(&format!("verify {UPSCALE} --output failing-case-1")).fails_with(&["new or empty"]);
}

#[test]
fn a_drawing_has_the_nodes_of_a_kernel_in_one_colour() {
    let folder = Folder::new();
    let plain = folder.ferrule("inspect upscaler.onnx --dot").succeeds().stdout;
    assert!(plain.starts_with("digraph") && plain.contains("input0 -> ") && !plain.contains("fillcolor"), "{plain}");

    let drawing = folder.ferrule("inspect upscaler.onnx --dot --device cpu").succeeds().stdout;
    let fills = |operator: &str| -> Vec<&str> {
        let lines =
            drawing.lines().filter(|line| line.contains(&format!("label=\"{operator}\\n")) && line.contains(" on cpu"));
        lines.map(|line| line.split_once("fillcolor=").unwrap().1).collect()
    };
    let convolutions = fills("Conv");
    let activations = fills("Relu");
    assert!(activations.len() == 4 && activations[0] != activations[1], "{drawing}");
    // The first convolution also has a kernel that makes the image channels-last.
    assert!(convolutions[0].ends_with(&activations[0][1..]), "{drawing}");
    assert_eq!(convolutions[1..4], activations[1..]);
}

#[test]
fn a_dump_has_each_pass_and_problems_that_run_alone() {
    let folder = Folder::new();
    Ran::of(folder.command(&format!("run {UPSCALE} --device cpu")).env("FERRULE_DUMP", "dump")).succeeds();
    let graphs = files(&folder.path("dump/graph-0"));
    assert!(graphs[0] == "00-source.txt" && graphs.iter().any(|name| name.ends_with("-legalize.txt")), "{graphs:?}");
    assert!(fs::read_to_string(folder.path("dump/graph-0/00-source.txt")).unwrap().contains("= Conv("));

    let problems = files(&folder.path("dump/graph-0/part-0-cpu"));
    assert!(problems.len() >= 5 && problems[0].starts_with("001-Conv+"), "{problems:?}");
    for problem in problems {
        let timed = folder.ferrule(&format!("bench dump/graph-0/part-0-cpu/{problem} --device cpu --json"));
        let timed = timed.succeeds().json().remove(0);
        let shape = timed["output_shapes"].as_object().unwrap().values().next().unwrap();
        assert!(!problem.contains("Conv") || shape[2] == 9 && shape[3] == 7, "{problem}: {timed}");
    }

    let blocked = Ran::of(folder.command(&format!("run {UPSCALE} --device cpu")).env("FERRULE_DUMP", "relu.onnx"));
    assert!(blocked.succeeds().stderr.contains("cannot write the dump"));
}

#[cfg(feature = "vulkan")]
#[test]
fn a_dump_has_spirv_on_vulkan_with_a_cold_or_a_warm_cache() {
    let folder = Folder::new();
    for dump in ["cold", "warm"] {
        Ran::of(folder.command("run relu.onnx --shape 3 --device vulkan").env("FERRULE_DUMP", dump)).succeeds();
        let kernels = folder.path(dump).join("kernels");
        let code = fs::read(kernels.join(&files(&kernels)[0])).unwrap();
        assert_eq!(code[..4], 0x0723_0203u32.to_le_bytes());
    }
}

#[test]
fn the_log_is_silent_until_it_is_asked_for() {
    let folder = Folder::new();
    let run = |filter| {
        Ran::of(folder.command(&format!("run {UPSCALE} --device cpu --json")).env("FERRULE_LOG", filter)).succeeds()
    };
    assert_eq!(run("").stderr, "");
    for filter in ["info", "ferrule_runtime=debug"] {
        let ran = run(filter);
        assert!(ran.stderr.contains("pass legalize: ") && ran.json().len() == 1, "{ran:#?}");
    }
}
