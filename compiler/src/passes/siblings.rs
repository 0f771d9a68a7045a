//! Horizontal fusion: merges matmuls of one value with several weights into one wider matmul, as in QKV fusion or the
//! gate and up projections of a gated MLP.
//!
//! Their biases are joined too, and each result becomes a slice. What else followed a matmul as its epilogue needs
//! a kernel afterwards, so they are merged only where that makes no more kernels than it saves.

use std::collections::{BTreeMap, HashMap};

use ferrule_graph::rewrite::{Rewriter, replace_deferring};
use ferrule_graph::{BinaryOp, DType, Graph, Node, Op, Result, Size, Tensor, Type, Var};

use super::pattern::commuted;
use super::weights::WeightAnalysis;

/// Merging more would hold results that are needed only much later.
const MAX_SIBLINGS: usize = 4;

#[derive(Clone, Copy)]
struct Sibling<'g> {
    matmul: Node<'g>,
    bias: Option<Node<'g>>,
    /// The matmul, or its sum with the bias.
    result: Node<'g>,
}

pub(super) fn merge(graph: &Graph) -> Result<Graph> {
    let analysis = WeightAnalysis::of(graph);
    let mut families = BTreeMap::<usize, Vec<Sibling<'_>>>::new();
    let mut kinds = HashMap::new();
    for (matmul, weight_form) in graph.nodes().filter_map(|node| Some((node, weight_form(node, &analysis)?))) {
        let types: Vec<DType> = matmul.dtypes().collect();
        let kind = (matmul.input(0).index(), matmul.op(), types, weight_form);
        families.entry(*kinds.entry(kind).or_insert(matmul.index())).or_default().push(sibling(matmul, &analysis));
    }
    let mut found = HashMap::new();
    for family in families.values().flat_map(|family| family.chunks(MAX_SIBLINGS)) {
        if saves_kernels(family, &analysis) {
            for (place, sibling) in family.iter().enumerate() {
                found.insert(sibling.result.index(), (family, place));
            }
        }
    }
    replace_deferring(
        graph,
        |node| found.get(&node.index()),
        |new, _, (family, place)| {
            let width = |sibling: &Sibling<'_>| sibling.matmul.shape().last().cloned().unwrap_or(Size::ONE);
            let start = family[..*place].iter().fold(Size::ZERO, |start, sibling| start + width(sibling));
            merged(new, family, &analysis)?.slice(-1, start, width(&family[*place]), 1)
        },
    )
}

/// If `node` is a matmul with exclusive weights, what those of its siblings must agree in.
fn weight_form<'g>(node: Node<'g>, analysis: &WeightAnalysis<'g>) -> Option<usize> {
    let is_quantized = matches!(node.op(), Op::QuantizedMatMul { experts: None, .. });
    let is_exclusive = is_quantized && node.inputs().skip(1).all(|input| analysis.is_exclusive(input));
    if is_exclusive { Some(node.inputs().len()) } else { analysis.matrix(node).map(|matrix| matrix.columns) }
}

fn sibling<'g>(matmul: Node<'g>, analysis: &WeightAnalysis<'g>) -> Sibling<'g> {
    let columns = &matmul.shape()[matmul.shape().rank() - 1..];
    let sum = analysis.readers.only(matmul).filter(|sum| sum.ty() == matmul.ty());
    let is_bias = |bias: &Node<'_>| {
        analysis.is_weight(*bias) && bias.shape().ends_with(columns) && Size::product(bias.shape()) == columns[0]
    };
    let bias = sum.and_then(|sum| commuted(sum, BinaryOp::Add, |_, bias| bias.node().filter(is_bias)));
    Sibling { matmul, bias, result: bias.and(sum).unwrap_or(matmul) }
}

fn saves_kernels(family: &[Sibling<'_>], analysis: &WeightAnalysis<'_>) -> bool {
    // Quantised weights mostly meet a few rows, where a kernel's fixed cost outweighs that of a cast in its reader.
    let is_quantized = matches!(family[0].matmul.op(), Op::QuantizedMatMul { .. });
    let is_epilogue =
        |reader: &Node<'_>| matches!(reader.op(), Op::Map(_)) && !(is_quantized && reader.op().is_widening());
    let has_epilogue = |sibling: &&Sibling<'_>| {
        let mut readers = analysis.readers.nodes(sibling.result);
        readers.any(|reader| is_epilogue(&reader) && reader.shape() == sibling.result.shape())
    };
    // The epilogues of a gated pair meet in one map.
    let is_pair = family.len() == 2
        && (is_quantized || family[0].matmul.dtype() == DType::F32)
        && family[0].result.ty() == family[1].result.ty();
    family.len() > 1 && (is_pair || family.iter().filter(has_epilogue).count() <= 1)
}

/// The builder shares what this makes again for each member.
fn merged<'b>(new: &Rewriter<'b>, family: &[Sibling<'_>], analysis: &WeightAnalysis<'_>) -> Result<Var<'b>> {
    new.set_origins(&family.iter().flat_map(|sibling| [sibling.matmul, sibling.result]).collect::<Vec<_>>());
    let g = new.builder();
    let first = family[0].matmul;
    let joined = |axis: usize, part: &dyn Fn(&Sibling<'_>) -> Result<Var<'b>>| {
        g.concat(&family.iter().map(part).collect::<Result<Vec<_>>>()?, axis as i64)
    };
    let matmul = match analysis.matrix(first) {
        Some(matrix) => {
            let parts =
                family.iter().filter_map(|sibling| analysis.matrix(sibling.matmul)).map(|own| new.weight(own.stored));
            matrix.multiply(new, first, g.concat(&parts.collect::<Result<Vec<_>>>()?, matrix.columns as i64)?)?
        }
        None => {
            let weights =
                (1..first.inputs().len()).map(|input| joined(0, &|sibling| new.weight(sibling.matmul.input(input))));
            let inputs = [Ok(new.var(first.input(0)))].into_iter().chain(weights).collect::<Result<Vec<_>>>()?;
            let shape = [&first.shape()[..first.shape().rank() - 1], &[inputs[1].size(0)?]].concat();
            g.mixed_precision_node(first.op().clone(), &inputs, Type::new(first.dtype(), shape))?
        }
    };
    if family.iter().all(|sibling| sibling.bias.is_none()) {
        return Ok(matmul);
    }
    matmul
        + joined(0, &|sibling| match sibling.bias {
            Some(bias) => new.weight(bias)?.reshape([-1]),
            None => {
                let columns = sibling.matmul.shape().last().and_then(Size::known).unwrap_or(0) as usize;
                new.once(sibling.matmul, || Ok(g.constant(Tensor::zeros(first.dtype(), [columns])?)))
            }
        })
}
