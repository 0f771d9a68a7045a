//! A loop each of whose passes is a backward pass, and the gradients that it gives to values outside it.
//!
//! A gradient that is dense is added up from pass to pass. A gather and a matmul by a weight would make that slow: each
//! pass would write all of a long sequence, or all of a matrix for one batch's rows. So the loop only stacks their small
//! operands, and one scatter or one matmul after it does the work of all passes.

use std::collections::HashMap;

use ferrule_runtime::graph::{LoopBody, Op, Result, Shape, Size, Var, View};

use super::sweep::{Collector, Sweep, Totals};
use super::terms::{Term, sum};
use super::{Contribution, zeros_like};

/// A term that the loop gives to a value outside. The numbers are positions among its results.
pub(super) enum Outcome<'g> {
    Total {
        value: Var<'g>,
        result: usize,
    },
    /// Each pass read the row of its own number, and there are as many passes as rows.
    AllRows {
        value: Var<'g>,
        axis: usize,
        gradient: Stack,
    },
    Rows {
        value: Var<'g>,
        axis: usize,
        indices: Stack,
        gradient: Stack,
    },
    Product {
        value: Var<'g>,
        left: Stack,
        gradient: Stack,
    },
}

/// A value of all passes. What is stacked is the value before any reshape, so that two terms can share it.
pub(super) struct Stack {
    result: usize,
    item: Shape<Size>,
}

impl Stack {
    fn of(body: &LoopBody<'_>, value: Var<'_>) -> Result<Self> {
        let source = if value.op() == Op::View(View::Reshape) { value.inputs()[0] } else { value };
        let varies = source.shape().iter().any(|size| body.builder().depends_on_data(size));
        Ok(Self { result: body.stack(if varies { value } else { source })?, item: value.shape() })
    }

    fn among<'g>(&self, results: &[Var<'g>]) -> Result<Var<'g>> {
        let all = results[self.result];
        all.reshape([&all.shape()[..1], &self.item].concat())
    }
}

