//! Values that last from one run to the next: KV caches in each form that exporters write, and what loops carry.

use std::sync::Arc;

use ferrule_graph::{Builder, DType, Graph, Result, Size, Tensor, Var, interpret, shape};

use super::case::{Case, Random, compare};
use super::sessions::{Outcome, Test};
use super::{Run, Suite};
use crate::{EventKind, Stream};

const HEADS: usize = 2;
const WIDTH: usize = 16;

/// The positions of a preallocated cache.
const CAPACITY: usize = 320;

#[derive(Clone, Copy, PartialEq)]
enum CacheForm {
    Growing,
    Prefix,
    Scattered,
}

pub(super) fn state(run: &mut Run<'_>) {
    let tests: [(&str, Test); 6] = [
        ("a cache that grows", |suite| decode(suite, CacheForm::Growing, DType::F32)),
        ("a cache of f16 that grows", |suite| decode(suite, CacheForm::Growing, DType::F16)),
        ("a cache of bf16 that is filled from the front", |suite| decode(suite, CacheForm::Prefix, DType::BF16)),
        ("a cache that is scattered into", |suite| decode(suite, CacheForm::Scattered, DType::F32)),
        ("a rewound cache", rewind),
        ("the traffic of a step", traffic),
    ];
    for (name, test) in tests {
        run.record(name, test(run.suite).map_err(|error| error.to_string()));
    }
    // Both sides of an even number of passes, and of a block of them.
    for passes in [[1, 2], [0, 35], [18, 600]] {
        run.case(format!("a recurrence of {passes:?} passes"), |case| recurrence(case, passes));
    }
}

/// One layer of causal attention, whose `mask` has an element for each position so far.
fn decoder(form: CacheForm, dtype: DType) -> Result<Graph> {
    let g = Builder::new();
    let tokens = g.symbol("tokens");
    let total = g.symbol("total");
    let x = g.input("x", DType::F32, shape![1, 2 * HEADS, tokens, WIDTH])?;
    g.input("mask", DType::Bool, [&total])?;
    let held = if form == CacheForm::Growing { g.symbol("past") } else { Size::from(CAPACITY) };
    let start = if form == CacheForm::Growing { held.clone() } else { &total - &tokens };
    let positions = (g.iota(&tokens)? + start.clone())?;
    let mut caches = Vec::new();
    for (index, name) in ["keys", "values"].into_iter().enumerate() {
        let past = g.input(&format!("past.{name}"), dtype, shape![1, HEADS, held, WIDTH])?;
        let new = x.slice(1, index * HEADS, HEADS, 1)?.cast(dtype)?;
        let present = match form {
            CacheForm::Growing => g.concat(&[past, new], 2)?,
            CacheForm::Prefix => {
                let rest = g.full(dtype, shape![1, HEADS, &held - &total, WIDTH], 0)?;
                g.concat(&[past.slice(2, 0, &start, 1)?, new, rest], 2)?
            }
            CacheForm::Scattered => past.scatter(2, positions, new, None)?,
        };
        g.output(&format!("present.{name}"), present)?;
        caches.push(present);
    }
    let is_visible = g.iota(caches[0].size(2)?)?.less_or_equal(positions.unsqueeze(1))?;
    let mask = is_visible.select(g.scalar(DType::F32, 0)?, f64::NEG_INFINITY)?;
    g.output("y", x.attention(caches[0], caches[1], 0.25, Some(mask))?)?;
    Ok(g.finish())
}

/// A stream, and what the interpreter says that it holds.
#[derive(Clone)]
struct Conversation {
    stream: Stream,
    graph: Arc<Graph>,
    caches: Vec<Tensor>,
    len: usize,
}

impl Conversation {
    fn new(suite: &Suite, form: CacheForm, dtype: DType) -> crate::Result<Self> {
        let graph = decoder(form, dtype)?;
        let stream = Stream::new(&suite.session(&graph)?, &[("present.*", "past.*")])?;
        let held = if form == CacheForm::Growing { 0 } else { CAPACITY };
        let caches = vec![Tensor::zeros(dtype, [1, HEADS, held, WIDTH])?; 2];
        Ok(Self { stream, graph: Arc::new(graph), caches, len: 0 })
    }

    fn inputs(&self, random: &Random, tokens: usize) -> Result<Vec<(String, Tensor)>> {
        let x = random.tensor(DType::F32, &[1, 2 * HEADS, tokens, WIDTH])?;
        let tensors = [x, Tensor::vector(vec![true; self.len + tokens])].into_iter().chain(self.caches.clone());
        Ok(self.graph.inputs().map(|(name, _)| name.to_owned()).zip(tensors).collect())
    }

