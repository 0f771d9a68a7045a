//! A mixture of experts (MoE): many gated MLPs, of which a router picks a few for each token.

use ferrule_graph::{Array, QuantizedWeights, Result, Var};

use crate::linear::linear_with;
use crate::scope::fixed_size;
use crate::{Scope, ensure};

/// How a [`mixture_of_experts`] picks and weighs its experts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Routing {
    /// The experts for each token: those that the router's softmax makes likeliest.
    pub chosen: usize,
    /// Whether their probabilities are scaled to add up to 1.
    pub normalizes: bool,
}

/// `Σ probability · down_proj(combine(gate_proj(x), up_proj(x)))` over the chosen experts. No other is computed.
///
/// The router is the linear layer `gate`. A projection is stored for all experts at once, as `experts.up_proj.weight` of
/// `[experts, outputs, inputs]`, or for each, as `experts.0.up_proj.weight`. `gate_up_proj` may hold the first two. The layer is
/// for stored weights, and has no gradient.
#[doc(alias = "moe")]
pub fn mixture_of_experts<'g>(
    x: impl Into<Array<'g>>,
    scope: Scope<'g>,
    routing: Routing,
    combine: impl FnOnce(Array<'g>, Array<'g>) -> Array<'g>,
) -> Array<'g> {
    let x = x.into();
    scope.layer("MixtureOfExperts", || {
        let logits = linear_with(x, &scope.at("gate"), false).var()?;
        let count = fixed_size(logits, -1)?;
        ensure!((1..=count).contains(&routing.chosen), "cannot choose {} of {count} experts", routing.chosen);
        let (best, choices) = logits.top_k(-1, routing.chosen, true)?;
        let shares =
            if routing.normalizes { best.softmax(-1)? } else { logits.softmax(-1)?.gather_elements(-1, choices)? };
        let experts = Experts { scope: scope.at("experts"), count, choices };
        let x = x.unsqueeze(-2);
        let [gate, up] = if experts.scope.has("gate_up_proj.weight") {
            experts.project("gate_up_proj", x).chunk(-1)
        } else {
            [experts.project("gate_proj", x), experts.project("up_proj", x)]
        };
        let results = experts.project("down_proj", combine(gate, up));
        (results * shares.unsqueeze(-1)?).sum(&[-2]).var()
    })
}

struct Experts<'g> {
    scope: Scope<'g>,
    count: usize,
    choices: Var<'g>,
}

impl<'g> Experts<'g> {
    fn project(&self, name: &str, x: Array<'g>) -> Array<'g> {
        let scope = self.scope.at(name);
        scope.layer("Experts", || {
            let product = x.var()?.matmul_experts(&self.weights(name)?, self.count, self.choices)?;
            if scope.has("bias") { product + scope.get("bias").gather(0, self.choices) } else { Ok(product) }
        })
    }

    fn weights(&self, name: &str) -> Result<QuantizedWeights<'g>> {
        let g = self.scope.builder();
        let together = format!("{name}.weight");
        if let Some((blocks, format)) = self.scope.blocks(&together) {
            return Ok(QuantizedWeights::blocks(blocks.flatten(0, -2)?, format)?.rounding_input());
        }
        if let Some(floats) = self.scope.stored(&together) {
            return QuantizedWeights::floats(g.constant(floats).flatten(0, -2)?);
        }
        let mut matrices = Vec::new();
        for name in (0..self.count).map(|expert| format!("{expert}.{together}")) {
            matrices.push(g.constant(self.scope.stored(&name).ok_or_else(|| self.scope.missing(&name))?));
        }
        QuantizedWeights::floats(g.concat(&matrices, 0)?)
    }
}
