//! Decides which nodes of a graph ferrule claims.
//!
//! A node is a candidate if ferrule has its operator and its types. The candidates are grouped, and each group is
//! imported as a trial. A node that the importer refuses is left to ONNX Runtime, as is one whose sequence or
//! optional cannot cross its partition's border. Then the rest is grouped again.

#![allow(unsafe_code, reason = "a trial reads the weights in ONNX Runtime's memory")]

use std::collections::{BTreeMap, HashMap, HashSet};

use ferrule_api::graph::{self, Source};
use ferrule_api::onnx::{self, AttributeValue, Model, NodeDefinition};

use crate::error::{Error, Result};
use crate::grouping::partition_numbers;
use crate::ort::{self, Graph, Node, ValueInfo};
use crate::translate::Translator;

/// The first release that gives a partition the values which its bodies capture. Before it, ONNX Runtime runs the
/// branches and loops, and we claim what is in their bodies.
const RELEASE_WITH_CAPTURES: u32 = 27;

#[derive(Default)]
pub(crate) struct Claim<'g> {
    pub(crate) partitions: Vec<Vec<Node<'g>>>,
    /// The nodes that no provider has yet and that we do not take, each with the reason.
    pub(crate) left: Vec<(Node<'g>, String)>,
}

pub(crate) fn claim(graph: Graph<'_>, has_gpu_memory: bool) -> Result<Claim<'_>> {
    // ONNX Runtime offers a body before its node, which we could no longer take whole if we took a part of it now.
    if let Some(parent) = graph.parent()?
        && objection(parent)?.is_none()
    {
        return Ok(Claim::default());
    }
    let mut search = Search::new(graph)?;
    loop {
        let groups = search.groups();
        let mut refusals = search.border_refusals(&groups, has_gpu_memory)?;
        if refusals.is_empty() {
            for group in &groups {
                refusals.extend(search.import_refusals(group)?);
            }
        }
        if refusals.is_empty() {
            return search.finish(&groups);
        }
        for (node, reason) in refusals {
            search.refusals[node] = Some(reason);
        }
    }
}

/// Why a node is no candidate.
fn objection(node: Node<'_>) -> Result<Option<String>> {
    let operator = node.operator()?;
    if node.is_assigned()? {
        return Ok(Some(format!("a provider has {operator} already")));
    }
    if !onnx::has_operator(&node.domain()?, &operator) {
        return Ok(Some(format!("ferrule lacks the operator {operator}")));
    }
    for value in node.inputs()?.into_iter().chain(node.outputs()?).flatten() {
        if value.port()?.is_none() {
            return Ok(Some(format!("{:?} is neither a tensor of a known type nor a list of such", value.name()?)));
        }
    }
    for (_, body) in node.bodies()? {
        if ort::release() < RELEASE_WITH_CAPTURES {
            return Ok(Some(format!("taking a node with its bodies needs ONNX Runtime 1.{RELEASE_WITH_CAPTURES}")));
        }
        for inner in body.nodes()? {
            if let Some(reason) = objection(inner)? {
                return Ok(Some(reason));
            }
        }
    }
    Ok(None)
}

/// A value, with the positions of the nodes at its ends. `None` is the graph's own input or output.
struct Edge<'g> {
    value: ValueInfo<'g>,
    from: Option<usize>,
    to: Option<usize>,
}

/// Nodes by position, each with why it is left out.
type Refusals = Vec<(usize, String)>;

struct Search<'g> {
    translator: Translator,
    opsets: BTreeMap<String, i64>,
    nodes: Vec<Node<'g>>,
    edges: Vec<Edge<'g>>,
    sources: Vec<Vec<usize>>,
    refusals: Vec<Option<String>>,
    /// The groups that have passed their trial.
    accepted: HashSet<Vec<usize>>,
}

impl<'g> Search<'g> {
    fn new(graph: Graph<'g>) -> Result<Self> {
        let nodes = graph.nodes()?;
        let mut producers = HashMap::new();
        let mut edges = Vec::new();
        let mut sources = vec![Vec::new(); nodes.len()];
        for (position, node) in nodes.iter().enumerate() {
            for value in node.reads()? {
                let from = producers.get(&value.name()?).copied();
                sources[position].extend(from);
                edges.push(Edge { value, from, to: Some(position) });
            }
            for value in node.outputs()?.into_iter().flatten() {
                producers.insert(value.name()?, position);
            }
        }
        for value in graph.outputs()? {
            edges.push(Edge { value, from: producers.get(&value.name()?).copied(), to: None });
        }
        Ok(Self {
            // SAFETY: a trial drops its model, and so no weight outlives the search, which borrows the graph.
            translator: unsafe { Translator::new(graph) }?,
            opsets: graph.opsets()?,
            refusals: nodes.iter().map(|&node| objection(node)).collect::<Result<_>>()?,
            nodes,
            edges,
            sources,
            accepted: HashSet::new(),
        })
    }

    fn groups(&self) -> Vec<Vec<usize>> {
        let is_ours: Vec<bool> = self.refusals.iter().map(Option::is_none).collect();
        let mut groups = BTreeMap::<usize, Vec<usize>>::new();
        for (node, number) in partition_numbers(&self.sources, &is_ours).into_iter().enumerate() {
            if let Some(number) = number {
                groups.entry(number).or_default().push(node);
            }
        }
        groups.into_values().collect()
    }

