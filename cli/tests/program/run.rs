//! `run` and `inspect` when all goes well.

use ferrule_api::image::{self, Normalization};
use ferrule_api::{DType, Tensor};
use serde_json::json;

use crate::{Folder, floats, onnx};

#[test]
fn inputs_and_outputs_go_through_every_format() {
    let folder = Folder::new();
    let a = floats(&[1, 2], &[1.0, 2.0]);
    let b = floats(&[1, 2], &[3.0, -4.0]);
    folder.save("a.npy", &[("", a.clone())]);
    folder.save("both.npz", &[("b", b.clone()), ("a", a.clone())]);
    folder.save("both=.safetensors", &[("a", a.clone()), ("b", b.clone())]);
    folder.write("set/input_0.pb", onnx::tensor("", &a));
    folder.write("set/input_1.pb", onnx::tensor("b", &b));
    let expected = [floats(&[1, 2], &[4.0, -2.0]), floats(&[1, 2], &[3.0, -8.0])];
    let inputs =
        ["--input both.npz", "--input both=.safetensors", "--input a=a.npy --input set/input_1.pb", "--data set"];
    for (number, inputs) in inputs.iter().enumerate() {
        folder.ferrule(&format!("run sum.onnx {inputs} --output {number}.npz")).succeeds();
        assert_eq!(folder.load(&format!("{number}.npz")), expected, "{inputs}");
    }
    folder.ferrule("run sum.onnx --data set").prints(&["sum: f32 [1, 2]", "min -8.0, mean -2.5, max 3.0"]);
    let lines = folder.ferrule("run sum.onnx --data set --json").succeeds().json();
    assert_eq!(
        [&lines[1]["name"], &lines[1]["shape"], &lines[1]["min"]],
        [&json!("product"), &json!([1, 2]), &json!(-8.0)]
    );
}

#[test]
fn an_inner_value_can_be_the_output() {
    let folder = Folder::new();
    folder.save("x.npy", &[("", Tensor::from_fn(DType::F32, [1, 4, 2, 2], |i| i as i64).unwrap())]);
    folder.ferrule("run shuffle.onnx --input x.npy --select blocks --output blocks.npy").succeeds();
    assert_eq!(folder.load("blocks.npy"), [folder.load("x.npy")[0].reshape([1, 1, 2, 2, 2, 2]).unwrap()]);
    folder.ferrule("run shuffle.onnx --input x.npy --select y,nothing").fails_with(&["nothing"]);
}

fn state_carries_over(device: &str) {
    let folder = Folder::new();
    for (set, b) in [("one", [1.0, 2.0]), ("two", [10.0, 20.0])] {
        folder.write(&format!("{set}/input_0.pb"), onnx::tensor("b", &floats(&[1, 2], &b)));
    }
    let flags = format!("sum.onnx --state sum=a --data one --data two --device {device}");
    folder.ferrule(&format!("run {flags} --output last.npz")).succeeds();
    assert_eq!(folder.load("last.npz"), [floats(&[1, 2], &[11.0, 22.0]), floats(&[1, 2], &[10.0, 40.0])]);
    assert_eq!(folder.ferrule(&format!("bench {flags} --json")).succeeds().json().len(), 2);
}

#[test]
fn state_carries_over_on_the_cpu() {
    state_carries_over("cpu");
}

#[cfg(feature = "vulkan")]
#[test]
fn state_carries_over_on_vulkan() {
    state_carries_over("vulkan --strict");
}

