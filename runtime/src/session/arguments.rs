//! Checks a call's named arguments against the model's signature.

use ferrule_graph::{Dim, Port, Signature};

use crate::{Data, Error, Result};

/// The inputs in the signature's order. Only optional ones may be absent.
pub(super) fn arrange(
    signature: &Signature,
    inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Data>)>,
) -> Result<Vec<Option<Data>>> {
    let ports = &signature.inputs;
    let mut arranged = vec![None; ports.len()];
    for (usual, (name, data)) in inputs.into_iter().enumerate() {
        let (name, data) = (name.as_ref(), data.into());
        let in_order = ports.get(usual).is_some_and(|port| port.name == name);
        let at = if in_order { usual } else { position(ports, name, "input")? };
        check(&ports[at], &data)?;
        if arranged[at].replace(data).is_some() {
            return Err(Error::Input(format!("input {name:?} is given twice")));
        }
    }
    let absent = ports.iter().zip(&arranged).filter(|(port, data)| data.is_none() && !port.optional);
    let missing: Vec<String> = absent.map(|(port, _)| format!("{:?} ({port})", port.name)).collect();
    match &missing[..] {
        [] => Ok(arranged),
        [one] => Err(Error::Input(format!("input {one} is missing"))),
        _ => Err(Error::Input(format!("inputs are missing: {}", missing.join(", ")))),
    }
}

/// For each output, whether it is one of `names`.
pub(super) fn select_outputs(signature: &Signature, names: &[&str]) -> Result<Vec<bool>> {
    let mut selected = vec![false; signature.outputs.len()];
    for name in names {
        selected[position(&signature.outputs, name, "output")?] = true;
    }
    Ok(selected)
}

pub(super) fn position(ports: &[Port], name: &str, role: &str) -> Result<usize> {
    ports.iter().position(|port| port.name == name).ok_or_else(|| {
        let known: Vec<&str> = ports.iter().filter(|port| !port.optional).map(|port| port.name.as_str()).collect();
        Error::Input(format!("the model has no {role} {name:?}; its {role}s are {known:?}"))
    })
}

fn check(port: &Port, data: &Data) -> Result<()> {
    let (dtype, shape) = (data.dtype(), data.shape());
    let wrong_rank = port.shape.as_ref().is_some_and(|declared| declared.rank() != shape.rank());
    if wrong_rank || port.dtype.is_some_and(|declared| declared != dtype) {
        return Err(Error::Input(format!("input {:?} must be {port}, not {dtype} {shape}", port.name)));
    }
    match &port.shape {
        Some(declared) if declared.iter().zip(shape).any(|(dim, size)| matches!(dim, Dim::Fixed(n) if n != size)) => {
            Err(Error::FixedSize { name: port.name.clone(), declared: declared.clone(), given: shape.clone() })
        }
        _ => Ok(()),
    }
}
