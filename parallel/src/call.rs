//! One call of a split model: each rank runs its graph on each of its micro-batches.

use std::sync::Arc;
use std::time::Instant;

use ferrule_runtime::graph::Tensor;
use ferrule_runtime::{Call, Data, PartitionProfile, Plan, Result};

use crate::channel::{Connection, token};
use crate::collective::{Collectives, Endpoint, Traffic};
use crate::distribution::{Distribution, Piece};
use crate::executable::{BoundGraph, Task};
use crate::process_group::{agree, stable_hash};
use crate::sharded_tensor::{ShardedTensor, assemble, receive_whole, send_parts};

/// An output of up to so many bytes goes to all processes if one asks for it, since their control flow may read it.
const MAX_SHARED_BYTES: usize = 4 << 10;

/// What all local ranks of a call share.
pub(crate) struct SplitCall {
    bound: Arc<BoundGraph>,
    /// Each is on the host, is sharded as the ranks need it, or is needed whole.
    inputs: Vec<Data>,
    /// For each output, whether it stays with its ranks, and the input that it may overwrite.
    keep: Vec<bool>,
    replaces: Vec<Option<usize>>,
    /// When the call began, if it is profiled.
    started: Option<Instant>,
    /// The inputs that had to move.
    moved: Traffic,
}

/// The results of a call, or one rank's part of them.
#[derive(Default)]
pub(crate) struct CallResult {
    pub(crate) outputs: Vec<Output>,
    pub(crate) profile: Vec<PartitionProfile>,
    /// The number of transfers between devices, and their bytes. With MPI, only a profiled call counts all ranks'.
    pub(crate) transfers: usize,
    pub(crate) transfer_bytes: usize,
}

pub(crate) struct Output {
    parts: Vec<Option<Data>>,
    /// Whether any process keeps it.
    is_kept: bool,
    /// With MPI, all of it if this process is to have that.
    whole: Option<Tensor>,
}

impl SplitCall {
    pub(crate) fn new(bound: &Arc<BoundGraph>, call: &Call<'_>) -> Result<Self> {
        let group = &bound.compiled.backend.group;
        let moved = Traffic::default();
        let mut inputs = Vec::new();
        for (data, needed) in call.inputs.iter().zip(&bound.inputs) {
            inputs.push(match data.downcast::<ShardedTensor>() {
                Some(sharded) if Arc::ptr_eq(&sharded.group, group) && serves(sharded, needed) => data.clone(),
                Some(sharded) => {
                    let whole = sharded.gather()?;
                    moved.add(1, whole.bytes().len());
                    whole.into()
                }
                None if !group.is_multi_process() && needed.pieces.iter().all(|piece| piece.region.is_whole()) => {
                    data.clone()
                }
                None => data.to_host()?.into(),
            });
        }
        let keep = (0..bound.outputs.len()).map(|output| call.keeps(output)).collect();
        let started = if call.events.is_some() { Some(Instant::now()) } else { None };
        Ok(Self { bound: bound.clone(), inputs, keep, replaces: call.replaces.to_vec(), started, moved })
    }

    /// Runs all ranks, and gives the outputs with the rest of the result.
    pub(crate) fn run(self) -> Result<(Vec<Data>, CallResult)> {
        let bound = self.bound.clone();
        let group = &bound.compiled.backend.group;
        let mut all = CallResult {
            transfers: self.moved.transfers(),
            transfer_bytes: self.moved.bytes(),
            ..CallResult::default()
        };
        let call = Arc::new(self);
        for result in group.run(move |local, world| call.run_rank(local, world))? {
            all.add(result);
        }
        let mut outputs = Vec::new();
        for (Output { parts, is_kept, whole }, port) in std::mem::take(&mut all.outputs).into_iter().zip(&bound.outputs)
        {
            outputs.push(match whole {
                Some(whole) if !is_kept => whole.into(),
                None if !is_kept => assemble(&port.distribution, &parts)?.into(),
                whole => Data::Device(Arc::new(ShardedTensor {
                    group: group.clone(),
                    dtype: port.dtype,
                    shape: port.shape.clone(),
                    distribution: port.distribution.clone(),
                    parts,
                    whole,
                })),
            });
        }
        Ok((outputs, all))
    }

