//! A graph in Graphviz's DOT language.

use std::collections::{BTreeSet, HashMap};

use ferrule_api::graph::{Graph, Node, Op, Origin};
use ferrule_api::runtime::Report;

/// The number of colours in Graphviz's schemes `set312`, for kernels, and `dark28`, for devices.
const FILL_COLOURS: usize = 12;
const OUTLINE_COLOURS: usize = 8;

/// Draws the source model's nodes and the values between them, without weights.
///
/// With a `report`, a node is filled with the colours of the kernels that run it, and outlined in that of their device.
/// A node that no kernel runs, such as a reshape, stays white.
pub fn dot(graph: &Graph, report: Option<&Report>) -> String {
    let placement = Placement::new(report);
    let mut lines =
        vec!["node [shape=box, fontname=sans, fontsize=10]".to_string(), "edge [fontname=sans, fontsize=9]".into()];
    let mut boxes = HashMap::<&[Origin], String>::new();
    let mut edges = BTreeSet::new();
    // The box of each node; weights and their views have none.
    let mut drawn: Vec<Option<String>> = vec![None; graph.len()];
    for (position, (name, node)) in graph.inputs().enumerate() {
        lines.push(format!("input{position} [shape=ellipse, label={}]", quoted(name)));
        drawn[node.index()] = Some(format!("input{position}"));
    }
    let mut connect = |lines: &mut Vec<String>, from: &Option<String>, value: Node<'_>, to: &str| {
        if let Some(from) = from
            && from != to
            && edges.insert((value.index(), to.to_owned()))
        {
            lines.push(format!("{from} -> {to} [label={}]", quoted(&value.ty().to_string())));
        }
    };
    for node in graph.nodes() {
        let is_weight_view = matches!(node.op(), Op::View(_)) && drawn[node.input(0).index()].is_none();
        if is_weight_view || matches!(node.op(), Op::Input | Op::Constant(_)) {
            continue;
        }
        let id = boxes.entry(node.origins()).or_insert_with(|| {
            lines.push(format!("node{} [{}]", node.index(), placement.attributes(node.origins())));
            format!("node{}", node.index())
        });
        for input in node.inputs() {
            connect(&mut lines, &drawn[input.index()], input, id);
        }
        drawn[node.index()] = Some(id.clone());
    }
    for (position, (name, node)) in graph.outputs().enumerate() {
        lines.push(format!("output{position} [shape=ellipse, label={}]", quoted(name)));
        connect(&mut lines, &drawn[node.index()], node, &format!("output{position}"));
    }
    format!("digraph model {{\n  {}\n}}\n", lines.join("\n  "))
}

/// Which kernels and devices run each source node.
#[derive(Default)]
struct Placement<'a> {
    devices: Vec<&'a str>,
    /// The name of each kernel, and the position of its device.
    kernels: Vec<(&'a str, usize)>,
    kernels_of: HashMap<&'a Origin, Vec<usize>>,
}

impl<'a> Placement<'a> {
    fn new(report: Option<&'a Report>) -> Self {
        let mut placement = Self::default();
        for partition in report.iter().flat_map(|report| &report.splits) {
            let device = placement.devices.iter().position(|id| *id == partition.device.id).unwrap_or_else(|| {
                placement.devices.push(&partition.device.id);
                placement.devices.len() - 1
            });
            for kernel in &partition.kernels {
                for origin in kernel.origins.iter() {
                    placement.kernels_of.entry(origin).or_default().push(placement.kernels.len());
                }
                placement.kernels.push((&kernel.name, device));
            }
        }
        placement
    }

    fn attributes(&self, origins: &[Origin]) -> String {
        let kernels: BTreeSet<usize> =
            origins.iter().filter_map(|origin| self.kernels_of.get(origin)).flatten().copied().collect();
        let operators: Vec<&str> = origins.iter().map(Origin::operator).collect();
        let mut label = vec![operators.join(", "), origins[0].name().into()];
        for &kernel in &kernels {
            let (name, device) = self.kernels[kernel];
            label.push(format!("kernel {} on {}: {name}", kernel + 1, self.devices[device]));
        }
        let label = quoted(&label.join("\n"));
        let Some(device) = kernels.iter().map(|&kernel| self.kernels[kernel].1).max() else {
            return format!("label={label}");
        };
        let fills: Vec<String> =
            kernels.iter().map(|kernel| format!("/set312/{}", kernel % FILL_COLOURS + 1)).collect();
        let style = if kernels.len() > 1 { "striped" } else { "filled" };
        let outline = device % OUTLINE_COLOURS + 1;
        format!(
            "label={label}, style={style}, fillcolor=\"{}\", color=\"/dark28/{outline}\", penwidth=3",
            fills.join(":")
        )
    }
}

fn quoted(text: &str) -> String {
    let escaped = text.replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;").replace('\n', "\\n");
    format!("\"{}\"", escaped.replace(char::is_control, " "))
}

#[cfg(test)]
mod tests {
    use ferrule_api::graph::{Builder, DType};

    use super::*;

    #[test]
    fn drawing_does_not_recurse_along_a_graph() {
        const LAYERS: usize = 3000;
        let g = Builder::new();
        let mut x = g.input("x", DType::F32, [2, 4]).unwrap();
        let mut weight = g.constant(ferrule_api::Tensor::zeros(DType::F32, [2, 4]).unwrap());
        for _ in 0..LAYERS {
            x = x.tanh().unwrap().flip(1).unwrap();
            weight = weight.flip(0).unwrap();
        }
        g.output("y", (x + weight).unwrap()).unwrap();
        let graph = g.finish();
        let small_stack = std::thread::Builder::new().stack_size(512 << 10);
        let drawing = small_stack.spawn(move || dot(&graph, None)).unwrap().join().unwrap();
        assert!(drawing.contains("-> output0"));
    }
}
