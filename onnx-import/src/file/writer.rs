//! Writes a model back with other weights. It works on the encoded fields, so that those which we never decode survive.

use std::collections::BTreeSet;

use bytes::{Buf, Bytes};
use ferrule_graph::Result;
use prost::encoding::{self, DecodeContext, WireType};

use super::{Document, diagnose, encode_tensor, external, proto};
use crate::error::{ensure, invalid, unsupported};

/// The numbers of `ModelProto.graph`, `GraphProto.node` and `.initializer`, `NodeProto.attribute` and `AttributeProto.t`.
const GRAPH: u32 = 7;
const NODE: u32 = 1;
const INITIALIZER: u32 = 5;
const ATTRIBUTE: u32 = 5;
const TENSOR: u32 = 5;

pub(crate) fn rewrite(document: &Document) -> Result<Bytes> {
    let present = |name: &str, old: Bytes| {
        let tensor = document.main.stored(name).and_then(|stored| stored.tensor().ok());
        Ok(tensor.map_or(old, |tensor| encode_tensor(name, &tensor).into()))
    };
    let initializer = |old: Bytes| present(&diagnose::decode::<proto::Tensor>(old.clone(), "tensor")?.name, old);
    let node = |old: Bytes| match &diagnose::decode::<proto::Node>(old.clone(), "node")?.output[..] {
        [name] => replace(old, ATTRIBUTE, |attribute| replace(attribute, TENSOR, |tensor| present(name, tensor))),
        _ => Ok(old),
    };
    let graph = |old: Bytes| replace(replace(old, INITIALIZER, initializer)?, NODE, node);
    let model = replace(document.bytes.clone(), GRAPH, graph)?;
    ensure!(i32::try_from(model.len()).is_ok(), "it would have {} bytes, and ONNX allows 2 GiB", model.len());
    let mut outside = BTreeSet::new();
    external::collect_locations(&diagnose::decode(model.clone(), "model")?, &mut outside);
    outside
        .first()
        .map_or(Ok(model), |file| Err(unsupported!("saving a subgraph or an attribute with data in {file:?}")))
}

/// A message in which each nested message with this field number is what `new` makes of it.
fn replace(mut message: Bytes, number: u32, new: impl Fn(Bytes) -> Result<Bytes>) -> Result<Bytes> {
    let (mut written, damaged) = (Vec::with_capacity(message.len()), |error| invalid!("it is damaged ({error})"));
    while message.has_remaining() {
        let field = message.clone();
        let (own, wire) = encoding::decode_key(&mut message).map_err(damaged)?;
        if (own, wire) == (number, WireType::LengthDelimited) {
            let mut content = Bytes::new();
            encoding::bytes::merge(wire, &mut content, &mut message, DecodeContext::default()).map_err(damaged)?;
            encoding::bytes::encode(number, &new(content)?, &mut written);
        } else {
            encoding::skip_field(wire, own, &mut message, DecodeContext::default()).map_err(damaged)?;
            written.extend_from_slice(&field[..field.len() - message.len()]);
        }
    }
    Ok(written.into())
}
