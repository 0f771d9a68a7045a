//! The ways in which models scale RoPE for a longer context: linearly, as Llama 3 does, and by YaRN (Peng et al., 2023).

use std::f64::consts::TAU;

use ferrule_nn::Rope;
use serde::Deserialize;
use serde_json::Value;

use super::Json;

/// As in transformers' `rope_parameters`.
#[derive(Deserialize)]
pub(crate) struct RopeParameters {
    pub(crate) rope_theta: f32,
    pub(crate) rope_type: Option<String>,
    pub(crate) factor: Option<f32>,
    pub(crate) original_max_position_embeddings: Option<usize>,
    partial_rotary_factor: Option<f64>,
    low_freq_factor: Option<f32>,
    high_freq_factor: Option<f32>,
    pub(crate) beta_fast: Option<f32>,
    pub(crate) beta_slow: Option<f32>,
    attention_factor: Option<f32>,
    mscale: Option<f32>,
    mscale_all_dim: Option<f32>,
    truncate: Option<bool>,
    /// What each pair's frequency is divided by, as GGUF stores Llama 3's scaling.
    divisors: Option<Vec<f32>>,
}

impl RopeParameters {
    /// Those of the layers with a window, or of the others. Older configurations have them under other keys.
    pub(crate) fn of(json: &Json, is_local: bool) -> Result<Self, String> {
        let mut merged = Json::new();
        let mut add = |key: &str, value: &Value| {
            if !value.is_null() {
                merged.insert(if key == "type" { "rope_type" } else { key }.into(), value.clone());
            }
        };
        for key in ["rope_theta", "partial_rotary_factor"] {
            add(key, json.get(key).unwrap_or(&Value::Null));
        }
        let local_base = json.get("rope_local_base_freq").filter(|_| is_local);
        let layer_type = if is_local { "sliding_attention" } else { "full_attention" };
        let scaling = json.get("rope_scaling").filter(|_| local_base.is_none());
        let parameters = json.get("rope_parameters");
        add("rope_theta", local_base.unwrap_or(&Value::Null));
        for given in [scaling, parameters.map(|all| all.get(layer_type).unwrap_or(all))] {
            for (key, value) in given.and_then(Value::as_object).into_iter().flatten() {
                add(key, value);
            }
        }
        Self::deserialize(&merged).map_err(|error| format!("its RoPE is unfit: {error}"))
    }

    pub(crate) fn stretched_context(&self) -> Option<usize> {
        let stretched = self.original_max_position_embeddings? as f64 * f64::from(self.factor?);
        if self.rope_type.as_deref() == Some("yarn") { Some(stretched as usize) } else { None }
    }

    /// The number of a head's features that turn.
    pub(crate) fn features(&self, head_size: usize) -> usize {
        (head_size as f64 * self.partial_rotary_factor.unwrap_or(1.0).clamp(0.0, 1.0) + 1e-6) as usize
    }

    pub(crate) fn rope(&self, head_size: usize, context: usize) -> Result<Rope, String> {
        let base = f64::from(self.rope_theta);
        let features = self.features(head_size);
        let pairs = features / 2;
        let original = self.original_max_position_embeddings.unwrap_or(context) as f64;
        let factor = self.factor.map_or(context as f64 / original, f64::from);
        if !(base > 1.0 && factor > 0.0 && pairs > 0) {
            return Err(format!("RoPE cannot turn {features} features with the base {base} and the factor {factor}"));
        }
        // The full turns that a pair makes over the original context.
        let turns = |pair: usize| original * base.powf(-(pair as f64) / pairs as f64) / TAU;
        // The divisor of a pair that keeps so much of its own frequency, and is otherwise stretched.
        let blended = |kept: f64| (kept + (1.0 - kept) / factor).recip() as f32;
        let mut rope = Rope::new(base);
        let divisors: Vec<f32> = match self.rope_type.as_deref() {
            // Dynamic scaling begins only beyond the context, where no sequence gets.
            None | Some("default" | "none" | "dynamic") => self.divisors.clone().unwrap_or_default(),
            Some("linear") => vec![factor as f32; pairs],
            Some("llama3") => {
                let low = f64::from(self.low_freq_factor.unwrap_or(1.0));
                let high = f64::from(self.high_freq_factor.unwrap_or(4.0));
                (0..pairs).map(|pair| blended(((turns(pair) - low) / (high - low).max(1e-9)).clamp(0.0, 1.0))).collect()
            }
            Some("yarn") => {
                let pair_with = |turns: f32| pairs as f64 * (original / (f64::from(turns) * TAU)).ln() / base.ln();
                let mut low = pair_with(self.beta_fast.unwrap_or(32.0));
                let mut high = pair_with(self.beta_slow.unwrap_or(1.0));
                if self.truncate != Some(false) {
                    low = low.floor();
                    high = high.ceil();
                }
                let low = low.max(0.0);
                let span = (high.min(features as f64 - 1.0) - low).max(1e-3);
                rope.magnitude = self.yarn_magnitude(factor);
                (0..pairs).map(|pair| blended(1.0 - ((pair as f64 - low) / span).clamp(0.0, 1.0))).collect()
            }
            Some(other) => return Err(format!("the RoPE scaling {other:?} is not supported")),
        };
        rope.features = Some(features);
        rope.frequency_factors = divisors.into_iter().map(|divisor| f64::from(divisor).recip()).collect();
        Ok(rope)
    }

    fn yarn_magnitude(&self, factor: f64) -> f64 {
        let of = |weight: f32| 1.0 + 0.1 * f64::from(weight) * factor.max(1.0).ln();
        match (self.attention_factor, self.mscale, self.mscale_all_dim) {
            (Some(given), ..) => given.into(),
            (None, Some(own), Some(all)) if own != 0.0 && all != 0.0 => of(own) / of(all),
            _ => of(1.0),
        }
    }
}
