//! [`Call`]: one node as its lowering sees it. It gives inputs and attributes by type, with errors that say what is
//! wrong.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;

use ferrule_graph::{Builder, DType, Error, Origin, Result, Scalar, Size, Tensor, Var, limits};

use super::scope::{Attributes, Scope};
use super::{Overrides, Quantized, Value};
use crate::error::{ensure, invalid, unsupported};
use crate::file::{self, Attribute, Body, Node, StoredTensor};

pub(crate) struct Call<'s, 'g> {
    pub(crate) g: &'g Builder,
    /// The version of the operator's domain.
    pub(crate) opset: i64,
    pub(super) scope: &'s Scope<'s, 'g>,
    node: &'g Node,
    origin: &'s Origin,
    inputs: Vec<Option<Value<'g>>>,
    /// Each with whether the lowering has read it.
    attributes: Rc<[(&'g str, &'g Attribute, Cell<bool>)]>,
}

impl<'s, 'g> Call<'s, 'g> {
    pub(super) fn new(
        scope: &'s Scope<'s, 'g>,
        node: &'g Node,
        origin: &'s Origin,
        inputs: Vec<Option<Value<'g>>>,
        attributes: Attributes<'g>,
    ) -> Result<Self> {
        let opset = scope.opset(&node.domain).ok_or_else(|| invalid!("the model imports no opset for its domain"))?;
        let attributes = attributes.into_iter().map(|(name, value)| (name, value, Cell::new(false))).collect();
        Ok(Self { g: scope.context.g, opset, scope, node, origin, inputs, attributes })
    }

    /// Lowers the node. An attribute that the operator never looks at might change the result, so it is refused.
    pub(super) fn apply(self, lower: impl FnOnce(&Self) -> Result<Vec<Value<'g>>>) -> Result<Vec<Value<'g>>> {
        let results = lower(&self)?;
        match self.attributes.iter().find(|(name, _, seen)| !seen.get() && !name.starts_with('_')) {
            Some((name, ..)) => Err(unsupported!("the attribute {name:?}")),
            None => Ok(results),
        }
    }

    /// The same node with other inputs.
    pub(crate) fn with_inputs(&self, inputs: Vec<Option<Value<'g>>>) -> Self {
        Self { inputs, attributes: self.attributes.clone(), ..*self }
    }

    pub(crate) fn origin(&self) -> &Origin {
        self.origin
    }

    pub(crate) fn overrides(&self) -> &Overrides {
        &self.scope.context.overrides
    }

    /// See [`Context::or_needs_example`](super::Context::or_needs_example).
    pub(crate) fn or_needs_example(&self, error: Error) -> Error {
        self.scope.context.or_needs_example(error)
    }

    /// The number of outputs, including those that are left out.
    pub(crate) fn output_count(&self) -> usize {
        self.node.outputs.len()
    }

    /// Whether the node names this output.
    pub(crate) fn wants(&self, output: usize) -> bool {
        self.node.outputs.get(output).is_some_and(|name| !name.is_empty())
    }

    /// Inlines a subgraph.
    pub(crate) fn run(&self, body: &'g Body, inputs: Vec<Value<'g>>) -> Result<Vec<Value<'g>>> {
        let results = self.scope.inner(body).run(inputs.into_iter().map(Some).collect());
        self.g.set_origin(self.origin.clone());
        results
    }

    /// A tensor of the file as a value.
    pub(crate) fn constant(&self, stored: &'g StoredTensor) -> Result<Value<'g>> {
        self.scope.context.constant(stored)
    }
}

/// Inputs.
impl<'g> Call<'_, 'g> {
    /// All inputs as they are, with `None` for those that are left out.
    pub(crate) fn values(&self) -> &[Option<Value<'g>>] {
        &self.inputs
    }

