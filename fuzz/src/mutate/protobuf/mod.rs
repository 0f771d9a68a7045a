//! Changes to ONNX's messages: to attributes, sizes, types, values, operators, opsets and wiring.

mod tree;

use fastrand::Rng;

pub(crate) use self::tree::MessageKind;
use self::tree::{Field, Message};
use super::edges;

/// A field that ONNX does not use, in which a model of the corpus carries its input tensors.
pub const INPUTS: u64 = 999;

// The numbers of the fields that are treated specially.
const MODEL_GRAPH: u64 = 7;
const MODEL_OPSETS: u64 = 8;
const MODEL_FUNCTIONS: u64 = 25;
const GRAPH_NODES: u64 = 1;
const GRAPH_WEIGHTS: u64 = 5;
const GRAPH_INPUTS: u64 = 11;
const GRAPH_OUTPUTS: u64 = 12;
const NODE_INPUTS: u64 = 1;
const NODE_OUTPUTS: u64 = 2;
const NODE_ATTRIBUTES: u64 = 5;
const ATTRIBUTE_INTEGERS: [u64; 2] = [3, 8];
const PORT_NAME: u64 = 1;
const ELEMENT_TYPE: u64 = 1;
const DIM_VALUE: u64 = 1;
const DIM_LABEL: u64 = 2;
const TENSOR_DIMS: u64 = 1;
const TENSOR_TYPE: u64 = 2;
const TENSOR_NAME: u64 = 8;
const TENSOR_BYTES: u64 = 9;

/// Where sizes stand.
const SIZES: [(MessageKind, u64); 2] = [(MessageKind::Tensor, TENSOR_DIMS), (MessageKind::Dim, DIM_VALUE)];

/// The encoded tensors in a model's field [`INPUTS`].
pub(crate) fn inputs(model: &[u8]) -> Vec<Vec<u8>> {
    Message::decode(MessageKind::Model, model)
        .map_or(Vec::new(), |model| model.messages(INPUTS).map(Message::encode).collect())
}

pub(super) fn mutate(kind: MessageKind, file: &[u8], donor: &[u8], rng: &mut Rng) -> Option<Vec<u8>> {
    use MessageKind::*;
    let mut root = Message::decode(kind, file)?;
    let donor = Message::decode(kind, donor)?;
    match rng.u8(..if kind == Model { 26 } else { 14 }) {
        0..8 => {
            let often = [Attribute, Attribute, Attribute, Attribute, Node, Node, Node, Opset, Tensor, Shape, Dim];
            let seldom = [Model, Function, Graph, Sparse, Sequence, Port, Type, TensorType];
            let kinds = often.into_iter().chain(rng.choice(seldom)).filter(|&kind| !root.of_kind(kind).is_empty());
            let kind = rng.choice(kinds.collect::<Vec<_>>())?;
            change_one(&mut root, kind, rng, |message, rng| change_field(message, &donor, rng))
        }
        8..12 => change_one(&mut root, Tensor, rng, change_values),
        12 | 13 => change_one(&mut root, Tensor, rng, change_shape),
        14 => resize(&mut root, rng),
        15 => retype(&mut root, rng),
        16 => free_sizes(&mut root, rng),
        17 => make_constant(&mut root, rng),
        18 => change_one(&mut root, Node, rng, |node, rng| add_field(node, &donor, rng)),
        19..22 => change_one(&mut root, Node, rng, change_attributes),
        22 | 23 => zero_a_size(&mut root, rng),
        _ => append(&mut root, donor, rng),
    }?;
    Some(root.encode())
}

fn change_one(
    root: &mut Message,
    kind: MessageKind,
    rng: &mut Rng,
    change: impl Fn(&mut Message, &mut Rng) -> Option<()>,
) -> Option<()> {
    let mut position = rng.choice(0..root.of_kind(kind).len())? + 1;
    let mut changed = None;
    root.visit(&mut |message| {
        if message.kind == kind && position > 0 {
            position -= 1;
            if position == 0 {
                changed = change(message, rng);
            }
        }
    });
    changed
}

fn change_field(message: &mut Message, donor: &Message, rng: &mut Rng) -> Option<()> {
    let kind = message.kind;
    // An attribute's name and kind are changed seldom, since that nearly always makes it unknown.
    let is_value = |number: u64| kind != MessageKind::Attribute || ![1, 20].contains(&number);
    let at =
        (0..3).filter_map(|_| rng.choice(0..message.fields.len())).max_by_key(|&at| is_value(message.fields[at].0))?;
    let (number, field) = &mut message.fields[at];
    match (field, rng.u8(..10)) {
        (_, 0) => drop(message.fields.remove(at)),
        (_, 1) => message.fields.insert(at, message.fields[at].clone()),
        (Field::Integer(version), _) if kind == MessageKind::Opset => *version = rng.i64(0..28),
        (Field::Integer(value), _) => *value = edges::integer(*value, rng),
        (Field::Float(value), _) => *value = edges::float(rng) as f32,
        (Field::Bytes(name), 2) => name.clear(),
        (field, _) => {
            let wired =
                if (kind, *number) == (MessageKind::Node, NODE_INPUTS) && rng.bool() { NODE_OUTPUTS } else { *number };
            *field =
                rng.choice(donor.of_kind(kind).into_iter().flat_map(|own| own.all(wired)).collect::<Vec<_>>())?.clone();
        }
    }
    Some(())
}

