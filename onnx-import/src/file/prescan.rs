//! A scan of the protobuf wire format before decoding. It finds how much memory decoding will take, and notes defects.
//!
//! Two bytes can stand for a message of two hundred, and prost aborts if it runs out of memory. Its errors also have no
//! public kind, so the scan is what tells a truncated file from one that is nested too deep.

use ferrule_graph::tensor_core::limits::{Charge, reserve};
use ferrule_graph::{Result, limits};
use prost::encoding::{WireType, decode_key, decode_varint};

use super::proto;

/// The most messages, names and lists in a file: enough for the most nodes, with a few names each.
const MAX_FIELDS: usize = 8 * limits::MAX_NODES;

/// prost's recursion limit.
const MAX_DEPTH: usize = 100;

/// What a field of a message holds.
enum Field {
    Message(Schema),
    /// Packed integers, which take so many bytes each once they are decoded.
    Numbers(usize),
    /// Bytes that stay in the file.
    Shared,
    Other,
}

/// A reason why decoding may fail.
#[derive(Clone, Copy)]
pub(super) enum Defect {
    /// A field reaches past the end of the file.
    Truncated,
    /// Messages are nested as deep as [`MAX_DEPTH`].
    TooDeep,
}

/// The size of a decoded message, and what it holds under each tag.
#[derive(Clone, Copy)]
struct Schema {
    size: usize,
    field: fn(u32) -> Field,
}

/// A message whose fields are known by their tags in [`proto`].
pub(super) trait Prescan {
    /// Reserves the memory for decoding `bytes` as this message, and returns the first defect that it found, if any.
    fn reserve_for_decoding(bytes: &[u8]) -> Result<(Charge, Option<Defect>)>;
}

macro_rules! schemas {
    (@field [$width:literal]) => { Field::Numbers($width) };
    (@field shared) => { Field::Shared };
    (@field $message:ident) => { Field::Message(proto::$message::SCHEMA) };
    ($($message:ident { $($tag:pat => $field:tt),* })*) => {$(
        impl proto::$message {
            const SCHEMA: Schema = Schema { size: size_of::<Self>(), field: Self::field };

            #[allow(clippy::match_single_binding, reason = "some messages hold only text")]
            fn field(tag: u32) -> Field {
                match tag {
                    $($tag => schemas!(@field $field),)*
                    _ => Field::Other,
                }
            }
        }

        impl Prescan for proto::$message {
            fn reserve_for_decoding(bytes: &[u8]) -> Result<(Charge, Option<Defect>)> {
                reserve_for_decoding(bytes, Self::SCHEMA)
            }
        }
    )*};
}

schemas! {
    Model { 7 => Graph, 8 => Opset, 14 => Property, 25 => Function }
    Graph { 1 => Node, 5 => Tensor, 11 | 12 => ValueInfo, 15 => SparseTensor }
    Function { 7 => Node, 9 => Opset, 11 => Attribute }
    Node { 5 => Attribute }
    Attribute { 5 => Tensor, 6 => Graph, 8 => [8], 22 => SparseTensor }
    Tensor { 1 | 7 | 11 => [8], 5 => [4], 9 => shared, 13 => Entry }
    SparseTensor { 1 | 2 => Tensor, 3 => [8] }
    Container { 3 => Tensor, 5 => Container }
    ValueInfo { 2 => Type }
    Type { 1 => TensorType, 4 | 9 => ContainerType, 5 => MapType }
    MapType { 2 => Type }
    ContainerType { 1 => Type }
    TensorType { 2 => TensorShape }
    TensorShape { 1 => Dimension }
    Dimension {}
    Entry {}
    Opset {}
    Property {}
}

#[derive(Default)]
struct Scan {
    /// The messages, names and lists.
    fields: usize,
    bytes: usize,
    defect: Option<Defect>,
}

impl Scan {
    /// Counts fields until `rest` is down to `end` bytes. It gives up where the decoder would, or at the limit.
    fn count(&mut self, rest: &mut &[u8], end: usize, schema: Schema, depth: usize) -> Option<()> {
        self.bytes += schema.size;
        if depth == MAX_DEPTH {
            self.defect.get_or_insert(Defect::TooDeep);
        }
        while rest.len() > end && self.fields <= MAX_FIELDS {
            let (tag, wire) = decode_key(rest).ok()?;
            let len = match wire {
                WireType::LengthDelimited => usize::try_from(decode_varint(rest).ok()?).ok()?,
                WireType::Varint => decode_varint(rest).map(|_| 0).ok()?,
                WireType::ThirtyTwoBit => 4,
                WireType::SixtyFourBit => 8,
                WireType::StartGroup | WireType::EndGroup => 0,
            };
            let Some(after) = rest.get(len..) else {
                self.defect.get_or_insert(Defect::Truncated);
                return None;
            };
            let is_delimited = wire == WireType::LengthDelimited;
            self.fields += usize::from(is_delimited);
            self.bytes += match (schema.field)(tag) {
                _ if !is_delimited => size_of::<u64>(),
                Field::Message(inner) if depth < MAX_DEPTH => {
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

fn reserve_for_decoding(mut bytes: &[u8], schema: Schema) -> Result<(Charge, Option<Defect>)> {
    let mut scan = Scan::default();
    scan.count(&mut bytes, 0, schema, 0);
    if scan.fields > MAX_FIELDS {
        return Err(limits::exceeded("the file", MAX_FIELDS, "nodes, names and other parts"));
    }
    // Lists grow by doubling. The memory is only reserved, and never touched.
    let (memory, charge) = reserve::<u8>(scan.bytes.saturating_mul(2))?;
    drop(std::hint::black_box(memory));
    Ok((charge, scan.defect))
}
