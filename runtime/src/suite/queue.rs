//! Work that is queued, outputs that go to the caller's memory, and copies on a device.

use ferrule_graph::tensor_core::Layout;
use ferrule_graph::{Builder, DType, Graph, Tensor, interpret, shape};

use super::case::{Random, compare};
use super::sessions::{Outcome, Test};
use super::{Run, Suite};
use crate::{Data, ErrorKind, Submission};

pub(super) fn queue(run: &mut Run<'_>) {
    let tests: [(&str, Test); 4] = [
        ("calls that feed each other", chained_calls),
        ("an error in a queued call", queued_error),
        ("the caller's buffers", callers_buffers),
        ("copies", copies),
    ];
    for (name, test) in tests {
        run.record(name, test(run.suite).map_err(|error| error.to_string()));
    }
}

/// Picks rows of `x`, and gives them through a layer and as they are.
fn layer() -> ferrule_graph::Result<Graph> {
    let g = Builder::new();
    let x = g.input("x", DType::F32, shape![g.symbol("rows"), 24])?;
    let picked = x.gather(0, g.input("picks", DType::I32, [3])?)?;
    g.output("y", picked.matmul(g.constant(Random::default().tensor(DType::F32, &[24, 24])?))?.tanh()?)?;
    g.output("picked", picked)?;
    Ok(g.finish())
}

fn chained_calls(suite: &Suite) -> Outcome {
    let graph = layer()?;
    let session = suite.session(&graph)?;
    let mut x = Data::from(Random::default().tensor(DType::F32, &[3, 24])?);
    let mut calls: Vec<(Data, Tensor, Submission)> = Vec::new();
    for first in 0..3 {
        let picks = Tensor::vector(vec![first, 2, 0]);
        let submission = session.submit([("x", x.clone()), ("picks", (&picks).into())])?;
        calls.push((std::mem::replace(&mut x, submission.outputs()["y"].clone()), picks, submission));
    }
    for (x, picks, submission) in calls.into_iter().rev() {
        compare(&submission.wait()?["y"].to_host()?, &interpret(&graph, &[x.to_host()?, picks])?[0], None)?;
    }
    Ok(())
}

fn queued_error(suite: &Suite) -> Outcome {
    let session = suite.session(&layer()?)?;
    let submit = |last: i32| -> crate::Result<Submission> {
        session.submit([("x", Tensor::zeros(DType::F32, [3, 24])?), ("picks", Tensor::vector(vec![0, 1, last]))])
    };
    match submit(3).and_then(Submission::wait) {
        Err(error) if error.kind() == ErrorKind::Invalid => {}
        other => return Err(format!("an index out of range gives {other:?}").into()),
    }
    // An error that nobody waits for does not reach the next call.
    drop(submit(3));
    submit(2)?.wait()?;
    Ok(())
}

fn callers_buffers(suite: &Suite) -> Outcome {
    const BYTES: usize = 3 * 24 * size_of::<f32>();
    let graph = layer()?;
    let session = suite.session(&graph)?;
    let inputs = [Random::default().tensor(DType::F32, &[5, 24])?, Tensor::vector(vec![4, 0, 1])];
    let named = || ["x", "picks"].into_iter().zip(&inputs);
    let expected = interpret(&graph, &inputs)?;
    for offset in 0..size_of::<f32>() {
        let mut memory = vec![7u8; offset + BYTES + 1];
        let outputs = session.run_into(named(), [("y", &mut memory[offset..])])?;
        let written = Tensor::from_bytes(DType::F32, outputs["y"].shape(), memory[offset..][..BYTES].to_vec())?;
        compare(&written, &expected[0], None)?;
        compare(&outputs["picked"].to_host()?, &expected[1], None)?;
        if memory[offset + BYTES] != 7 {
            return Err("the byte after an output is overwritten".into());
        }
    }
    match session.run_into(named(), [("y", &mut [0; BYTES - 1][..])]) {
        Err(_) => Ok(()),
        Ok(_) => Err("a buffer that is too small is accepted".into()),
    }
}

fn copies(suite: &Suite) -> Outcome {
    let tensor = Random::default().tensor(DType::F32, &[3, 5, 4])?;
    let on_device = suite.backend.upload(&tensor)?;
    let whole = Layout::dense(tensor.shape());
    for part in [whole.slice(1, 1, 3, 1), whole.slice(0, 2, 0, 1), whole.permute(&[2, 0, 1]), whole] {
        for from in [&on_device, &Data::from(&tensor)] {
            if suite.backend.copy(from, &part)?.to_host()? != tensor.select(&part)? {
                return Err(format!("the copy of {part:?} differs").into());
            }
        }
    }
    Ok(())
}
