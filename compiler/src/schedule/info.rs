//! What reports and profiles say of a kernel.

use ferrule_graph::Origin;

/// One step of a run. A step may take several dispatches.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KernelInfo {
    /// What it does, such as `Conv+Add+Max`.
    pub name: String,
    /// The source nodes that it stands for.
    pub origins: Vec<Origin>,
    pub(super) position: usize,
}

impl KernelInfo {
    /// A step called `name`.
    pub fn new(name: impl Into<String>, origins: Vec<Origin>) -> Self {
        Self { name: name.into(), origins, position: 0 }
    }

    /// The position of its first kernel in a schedule.
    pub fn position(&self) -> usize {
        self.position
    }

    /// A step that does this and `other`, whose names `sign` joins.
    pub fn joined(&self, other: &Self, sign: &str) -> Self {
        let added = other.origins.iter().filter(|origin| !self.origins.contains(origin));
        let origins = self.origins.iter().chain(added).cloned().collect();
        Self { name: format!("{} {sign} {}", self.name, other.name), origins, position: self.position }
    }
}
