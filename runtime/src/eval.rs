//! One result at once, without a session.

use std::sync::Arc;

use ferrule_graph::{Builder, RandomState, Tensor, Var};

use crate::session::{Delivery, OutputBinding, Variant};
use crate::{Backend, Data, Options, Result, graph};

/// Computes `formula` of `inputs` on `backend`. It compiles in every call: for a loop, keep a [`Session`](crate::Session).
///
/// ```
/// use ferrule_runtime::{Reference, eval, graph::Tensor};
///
/// let a = Tensor::new([2, 2], vec![1.0f32, 2.0, 3.0, 4.0])?;
/// let square = eval(&Reference, [&a, &a], |[a, b]| a.matmul(b))?;
/// assert_eq!(square.to_vec::<f32>()?, [7.0, 10.0, 15.0, 22.0]);
/// # Ok::<(), ferrule_runtime::Error>(())
/// ```
pub fn eval<const INPUTS: usize>(
    backend: &(impl Backend + Clone + 'static),
    inputs: [&Tensor; INPUTS],
    formula: impl for<'g> FnOnce([Var<'g>; INPUTS]) -> graph::Result<Var<'g>>,
) -> Result<Tensor> {
    let g = Builder::new();
    let vars = inputs.iter().enumerate().map(|(i, input)| g.input(&i.to_string(), input.dtype(), input.shape()));
    let vars = vars.collect::<graph::Result<Vec<_>>>()?;
    g.output("result", formula(std::array::from_fn(|i| vars[i]))?)?;

    let graph = g.finish();
    let variant = Variant::compile(&graph, &[Arc::new(backend.clone())], &Options::default())?;
    let mut inputs = Vec::from(inputs.map(Data::from));
    if graph.random_state_position().is_some() {
        inputs.push(RandomState { seed: backend.fresh_seed()?, call: 0 }.to_tensor().into());
    }
    variant.run(&inputs, variant.bind(&inputs)?, OutputBinding::default(), Delivery::Return, None)?.into_result()?[0]
        .to_host()
}
