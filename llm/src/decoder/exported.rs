//! A decoder that optimum or onnxruntime-genai has exported. Its cache has one length for a whole batch, so each sequence has a
//! stream of its own.

use std::collections::BTreeMap;

use ferrule_measure::inputs::with_initial_state;
use ferrule_runtime::graph::{DType, Tensor};
use ferrule_runtime::{Error, Result, Session, Stream};

use super::{Decoder, Logits, SequenceId, common_len};

const TOKENS: &str = "input_ids";
const LOGITS: &str = "logits";
const TIES: &[(&str, &str)] = &[("present.*", "past_key_values.*")];

pub(crate) struct ExportedDecoder {
    empty: Stream,
    running: BTreeMap<SequenceId, Sequence>,
    /// The last one that has ended.
    kept: Option<Sequence>,
    next_id: u64,
}

#[derive(Clone)]
struct Sequence {
    tokens: Vec<u32>,
    stream: Stream,
}

impl ExportedDecoder {
    pub(crate) fn new(session: &Session) -> Result<Self> {
        let no_decoder =
            |reason: String| Error::Unsupported(format!("the model is no decoder with a KV cache: {reason}"));
        if session.signature().inputs.iter().all(|port| port.name != TOKENS) {
            return Err(no_decoder(format!("it has no input {TOKENS:?}")));
        }
        let empty = Stream::new(session, TIES).and_then(|stream| stream.keeping(LOGITS));
        let empty = empty.map_err(|error| no_decoder(error.to_string()))?;
        Ok(Self { empty, running: BTreeMap::new(), kept: None, next_id: 0 })
    }
}

impl Decoder for ExportedDecoder {
    fn session(&self) -> &Session {
        self.empty.session()
    }

    fn max_batch(&self) -> usize {
        1
    }

    fn start(&mut self, prefix: &[u32]) -> (SequenceId, usize) {
        let taken_over = self.kept.take().and_then(|mut kept| {
            let len = common_len(&kept.tokens, prefix);
            kept.stream.rewind(kept.tokens.len() - len).ok().filter(|()| len > 0)?;
            kept.tokens.truncate(len);
            Some(kept)
        });
        let sequence = taken_over.unwrap_or_else(|| Sequence { tokens: Vec::new(), stream: self.empty.clone() });
        let reused = sequence.tokens.len();
        self.next_id += 1;
        self.running.insert(SequenceId(self.next_id), sequence);
        (SequenceId(self.next_id), reused)
    }

    fn forward(&mut self, batch: &[(SequenceId, &[u32])], _all: bool) -> Result<Logits> {
        let &[(id, tokens)] = batch else { unreachable!("it takes one sequence at a time") };
        let sequence = self.running.get_mut(&id).expect("it has been started");
        let start = sequence.tokens.len();
        let mut inputs = Vec::new();
        for port in &self.empty.session().signature().inputs {
            let dtype = port.dtype.unwrap_or(DType::I64);
            let tensor = match port.name.as_str() {
                TOKENS => Tensor::from_fn(dtype, [1, tokens.len()], |index| i64::from(tokens[index])),
                "attention_mask" => Tensor::from_fn(dtype, [1, start + tokens.len()], |_| 1),
                "position_ids" => Tensor::from_fn(dtype, [1, tokens.len()], |index| (start + index) as i64),
                "use_cache_branch" => Tensor::from_fn(dtype, [1], |_| start > 0),
                _ => continue,
            };
            inputs.push((port.name.clone(), tensor?));
        }
        if start == 0 {
            inputs = with_initial_state(&sequence.stream, inputs)?;
        }
        let values = sequence.stream.run(inputs)?[LOGITS].clone();
        sequence.tokens.extend_from_slice(tokens);
        let rows: usize = values.shape().iter().rev().skip(1).product();
        Ok(Logits { values, rows: vec![rows.saturating_sub(1)], likeliest: None })
    }

    fn finish(&mut self, id: SequenceId, is_intact: bool) {
        self.kept = self.running.remove(&id).filter(|_| is_intact);
    }
}
