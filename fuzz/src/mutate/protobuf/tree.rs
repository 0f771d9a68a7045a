//! ONNX's protobuf messages as trees of numbered fields.

use prost::encoding::{decode_varint, encode_varint};

use super::INPUTS;

/// The messages that have others inside them, or that are changed in ways of their own.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum MessageKind {
    Model,
    Opset,
    Function,
    Graph,
    Node,
    Attribute,
    Tensor,
    Sparse,
    Sequence,
    Port,
    Type,
    Container,
    TensorType,
    Shape,
    Dim,
}

impl MessageKind {
    /// The kind of the message in this field, by the numbers of `onnx.proto`.
    fn inside(self, number: u64) -> Option<Self> {
        use MessageKind::*;
        Some(match (self, number) {
            (Model, 7) | (Attribute, 6) => Graph,
            (Model, 8) | (Function, 9) => Opset,
            (Model, 25) => Function,
            (Graph, 1) | (Function, 7) => Node,
            (Node, 5) | (Function, 11) => Attribute,
            (Model, INPUTS) | (Graph | Attribute, 5) | (Sparse, 1 | 2) | (Sequence, 3) => Tensor,
            (Graph, 15) | (Attribute, 22) => Sparse,
            (Sequence, 5) => Sequence,
            (Graph, 11 | 12) => Port,
            (Port, 2) | (Container, 1) => Type,
            (Type, 4 | 9) => Container,
            (Type, 1) => TensorType,
            (TensorType, 2) => Shape,
            (Shape, 1) => Dim,
            _ => return None,
        })
    }
}

#[derive(Clone)]
pub(super) struct Message {
    pub(super) kind: MessageKind,
    pub(super) fields: Vec<(u64, Field)>,
}

#[derive(Clone)]
pub(super) enum Field {
    Integer(i64),
    Float(f32),
    Double(f64),
    Bytes(Vec<u8>),
    Message(Message),
}

/// Beyond what the importer takes, and within the stack.
const MAX_DEPTH: usize = 120;

impl Message {
    pub(super) fn decode(kind: MessageKind, bytes: &[u8]) -> Option<Self> {
        Self::decode_at(kind, bytes, 0)
    }

    fn decode_at(kind: MessageKind, mut bytes: &[u8], depth: usize) -> Option<Self> {
        let mut fields = Vec::new();
        while !bytes.is_empty() {
            let key = decode_varint(&mut bytes).ok()?;
            let field = match key & 7 {
                0 => Field::Integer(decode_varint(&mut bytes).ok()? as i64),
                1 => Field::Double(f64::from_le_bytes(bytes.split_off(..8)?.try_into().ok()?)),
                5 => Field::Float(f32::from_le_bytes(bytes.split_off(..4)?.try_into().ok()?)),
                2 => {
                    let length = decode_varint(&mut bytes).ok()? as usize;
                    let content = bytes.split_off(..length)?;
                    match kind.inside(key >> 3) {
                        Some(inner) if depth < MAX_DEPTH => Field::Message(Self::decode_at(inner, content, depth + 1)?),
                        _ => Field::Bytes(content.into()),
                    }
                }
                _ => return None,
            };
            fields.push((key >> 3, field));
        }
        Some(Self { kind, fields })
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        for (number, field) in &self.fields {
            let (wire, head, content) = match field {
                Field::Integer(value) => (0, Some(*value as u64), Vec::new()),
                Field::Double(value) => (1, None, value.to_le_bytes().into()),
                Field::Float(value) => (5, None, value.to_le_bytes().into()),
                Field::Bytes(bytes) => (2, None, bytes.clone()),
                Field::Message(inner) => (2, None, inner.encode()),
            };
            let head = head.or((wire == 2).then_some(content.len() as u64));
            for value in [number << 3 | wire].into_iter().chain(head) {
                encode_varint(value, &mut out);
            }
            out.extend(content);
        }
        out
    }

    /// The fields that have this number.
    pub(super) fn all(&self, number: u64) -> impl Iterator<Item = &Field> {
        self.fields.iter().filter(move |(own, _)| *own == number).map(|(_, field)| field)
    }

    pub(super) fn integers(&self, number: u64) -> impl Iterator<Item = i64> {
        self.all(number).filter_map(|field| if let Field::Integer(value) = field { Some(*value) } else { None })
    }

    pub(super) fn strings(&self, number: u64) -> impl Iterator<Item = &Vec<u8>> {
        self.all(number).filter_map(|field| if let Field::Bytes(bytes) = field { Some(bytes) } else { None })
    }

    pub(super) fn messages(&self, number: u64) -> impl Iterator<Item = &Self> {
        self.all(number).filter_map(|field| if let Field::Message(inner) = field { Some(inner) } else { None })
    }

    /// Replaces all fields that have this number.
    pub(super) fn set(&mut self, number: u64, fields: impl IntoIterator<Item = Field>) {
        self.fields.retain(|(own, _)| *own != number);
        self.fields.extend(fields.into_iter().map(|field| (number, field)));
    }

    /// Visits it and each message inside it.
    pub(super) fn visit(&mut self, visitor: &mut dyn FnMut(&mut Self)) {
        for (_, field) in &mut self.fields {
            if let Field::Message(inner) = field {
                inner.visit(visitor);
            }
        }
        visitor(self);
    }

    /// It and each message inside it, if they are of this kind.
    pub(super) fn of_kind(&self, kind: MessageKind) -> Vec<&Self> {
        let inner = self.fields.iter().flat_map(|(_, field)| match field {
            Field::Message(inner) => inner.of_kind(kind),
            _ => Vec::new(),
        });
        inner.chain((self.kind == kind).then_some(self)).collect()
    }
}
