//! `ferrule quantize` on ONNX models.

use ferrule_api::graph::Builder;
use ferrule_api::{DType, Model, Tensor};

use crate::Folder;

fn noise(shape: [usize; 2]) -> Tensor {
    Tensor::from_fn(DType::F32, shape, |index| (index as f64 * 12.9898).sin()).unwrap()
}

#[test]
fn a_smaller_model_has_the_error_that_is_reported() {
    let folder = Folder::new();
    let g = Builder::new();
    let x = g.input("x", DType::F32, [5, 70]).unwrap().array();
    let mixed = Tensor::from_fn(DType::F32, [70, 48], |index| (index * index % 101) as f64 / 50.0 - 1.0).unwrap();
    g.output("y", x.matmul(g.constant(mixed)).relu()).unwrap();
    Model::from_graph(g.finish()).unwrap().export_onnx(folder.path("product.onnx")).unwrap();
    folder.save("x.npy", &[("x", noise([5, 70]))]);

    let size = |name: &str| folder.path(name).metadata().unwrap().len();
    for (model, input) in [("product.onnx", "x.npy"), ("upscaler.onnx", "lighthouse.png")] {
        let run = |model: &str| {
            folder.ferrule(&format!("run {model} --device cpu --input {input} --output y.npy")).succeeds();
            folder.load("y.npy").remove(0).to_vec::<f32>().unwrap()
        };
        let expected = run(model);
        for (to, limit) in [("q4", 0.15), ("q8", 0.03), ("int8", 0.08)] {
            let command = format!("quantize {model} --to {to} --output small.onnx --device cpu --input {input} --json");
            let report = folder.ferrule(&command).succeeds().json().remove(0);
            let errors: f32 = run("small.onnx").iter().zip(&expected).map(|(new, old)| (new - old).powi(2)).sum();
            let error = f64::from(errors / expected.iter().map(|old| old * old).sum::<f32>()).sqrt();
            let reported = report["outputs"][0]["relative_error"].as_f64().unwrap();
            assert!(
                error > 0.0 && error < limit && (reported / error - 1.0).abs() < 0.01,
                "{model} {to}: {error} {report}"
            );
            assert!(size("small.onnx") < size(model) / 2, "{model} {to}");
        }
    }
}

#[test]
fn what_cannot_be_done_is_refused() {
    let folder = Folder::new();
    folder.ferrule("quantize upscaler.onnx --to int8 --output a.onnx").fails_with(&["--data"]);
    folder.ferrule("quantize upscaler.onnx --to q3 --output a.onnx").fails_with(&["q3", "q4, q8 or int8"]);
    folder.ferrule("quantize upscaler.onnx --to q8 --output upscaler.onnx").fails_with(&["would be lost"]);
    folder.ferrule("quantize relu.onnx --to q8 --output a.onnx").fails_with(&["no float weights"]);
    assert!(!folder.path("a.onnx").exists());
}
