//! Computes the size and depth that a model will have once its functions are inlined, without inlining them.

use std::collections::HashMap;

use ferrule_graph::{Result, limits};

use super::{Body, Document};
use crate::error::invalid;

/// Refuses a model whose functions call themselves, or that is too deep or too large with them inlined.
pub(super) fn check(document: &Document) -> Result<()> {
    let InlinedSize { nodes, levels } = Estimator { document, functions: HashMap::new() }.body(&document.main, 0)?;
    if nodes > limits::MAX_NODES {
        return Err(limits::exceeded("the model, with its functions inlined,", limits::MAX_NODES, "nodes"));
    }
    check_nesting(levels)
}

pub(crate) fn check_nesting(levels: usize) -> Result<()> {
    let too_deep = || limits::exceeded("the nesting of subgraphs and functions", limits::MAX_NESTING, "levels");
    if levels > limits::MAX_NESTING { Err(too_deep()) } else { Ok(()) }
}

#[derive(Clone, Copy)]
struct InlinedSize {
    nodes: usize,
    /// The levels of subgraphs and calls inside.
    levels: usize,
}

struct Estimator<'d> {
    document: &'d Document,
    /// `None` for a function that is being measured, so meeting it again is recursion.
    functions: HashMap<&'d str, Option<InlinedSize>>,
}

impl<'d> Estimator<'d> {
    fn body(&mut self, body: &'d Body, depth: usize) -> Result<InlinedSize> {
        check_nesting(depth)?;
        let mut whole = InlinedSize { nodes: body.nodes.len(), levels: 0 };
        for node in &body.nodes {
            let called = self.function(&node.callee, depth + 1).map_err(|error| error.at(&node.origin))?;
            let subgraphs = node.subgraphs().map(|subgraph| self.body(subgraph, depth + 1));
            for inner in subgraphs.chain(called.map(Ok)) {
                let InlinedSize { nodes, levels } = inner?;
                whole = InlinedSize { nodes: whole.nodes.saturating_add(nodes), levels: whole.levels.max(levels + 1) };
            }
        }
        Ok(whole)
    }

    /// `None` if no function has this name.
    fn function(&mut self, name: &'d str, depth: usize) -> Result<Option<InlinedSize>> {
        let Some(function) = self.document.functions.get(name) else { return Ok(None) };
        if let Some(known) = self.functions.get(name) {
            return known.ok_or_else(|| invalid!("the function {name:?} is recursive: it calls itself")).map(Some);
        }
        self.functions.insert(name, None);
        let extent = Some(self.body(&function.body, depth)?);
        self.functions.insert(name, extent);
        Ok(extent)
    }
}
