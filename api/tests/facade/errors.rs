//! One error type, from loading a model to running it.

use ferrule_api::graph::Builder;
use ferrule_api::{DType, Error, ErrorKind, Model, Outputs, Result, Tensor, backends, onnx};

fn relu(x: Tensor) -> Result<Outputs> {
    let g = Builder::new();
    g.output("y", g.input("x", DType::F32, [2])?.relu()?)?;
    Model::from_graph(g.finish())?.session("reference")?.run([("x", x)])
}

#[test]
fn every_stage_fails_with_the_same_enum() -> Result<()> {
    relu(Tensor::zeros(DType::F32, [2])?)?;
    assert!(matches!(relu(Tensor::zeros(DType::F32, [3])?), Err(Error::FixedSize { name, .. }) if name == "x"));
    assert!(matches!(backends("tpu", None), Err(Error::DeviceUnavailable { name, .. }) if name == "tpu"));

    let Err(Error::Import { kind, cause }) = Model::from_bytes(vec![0xff; 8]) else { panic!("it is not a model") };
    assert!(kind == ErrorKind::File && cause.is::<onnx::Error>());
    Ok(())
}
