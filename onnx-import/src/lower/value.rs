//! What a name in a model stands for while it is lowered.

use std::rc::Rc;

use ferrule_graph::{Builder, DType, Error, Result, Scalar, Shape, Size, Tensor, Var};

use super::{List, Quantized};
use crate::error::{invalid, unsupported};

#[derive(Clone)]
pub(crate) enum Value<'g> {
    Tensor(Var<'g>),
    /// Symbolic sizes, such as the result of Shape. They become a node only if a tensor operation reads them.
    Sizes(Rc<Sizes>),
    /// A short list of integers and the parts that it is joined from, of which some may be known and some are not.
    Joined(Var<'g>, Rc<[Value<'g>]>),
    /// A single element whose rank, 0 or 1, depends on the branches taken at run time. In the graph it has rank 1.
    ScalarOrVector(Var<'g>),
    Quantized(Rc<Quantized<'g>>),
    Sequence(Rc<[Value<'g>]>),
    /// A sequence whose length is known only at run time.
    List(Rc<List<'g>>),
    /// An optional without a value. One that has a value is represented by that value.
    EmptyOptional,
}

impl<'g> From<Var<'g>> for Value<'g> {
    fn from(var: Var<'g>) -> Self {
        Self::Tensor(var)
    }
}

impl<'g> From<List<'g>> for Value<'g> {
    fn from(list: List<'g>) -> Self {
        Self::List(Rc::new(list))
    }
}

impl<'g> From<Quantized<'g>> for Value<'g> {
    fn from(quantized: Quantized<'g>) -> Self {
        Self::Quantized(Rc::new(quantized))
    }
}

impl<'g> Value<'g> {
    /// The value as a tensor in the graph.
    pub(crate) fn var(&self, g: &'g Builder) -> Result<Var<'g>> {
        match self {
            Self::Tensor(var) | Self::Joined(var, _) => Ok(*var),
            Self::ScalarOrVector(_) => Err(Error::NeedsExample),
            Self::Quantized(quantized) => quantized.real(),
            Self::Sizes(sizes) => sizes.var(g),
            Self::Sequence(_) | Self::List(_) => Err(invalid!("a tensor is needed where there is a sequence")),
            Self::EmptyOptional => Err(invalid!("a tensor is needed where there is an empty optional")),
        }
    }

    /// Like [`var`](Self::var), for a reader to which the rank of a single element makes no difference.
    pub(crate) fn elements(&self, g: &'g Builder) -> Result<Var<'g>> {
        if let Self::ScalarOrVector(var) = self { Ok(*var) } else { self.var(g) }
    }

    /// A sequence, which holds only tensors.
    pub(crate) fn sequence(items: Vec<Self>) -> Result<Self> {
        let are_tensors = items.iter().all(|item| !item.is_sequence() && !matches!(item, Self::EmptyOptional));
        if are_tensors {
            Ok(Self::Sequence(items.into()))
        } else {
            Err(unsupported!("a sequence of anything but tensors"))
        }
    }

    pub(crate) fn is_sequence(&self) -> bool {
        matches!(self, Self::Sequence(_) | Self::List(_))
    }

    /// The tensors of a sequence. If its length is known only at run time, the graph is specialised on their shapes.
    pub(crate) fn items(&self, g: &'g Builder) -> Result<Rc<[Self]>> {
        match self {
            Self::Sequence(items) => Ok(items.clone()),
            Self::List(list) => Ok(list.items(g)?.into_iter().map(Self::from).collect()),
            _ => Err(invalid!("a sequence is needed where there is none")),
        }
    }

    /// A sequence as a [`List`], unless it is empty and so has no type.
    pub(crate) fn list(&self, g: &'g Builder) -> Result<Option<List<'g>>> {
        match self {
            Self::List(list) => Ok(Some(List::clone(list))),
            _ => List::of(&self.items(g)?.iter().map(|item| item.var(g)).collect::<Result<Vec<_>>>()?),
        }
    }

    /// A list of integers, which remembers its `parts` if they are few. No part is itself joined.
    pub(crate) fn joined<'a>(whole: Var<'g>, parts: impl Iterator<Item = &'a Self>) -> Self
    where
        'g: 'a,
    {
        let plain =
            parts.flat_map(|part| if let Self::Joined(_, inner) = part { inner } else { std::slice::from_ref(part) });
        let parts: Rc<[Self]> = plain.take(Sizes::MAX_ELEMENTS + 1).cloned().collect();
        if parts.len() <= Sizes::MAX_ELEMENTS { Self::Joined(whole, parts) } else { whole.into() }
    }

    pub(crate) fn is_scalar_or_vector(&self) -> bool {
        matches!(self, Self::ScalarOrVector(_))
    }

    /// The value as sizes, if it was computed from some or is a small constant that they can stand for.
    pub(crate) fn as_sizes(&self) -> Option<Rc<Sizes>> {
        match self {
            Self::Sizes(sizes) => Some(sizes.clone()),
            Self::Tensor(var)
                if var.is_constant() && Size::product(&var.shape()).known()? <= Sizes::MAX_ELEMENTS as i64 =>
            {
                Sizes::of(&var.fix_value().ok()?).map(Rc::new)
            }
            _ => None,
        }
    }
}

/// A small tensor whose elements are symbolic sizes. For a float type they are fractions, and for `Bool` 0 or 1.
#[derive(Clone)]
pub(crate) struct Sizes {
    pub(crate) dtype: DType,
    pub(crate) shape: Shape,
    pub(crate) elements: Vec<Size>,
    /// What each element is divided by: positive, and 1 unless the type is a float.
    pub(crate) denominator: i64,
}

impl Sizes {
    /// The most elements that are tracked.
    pub(crate) const MAX_ELEMENTS: usize = 64;

    /// Integers of this shape.
    pub(crate) fn new(dtype: DType, shape: impl Into<Shape>, elements: Vec<Size>) -> Self {
        Self { dtype, shape: shape.into(), elements, denominator: 1 }
    }

    pub(crate) fn symbolic(&self) -> impl Iterator<Item = &Size> {
        self.elements.iter().filter(|size| size.known().is_none())
    }

    /// Whether sizes can stand for values of this type. Narrower ones would wrap or round.
    pub(crate) fn can_be(dtype: DType) -> bool {
        matches!(dtype, DType::I64 | DType::I32 | DType::Bool | DType::F32 | DType::F64)
    }

    /// Floats qualify if they are short binary fractions, with which float arithmetic on sizes is exact.
    fn of(tensor: &Tensor) -> Option<Self> {
        let dtype = tensor.dtype();
        if !Self::can_be(dtype) {
            return None;
        }
        if !dtype.is_float() {
            return Some(Self::new(dtype, tensor.shape(), tensor.scalars().map(|n| n.to_i64().into()).collect()));
        }
        let scaled = |denominator: i64| tensor.scalars().map(move |value| value.to_f64() * denominator as f64);
        let is_exact = |&denominator: &i64| scaled(denominator).all(|x| x.fract() == 0.0 && x.abs() < 1e7);
        let denominator = (0..=8).map(|bits| 1 << bits).find(is_exact)?;
        let elements = scaled(denominator).map(|x| (x as i64).into()).collect();
        Some(Self { dtype, shape: tensor.shape().clone(), elements, denominator })
    }

    /// The value, which is an ordinary constant if no symbol is left.
    pub(crate) fn into_value(mut self, g: &Builder) -> Result<Value<'_>> {
        for size in &mut self.elements {
            *size = g.simplify(size);
        }
        if self.elements.iter().all(|size| size.known().is_some()) {
            return self.var(g).map(Value::Tensor);
        }
        Ok(Value::Sizes(Rc::new(self)))
    }

    /// The known elements as a constant, with each other one selected into its place, which fuses to one kernel.
    fn var<'g>(&self, g: &'g Builder) -> Result<Var<'g>> {
        let known = |i: usize| Scalar::Int(self.elements[i].known().unwrap_or(0));
        let mut flat = g.constant(Tensor::from_fn(DType::I64, [self.elements.len()], known)?);
        for (i, size) in self.elements.iter().enumerate().filter(|(_, size)| size.known().is_none()) {
            let size = g.size(size)?;
            flat = match self.elements.len() {
                1 => size,
                len => g.iota(len)?.equal(i as i64)?.select(size, flat)?,
            };
        }
        let whole = flat.reshape(&self.shape)?.cast(self.dtype)?;
        if self.denominator == 1 { Ok(whole) } else { whole / self.denominator }
    }
}
