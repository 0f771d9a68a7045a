//! `chat`, `generate`, and language models in the other commands.

#[path = "../../../api/tests/facade/language_models/checkpoints.rs"]
mod checkpoints;

use std::fs::File;

use crate::{Folder, Ran};

pub(crate) fn with_a_model() -> Folder {
    let folder = Folder::new();
    checkpoints::write("llama", &folder.path("llama"));
    folder
}

#[test]
fn generate_reports_its_tokens_and_speed() {
    let folder = with_a_model();
    let generate = |flags: &str| {
        folder.ferrule(&format!("generate llama --device cpu --tokens 9 --json {flags}")).succeeds().json().remove(0)
    };
    let answer = generate("--prompt hi");
    assert_eq!(answer["tokens"].as_array().unwrap().len(), 9);
    assert!(answer["text"].is_string());
    for key in ["prompt_tokens_per_second", "tokens_per_second"] {
        assert!(answer[key].as_f64().unwrap() > 0.0, "{answer}");
    }
    assert_eq!(generate("--raw --prompt <s>USER:hi</s>")["tokens"], answer["tokens"]);
    let drawn = |seed: u32| generate(&format!("--prompt hi --temperature 2 --seed {seed}"))["tokens"].clone();
    assert!(drawn(1) == drawn(1) && drawn(1) != drawn(2));
    folder.ferrule("generate llama --device cpu --prompt hello --context 8").fails_with(&["context is full"]);
    folder.ferrule("generate relu.onnx --device cpu --prompt hello").fails_with(&["tokenizer.json"]);
}

#[test]
fn chat_remembers_its_turns() {
    let folder = with_a_model();
    folder.write("turns", "hi\r\n\nhi\n");
    let mut chat = folder.command("chat llama --device cpu --tokens 4 --json");
    let answers = Ran::of(chat.stdin(File::open(folder.path("turns")).unwrap())).succeeds().json();
    assert_eq!(answers.len(), 2);
    assert_eq!(answers[0]["prompt_tokens"], 9);
    assert!(answers[1]["prompt_tokens"].as_u64().unwrap() > 27);
}

#[test]
fn a_quantized_checkpoint_serves_every_command() {
    let folder = with_a_model();
    let error = |to: &str| {
        let report = folder.ferrule(&format!("quantize llama --to {to} --output {to}.gguf --json")).succeeds().json();
        report[0]["weight_error"].as_f64().unwrap()
    };
    assert!((0.001..0.005).contains(&error("q8_0")) && (0.02..0.08).contains(&error("Q4_0")));
    folder.ferrule("quantize llama --to Q9 --output x.gguf").fails_with(&["Q9", "Q4_K_M"]);
    folder.ferrule("inspect Q4_0.gguf --device cpu").prints(&["llama: 2 layers", "Q4_0", "Plan"]);
    folder.ferrule("bench Q4_0.gguf --device cpu --depth 40 --sequences 3").prints(&["decoding after 40", "3 at once"]);
    folder.ferrule("profile Q4_0.gguf --device cpu --shape 2x5x20").prints(&["Attention"]);
    folder.ferrule("compile Q4_0.gguf --output Q4_0.gguf").fails_with(&["would be lost"]);
}
