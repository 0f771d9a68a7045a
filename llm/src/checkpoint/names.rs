//! The names of tensors, in transformers and in GGUF. A name in a table stands for itself, or for its `.weight` and `.bias`.

use crate::architectures::Architecture;

/// Pairs of a name in transformers and that in GGUF.
pub(crate) type Names = &'static [(&'static str, &'static str)];

const OUTSIDE_LAYERS: Names = &[("embed_tokens", "token_embd"), ("norm", "output_norm"), ("lm_head", "output")];

/// An architecture's own names come before these.
const IN_LAYERS: Names = &[
    ("input_layernorm", "attn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("post_attention_layernorm", "ffn_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("mlp.gate", "ffn_gate_inp"),
    ("mlp.experts.gate_proj", "ffn_gate_exps"),
    ("mlp.experts.up_proj", "ffn_up_exps"),
    ("mlp.experts.gate_up_proj", "ffn_gate_up_exps"),
    ("mlp.experts.down_proj", "ffn_down_exps"),
];

/// What the names of a layer start with.
const PREFIXES: [&str; 2] = ["layers.", "blk."];

/// The number of a tensor's layer, in either naming.
pub(crate) fn layer_of(name: &str) -> Option<usize> {
    PREFIXES.iter().find_map(|prefix| name.strip_prefix(prefix))?.split('.').next()?.parse().ok()
}

pub(crate) fn to_gguf(architecture: &Architecture, name: &str) -> Option<String> {
    translate(architecture, name, 0)
}

pub(crate) fn from_gguf(architecture: &Architecture, name: &str) -> Option<String> {
    translate(architecture, name, 1)
}

/// For a weight of one expert, the name that those of all have together, and the expert's number.
pub(crate) fn of_all_experts(name: &str) -> Option<(String, usize)> {
    let (start, rest) = name.split_once(".experts.")?;
    let (number, end) = rest.split_once('.')?;
    Some((format!("{start}.experts.{end}"), number.parse().ok()?))
}

/// `from` is the naming that `name` has: 0 or 1.
fn translate(architecture: &Architecture, name: &str, from: usize) -> Option<String> {
    let look_up = |pair: &(&str, &str), name: &str| {
        let both = [pair.0, pair.1];
        let ending = name.strip_prefix(both[from]).filter(|ending| ["", ".weight", ".bias"].contains(ending))?;
        Some(format!("{}{ending}", both[1 - from]))
    };
    let Some((layer, rest)) = name.strip_prefix(PREFIXES[from]).and_then(|rest| rest.split_once('.')) else {
        return OUTSIDE_LAYERS.iter().find_map(|pair| look_up(pair, name));
    };
    let mut pairs = architecture.names.iter().copied().flatten().chain(IN_LAYERS);
    Some(format!("{}{layer}.{}", PREFIXES[1 - from], pairs.find_map(|pair| look_up(pair, rest))?))
}