/// Gives many integers of a node one value, since a huge padding, say, is valid only beside a huge stride or window.
fn change_attributes(node: &mut Message, rng: &mut Rng) -> Option<()> {
    let new = edges::large(rng);
    node.messages(NODE_ATTRIBUTES).next()?;
    node.visit(&mut |attribute| {
        let is_chosen = attribute.kind == MessageKind::Attribute && rng.bool();
        let is_whole = rng.bool();
        for (_, field) in attribute.fields.iter_mut().filter(|(number, _)| ATTRIBUTE_INTEGERS.contains(number)) {
            if is_chosen && (is_whole || rng.bool()) {
                *field = Field::Integer(new);
            }
        }
    });
    Some(())
}

/// Adds an input, an output or an attribute of one of the donor's nodes.
fn add_field(node: &mut Message, donor: &Message, rng: &mut Rng) -> Option<()> {
    let other = rng.choice(donor.of_kind(MessageKind::Node))?;
    let (number, mut field) = rng.choice(&other.fields)?.clone();
    if let (NODE_OUTPUTS, Field::Bytes(name)) = (number, &mut field) {
        name.push(rng.lowercase() as u8);
    }
    node.fields.push((number, field));
    Some(())
}

/// The bits of each element type, by its code.
const BITS: [usize; 27] = [8, 32, 8, 8, 16, 16, 32, 64, 8, 8, 16, 64, 32, 64, 64, 64, 16, 8, 8, 8, 8, 4, 4, 4, 8, 2, 2];

fn bits(tensor: &Message) -> Option<usize> {
    BITS.get(tensor.integers(TENSOR_TYPE).last()? as usize).copied()
}

fn change_values(tensor: &mut Message, rng: &mut Rng) -> Option<()> {
    let mut bytes = tensor.strings(TENSOR_BYTES).last()?.clone();
    let are_floats = tensor.integers(TENSOR_TYPE).any(|code| code == 1 || code == 11);
    edges::overwrite(&mut bytes, bits(tensor)?.div_ceil(8), are_floats, rng);
    tensor.set(TENSOR_BYTES, [Field::Bytes(bytes)]);
    Some(())
}

fn change_shape(tensor: &mut Message, rng: &mut Rng) -> Option<()> {
    let mut dims: Vec<_> = tensor.integers(TENSOR_DIMS).collect();
    match (rng.u8(..5), rng.choice(0..dims.len())) {
        (0, Some(axis)) => drop(dims.remove(axis)),
        (1, _) | (_, None) => dims.insert(rng.usize(..=dims.len()), rng.i64(0..3)),
        (_, Some(axis)) => dims[axis] = edges::integer(dims[axis], rng),
    }
    tensor.set(TENSOR_DIMS, dims.into_iter().map(Field::Integer));
    refill(tensor)
}

/// Gives a tensor as many bytes as its shape and type need, if those are few.
fn refill(tensor: &mut Message) -> Option<()> {
    let bits = tensor.integers(TENSOR_DIMS).fold(bits(tensor)?, |bits, size| bits.saturating_mul(size as usize));
    let old = tensor.strings(TENSOR_BYTES).last().filter(|old| !old.is_empty()).cloned().unwrap_or(vec![1]);
    if bits > 1 << 17 {
        return None;
    }
    let new = old.into_iter().cycle().take(bits.div_ceil(8)).collect();
    tensor.set(TENSOR_BYTES, [Field::Bytes(new)]);
    Some(())
}

/// Replaces a number in the tensors and in the declared types, all at once so that they may still agree.
fn replace_everywhere(model: &mut Message, places: [(MessageKind, u64); 2], old: i64, new: i64) {
    model.visit(&mut |message| {
        let kind = message.kind;
        for (number, field) in &mut message.fields {
            if places.contains(&(kind, *number)) && matches!(field, Field::Integer(value) if *value == old) {
                *field = Field::Integer(new);
            }
        }
        if kind == MessageKind::Tensor && message.all(TENSOR_BYTES).count() > 0 {
            refill(message);
        }
    });
}

fn any_integer(model: &Message, kind: MessageKind, number: u64, rng: &mut Rng) -> Option<i64> {
    rng.choice(model.of_kind(kind).into_iter().flat_map(|message| message.integers(number)).collect::<Vec<_>>())
}

fn resize(model: &mut Message, rng: &mut Rng) -> Option<()> {
    let old = any_integer(model, MessageKind::Tensor, TENSOR_DIMS, rng)?;
    replace_everywhere(model, SIZES, old, edges::integer(old, rng));
    Some(())
}

