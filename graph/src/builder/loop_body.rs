//! Loops whose body is built beside the graph around it, and shares its symbols.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::control::empty_stack;
use super::{Assumptions, Builder, Var};
use crate::error::ensure;
use crate::ir::ControlKind;
use crate::{DType, Error, Graph, Op, Result, Shape, Size, Type, Value};

/// The body of a loop, while it is built. Its values belong to a [builder](Self::builder) of its own, into which
/// [`carry`](Self::carry) and [`capture`](Self::capture) bring those of the graph around it. Sizes are the same in both.
///
/// A loop with a known count runs on a device without the host, and has a gradient. A [tap](Var::tap) in the body shows
/// the values of all passes.
///
/// ```
/// # use ferrule_graph::*;
/// let g = Builder::new();
/// let x = g.input("x", DType::F32, shape![g.symbol("time"), 2])?;
///
/// // A moving average over time.
/// let body = LoopBody::new(&g)?;
/// let average = body.carry(g.full(DType::F32, [2], 0)?)?;
/// let next = ((average + body.capture(x)?.gather(0, body.iteration()))? * 0.5)?;
/// body.update(average, next)?;
/// let all = body.stack(next)?;
/// g.output("averages", body.finish(x.size(0)?)?[all])?;
///
/// let outputs = interpret(&g.finish(), &[Tensor::new([2, 2], vec![4.0f32, 8.0, 0.0, 2.0])?])?;
/// assert_eq!(outputs[0], Tensor::new([2, 2], vec![2.0f32, 4.0, 1.0, 3.0])?);
/// # Ok::<(), Error>(())
/// ```
#[doc(alias("scan", "for_loop", "fori_loop"))]
pub struct LoopBody<'g> {
    outer: &'g Builder,
    inner: Builder,
    iteration: Value,
    /// The input that ONNX's convention gives every body, and that is always true.
    is_running: Value,
    ports: RefCell<Ports<'g>>,
}

