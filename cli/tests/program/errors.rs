//! Bad files, bad inputs and bad usage.

use std::{fs, io};

use ferrule_api::Tensor;

use crate::{Folder, Ran, floats, onnx};

#[test]
fn a_bad_model_gets_one_message_from_every_command() {
    let folder = Folder::new();
    folder.write("cut.onnx", &fs::read(folder.path("upscaler.onnx")).unwrap()[..5000]);
    folder.write("nothing.onnx", "");
    folder.write("folder.onnx/file", "");
    let cases =
        [("gone.onnx", "(os error 2)"), ("cut.onnx", "truncated"), ("nothing.onnx", "empty"), ("folder.onnx", "")];
    for command in ["inspect", "run", "bench", "profile"] {
        for (model, cause) in cases {
            folder.ferrule(&format!("{command} {model}")).fails_with(&[model, cause]);
        }
    }
    folder.write("odd.onnx", onnx::unknown_operators());
    folder.ferrule("bench odd.onnx").fails_with(&["Frobnicate", "Twiddle"]);
    folder.write("lonely.onnx", onnx::external_weights());
    folder.ferrule("bench lonely.onnx").fails_with(&["weights.bin"]);
}

#[test]
fn a_bad_input_or_output_gets_one_message() {
    let folder = Folder::new();
    folder.save("good.npy", &[("", floats(&[1, 2], &[0.0; 2]))]);
    folder.save("ints.npy", &[("", Tensor::vector(vec![1i64, 2, 3]))]);
    folder.save("other.npz", &[("c", floats(&[1, 2], &[0.0; 2]))]);
    folder.write("text.png", "not an image");
    let cases: &[(&str, &[&str])] = &[
        ("sum.onnx --input c=good.npy", &[r#"no input "c""#, r#"["a", "b"]"#]),
        ("sum.onnx --input other.npz", &[r#"no input "c""#]),
        ("sum.onnx --shape c=1x2", &[r#"no input "c""#]),
        ("sum.onnx --input good.npy", &["which input", r#"["a", "b"]"#]),
        ("sum.onnx --input a=good.npy", &[r#""b""#, "missing"]),
        ("sum.onnx --input a=good.npy --input a=good.npy", &["twice"]),
        ("sum.onnx --input a=good.npy --shape a=4x2", &["[1, 2]", "[4, 2]"]),
        ("sum.onnx --shape a=3x2,b=4x2", &["3", "4"]),
        ("sum.onnx --shape a=9999999999999x2", &[r#""a""#, "memory"]),
        ("relu.onnx", &[r#""x""#, "missing"]),
        ("relu.onnx --input ints.npy", &["f32", "i64"]),
        ("relu.onnx --input good.npy", &["[3]", "[1, 2]"]),
        ("relu.onnx --shape 3x3", &["[3]", "[3, 3]"]),
        ("relu.onnx --input gone.npy", &["gone.npy"]),
        ("relu.onnx --input x.csv", &["x.csv", ".npy"]),
        ("relu.onnx --input lighthouse.png", &["an image is", "f32 [3]"]),
        ("relu.onnx --data gone", &["gone"]),
        ("relu.onnx --shape 3 --device tpu", &["tpu", "vulkan"]),
        ("relu.onnx --shape 3 --output y.png", &["y.png", "f32 [3]"]),
        ("relu.onnx --shape 3 --output gone/y.npy", &["gone/y.npy"]),
        ("sum.onnx --shape a=1x2 --output y.npy", &["one tensor, not 2"]),
        ("upscaler.onnx --input text.png", &["text.png"]),
        ("upscaler.onnx --input lighthouse.png --std 0", &["not zero"]),
        ("upscaler.onnx --input lighthouse.png --mean -1,2", &["3 channels"]),
    ];
    for (arguments, phrases) in cases {
        folder.ferrule(&format!("run {arguments}")).fails_with(phrases);
    }
}

#[test]
fn wrong_usage_has_status_2() {
    let folder = Folder::new();
    let cases = [
        "fly",
        "run",
        "check",
        "check . --atol nan",
        "run relu.onnx --shape x=three",
        "run relu.onnx --shape 3 --shape 4",
        "bench relu.onnx --runs 0",
        "bench relu.onnx --threads 0",
    ];
    for arguments in cases {
        assert_eq!(folder.ferrule(arguments).status, Some(2), "{arguments}");
    }
}

#[test]
fn a_closed_pipe_ends_the_program_quietly() {
    let folder = Folder::new();
    for (arguments, status) in [("inspect relu.onnx", 0), ("bench relu.onnx --json", 0), ("check .", 1)] {
        let (_, nobody_reads) = io::pipe().unwrap();
        let ran = Ran::of(folder.command(arguments).stdout(nobody_reads));
        assert_eq!((ran.status, &*ran.stderr), (Some(status), ""), "{arguments}");
    }
}

#[test]
fn a_model_keeps_to_its_budget_and_its_timeout() {
    let folder = Folder::new();
    let run = |flags: &str| folder.ferrule(&format!("run sum.onnx --device cpu --shape a=100000x2,b=100000x2 {flags}"));
    run("--memory-budget 1M").fails_with(&["memory budget of 1000000 bytes"]);
    run("--timeout 1e-9").fails_with(&["deadline"]);
    run("--memory-budget 0.5GB --timeout 600").succeeds();
    assert_eq!(["--memory-budget lots", "--timeout 0"].map(|flags| run(flags).status), [Some(2); 2]);
}
