//! Control flow, and sizes that depend on data.

use std::sync::Arc;

use super::{Builder, Var};
use crate::error::ensure;
use crate::ir::ControlKind;
use crate::{Control, DType, Error, Graph, Node, Op, Result, Shape, Size, Source, Tensor, Type, Value};

/// A result's element type, and those of its sizes that are the same in every call.
type ResultType = (DType, Vec<Option<i64>>);

impl Var<'_> {
    /// The value of an integer with one element, as a size. It must not be negative.
    ///
    /// Unless the value is constant, the size is a new symbol, and a device must wait here for the host to read it.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let n = g.input("n", DType::I64, shape![])?.to_size()?;
    /// g.output("range", g.iota(n)?)?;
    /// let outputs = interpret(&g.finish(), &[Tensor::scalar(3i64)])?;
    /// assert_eq!(outputs[0].to_vec::<i64>()?, [0, 1, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn to_size(self) -> Result<Size> {
        let g = self.builder;
        ensure!(!self.dtype().is_float(), "a size cannot be {}", self.dtype());
        let value = self.cast(DType::I64)?.reshape([0; 0])?;
        if value.is_constant() {
            return Ok(g.checked_shape([value.fix_value()?.at(0).to_i64().into()].into())?[0].clone());
        }
        let known = g.0.borrow().bound_sizes.get(&value.value).cloned();
        if let Some(size) = known {
            return Ok(g.simplify(&size));
        }
        let size = g.deferred_symbol();
        g.bind_when_needed(&[g.push(Op::BindDim(size.clone()), &[value], placeholder_type())?]);
        g.0.borrow_mut().bound_sizes.insert(value.value, size.clone());
        Ok(size)
    }

    /// The results of a branch's or a loop's node, in order.
    pub fn results(self) -> Vec<Self> {
        let graph = &self.builder.0.borrow().graph;
        let is_result =
            |node: &Node<'_>| matches!(node.op(), Op::TupleElement { .. }) && node.input(0).value() == self.value;
        graph.nodes().skip(self.value.0).filter(is_result).map(|node| Self { value: node.value(), ..self }).collect()
    }

    /// Makes this node, a loop, also stack `value` of its body's most general graph, and gives that result. A backward
    /// pass uses it to keep what it needs of each pass. `item` is the value's shape, in the sizes of the loop's graph.
    pub fn also_stack(self, value: Value, item: &[Size]) -> Result<Self> {
        let g = self.builder;
        let not_a_loop = || Error::Invalid(format!("{self:?} is no loop"));
        let Op::Control(control) = self.op() else { return Err(not_a_loop()) };
        let ControlKind::Loop { body, carried, empty } = control.kind() else { return Err(not_a_loop()) };
        let body = body.graph(None)?;
        ensure!(value.0 < body.len(), "the loop's body has no value %{}", value.0);
        let dtype = body.node(value).dtype();
        let passes = match self.results().get(*carried) {
            Some(stacked) => stacked.size(0)?,
            None => g.deferred_symbol(),
        };
        let outputs = body.outputs.iter().cloned().chain([(format!("stacked {}", empty.len()), value)]);
        let kind = ControlKind::Loop {
            body: Arc::new(body.with_outputs(outputs)),
            carried: *carried,
            empty: [empty.clone(), vec![empty_stack(dtype, item.iter().map(Size::known))?]].concat(),
        };
        g.0.borrow_mut().graph.nodes[self.value.0].op = Op::Control(Control::new(kind));
        let result = self.tuple_element(carried + empty.len(), Type::new(dtype, [&[passes], item].concat()))?;
        g.bind_when_needed(&[result]);
        Ok(result)
    }

    pub(super) fn tuple_element(self, index: usize, ty: Type) -> Result<Self> {
        self.builder.push(Op::TupleElement { index, shape: ty.shape.clone() }, &[self], ty)
    }
}