    pub(crate) fn input_name(&self, index: usize) -> Option<&'g str> {
        self.node.inputs.get(index).map(String::as_str).filter(|name| !name.is_empty())
    }

    pub(crate) fn has(&self, index: usize) -> bool {
        matches!(self.inputs.get(index), Some(Some(_)))
    }

    pub(crate) fn value(&self, index: usize) -> Result<&Value<'g>> {
        self.inputs.get(index).and_then(Option::as_ref).ok_or_else(|| invalid!("input {index} is missing"))
    }

    pub(crate) fn input(&self, index: usize) -> Result<Var<'g>> {
        self.value(index)?.var(self.g)
    }

    pub(crate) fn optional(&self, index: usize) -> Result<Option<Var<'g>>> {
        if self.has(index) { self.input(index).map(Some) } else { Ok(None) }
    }

    /// Every input, of which there is at least one.
    pub(crate) fn inputs(&self) -> Result<Vec<Var<'g>>> {
        (0..self.inputs.len().max(1)).map(|index| self.input(index)).collect()
    }

    /// An input that has not been dequantised yet.
    pub(crate) fn quantized(&self, index: usize) -> Option<&Quantized<'g>> {
        if let Ok(Value::Quantized(quantized)) = self.value(index) { Some(quantized) } else { None }
    }

    /// An input that must have `rank` axes.
    pub(crate) fn ranked(&self, index: usize, rank: usize) -> Result<Var<'g>> {
        let x = self.input(index)?;
        ensure!(
            x.rank() == rank,
            "input {index} must have {rank} axes, not the shape {}",
            self.g.display_shape(&x.shape())
        );
        Ok(x)
    }

    /// An input of one element, without its axes.
    pub(crate) fn scalar(&self, index: usize) -> Result<Var<'g>> {
        self.value(index)?.elements(self.g)?.reshape([0; 0])
    }

    /// An integer input that gives sizes. They are symbolic unless it is constant.
    pub(crate) fn sizes(&self, index: usize) -> Result<Vec<Size>> {
        self.sizes_in(self.value(index)?)
    }

    /// Like [`sizes`](Self::sizes), for an input of one element.
    pub(crate) fn size(&self, index: usize) -> Result<Size> {
        only(index, self.sizes(index)?)
    }

    /// An integer input on whose value the graph is specialised.
    pub(crate) fn fixed_ints(&self, index: usize) -> Result<Vec<i64>> {
        match self.value(index)? {
            Value::Sizes(_) => self.sizes(index)?.iter().map(|size| self.g.fix_size(size)).collect(),
            _ => Ok(self.fixed(self.input(index)?)?.scalars().map(Scalar::to_i64).collect()),
        }
    }

    pub(crate) fn fixed_int(&self, index: usize) -> Result<i64> {
        only(index, self.fixed_ints(index)?)
    }

    /// A float input on whose value the graph is specialised.
    pub(crate) fn fixed_floats(&self, index: usize) -> Result<Vec<f64>> {
        Ok(self.fixed(self.input(index)?)?.scalars().map(Scalar::to_f64).collect())
    }

    pub(crate) fn fixed_float(&self, index: usize) -> Result<f64> {
        Ok(self.scalar(index)?.fix_value()?.at(0).to_f64())
    }

    pub(super) fn fixed(&self, list: Var<'g>) -> Result<Tensor> {
        let len = self.g.fix_size(&Size::product(&list.shape()))?;
        if len > limits::MAX_LIST_ELEMENTS {
            return Err(limits::exceeded(format_args!("a list of {len}"), limits::MAX_LIST_ELEMENTS, "elements"));
        }
        list.fix_value()
    }

    /// A list that is an attribute in an operator's older forms and an input in the newer ones.
    pub(crate) fn list(&self, name: &str, index: usize) -> Result<Option<Vec<Size>>> {
        match self.ints(name)? {
            Some(list) => Ok(Some(list.iter().map(Size::from).collect())),
            None if self.has(index) => self.sizes(index).map(Some),
            None => Ok(None),
        }
    }

    /// Like [`list`](Self::list), for the one called `axes`, on whose value the graph is specialised.
    pub(crate) fn axes(&self, index: usize) -> Result<Option<Vec<i64>>> {
        match self.ints("axes")? {
            Some(axes) => Ok(Some(axes.into())),
            None if self.has(index) => self.fixed_ints(index).map(Some),
            None => Ok(None),
        }
    }
}

macro_rules! typed_attributes {
    ($($method:ident: $variant:ident, $what:literal, $ty:ty, |$value:ident| $convert:expr;)*) => {$(
        pub(crate) fn $method(&self, name: &str) -> Result<Option<$ty>> {
            match self.attribute(name) {
                Some(Attribute::$variant($value)) => Ok(Some($convert)),
                Some(_) => Err(invalid!("the attribute {name:?} must be {}", $what)),
                None => Ok(None),
            }
        }
    )*};
}

