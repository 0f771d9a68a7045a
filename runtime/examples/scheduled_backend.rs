//! A backend that is built on [`Schedule`], as the built-in ones are. It has two kernels, an element-wise map and a
//! matmul with an epilogue, and the compiler gives it the rest:
//!
//! - **Fusion.** A chain of maps is one kernel, and a bias or an activation runs in the matmul before it.
//! - **Layouts.** Views are strides, and a concatenation is written in place, so neither needs a kernel.
//! - **A memory plan.** All intermediate values share one arena, which is allocated once for a shape.
//!
//! The kernels are plain loops. A real backend would generate code for each `Program`.
//!
//!     cargo run -p ferrule-runtime --features suite --example scheduled_backend
//!     cargo test -p ferrule-runtime --features suite --example scheduled_backend

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use ferrule_runtime::graph::{self, Bindings, Builder, DType, Graph, Instr, Node, Op, Program, Scalar, Tensor, shape};
use ferrule_runtime::schedule::{Kernel, MemoryPlan, Operand, Schedule, Storage};
use ferrule_runtime::tensor_core::limits::{self, Charge};
use ferrule_runtime::tensor_core::{HostBuffer, Layout};
use ferrule_runtime::{
    Backend, Call, Data, DeviceInfo, DeviceKind, Event, EventKind, Executable, KernelInfo, Options, Plan, PlanStats,
    Reference, Result, Session,
};

const F32_BYTES: usize = size_of::<f32>();

struct Fusing;

impl Backend for Fusing {
    fn device(&self) -> DeviceInfo {
        DeviceInfo::new("fusing", "an example of a scheduled backend", DeviceKind::Cpu)
    }

    fn supports(&self, node: Node<'_>) -> bool {
        let has_kernel = match node.op() {
            Op::Map(program) => program.instrs().all(|(instr, _)| is_arithmetic(instr)),
            // The schedule turns these into strides, or else into maps that copy.
            Op::View(_) | Op::Pad { .. } | Op::Concat { .. } => true,
            Op::MatMul => true,
            _ => false,
        };
        has_kernel && node.dtypes().all(|dtype| dtype == DType::F32)
    }

    fn compile(&self, graph: &Graph, options: &Options) -> Result<Box<dyn Executable>> {
        let takes_epilogue = |node: Node<'_>| *node.op() == Op::MatMul;
        let schedule = Schedule::new(graph, options.fuse, takes_epilogue)?;
        // A weight may be derived from several constants, so it is worked out once. This is the place to pack it.
        let weights = schedule.buffers.iter().map(|buffer| buffer.weight()).collect::<graph::Result<_>>()?;
        Ok(Box::new(FusingExecutable { schedule: Arc::new(schedule), weights }))
    }
}

fn is_arithmetic(instr: &Instr) -> bool {
    matches!(instr, Instr::Operand(_) | Instr::Const(_) | Instr::Unary(..) | Instr::Binary(..))
}

struct FusingExecutable {
    schedule: Arc<Schedule>,
    /// The contents of each buffer that is a weight.
    weights: Vec<Option<Tensor>>,
}

impl Executable for FusingExecutable {
    fn kernels(&self) -> Vec<KernelInfo> {
        self.schedule.kernels.iter().map(|kernel| kernel.info.clone()).collect()
    }

    /// Lays the device's memory out for these sizes: the arena, and then each input, output and weight.
    fn bind(&self, sizes: &Bindings) -> Result<Box<dyn Plan>> {
        let memory_plan = MemoryPlan::new(&self.schedule, sizes, F32_BYTES)?;
        let mut end = memory_plan.arena_bytes();
        let mut ranges = Vec::new();
        for (index, buffer) in self.schedule.buffers.iter().enumerate() {
            if let Storage::Scratch = buffer.storage {
                ranges.push(memory_plan.range(index));
            } else {
                let start = end;
                end += sizes.size(&buffer.len)? * buffer.dtype.bytes();
                ranges.push(start..end);
            }
        }

        // The charge counts this memory against the caller's budget until the plan is dropped.
        let (mut memory, charge) = limits::reserve(end)?;
        memory.resize(end, 0);
        let mut weight_bytes = 0;
        for (weight, range) in self.weights.iter().zip(&ranges) {
            if let Some(weight) = weight {
                memory[range.clone()].copy_from_slice(weight.bytes());
                weight_bytes += weight.bytes().len();
            }
        }
        Ok(Box::new(FusingPlan {
            schedule: self.schedule.clone(),
            sizes: sizes.clone(),
            memory,
            ranges,
            stats: PlanStats::new(weight_bytes, memory_plan.arena_bytes(), None),
            _charge: charge,
        }))
    }
}

