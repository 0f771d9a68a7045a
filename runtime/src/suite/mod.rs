//! Tests that hold any backend to the reference interpreter: every primitive and composite, every element type,
//! awkward sizes, strided operands, changing sizes and random graphs.
//!
//! In a backend's `tests/suite.rs`, [`backend_suite!`](crate::backend_suite) makes one test of each [family](Suite::run):
//!
//! ```
//! use std::sync::Arc;
//! use ferrule_runtime::{Reference, backend_suite, suite::Suite};
//!
//! backend_suite!(Suite::new(Arc::new(Reference)));
//! # Suite::new(Arc::new(Reference)).run("sessions").unwrap();
//! ```

mod algorithms;
mod attention;
mod candidates;
mod case;
mod double;
mod formulas;
mod fusions;
mod layers;
mod movement;
mod pointwise;
mod quantized;
mod queue;
mod random;
mod reductions;
mod sessions;
mod state;
mod structure;

use std::collections::BTreeSet;
use std::sync::Arc;

use ferrule_graph::{DType, Graph, Node, Tensor, interpret};

use self::candidates::Forcing;
use self::case::{Case, CaseRun, compare};
use crate::cache::Cache;
use crate::{Backend, Options, Reference, Result, Session};

/// Defines a `#[test]` for each family of the [`Suite`](crate::suite::Suite) that the expression gives.
#[macro_export]
macro_rules! backend_suite {
    ($suite:expr) => {
        $crate::backend_suite!(
            $suite; unary, binary, casts, broadcasting, views, indexing, reductions, rows, matmuls, convolutions,
            pools, algorithms, attention, quantized, fusions, formulas, random_graphs, structure, sessions, state, queue
        );
    };
    ($suite:expr; $($family:ident),*) => {$(
        #[test]
        fn $family() {
            if let Err(failures) = $suite.run(stringify!($family)) {
                panic!("{failures}");
            }
        }
    )*};
}