    fn run_rank(self: &Arc<Self>, local: usize, world: &Arc<Endpoint>) -> Result<CallResult> {
        let BoundGraph { compiled, tasks, .. } = &*self.bound;
        let group = &compiled.backend.group;
        let own_keep: Vec<u64> = self.keep.iter().map(|&keep| keep.into()).collect();
        let keeps =
            if group.is_multi_process() { agree(world, self.fingerprint(), &own_keep)? } else { vec![own_keep] };
        let is_kept: Vec<bool> =
            (0..self.keep.len()).map(|output| keeps.iter().any(|keep| keep[output] != 0)).collect();

        let mut result = CallResult::default();
        if compiled.plan.mesh.interleaves() && tasks[local].len() > 1 {
            let call = self.clone();
            let every_other = move |first: usize, world: &Arc<Endpoint>| {
                call.run_tasks(local, call.bound.tasks[local].iter().skip(first).step_by(2), world, &is_kept)
            };
            for half in group.interleave(world, every_other)? {
                result.add(half);
            }
        } else {
            result = self.run_tasks(local, tasks[local].iter(), world, &is_kept)?;
        }

        if group.is_multi_process() {
            self.deliver(world, &keeps, &mut result.outputs)?;
            if self.started.is_some() {
                let sent = Tensor::vector(vec![result.transfers as u64, result.transfer_bytes as u64]);
                let sums: Vec<u64> = world.all_reduce(&sent)?.to_vec()?;
                result.transfers = sums[0] as usize;
                result.transfer_bytes = sums[1] as usize;
            }
        }
        Ok(result)
    }