struct FusingPlan {
    schedule: Arc<Schedule>,
    sizes: Bindings,
    memory: Vec<u8>,
    /// Where each buffer lies in `memory`.
    ranges: Vec<Range<usize>>,
    stats: PlanStats,
    _charge: Charge,
}

impl Plan for FusingPlan {
    fn run(&mut self, mut call: Call<'_>) -> Result<Vec<Data>> {
        let started = Instant::now();
        let schedule = self.schedule.clone();
        for (buffer, range) in schedule.buffers.iter().zip(&self.ranges) {
            if let Storage::Input(position) = buffer.storage {
                let input = call.inputs[position].to_host()?;
                self.memory[range.clone()].copy_from_slice(input.bytes());
            }
        }

        for kernel in &schedule.kernels {
            limits::check()?;
            let start = started.elapsed();
            if let Some(prologue) = &kernel.prologue {
                self.launch(prologue)?;
            }
            self.launch(kernel)?;
            if let Some(events) = &mut call.events {
                let kind = EventKind::Kernel(kernel.info.clone());
                events.push(Event::new(kind, start, started.elapsed() - start, kernel.cost(&self.sizes)?));
            }
        }

        let mut outputs = vec![None; schedule.outputs.len()];
        for (buffer, range) in schedule.buffers.iter().zip(&self.ranges) {
            if let Storage::Output(position) = buffer.storage {
                let shape = self.sizes.shape(&schedule.outputs[position].1)?;
                let bytes = HostBuffer::copy_of(&self.memory[range.clone()])?;
                outputs[position] = Some(Data::Host(Tensor::from_buffer(buffer.dtype, shape, bytes)?));
            }
        }
        Ok(outputs.into_iter().flatten().collect())
    }

    fn stats(&self) -> PlanStats {
        self.stats
    }
}

/// An operand with its sizes bound.
struct StridedView {
    /// Where its buffer starts in the plan's memory.
    start: usize,
    element_bytes: usize,
    layout: Layout,
}

impl StridedView {
    /// Where element number `index` lies, counting in row-major order.
    fn element(&self, index: usize) -> Range<usize> {
        let start = self.start + self.layout.position(index) * self.element_bytes;
        start..start + self.element_bytes
    }
}

impl FusingPlan {
    /// Runs a kernel, element by element: its matmul if it has one, and then its program.
    fn launch(&mut self, kernel: &Kernel) -> Result<()> {
        let inputs = self.views(&kernel.inputs)?;
        let operands = self.views(&kernel.operands)?;
        let outputs = self.views(&kernel.outputs)?;
        let is_copy = kernel.is_copy();
        for index in 0..self.sizes.shape(&kernel.shape)?.elements() {
            // Only a copy can be of a type that `supports` has not agreed to.
            if is_copy {
                self.memory.copy_within(operands[0].element(index), outputs[0].element(index).start);
                continue;
            }
            let produced = match kernel.op {
                Some(Op::MatMul) => self.dot(&inputs[0], &inputs[1], index),
                _ => 0.0,
            };
            let loaded: Vec<f32> = operands.iter().map(|operand| self.load(operand, index)).collect();
            let registers = evaluate(&kernel.program, produced, &loaded);
            for (output, register) in outputs.iter().zip(kernel.program.outputs()) {
                self.memory[output.element(index)].copy_from_slice(&registers[register.index()].to_ne_bytes());
            }
        }
        Ok(())
    }

