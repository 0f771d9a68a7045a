//! Operators that users define.

use std::any::Any;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use crate::error::ensure;
use crate::{Builder, DType, Error, Op, Result, Shape, Tensor, Type, Var};

type Rule = dyn Fn(&[Type]) -> Result<Type> + Send + Sync;
type Function = dyn Fn(&[Tensor]) -> Result<Tensor> + Send + Sync;
type Decomposition = dyn for<'g> Fn(&[Var<'g>]) -> Result<Var<'g>> + Send + Sync;
type Gradient = dyn for<'g> Fn(&[Var<'g>], Var<'g>) -> Result<Vec<Option<Var<'g>>>> + Send + Sync;

/// A custom operator with one result. It has a shape rule, and any of: a function for the host, kernels for other
/// backends, and a decomposition. A backend runs its own kernel if there is one, and otherwise the decomposition. If it
/// can do neither, the next backend is asked.
///
/// An operator is equal only to its clones, whatever its name.
///
/// ```
/// use ferrule_graph::{Builder, DType, Operator, Tensor, interpret};
///
/// let reverse = Operator::new("Reverse", |inputs| Ok(inputs[0].clone())).with_function(|inputs| {
///     Ok(Tensor::vector(inputs[0].to_vec::<i32>()?.into_iter().rev().collect()))
/// });
/// let g = Builder::new();
/// g.output("y", g.apply(&reverse, &[g.input("x", DType::I32, [3])?])?)?;
/// assert_eq!(interpret(&g.finish(), &[Tensor::vector(vec![1, 2, 3])])?, [Tensor::vector(vec![3, 2, 1])]);
/// # Ok::<(), ferrule_graph::Error>(())
/// ```
#[derive(Clone)]
pub struct Operator(Arc<Definition>);

#[derive(Clone)]
struct Definition {
    name: String,
    rule: Arc<Rule>,
    function: Option<Arc<Function>>,
    kernels: Vec<Arc<dyn Any + Send + Sync>>,
    decomposition: Option<Arc<Decomposition>>,
    gradient: Option<Arc<Gradient>>,
}

impl Operator {
    /// `rule` checks the number and the types of the inputs, and gives the type of the result.
    pub fn new(name: &str, rule: impl Fn(&[Type]) -> Result<Type> + Send + Sync + 'static) -> Self {
        Self(Arc::new(Definition {
            name: name.into(),
            rule: Arc::new(rule),
            function: None,
            kernels: Vec::new(),
            decomposition: None,
            gradient: None,
        }))
    }

    /// With a function that the CPU and the interpreter run.
    pub fn with_function(mut self, function: impl Fn(&[Tensor]) -> Result<Tensor> + Send + Sync + 'static) -> Self {
        Arc::make_mut(&mut self.0).function = Some(Arc::new(function));
        self
    }

    /// With a kernel, of a type that its backend defines.
    pub fn with_kernel(mut self, kernel: impl Any + Send + Sync) -> Self {
        Arc::make_mut(&mut self.0).kernels.push(Arc::new(kernel));
        self
    }

    /// With a definition in terms of other operations. That also gives it a gradient, and lets modules hold it.
    pub fn with_decomposition(
        mut self,
        decomposition: impl for<'g> Fn(&[Var<'g>]) -> Result<Var<'g>> + Send + Sync + 'static,
    ) -> Self {
        Arc::make_mut(&mut self.0).decomposition = Some(Arc::new(decomposition));
        self
    }

    /// With a rule that takes the inputs and the gradient of the result, and gives that of each input which has one.
    pub fn with_gradient(
        mut self,
        gradient: impl for<'g> Fn(&[Var<'g>], Var<'g>) -> Result<Vec<Option<Var<'g>>>> + Send + Sync + 'static,
    ) -> Self {
        Arc::make_mut(&mut self.0).gradient = Some(Arc::new(gradient));
        self
    }

    /// The name, which is only for display.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Its kernel of this type.
    pub fn kernel<K: Any>(&self) -> Option<&K> {
        self.0.kernels.iter().rev().find_map(|kernel| kernel.downcast_ref())
    }

    /// Whether it has a function for the host.
    pub fn has_function(&self) -> bool {
        self.0.function.is_some()
    }

    /// Runs that function, and checks that the result is what the shape rule has promised.
    pub fn call(&self, inputs: &[Tensor], dtype: DType, shape: &Shape) -> Result<Tensor> {
        let missing = || Error::Unsupported(format!("{} has no function for the host", self.name()));
        let result = self.0.function.as_ref().ok_or_else(missing)?(inputs)?;
        ensure!(
            result.dtype() == dtype && result.shape() == shape,
            "{} gave {} {}, but its rule says {dtype} {shape}",
            self.name(),
            result.dtype(),
            result.shape()
        );
        Ok(result)
    }

    /// Applies its [gradient rule](Self::with_gradient) to a node's `inputs` and the `gradient` of its result. Returns
    /// the gradient of each input, or `None` if the operator has no rule.
    pub fn gradient<'g>(&self, inputs: &[Var<'g>], gradient: Var<'g>) -> Option<Result<Vec<Option<Var<'g>>>>> {
        Some(self.0.gradient.as_ref()?(inputs, gradient))
    }

    pub(crate) fn result(&self, inputs: &[Type]) -> Result<Type> {
        (self.0.rule)(inputs)
    }

    pub(crate) fn decomposed<'g>(&self, inputs: &[Var<'g>], ty: &Type) -> Result<Option<Var<'g>>> {
        let Some(decomposition) = &self.0.decomposition else { return Ok(None) };
        let result = decomposition(inputs)?;
        let agree = || result.shape().iter().zip(&ty.shape).all(|(a, b)| result.builder().assume_equal(a, b));
        let fits = (result.dtype(), result.rank()) == (ty.dtype, ty.shape.rank()) && agree();
        ensure!(fits, "the decomposition of {} gives {}, but its rule says {ty}", self.name(), result.ty());
        Ok(Some(result))
    }
}

impl Builder {
    /// Applies an operator of your own.
    pub fn apply<'g>(&'g self, operator: &Operator, inputs: &[Var<'g>]) -> Result<Var<'g>> {
        let ty = operator.result(&inputs.iter().map(|input| input.ty()).collect::<Vec<_>>())?;
        let Definition { name, function, kernels, gradient, .. } = &*operator.0;
        if function.is_none() && kernels.is_empty() {
            let missing = || Error::Invalid(format!("{name} has no function, kernel or decomposition"));
            let result = operator.decomposed(inputs, &ty)?.ok_or_else(missing)?;
            if gradient.is_none() {
                return Ok(result);
            }
        }
        self.push(Op::Custom(operator.clone()), inputs, Type::new(ty.dtype, self.checked_shape(ty.shape)?))
    }
}

impl PartialEq for Operator {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Operator {}

impl Hash for Operator {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

impl fmt::Debug for Operator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