/// What a stacked result is after no pass, given those sizes of an item that are known.
pub(super) fn empty_stack(dtype: DType, item: impl Iterator<Item = Option<i64>>) -> Result<Tensor> {
    let shape: Shape = [0].into_iter().chain(item.map(|size| size.unwrap_or(0) as usize)).collect();
    Ok(Tensor::zeros(dtype, shape)?)
}

impl Builder {
    /// An if-else: runs the first of `bodies` on `arguments` if `condition` is true, and otherwise the second.
    ///
    /// Both bodies must be buildable without an example, and return results of the same types and ranks.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let times = |factor: i32| -> Result<std::sync::Arc<dyn Source>> {
    ///     let body = Builder::new();
    ///     body.output("y", (body.input("x", DType::I32, [2])? * factor)?)?;
    ///     Ok(std::sync::Arc::new(body.finish()))
    /// };
    /// let x = g.input("x", DType::I32, [2])?;
    /// let results = g.branch(x.sum(&[0])?.greater(0)?, [times(10)?, times(-1)?], &[x])?;
    /// g.output("y", results[0])?;
    /// let outputs = interpret(&g.finish(), &[Tensor::vector(vec![1, 2])])?;
    /// assert_eq!(outputs[0].to_vec::<i32>()?, [10, 20]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias("if", "cond"))]
    pub fn branch<'g>(
        &'g self,
        condition: Var<'g>,
        bodies: [Arc<dyn Source>; 2],
        arguments: &[Var<'g>],
    ) -> Result<Vec<Var<'g>>> {
        let then = results(&*bodies[0], arguments)?;
        let otherwise = results(&*bodies[1], arguments)?;
        ensure!(then.len() == otherwise.len(), "the branches give {} and {} results", then.len(), otherwise.len());
        let types = then.into_iter().zip(otherwise).map(|(a, b)| common_type(a, b)).collect::<Result<_>>()?;
        let types = self.with_new_symbols(types);
        self.control(ControlKind::Branch(bodies), &[&[as_condition(condition)?], arguments].concat(), types)
    }

    /// A while loop: runs `body` while `condition` is true, for at most `limit` iterations. Where the carried values keep
    /// their shapes, a [`LoopBody`](crate::LoopBody) is easier to write.
    ///
    /// The body takes the iteration number (`I64`), the condition (`Bool`), the loop-`carried` values and the
    /// `captured` ones. It returns the next condition, the next carried values and any number of other values. The
    /// loop's results are the final carried values, then each of the other values stacked over the iterations. The body
    /// must be buildable without an example, and each size of a carried value that changes must be free in its
    /// signature.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// // while x < 100 { x *= 2 }
    /// let body = Builder::new();
    /// body.input("iteration", DType::I64, shape![])?;
    /// body.input("condition", DType::Bool, shape![])?;
    /// let doubled = (body.input("x", DType::I32, shape![])? * 2)?;
    /// body.output("condition", doubled.less(100)?)?;
    /// body.output("x", doubled)?;
    ///
    /// let x = g.input("x", DType::I32, shape![])?;
    /// let results = g.repeat(g.size(i64::MAX)?, x.less(100)?, std::sync::Arc::new(body.finish()), &[x], &[])?;
    /// g.output("y", results[0])?;
    /// assert_eq!(interpret(&g.finish(), &[Tensor::scalar(3)])?, [Tensor::scalar(192)]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias("while", "while_loop", "loop"))]
    pub fn repeat<'g>(
        &'g self,
        limit: Var<'g>,
        condition: Var<'g>,
        body: Arc<dyn Source>,
        carried: &[Var<'g>],
        captured: &[Var<'g>],
    ) -> Result<Vec<Var<'g>>> {
        let inputs =
            [&[limit.cast(DType::I64)?.reshape([0; 0])?, as_condition(condition)?], carried, captured].concat();
        let mut given = results(&*body, &inputs)?;
        ensure!(
            given.len() > carried.len(),
            "the body has {} outputs for {} carried values",
            given.len(),
            carried.len()
        );
        let stacked = given.split_off(1 + carried.len());

        let last = carried
            .iter()
            .zip(&given[1..])
            .map(|(first, next)| common_type(result_type(first.dtype(), &first.shape()), next.clone()));
        let mut types = last.collect::<Result<Vec<_>>>()?;
        let empty = stacked.iter().map(|(dtype, sizes)| empty_stack(*dtype, sizes.iter().copied()));
        let empty = empty.collect::<Result<_>>()?;
        types.extend(stacked.into_iter().map(|(dtype, sizes)| (dtype, [vec![None], sizes].concat())));
        self.control(ControlKind::Loop { body, carried: carried.len(), empty }, &inputs, self.with_new_symbols(types))
    }

    fn with_new_symbols(&self, types: Vec<ResultType>) -> Vec<Type> {
        let size = |known: Option<i64>| known.map_or_else(|| self.deferred_symbol(), Size::from);
        let ty = |(dtype, sizes): ResultType| Type::new(dtype, sizes.into_iter().map(size).collect::<Vec<_>>());
        types.into_iter().map(ty).collect()
    }

    pub(super) fn control<'g>(
        &'g self,
        kind: ControlKind,
        inputs: &[Var<'g>],
        types: Vec<Type>,
    ) -> Result<Vec<Var<'g>>> {
        let node = self.push(Op::Control(Control::new(kind)), inputs, placeholder_type())?;
        let results = types.into_iter().enumerate().map(|(index, ty)| node.tuple_element(index, ty));
        let results = results.collect::<Result<Vec<_>>>()?;
        self.bind_when_needed(&results);
        Ok(results)
    }

    /// Whether `size` has a symbol that is bound only while the graph runs.
    pub fn depends_on_data(&self, size: &Size) -> bool {
        self.0.borrow().graph.depends_on_data(size)
    }

    pub(super) fn deferred_symbol(&self) -> Size {
        let id = self.0.borrow().graph.symbols;
        self.0.borrow_mut().graph.deferred_symbols.insert(id);
        self.symbol(&format!("size{id}"))
    }
}

