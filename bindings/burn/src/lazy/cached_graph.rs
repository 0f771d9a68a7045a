//! The compiled forms of one structure, and what may be a constant in them.
//!
//! Numbers start as constants, which passes can match, and become inputs once they are seen to change, as a learning
//! rate does. Tensors start as inputs, and once the same weights have come back a few times, a second, *packed* form
//! holds them as constants. Tensors never change, so the same node means the same elements.

use std::sync::{Arc, Weak};

use ferrule_api::graph::{Graph, Scalar};
use ferrule_api::{Result, Session};

use super::statistics::count;
use super::tensor::{Node, State};
use super::trace::Trace;
use super::weights::{Role, roles};

/// How often weights must come back before they are packed.
const PATIENCE: u32 = 2;

/// A packed form that is lost before this many runs was not worth making, and the next must wait longer.
const WORTHWHILE_RUNS: u32 = 32;

pub(super) struct Program {
    /// The numbers that were the same in every run, by step.
    numbers: Vec<(usize, Scalar)>,
    general: Option<Arc<Session>>,
    candidates: Vec<Candidate>,
    packed: Option<Packed>,
    patience: u32,
}

/// A step whose tensor might become a constant.
struct Candidate {
    step: usize,
    role: Role,
    last: Weak<Node>,
    /// How often in a row it was the same as before.
    repeats: u32,
    is_packed: bool,
}

struct Packed {
    session: Arc<Session>,
    runs: u32,
}

impl Program {
    pub(super) fn new(trace: &Trace) -> Self {
        let steps = trace.steps.iter().enumerate();
        let numbers =
            steps.filter_map(|(i, step)| if let State::Number(value) = step.state { Some((i, value)) } else { None });
        Self { numbers: numbers.collect(), general: None, candidates: Vec::new(), packed: None, patience: PATIENCE }
    }

    /// The fastest form that holds for the trace's values.
    pub(super) fn session(
        &mut self,
        trace: &Trace,
        compile: impl Fn(Graph) -> Result<Session>,
    ) -> Result<Arc<Session>> {
        self.observe(trace);
        let general = match &self.general {
            Some(general) => general.clone(),
            None => {
                let graph = self.graph(trace, &[])?;
                self.candidates = candidates(trace, &graph);
                self.general.insert(Arc::new(compile(graph)?)).clone()
            }
        };
        let is_settled = |candidate: &Candidate| candidate.repeats >= self.patience;
        if self.packed.is_none() && self.candidates.iter().any(|c| c.role == Role::Weight && is_settled(c)) {
            let steps: Vec<_> = self.candidates.iter().filter(|c| is_settled(c)).map(|c| c.step).collect();
            self.packed = Some(Packed { session: Arc::new(compile(self.graph(trace, &steps)?)?), runs: 0 });
            for c in self.candidates.iter_mut() {
                c.is_packed = c.repeats >= self.patience;
            }
        }
        let Some(packed) = &mut self.packed else { return Ok(general) };
        packed.runs = packed.runs.saturating_add(1);
        count(|counts| &mut counts.packed_runs);
        Ok(packed.session.clone())
    }

    /// Drops the forms whose constants the trace contradicts.
    fn observe(&mut self, trace: &Trace) {
        let known = self.numbers.len();
        self.numbers.retain(|&(step, value)| matches!(trace.steps[step].state, State::Number(now) if now == value));
        let mut holds = self.numbers.len() == known;
        self.general.take_if(|_| !holds);
        for candidate in &mut self.candidates {
            let node = &trace.steps[candidate.step].node;
            if candidate.last.as_ptr() == Arc::as_ptr(node) {
                candidate.repeats = candidate.repeats.saturating_add(1);
            } else {
                (candidate.last, candidate.repeats) = (Arc::downgrade(node), 0);
                holds &= !candidate.is_packed;
            }
        }
        if !holds {
            self.unpack();
        }
    }

    fn graph(&self, trace: &Trace, tensors: &[usize]) -> Result<Graph> {
        let mut is_constant = vec![false; trace.steps.len()];
        for &step in self.numbers.iter().map(|(step, _)| step).chain(tensors) {
            is_constant[step] = true;
        }
        trace.graph(|step| is_constant[step])
    }

    /// The tensors that the packed form holds copies of, with `None` for each that is gone.
    pub(super) fn packed_tensors(&self) -> impl Iterator<Item = Option<Arc<Node>>> {
        self.candidates.iter().filter(|candidate| candidate.is_packed).map(|candidate| candidate.last.upgrade())
    }

    pub(super) fn unpack(&mut self) {
        for candidate in self.candidates.iter_mut() {
            candidate.is_packed = false;
        }
        if let Some(Packed { runs, .. }) = self.packed.take() {
            self.patience = if runs < WORTHWHILE_RUNS { self.patience.saturating_mul(4) } else { PATIENCE };
            for candidate in self.candidates.iter_mut() {
                candidate.repeats = 0;
            }
        }
    }
}

fn candidates(trace: &Trace, graph: &Graph) -> Vec<Candidate> {
    let candidate = |(name, role): (&str, Role)| {
        let step: usize = name.parse().ok()?;
        let last = Arc::downgrade(&trace.steps[step].node);
        matches!(role, Role::Weight | Role::Small).then_some(Candidate {
            step,
            role,
            last,
            repeats: 0,
            is_packed: false,
        })
    };
    roles(graph).filter_map(candidate).collect()
}
