//! Runs the larger examples, and looks at their answers.

use anyhow::{Result, ensure};

use crate::shell::{self, Run, VALIDATE};
use crate::zoo::Zoo;

const PASSAGES: &str =
    "Knead the dough, then let it rise.\n\nThe striker scored twice.\n\nInterest rates fell again.\n";

/// Those that use pretrained models.
pub(crate) fn check(zoo: &Zoo, all: bool) -> Result<()> {
    let passages = shell::target().join("tmp/passages.txt");
    shell::write(&passages, PASSAGES)?;
    let passages = passages.to_string_lossy();
    expect(zoo, "search", "minilm", &[&passages, "--top=1", "--query=a football match"], "striker")?;
    let photo = shell::target().join("tmp/coffee.png");
    let save = "import sys, skimage; skimage.io.imsave(sys.argv[1], skimage.data.coffee())";
    zoo.python()?.args(["-c", save]).arg(&photo).run()?;
    expect(
        zoo,
        "classify",
        "resnet50",
        &[&photo.to_string_lossy(), "--top=1", "--model=hf:microsoft/resnet-50"],
        "espresso",
    )?;
    let output = format!("--output={}", shell::target().join("tmp/classifier.ferrule").display());
    expect(zoo, "fine_tune", "minilm", &[&output, "--epochs=2", "--ask=my parcel never came"], "delivery\tmy parcel")?;
    if all {
        expect(zoo, "generate", "smollm2-135m", &["What is the capital of France?", "--tokens=16"], "Paris")?;
    }
    Ok(())
}

/// Holds the scattering example against sasmodels on random parameters.
pub(crate) fn scattering(zoo: &Zoo, device: &str, all: bool) -> Result<()> {
    let mut script = zoo.script("scattering.py")?;
    script.env("SAS_DLL_PATH", shell::target().join("tmp/sasmodels")).env(VALIDATE, "1");
    script.arg("check").arg(shell::example("scattering").get_program());
    script.args(["--device", device, "--cases", if all { "60" } else { "12" }]).run()
}

fn expect(zoo: &Zoo, example: &str, model: &str, arguments: &[&str], answer: &str) -> Result<()> {
    zoo.get(&[model])?;
    let onnx = zoo.folder().join(model).join("model.onnx");
    let output = shell::example(example).args(arguments).arg("--onnx").arg(onnx).read()?;
    ensure!(output.contains(answer), "the example {example} did not say {answer:?}:\n{output}");
    Ok(())
}
