//! The reverse sweep over a graph: from the last node to the first, so that a node has all terms of its gradient before
//! its own rule runs.

use std::collections::{BTreeMap, HashMap};

use ferrule_runtime::graph::{Op, Origin, Result, Var};

use super::terms::{Term, sum};
use super::{Contribution, control_flow, vjp};

#[derive(Default)]
pub(super) struct Sweep<'g> {
    /// By a value's index, whether a path of floats leads to it from a source.
    requires_grad: HashMap<usize, bool>,
    /// For each value that was stored by an earlier pass, the node that would compute it. That gets its gradient.
    definitions: HashMap<usize, Var<'g>>,
    /// The nodes that have terms and have not been visited.
    pending: BTreeMap<usize, (Var<'g>, Vec<Term<'g>>)>,
}

/// What takes gradients out of a sweep.
pub(super) trait Collector<'g> {
    /// Sees all `terms` of a node, and returns those that flow on.
    fn visit(&mut self, node: Var<'g>, terms: Vec<Term<'g>>) -> Result<Vec<Term<'g>>>;

    /// Whether it wants the terms of `node` in the form in which they come.
    fn keeps_form(&self, _node: Var<'g>) -> bool {
        false
    }
}

impl<'g> Sweep<'g> {
    /// Asks for the gradient of `source`.
    pub(super) fn add_source(&mut self, source: Var<'g>) {
        self.requires_grad.insert(source.index(), true);
    }

    /// Says that `stored` has the value of `definition`, which then need not be computed.
    pub(super) fn define(&mut self, stored: Var<'g>, definition: Var<'g>) {
        self.definitions.insert(stored.index(), definition);
    }

    /// Sends the `seeds`, each a value and its gradient, back to the sources.
    pub(super) fn run(mut self, seeds: &[(Var<'g>, Var<'g>)], collector: &mut dyn Collector<'g>) -> Result<()> {
        let Some((first, _)) = seeds.first() else { return Ok(()) };
        let g = first.builder();
        let origins = g.origins();
        for &(value, gradient) in seeds {
            self.add((value, Term::Dense(gradient)), collector)?;
        }
        while let Some((_, (node, terms))) = self.pending.pop_last() {
            let origin = node.origins().remove(0);
            g.set_origin(Origin::new(format!("gradient of {}", origin.name()), origin.operator()));
            let terms = collector.visit(node, terms)?;
            for contribution in self.contributions(node, terms).map_err(|error| error.at(&origin))? {
                self.add(contribution, collector)?;
            }
        }
        g.set_origins(&origins);
        Ok(())
    }

    fn contributions(&mut self, node: Var<'g>, terms: Vec<Term<'g>>) -> Result<Vec<Contribution<'g>>> {
        let needs_grad: Vec<bool> = self.operands(node).into_iter().map(|input| self.requires_grad(input)).collect();
        if terms.is_empty() || !needs_grad.contains(&true) {
            return Ok(Vec::new());
        }
        if let Some(&definition) = self.definitions.get(&node.index()) {
            return Ok(terms.into_iter().map(|term| (definition, term)).collect());
        }
        match node.op() {
            Op::Control(control) => control_flow::vjp(node, &control, terms, &needs_grad),
            _ => vjp(node, sum(node, terms)?, &needs_grad),
        }
    }

    /// A term that is written out is added at once, so that its memory is free again. It stays the first.
    fn add(&mut self, (value, term): Contribution<'g>, collector: &dyn Collector<'g>) -> Result<()> {
        let terms = &mut self.pending.entry(value.index()).or_insert((value, Vec::new())).1;
        if term.is_compact() || (!matches!(term, Term::Dense(_)) && collector.keeps_form(value)) {
            terms.push(term);
            return Ok(());
        }
        let gradient = sum(value, vec![term])?;
        match terms.first_mut() {
            Some(Term::Dense(total)) => *total = (*total + gradient)?,
            _ => terms.insert(0, Term::Dense(gradient)),
        }
        Ok(())
    }

    fn operands(&self, node: Var<'g>) -> Vec<Var<'g>> {
        self.definitions.get(&node.index()).map_or_else(|| node.inputs(), |&definition| vec![definition])
    }

    /// A depth-first search with its own stack, since recursion would overflow on a long graph.
    fn requires_grad(&mut self, value: Var<'g>) -> bool {
        let mut stack = vec![value];
        while let Some(&top) = stack.last() {
            if self.requires_grad.contains_key(&top.index()) {
                stack.pop();
                continue;
            }
            let carries_gradient = top.dtype().is_float() || matches!(top.op(), Op::Control(_));
            let inputs = if carries_gradient { self.operands(top) } else { Vec::new() };
            let unknown: Vec<_> =
                inputs.iter().filter(|input| !self.requires_grad.contains_key(&input.index())).collect();
            if unknown.is_empty() {
                let is_required = inputs.iter().any(|input| self.requires_grad[&input.index()]);
                self.requires_grad.insert(top.index(), is_required);
            }
            stack.extend(unknown);
        }
        self.requires_grad[&value.index()]
    }
}

/// Collects the gradients of some values, by their indices.
#[derive(Default)]
pub(super) struct Totals<'g>(pub(super) HashMap<usize, Option<Var<'g>>>);

impl<'g> Collector<'g> for Totals<'g> {
    fn visit(&mut self, node: Var<'g>, terms: Vec<Term<'g>>) -> Result<Vec<Term<'g>>> {
        let Some(total) = self.0.get_mut(&node.index()).filter(|_| !terms.is_empty()) else { return Ok(terms) };
        let gradient = sum(node, terms)?;
        *total = Some(super::accumulate(*total, gradient)?);
        Ok(vec![Term::Dense(gradient)])
    }
}
