//! A backend as another crate would write it, against `ferrule-runtime` alone. It claims `f32` matmuls,
//! softmaxes and views, and the session gives the rest to the next backend. Its tests are the suite for all backends.
//!
//!     cargo run -p ferrule-runtime --features suite --example third_party_backend
//!     cargo test -p ferrule-runtime --features suite --example third_party_backend

use std::sync::Arc;
use std::time::Instant;

use ferrule_runtime::graph::{self, Bindings, Builder, DType, Graph, Node, Op, Shape, Tensor, View, shape};
use ferrule_runtime::tensor_core::Layout;
use ferrule_runtime::{
    Backend, Call, Data, DeviceInfo, DeviceKind, Error, Event, EventKind, Executable, KernelInfo, Options, Plan,
    Reference, Result, Session,
};

struct Accelerator;

impl Backend for Accelerator {
    fn device(&self) -> DeviceInfo {
        DeviceInfo::new("accelerator", "an example of a device", DeviceKind::Cpu)
    }

    /// The runtime also offers what it can bring into this form, such as half-precision matmuls.
    fn supports(&self, node: Node<'_>) -> bool {
        matches!(node.op(), Op::MatMul | Op::Softmax | Op::View(_)) && node.dtypes().all(|dtype| dtype == DType::F32)
    }

    /// Once for each part of a model. A real device would pack and upload the constants here.
    fn compile(&self, graph: &Graph, _: &Options) -> Result<Box<dyn Executable>> {
        Ok(Box::new(Compiled(Arc::new(graph.clone()))))
    }
}

struct Compiled(Arc<Graph>);

impl Executable for Compiled {
    fn kernels(&self) -> Vec<KernelInfo> {
        self.0.nodes().filter_map(kernel).collect()
    }

    /// Once for each set of input sizes.
    fn bind(&self, sizes: &Bindings) -> Result<Box<dyn Plan>> {
        let shapes = self.0.nodes().map(|node| sizes.shape(node.shape())).collect::<graph::Result<_>>()?;
        Ok(Box::new(Bound { graph: self.0.clone(), sizes: sizes.clone(), shapes }))
    }
}

fn kernel(node: Node<'_>) -> Option<KernelInfo> {
    let is_work = !matches!(node.op(), Op::Input | Op::Constant(_));
    is_work.then(|| KernelInfo::new(node.op().name(), node.origins().into()))
}

struct Bound {
    graph: Arc<Graph>,
    sizes: Bindings,
    /// That of each node.
    shapes: Vec<Shape>,
}

impl Plan for Bound {
    fn run(&mut self, mut call: Call<'_>) -> Result<Vec<Data>> {
        let started = Instant::now();
        let mut values = Vec::<Tensor>::new();
        for (node, shape) in self.graph.nodes().zip(&self.shapes) {
            ferrule_runtime::tensor_core::limits::check()?;
            let start = started.elapsed();
            let operand = |position| &values[node.input(position).index()];
            let value = match (node.op(), self.graph.inputs().position(|(_, input)| input.index() == node.index())) {
                (_, Some(position)) => call.inputs[position].to_host()?,
                (Op::Constant(tensor), _) => tensor.clone(),
                _ if shape.elements() == 0 => Tensor::zeros(DType::F32, shape)?,
                (Op::MatMul, _) => matmul(operand(0), operand(1), shape)?,
                (Op::Softmax, _) => softmax(operand(0))?,
                (Op::View(how), _) => view(operand(0), how, shape, &self.sizes)?,
                _ => return Err(Error::Unsupported(format!("the accelerator has no kernel for {node}"))),
            };
            values.push(value);
            if let Some(events) = &mut call.events {
                let timed = |info| Event::new(EventKind::Kernel(info), start, started.elapsed() - start, (0, 0));
                events.extend(kernel(node).map(timed));
            }
        }
        Ok(self.graph.outputs().map(|(_, node)| values[node.index()].clone().into()).collect())
    }
}

