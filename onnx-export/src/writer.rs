//! Adding nodes to an ONNX graph, and the walk over a ferrule graph that does so.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, HashSet};

use ferrule_graph::{DType, Error, Graph, Node, Op, Result, Scalar, Size, Tensor, Value, View, WeightFormat};

use crate::proto::{self, Attribute};
use crate::types::{self, carrier};

/// The name of an ONNX value.
pub(crate) type Name = String;

/// A larger constant keeps its own type in the file, and is cast to its carrier by a node.
const MAX_CONVERTED_ELEMENTS: usize = 256;

/// What all graphs of a model share.
#[derive(Default)]
pub(crate) struct Shared {
    /// The names of the model's inputs and outputs.
    pub(crate) reserved: HashSet<String>,
    names: Cell<usize>,
    /// They all belong to the main graph, so that bodies and variants share weights.
    pub(crate) initializers: RefCell<HashMap<Tensor, (usize, Name)>>,
    /// The least opset that has every type so far.
    pub(crate) opset: Cell<i64>,
    pub(crate) uses_microsoft: Cell<bool>,
}

/// One ONNX graph, while it is written. Each value has the [carrier] of its type.
pub(crate) struct Writer<'a> {
    pub(crate) shared: &'a Shared,
    nodes: RefCell<Vec<proto::Node>>,
    /// What the next nodes are named after.
    pub(crate) origin: RefCell<String>,
    /// The state of the ferrule graph that is being written here.
    pub(crate) frame: RefCell<Frame>,
}

#[derive(Clone, Default)]
pub(crate) struct Frame {
    /// The ONNX values of each node: one, or the results of a branch or a loop.
    values: HashMap<Value, Vec<Name>>,
    /// Each size that has been computed, as an `I64` vector of one element.
    pub(crate) sizes: HashMap<Size, Name>,
}

impl<'a> Writer<'a> {
    pub(crate) fn new(shared: &'a Shared) -> Self {
        Self { shared, nodes: RefCell::default(), origin: RefCell::default(), frame: RefCell::default() }
    }

    pub(crate) fn finish(self, inputs: Vec<proto::ValueInfo>, outputs: Vec<proto::ValueInfo>) -> proto::Graph {
        proto::Graph {
            name: self.fresh("graph"),
            nodes: self.nodes.into_inner(),
            initializers: Vec::new(),
            inputs,
            outputs,
        }
    }

    pub(crate) fn fresh(&self, stem: &str) -> Name {
        loop {
            let name = format!("{stem}_{}", self.shared.names.replace(self.shared.names.get() + 1));
            if !self.shared.reserved.contains(&name) {
                return name;
            }
        }
    }

    /// Adds a node with these outputs. An operator of another domain has that before a dot.
    pub(crate) fn push(&self, operator: &str, inputs: &[&str], attributes: Vec<Attribute>, outputs: &[Name]) {
        let (domain, operator) = operator.rsplit_once('.').unwrap_or(("", operator));
        self.nodes.borrow_mut().push(proto::Node {
            inputs: inputs.iter().map(|&input| input.into()).collect(),
            outputs: outputs.into(),
            name: self.fresh(&format!("{}/{operator}", self.origin.borrow())),
            operator: operator.into(),
            attributes,
            domain: domain.into(),
        });
    }

    pub(crate) fn op_with(&self, operator: &str, inputs: &[&str], attributes: Vec<Attribute>) -> Name {
        let output = [self.fresh("value")];
        self.push(operator, inputs, attributes, &output);
        let [output] = output;
        output
    }

    pub(crate) fn op(&self, operator: &str, inputs: &[&str]) -> Name {
        self.op_with(operator, inputs, Vec::new())
    }

    /// An initialiser of exactly this tensor.
    pub(crate) fn initializer(&self, tensor: Tensor) -> Name {
        self.type_code(tensor.dtype());
        let initializers = &mut *self.shared.initializers.borrow_mut();
        let position = initializers.len();
        initializers.entry(tensor).or_insert_with(|| (position, self.fresh("constant"))).1.clone()
    }

    pub(crate) fn constant(&self, tensor: &Tensor) -> Result<Name> {
        let dtype = tensor.dtype();
        if tensor.len() <= MAX_CONVERTED_ELEMENTS || types::first_opset(dtype) > types::BASE_OPSET {
            return Ok(self.initializer(tensor.cast(carrier(dtype))?));
        }
        Ok(self.retype(&self.initializer(tensor.clone()), dtype, carrier(dtype)))
    }

    /// A constant with no axes.
    pub(crate) fn number(&self, dtype: DType, value: impl Into<Scalar>) -> Result<Name> {
        let value = value.into();
        self.constant(&Tensor::from_fn(dtype, [0; 0], |_| value)?)
    }

