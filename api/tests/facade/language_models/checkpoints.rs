//! The fixture's cases as folders, with a tokeniser whose first 256 tokens are the bytes.

use std::fs;
use std::path::Path;

use ferrule_api::tensor_core::files;
use ferrule_api::{DType, Tensor};
use serde_json::{Map, Value, json};

const TEMPLATE: &str =
    "{{ bos_token }}{% for m in messages %}{{ m.role.upper() }}:{{ m.content }}{{ eos_token }}{% endfor %}";

pub(crate) fn cases() -> Map<String, Value> {
    serde_json::from_str(include_str!("../../transformers-logits.json")).unwrap()
}

fn seeded(name: &str, shape: Vec<usize>) -> Tensor {
    let [low, high] = name.bytes().fold([1, 0], |[low, high]: [u32; 2], byte| {
        let low = (low + u32::from(byte)) % 65521;
        [low, (high + low) % 65521]
    });
    let adler = high << 16 | low;
    let value = |index: usize| {
        let mut state = (index as u32).wrapping_add(adler.wrapping_mul(40503));
        for _ in 0..2 {
            state = (state ^ (state >> 15)).wrapping_mul(0x2C1B_3C6D);
        }
        (f64::from(state >> 24) - 128.0) / 512.0 + f64::from(u8::from(name.contains("norm")))
    };
    Tensor::from_fn(DType::F32, shape, value).unwrap()
}

fn tokenizer() -> Value {
    let mut vocabulary = Map::new();
    let mut unprintable = 256..;
    for byte in 0..256 {
        let is_printable = matches!(byte, 33..=126 | 161..=172 | 174..);
        let letter = char::from_u32(if is_printable { byte } else { unprintable.next().unwrap() }).unwrap();
        vocabulary.insert(letter.into(), byte.into());
    }
    let special = |id: u32, content: &str| {
        json!({
            "id": id, "content": content, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        })
    };
    let bytes = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true });
    json!({
        "added_tokens": [special(256, "<s>"), special(257, "</s>"), special(259, "<pad>")],
        "pre_tokenizer": bytes,
        "decoder": bytes,
        "model": { "type": "BPE", "vocab": with_one_merge(vocabulary), "merges": ["t h"] },
    })
}

fn with_one_merge(mut vocabulary: Map<String, Value>) -> Map<String, Value> {
    vocabulary
        .extend([("<s>", 256), ("</s>", 257), ("th", 258), ("<pad>", 259)].map(|(text, id)| (text.into(), id.into())));
    vocabulary
}

pub(crate) fn write(name: &str, folder: &Path) {
    let case = &cases()[name];
    let tensor =
        |(name, shape): (&String, &Value)| (name.clone(), seeded(name, serde_json::from_value(shape.clone()).unwrap()));
    let tensors: Vec<_> = case["shapes"].as_object().unwrap().iter().map(tensor).collect();
    fs::create_dir_all(folder).unwrap();
    files::write(folder.join("model.safetensors"), &tensors).unwrap();
    let settings = json!({ "bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE });
    for (file, content) in
        [("config.json", &case["config"]), ("tokenizer.json", &tokenizer()), ("tokenizer_config.json", &settings)]
    {
        fs::write(folder.join(file), content.to_string()).unwrap();
    }
}
