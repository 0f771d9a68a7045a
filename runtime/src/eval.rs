//! Results at once, without a session.

use std::sync::Arc;

use ferrule_graph::{Builder, Tensor, Var};

use crate::{Backend, Options, Result, Session, graph};

/// What [`eval`] runs on: a backend, a shared one, or a list of them in which each takes what those before cannot run.
pub trait Backends {
    /// The backends in order.
    fn to_list(&self) -> Vec<Arc<dyn Backend>>;
}

impl<B: Backend + Clone + 'static> Backends for B {
    fn to_list(&self) -> Vec<Arc<dyn Backend>> {
        vec![Arc::new(self.clone())]
    }
}

impl Backends for Arc<dyn Backend> {
    fn to_list(&self) -> Vec<Arc<dyn Backend>> {
        vec![self.clone()]
    }
}

impl Backends for [Arc<dyn Backend>] {
    fn to_list(&self) -> Vec<Arc<dyn Backend>> {
        self.to_vec()
    }
}

impl Backends for Vec<Arc<dyn Backend>> {
    fn to_list(&self) -> Vec<Arc<dyn Backend>> {
        self.clone()
    }
}

/// Computes `formula` of `inputs` on `backend`. It compiles in every call: for a loop, keep a [`Session`].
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
    backend: &(impl Backends + ?Sized),
    inputs: [&Tensor; INPUTS],
    formula: impl for<'g> FnOnce([Var<'g>; INPUTS]) -> graph::Result<Var<'g>>,
) -> Result<Tensor> {
    Ok(eval_many(backend, &inputs, |vars| Ok(vec![formula(std::array::from_fn(|i| vars[i]))?]))?.swap_remove(0))
}

/// Like [`eval`], for any number of inputs and results. [Tapped](Var::tap) values follow the results.
///
/// ```
/// use ferrule_runtime::{Reference, eval_many, graph::Tensor};
///
/// let x = Tensor::vector(vec![3, 9, 4]);
/// let results = eval_many(&Reference, &[&x], |x| Ok(vec![x[0].max(&[0])?, x[0].argmax(0)?]))?;
/// assert_eq!(results, [Tensor::scalar(9), Tensor::scalar(1i64)]);
/// # Ok::<(), ferrule_runtime::Error>(())
/// ```
pub fn eval_many(
    backend: &(impl Backends + ?Sized),
    inputs: &[&Tensor],
    formulas: impl for<'g> FnOnce(&[Var<'g>]) -> graph::Result<Vec<Var<'g>>>,
) -> Result<Vec<Tensor>> {
    let g = Builder::new();
    let mut vars = Vec::new();
    let mut arguments = Vec::new();
    for (position, &input) in inputs.iter().enumerate() {
        vars.push(g.input(&position.to_string(), input.dtype(), input.shape())?);
        arguments.push((position.to_string(), input.clone()));
    }
    for (position, result) in formulas(&vars)?.into_iter().enumerate() {
        g.output(&format!("result {position}"), result)?;
    }
    Ok(Session::new(g.finish(), backend.to_list(), Options::default())?.run(arguments)?.into_vec())
}
