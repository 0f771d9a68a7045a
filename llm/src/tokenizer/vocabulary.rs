//! A tokeniser as GGUF stores it: a list of tokens, with merges for byte-level BPE or with scores for SentencePiece.

use std::collections::{BTreeMap, HashMap};

use ferrule_runtime::graph::Tensor;
use ferrule_runtime::{Error, Result};
use serde_json::{Value as Json, from_value, json};
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::{AddedToken, DecoderWrapper, NormalizerWrapper, PreTokenizerWrapper};

use super::{Tokenizer, failed};
use crate::checkpoint::metadata::integer;
use crate::gguf::{Gguf, Value};

/// The types of tokens.
const NORMAL: i32 = 1;
const UNKNOWN: i32 = 2;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const UNUSED: i32 = 5;
const BYTE: i32 = 6;

/// What SentencePiece writes for a space.
const SPACE: &str = "▁";

/// A file names only one or two of the tokens that end a turn. These control tokens do too, wherever they exist.
const END_TOKENS: [&str; 8] = [
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|return|>",
    "<|call|>",
];

/// How byte-level BPE cuts a text into words. GGUF has only a name for that.
struct Splitting {
    names: &'static [&'static str],
    /// Without one, it is GPT-2's.
    pattern: Option<&'static str>,
    isolates_digits: bool,
    /// Whether a word that is a token skips the merges.
    takes_whole_words: bool,
    composes: bool,
}

const GPT2: Splitting =
    Splitting { names: &["gpt-2"], pattern: None, isolates_digits: false, takes_whole_words: false, composes: false };

const LLAMA3_PATTERN: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

const SPLITTINGS: &[Splitting] = &[
    GPT2,
    Splitting { names: &["smollm", "starcoder"], isolates_digits: true, ..GPT2 },
    Splitting {
        names: &["llama-bpe", "llama3", "llama-v3"],
        pattern: Some(LLAMA3_PATTERN),
        takes_whole_words: true,
        ..GPT2
    },
    Splitting { names: &["smaug-bpe", "dbrx"], pattern: Some(LLAMA3_PATTERN), ..GPT2 },
    Splitting {
        names: &["qwen2", "deepseek-r1-qwen"],
        pattern: Some(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        ),
        composes: true,
        ..GPT2
    },
    Splitting {
        names: &["qwen35"],
        pattern: Some(concat!(
            r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*",
            r"|\s*[\r\n]+|\s+(?!\S)|\s+",
        )),
        composes: true,
        ..GPT2
    },
    Splitting {
        names: &["tekken"],
        pattern: Some(concat!(
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
            r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
            r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        )),
        takes_whole_words: true,
        ..GPT2
    },
    Splitting {
        names: &["gpt-4o"],
        pattern: Some(concat!(
            r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
            r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
            r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
        )),
        takes_whole_words: true,
        ..GPT2
    },
];

fn key(name: &str) -> String {
    format!("tokenizer.ggml.{name}")
}

fn unsupported(what: String) -> Error {
    Error::Unsupported(format!("the model's tokeniser is not supported: {what}"))
}

/// The byte that a token such as `<0x0A>` stands for.
fn byte_of(token: &str) -> Option<u8> {
    u8::from_str_radix(token.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?, 16).ok()
}

impl Tokenizer {
    /// The tokeniser that a GGUF file holds.
    pub fn from_gguf(gguf: &Gguf) -> Result<Self> {
        let tokens =
            gguf.texts(&key("tokens")).ok_or_else(|| Error::Unsupported("the model has no tokeniser".into()))?;
        let vocabulary: Vocab = tokens.iter().cloned().zip(0..).collect();
        let flag = |name: &str| gguf.integer(&key(name)).map(|flag| flag != 0);
        let id = |name: &str| {
            gguf.integer(&key(&format!("{name}_token_id"))).filter(|&id| id < tokens.len()).map(|id| id as u32)
        };
        let (mut inner, usually_adds_bos) = match gguf.text(&key("model")).unwrap_or_default() {
            "gpt2" => byte_level(gguf, vocabulary)?,
            "llama" => (sentence_piece(gguf, tokens, vocabulary, flag("add_space_prefix").unwrap_or(true))?, true),
            other => return Err(unsupported(format!("it is of the kind {other:?}"))),
        };
        let mut added = Vec::new();
        let mut ends: Vec<u32> = ["eos", "eot", "eom"].into_iter().filter_map(id).collect();
        let types = gguf.numbers(&key("token_type")).into_iter().flat_map(Tensor::scalars);
        for (number, (token, kind)) in tokens.iter().zip(types.map(|kind| kind.to_i64() as i32)).enumerate() {
            if matches!(kind, UNKNOWN | CONTROL | USER_DEFINED) {
                added.push(AddedToken::from(token, kind != USER_DEFINED).normalized(false));
            }
            if matches!(kind, CONTROL | USER_DEFINED) && END_TOKENS.contains(&token.as_str()) {
                ends.push(number as u32);
            }
        }
        inner.add_tokens(added).map_err(failed)?;
        let template = gguf.text("tokenizer.chat_template").map(Into::into);
        let adds_bos = flag("add_bos_token").unwrap_or(usually_adds_bos);
        Ok(Self { inner, template, bos: id("bos"), eos: id("eos"), adds_bos, ends })
    }