/// Attributes.
impl<'g> Call<'_, 'g> {
    typed_attributes! {
        optional_int: Int, "an integer", i64, |value| *value;
        optional_float: Float, "a float", f64, |value| f64::from(*value);
        optional_text: Text, "a string", &'g str, |value| value;
        ints: Ints, "a list of integers", &'g [i64], |value| value;
        floats: Floats, "a list of floats", &'g [f32], |value| value;
        texts: Texts, "a list of strings", &'g [String], |value| value;
        tensor: Tensor, "a tensor", &'g StoredTensor, |value| value;
        optional_graph: Graph, "a graph", &'g Arc<Body>, |value| value;
    }

    fn attribute(&self, name: &str) -> Option<&'g Attribute> {
        let (_, value, seen) = self.attributes.iter().find(|(own, ..)| *own == name)?;
        seen.set(true);
        Some(value)
    }

    /// A list of any type, or a tensor, as a vector.
    pub(crate) fn vector(&self, name: &str) -> Result<Option<Tensor>> {
        Ok(Some(match self.attribute(name) {
            Some(Attribute::Ints(list)) => Tensor::vector(list.clone()),
            Some(Attribute::Floats(list)) => Tensor::vector(list.clone()),
            Some(Attribute::Texts(list)) => Tensor::from_strings([list.len()], list)?,
            Some(Attribute::Tensor(stored)) => stored.tensor()?.reshape([stored.tensor()?.len()])?,
            Some(_) => return Err(invalid!("the attribute {name:?} must be a list")),
            None => return Ok(None),
        }))
    }

    /// Accepts attributes that have no bearing on the result.
    pub(crate) fn ignore(&self, names: &[&str]) {
        for (.., seen) in self.attributes.iter().filter(|(name, ..)| names.contains(name)) {
            seen.set(true);
        }
    }

    /// Accepts attributes that switch on what is not implemented, as long as they have these defaults. ONNX Runtime
    /// writes out the defaults of a node that it hands to a provider.
    pub(crate) fn require_defaults(&self, defaults: &[(&str, i64)]) -> Result<()> {
        for &(name, default) in defaults {
            if self.int(name, default)? != default {
                return Err(unsupported!("the attribute {name:?}"));
            }
        }
        Ok(())
    }

    pub(crate) fn int(&self, name: &str, default: i64) -> Result<i64> {
        Ok(self.optional_int(name)?.unwrap_or(default))
    }

    pub(crate) fn required_int(&self, name: &str) -> Result<i64> {
        required(name, self.optional_int(name)?)
    }

    /// An integer that counts something, of which there is at least one.
    pub(crate) fn count(&self, name: &str, default: Option<i64>) -> Result<usize> {
        let count = required(name, self.optional_int(name)?.or(default))?;
        ensure!((1..1 << 31).contains(&count), "the attribute {name:?} cannot be {count}");
        Ok(count as usize)
    }

    pub(crate) fn flag(&self, name: &str, default: bool) -> Result<bool> {
        Ok(self.int(name, default.into())? != 0)
    }

    /// The default is rounded as a stored attribute would be.
    pub(crate) fn float(&self, name: &str, default: f32) -> Result<f64> {
        Ok(self.optional_float(name)?.unwrap_or(default.into()))
    }

    pub(crate) fn graph(&self, name: &str) -> Result<&'g Arc<Body>> {
        required(name, self.optional_graph(name)?)
    }

    /// What the string stands for among `choices`, the first of which is the default.
    pub(crate) fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> Result<T> {
        let text = self.optional_text(name)?.filter(|text| !text.is_empty()).unwrap_or(choices[0].0);
        let chosen = choices.iter().find(|(choice, _)| choice.eq_ignore_ascii_case(text));
        chosen.map(|(_, value)| *value).ok_or_else(|| unsupported!("the {name} {text:?}"))
    }

    /// An element type. The code 0 leaves it open.
    pub(crate) fn dtype(&self, name: &str) -> Result<Option<DType>> {
        self.optional_int(name)?.filter(|&code| code != 0).map(file::dtype).transpose()
    }
}

fn only<T>(index: usize, mut list: Vec<T>) -> Result<T> {
    ensure!(list.len() == 1, "input {index} must have one element, not {}", list.len());
    Ok(list.remove(0))
}

fn required<T>(name: &str, value: Option<T>) -> Result<T> {
    value.ok_or_else(|| invalid!("the attribute {name:?} is missing"))
}
