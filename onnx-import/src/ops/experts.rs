//! Mixtures of experts: ONNX Runtime's MoE, and its QMoE with integer weights.

use ferrule_graph::{DType, QuantizedWeights, Result, Var, shape};

use super::blockwise::at_accuracy_level;
use super::packing::unpack_bits;
use super::{Operator, one};
use crate::error::{ensure, unsupported};
use crate::lower::Call;

pub(super) const OPERATORS: &[Operator] = &[one("com.microsoft.MoE", moe), one("com.microsoft.QMoE", quantized_moe)];

/// QMoE's input with other weights for the chosen experts than their probabilities.
const ROUTER_WEIGHTS: usize = 14;

/// One of the two or three layers of all experts.
struct Projection<'g> {
    weights: QuantizedWeights<'g>,
    /// `[experts, outputs]`.
    bias: Option<Var<'g>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Activation {
    Relu,
    SquaredRelu,
    Gelu,
    Silu,
    Identity,
    SwiGlu,
    GeGlu,
}

fn moe<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    let projection = |layer: usize| {
        let weights = QuantizedWeights::floats(c.ranked(2 + 2 * layer, 3)?.flatten(0, 1)?)?;
        Ok(Projection { weights, bias: c.optional(3 + 2 * layer)? })
    };
    mixture(c, &(0..2 + usize::from(c.has(6))).map(projection).collect::<Result<Vec<_>>>()?, None)
}

fn quantized_moe<'g>(c: &Call<'_, 'g>) -> Result<Var<'g>> {
    c.choice("quant_type", &[("int", ())])?;
    if c.int("weights_prepacked", 0)? > 0 {
        return Err(unsupported!("a prepacked weight"));
    }
    // The shape of the scales says the same.
    c.ignore(&["block_size", "fc3_expert_weight_bits"]);
    let usual_bits = c.count("expert_weight_bits", Some(4))? as i64;
    let projection = |layer: usize| {
        let bits = c.count(&format!("fc{}_expert_weight_bits", layer + 1), Some(usual_bits))?;
        let codes = c.ranked(2 + 3 * layer, 3)?;
        let scales = c.input(3 + 3 * layer)?;
        let blocks = if scales.rank() == 3 { scales.size(2)? } else { 1.into() };
        let zeros = c.optional(11 + layer)?.map(|zeros| unpack_bits(zeros, bits, &scales.size(-1)?)).transpose()?;
        let codes = codes.reshape(shape![codes.size(0)? * codes.size(1)?, blocks, -1])?;
        let weights = at_accuracy_level(c, QuantizedWeights::planar(codes, bits, scales, zeros)?)?;
        Ok(Projection { weights, bias: c.optional(4 + 3 * layer)? })
    };
    let projections = (0..2 + usize::from(c.has(8))).map(projection).collect::<Result<Vec<_>>>()?;
    mixture(c, &projections, c.optional(ROUTER_WEIGHTS)?)
}

fn mixture<'g>(c: &Call<'_, 'g>, projections: &[Projection<'g>], router_weights: Option<Var<'g>>) -> Result<Var<'g>> {
    if c.flag("use_sparse_mixer", false)? {
        return Err(unsupported!("a sparse mixer"));
    }
    let input = c.input(0)?;
    let logits = c.ranked(1, 2)?.cast(DType::F32)?;
    let count = c.g.fix_size(&c.input(2)?.size(0)?)? as usize;
    let (mut shares, choices) = logits.softmax(-1)?.top_k(-1, c.count("k", Some(1))?, true)?;
    if let Some(weights) = router_weights {
        shares = weights.cast(DType::F32)?.gather_elements(-1, choices)?;
    }
    if c.flag("normalize_routing_weights", false)? {
        shares = (shares / shares.sum(&[-1])?.unsqueeze(-1)?)?;
    }
    let apply = |x: Var<'g>, projection: &Projection<'g>| {
        let product = x.matmul_experts(&projection.weights, count, choices)?;
        projection.bias.map_or(Ok(product), |bias| product + bias.cast(DType::F32)?.gather(0, choices))
    };
    let x = input.cast(DType::F32)?.reshape(shape![logits.size(0)?, 1, input.size(-1)?])?;
    let third = projections.get(2).map(|projection| apply(x, projection)).transpose()?;
    let results = apply(activated(c, apply(x, &projections[0])?, third)?, &projections[1])?;
    (results * shares.unsqueeze(-1))?.sum(&[1])?.reshape(input.shape())?.cast(input.dtype())
}

/// What the second layer reads, from the results of the first and perhaps the third.
fn activated<'g>(c: &Call<'_, 'g>, first: Var<'g>, third: Option<Var<'g>>) -> Result<Var<'g>> {
    use Activation::{GeGlu, Gelu, Identity, Relu, Silu, SquaredRelu, SwiGlu};
    let names = [
        ("relu", Relu),
        ("relu2", SquaredRelu),
        ("gelu", Gelu),
        ("silu", Silu),
        ("identity", Identity),
        ("swiglu", SwiGlu),
        ("geglu", GeGlu),
    ];
    let activation = c.choice("activation_type", &names)?;
    let fusion = c.int("swiglu_fusion", 0)?;
    let is_gated = matches!(activation, SwiGlu | GeGlu);
    ensure!(fusion == 0 || !is_gated || third.is_none(), "fused gates have no third layer");
    let (mut gate, mut linear) = if is_gated && third.is_none() {
        let [gate, linear] = if fusion == 2 {
            first.chunk(-1)?
        } else {
            let half = first.size(-1)? / 2;
            [first.slice(-1, 0, &half, 2)?, first.slice(-1, 1, &half, 2)?]
        };
        (gate, Some(linear))
    } else {
        (first, third)
    };
    let alpha = c.float("activation_alpha", 1.0)?;
    let beta = c.float("activation_beta", 0.0)?;
    let limit = c.float("swiglu_limit", f32::INFINITY)?;
    let limits_result = c.flag("swiglu_limit_after_activation", false)?;
    gate = match activation {
        Relu => gate.relu()?,
        SquaredRelu => (gate.relu()? * gate.relu())?,
        Gelu | GeGlu => gate.gelu_tanh()?,
        Silu => gate.silu()?,
        Identity => gate,
        SwiGlu => {
            linear = linear.map(|linear| linear.clamp(-limit, limit)? + beta).transpose()?;
            let swish = |x: Var<'g>| x * (x * alpha)?.sigmoid();
            if limits_result { swish(gate)?.minimum(limit)? } else { swish(gate.minimum(limit)?)? }
        }
    };
    linear.map_or(Ok(gate), |linear| gate * linear)
}
