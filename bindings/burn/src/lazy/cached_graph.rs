//! The compiled sessions for one graph structure, specialised to the values that stay the same between runs.
//!
//! Scalars start as constants, which compiler passes can match. One that is seen to change, such as a learning rate,
//! becomes an input. Tensors start as inputs. Once the same weights have been used a few times in a row, a second,
//! *packed* session holds them as constants. Tensors are immutable, so the same node always has the same elements.

use std::sync::{Arc, Weak};

use ferrule_api::graph::{Graph, Scalar};
use ferrule_api::{Result, Session};

use super::statistics::increment;
use super::tensor::{LazyNode, NodeState};
use super::trace::Trace;
use super::weights::{InputRole, roles};

/// How often weights must be used again, at first, before they are packed.
const INITIAL_MIN_REPEATS: u32 = 2;

/// A packed session that is dropped before this many runs did not pay for itself, so the next is put off for longer.
const MIN_PACKED_RUNS: u32 = 32;

pub(super) struct CachedGraph {
    /// The scalars that have been the same in every run, each with its step's position.
    constant_scalars: Vec<(usize, Scalar)>,
    /// The session in which all tensors are inputs.
    general: Option<Arc<Session>>,
    candidates: Vec<Candidate>,
    packed: Option<PackedSession>,
    /// How often weights must be used again before they are packed.
    min_repeats: u32,
}

/// A step whose tensor might become a constant.
struct Candidate {
    step: usize,
    role: InputRole,
    /// Its tensor in the latest run.
    last: Weak<LazyNode>,
    /// The number of consecutive runs in which its tensor was the same as before.
    repeats: u32,
    is_packed: bool,
}

struct PackedSession {
    session: Arc<Session>,
    runs: u32,
}

impl CachedGraph {
    pub(super) fn new(trace: &Trace) -> Self {
        let mut constant_scalars = Vec::new();
        for (position, step) in trace.steps.iter().enumerate() {
            if let NodeState::Scalar(value) = step.state {
                constant_scalars.push((position, value));
            }
        }
        Self { constant_scalars, general: None, candidates: Vec::new(), packed: None, min_repeats: INITIAL_MIN_REPEATS }
    }

    /// The fastest session that is valid for the trace's values.
    pub(super) fn session(
        &mut self,
        trace: &Trace,
        compile: impl Fn(Graph) -> Result<Session>,
    ) -> Result<Arc<Session>> {
        self.invalidate(trace);
        let general = match &self.general {
            Some(general) => general.clone(),
            None => {
                let graph = self.graph(trace, &[])?;
                self.candidates = candidates(trace, &graph);
                self.general.insert(Arc::new(compile(graph)?)).clone()
            }
        };
        if self.packed.is_none() {
            self.pack_stable_weights(trace, compile)?;
        }
        let Some(packed) = &mut self.packed else { return Ok(general) };
        packed.runs = packed.runs.saturating_add(1);
        increment(|counts| &mut counts.packed_runs);
        Ok(packed.session.clone())
    }

    /// Compiles the packed session, if any weight has stayed the same for long enough.
    fn pack_stable_weights(&mut self, trace: &Trace, compile: impl Fn(Graph) -> Result<Session>) -> Result<()> {
        let min_repeats = self.min_repeats;
        let is_stable = |candidate: &Candidate| candidate.repeats >= min_repeats;
        if !self.candidates.iter().any(|candidate| candidate.role == InputRole::Weight && is_stable(candidate)) {
            return Ok(());
        }
        let steps: Vec<_> =
            self.candidates.iter().filter(|candidate| is_stable(candidate)).map(|candidate| candidate.step).collect();
        let session = compile(self.graph(trace, &steps)?)?;
        self.packed = Some(PackedSession { session: Arc::new(session), runs: 0 });
        for candidate in &mut self.candidates {
            candidate.is_packed = is_stable(candidate);
        }
        Ok(())
    }

    /// Notes the trace's values, and drops the sessions whose constants differ from them.
    fn invalidate(&mut self, trace: &Trace) {
        let scalars_before = self.constant_scalars.len();
        self.constant_scalars
            .retain(|&(step, value)| matches!(trace.steps[step].state, NodeState::Scalar(now) if now == value));
        let scalar_changed = self.constant_scalars.len() != scalars_before;

        let mut packed_tensor_changed = false;
        for candidate in &mut self.candidates {
            let node = &trace.steps[candidate.step].node;
            if candidate.last.as_ptr() == Arc::as_ptr(node) {
                candidate.repeats = candidate.repeats.saturating_add(1);
            } else {
                candidate.last = Arc::downgrade(node);
                candidate.repeats = 0;
                packed_tensor_changed |= candidate.is_packed;
            }
        }
        if scalar_changed {
            self.general = None;
        }
        if scalar_changed || packed_tensor_changed {
            self.drop_packed();
        }
    }

    /// The trace's graph, with the constant scalars and the steps in `constant_tensors` as constants.
    fn graph(&self, trace: &Trace, constant_tensors: &[usize]) -> Result<Graph> {
        let mut is_constant = vec![false; trace.steps.len()];
        for &step in self.constant_scalars.iter().map(|(step, _)| step).chain(constant_tensors) {
            is_constant[step] = true;
        }
        trace.graph(|step| is_constant[step])
    }

    /// The tensors that the packed session holds copies of, or `None` if any of them has been dropped.
    pub(super) fn packed_tensors(&self) -> Option<Vec<Arc<LazyNode>>> {
        self.candidates
            .iter()
            .filter(|candidate| candidate.is_packed)
            .map(|candidate| candidate.last.upgrade())
            .collect()
    }

    pub(super) fn drop_packed(&mut self) {
        let Some(PackedSession { runs, .. }) = self.packed.take() else { return };
        self.min_repeats =
            if runs < MIN_PACKED_RUNS { self.min_repeats.saturating_mul(4) } else { INITIAL_MIN_REPEATS };
        for candidate in &mut self.candidates {
            candidate.is_packed = false;
            candidate.repeats = 0;
        }
    }
}

fn candidates(trace: &Trace, graph: &Graph) -> Vec<Candidate> {
    let mut candidates = Vec::new();
    for (name, role) in roles(graph) {
        if matches!(role, InputRole::Weight | InputRole::Small)
            && let Ok(step) = name.parse::<usize>()
        {
            let last = Arc::downgrade(&trace.steps[step].node);
            candidates.push(Candidate { step, role, last, repeats: 0, is_packed: false });
        }
    }
    candidates
}
