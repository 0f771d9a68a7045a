//! Guards: relations between sizes that a graph assumes, and that are checked when its symbols are bound.

use std::fmt;

use super::{Bindings, Size};
use crate::{Error, Origin, Result};

/// How two sizes compare.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Relation {
    /// `=`
    Equal,
    /// `≠`
    Unequal,
    /// `≤`
    AtMost,
    /// `>`
    Above,
}

impl Relation {
    pub(crate) fn negated(self) -> Self {
        match self {
            Self::Equal => Self::Unequal,
            Self::Unequal => Self::Equal,
            Self::AtMost => Self::Above,
            Self::Above => Self::AtMost,
        }
    }

    pub(crate) fn holds(self, left: i64, right: i64) -> bool {
        match self {
            Self::Equal => left == right,
            Self::Unequal => left != right,
            Self::AtMost => left <= right,
            Self::Above => left > right,
        }
    }

    /// Whether the relation holds, if that is the same for all values of the symbols.
    pub(crate) fn decided(self, left: &Size, right: &Size) -> Option<bool> {
        if let (Some(left), Some(right)) = (left.known(), right.known()) {
            return Some(self.holds(left, right));
        }
        let (low, high) = (left - right).bounds().into_inner();
        let answers = [low, 0.clamp(low, high), high].map(|difference| self.holds(difference, 0));
        answers.iter().all(|&answer| answer == answers[0]).then_some(answers[0])
    }
}

impl fmt::Display for Relation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Equal => "=",
            Self::Unequal => "≠",
            Self::AtMost => "≤",
            Self::Above => ">",
        })
    }
}

/// An assumption of a graph: `left relation right`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Guard {
    /// One size.
    pub left: Size,
    /// How it compares to the other.
    pub relation: Relation,
    /// The other size.
    pub right: Size,
    /// The node that first relied on it.
    pub origin: Option<Origin>,
}

impl Guard {
    /// A guard whose symbols are not all bound yet passes.
    pub(crate) fn check(&self, bindings: &Bindings) -> Result<()> {
        let Some((left, right)) = self.left.eval(bindings).zip(self.right.eval(bindings)) else { return Ok(()) };
        if self.relation.holds(left, right) {
            return Ok(());
        }
        let error = Error::Invalid(format!("needs {self}, but {left} {} {right}", self.relation.negated()));
        Err(match &self.origin {
            Some(origin) => error.at(origin),
            None => error,
        })
    }
}

impl fmt::Display for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {}", self.left, self.relation, self.right)
    }
}