    fn is_byte_level(&self) -> bool {
        serde_json::to_string(&self.inner.get_decoder()).is_ok_and(|decoder| decoder.contains("ByteLevel"))
    }

    /// The bytes of each of the first `count` tokens. A special one, or one that does not exist, has none.
    #[cfg(feature = "schema")]
    pub(crate) fn token_bytes(&self, count: usize) -> Vec<Option<Vec<u8>>> {
        let is_byte_level = self.is_byte_level();
        let added = self.inner.get_added_tokens_decoder();
        // Byte-level BPE writes each byte that is no visible Latin-1 character as the next one from U+0100 on.
        let is_visible = |byte: &u8| matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..);
        let hidden: Vec<u8> = (0..=u8::MAX).filter(|byte| !is_visible(byte)).collect();
        let byte =
            |character: char| u8::try_from(character).ok().or_else(|| hidden.get(character as usize - 256).copied());
        let bytes = |id: u32| {
            let token = self.inner.id_to_token(id)?;
            match added.get(&id) {
                Some(added) if added.special => None,
                None if is_byte_level => token.chars().map(byte).collect(),
                _ => Some(byte_of(&token).map_or_else(|| token.replace(SPACE, " ").into_bytes(), |byte| vec![byte])),
            }
        };
        (0..count as u32).map(bytes).collect()
    }

    /// Its metadata in GGUF, for a model of `count` tokens.
    pub(crate) fn to_gguf(&self, count: usize) -> Result<BTreeMap<String, Value>> {
        let json = serde_json::to_value(&self.inner).map_err(|error| failed(error.into()))?;
        let merges = json["model"]["merges"].as_array().ok_or_else(|| unsupported("GGUF needs BPE".into()))?;
        let pairs = merges.iter().filter_map(|pair| Some([pair[0].as_str()?, pair[1].as_str()?]));
        let is_byte_level = self.is_byte_level();
        let added = self.inner.get_added_tokens_decoder();
        let mut tokens = Vec::new();
        let mut types = Vec::new();
        for id in 0..count as u32 {
            let token = self.inner.id_to_token(id);
            types.push(match (&token, added.get(&id)) {
                (None, _) => UNUSED,
                (Some(token), _) if json["model"]["unk_token"] == **token && !is_byte_level => UNKNOWN,
                (_, Some(added)) if added.special => CONTROL,
                (_, Some(_)) => USER_DEFINED,
                (Some(token), _) if !is_byte_level && byte_of(token).is_some() => BYTE,
                _ => NORMAL,
            });
            tokens.push(token.unwrap_or_else(|| format!("[PAD{id}]")));
        }
        let flag = |flag: bool| Value::Numbers(Tensor::scalar(flag));
        let mut own = Vec::new();
        if is_byte_level {
            own.push(("model", Value::Text("gpt2".into())));
            own.push(("pre", Value::Text(splitting_of(&json)?.names[0].into())));
            own.push(("merges", Value::Texts(pairs.map(|pair| pair.join(" ")).collect())));
        } else {
            let mut ranks: HashMap<String, usize> = HashMap::new();
            for (rank, pair) in pairs.enumerate() {
                ranks.entry(pair.concat()).or_insert(rank);
            }
            let scores = tokens.iter().map(|token| -(ranks.get(token).copied().unwrap_or(merges.len()) as f32));
            let first = self.inner.encode("a", false).map_err(failed)?;
            own.push(("model", Value::Text("llama".into())));
            own.push(("scores", Value::Numbers(Tensor::vector(scores.collect()))));
            own.push(("add_space_prefix", flag(first.get_tokens().concat().starts_with(SPACE))));
        }
        own.push(("tokens", Value::Texts(tokens)));
        own.push(("token_type", Value::Numbers(Tensor::vector(types))));
        let first = self.encode("")?.first().copied();
        own.push(("add_bos_token", flag(first.is_some())));
        let other_end = self.ends.iter().copied().find(|&end| Some(end) != self.eos);
        for (name, token) in
            [("bos_token_id", first.or(self.bos)), ("eos_token_id", self.eos), ("eot_token_id", other_end)]
        {
            own.extend(token.map(|token| (name, integer(token as usize))));
        }
        let mut metadata: BTreeMap<String, Value> = own.into_iter().map(|(name, value)| (key(name), value)).collect();
        metadata
            .extend(self.template.clone().map(|template| ("tokenizer.chat_template".into(), Value::Text(template))));
        Ok(metadata)
    }
}