/// `[…, m, k] × […, k, n]`. The graph has already given both operands the same leading axes.
fn matmul(left: &Tensor, right: &Tensor, shape: &Shape) -> Result<Tensor> {
    let rank = shape.rank();
    let m = shape[rank - 2];
    let k = left.shape()[rank - 1];
    let n = shape[rank - 1];
    let left = left.values::<f32>()?;
    let right = right.values::<f32>()?;
    Ok(Tensor::from_fn(DType::F32, shape, |index| {
        let matrix = index / (m * n);
        let row = index / n;
        let column = index % n;
        (0..k).map(|i| f64::from(left[row * k + i]) * f64::from(right[(matrix * k + i) * n + column])).sum::<f64>()
    })?)
}

/// Along the last axis.
fn softmax(input: &Tensor) -> Result<Tensor> {
    let shape = input.shape();
    let mut values = input.to_vec::<f32>()?;
    for row in values.chunks_mut(shape[shape.rank() - 1]) {
        let greatest = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let weight = |value: f32| (f64::from(value) - f64::from(greatest)).exp();
        let total: f64 = row.iter().copied().map(weight).sum();
        for value in row.iter_mut() {
            *value = (weight(*value) / total) as f32;
        }
    }
    Ok(Tensor::new(shape, values)?)
}

/// By a copy. A schedule turns views into strides instead: see `scheduled_backend.rs`.
fn view(input: &Tensor, how: &View, shape: &Shape, sizes: &Bindings) -> Result<Tensor> {
    let dense = Layout::dense(input.shape());
    Ok(input.select(&match how {
        View::Reshape => Layout::dense(shape),
        View::Broadcast => dense.broadcast(shape),
        View::Permute(order) => dense.permute(order),
        View::Slice { axis, start, step } => dense.slice(*axis, sizes.size(start)?, shape[*axis], *step as isize),
        _ => return Err(Error::Unsupported(format!("the accelerator lacks the view {how:?}"))),
    })?)
}

/// A small classifier, of which the accelerator lacks the activation.
fn classifier() -> Result<Session> {
    let g = Builder::new();
    let weights = |rows: usize, columns: usize| Tensor::from_fn(DType::F32, [rows, columns], |i| (i as f64).sin());
    let x = g.input("x", DType::F32, shape![g.symbol("batch"), 4])?;
    let hidden = x.matmul(g.constant(weights(4, 8)?))?.tanh()?;
    g.output("classes", hidden.matmul(g.constant(weights(8, 3)?))?.softmax(-1)?)?;
    // `ferrule_backend_cpu::Cpu` is the usual last resort.
    Session::new(g.finish(), [Arc::new(Accelerator) as Arc<dyn Backend>, Arc::new(Reference)], Options::default())
}

/// A line for each part of the model: its device, and its kernels.
fn parts(session: &Session) -> Vec<String> {
    let splits = session.report().unwrap_or_default().splits;
    let names = |kernels: Vec<KernelInfo>| kernels.into_iter().map(|kernel| kernel.name).collect::<Vec<_>>().join(", ");
    splits.into_iter().map(|split| format!("{}: {}", split.device.id, names(split.kernels))).collect()
}

fn main() -> Result<()> {
    let session = classifier()?;
    println!("{}", parts(&session).join("\n"));
    println!("{}", session.run([("x", Tensor::new([1, 4], vec![1.0f32, 2.0, 3.0, 4.0])?)])?["classes"]);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    ferrule_runtime::backend_suite!(ferrule_runtime::suite::Suite::new(Arc::new(Accelerator)));

    #[test]
    fn it_gets_what_it_claims() {
        let expected = ["accelerator: MatMul", "reference: Tanh", "accelerator: MatMul, Softmax"];
        assert_eq!(parts(&classifier().unwrap()), expected);
    }
}
