//! A session for one subgraph of a rank, which runs with the sizes of the whole graph.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use ferrule_runtime::graph::{Bindings, DType, Graph, Shape, Size, Tensor};
use ferrule_runtime::{Backend, Data, Options, PartitionProfile, Result, Session, Stream};

pub(crate) struct ShardSession {
    pub(crate) session: Session,
    /// The shape of its last input, if one is needed to hand over the sizes that the others do not show.
    carrier: Option<Shape<Size>>,
}

impl ShardSession {
    pub(crate) fn new(subgraph: &Graph, backends: &[Arc<dyn Backend>], options: &Options) -> Result<Self> {
        let shown: HashSet<&Size> = subgraph.inputs().flat_map(|(_, node)| node.shape()).collect();
        let (graph, carrier) = subgraph.standalone(|symbol| !shown.contains(symbol));
        Ok(Self { session: Session::new(graph, backends.to_vec(), options.clone())?, carrier })
    }

    /// Computes the outputs, of which those that `keep` marks stay on their device. With a `profile`, which is a list
    /// and the time from which it counts, the run is timed and added there.
    pub(crate) fn run(
        &self,
        inputs: &[Data],
        sizes: &Bindings,
        keep: &[bool],
        profile: Option<(&mut Vec<PartitionProfile>, Instant)>,
    ) -> Result<Vec<Data>> {
        let signature = self.session.signature();
        let mut inputs = inputs.to_vec();
        if let Some(shape) = &self.carrier {
            inputs.push(Tensor::zeros(DType::F32, sizes.shape(shape)?)?.into());
        }
        let inputs = signature.inputs.iter().map(|port| &port.name).zip(inputs);
        let kept = signature.outputs.iter().zip(keep).filter(|(_, keeps)| **keeps).map(|(port, _)| &*port.name);
        let Some((all, started)) = profile else {
            return Ok(self.session.run_keeping(inputs, &kept.collect::<Vec<_>>())?.into_vec());
        };
        let mut stream = Stream::new(&self.session, &[("", ""); 0])?;
        for output in kept {
            stream = stream.keeping(output)?;
        }
        let offset = started.elapsed();
        let (outputs, own) = stream.profile(inputs)?;
        for mut partition in own.splits {
            partition.start += offset;
            all.push(partition);
        }
        Ok(outputs.into_vec())
    }
}
