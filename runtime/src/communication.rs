//! Nodes through which a graph talks to other devices.

use ferrule_graph::{Node, Op};

use crate::{Data, Result};

type Function = dyn Fn(&[Data]) -> Result<Data> + Send + Sync;

/// The [kernel](ferrule_graph::Operator::with_kernel) of an operator such as a send or an all-reduce.
///
/// The runtime calls it between the backends' partitions, as soon as the node's inputs are there. Its result may be a
/// [`DeviceTensor`](crate::DeviceTensor) whose download waits, so that the partitions that do not read it run in the meantime.
pub struct Communication {
    pub(crate) reads_on_host: bool,
    pub(crate) function: Box<Function>,
}

impl Communication {
    /// A function that needs the elements of its inputs. The partition that computes them also downloads them.
    pub fn on_host(function: impl Fn(&[Data]) -> Result<Data> + Send + Sync + 'static) -> Self {
        Self { reads_on_host: true, function: Box::new(function) }
    }

    /// A function that only passes its inputs on. They stay on their device, which may still be computing them.
    pub fn on_device(function: impl Fn(&[Data]) -> Result<Data> + Send + Sync + 'static) -> Self {
        Self { reads_on_host: false, function: Box::new(function) }
    }

    /// That of a node, if it communicates.
    pub fn of(node: Node<'_>) -> Option<&Self> {
        if let Op::Custom(operator) = node.op() { operator.kernel() } else { None }
    }
}
