//! Sorts nodes topologically. The format demands that order, but published models do not always keep it.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap, HashMap, HashSet};

use ferrule_graph::Result;

use super::Body;
use crate::error::{ensure, invalid};

/// Sorts the nodes, keeping the file's order where possible, and finds what the body captures from outer graphs.
pub(super) fn arrange(mut body: Body) -> Result<Body> {
    let given = given(&body)?;
    let producers = producers(&body, &given)?;
    let order = topological_order(&body, &producers)?;

    let read = body.nodes.iter().flat_map(|node| node.reads()).chain(body.outputs.iter().map(|out| &out.port.name));
    let is_outer = |name: &&String| !given.contains(name) && !producers.contains_key(name.as_str());
    body.captures = read.filter(is_outer).cloned().collect::<BTreeSet<_>>().into_iter().collect();

    let mut nodes: Vec<_> = body.nodes.into_iter().map(Some).collect();
    body.nodes = order.into_iter().filter_map(|index| nodes[index].take()).collect();
    let constants =
        body.nodes.iter().zip(0..).filter_map(|(node, position)| Some((node.constant()?.clone(), position)));
    body.constants = constants.collect();
    Ok(body)
}

/// Checks that a body which has no graph around it reads only what it defines.
pub(super) fn check_is_closed(body: &Body) -> Result<()> {
    let Some(name) = body.captures.first() else { return Ok(()) };
    Err(match body.nodes.iter().find(|node| node.reads().any(|read| read == name)) {
        Some(node) => invalid!("it reads {name:?}, which nothing defines").at(&node.origin),
        None => invalid!("nothing defines the output {name:?}"),
    })
}

/// The names of the inputs and the initialisers.
fn given(body: &Body) -> Result<HashSet<&String>> {
    let mut given = HashSet::new();
    for name in body.inputs.iter().map(|input| &input.port.name) {
        ensure!(given.insert(name) || name.is_empty(), "two inputs are called {name:?}");
    }
    given.extend(body.weights.keys());
    Ok(given)
}

/// A `Constant` may repeat a name that is given, as it does where a converter has written a weight in both ways.
fn producers<'b>(body: &'b Body, given: &HashSet<&String>) -> Result<HashMap<&'b str, usize>> {
    let mut producers = HashMap::new();
    for (index, node) in body.nodes.iter().enumerate() {
        for name in node.outputs.iter().filter(|name| !name.is_empty()) {
            if producers.insert(name.as_str(), index).is_some() || given.contains(name) && node.constant().is_none() {
                return Err(invalid!("the value {name:?} is defined twice").at(&node.origin));
            }
        }
    }
    Ok(producers)
}

fn topological_order(body: &Body, producers: &HashMap<&str, usize>) -> Result<Vec<usize>> {
    let sources = |index: usize| body.nodes[index].reads().filter_map(|name| producers.get(name.as_str()).copied());
    let all = 0..body.nodes.len();
    let mut waiting: Vec<usize> = all.clone().map(|index| sources(index).count()).collect();
    let mut readers = vec![Vec::new(); all.len()];
    for index in all.clone() {
        for source in sources(index) {
            readers[source].push(index);
        }
    }

    let mut ready: BinaryHeap<_> = all.clone().filter(|&index| waiting[index] == 0).map(Reverse).collect();
    let mut order = Vec::with_capacity(all.len());
    while let Some(Reverse(index)) = ready.pop() {
        order.push(index);
        for &reader in &readers[index] {
            waiting[reader] -= 1;
            if waiting[reader] == 0 {
                ready.push(Reverse(reader));
            }
        }
    }
    // Every node that is left waits for another such node, so a long enough walk back ends inside a cycle.
    let stuck = waiting.iter().position(|&count| count > 0);
    let walk = std::iter::successors(stuck, |&index| sources(index).find(|&source| waiting[source] > 0));
    match walk.take(all.len() + 1).last() {
        Some(index) => {
            Err(invalid!("it is part of a cycle: it depends on its own result").at(&body.nodes[index].origin))
        }
        None => Ok(order),
    }
}
