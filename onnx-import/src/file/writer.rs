//! Writes a model back with other weights. It works on the encoded fields, so that those which we never decode survive.

use std::collections::BTreeSet;

use bytes::{Buf, Bytes};
use ferrule_graph::Result;
use prost::encoding::{self, DecodeContext, WireType};

use super::{Document, diagnose, encode_tensor, external, proto};
use crate::error::{ensure, invalid, unsupported};

/// The numbers of `ModelProto.graph` and `GraphProto.initializer`.
const GRAPH: u32 = 7;
const INITIALIZER: u32 = 5;

pub(crate) fn rewrite(document: &Document) -> Result<Bytes> {
    let initializer = |old: Bytes| -> Result<Bytes> {
        let name = diagnose::decode::<proto::Tensor>(old.clone(), "tensor")?.name;
        let tensor = document.main.weights.get(&name).and_then(|stored| stored.tensor().ok());
        Ok(tensor.map_or(old, |tensor| encode_tensor(&name, &tensor).into()))
    };
    let model = replace(document.bytes.clone(), GRAPH, |graph| replace(graph, INITIALIZER, initializer))?;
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