    /// A plugin can write only tensors. It can read optionals too, and sequences in host memory.
    fn border_refusals(&self, groups: &[Vec<usize>], has_gpu_memory: bool) -> Result<Refusals> {
        let mut group_of = HashMap::new();
        for (number, group) in groups.iter().enumerate() {
            group_of.extend(group.iter().map(|&node| (Some(node), number)));
        }
        let mut refusals = Vec::new();
        for edge in self.edges.iter().filter(|edge| group_of.get(&edge.from) != group_of.get(&edge.to)) {
            let port = edge.value.port()?.filter(|port| port.dtype.is_some());
            let can_write = port.as_ref().is_some_and(|port| !port.sequence && !port.optional);
            let can_read = port.is_some_and(|port| !port.sequence || !has_gpu_memory);
            for (end, can_pass) in [(edge.from, can_write), (edge.to, can_read)] {
                if let Some(node) = end.filter(|_| !can_pass && group_of.contains_key(&end)) {
                    let name = edge.value.name()?;
                    refusals.push((node, format!("{name:?} would cross a partition's border, and is no tensor")));
                }
            }
        }
        Ok(refusals)
    }

    fn import_refusals(&mut self, group: &[usize]) -> Result<Refusals> {
        if self.accepted.contains(group) {
            return Ok(Vec::new());
        }
        let outputs = self.outputs_of(group)?;
        if outputs.is_empty() {
            return Ok(group.iter().map(|&node| (node, "nothing reads its results".into())).collect());
        }
        let mut refusals = Vec::new();
        if let Err(failure) = self.try_import(group, &outputs) {
            // The importer stops at the first node that it refuses, or that it cannot lower without real inputs. Trying
            // the nodes one by one finds the others.
            for &node in group {
                let outputs = self.nodes[node].outputs()?.into_iter().flatten().map(ValueInfo::name);
                if let Err(Failure::Unsupported { reason, .. }) =
                    self.try_import(&[node], &outputs.collect::<Result<Vec<_>>>()?)
                {
                    refusals.push((node, reason));
                }
            }
            if let Failure::Unsupported { culprits, reason } | Failure::Invalid { culprits, reason } = failure
                && refusals.is_empty()
            {
                refusals.extend(culprits.into_iter().map(|node| (node, reason.clone())));
            }
        }
        if refusals.is_empty() {
            self.accepted.insert(group.to_vec());
        }
        Ok(refusals)
    }

    /// The values of a group, which is sorted, that are read outside it.
    fn outputs_of(&self, group: &[usize]) -> Result<Vec<String>> {
        let is_inside = |end: Option<usize>| end.is_some_and(|node| group.binary_search(&node).is_ok());
        let leaving = self.edges.iter().filter(|edge| is_inside(edge.from) && !is_inside(edge.to));
        let mut names = leaving.map(|edge| edge.value.name()).collect::<Result<Vec<_>>>()?;
        names.sort();
        names.dedup();
        Ok(names)
    }

    fn try_import(&mut self, group: &[usize], outputs: &[String]) -> Result<(), Failure> {
        let unreadable = |error: Error| Failure::Unsupported { culprits: group.to_vec(), reason: error.to_string() };
        let nodes: Vec<Node<'g>> = group.iter().map(|&node| self.nodes[node]).collect();
        let definition = self.translator.partition(&nodes, outputs).map_err(unreadable)?;
        let model = Model::from_definition(&definition, &self.opsets).map_err(|error| unreadable(error.into()))?;
        let Err(error) = model.graph(None) else { return Ok(()) };
        let mut culprits = Vec::new();
        if let graph::Error::Node { origin, .. } = &error {
            let named = group.iter().zip(&definition.nodes).filter(|(_, node)| has_node(node, origin.name()));
            culprits.extend(named.map(|(&position, _)| position));
        }
        if culprits.is_empty() {
            culprits = group.to_vec();
        }
        let reason = error.to_string();
        Err(match error.cause() {
            graph::Error::NeedsExample => Failure::NeedsInputs,
            graph::Error::Unsupported(_) => Failure::Unsupported { culprits, reason },
            _ => Failure::Invalid { culprits, reason },
        })
    }

    fn finish(self, groups: &[Vec<usize>]) -> Result<Claim<'g>> {
        let partitions = groups.iter().map(|group| group.iter().map(|&node| self.nodes[node]).collect()).collect();
        let mut left = Vec::new();
        for (&node, refusal) in self.nodes.iter().zip(self.refusals) {
            if let Some(reason) = refusal
                && !node.is_assigned()?
            {
                left.push((node, reason));
            }
        }
        Ok(Claim { partitions, left })
    }
}

/// How a trial fails.
enum Failure {
    /// The graph's form depends on its inputs, so it is built in its first run.
    NeedsInputs,
    Unsupported {
        culprits: Vec<usize>,
        reason: String,
    },
    /// ferrule finds a fault in the model. ONNX Runtime may be more lenient, or else it reports that itself.
    Invalid {
        culprits: Vec<usize>,
        reason: String,
    },
}

/// Whether the importer knows `node`, or one in its bodies, by this name.
fn has_node(node: &NodeDefinition, name: &str) -> bool {
    let own = [&node.name].into_iter().chain(&node.outputs).find(|own| !own.is_empty());
    let in_body = |attribute: &AttributeValue| match attribute {
        AttributeValue::Graph(body) => body.nodes.iter().any(|inner| has_node(inner, name)),
        _ => false,
    };
    own.is_some_and(|own| own == name) || node.attributes.values().any(in_body)
}