/// Makes one size zero, so that another can be huge.
fn zero_a_size(model: &mut Message, rng: &mut Rng) -> Option<()> {
    for new in [0, edges::large(rng)].into_iter().take(rng.usize(1..=2)) {
        let old = any_integer(model, MessageKind::Tensor, TENSOR_DIMS, rng)?;
        replace_everywhere(model, SIZES, old, new);
    }
    Some(())
}

fn retype(model: &mut Message, rng: &mut Rng) -> Option<()> {
    let old = any_integer(model, MessageKind::Tensor, TENSOR_TYPE, rng)?;
    let new = rng.i64(1..BITS.len() as i64);
    replace_everywhere(model, [(MessageKind::Tensor, TENSOR_TYPE), (MessageKind::TensorType, ELEMENT_TYPE)], old, new);
    Some(())
}

/// Makes one declared size a symbol wherever it stands, or all of them.
fn free_sizes(model: &mut Message, rng: &mut Rng) -> Option<()> {
    let chosen = any_integer(model, MessageKind::Dim, DIM_VALUE, rng)?;
    let only = if rng.bool() { Some(chosen) } else { None };
    model.visit(&mut |dim| {
        let size = dim.integers(DIM_VALUE).next().filter(|&size| only.is_none_or(|only| only == size));
        if let (MessageKind::Dim, Some(size)) = (dim.kind, size) {
            dim.fields = vec![(DIM_LABEL, Field::Bytes(format!("n{size}").into()))];
        }
    });
    Some(())
}

/// Makes an input a weight, so that what reads it is folded.
fn make_constant(model: &mut Message, rng: &mut Rng) -> Option<()> {
    let tensor = rng.choice(model.messages(INPUTS).collect::<Vec<_>>())?.clone();
    let name = tensor.strings(TENSOR_NAME).next()?.clone();
    let mut graph = model.messages(MODEL_GRAPH).next()?.clone();
    let others = graph.messages(GRAPH_INPUTS).filter(|port| port.strings(PORT_NAME).all(|own| *own != name));
    graph.set(GRAPH_INPUTS, others.cloned().map(Field::Message).collect::<Vec<_>>());
    graph.fields.push((GRAPH_WEIGHTS, Field::Message(tensor)));
    model.set(MODEL_GRAPH, [Field::Message(graph)]);
    Some(())
}

/// Appends the donor's graph, with one of its inputs connected to an output of the model.
fn append(model: &mut Message, mut donor: Message, rng: &mut Rng) -> Option<()> {
    let mut graph = model.messages(MODEL_GRAPH).next()?.clone();
    let name = |graph: &Message, ports: u64, rng: &mut Rng| {
        rng.choice(graph.messages(ports).flat_map(|port| port.strings(PORT_NAME)).collect::<Vec<_>>()).cloned()
    };
    let output = name(&graph, GRAPH_OUTPUTS, rng)?;
    let input = name(donor.messages(MODEL_GRAPH).next()?, GRAPH_INPUTS, rng)?;
    let suffix = [rng.alphanumeric() as u8];
    donor.visit(&mut |message| {
        let numbers: &[u64] = match message.kind {
            MessageKind::Node => &[NODE_INPUTS, NODE_OUTPUTS],
            MessageKind::Function => &[4, 5],
            MessageKind::Port => &[PORT_NAME],
            MessageKind::Tensor => &[TENSOR_NAME],
            _ => &[],
        };
        for (_, field) in message.fields.iter_mut().filter(|(number, _)| numbers.contains(number)) {
            match field {
                Field::Bytes(name) if *name == input => name.clone_from(&output),
                Field::Bytes(name) if !name.is_empty() => name.extend(suffix),
                _ => {}
            }
        }
    });
    let is_joint =
        |field: &Field| matches!(field, Field::Message(port) if port.strings(PORT_NAME).any(|own| *own == output));
    graph.fields.retain(|(number, field)| *number != GRAPH_OUTPUTS || !is_joint(field));
    let is_taken = |(number, field): &&(u64, Field)| {
        [GRAPH_NODES, GRAPH_WEIGHTS, GRAPH_OUTPUTS].contains(number) || *number == GRAPH_INPUTS && !is_joint(field)
    };
    graph.fields.extend(donor.messages(MODEL_GRAPH).next()?.fields.iter().filter(is_taken).cloned());
    model.set(MODEL_GRAPH, [Field::Message(graph)]);
    let domains =
        |model: &Message| model.messages(MODEL_OPSETS).flat_map(|set| set.strings(1)).cloned().collect::<Vec<_>>();
    let known = domains(model);
    let is_new = |(number, field): &(u64, Field)| match field {
        Field::Message(set) if *number == MODEL_OPSETS => set.strings(1).any(|domain| !known.contains(domain)),
        _ => [INPUTS, MODEL_FUNCTIONS].contains(number),
    };
    model.fields.extend(donor.fields.into_iter().filter(is_new));
    Some(())
}
