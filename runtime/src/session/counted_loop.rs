//! Loops whose number of passes is known when they start. One plan runs them all, on a GPU without the host.

use std::sync::Arc;

use ferrule_compiler::loops::{CountedBody, LoopResult};
use ferrule_compiler::passes::CANONICAL;
use ferrule_graph::tensor_core::HostBuffer;
use ferrule_graph::tensor_core::limits::{self, Idle};
use ferrule_graph::tensor_core::sync::Mutex;
use ferrule_graph::{Control, DType, Graph, Node, Op, Shape, Tensor};

use super::prepare::prepare_dumping;
use super::queued::Delivery;
use super::segment::{Donation, OutputBinding, Profiling, Segment};
use crate::{Backend, Data, Options, Passes, Result};

const MAX_STACKED_PASSES: usize = 1 << 30;

pub(super) struct CountedLoop {
    /// Its graph is cut down to the interface.
    body: CountedBody,
    /// The interface of the body as the model has it.
    original: Graph,
    pub(super) segment: Segment,
    stacks: Arc<Stacks>,
}

/// The buffers of the last run's stacked results. Fresh memory would cost more than the passes that fill it.
#[derive(Default)]
struct Stacks(Mutex<Vec<Data>>);

impl Stacks {
    /// Buffers of these types, of which every row will be written. Those that no one else holds any longer are reused.
    fn take(&self, types: &[(DType, Shape)], backend: &dyn Backend) -> Result<Vec<Data>> {
        let mut old = std::mem::take(&mut *self.0.lock()).into_iter();
        let is_free = |data: &Data| matches!(data, Data::Device(tensor) if Arc::strong_count(tensor) == 1);
        let reusable = |(dtype, shape): &(DType, Shape)| {
            old.next().filter(|data| is_free(data) && data.dtype() == *dtype && data.shape() == shape)
        };
        let reused: Vec<Option<Data>> = types.iter().map(reusable).collect();
        types
            .iter()
            .zip(reused)
            .map(|((dtype, shape), data)| data.map_or_else(|| backend.allocate(*dtype, shape), Ok))
            .collect()
    }
}

impl Idle for Stacks {
    fn free(&self) {
        let _outside_the_lock = std::mem::take(&mut *self.0.lock());
    }
}

impl CountedLoop {
    /// `None` unless `control` is such a loop, and the first backend runs all of its body.
    pub(super) fn compile(control: &Control, backends: &[Arc<dyn Backend>], options: &Options) -> Result<Option<Self>> {
        let Some(carried) = control.carried() else { return Ok(None) };
        let Ok(original) = control.bodies()[0].graph(None) else { return Ok(None) };
        let Some(mut body) = CountedBody::new(&original, carried) else { return Ok(None) };
        original.check_unchanged()?;
        let backend = backends[0].clone();
        let (graph, dump) = prepare_dumping(&body.graph, CANONICAL, backends, options)?;
        let is_supported = |node: Node<'_>| matches!(node.op(), Op::Input | Op::Constant(_)) || backend.supports(node);
        if graph.nodes().any(|node| node.has_strings() || !is_supported(node)) {
            return Ok(None);
        }
        let segment = Segment::compile(&graph, &backend, false, options);
        original.evict();
        original.check_unchanged()?;
        let segment = segment?;
        *segment.dump.lock() = dump.map(|dump| dump.part(0, &segment.partition.device.id, &graph));
        body.graph = body.graph.interface();
        let stacks = Arc::<Stacks>::default();
        limits::offer_idle(Arc::downgrade(&stacks) as _);
        Ok(Some(Self { body, original: original.interface(), segment, stacks }))
    }

