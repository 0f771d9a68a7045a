//! Batches, shared prefixes, sampling and the ends of a text.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;

use ferrule_api::llm::{Finish, LanguageModel, Message, Piece, Request, Settings};
use ferrule_api::{Error, Precision, Result};
use tempfile::TempDir;

use super::{checkpoints, load, tokens};

fn model(name: &str, device: &str) -> Result<(LanguageModel, TempDir)> {
    let folder = tempfile::tempdir().unwrap();
    checkpoints::write(name, folder.path());
    let mut settings = Settings::default();
    settings.chunk = NonZeroUsize::new(32).unwrap();
    settings.batch = NonZeroUsize::new(4).unwrap();
    Ok((load(folder.path(), device, Precision::Auto, &settings)?, folder))
}

fn request(prompt: &[u32], max_tokens: usize) -> Request {
    let mut request = Request::new(prompt.into());
    request.max_tokens = Some(max_tokens);
    request.ignores_end = true;
    request
}

fn pieces(model: &mut LanguageModel, request: Request) -> Result<Vec<Piece>> {
    model.generate(request)?.collect()
}

fn new_tokens(model: &mut LanguageModel, request: Request) -> Result<Vec<u32>> {
    Ok(pieces(model, request)?.iter().filter_map(|piece| piece.token).collect())
}

fn text(pieces: &[Piece]) -> String {
    pieces.iter().map(|piece| piece.text.as_str()).collect()
}

fn a_batch_changes_no_sequence(name: &str, device: &str) -> Result<()> {
    let all = tokens();
    let prompts = [&all[..70], &all[..1], &all[..45], &all[5..40], &all[..70], &all[60..]];
    let requests = prompts.iter().zip(0..).map(|(prompt, number)| {
        let mut request = request(prompt, 6 + 3 * number);
        request.sampling.temperature = (number % 2) as f32;
        request.sampling.seed = Some(number as u64);
        request
    });
    let requests: Vec<Request> = requests.collect();
    let (mut alone, _folder) = model(name, device)?;
    let mut expected = Vec::new();
    for request in &requests {
        let tokens = new_tokens(&mut alone, request.clone())?;
        if request.sampling.temperature == 0.0 {
            let whole = [&request.prompt[..], &tokens].concat();
            let likeliest = alone.logits(&whole)?.argmax(1)?.to_vec::<i64>()?;
            let likeliest: Vec<u32> = likeliest.iter().map(|&token| token as u32).collect();
            assert_eq!(tokens, likeliest[request.prompt.len() - 1..whole.len() - 1], "{name}");
        }
        expected.push(tokens);
    }

    let (mut model, _folder) = model(name, device)?;
    let cancelled = model.submit(request(&all[20..], 100))?;
    let mut waiting = requests.into_iter();
    let mut got = BTreeMap::<_, Vec<u32>>::new();
    while waiting.len() > 0 || !model.is_idle() {
        match waiting.next() {
            Some(request) => drop(model.submit(request)?),
            None => model.cancel(cancelled),
        }
        for (id, piece) in model.step()? {
            got.entry(id).or_default().extend(piece?.token);
        }
    }
    got.remove(&cancelled);
    assert_eq!(Vec::from_iter(got.into_values()), expected, "{name}");
    Ok(())
}

#[test]
fn a_batch_changes_no_sequence_on_the_cpu() -> Result<()> {
    ["llama", "gpt-oss", "qwen3-next"].iter().try_for_each(|name| a_batch_changes_no_sequence(name, "cpu"))
}

#[test]
fn a_batch_changes_no_sequence_on_vulkan() -> Result<()> {
    a_batch_changes_no_sequence("mistral", "vulkan")
}

#[test]
fn the_next_turn_reads_only_what_is_new() -> Result<()> {
    for name in ["llama", "qwen3.5"] {
        let (mut model, _folder) = model(name, "cpu")?;
        let answer = new_tokens(&mut model, request(&tokens(), 5))?;
        let next = request(&[&tokens()[..], &answer, &[1, 2, 3]].concat(), 5);
        let continued = new_tokens(&mut model, next.clone())?;
        assert_eq!(model.reused_tokens(), 84, "{name}");
        assert_eq!(continued, new_tokens(&mut self::model(name, "cpu")?.0, next)?, "{name}");
    }
    Ok(())
}