/// The type of a node whose own result is never read.
fn placeholder_type() -> Type {
    Type::new(DType::Bool, [Size::ZERO])
}

fn as_condition(condition: Var<'_>) -> Result<Var<'_>> {
    ensure!(condition.dtype() == DType::Bool, "a condition must be bool, not {}", condition.dtype());
    condition.reshape([0; 0])
}

fn result_type(dtype: DType, shape: &[Size]) -> ResultType {
    (dtype, shape.iter().map(Size::known).collect())
}

/// The results of a body, after checking that it takes `arguments`.
fn results(body: &dyn Source, arguments: &[Var<'_>]) -> Result<Vec<ResultType>> {
    let graph: Graph = body.graph(None)?;
    let has_own_state = graph.random_state_position().is_some();
    ensure!(!has_own_state, "a body cannot have a random state of its own: pass it the outer graph's as an argument");
    let takes = graph.inputs().map(|(_, node)| (node.dtype(), node.shape().rank()));
    let fits = takes.eq(arguments.iter().map(|argument| (argument.dtype(), argument.rank())));
    ensure!(
        fits,
        "a body that takes {:?} is given {arguments:?}",
        graph.inputs().map(|input| input.1).collect::<Vec<_>>()
    );
    Ok(graph.outputs().map(|(_, node)| result_type(node.dtype(), node.shape())).collect())
}

/// The type of a value that is either `a` or `b`.
fn common_type(a: ResultType, b: ResultType) -> Result<ResultType> {
    if a.0 != b.0 || a.1.len() != b.1.len() {
        let kinds = [a, b].map(|(dtype, sizes)| format!("{dtype} of rank {}", sizes.len())).join(" or ");
        return Err(Error::Unsupported(format!("a value that is {kinds}, depending on data, is not supported")));
    }
    Ok((a.0, a.1.into_iter().zip(b.1).map(|(a, b)| if a == b { a } else { None }).collect()))
}
