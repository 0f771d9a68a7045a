//! Names from a model stay text, wherever they go.

use std::fs;

use serde_json::Value;

use crate::{Folder, Ran, onnx};

const NAME: &str = "../../\"];<b>\\\u{1b}[2J\u{9b}2J\u{202e}\r\nforged";

#[test]
fn no_name_commands_the_terminal_or_starts_a_line() {
    let folder = Folder::new();
    folder.write("named.onnx", onnx::named_after(NAME));
    folder.write("unknown.onnx", onnx::unary(NAME));
    for command in ["inspect", "inspect --dot", "run", "profile", "verify", "run --output y.png"] {
        for (model, format) in [("named", ""), ("named", " --json"), ("unknown", "")] {
            let arguments = format!("{command} {model}.onnx --shape 3 --device cpu{format}");
            let ran = Ran::of(folder.command(&arguments).env("FERRULE_LOG", "trace"));
            assert!(matches!(ran.status, Some(0 | 1)), "{ran:#?}");
            for line in ran.stdout.split('\n').chain(ran.stderr.split('\n')) {
                let is_text = !line.contains(|c: char| c.is_control() || c == '\u{202e}');
                assert!(is_text && !line.starts_with("forged"), "{arguments}: {line:?}");
            }
        }
    }
}

#[test]
fn json_traces_and_tensor_files_keep_a_name_whole() {
    let folder = Folder::new();
    folder.write("named.onnx", onnx::named_after(NAME));
    assert_eq!(folder.ferrule("inspect named.onnx --json").json()[0]["inputs"][0]["name"], format!("{NAME}x"));

    folder.ferrule("profile named.onnx --shape 3 --device cpu --trace trace.json").succeeds();
    let trace: Value = serde_json::from_slice(&fs::read(folder.path("trace.json")).unwrap()).unwrap();
    assert!(trace["traceEvents"].as_array().unwrap().iter().any(|e| e["args"]["nodes"][0] == format!("make_{NAME}y")));

    folder.ferrule("run named.onnx --shape 3 --output y.safetensors").succeeds();
    assert_eq!(crate::read(folder.path("y.safetensors")).unwrap()[0].0, format!("{NAME}y"));
}

#[test]
fn no_name_becomes_a_path_that_leads_out_of_a_folder() {
    let folder = Folder::new();
    folder.write("named.onnx", onnx::named_after(NAME));
    folder.ferrule("run named.onnx --shape 3 --output y.npz").fails_with(&["y.npz", "use .safetensors"]);

    Ran::of(folder.command("run named.onnx --shape 3 --device cpu").env("FERRULE_DUMP", "a/b/dumps")).succeeds();
    let count = |name| fs::read_dir(folder.path(name)).unwrap().count();
    assert!(count("a") == 1 && count("a/b") == 1 && count("a/b/dumps") > 0);
}

#[test]
fn a_drawing_has_a_name_only_inside_quotes() {
    let folder = Folder::new();
    folder.write("named.onnx", onnx::named_after(NAME));
    let drawing = folder.ferrule("inspect named.onnx --dot").succeeds().stdout.replace("\\\\", "").replace("\\\"", "");
    let outside: String = drawing.split('"').step_by(2).collect();
    assert!(drawing.contains("forged") && !outside.contains("forged") && !outside.contains("<b>"), "{drawing}");
}
