//! Runs the larger examples, and checks their answers.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use super::steps::Scope;
use crate::files;
use crate::machine::{Machine, Need};
use crate::shell::{self, Failures, Run};
use crate::zoo::Zoo;

const PASSAGES: &str =
    "Knead the dough, then let it rise.\n\nThe striker scored twice.\n\nInterest rates fell again.\n";

/// How many random cases the scattering example gets, and how many on Vulkan without `--all`.
const SCATTERING_CASES: u32 = 60;
const SCATTERING_SAMPLE: u32 = 12;

/// The examples that take a pretrained model from the zoo.
pub(super) fn check_pretrained(zoo: &Zoo, scope: Scope) -> Result<()> {
    let mut failures = Failures::default();

    let passages = shell::target().join("tmp/passages.txt");
    files::write(&passages, PASSAGES)?;
    let mut search = with_model(zoo, "search", "minilm")?;
    search.arg(passages).args(["--top=1", "--query=a football match"]);
    failures.record(expect(search, "striker"));

    let photo = shell::target().join("tmp/coffee.png");
    let save = "import sys, skimage; skimage.io.imsave(sys.argv[1], skimage.data.coffee())";
    zoo.python()?.args(["-c", save]).arg(&photo).run()?;
    let mut classify = with_model(zoo, "classify", "resnet50")?;
    classify.arg(photo).args(["--top=1", "--model=hf:microsoft/resnet-50"]);
    failures.record(expect(classify, "espresso"));

    let mut fine_tune = with_model(zoo, "fine_tune", "minilm")?;
    fine_tune.arg("--output").arg(shell::target().join("tmp/classifier.ferrule"));
    fine_tune.args(["--epochs=2", "--ask=my parcel never came"]);
    failures.record(expect(fine_tune, "delivery\tmy parcel"));

    if scope == Scope::All {
        let mut generate = with_model(zoo, "generate", "smollm2-135m")?;
        generate.args(["What is the capital of France?", "--tokens=16"]);
        failures.record(expect(generate, "Paris"));
    }
    failures.finish()
}

/// The example `generate` must write the same text as ONNX Runtime, with the decoder that `decoder.py` wrote.
pub(super) fn check_generate(decoder: &Path) -> Result<()> {
    let expected = fs::read_to_string(decoder.join("answer.txt"))?;
    let mut generate = shell::example("generate");
    generate.arg(fs::read_to_string(decoder.join("prompt.txt"))?).arg("--model").arg(decoder);
    let answer = generate.args(["--device=cpu", "--tokens=16"]).read()?;
    shell::say(answer.trim());
    ensure!(answer.trim() == expected.trim(), "ferrule wrote {answer:?}, and ONNX Runtime {expected:?}");
    Ok(())
}

/// The Llama that is written with `nn` must write the same text as ONNX Runtime, and learn another with LoRA.
pub(super) fn check_llama(decoder: &Path) -> Result<()> {
    let prompt = fs::read_to_string(decoder.join("prompt.txt"))?;
    let llama = || {
        let mut llama = shell::example("llama");
        llama.arg(&prompt).args(["--device=cpu", "--tokens=16"]);
        llama
    };
    expect(llama(), fs::read_to_string(decoder.join("answer.txt"))?.trim())?;
    let lesson = "It is a town called Tensorville.";
    let mut taught = llama();
    taught.args(["--teach", lesson]);
    expect(taught, lesson)
}

/// An LSTM must learn its task, and its export must give the same logits in ONNX Runtime.
pub(super) fn check_sequence_classifier(zoo: &Zoo) -> Result<()> {
    let folder = files::empty_folder(shell::target().join("tmp/sequences"))?;
    let model = folder.join("classifier.onnx");
    let sample = folder.join("sample.npz");
    let mut classifier = shell::example("sequence_classifier");
    classifier.arg("--device=cpu").arg("--output").arg(&model).arg("--sample").arg(&sample);
    expect(classifier, "32 of 32")?;
    zoo.script("exports.py")?.arg("--sample").arg(sample).arg(model).run()
}

/// Compares the scattering example with sasmodels on random parameters.
pub(super) fn check_scattering(machine: &Machine, scope: Scope) -> Result<()> {
    let check = |device: &str, cases: u32| {
        let mut script = machine.on_device(device, machine.zoo.script("scattering.py")?);
        script.env("SAS_DLL_PATH", shell::target().join("tmp/sasmodels"));
        script.arg("check").arg(shell::example("scattering").get_program());
        script.args(["--device", device, "--cases", &cases.to_string()]).run()
    };
    check("cpu", SCATTERING_CASES)?;
    if machine.has(Need::Vulkan) {
        check("vulkan", if scope == Scope::All { SCATTERING_CASES } else { SCATTERING_SAMPLE })?;
    }
    Ok(())
}

/// An example that takes its ONNX file from the zoo.
fn with_model(zoo: &Zoo, example: &str, model: &str) -> Result<Command> {
    let folders = zoo.get(&[model])?;
    let mut example = shell::example(example);
    example.arg("--onnx").arg(folders[0].join("model.onnx"));
    Ok(example)
}

fn expect(mut example: Command, answer: &str) -> Result<()> {
    let output = example.read()?;
    ensure!(output.contains(answer), "{} did not say {answer:?}:\n{output}", example.get_program().display());
    Ok(())
}