    /// The results for the inputs of the loop's node. `None` if there is no pass or no end to them, or the body's guards do not hold.
    pub(super) fn run(&self, node_inputs: &[Data], mut profiling: Profiling<'_>) -> Result<Option<Vec<Data>>> {
        let number = |data: &Data| data.to_host().map(|tensor| tensor.scalars().next().map_or(0, |n| n.to_i64()));
        let count = if number(&node_inputs[1])? == 0 { 0 } else { number(&node_inputs[0])? };
        let (Ok(count @ 1..), Ok(original_sizes)) = (usize::try_from(count), self.original.bind(node_inputs)) else {
            return Ok(None);
        };
        // No axis can hold a row for each pass of what is meant as an endless loop.
        if count > MAX_STACKED_PASSES && !self.body.stacked.is_empty() {
            return Ok(None);
        }
        let feeds = &self.body.feeds[..];
        let mut inputs = vec![Data::from(Tensor::scalar(0i64))];
        for data in &node_inputs[2..] {
            inputs.push(match data {
                // What every pass reads is uploaded once.
                Data::Host(tensor) if count > 1 && !feeds.contains(&inputs.len()) => {
                    self.segment.backend.upload(tensor)?
                }
                _ => data.clone(),
            });
        }
        let first_stack = inputs.len();
        let mut types = Vec::new();
        for item in &self.body.stacked {
            types.push((item.dtype, [count].into_iter().chain(original_sizes.shape(&item.shape)?).collect()));
        }
        inputs.extend(self.stacks.take(&types, &*self.segment.backend)?);
        let sizes = self.body.graph.bind(&inputs)?;

        // The first pass must leave the loop's inputs alone. Its outputs are the loop's own, for the rest to overwrite.
        let keep = vec![true; feeds.len()];
        let replaces: Vec<Option<usize>> = feeds.iter().map(|&input| (input >= first_stack).then_some(input)).collect();
        let binding = OutputBinding { keep: &keep, replaces: &replaces, donation: Donation::Scratch, recycles: &[] };
        let mut outputs = self.segment.run(&inputs, &sizes, binding, Delivery::Return, profiling.as_deref_mut())?;
        if count > 1 {
            for (&input, output) in feeds.iter().zip(outputs) {
                inputs[input] = output;
            }
            outputs = self.segment.repeat(&inputs, &sizes, Passes { count: count - 1, feeds }, profiling)?;
        }
        let stacks = feeds.iter().zip(&outputs).filter(|(input, _)| **input >= first_stack);
        let stacks = stacks.map(|(_, stack)| stack.clone()).collect();
        let _outside_the_lock = std::mem::replace(&mut *self.stacks.0.lock(), stacks);
        let result = |(position, result): (usize, &LoopResult)| match *result {
            LoopResult::Output(output) => Ok(outputs[output].clone()),
            LoopResult::Appended { output, axis } => {
                append(&node_inputs[2 + position].to_host()?, &outputs[output].to_host()?, axis).map(Data::Host)
            }
        };
        self.body.results.iter().enumerate().map(result).collect::<Result<_>>().map(Some)
    }
}

/// `start`, followed along `axis` by each of the `parts`, which are stacked along their first axis.
fn append(start: &Tensor, parts: &Tensor, axis: usize) -> Result<Tensor> {
    let count = parts.shape()[0];
    let mut shape = start.shape().clone();
    shape[axis] += count * parts.shape()[axis + 1];
    let mut bytes = HostBuffer::zeroed(Tensor::bytes_needed(start.dtype(), &shape)?)?;
    if !bytes.is_empty() {
        let rows: usize = shape[..axis].iter().product();
        let start_len = start.bytes().len() / rows;
        let part_len = parts.bytes().len() / (count * rows);
        for (row, to) in bytes.chunks_mut(start_len + count * part_len).enumerate() {
            let (head, tail) = to.split_at_mut(start_len);
            head.copy_from_slice(&start.bytes()[row * start_len..][..start_len]);
            for (pass, to) in tail.chunks_mut(part_len.max(1)).enumerate() {
                to.copy_from_slice(&parts.bytes()[(pass * rows + row) * part_len..][..part_len]);
            }
        }
    }
    Ok(Tensor::from_buffer(start.dtype(), shape, bytes)?)
}
