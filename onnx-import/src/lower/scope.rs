//! Running a body: looking up names, and inlining subgraphs and functions.

use std::cell::LazyCell;
use std::collections::HashMap;
use std::sync::Arc;

use ferrule_graph::{Origin, Result, limits, tensor_core};

use super::{Call, Context, Value};
use crate::error::{ensure, invalid, unsupported};
use crate::file::{Attribute, Body, Document, Function, Node, Opsets, check_nesting};
use crate::ops;

/// The name of a node in a function is cut to its last so many bytes, since each call copies it.
const MAX_NAME_BYTES: usize = 1024;

pub(super) type Attributes<'g> = Vec<(&'g str, &'g Attribute)>;

/// One run of a body.
pub(super) struct Scope<'s, 'g> {
    pub(super) context: &'s Context<'g>,
    body: &'g Body,
    values: HashMap<&'g str, Value<'g>>,
    /// The scope whose names are visible too.
    outer: Option<&'s Scope<'s, 'g>>,
    opsets: &'g Opsets,
    /// The attributes of the function call that this is part of.
    arguments: Attributes<'g>,
    /// The calls that led here, which tell apart the nodes of a function that is called twice.
    prefix: String,
    depth: usize,
}

/// What a subgraph needs of its scope, besides values, to be lowered after that scope has gone.
pub(super) struct ScopeSnapshot {
    pub(super) document: Arc<Document>,
    pub(super) nesting: usize,
    opsets: Opsets,
    arguments: Vec<(String, Attribute)>,
    prefix: String,
    depth: usize,
}

impl<'s, 'g> Scope<'s, 'g> {
    pub(super) fn main(context: &'s Context<'g>) -> Self {
        let body = &context.document.main;
        let opsets = &context.document.opsets;
        Self {
            context,
            body,
            values: HashMap::new(),
            outer: None,
            opsets,
            arguments: Vec::new(),
            prefix: String::new(),
            depth: 0,
        }
    }

    /// A scope for a subgraph of one of this scope's nodes.
    pub(super) fn inner(&'s self, body: &'g Body) -> Self {
        let arguments = self.arguments.clone();
        let prefix = self.prefix.clone();
        Self { body, values: HashMap::new(), outer: Some(self), arguments, prefix, depth: self.depth + 1, ..*self }
    }

    pub(super) fn snapshot(&self) -> ScopeSnapshot {
        ScopeSnapshot {
            document: self.context.document.clone(),
            nesting: self.context.nesting,
            opsets: self.opsets.clone(),
            arguments: self.arguments.iter().map(|&(name, value)| (name.into(), value.clone())).collect(),
            prefix: self.prefix.clone(),
            depth: self.depth,
        }
    }

    /// A scope for a subgraph that becomes a graph of its own.
    pub(super) fn detached(context: &'s Context<'g>, body: &'g Body, around: &'g ScopeSnapshot) -> Self {
        let arguments = around.arguments.iter().map(|(name, value)| (name.as_str(), value)).collect();
        let opsets = &around.opsets;
        let prefix = around.prefix.clone();
        let depth = around.depth + 1;
        Self { context, body, values: HashMap::new(), outer: None, opsets, arguments, prefix, depth }
    }

    pub(super) fn define(&mut self, name: &'g str, value: Value<'g>) {
        self.values.insert(name, value);
    }

    /// The version of the operator set `domain`.
    pub(super) fn opset(&self, domain: &str) -> Option<i64> {
        self.opsets.get(domain).or(self.context.document.opsets.get(domain)).copied()
    }

