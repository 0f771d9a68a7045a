//! The functions of `F64` over their whole range.

use std::f64::consts::FRAC_PI_2;

use ferrule_graph::{BinaryOp, Builder, DType, Tensor, UnaryOp, Var, interpret};

use super::Suite;
use super::case::Random;

/// Units in the last place, counted as if every result were a power of two.
const MAX_ULPS: f64 = 4.0;

impl Suite {
    /// Holds each transcendental function of `F64`, and its power, to within 4 units in the last place of the
    /// interpreter. A device may flush subnormal results to zero.
    pub fn check_double_precision(&self) -> Result<(), String> {
        use UnaryOp::{Atan, Cos, Erf, Exp, Expm1, Log, Log1p, Sigmoid, Sin, Sqrt, Tanh};
        let units = || Random::default().tensor(DType::F64, &[30_000]).and_then(|all| Ok(all.to_vec::<f64>()?));
        let units = units().map_err(|error| error.to_string())?;
        let extremes = (0..=u64::MAX).step_by((1 << 50) + 12_345).map(f64::from_bits).filter(|x| !x.is_subnormal());
        let moderate =
            units.iter().zip([0.01, 1.0, 2.0, 7.0, 40.0, 750.0, 3e6].iter().cycle()).map(|(x, size)| x * size);
        let near_roots = (1..3000).map(|n| f64::from(n * n) * FRAC_PI_2);
        let specials = [0.0, f64::INFINITY, f64::NEG_INFINITY, f64::NAN, 6_381_956_970_095_103.0 * 2f64.powi(797)];
        let x: Vec<_> = extremes.chain(moderate).chain(near_roots).chain(specials).collect();
        let mut failures: Vec<_> = [Sqrt, Exp, Expm1, Log, Log1p, Sin, Cos, Atan, Tanh, Erf, Sigmoid]
            .map(|op| self.compare_closely(&format!("{op:?}"), [x.clone()], |[x]| x.unary(op)))
            .into();
        let (bases, exponents) = units.split_at(units.len() / 2);
        let bases = bases.iter().zip([0.3, 4.0, 20.0].iter().cycle()).map(|(x, size)| (x * size).exp());
        let exponents = exponents.iter().zip([1.0, 5.0, 30.0, 100.0].iter().cycle()).map(|(y, size)| y * size);
        failures.push(
            self.compare_closely("Pow", [bases.collect(), exponents.collect()], |[x, y]| x.binary(BinaryOp::Pow, y)),
        );
        let failures: Vec<_> = failures.into_iter().filter_map(Result::err).collect();
        if failures.is_empty() { Ok(()) } else { Err(failures.join("\n")) }
    }

    fn compare_closely<const N: usize>(
        &self,
        name: &str,
        values: [Vec<f64>; N],
        function: impl for<'g> FnOnce([Var<'g>; N]) -> ferrule_graph::Result<Var<'g>>,
    ) -> Result<(), String> {
        let g = Builder::new();
        let inputs = values.map(Tensor::vector);
        let run = || -> crate::Result<[Vec<f64>; 2]> {
            let vars = (0..N)
                .map(|i| g.input(&i.to_string(), DType::F64, inputs[i].shape()))
                .collect::<Result<Vec<_>, _>>()?;
            g.output("y", function(std::array::from_fn(|i| vars[i]))?)?;
            let graph = g.finish();
            let got = self.session(&graph)?.run(graph.inputs().map(|(name, _)| name).zip(&inputs))?;
            Ok([got[0].to_vec()?, interpret(&graph, &inputs)?[0].to_vec()?])
        };
        let [got, expected] = run().map_err(|error| format!("{name}: {error}"))?;
        let is_close = |a: f64, b: f64| {
            a == b
                || (a.is_nan() && b.is_nan())
                || (b.is_finite() && (a - b).abs() <= MAX_ULPS * f64::EPSILON * b.abs() + f64::MIN_POSITIVE)
        };
        let mut wrong = (0..got.len()).filter(|&i| !is_close(got[i], expected[i]));
        let Some(i) = wrong.next() else { return Ok(()) };
        let arguments = inputs.each_ref().map(|input| input.at(i).to_f64());
        Err(format!(
            "{name} of {arguments:?} is {:e}, not {:e}, and {} more differ",
            got[i],
            expected[i],
            wrong.count()
        ))
    }
}