    fn views(&self, operands: &[Operand]) -> Result<Vec<StridedView>> {
        let mut views = Vec::new();
        for operand in operands {
            views.push(StridedView {
                start: self.ranges[operand.buffer].start,
                element_bytes: operand.dtype.bytes(),
                layout: operand.bind(&self.sizes)?,
            });
        }
        Ok(views)
    }

    fn load(&self, view: &StridedView, index: usize) -> f32 {
        f32::from_ne_bytes(self.memory[view.element(index)].try_into().expect("an `f32` has four bytes"))
    }

    /// Element number `index` of `[…, m, k] × […, k, n]`.
    fn dot(&self, left: &StridedView, right: &StridedView, index: usize) -> f32 {
        let rank = left.layout.shape().rank();
        let m = left.layout.shape()[rank - 2];
        let k = left.layout.shape()[rank - 1];
        let n = right.layout.shape()[rank - 1];
        let matrix = index / (m * n);
        let row = index / n;
        let column = index % n;
        let mut sum = 0.0;
        for i in 0..k {
            let a = self.load(left, row * k + i);
            let b = self.load(right, (matrix * k + i) * n + column);
            sum += f64::from(a) * f64::from(b);
        }
        sum as f32
    }
}

/// The value of each of a program's instructions, for one element.
fn evaluate(program: &Program, produced: f32, operands: &[f32]) -> Vec<f32> {
    let mut registers: Vec<f32> = Vec::new();
    for (instr, _) in program.instrs() {
        let value = match *instr {
            Instr::Produced => Scalar::from(produced),
            Instr::Operand(position) => Scalar::from(operands[position]),
            Instr::Const(value) => value,
            Instr::Unary(op, a) => op.apply(registers[a.index()].into()),
            Instr::Binary(op, a, b) => op.apply(registers[a.index()].into(), registers[b.index()].into()),
            _ => unreachable!("`supports` declines {instr:?}"),
        };
        registers.push(value.to_f64() as f32);
    }
    registers
}

/// Six layers of a matmul, a bias and a ReLU: eighteen nodes.
fn perceptron() -> Result<Session> {
    let g = Builder::new();
    let mut x = g.input("x", DType::F32, shape![g.symbol("batch"), 8])?;
    for layer in 0..6 {
        let weights = g.constant(Tensor::from_fn(DType::F32, [8, 8], |i| ((i * i + layer) as f64).sin())?);
        let bias = g.constant(Tensor::from_fn(DType::F32, [8], |i| (i + layer) as f64 / 10.0)?);
        x = (x.matmul(weights)? + bias)?.relu()?;
    }
    g.output("y", x)?;
    Session::new(g.finish(), [Arc::new(Fusing) as Arc<dyn Backend>, Arc::new(Reference)], Options::default())
}

fn main() -> Result<()> {
    let session = perceptron()?;
    let (outputs, profile) = session.profile([("x", Tensor::zeros(DType::F32, [4, 8])?)])?;
    for partition in &profile.splits {
        for event in &partition.events {
            if let EventKind::Kernel(kernel) = &event.kind {
                println!("{}: {}, {} FLOPs", partition.device, kernel.name, event.flops);
            }
        }
        println!("intermediate values take {} bytes", partition.stats.scratch_bytes);
    }
    println!("{}", outputs["y"]);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    ferrule_runtime::backend_suite!(ferrule_runtime::suite::Suite::new(Arc::new(Fusing)));

    #[test]
    fn each_layer_is_one_kernel_and_two_buffers_serve_all() -> Result<()> {
        let session = perceptron()?;
        let (_, profile) = session.profile([("x", Tensor::zeros(DType::F32, [4, 8])?)])?;
        let [partition] = &profile.splits[..] else { panic!("some work fell back") };
        assert_eq!(partition.events.len(), 6);
        assert_eq!(partition.stats.scratch_bytes, 2 * 4 * 8 * F32_BYTES);
        Ok(())
    }
}
