//! The source node that a graph node came from.

use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

/// A node of the source model, remembered for errors and profiles.
#[derive(Clone, Debug)]
pub struct Origin(Arc<Fields>);

#[derive(Clone, Debug)]
struct Fields {
    name: String,
    operator: String,
    /// For a gather that only checks a condition: the error message for an index that is out of range.
    assertion: Option<String>,
}

impl Origin {
    /// The node called `name`, whose operator the source calls `operator`.
    pub fn new(name: impl Into<String>, operator: impl Into<String>) -> Self {
        Self(Arc::new(Fields { name: name.into(), operator: operator.into(), assertion: None }))
    }

    /// The node's name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// The node's operator.
    pub fn operator(&self) -> &str {
        &self.0.operator
    }

    pub(crate) fn assertion(&self) -> Option<&str> {
        self.0.assertion.as_deref()
    }

    pub(crate) fn asserting(&self, message: &str) -> Self {
        Self(Arc::new(Fields { assertion: Some(message.into()), ..Fields::clone(&self.0) }))
    }

    pub(crate) fn renamed(&self, name: String) -> Self {
        Self(Arc::new(Fields { name, ..Fields::clone(&self.0) }))
    }
}

/// An assertion is part of the same source node as the work that it guards.
impl PartialEq for Origin {
    fn eq(&self, other: &Self) -> bool {
        (self.name(), self.operator()) == (other.name(), other.operator())
    }
}

impl Eq for Origin {}

impl Hash for Origin {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.name(), self.operator()).hash(state);
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "node {:?} ({})", self.name(), self.operator().escape_debug())
    }
}