/// The way of splitting that a `tokenizer.json` describes.
fn splitting_of(json: &Json) -> Result<&'static Splitting> {
    let all = &json["pre_tokenizer"];
    let steps = all["pretokenizers"].as_array().map_or(std::slice::from_ref(all), Vec::as_slice);
    let patterns: Vec<&str> = steps.iter().filter_map(|step| step["pattern"]["Regex"].as_str()).collect();
    let isolates_digits = steps.iter().any(|step| step["type"] == "Digits");
    let alike =
        || SPLITTINGS.iter().filter(|own| own.pattern.as_slice() == patterns && own.isolates_digits == isolates_digits);
    let same = alike().find(|own| json["model"]["ignore_merges"] == own.takes_whole_words);
    same.or_else(|| alike().next())
        .ok_or_else(|| unsupported(format!("GGUF has no name for splitting by {patterns:?}")))
}

/// The tokeniser, and whether its kind starts a text with `bos` unless the file says.
fn byte_level(gguf: &Gguf, vocabulary: Vocab) -> Result<(tokenizers::Tokenizer, bool)> {
    let name = gguf.text(&key("pre")).unwrap_or("default");
    let splitting = SPLITTINGS.iter().find(|own| own.names.contains(&name));
    let splitting = splitting.ok_or_else(|| unsupported(format!("it splits words as {name:?}")))?;
    let pair = |merge: &String| merge.split_once(' ').map(|(left, right)| (left.into(), right.into()));
    let merges: Merges = gguf.texts(&key("merges")).unwrap_or_default().iter().filter_map(pair).collect();
    check_merges(&vocabulary, &merges)?;
    let model = BPE::builder().vocab_and_merges(vocabulary, merges).ignore_merges(splitting.takes_whole_words);

    let bytes = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": splitting.pattern.is_none() });
    let mut steps = Vec::new();
    if splitting.isolates_digits {
        steps.push(json!({ "type": "Digits", "individual_digits": true }));
    }
    if let Some(pattern) = splitting.pattern {
        steps
            .push(json!({ "type": "Split", "pattern": { "Regex": pattern }, "behavior": "Isolated", "invert": false }));
    }
    steps.push(bytes.clone());
    let mut tokenizer = tokenizers::Tokenizer::new(model.build().map_err(failed)?);
    tokenizer
        .with_pre_tokenizer(Some(part::<PreTokenizerWrapper>(json!({ "type": "Sequence", "pretokenizers": steps }))?));
    tokenizer.with_decoder(Some(part::<DecoderWrapper>(bytes)?));
    if splitting.composes {
        tokenizer.with_normalizer(Some(part::<NormalizerWrapper>(json!({ "type": "NFC" }))?)).map_err(failed)?;
    }
    Ok((tokenizer, splitting.takes_whole_words && name != "gpt-4o"))
}

fn check_merges(vocabulary: &Vocab, merges: &Merges) -> Result<()> {
    match merges.iter().find(|(left, right)| !vocabulary.contains_key(&format!("{left}{right}"))) {
        Some(pair) => Err(unsupported(format!("the merge {pair:?} gives no token"))),
        None => Ok(()),
    }
}

/// SentencePiece joins the two neighbours that give the token of the highest score, which is BPE with merges in that order.
fn sentence_piece(
    gguf: &Gguf,
    tokens: &[String],
    vocabulary: Vocab,
    adds_space: bool,
) -> Result<tokenizers::Tokenizer> {
    let scores = gguf.numbers(&key("scores")).filter(|scores| scores.len() == tokens.len());
    let scores = scores.ok_or_else(|| unsupported("its tokens lack their scores".into()))?;
    let mut order: Vec<usize> = (0..tokens.len()).filter(|&id| tokens[id].len() <= 1 << 10).collect();
    order.sort_by(|&a, &b| scores.at(b).to_f64().total_cmp(&scores.at(a).to_f64()));
    let mut merges = Merges::new();
    for token in order.into_iter().map(|id| &tokens[id]) {
        for (left, right) in token.char_indices().skip(1).map(|(middle, _)| token.split_at(middle)) {
            if vocabulary.contains_key(left) && vocabulary.contains_key(right) {
                merges.push((left.into(), right.into()));
            }
        }
    }
    let model = BPE::builder().vocab_and_merges(vocabulary, merges).byte_fallback(true);
    let replace = |from: &str, to: &str| json!({ "type": "Replace", "pattern": { "String": from }, "content": to });
    let mut normalizers = vec![replace(" ", SPACE)];
    let mut decoders = vec![replace(SPACE, " "), json!({ "type": "ByteFallback" }), json!({ "type": "Fuse" })];
    if adds_space {
        normalizers.push(json!({ "type": "Prepend", "prepend": SPACE }));
        decoders.push(json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 }));
    }
    let mut tokenizer = tokenizers::Tokenizer::new(model.build().map_err(failed)?);
    let normalizer: NormalizerWrapper = part(json!({ "type": "Sequence", "normalizers": normalizers }))?;
    tokenizer.with_normalizer(Some(normalizer)).map_err(failed)?;
    tokenizer.with_decoder(Some(part::<DecoderWrapper>(json!({ "type": "Sequence", "decoders": decoders }))?));
    Ok(tokenizer)
}

fn part<T: serde::de::DeserializeOwned>(json: Json) -> Result<T> {
    from_value(json).map_err(|error| failed(error.into()))
}