type Cases = fn(&mut Run<'_>);

const FAMILIES: &[(&str, Cases)] = &[
    ("unary", pointwise::unary),
    ("binary", pointwise::binary),
    ("casts", pointwise::casts),
    ("broadcasting", pointwise::broadcasting),
    ("views", movement::views),
    ("indexing", movement::indexing),
    ("reductions", reductions::reductions),
    ("rows", reductions::rows),
    ("matmuls", layers::matmuls),
    ("convolutions", layers::convolutions),
    ("pools", layers::pools),
    ("algorithms", algorithms::algorithms),
    ("attention", attention::attention),
    ("fusions", fusions::fusions),
    ("formulas", formulas::formulas),
    ("quantized", quantized::quantized),
    ("random_graphs", random::random_graphs),
    ("structure", structure::structure),
    ("sessions", sessions::sessions),
    ("state", state::state),
    ("queue", queue::queue),
];

/// The tests, aimed at one backend.
pub struct Suite {
    backend: Arc<dyn Backend>,
    required: fn(Node<'_>) -> bool,
}

impl Suite {
    /// Tests `backend`. What it does not support falls back to the interpreter, so a partial backend can pass.
    pub fn new(backend: Arc<dyn Backend>) -> Self {
        Self { backend, required: |_| false }
    }

    /// Makes a fallback a failure in each case whose nodes all meet `required`.
    pub fn requiring(self, required: fn(Node<'_>) -> bool) -> Self {
        Self { required, ..self }
    }

    /// The names of the families that it can [run](Self::run).
    pub fn families() -> impl Iterator<Item = &'static str> {
        FAMILIES.iter().map(|(name, _)| *name)
    }

    /// Runs one family of cases: `unary`, `binary`, `casts`, `broadcasting`, `views`, `indexing`, `reductions`,
    /// `rows`, `matmuls`, `convolutions`, `pools`, `algorithms`, `attention`, `quantized`, `fusions`, `formulas`,
    /// `random_graphs`, `structure`, `sessions`, `state` or `queue`. The error has a line for each case that failed.
    pub fn run(&self, family: &str) -> Result<(), String> {
        let Some((_, cases)) = FAMILIES.iter().find(|(name, _)| *name == family) else {
            return Err(format!("the suite has no family {family:?}"));
        };
        let mut run = Run { suite: self, failures: Vec::new() };
        cases(&mut run);
        if run.failures.is_empty() { Ok(()) } else { Err(run.failures.join("\n")) }
    }

    /// Runs a graph of your own on each set of inputs in turn, and compares it with the interpreter. A float may
    /// differ by a few rounding errors of its own size or of its output's root mean square.
    pub fn check(&self, graph: &Graph, calls: &[Vec<Tensor>]) -> Result<(), String> {
        self.run_trial(CaseRun { graph, calls, floor: None })
    }

    /// Like [`check`](Self::check), once for each [candidate](crate::tune) of each kernel. Gives their names.
    pub fn check_candidates(&self, graph: &Graph, calls: &[Vec<Tensor>]) -> Result<BTreeSet<String>, String> {
        self.try_candidates(CaseRun { graph, calls, floor: None })
    }

    fn try_candidates(&self, trial: CaseRun<'_>) -> Result<BTreeSet<String>, String> {
        let mut names = BTreeSet::new();
        for number in 0.. {
            let forcing = Forcing::new(self.backend.clone(), number);
            let outcome = Self { backend: Arc::new(forcing.clone()), ..*self }.run_trial(trial);
            let forced = forcing.forced();
            outcome.map_err(|failure| format!("with the candidates {forced:?}: {failure}\n{}", trial.graph))?;
            if forced.is_empty() {
                break;
            }
            names.extend(forced);
        }
        Ok(names)
    }

    fn check_case(&self, build: impl FnOnce(&Case) -> crate::graph::Result<()>) -> Result<(), String> {
        let case = Case::default();
        build(&case).map_err(|error| format!("cannot be built: {error}"))?;
        case.check(self)
    }

    fn run_trial(&self, CaseRun { graph, calls, floor }: CaseRun<'_>) -> Result<(), String> {
        let session = self.session(graph).map_err(|error| error.to_string())?;
        for inputs in calls {
            let expected = interpret(graph, inputs).map_err(|error| format!("the interpreter fails: {error}"))?;
            let named = || graph.inputs().map(|(name, _)| name).zip(inputs);
            let run = || session.run(named()).map_err(|error| error.to_string());
            let outputs = run()?;
            for ((name, got), expected) in outputs.iter().zip(&expected) {
                compare(got, expected, floor).map_err(|difference| format!("output {name}: {difference}"))?;
            }
            if run()?.into_vec() != outputs.into_vec() {
                return Err("a second run gives other bits".into());
            }
        }
        Ok(())
    }

    fn session(&self, graph: &Graph) -> Result<Session> {
        let options =
            Options { strict: graph.nodes().all(self.required), cache: Cache::disabled(), ..Options::default() };
        let backends = [self.backend.clone(), Arc::new(Reference)];
        // A GPU without `F64` is refused for such a graph, so there the interpreter stands in.
        let lacks_type = !self.backend.device().f64 && graph.nodes().any(|node| node.dtype() == DType::F64);
        Session::new(graph.clone(), backends.into_iter().skip(usize::from(lacks_type && !options.strict)), options)
    }
}

/// One family being run.
struct Run<'a> {
    suite: &'a Suite,
    failures: Vec<String>,
}

impl Run<'_> {
    /// Builds a case, and holds the backend to the interpreter on it.
    fn case(&mut self, name: impl std::fmt::Display, build: impl FnOnce(&Case) -> crate::graph::Result<()>) {
        self.record(name, self.suite.check_case(build));
    }

    fn record(&mut self, name: impl std::fmt::Display, outcome: Result<(), String>) {
        if let Err(failure) = outcome {
            self.failures.push(format!("{name}: {failure}"));
        }
    }
}

#[cfg(test)]
mod tests;
