//! Checks a call's named arguments against the model's signature.

use std::collections::HashMap;

use ferrule_graph::{Dim, Port, Signature};

use crate::{Data, Error, Result};

/// An input's position in the signature, and its index if that is a sequence.
pub(super) type PortKey = (usize, usize);

/// The inputs of a call, in the order of their keys.
pub(super) type Arguments = Vec<(PortKey, Data)>;

/// A signature whose ports are found by name.
pub(super) struct Interface {
    pub(super) signature: Signature,
    inputs: Positions,
    outputs: Positions,
}

/// The position of each port by its name.
struct Positions {
    plain: HashMap<String, usize>,
    sequences: HashMap<String, usize>,
}

impl Interface {
    pub(super) fn new(signature: Signature) -> Self {
        Self { inputs: Positions::of(&signature.inputs), outputs: Positions::of(&signature.outputs), signature }
    }

    /// The key of the input called `name`.
    pub(super) fn input(&self, name: &str) -> Result<PortKey> {
        self.inputs.key(name).ok_or_else(|| unknown(&self.signature.inputs, name, "input"))
    }

    /// The key of the output called `name`.
    pub(super) fn output(&self, name: &str) -> Result<PortKey> {
        self.outputs.key(name).ok_or_else(|| unknown(&self.signature.outputs, name, "output"))
    }

    /// Checks and sorts the inputs. Only optional ones and sequences may be absent.
    pub(super) fn arrange(
        &self,
        inputs: impl IntoIterator<Item = (impl AsRef<str>, impl Into<Data>)>,
    ) -> Result<Arguments> {
        let ports = &self.signature.inputs;
        let mut arguments = Arguments::new();
        for (usual, (name, data)) in inputs.into_iter().enumerate() {
            let name = name.as_ref();
            let data = data.into();
            let in_order = ports.get(usual).is_some_and(|port| port.name == name && !port.sequence);
            let key = if in_order { (usual, 0) } else { self.input(name)? };
            check(&ports[key.0], &data)?;
            arguments.push((key, data));
        }
        arguments.sort_by_key(|(key, _)| *key);
        let mut counts = vec![0; ports.len()];
        for &((port, item), _) in &arguments {
            if item != counts[port] {
                let fault = if item < counts[port] { "is given twice" } else { "is missing" };
                return Err(Error::Input(format!("input {:?} {fault}", name(ports, (port, item.min(counts[port]))))));
            }
            counts[port] += 1;
        }
        let absent = ports.iter().zip(counts).filter(|(port, count)| *count == 0 && !port.optional && !port.sequence);
        let missing: Vec<String> = absent.map(|(port, _)| format!("{:?} ({port})", port.name)).collect();
        match &missing[..] {
            [] => Ok(arguments),
            [one] => Err(Error::Input(format!("input {one} is missing"))),
            _ => Err(Error::Input(format!("inputs are missing: {}", missing.join(", ")))),
        }
    }
}

impl Positions {
    fn of(ports: &[Port]) -> Self {
        let mut positions = Self { plain: HashMap::new(), sequences: HashMap::new() };
        for (position, port) in ports.iter().enumerate() {
            let by_name = if port.sequence { &mut positions.sequences } else { &mut positions.plain };
            by_name.entry(port.name.clone()).or_insert(position);
        }
        positions
    }

    fn key(&self, name: &str) -> Option<PortKey> {
        if let Some(&port) = self.plain.get(name) {
            return Some((port, 0));
        }
        let (sequence, index) = name.strip_suffix(']')?.rsplit_once('[')?;
        Some((*self.sequences.get(sequence)?, index.parse().ok()?))
    }
}

/// `role` says what the ports are.
fn unknown(ports: &[Port], name: &str, role: &str) -> Error {
    let shown = |port: &Port| if port.sequence { format!("{}[…]", port.name) } else { port.name.clone() };
    let known: Vec<String> = ports.iter().filter(|port| !port.optional).map(shown).collect();
    Error::Input(format!("the model has no {role} {name:?}; its {role}s are {known:?}"))
}

pub(super) fn name(ports: &[Port], (port, item): PortKey) -> String {
    if ports[port].sequence { ports[port].item(item) } else { ports[port].name.clone() }
}

fn check(port: &Port, data: &Data) -> Result<()> {
    let dtype = data.dtype();
    let shape = data.shape();
    let wrong_rank = port.shape.as_ref().is_some_and(|declared| declared.rank() != shape.rank());
    if wrong_rank || port.dtype.is_some_and(|declared| declared != dtype) {
        return Err(Error::Input(format!("input {:?} must be {port}, not {dtype} {shape}", port.name)));
    }
    match &port.shape {
        // Exporters declare for a sequence the shape of just one of its tensors.
        _ if port.sequence => Ok(()),
        Some(declared) if declared.iter().zip(shape).any(|(dim, size)| matches!(dim, Dim::Fixed(n) if n != size)) => {
            Err(Error::FixedSize {
                name: port.name.clone(),
                declared: Box::new(declared.clone()),
                given: shape.clone(),
            })
        }
        _ => Ok(()),
    }
}