fn draws_follow_the_distribution(device: &str) -> Result<()> {
    const DRAWS: u64 = 300;
    let (mut model, _folder) = model("llama", device)?;
    let logits = model.logits(&[7])?.to_vec::<f32>()?;
    let mut ranked: Vec<(u32, f32)> = (0..).zip(logits.iter().map(|logit| (logit / 0.5).exp())).collect();
    ranked.sort_by(|a, b| b.1.total_cmp(&a.1));
    let total: f32 = ranked.iter().map(|(_, weight)| weight).sum();
    let three: f32 = ranked[..3].iter().map(|(_, weight)| weight).sum();
    // Each of these keeps three tokens.
    let top_p = (three - ranked[2].1 / 2.0) / total;
    let min_p = (ranked[2].1 + ranked[3].1) / 2.0 / ranked[0].1;
    let mut counts = BTreeMap::<u32, f32>::new();
    for seed in 0..DRAWS {
        let mut request = request(&[7], 1);
        request.sampling.temperature = 0.5;
        request.sampling.seed = Some(seed);
        match seed % 3 {
            0 => request.sampling.top_k = Some(3),
            1 => request.sampling.top_p = top_p,
            _ => request.sampling.min_p = min_p,
        }
        *counts.entry(new_tokens(&mut model, request)?[0]).or_default() += 1.0;
    }
    assert_eq!(counts.len(), 3, "{counts:?}");
    for (token, weight) in &ranked[..3] {
        // Three standard deviations.
        assert!((counts[token] / DRAWS as f32 - weight / three).abs() < 0.087, "{counts:?} for {:?}", &ranked[..3]);
    }
    Ok(())
}

#[test]
fn draws_follow_the_distribution_on_the_cpu() -> Result<()> {
    draws_follow_the_distribution("cpu")
}

#[test]
fn draws_follow_the_distribution_on_vulkan() -> Result<()> {
    draws_follow_the_distribution("vulkan")
}

#[test]
fn a_large_penalty_prevents_repeats() -> Result<()> {
    let (mut model, _folder) = model("llama-3", "cpu")?;
    let distinct = |tokens: Vec<u32>| std::collections::BTreeSet::from_iter(tokens).len();
    let mut request = request(&[7], 100);
    assert!(distinct(new_tokens(&mut model, request.clone())?) < 100);
    request.sampling.presence_penalty = 100.0;
    assert_eq!(distinct(new_tokens(&mut model, request)?), 100);
    Ok(())
}

#[test]
fn a_text_ends_before_its_stop_string() -> Result<()> {
    let (mut model, _folder) = model("llama", "cpu")?;
    let mut request = request(&model.tokenizer()?.encode_chat(&[Message::user("the sky")])?, 60);
    let whole = pieces(&mut model, request.clone())?;
    let tokens: Vec<u32> = whole.iter().filter_map(|piece| piece.token).collect();
    assert_eq!(text(&whole), model.tokenizer()?.decode(&tokens)?);
    assert_eq!(whole.last().unwrap().finish, Some(Finish::Length));

    let stop: String = text(&whole).chars().skip(10).take(3).collect();
    request.stop = vec!["never there".into(), stop.clone()];
    let stopped = pieces(&mut model, request)?;
    assert_eq!(text(&stopped), text(&whole).split(&stop).next().unwrap());
    assert_eq!(stopped.last().unwrap().finish, Some(Finish::Stop));
    Ok(())
}

#[test]
fn a_schema_makes_json_of_noise() -> Result<()> {
    let (mut model, _folder) = model("llama", "cpu")?;
    let schema = r#"{"type": "object", "additionalProperties": false, "required": ["ok", "n"],
        "properties": {"ok": {"type": "boolean"}, "n": {"type": "integer", "minimum": 3, "maximum": 40}}}"#;
    for seed in 0..4 {
        let mut request = Request::new(vec![7]);
        request.sampling.temperature = seed as f32;
        request.sampling.seed = Some(seed);
        request.schema = Some(schema.into());
        let json: serde_json::Value = serde_json::from_str(&text(&pieces(&mut model, request)?)).unwrap();
        assert!(json["ok"].is_boolean() && (3..=40).contains(&json["n"].as_i64().unwrap()), "{json}");
    }
    let mut request = Request::new(vec![7]);
    request.schema = Some("{\"type\": 3".into());
    assert!(model.submit(request).unwrap_err().to_string().contains("schema"));
    Ok(())
}

#[test]
fn a_full_context_is_an_error_that_spares_other_requests() -> Result<()> {
    let (mut model, _folder) = model("llama", "cpu")?;
    assert!(matches!(model.submit(request(&[1; 256], 1)), Err(Error::ContextFull { needed: 257, context: 256 })));
    let other = model.submit(request(&[2], 20))?;
    let results: Vec<_> = model.generate(request(&[1; 250], 100))?.collect();
    assert_eq!(results.len(), 7);
    assert!(matches!(results[6], Err(Error::ContextFull { .. })));
    assert_eq!(std::iter::from_fn(|| model.next_piece(other)).collect::<Result<Vec<_>>>()?.len(), 20);
    Ok(())
}