    pub(crate) fn integers(&self, values: impl IntoIterator<Item = i64>) -> Name {
        self.initializer(Tensor::vector(values.into_iter().collect()))
    }

    /// The value of `node`. Constants and broadcasts are written only when they are needed.
    pub(crate) fn value(&self, node: Node<'_>) -> Result<Name> {
        if let Some(known) = self.frame.borrow().values.get(&node.value()) {
            return Ok(known[0].clone());
        }
        let name = self.write_node(node)?;
        self.frame.borrow_mut().values.insert(node.value(), vec![name.clone()]);
        Ok(name)
    }

    pub(crate) fn input(&self, node: Node<'_>, position: usize) -> Result<Name> {
        self.value(node.input(position))
    }

    pub(crate) fn inputs(&self, node: Node<'_>) -> Result<Vec<Name>> {
        node.inputs().map(|input| self.value(input)).collect()
    }

    /// Starts a new frame, in which the inputs of `graph` are `arguments` and give its symbols.
    pub(crate) fn enter(&self, graph: &Graph, arguments: &[Name]) {
        self.frame.take();
        for (position, ((_, node), argument)) in graph.inputs().zip(arguments).enumerate() {
            self.frame.borrow_mut().values.insert(node.value(), vec![argument.clone()]);
            self.bind_symbols(graph.declared_shape(position), argument);
        }
    }

    /// Writes the nodes of the graph that has been [entered](Self::enter), and gives its outputs.
    pub(crate) fn write_graph(&self, graph: &Graph) -> Result<Vec<Name>> {
        for node in graph.nodes() {
            self.write(node)?;
        }
        graph.outputs().map(|(_, node)| self.value(node)).collect()
    }

    pub(crate) fn write(&self, node: Node<'_>) -> Result<()> {
        ferrule_graph::tensor_core::limits::check()?;
        let origin = &node.origins()[0];
        self.origin.replace(origin.name().into());
        let values = match node.op() {
            Op::Input | Op::Constant(_) | Op::View(View::Broadcast) => return Ok(()),
            Op::Control(control) => self.control(node, control),
            _ => self.write_node(node).map(|name| vec![name]),
        };
        let values = values.map_err(|error| error.at(origin))?;
        self.frame.borrow_mut().values.insert(node.value(), values);
        Ok(())
    }

    fn write_node(&self, node: Node<'_>) -> Result<Name> {
        match node.op() {
            Op::Constant(tensor) => self.constant(tensor),
            Op::Map(program) => self.map(node, program),
            Op::View(view) => self.view(node, view),
            Op::Pad { before, value } => {
                let inner = node.input(0).shape();
                let after =
                    node.shape().iter().zip(inner).zip(before).map(|((all, inner), before)| all - inner - before);
                let padding: Vec<Size> = before.iter().cloned().chain(after).collect();
                self.pad(&self.input(node, 0)?, &padding, node.dtype(), *value)
            }
            Op::Concat { axis } => Ok(self.concat(&self.inputs(node)?, *axis)),
            Op::Gather { axis } => {
                let axis = vec![Attribute::of_int("axis", *axis as i64)];
                Ok(self.op_with("Gather", &[&self.input(node, 0)?, &self.input(node, 1)?], axis))
            }
            Op::Scatter { axis, combine } => self.scatter(node, *axis, *combine),
            Op::Reduce { op, axes } => self.reduce(node, *op, axes),
            Op::Scan(op) => self.scan(node, *op),
            Op::Sort { descending } => self.sort(node, *descending),
            Op::MatMul => self.matmul(node),
            Op::Conv { windows, groups } => self.conv(node, windows, *groups),
            Op::Pool { op, windows } => self.pool(node, *op, windows),
            Op::Softmax => Ok(self.op("Softmax", &[&self.input(node, 0)?])),
            Op::Norm { epsilon, .. } => self.layer_norm(node, epsilon.to_f64()),
            &Op::QuantizedMatMul { format: WeightFormat::Planar { bits, block }, may_round, .. } => {
                self.quantized_matmul(node, bits, block, may_round)
            }
            Op::BindDim(symbol) => {
                let size = self.unsqueeze(&self.input(node, 0)?, [0]);
                self.frame.borrow_mut().sizes.insert(symbol.clone(), size.clone());
                Ok(size)
            }
            Op::TupleElement { index, shape } => {
                let result = self.frame.borrow().values[&node.input(0).value()][*index].clone();
                self.bind_symbols(shape, &result);
                // After no pass, a stacked result lacks the sizes of its items.
                let is_stacked = matches!(node.input(0).op(), Op::Control(control) if control.carried().is_some_and(|carried| *index >= carried));
                if is_stacked { self.reshape(&result, shape) } else { Ok(result) }
            }
            op => Err(Error::Unsupported(format!("{} cannot be written as ONNX", op.name()))),
        }
    }
}