    /// Runs some of a rank's micro-batches, one after another.
    fn run_tasks<'a>(
        &self,
        local: usize,
        tasks: impl Iterator<Item = &'a Task>,
        world: &Arc<Endpoint>,
        is_kept: &[bool],
    ) -> Result<CallResult> {
        let mut result = CallResult::default();
        for (port, &is_kept) in self.bound.outputs.iter().zip(is_kept) {
            result.outputs.push(Output { parts: vec![None; port.distribution.pieces.len()], is_kept, whole: None });
        }
        let links = self.bound.compiled.links[local].clone();
        let connection = Arc::new(Connection { world: world.clone(), links, traffic: Traffic::default() });
        // A device works on one micro-batch while the host prepares the next.
        let mut earlier: Option<Box<dyn Plan>> = None;
        for task in tasks {
            let plan = self.submit(local, task, &connection, &mut result)?;
            earlier.replace(plan).map_or(Ok(()), |mut plan| plan.wait())?;
        }
        earlier.map_or(Ok(()), |mut plan| plan.wait())?;
        Ok(CallResult {
            transfers: connection.traffic.transfers(),
            transfer_bytes: connection.traffic.bytes(),
            ..result
        })
    }

    /// Starts one micro-batch, and adds its outputs to the `result`.
    fn submit(
        &self,
        local: usize,
        task: &Task,
        connection: &Arc<Connection>,
        result: &mut CallResult,
    ) -> Result<Box<dyn Plan>> {
        let BoundGraph { compiled, inputs: needed, outputs: ports, tasks, .. } = &*self.bound;
        let mut inputs = vec![token(connection, Vec::new())];
        // For each input of the call, its position here if this task may overwrite it.
        let mut donated = vec![None; self.inputs.len()];
        for &(input, piece) in &task.inputs {
            let wanted = &needed[input].pieces[piece];
            let (data, is_exclusive) = self.input(input, wanted, &connection.traffic)?;
            if is_exclusive && (tasks[local].len() == 1 || wanted.region.rows.is_some()) {
                donated[input] = Some(inputs.len());
            }
            inputs.push(data);
        }
        let mut keep = Vec::new();
        let mut replaces = Vec::new();
        for &(output, piece) in &task.outputs {
            keep.push(result.outputs[output].is_kept || !ports[output].distribution.is_original(piece));
            replaces.push(self.replaces.get(output).and_then(|&input| donated[input?]));
        }
        // The token.
        keep.push(true);

        let executable = compiled.executables[local].as_ref().expect("a rank with a task has a graph");
        let mut plan = executable.bind(&task.sizes)?;
        let mut events = Vec::new();
        let mut call = Call::new(&inputs);
        call.keep = &keep;
        call.replaces = &replaces;
        call.events = self.started.map(|_| &mut events);
        let offset = self.started.map(|started| started.elapsed()).unwrap_or_default();
        for (&(output, piece), data) in task.outputs.iter().zip(plan.submit(call)?) {
            result.outputs[output].parts[piece] = Some(data);
        }
        for mut partition in plan.splits() {
            partition.start += offset;
            partition.device = compiled.device_name(local, &partition.device);
            result.profile.push(partition);
        }
        Ok(plan)
    }

    /// A piece of an input, and whether it may be overwritten if the whole may.
    fn input(&self, input: usize, wanted: &Piece, traffic: &Traffic) -> Result<(Data, bool)> {
        let data = &self.inputs[input];
        let Some(ShardedTensor { distribution, parts, .. }) = data.downcast() else {
            return Ok(match data {
                Data::Host(whole) => (wanted.region.take(whole)?.into(), true),
                Data::Device(_) => (data.clone(), false),
            });
        };
        let own = distribution.position(wanted);
        let position = own.or_else(|| distribution.first_with(&wanted.region));
        let part = position.and_then(|position| parts[position].as_ref()).expect("the input serves these pieces");
        if own.is_none() {
            traffic.add(1, part.shape().elements() * part.dtype().bytes());
        }
        // Otherwise another rank may read this one's part.
        let is_exclusive = part.can_be_donated() && **distribution == self.bound.inputs[input];
        Ok((part.clone(), is_exclusive))
    }

    /// Sends each output to the processes that do not keep it.
    fn deliver(&self, world: &Endpoint, keeps: &[Vec<u64>], outputs: &mut [Output]) -> Result<()> {
        let ports = &self.bound.outputs;
        let receives = |rank: usize, output: usize| {
            let is_small = ports[output].shape.elements() * ports[output].dtype.bytes() <= MAX_SHARED_BYTES;
            keeps[rank][output] == 0 || (is_small && keeps.iter().any(|keep| keep[output] == 0))
        };
        for (position, output) in outputs.iter().enumerate() {
            let receivers = (0..world.size()).filter(|&rank| receives(rank, position));
            send_parts(world, &ports[position].distribution, &output.parts, receivers)?;
        }
        for (position, output) in outputs.iter_mut().enumerate() {
            if receives(world.rank(), position) {
                output.whole = Some(receive_whole(world, &ports[position].distribution)?);
            }
        }
        Ok(())
    }

    /// A hash of all that processes must agree on.
    fn fingerprint(&self) -> u64 {
        let content = |data: &Data| match data {
            Data::Host(tensor) => stable_hash(tensor.bytes()),
            Data::Device(_) => data.downcast().map_or(0, ShardedTensor::fingerprint),
        };
        let contents: Vec<u64> = self.inputs.iter().map(content).collect();
        stable_hash((self.bound.compiled.fingerprint, self.started.is_some(), &self.bound.sizes, contents))
    }
}

/// Whether the ranks find the pieces that they need among those of a tensor. In one process, they can read each other's.
fn serves(tensor: &ShardedTensor, needed: &Distribution) -> bool {
    let held = &tensor.distribution;
    if tensor.group.is_multi_process() {
        needed.pieces.iter().all(|piece| held.position(piece).is_some())
    } else {
        needed.pieces.iter().all(|piece| held.first_with(&piece.region).is_some())
    }
}

impl CallResult {
    fn add(&mut self, rank: Self) {
        self.profile.extend(rank.profile);
        self.transfers += rank.transfers;
        self.transfer_bytes += rank.transfer_bytes;
        if self.outputs.is_empty() {
            self.outputs = rank.outputs;
            return;
        }
        for (all, own) in self.outputs.iter_mut().zip(rank.outputs) {
            for (slot, part) in all.parts.iter_mut().zip(own.parts).filter(|(_, part)| part.is_some()) {
                *slot = part;
            }
        }
    }
}