    /// Lowers the body and gives its outputs.
    pub(super) fn run(self, inputs: Vec<Option<Value<'g>>>) -> Result<Vec<Value<'g>>> {
        let outputs: Vec<&str> = self.body.outputs.iter().map(|output| output.port.name.as_str()).collect();
        self.run_for(inputs, &outputs)
    }

    /// Lowers the nodes that the values called `outputs` depend on, and gives those.
    pub(super) fn run_for(mut self, inputs: Vec<Option<Value<'g>>>, outputs: &[&str]) -> Result<Vec<Value<'g>>> {
        let body = self.body;
        check_nesting(self.depth)?;
        ensure!(inputs.len() <= body.inputs.len(), "{} inputs are given for {}", inputs.len(), body.inputs.len());
        tensor_core::limits::check()?;
        let lowered = &self.context.lowered;
        let earlier = lowered.get();
        lowered.set(earlier + body.nodes.len() + 1);
        if earlier >= limits::MAX_NODES {
            return Err(limits::exceeded("the model, with its loops unrolled,", limits::MAX_NODES, "nodes"));
        }
        let given = body.inputs.iter().zip(inputs);
        self.values.extend(given.filter_map(|(declared, value)| Some((declared.port.name.as_str(), value?))));
        let last_reads = LazyCell::new(|| {
            let reads =
                body.needed_for(outputs).zip(0..).flat_map(|(node, at)| node.reads().map(move |name| (&**name, at)));
            reads.chain(outputs.iter().map(|&name| (name, usize::MAX))).collect::<HashMap<&str, usize>>()
        });
        for (position, node) in body.needed_for(outputs).enumerate() {
            let origin = match self.prefix.as_str() {
                "" => node.origin.clone(),
                prefix => {
                    Origin::new([ending(prefix), ending(node.origin.name())].concat(), ending(node.origin.operator()))
                }
            };
            self.lower(node, &origin).map_err(|error| error.at(&origin))?;
            // Each change of a sequence copies it, so old ones must not pile up.
            for name in node.reads().map(String::as_str) {
                if matches!(self.values.get(name), Some(Value::Sequence(_))) && last_reads[name] == position {
                    self.values.remove(name);
                }
            }
        }
        let output = |name: &str| self.find(name)?.ok_or_else(|| invalid!("the output {name:?} has no value"));
        outputs.iter().map(|name| output(name)).collect()
    }

    /// `None` for an input that is left out, here or in the call of a function.
    pub(super) fn find(&self, name: &str) -> Result<Option<Value<'g>>> {
        if let Some(value) = self.values.get(name) {
            return Ok(Some(value.clone()));
        }
        if let Some(stored) = self.body.weights.get(name) {
            return self.context.constant(stored).map(Some);
        }
        self.outer.map_or(Ok(None), |outer| outer.find(name))
    }

    fn lower(&mut self, node: &'g Node, origin: &Origin) -> Result<()> {
        let context = self.context;
        context.g.set_origin(origin.clone());
        let input = |name: &String| if name.is_empty() { Ok(None) } else { self.find(name) };
        let inputs = node.inputs.iter().map(input).collect::<Result<_>>()?;
        let call = |inputs| Call::new(self, node, origin, inputs, self.attributes(node));
        let results =
            match (context.document.registered.get(&node.callee), context.document.functions.get(&node.callee)) {
                (Some(own), _) => {
                    call(inputs)?.apply(|c| Ok(own(&crate::Node(c))?.into_iter().map(Value::from).collect()))?
                }
                (None, Some(function)) => self.inline(function, node, origin)?.run(inputs)?,
                (None, None) => {
                    let operator = ops::find(&node.callee).ok_or_else(|| unsupported!("the operator"))?;
                    call(inputs)?.apply(|c| operator.lower(c))?
                }
            };
        let wanted = node.outputs.iter().rposition(|name| !name.is_empty()).map_or(0, |last| last + 1);
        ensure!(wanted <= results.len(), "it has {wanted} outputs, but the operator gives {}", results.len());
        self.values.extend(node.outputs.iter().map(String::as_str).zip(results));
        Ok(())
    }

    fn inline(&self, function: &'g Function, node: &'g Node, origin: &Origin) -> Result<Self> {
        // Such a graph would look its names up where it is used, and not where it is written.
        if node.subgraphs().any(|graph| !graph.captures.is_empty()) {
            return Err(unsupported!("giving a function a graph that reads the caller's values"));
        }
        let defaults = function.defaults.iter().map(|(name, value)| (name.as_str(), value));
        Ok(Self {
            context: self.context,
            body: &function.body,
            values: HashMap::new(),
            outer: None,
            opsets: &function.opsets,
            arguments: self.attributes(node).into_iter().chain(defaults).collect(),
            prefix: format!("{}/", origin.name()),
            depth: self.depth + 1,
        })
    }

    /// The node's attributes. One that refers to an argument which was not given is left out.
    fn attributes(&self, node: &'g Node) -> Attributes<'g> {
        let resolve = |attribute: &'g Attribute| match attribute {
            Attribute::Reference(to) => self.arguments.iter().find(|(name, _)| name == to).map(|(_, value)| *value),
            _ => Some(attribute),
        };
        node.attributes.iter().filter_map(|(name, attribute)| Some((name.as_str(), resolve(attribute)?))).collect()
    }
}

fn ending(name: &str) -> &str {
    &name[name.ceil_char_boundary(name.len().saturating_sub(MAX_NAME_BYTES))..]
}
