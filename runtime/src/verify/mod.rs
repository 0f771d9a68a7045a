//! Checks a device against the reference interpreter on a model's unoptimised graph, and traces a difference to its cause.
//!
//! ```
//! use std::sync::Arc;
//! use ferrule_runtime::graph::{Builder, DType, Tensor};
//! use ferrule_runtime::verify::{Finding, Tolerance, verify};
//! use ferrule_runtime::{Options, Reference};
//!
//! let g = Builder::new();
//! g.output("y", g.input("x", DType::F32, [2])?.relu()?)?;
//! let inputs = [("x".to_string(), Tensor::vector(vec![-1.0f32, 1.0]))];
//! let backends = [Arc::new(Reference) as _];
//! let result = verify(Arc::new(g.finish()), &inputs, &backends, &Options::default(), Tolerance::default())?;
//! assert!(matches!(result.finding, Finding::Agrees));
//! # Ok::<(), ferrule_runtime::Error>(())
//! ```

mod compare;
mod discontinuities;
mod reference;
mod search;

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use ferrule_graph::{Example, Graph, Node, Op, Origin, RandomState, Source, Tensor, interpret, with_variant};

pub use compare::{Comparison, Tolerance};

use self::compare::Limits;
use self::reference::ReferenceValues;
use self::search::Bisection;
use crate::{Backend, Error, Options, Report, Result, Session};

/// What [`verify`] found.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Verification {
    /// Each output of the model by name; none if the device gave an error.
    pub outputs: Vec<(String, Comparison)>,
    /// The error that the device gave where the interpreter gave results.
    pub failure: Option<String>,
    /// Which device ran what.
    pub report: Report,
    /// The conclusion.
    pub finding: Finding,
}

/// The conclusion of a [`Verification`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Finding {
    /// Every output is within the tolerance.
    Agrees,
    /// Outputs differ only because values within the tolerance of a step, such as a quantisation's, fell on its other
    /// side. When each step hands on the interpreter's result, everything agrees.
    Rounding {
        /// The first node where that happened.
        first: Origin,
    },
    /// A part of the graph goes wrong by itself.
    Fault(Box<Fault>),
    /// The whole model goes wrong, but no part of it did when it ran again.
    Elusive,
}

/// The first node that differs, and the smallest part of the graph in which it does.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Fault {
    /// The source nodes that it stands for.
    pub origins: Vec<Origin>,
    /// The node, as the unoptimised graph prints it.
    pub node: String,
    /// How the part's result differs, or the error that it gives.
    pub difference: String,
    /// The step of compiling that brings the difference in.
    pub cause: Cause,
    /// The part, unoptimised, as a model of its own.
    pub graph: Graph,
    /// Its inputs: values that the interpreter had there.
    pub inputs: Vec<(String, Tensor)>,
    /// The interpreter's outputs.
    pub expected: Vec<(String, Tensor)>,
    /// The bound that was broken: `|got − expected| ≤ atol + rtol·|expected|`.
    pub atol: f64,
    /// See `atol`.
    pub rtol: f64,
}

impl Fault {
    /// The source nodes that the part does work for, in order.
    pub fn source_nodes(&self) -> Vec<Origin> {
        let mut seen = HashSet::new();
        let work = self.graph.nodes().filter(|node| !matches!(node.op(), Op::Input | Op::Constant(_)));
        work.flat_map(Node::origins).filter(|&origin| seen.insert(origin)).cloned().collect()
    }
}

/// The step of compiling that brings a difference in.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// The interpreter's own result changes with the pass of this name.
    Pass(String),
    /// The device is right with its default kernels.
    Tuning,
    /// The device is right when each node is a kernel of its own.
    Fusion,
    /// The device is wrong even then.
    Kernel,
}

impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Pass(name) => write!(f, "the pass {name:?}"),
            Self::Tuning => f.write_str("tuning"),
            Self::Fusion => f.write_str("fusion"),
            Self::Kernel => f.write_str("the device's kernel"),
        }
    }
}

/// Runs `source` as a session would, and compares its outputs with the interpreter's. If they differ, it runs ever
/// smaller parts of the graph, for which it keeps all of the interpreter's values in memory.
///
/// It is an error if the inputs do not fit the model, or the devices do not support it.
pub fn verify(
    source: Arc<dyn Source>,
    inputs: &[(String, Tensor)],
    backends: &[Arc<dyn Backend>],
    options: &Options,
    tolerance: Tolerance,
) -> Result<Verification> {
    // The device and the interpreter must draw the same random numbers.
    let random_state = RandomState { seed: options.seed.unwrap_or(0), call: 0 };
    let options = &Options { seed: Some(random_state.seed), ..options.clone() };
    let mut report = Report::default();
    let got = Session::new(source.clone(), backends.to_vec(), options.clone()).and_then(|session| {
        let outputs = session.run(inputs.iter().cloned());
        report = session.report().unwrap_or_default();
        outputs
    });
    let got = match got {
        Err(error)
            if error.is_unsupported()
                || error.kind().is_limit()
                || matches!(error, Error::Input(_) | Error::FixedSize { .. }) =>
        {
            return Err(error);
        }
        got => got,
    };
    let mut example: Example = inputs.iter().cloned().collect();
    if source.signature().is_random {
        example.insert(RandomState::INPUT.into(), random_state.to_tensor());
    }
    let (graph, inputs, expected) = with_variant(&*source, &example, interpret)?;
    let limits = Limits::new(&graph, tolerance, options.precision);
    let mut outputs = Vec::new();
    if let Ok(got) = &got {
        for (((name, got), (_, node)), expected) in got.iter().zip(graph.outputs()).zip(&expected) {
            outputs.push((name.to_owned(), limits.of(node, expected).compare(got, expected, None)));
        }
    }
    let failure = got.err().map(|error| error.to_string());
    let finding = if failure.is_none() && outputs.iter().all(|(_, output)| output.difference.is_none()) {
        Finding::Agrees
    } else {
        match Bisection::new(ReferenceValues::new(&graph, &inputs)?, limits, backends, options)?.run()? {
            Finding::Rounding { .. } if failure.is_some() => Finding::Elusive,
            finding => finding,
        }
    };
    Ok(Verification { outputs, failure, report, finding })
}

#[cfg(test)]
mod tests;
