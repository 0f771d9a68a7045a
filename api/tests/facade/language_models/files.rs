//! Split, foreign and damaged GGUF files.

use std::fs;
use std::path::{Path, PathBuf};

use ferrule_api::llm::gguf::{self, Gguf, TensorInfo, Value};
use ferrule_api::llm::{self, Checkpoint, Message, Request, Settings};
use ferrule_api::{Budget, Options, Result, Tensor, backends};

use super::{checkpoints, exact, logits};

fn quantized(name: &str, folder: &Path) -> Result<PathBuf> {
    checkpoints::write(name, folder);
    let file = folder.join("model.gguf");
    llm::quantize(&Checkpoint::open(folder)?, "Q8_0".parse()?, &file, |_, _| ())?;
    Ok(file)
}

fn write(path: &Path, file: &Gguf, is_wanted: impl Fn(usize) -> bool) -> Result<()> {
    let tensors: Vec<_> = file.tensors.iter().enumerate().filter(|&(number, _)| is_wanted(number)).collect();
    let info = |(_, (name, tensor)): &(usize, (&String, &gguf::StoredTensor))| TensorInfo {
        name: (*name).clone(),
        shape: tensor.shape(),
        tensor_type: tensor.tensor_type(),
    };
    let infos: Vec<_> = tensors.iter().map(info).collect();
    gguf::write(path, &file.metadata, &infos, |number| Ok(tensors[number].1.1.data.clone()))
}

#[test]
fn a_file_keeps_the_tokeniser_and_the_template() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let file = quantized("llama", folder.path())?;
    let messages = [Message::system("thé"), Message::user("the 3 😀\n")];
    let [original, stored] = [folder.path(), &file].map(|path| Checkpoint::open(path).unwrap().tokenizer().unwrap());
    assert_eq!(stored.render_chat(&messages)?, "<s>SYSTEM:thé</s>USER:the 3 😀\n</s>");
    assert_eq!(stored.encode_chat(&messages)?, original.encode_chat(&messages)?);
    assert_eq!(stored.end_tokens(), [257]);
    Ok(())
}

#[test]
fn any_part_opens_a_split_model() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let whole = quantized("llama", folder.path())?;
    let mut file = Gguf::open(&whole)?;
    file.metadata.insert("split.count".into(), Value::Numbers(Tensor::scalar(2u16)));
    let parts = [1, 2].map(|part| folder.path().join(format!("model-0000{part}-of-00002.gguf")));
    write(&parts[1], &file, |number| number % 2 == 1)?;
    assert!(exact(&parts[1], "cpu").err().unwrap().to_string().contains("model-00001-of-00002.gguf"));
    write(&parts[0], &file, |number| number % 2 == 0)?;
    assert_eq!(logits(&mut exact(&parts[1], "cpu")?)?, logits(&mut exact(&whole, "cpu")?)?);
    Ok(())
}

#[test]
fn what_is_unknown_or_missing_is_named() -> Result<()> {
    let folder = tempfile::tempdir().unwrap();
    let original = quantized("llama", folder.path())?;
    let path = folder.path().join("changed.gguf");
    let error = || exact(&path, "cpu").err().unwrap().to_string();

    let mut file = Gguf::open(&original)?;
    write(&path, &file, |number| file.tensors.keys().nth(number).unwrap() != "blk.1.ffn_up.weight")?;
    assert!(error().contains("layers.1.mlp.up_proj.weight"), "{}", error());
    file.metadata.insert("general.architecture".into(), Value::Text("rwkv7".into()));
    write(&path, &file, |_| true)?;
    assert!(error().contains("\"rwkv7\" is not supported"), "{}", error());

    let mut bytes = fs::read(&original).unwrap();
    let name = b"token_embd.weight";
    let end_of_name = bytes.windows(name.len()).position(|window| window == name).unwrap() + name.len();
    bytes[end_of_name + 4 + 2 * 8] = 16;
    fs::remove_file(&path).unwrap();
    fs::write(&path, bytes).unwrap();
    assert!(error().contains("IQ2_XXS"), "{}", error());

    let refused = llm::quantize(&Checkpoint::open(&original)?, "Q4_0".parse()?, &original, |_, _| ());
    assert!(refused.unwrap_err().to_string().contains("would be lost"));
    Ok(())
}

#[test]
fn a_damaged_file_runs_or_is_refused_within_a_budget() -> Result<()> {
    let mut random = fastrand::Rng::with_seed(0);
    let mut refused = 0;
    for name in ["llama-3", "qwen3-next", "gpt-oss"] {
        let folder = tempfile::tempdir().unwrap();
        let original = quantized(name, folder.path())?;
        let bytes = fs::read(&original).unwrap();
        let data: usize = Gguf::open(&original)?.tensors.values().map(|tensor| tensor.data.bytes().len()).sum();
        let header = bytes.len() - data;
        for round in 0..300 {
            let mut damaged = bytes.clone();
            match round % 10 {
                0 => damaged.truncate(random.usize(..bytes.len() - 32)),
                // The settings come first.
                1..6 => damaged[random.usize(..1200)] = [0, 1, 3, 0x7f, 0xff][round / 10 % 5],
                _ => damaged[random.usize(..header)] = random.u8(..),
            }
            let path = folder.path().join(format!("{round}.gguf"));
            fs::write(&path, damaged).unwrap();
            let mut options = Options::default();
            options.budget = Some(Budget::new(64 << 20));
            let outcome = llm::load(&path, backends("cpu", None)?, options, &Settings::default())
                .and_then(|mut model| model.generate(Request::new(vec![1, 2]))?.next().unwrap());
            assert!(outcome.is_err() || round % 10 != 0, "{name} was cut short in round {round}");
            refused += usize::from(outcome.is_err());
            fs::remove_file(path).unwrap();
        }
    }
    assert!(refused > 300, "{refused}");
    Ok(())
}
