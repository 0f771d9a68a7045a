//! Merges products of one value with several weights, such as queries, keys and values, into one wider product.
//!
//! Their biases are joined too, and each result becomes a slice. What else followed a product as its epilogue needs
//! a kernel afterwards, so they are merged only where that makes no more kernels than it saves.

use std::collections::{BTreeMap, HashMap};

use super::pattern::commuted;
use super::weights::Survey;
use ferrule_graph::rewrite::{Rewriter, replace_deferring};
use ferrule_graph::{BinaryOp, DType, Graph, Node, Op, Result, Size, Tensor, Type, Var};

/// Merging more would hold results that are needed only much later.
const MOST_SIBLINGS: usize = 4;

#[derive(Clone, Copy)]
struct Sibling<'g> {
    product: Node<'g>,
    bias: Option<Node<'g>>,
    /// The product, or its sum with the bias.
    result: Node<'g>,
}

pub(super) fn merge(graph: &Graph) -> Result<Graph> {
    let survey = Survey::of(graph);
    let mut families = BTreeMap::<usize, Vec<Sibling<'_>>>::new();
    let mut kinds = HashMap::new();
    for (product, form) in graph.nodes().filter_map(|node| Some((node, form(node, &survey)?))) {
        let kind = (product.input(0).index(), product.op(), product.dtype(), form);
        families.entry(*kinds.entry(kind).or_insert(product.index())).or_default().push(sibling(product, &survey));
    }
    let mut found = HashMap::new();
    for family in
        families.values().flat_map(|family| family.chunks(MOST_SIBLINGS)).filter(|family| pays(family, &survey))
    {
        found.extend(family.iter().enumerate().map(|(place, sibling)| (sibling.result.index(), (family, place))));
    }
    replace_deferring(
        graph,
        |node| found.get(&node.index()),
        |new, _, (family, place)| {
            let width = |sibling: &Sibling<'_>| sibling.product.shape().last().cloned().unwrap_or(Size::ONE);
            let start = family[..*place].iter().fold(Size::ZERO, |start, sibling| start + width(sibling));
            merged(new, family, &survey)?.slice(-1, start, width(&family[*place]), 1)
        },
    )
}

/// If `node` is a product with private weights, what those of its siblings must agree in.
fn form<'g>(node: Node<'g>, survey: &Survey<'g>) -> Option<usize> {
    let is_packed = matches!(node.op(), Op::QuantizedMatMul { .. });
    let is_private = is_packed && node.inputs().skip(1).all(|input| survey.is_private(input));
    if is_private { Some(node.inputs().len()) } else { survey.matrix(node).map(|matrix| matrix.columns) }
}

fn sibling<'g>(product: Node<'g>, survey: &Survey<'g>) -> Sibling<'g> {
    let columns = &product.shape()[product.shape().rank() - 1..];
    let sum = survey.readers.only(product).filter(|sum| sum.ty() == product.ty());
    let is_bias = |bias: &Node<'_>| {
        survey.is_weight(*bias) && bias.shape().ends_with(columns) && Size::product(bias.shape()) == columns[0]
    };
    let bias = sum.and_then(|sum| commuted(sum, BinaryOp::Add, |_, bias| bias.node().filter(is_bias)));
    Sibling { product, bias, result: bias.and(sum).unwrap_or(product) }
}

fn pays(family: &[Sibling<'_>], survey: &Survey<'_>) -> bool {
    let has_epilogue = |sibling: &&Sibling<'_>| {
        survey
            .readers
            .nodes(sibling.result)
            .any(|reader| matches!(reader.op(), Op::Map(_)) && reader.shape() == sibling.result.shape())
    };
    // The epilogues of a gated pair meet in one map.
    let is_pair =
        family.len() == 2 && family[0].product.dtype() == DType::F32 && family[0].result.ty() == family[1].result.ty();
    family.len() > 1 && (is_pair || family.iter().filter(has_epilogue).count() <= 1)
}

/// The builder shares what this makes again for each member.
fn merged<'b>(new: &Rewriter<'b>, family: &[Sibling<'_>], survey: &Survey<'_>) -> Result<Var<'b>> {
    new.set_origins(&family.iter().flat_map(|sibling| [sibling.product, sibling.result]).collect::<Vec<_>>());
    let g = new.builder();
    let first = family[0].product;
    let joined = |axis: usize, part: &dyn Fn(&Sibling<'_>) -> Result<Var<'b>>| {
        g.concat(&family.iter().map(part).collect::<Result<Vec<_>>>()?, axis as i64)
    };
    let product = match survey.matrix(first) {
        Some(matrix) => {
            let parts =
                family.iter().filter_map(|sibling| survey.matrix(sibling.product)).map(|own| new.weight(own.stored));
            matrix.multiply(new, first, g.concat(&parts.collect::<Result<Vec<_>>>()?, matrix.columns as i64)?)?
        }
        None => {
            let weights =
                (1..first.inputs().len()).map(|input| joined(0, &|sibling| new.weight(sibling.product.input(input))));
            let inputs = [Ok(new.var(first.input(0)))].into_iter().chain(weights).collect::<Result<Vec<_>>>()?;
            let shape = [&first.shape()[..first.shape().rank() - 1], &[inputs[1].size(0)?]].concat();
            g.mixed_precision_node(first.op().clone(), &inputs, Type::new(first.dtype(), shape))?
        }
    };
    if family.iter().all(|sibling| sibling.bias.is_none()) {
        return Ok(product);
    }
    product
        + joined(0, &|sibling| match sibling.bias {
            Some(bias) => new.weight(bias)?.reshape([-1]),
            None => {
                let columns = sibling.product.shape().last().and_then(Size::known).unwrap_or(0) as usize;
                new.once(sibling.product, || Ok(g.constant(Tensor::zeros(first.dtype(), [columns])?)))
            }
        })
}