#[derive(Default)]
struct Ports<'g> {
    /// The first value of each carried one, its input, and its next value.
    carried: Vec<(Var<'g>, Value, Option<Value>)>,
    /// What makes each other argument of the loop, and its input.
    captured: Vec<(Argument<'g>, Value)>,
    /// What each captured value or constant is inside, by its position outside.
    inside: HashMap<usize, Value>,
    stacked: Vec<Value>,
    condition: Option<Value>,
    results: Vec<ResultSource>,
}

type Argument<'g> = Box<dyn FnOnce() -> Result<Var<'g>> + 'g>;

enum ResultSource {
    Carried(usize),
    Stacked(usize),
}

impl<'g> LoopBody<'g> {
    /// An empty body for a loop of `outer`.
    pub fn new(outer: &'g Builder) -> Result<Self> {
        let inner = Builder::assuming(Assumptions::Usual);
        inner.0.borrow_mut().graph.symbols = outer.0.borrow().graph.symbols;
        inner.set_origins(&outer.origins());
        let iteration = inner.input("iteration", DType::I64, [0; 0])?.value;
        let is_running = inner.input("condition", DType::Bool, [0; 0])?.value;
        Ok(Self { outer, inner, iteration, is_running, ports: RefCell::default() })
    }

    /// The builder of the body's values.
    pub fn builder(&self) -> &Builder {
        &self.inner
    }

    /// The number of this pass, from 0, as an `I64` with no axes.
    pub fn iteration(&self) -> Var<'_> {
        self.var(self.iteration)
    }

    /// A value that is `first` in the first pass, and then what [`update`](Self::update) gives it.
    pub fn carry(&self, first: Var<'g>) -> Result<Var<'_>> {
        self.outer.own(&[first])?;
        let input = self.input(&first.ty())?;
        self.ports.borrow_mut().carried.push((first, input.value, None));
        Ok(input)
    }

    /// A value of the outer graph, which is the same in every pass. A constant stays one.
    pub fn capture(&self, value: Var<'g>) -> Result<Var<'_>> {
        self.outer.own(&[value])?;
        if let Some(&known) = self.ports.borrow().inside.get(&value.index()) {
            return Ok(self.var(known));
        }
        let inside = match value.op_and_input() {
            (Op::Constant(tensor), _) => self.inner.constant(tensor),
            (op, Some(source)) if value.is_constant() => self.inner.push(op, &[self.capture(source)?], value.ty())?,
            _ => self.capture_lazily(&value.ty(), move || Ok(value))?,
        };
        self.ports.borrow_mut().inside.insert(value.index(), inside.value);
        Ok(inside)
    }

    /// Like [`capture`](Self::capture), for a value of the type `ty` that `make` adds to the outer graph at the end, and
    /// only if the body needs it.
    pub fn capture_lazily(&self, ty: &Type, make: impl FnOnce() -> Result<Var<'g>> + 'g) -> Result<Var<'_>> {
        let input = self.input(ty)?;
        self.ports.borrow_mut().captured.push((Box::new(make), input.value));
        Ok(input)
    }

    /// Gives a [carried](Self::carry) value its `next` one, of the same type and shape. Returns the position of its
    /// last value among the loop's results.
    pub fn update(&self, carried: Var<'_>, next: Var<'_>) -> Result<usize> {
        self.inner.own(&[carried, next])?;
        let agree = || next.shape().iter().zip(carried.shape()).all(|(a, b)| self.inner.assume_equal(a, b));
        let fits = next.dtype() == carried.dtype() && next.rank() == carried.rank() && agree();
        ensure!(fits, "a loop carries {}, which cannot become {}", carried.ty(), next.ty());
        let next = next.reshape(carried.shape())?;
        let ports = &mut *self.ports.borrow_mut();
        let position = ports.carried.iter().position(|(_, input, next)| *input == carried.value && next.is_none());
        let position =
            position.ok_or_else(|| Error::Invalid(format!("{carried:?} is not carried, or has an update")))?;
        ports.carried[position].2 = Some(next.value);
        ports.results.push(ResultSource::Carried(position));
        Ok(ports.results.len() - 1)
    }

    /// Stacks `value` of all passes along a new first axis. Returns the position of that among the loop's results.
    pub fn stack(&self, value: Var<'_>) -> Result<usize> {
        self.inner.own(&[value])?;
        let ports = &mut *self.ports.borrow_mut();
        let position = ports.stacked.iter().position(|&known| known == value.value).unwrap_or_else(|| {
            ports.stacked.push(value.value);
            ports.stacked.len() - 1
        });
        ports.results.push(ResultSource::Stacked(position));
        Ok(ports.results.len() - 1)
    }

    /// Makes this pass the last unless `condition`, one `Bool`, is true.
    pub fn continue_if(&self, condition: Var<'_>) -> Result<()> {
        self.inner.own(&[condition])?;
        ensure!(condition.dtype() == DType::Bool, "a condition must be bool, not {}", condition.dtype());
        self.ports.borrow_mut().condition = Some(condition.reshape([0; 0])?.value);
        Ok(())
    }

    /// Adds the loop of `count` passes to the outer graph. Its results are in the order of the calls of
    /// [`update`](Self::update) and [`stack`](Self::stack).
    pub fn finish(self, count: impl Into<Size>) -> Result<Vec<Var<'g>>> {
        let count = self.outer.checked_shape([count.into()].into())?[0].clone();
        let limit = self.outer.size(&count)?;
        let is_counted = self.ports.borrow().condition.is_none();
        self.add_loop(limit, if is_counted { Some(count) } else { None })
    }

    /// Like [`finish`](Self::finish), with at most as many passes as `limit`, an integer that the graph computes.
    pub fn finish_within(self, limit: Var<'g>) -> Result<Vec<Var<'g>>> {
        self.add_loop(limit.cast(DType::I64)?.reshape([0; 0])?, None)
    }

    fn var(&self, value: Value) -> Var<'_> {
        Var { builder: &self.inner, value }
    }

    fn input(&self, ty: &Type) -> Result<Var<'_>> {
        let is_taken = ty.shape.iter().any(|size| self.inner.depends_on_data(size));
        ensure!(!is_taken, "{ty} has a size that was made after the loop's body made one of its own");
        let name = {
            let graph = &mut self.inner.0.borrow_mut().graph;
            graph.symbols = graph.symbols.max(self.outer.0.borrow().graph.symbols);
            format!("%{}", graph.len())
        };
        self.inner.input(&name, ty.dtype, &ty.shape)
    }

    fn add_loop(self, limit: Var<'g>, count: Option<Size>) -> Result<Vec<Var<'g>>> {
        let g = self.outer;
        let own_results = self.ports.borrow().results.len();
        let taps = std::mem::take(&mut self.inner.0.borrow_mut().taps);
        for &(_, value) in &taps {
            self.stack(self.var(value))?;
        }
        let Ports { carried, captured, stacked, condition, results, .. } = self.ports.take();
        let mut outputs = vec![condition.unwrap_or(self.is_running)];
        outputs.extend(carried.iter().map(|&(_, input, next)| next.unwrap_or(input)));
        outputs.extend(&stacked);
        for (position, &output) in outputs.iter().enumerate() {
            self.inner.output(&position.to_string(), self.var(output))?;
        }
        let mut body = self.inner.0.into_inner().graph;

        let passes = count.unwrap_or_else(|| g.deferred_symbol());
        let mut types: Vec<Type> = carried.iter().map(|(first, ..)| first.ty()).collect();
        let mut empty = Vec::new();
        for &value in &stacked {
            let item = body.node(value);
            let outside = |size: &Size| if body.depends_on_data(size) { g.deferred_symbol() } else { size.clone() };
            let shape: Shape<Size> = [passes.clone()].into_iter().chain(item.shape().iter().map(outside)).collect();
            types.push(Type::new(item.dtype(), shape));
            empty.push(empty_stack(item.dtype(), item.shape().iter().map(Size::known))?);
        }

        let needed = body.ancestors(&body.roots(), |_| false);
        let mut inputs = vec![(limit, self.iteration), (g.scalar(DType::Bool, true)?, self.is_running)];
        inputs.extend(carried.iter().map(|&(first, input, _)| (first, input)));
        for (make, input) in captured.into_iter().filter(|(_, input)| needed.contains(input)) {
            inputs.push((make()?, input));
        }
        let (mut arguments, order): (Vec<Var<'g>>, Vec<Value>) = inputs.into_iter().unzip();
        body = body.taking(&order);
        let (body, carrier) = with_unbound_symbols(&body);
        if let Some(shape) = carrier {
            arguments.push(g.full(DType::F32, shape, 0)?);
        }
        let kind = ControlKind::Loop { body: Arc::new(body), carried: carried.len(), empty };
        let values = g.control(kind, &arguments, types)?;
        let result = |source: &ResultSource| match *source {
            ResultSource::Carried(position) => values[position],
            ResultSource::Stacked(position) => values[carried.len() + position],
        };
        let mut results: Vec<Var<'g>> = results.iter().map(result).collect();
        for ((name, _), stacked) in taps.iter().zip(results.split_off(own_results)) {
            stacked.tap(name);
        }
        Ok(results)
    }
}

/// The body with one more input, whose shape gives the symbols that no other does, and that shape.
fn with_unbound_symbols(body: &Graph) -> (Graph, Option<Shape<Size>>) {
    let bound: HashSet<&Size> = body.inputs.iter().flat_map(|input| &input.declared).collect();
    body.standalone(|symbol| !bound.contains(symbol) && !body.depends_on_data(symbol))
}
