//! The stored form, which `docs/modules.md` describes.
//!
//! It is a set of types of its own, so that the IR can change while old files still load: a new release changes only
//! how the form is decoded. Decoding checks every node again, since kernels trust their graphs.
//!
//! Files of every earlier version must load, so nothing here is ever renamed, removed or given another meaning.
//! An addition needs a new format version, and a default where old files lack it.

use serde::{Deserialize, Serialize};

/// A position in [`Graph::sizes`].
pub(super) type SizeId = usize;
/// A position among the module's tensors.
pub(super) type TensorId = usize;
/// A position in [`Graph::origins`].
pub(super) type OriginId = usize;
/// A word of [`words`](super::words).
pub(super) type Word = String;
/// A number or a truth value as text, since JSON has no infinities and few readers keep 64 bits.
pub(super) type Literal = String;

/// The element type and the shape of a stored tensor.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct TensorType {
    pub(super) dtype: Word,
    pub(super) shape: Vec<usize>,
}

/// A signature with its variants, for any format that serde writes.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Function {
    pub(super) inputs: Vec<Port>,
    pub(super) outputs: Vec<Port>,
    /// Whether the first variant was made without an example.
    pub(super) general: bool,
    pub(super) variants: Vec<Graph>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Port {
    pub(super) name: String,
    pub(super) dtype: Option<Word>,
    pub(super) shape: Option<Vec<Dim>>,
    pub(super) optional: bool,
    pub(super) sequence: bool,
    /// Since version 3.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) keys: Option<TensorId>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(untagged)]
pub(super) enum Dim {
    Fixed(usize),
    Free(String),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Graph {
    /// The name of each symbol.
    pub(super) symbols: Vec<String>,
    /// Each refers only to earlier ones.
    pub(super) sizes: Vec<Size>,
    /// The name and the operator of each source node.
    pub(super) origins: Vec<(String, String)>,
    pub(super) guards: Vec<Guard>,
    pub(super) nodes: Vec<Node>,
    pub(super) outputs: Vec<(String, usize)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Size {
    Known(i64),
    Symbol(usize),
    Div(SizeId, SizeId),
    Min(SizeId, SizeId),
    Max(SizeId, SizeId),
    /// Each term is a coefficient and its factors.
    Sum(Vec<(i64, Vec<SizeId>)>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Guard {
    pub(super) left: SizeId,
    pub(super) relation: Word,
    pub(super) right: SizeId,
    pub(super) origin: Option<OriginId>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Node {
    pub(super) op: Op,
    pub(super) inputs: Vec<usize>,
    pub(super) dtype: Word,
    pub(super) shape: Vec<SizeId>,
    pub(super) origins: Vec<OriginId>,
    /// For a gather, the error to give if an index is out of range. Since version 2.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(super) assertion: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(super) enum Op {
    Input {
        name: String,
        declared: Vec<SizeId>,
        pinned: Option<TensorId>,
    },
    Constant(TensorId),
    Map {
        steps: Vec<(Instr, Word)>,
        result: usize,
    },
    Reshape,
    Broadcast,
    Permute(Vec<usize>),
    Slice {
        axis: usize,
        start: SizeId,
        step: i64,
    },
    Pad {
        before: Vec<SizeId>,
        value: Literal,
    },
    Concat {
        axis: usize,
    },
    Reduce {
        op: Word,
        axes: Vec<usize>,
    },
    Scan(Word),
    Sort {
        descending: bool,
    },
    Gather {
        axis: usize,
    },
    Scatter {
        axis: usize,
        combine: Option<Word>,
    },
    Matmul,
    Conv {
        windows: Vec<Window>,
        groups: usize,
    },
    Pool {
        op: Word,
        windows: Vec<Window>,
    },
    Softmax,
    Norm {
        centered: bool,
        epsilon: Literal,
    },
    PackedMatmul {
        bits: usize,
        block: usize,
        #[serde(default)]
        experts: Option<usize>,
        #[serde(default)]
        may_round: bool,
    },
    BlockMatmul {
        format: Option<Word>,
        experts: Option<usize>,
        may_round: bool,
    },
    Attention {
        steps: Vec<(Instr, Word)>,
        result: usize,
        guarded: bool,
    },
    Formula {
        steps: Vec<(Instr, Word)>,
        result: usize,
        tables: usize,
    },
    Algorithm(Algorithm),
    Text(Text),
    Measure(SizeId),
    If(Box<[Function; 2]>),
    Loop {
        body: Box<Function>,
        carried: usize,
        empty: Vec<TensorId>,
    },
    Result {
        index: usize,
        shape: Vec<SizeId>,
    },
}

/// Since version 3.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(super) enum Algorithm {
    TopK { descending: bool },
    Compact,
    FirstOccurrence,
    NonMaxSuppression,
    Determinant,
    Inverse,
    LogSoftmax,
    Scan { op: Word, axis: usize },
    Pool { op: Word, axis: usize, window: Window },
    ArgMaxPool { windows: Vec<Window> },
    GatherElements { axis: usize },
    Interpolate { op: Word, axis: usize },
    Recurrent(Word),
    TreeEnsemble { combine: Word, depth: usize },
}

/// Since version 3.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Text {
    Cast,
    Equal,
    Join,
    Lowercase,
    Uppercase,
    Matches(String),
    Find,
    Rank,
    Count(Tokenizer),
    Split(Tokenizer),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
pub(super) enum Tokenizer {
    Delimited { delimiter: String, limit: usize },
    Separated { patterns: Vec<String>, min_chars: usize },
    Matching { pattern: String, min_chars: usize },
}

/// One step of a scalar program. It names earlier steps by their positions.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Instr {
    Operand(usize),
    Produced,
    Const(Literal),
    Index(usize),
    Size(SizeId),
    Cast(usize),
    Unary(Word, usize),
    Binary(Word, usize, usize),
    Select(usize, usize, usize),
    Load { table: usize, index: usize },
    Counter(usize),
    Sum { level: usize, count: SizeId, term: usize },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Window {
    pub(super) size: usize,
    pub(super) stride: usize,
    pub(super) dilation: usize,
    pub(super) before: SizeId,
    pub(super) after: SizeId,
}
