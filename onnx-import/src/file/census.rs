//! Working out what decoding a file will take, before it starts.
//!
//! Two bytes can stand for a message of two hundred, and the decoder aborts if it runs out of memory.

use ferrule_graph::tensor_core::limits::{Charge, reserve};
use ferrule_graph::{Result, limits};
use prost::encoding::{WireType, decode_key, decode_varint};

use super::proto;

/// The most messages, names and lists in a file: enough for the most nodes, with a few names each.
const MOST_PARTS: usize = 8 * limits::MAX_NODES;

/// The decoder refuses messages that lie deeper.
const DEPTH: usize = 100;

/// What a field of a message holds.
enum Field {
    Message(Form),
    /// Packed integers, which take so many bytes each once they are decoded.
    Numbers(usize),
    /// Bytes that stay in the file.
    Shared,
    Other,
}

/// The size of a decoded message, and what it holds under each tag.
#[derive(Clone, Copy)]
struct Form(usize, fn(u32) -> Field);

/// A message whose fields are known by their tags in [`proto`].
pub(super) trait Counted {
    /// The memory for decoding `bytes` as this, if there is as much. Broken bytes are left for the decoder to describe.
    fn make_room(bytes: &[u8]) -> Result<Charge>;
}

macro_rules! forms {
    (@field [$width:literal]) => { Field::Numbers($width) };
    (@field shared) => { Field::Shared };
    (@field $message:ident) => { Field::Message(proto::$message::FORM) };
    ($($message:ident { $($tag:pat => $field:tt),* })*) => {$(
        impl proto::$message {
            const FORM: Form = Form(size_of::<Self>(), Self::field);

            #[allow(clippy::match_single_binding, reason = "some messages hold only text")]
            fn field(tag: u32) -> Field {
                match tag {
                    $($tag => forms!(@field $field),)*
                    _ => Field::Other,
                }
            }
        }

        impl Counted for proto::$message {
            fn make_room(bytes: &[u8]) -> Result<Charge> {
                make_room(bytes, Self::FORM)
            }
        }
    )*};
}

forms! {
    Model { 7 => Graph, 8 => Opset, 14 => Property, 25 => Function }
    Graph { 1 => Node, 5 => Tensor, 11 | 12 => ValueInfo, 15 => SparseTensor }
    Function { 7 => Node, 9 => Opset, 11 => Attribute }
    Node { 5 => Attribute }
    Attribute { 5 => Tensor, 6 => Graph, 8 => [8], 22 => SparseTensor }
    Tensor { 1 | 7 | 11 => [8], 5 => [4], 9 => shared, 13 => Entry }
    SparseTensor { 1 | 2 => Tensor, 3 => [8] }
    Container { 3 => Tensor, 5 => Container }
    ValueInfo { 2 => Type }
    Type { 1 => TensorType, 4 | 9 => ContainerType }
    ContainerType { 1 => Type }
    TensorType { 2 => TensorShape }
    TensorShape { 1 => Dimension }
    Dimension {}
    Entry {}
    Opset {}
    Property {}
}

#[derive(Default)]
struct Census {
    /// The messages, names and lists.
    parts: usize,
    bytes: usize,
}

impl Census {
    /// Counts fields until `rest` is down to `end` bytes. It gives up where the decoder would, or at the limit.
    fn count(&mut self, rest: &mut &[u8], end: usize, form: Form, depth: usize) -> Option<()> {
        self.bytes += form.0;
        while rest.len() > end && self.parts <= MOST_PARTS {
            let (tag, wire) = decode_key(rest).ok()?;
            let len = match wire {
                WireType::LengthDelimited => usize::try_from(decode_varint(rest).ok()?).ok()?,
                WireType::Varint => decode_varint(rest).map(|_| 0).ok()?,
                WireType::ThirtyTwoBit => 4,
                WireType::SixtyFourBit => 8,
                WireType::StartGroup | WireType::EndGroup => 0,
            };
            let after = rest.get(len..)?;
            let is_part = wire == WireType::LengthDelimited;
            self.parts += usize::from(is_part);
            self.bytes += match form.1(tag) {
                _ if !is_part => size_of::<u64>(),
                Field::Message(inner) if depth < DEPTH => {
                    self.count(rest, after.len(), inner, depth + 1)?;
                    continue;
                }
                Field::Numbers(width) => width * rest[..len].iter().filter(|&&byte| byte < 0x80).count(),
                Field::Shared => 0,
                Field::Message(_) | Field::Other => size_of::<bytes::Bytes>() + len,
            };
            *rest = after;
        }
        Some(())
    }
}

fn make_room(mut bytes: &[u8], form: Form) -> Result<Charge> {
    let mut census = Census::default();
    census.count(&mut bytes, 0, form, 0);
    if census.parts > MOST_PARTS {
        return Err(limits::exceeded("the file", MOST_PARTS, "nodes, names and other parts"));
    }
    // Lists grow by doubling. The memory is only asked for, and never touched.
    let (memory, charge) = reserve::<u8>(census.bytes.saturating_mul(2))?;
    drop(std::hint::black_box(memory));
    Ok(charge)
}
