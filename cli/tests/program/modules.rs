//! `ferrule compile`, and modules in the other commands.

use std::fs;

use ferrule_api::Tensor;

use crate::{Folder, floats, onnx};

#[test]
fn a_module_gives_the_bits_of_its_model_in_every_command() {
    let folder = Folder::new();
    folder.ferrule("compile upscaler.onnx --output up.ferrule").prints(&["\"main\" with 1 variant"]);
    for model in ["upscaler.onnx", "up.ferrule"] {
        folder.ferrule(&format!("run {model} --device cpu --input lighthouse.png --output {model}.npy")).succeeds();
    }
    assert_eq!(folder.load("up.ferrule.npy"), folder.load("upscaler.onnx.npy"));

    let [model, module] = ["upscaler.onnx", "up.ferrule"]
        .map(|model| folder.ferrule(&format!("inspect {model} --device cpu --json")).succeeds().json().remove(0));
    for key in ["inputs", "outputs", "opsets", "nodes", "operators", "plan"] {
        assert!(!model[key].is_null() && module[key] == model[key], "{key}: {module}");
    }
    assert_eq!(module["module"]["functions"][0], "main");
    for command in ["bench", "profile", "verify", "inspect --dot", "compile --output again.ferrule"] {
        folder.ferrule(&format!("{command} up.ferrule --device cpu --shape 1x3x5x7")).succeeds();
    }
    // A module is known by its content too.
    fs::rename(folder.path("again.ferrule"), folder.path("model.bin")).unwrap();
    folder.ferrule("run model.bin --device cpu --shape 2x3x4x4").prints(&["[2, 3, 12, 12]"]);
}

#[test]
fn check_takes_a_module() {
    let folder = Folder::new();
    folder.write("cases/relu/test_data_set_0/input_0.pb", onnx::tensor("x", &floats(&[3], &[-1.0, 0.0, 2.0])));
    folder.write("cases/relu/test_data_set_0/output_0.pb", onnx::tensor("y", &floats(&[3], &[0.0, 0.0, 2.0])));
    folder.ferrule("compile relu.onnx --output cases/relu/model.ferrule").succeeds();
    folder.ferrule("check cases --device cpu").prints(&["1 of 1 cases pass"]);
}

#[test]
fn each_example_adds_a_variant_and_a_missing_one_names_its_guard() {
    let folder = Folder::new();
    folder.write("reshape.onnx", onnx::reshape_to_input());
    for (name, shape) in [("a", vec![2i64, 3]), ("b", vec![6]), ("c", vec![1, 2, 3])] {
        folder.write(&format!("{name}/input_0.pb"), onnx::tensor("x", &floats(&[6], &[0.0; 6])));
        folder.write(&format!("{name}/input_1.pb"), onnx::tensor("shape", &Tensor::vector(shape)));
    }
    folder.ferrule("compile reshape.onnx --output r.ferrule").fails_with(&["depends on its inputs", "--data"]);
    assert!(!folder.path("r.ferrule").exists());

    let compiled =
        folder.ferrule("compile reshape.onnx --output r.ferrule --device cpu --data a --data b --data a --json");
    assert_eq!(compiled.succeeds().json()[0]["variants"], 2);
    folder.ferrule("run r.ferrule --device cpu --data a").prints(&["f32 [2, 3]"]);
    folder.ferrule("run r.ferrule --device cpu --data b").prints(&["f32 [6]"]);
    folder.ferrule("run r.ferrule --device cpu --data c").fails_with(&["no variant", "rank = 2", "--data"]);
}

#[test]
fn a_module_keeps_the_overrides_that_it_was_compiled_with() {
    let folder = Folder::new();
    folder.ferrule("compile shuffle.onnx --output fixed.ferrule").succeeds();
    folder
        .ferrule("run fixed.ferrule --shape 1x4x4x4")
        .fails_with(&["cannot be [1, 4, 4, 4]", "when a module is compiled"]);
    folder.ferrule("compile shuffle.onnx --output free.ferrule --device cpu --shape 1x4x3x3").succeeds();
    folder.ferrule("run free.ferrule --device cpu --shape 1x4x4x5").prints(&["[1, 1, 8, 10]"]);
}

#[test]
fn functions_have_names() {
    let folder = Folder::new();
    folder.ferrule("compile relu.onnx --output both.ferrule --name relu --append").succeeds();
    folder.ferrule("run both.ferrule --device cpu --shape 3").prints(&["y: f32 [3]"]);
    folder.ferrule("compile sum.onnx --output both.ferrule --name sum --append").succeeds();
    folder.ferrule("run both.ferrule --shape 3").fails_with(&["no function \"main\"", r#"["relu", "sum"]"#]);
    folder.ferrule("run both.ferrule --device cpu --function relu --shape 3").prints(&["y: f32 [3]"]);

    let selected = folder.ferrule("run both.ferrule --device cpu --function sum --shape a=1x2 --select product --json");
    assert!(matches!(&selected.succeeds().json()[..], [output] if output["name"] == "product"));
    folder.ferrule("run both.ferrule --function sum --select inner").fails_with(&["no output \"inner\""]);
    folder.ferrule("run relu.onnx --function relu").fails_with(&["relu.onnx", "not a module"]);
}

#[test]
fn broken_modules_and_wrong_targets_are_clear_errors() {
    let folder = Folder::new();
    folder.ferrule("compile upscaler.onnx --output good.ferrule").succeeds();
    let good = fs::read(folder.path("good.ferrule")).unwrap();
    let changed = |at: usize| [&good[..at], &[good[at] ^ 4], &good[at + 1..]].concat();
    let cases = [
        (changed(good.len() / 2), "checksum"),
        (changed(8), "newer format version"),
        (good[..1000].to_vec(), "cut short"),
        (Vec::new(), "empty"),
        (onnx::unary("Relu"), "not a ferrule module"),
    ];
    for (content, words) in cases {
        folder.write("bad.ferrule", content);
        folder.ferrule("run bad.ferrule").fails_with(&["bad.ferrule: ", words]);
    }
    folder.ferrule("run missing.ferrule").fails_with(&["missing.ferrule: "]);
    folder.ferrule("compile relu.onnx --output relu.onnx").fails_with(&[".ferrule"]);
    folder.ferrule("compile relu.onnx --output nowhere/relu.ferrule").fails_with(&["nowhere/relu.ferrule: "]);
    folder.write("unknown.onnx", onnx::unknown_operators());
    folder.ferrule("compile unknown.onnx --output u.ferrule").fails_with(&["Frobnicate", "Twiddle"]);
}

#[test]
fn an_exported_module_gives_the_results_of_its_model() {
    let folder = Folder::new();
    folder.ferrule("compile upscaler.onnx --output up.ferrule").succeeds();
    folder.ferrule("export up.ferrule --output inside.onnx").prints(&["wrote inside.onnx ("]);
    folder.ferrule("export upscaler.onnx --output beside.onnx --external-data").prints(&["and beside.onnx.data"]);
    let [expected, results @ ..] = ["upscaler.onnx", "inside.onnx", "beside.onnx"].map(|model| {
        folder.ferrule(&format!("run {model} --device cpu --shape 2x3x5x7 --output y.npy")).succeeds();
        folder.load("y.npy")
    });
    assert!(results.iter().all(|result| *result == expected));
    folder.ferrule("export beside.onnx --output beside.onnx.data").fails_with(&["would be lost"]);
    folder.ferrule("export up.ferrule --output up.ferrule").fails_with(&["would be lost"]);
}