impl<'g> Outcome<'g> {
    pub(super) fn contribution(&self, results: &[Var<'g>]) -> Result<Contribution<'g>> {
        Ok(match self {
            &Self::Total { value, result } => (value, Term::Dense(results[result])),
            &Self::AllRows { value, axis, ref gradient } => {
                let rows = gradient.among(results)?.squeeze(&[1 + axis as i64])?.flip(0)?;
                (value, Term::Dense(moved_from_the_front(rows, axis)?))
            }
            &Self::Rows { value, axis, ref indices, ref gradient } => {
                let rows = moved_from_the_front(gradient.among(results)?, axis)?;
                (value, Term::gathered(value, axis, indices.among(results)?, rows)?)
            }
            Self::Product { value, left, gradient } => {
                let left = left.among(results)?.flatten(0, 1)?;
                (*value, Term::Product { left, gradient: gradient.among(results)?.flatten(0, 1)? })
            }
        })
    }
}

/// Makes the first axis number `axis`.
fn moved_from_the_front(x: Var<'_>, axis: usize) -> Result<Var<'_>> {
    x.permute(&(1..=axis).chain([0]).chain(axis + 1..x.rank()).collect::<Vec<_>>())
}

/// The backward pass in the body of such a loop.
pub(super) struct BackwardLoop<'b, 'g> {
    body: &'b LoopBody<'g>,
    sweep: Sweep<'b>,
    /// The captured values that need a gradient, by their indices inside.
    captured: HashMap<usize, Var<'g>>,
    totals: Totals<'b>,
    outcomes: Vec<Outcome<'g>>,
    /// If it goes through the passes of another loop from the last to the first: the number of that pass, and of all.
    pub(super) countdown: Option<(Var<'b>, Size)>,
}

impl<'b, 'g> BackwardLoop<'b, 'g> {
    pub(super) fn new(body: &'b LoopBody<'g>) -> Self {
        Self {
            body,
            sweep: Sweep::default(),
            captured: HashMap::new(),
            totals: Totals::default(),
            outcomes: Vec::new(),
            countdown: None,
        }
    }

    /// Brings a value into the body, and asks for its gradient if it `needs_grad`.
    pub(super) fn capture(&mut self, value: Var<'g>, needs_grad: bool) -> Result<Var<'b>> {
        let inside = self.body.capture(value)?;
        if needs_grad {
            self.sweep.add_source(inside);
            self.captured.insert(inside.index(), value);
        }
        Ok(inside)
    }

    /// Asks for the gradient of a value of the body.
    pub(super) fn add_source(&mut self, value: Var<'b>) {
        self.sweep.add_source(value);
        self.totals.0.insert(value.index(), None);
    }

    /// See [`Sweep::define`].
    pub(super) fn define(&mut self, stored: Var<'b>, definition: Var<'b>) {
        self.sweep.define(stored, definition);
    }

    /// Sends the `seeds` back. Gives the gradients of the body's own sources, and what the values outside get.
    pub(super) fn run(mut self, seeds: &[(Var<'b>, Var<'b>)]) -> Result<(Totals<'b>, Vec<Outcome<'g>>)> {
        std::mem::take(&mut self.sweep).run(seeds, &mut self)?;
        Ok((self.totals, self.outcomes))
    }

    /// Whether `value` has the same shape in every pass.
    pub(super) fn has_one_shape(&self, value: Var<'b>) -> bool {
        !value.shape().iter().any(|size| self.varies(size))
    }

    fn varies(&self, size: &Size) -> bool {
        self.body.builder().depends_on_data(size)
    }

    /// The view by which `node` is the same part of a captured value in every pass, if it is.
    fn steady_view(&self, node: Var<'b>) -> Option<View> {
        let Op::View(view) = node.op() else { return None };
        let moves = matches!(&view, View::Slice { start, .. } if self.varies(start));
        if moves || view == View::Broadcast || !self.has_one_shape(node) { None } else { Some(view) }
    }

    /// The value outside that `node`, a captured value or a steady view of one, stands for.
    fn outside(&self, node: Var<'b>) -> Result<Var<'g>> {
        match self.steady_view(node) {
            Some(view) => self.outside(node.inputs()[0])?.apply_view(view, node.shape()),
            None => Ok(self.captured[&node.index()]),
        }
    }

    /// Whether `indices` is the number of the pass, among `rows` passes.
    fn counts_down(&self, indices: Var<'b>, rows: &Size) -> bool {
        let is_pass = |pass: Var<'b>| indices.op_and_input() == (Op::View(View::Reshape), Some(pass));
        self.countdown.as_ref().is_some_and(|(pass, passes)| is_pass(*pass) && passes == rows)
    }

    /// Makes `term` of `node` a matter for after the loop, or gives it back.
    fn hoist(&mut self, node: Var<'b>, term: Term<'b>) -> Result<Option<Term<'b>>> {
        let is_moving = matches!(&term, Term::Slice { start, .. } if self.varies(start));
        let outcome = match if is_moving { term.clone().by_rows()? } else { term.clone() } {
            Term::Rows { axis, indices, gradient } if self.counts_down(indices, &node.shape()[axis]) => {
                Outcome::AllRows { value: self.outside(node)?, axis, gradient: Stack::of(self.body, gradient)? }
            }
            Term::Rows { axis, indices, gradient } if self.has_one_shape(gradient) => {
                let indices = Stack::of(self.body, indices)?;
                Outcome::Rows { value: self.outside(node)?, axis, indices, gradient: Stack::of(self.body, gradient)? }
            }
            Term::Product { left, gradient } if self.has_one_shape(gradient) => {
                let left = Stack::of(self.body, left)?;
                Outcome::Product { value: self.outside(node)?, left, gradient: Stack::of(self.body, gradient)? }
            }
            _ => return Ok(Some(term)),
        };
        self.outcomes.push(outcome);
        Ok(None)
    }
}

impl<'b> Collector<'b> for BackwardLoop<'b, '_> {
    fn visit(&mut self, node: Var<'b>, terms: Vec<Term<'b>>) -> Result<Vec<Term<'b>>> {
        if !self.keeps_form(node) {
            return self.totals.visit(node, terms);
        }
        let mut others = Vec::new();
        for term in terms {
            others.extend(self.hoist(node, term)?);
        }
        let Some(&value) = self.captured.get(&node.index()).filter(|_| !others.is_empty()) else { return Ok(others) };
        let total = self.body.carry(zeros_like(value)?)?;
        let result = self.body.update(total, (total + sum(node, others)?)?)?;
        self.outcomes.push(Outcome::Total { value, result });
        Ok(Vec::new())
    }

    fn keeps_form(&self, mut node: Var<'b>) -> bool {
        while self.steady_view(node).is_some() {
            node = node.inputs()[0];
        }
        self.captured.contains_key(&node.index())
    }
}