    fn step(&mut self, random: &Random, tokens: usize) -> Outcome {
        let inputs = self.inputs(random, tokens)?;
        let mut expected = interpret(&self.graph, &inputs.iter().map(|input| input.1.clone()).collect::<Vec<_>>())?;
        for ((name, got), expected) in self.stream.run(inputs)?.iter().zip(&expected) {
            compare(&got.to_host()?, expected, None).map_err(|fault| format!("{name} after {}: {fault}", self.len))?;
        }
        expected.truncate(2);
        self.caches = expected;
        self.len += tokens;
        Ok(())
    }
}

/// Decodes past a capacity, while a clone goes its own way from the middle.
fn decode(suite: &Suite, form: CacheForm, dtype: DType) -> Outcome {
    let random = Random::default();
    let mut first = Conversation::new(suite, form, dtype)?;
    for tokens in [250, 1, 1] {
        first.step(&random, tokens)?;
    }
    let mut second = first.clone();
    for tokens in [1, 2, 1, 1, 20, 1] {
        first.step(&random, tokens)?;
        second.step(&random, 1)?;
    }
    Ok(())
}

fn rewind(suite: &Suite) -> Outcome {
    let random = Random::default();
    let mut conversation = Conversation::new(suite, CacheForm::Growing, DType::F32)?;
    for tokens in [5, 1, 1] {
        conversation.step(&random, tokens)?;
    }
    let caches = conversation.caches.clone();
    conversation.step(&random, 3)?;
    let mut longer = conversation.clone();
    if conversation.stream.rewind(11).is_ok() {
        return Err("a stream is rewound beyond its start".into());
    }
    conversation.stream.rewind(3)?;
    conversation.caches = caches;
    conversation.len -= 3;
    conversation.step(&random, 2)?;
    longer.step(&random, 1)
}

/// On a backend that updates in place, nothing but attention touches as many bytes as one cache has.
fn traffic(suite: &Suite) -> Outcome {
    for (form, dtype) in
        [(CacheForm::Growing, DType::F16), (CacheForm::Prefix, DType::F32), (CacheForm::Scattered, DType::F32)]
    {
        let g = Builder::new();
        let past = g.input("past", DType::F32, [g.symbol("past")])?;
        g.output("present", g.concat(&[past, g.input("new", DType::F32, [1])?], 0)?)?;
        let graph = g.finish();
        let is_supported = graph.nodes().last().is_some_and(|concat| suite.backend.supports(concat));
        if !is_supported || suite.backend.compile(&graph, &crate::Options::default())?.updates().is_empty() {
            return Ok(());
        }
        let random = Random::default();
        let mut conversation = Conversation::new(suite, form, dtype)?;
        for tokens in [300, 1, 1] {
            conversation.step(&random, tokens)?;
        }
        let cache_bytes = (conversation.len * HEADS * WIDTH * dtype.bytes()) as u64;
        let (_, profile) = conversation.stream.profile(conversation.inputs(&random, 1)?)?;
        for event in profile.splits.iter().flat_map(|split| &split.events) {
            let is_attention = matches!(&event.kind, EventKind::Kernel(kernel) if kernel.name.starts_with("Attention"));
            if event.bytes >= if is_attention { 3 * cache_bytes } else { cache_bytes } {
                return Err(format!("with a cache of {cache_bytes} bytes, a step has {event:?}").into());
            }
        }
    }
    Ok(())
}

/// A loop that carries two values which it swaps, appends to a third, and stacks a fourth.
fn recurrence(case: &Case, passes: [usize; 2]) -> Result<()> {
    let body = Builder::new();
    let pass = body.input("pass", DType::I64, shape![])?;
    let condition = body.input("condition", DType::Bool, shape![])?;
    let hidden = body.input("hidden", DType::F32, [2, 8])?;
    let previous = body.input("previous", DType::F32, [2, 8])?;
    let list = body.input("list", DType::F32, shape![2, body.symbol("len")])?;
    let rows = body.input("rows", DType::F32, shape![body.symbol("rows"), 8])?;
    let weights = (body.constant(case.random.tensor(DType::F32, &[8, 8])?) * 0.125)?;
    let next = (hidden.matmul(weights)? + rows.gather(0, pass))?.tanh()?;
    let longer = body.concat(&[list, previous.slice(1, 0, 3, 1)?], 1)?;
    let outputs: [Var<'_>; 5] = [condition, next, hidden, longer, (next - previous)?];
    for (index, output) in outputs.into_iter().enumerate() {
        body.output(&index.to_string(), output)?;
    }

    let count = case.varying("passes", passes);
    let rows = case.drawn(DType::F32, &shape![count, 8])?;
    let start = case.floats(&[2, 8])?;
    let carried = [start, start, case.floats(&[2, 1])?];
    let always = case.g.scalar(DType::Bool, true)?;
    for result in case.g.repeat(case.g.size(count)?, always, Arc::new(body.finish()), &carried, &[rows])? {
        case.output(Ok(result))?;
    }
    case.output(Ok(start))
}
