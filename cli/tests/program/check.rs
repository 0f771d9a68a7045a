//! `check`.

use serde_json::json;

use crate::{Folder, floats, onnx};

/// A case whose data sets all have the input [-1, 0, 2].
fn case(folder: &Folder, name: &str, model: Vec<u8>, expected: &[[f32; 3]]) {
    folder.write(&format!("{name}/model.onnx"), model);
    for (number, expected) in expected.iter().enumerate() {
        let set = format!("{name}/test_data_set_{number}");
        folder.write(&format!("{set}/input_0.pb"), onnx::tensor("x", &floats(&[3], &[-1.0, 0.0, 2.0])));
        folder.write(&format!("{set}/output_0.pb"), onnx::tensor("", &floats(&[3], expected)));
    }
}

#[test]
fn every_case_gets_its_own_verdict() {
    let folder = Folder::new();
    let right = [0.0, 0.0, 2.0];
    case(&folder, "all/a", b"garbage".to_vec(), &[right]);
    case(&folder, "all/b", onnx::unknown_operators(), &[right]);
    case(&folder, "all/c", onnx::unary("Relu"), &[right, [0.0, 0.0, 2.5]]);
    case(&folder, "all/d", onnx::unary("Relu"), &[]);
    case(&folder, "all/e", onnx::unary("Relu"), &[right]);
    std::fs::remove_file(folder.path("all/e/test_data_set_0/output_0.pb")).unwrap();
    case(&folder, "all/f", onnx::unary("Relu"), &[right, right]);

    let ran = folder.ferrule("check gone all --json");
    let expected = [
        ("gone", "error", "(os error 2)"),
        ("a", "error", "model.onnx"),
        ("b", "unsupported", "Frobnicate"),
        ("c", "wrong", r#"data set 1: output "y": 1 of 3 elements differ; at [2] got 2.0, expected 2.5"#),
        ("d", "error", "no test_data_set_0"),
        ("e", "error", "no output_0.pb"),
        ("f", "pass", ""),
    ];
    assert_eq!((ran.status, ran.json().len()), (Some(1), expected.len()), "{ran:#?}");
    for (line, (case, status, message)) in ran.json().iter().zip(expected) {
        assert!(line["case"] == case && line["status"] == status, "{line}");
        assert!(line["message"].as_str().unwrap().contains(message), "{line}");
    }
    let alone = folder.ferrule("check all/f/ --json").succeeds().json();
    assert_eq!(alone, [json!({"case": "f", "status": "pass", "message": ""})]);
}

#[test]
fn flags_override_the_stated_tolerance() {
    let folder = Folder::new();
    case(&folder, "near", onnx::unary("Relu"), &[[0.0, 0.0, 2.1]]);
    let status = |flags: &str| folder.ferrule(&format!("check near --json{flags}")).json()[0]["status"].clone();
    assert_eq!([status(""), status(" --rtol 0.1")], ["wrong", "pass"]);
    folder.write("near/data.json", r#"{"atol": 0.2, "model_name": "near"}"#);
    assert_eq!([status(""), status(" --atol 0.01"), status(" --l2 0.01")], ["pass", "wrong", "wrong"]);
    folder.write("near/data.json", "{");
    assert_eq!(status(""), "error");
}

#[test]
fn sequences_are_compared_item_by_item() {
    let folder = Folder::new();
    let [a, b, c] = [floats(&[1], &[1.0]), floats(&[2], &[2.0, 3.0]), floats(&[1], &[4.0])];
    folder.write("case/model.onnx", onnx::append());
    folder.write("case/test_data_set_0/input_0.pb", onnx::sequence(std::slice::from_ref(&a)));
    folder.write("case/test_data_set_0/input_1.pb", onnx::tensor("x", &b));
    for (expected, message) in [
        (vec![a.clone(), b.clone()], ""),
        (vec![a.clone()], r#"data set 0: output "longer": got 2 tensors, expected 1"#),
        (vec![a, c], r#"data set 0: output "longer[1]": got f32 [2], expected f32 [1]"#),
    ] {
        folder.write("case/test_data_set_0/output_0.pb", onnx::sequence(&expected));
        assert_eq!(folder.ferrule("check case --json").json()[0]["message"], message);
    }
    folder.ferrule("run case/model.onnx --shape list[0]=2,list[1]=3,x=4").prints(&["longer[1]: f32 [3]", "longer[2]"]);
    folder
        .ferrule("run case/model.onnx --input list=case/test_data_set_0/output_0.pb --shape x=4")
        .prints(&["longer[2]"]);
}

#[test]
fn with_state_the_data_sets_are_steps() {
    let folder = Folder::new();
    case(&folder, "twice", onnx::unary("Neg"), &[[1.0, 0.0, -2.0], [-1.0, 0.0, 2.0]]);
    assert_eq!(folder.ferrule("check twice").status, Some(1));
    folder.ferrule("check twice --state y=x").succeeds();
}
