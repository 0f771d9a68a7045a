//! `bench` and `profile`: what they report, not how fast it is.

use serde_json::{Value, json};

use crate::Folder;

#[test]
fn bench_prints_the_promised_keys_for_each_shape() {
    let ran =
        Folder::new().ferrule("bench upscaler.onnx --device cpu --shape 1x3x8x8 --shape image=2x3x5x7 --runs 4 --json");
    let lines = ran.succeeds().json();
    let shapes: Vec<&Value> = lines.iter().map(|line| &line["output_shapes"]).collect();
    assert_eq!(shapes, [&json!({"upscaled": [1, 3, 24, 24]}), &json!({"upscaled": [2, 3, 15, 21]})]);
    let line = &lines[1];
    let exact = json!({"device": "cpu", "runs": 4, "nodes": 13, "splits": 1, "cpu_only_ops": {}, "dispatches": null});
    for (key, value) in exact.as_object().unwrap() {
        assert_eq!(line.get(key), Some(value), "{key}");
    }
    for key in ["load_ms", "first_run_ms", "median_ms", "mean_ms", "min_ms", "max_ms", "fps", "kernels"] {
        assert!(line[key].as_f64().is_some_and(|figure| figure > 0.0), "{key} in {line}");
    }
    assert!(line["sd_ms"].is_f64());
    assert!(line["peak_memory_bytes"].is_u64());
}

fn profile_reports_everything(device: &str) -> Value {
    let folder = Folder::new();
    let arguments = format!("profile upscaler.onnx --device {device} --shape 1x3x8x8 --shape 1x3x9x9 --runs 2");
    folder.ferrule(&format!("{arguments} --trace trace.json")).prints(&[
        "free of",
        "load time",
        "Conv ×6",
        "CPU-only operators",
        "→ upscaled [1, 3, 27, 27]",
        "standard deviation",
        "GFLOP/s",
        "conv3",
        "transfers",
        "Summary",
        "Memory afterwards",
        "no fallback",
        "dominant",
    ]);
    let trace: Value = serde_json::from_slice(&std::fs::read(folder.path("trace.json")).unwrap()).unwrap();
    let runs_conv3 = |item: &&Value| item.as_array().is_some_and(|nodes| nodes.contains(&json!("conv3")));
    assert!(
        trace["traceEvents"].as_array().unwrap().iter().map(|event| &event["args"]["nodes"]).filter(runs_conv3).count()
            >= 2
    );

    let line = folder.ferrule(&format!("{arguments} --json")).succeeds().json().remove(0);
    let kernels = line["kernel_times"].as_array().unwrap();
    assert_eq!(line["kernels"], kernels.len());
    assert!(
        kernels.iter().any(|kernel| runs_conv3(&&kernel["nodes"]) && kernel["gflops"].as_f64() > Some(0.0)),
        "{line}"
    );
    line
}

#[test]
fn profile_reports_everything_on_the_cpu() {
    assert_eq!(profile_reports_everything("cpu")["upload_ms"], 0.0);
}

#[cfg(feature = "vulkan")]
#[test]
fn profile_reports_everything_on_vulkan() {
    let line = profile_reports_everything("vulkan");
    assert!(line["dispatches"].as_u64() >= Some(6) && line["download_ms"].as_f64() > Some(0.0), "{line}");
}

#[test]
fn json_keys_keep_their_order_and_appear_once() {
    let arguments = "profile sum.onnx --shape a=1x2 --select sum,product,sum --device cpu --json";
    let line = Folder::new().ferrule(arguments).succeeds().stdout;
    assert!(line.starts_with(r#"{"device":"cpu","device_name":"#), "{line}");
    assert!(line.contains(r#""output_shapes":{"sum":[1,2],"product":[1,2]},"nodes":2,"#), "{line}");
    assert!(line.contains(r#""plan_memory_bytes":null,"kernel_times":[{"name":"#), "{line}");
}