/// Each 3 × 3 block of the result must average to about the pixel that it came from, and have detail of its own.
fn the_demo_upscales(device: &str) {
    let folder = Folder::new();
    folder
        .ferrule(&format!("run upscaler.onnx --input lighthouse.png --output large.png --device {device}"))
        .succeeds();
    let read = |name| image::read(folder.path(name), 3, &Normalization::default()).unwrap();
    let small = read("lighthouse.png");
    let large = read("large.png");
    assert_eq!(*large.shape(), [1, 3, 360, 480]);
    let small = small.to_vec::<f32>().unwrap();
    let large = large.to_vec::<f32>().unwrap();
    let mut drift = 0.0;
    let mut steepest = 0.0f32;
    for (index, pixel) in small.iter().enumerate() {
        let block = (0..9).map(|k| large[(index / 160 * 3 + k / 3) * 480 + index % 160 * 3 + k % 3]);
        drift += (block.clone().sum::<f32>() / 9.0 - pixel).abs() / small.len() as f32;
        steepest = steepest.max(block.clone().fold(0.0, f32::max) - block.fold(1.0, f32::min));
    }
    assert!(drift < 0.01 && steepest > 0.8, "drift {drift}, steepest edge {steepest}");
}

#[test]
fn the_demo_upscales_on_the_cpu() {
    the_demo_upscales("cpu");
}

#[cfg(feature = "vulkan")]
#[test]
fn the_demo_upscales_on_vulkan() {
    the_demo_upscales("vulkan --strict");
}

#[test]
fn a_declared_size_is_overridden_only_when_asked() {
    let folder = Folder::new();
    // These would also fit the Reshapes as a batch of four.
    folder.save("x.npy", &[("", Tensor::from_fn(DType::F32, [1, 4, 4, 4], |i| i as i64).unwrap())]);
    folder.ferrule("run shuffle.onnx --input x.npy").fails_with(&["[batch, 4, 2, 2]", "add --shape x=1x4x4x4"]);
    folder.ferrule("run shuffle.onnx --input x.npy --shape x=1x4x4x4 --output y.npy").succeeds();
    let source = |row: usize, column: usize| (row % 2 * 2 + column % 2) * 16 + row / 2 * 4 + column / 2;
    assert_eq!(
        folder.load("y.npy"),
        [Tensor::from_fn(DType::F32, [1, 1, 8, 8], |i| source(i / 8, i % 8) as i64).unwrap()]
    );

    folder.write("reshape.onnx", onnx::fixed_reshape());
    folder.ferrule("run reshape.onnx --shape x=12").fails_with(&["make_y", "Reshape"]);
}

#[test]
fn inspect_shows_the_model_and_with_a_device_its_plan() {
    let folder = Folder::new();
    folder.ferrule("inspect upscaler.onnx").prints(&["f32 [batch, 3, height, width]", "17", "Conv ×6", "KiB"]);
    folder.ferrule("inspect upscaler.onnx --device cpu").prints(&["1 (cpu)", "CPU-only operators", "conv2"]);
    let line = &folder.ferrule("inspect sum.onnx --device cpu --json").succeeds().json()[0];
    assert_eq!(
        line["inputs"][1],
        json!({"name": "b", "type": "f32", "shape": ["n", 2], "optional": false, "sequence": false})
    );
    assert_eq!([&line["operators"], &line["splits"]], [&json!({"Add": 1, "Mul": 1}), &json!(1)]);

    folder.write("odd.onnx", onnx::unknown_operators());
    assert_eq!(
        folder.ferrule("inspect odd.onnx --json").json()[0]["unsupported"],
        json!(["operator Frobnicate", "operator Twiddle"])
    );
}

#[test]
fn random_operators_repeat_only_with_a_seed() {
    let folder = Folder::new();
    folder.write("noise.onnx", crate::onnx::unary("RandomUniformLike"));
    let draw = |flags: &str| {
        folder.ferrule(&format!("run noise.onnx --shape 16 --output y.npy --device cpu{flags}")).succeeds();
        folder.load("y.npy")
    };
    assert_ne!(draw(""), draw(""));
    assert_eq!(draw(" --seed 1"), draw(" --seed 1"));
    assert_ne!(draw(" --seed 1"), draw(" --seed 2"));
    folder.ferrule("verify noise.onnx --shape 16 --device cpu").succeeds();
}
