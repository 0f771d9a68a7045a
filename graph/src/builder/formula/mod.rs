//! Portable kernels: a closure over symbolic scalars becomes one scalar program.

mod expr;
mod split_sums;

use std::cell::{Cell, RefCell};

pub use expr::{Expr, IntoExpr, Table};

use super::{Builder, Var, sizes};
use crate::error::ensure;
use crate::ir::MAX_LOOP_DEPTH;
use crate::{DType, Error, Instr, Op, Program, Reg, Result, Scalar, Shape, Size, Type, Value};

/// A formula that is being written: see [`Builder::formula`].
///
/// Arithmetic on its [`Expr`]s returns no `Result`. The first error is recorded, and the whole formula fails with it.
pub struct Formula {
    /// The address of the builder.
    owner: usize,
    program: RefCell<Program>,
    operands: RefCell<Vec<Value>>,
    tables: RefCell<Vec<Value>>,
    /// The number of sums that are open.
    depth: Cell<usize>,
    /// For each division of integers so far, an `I32` that is 1 where its divisor is 0.
    zero_divisors: RefCell<Vec<Reg>>,
    error: RefCell<Option<Error>>,
}

/// A finished formula.
struct Traced<'g> {
    program: Program,
    operands: Vec<Var<'g>>,
    tables: Vec<Var<'g>>,
    shape: Shape<Size>,
    /// If it divides integers, whether an element has met a divisor of 0.
    divides_by_zero: Option<Reg>,
}

impl Builder {
    /// A kernel of your own that runs on every backend, fuses, has gradients and can be stored.
    ///
    /// `write` runs once, now, and returns the expression for one element. The result has the shape that the tensors of
    /// [`Formula::each`] broadcast to. The terms of a [sum](Formula::sum) are never stored. If there are too few
    /// elements to fill a device, the outermost sums are split among its threads.
    ///
    /// ```
    /// use ferrule_graph::{Builder, DType, Tensor, interpret, shape};
    ///
    /// let g = Builder::new();
    /// let x = g.input("x", DType::F64, [2])?;
    /// let terms = g.input("terms", DType::F64, shape![g.symbol("n")])?;
    /// let series = g.formula(|f| {
    ///     let x = f.each(x);
    ///     let terms = f.table(terms);
    ///     f.sum(terms.len(), |k| terms.at(k) * (x * k.cast(DType::F64)).cos())
    /// })?;
    /// g.output("y", series)?;
    /// let inputs = [Tensor::vector(vec![0.0, std::f64::consts::PI]), Tensor::vector(vec![1.0, 2.0, 4.0])];
    /// assert_eq!(interpret(&g.finish(), &inputs)?[0].to_vec::<f64>()?, [7.0, 3.0]);
    /// # Ok::<(), ferrule_graph::Error>(())
    /// ```
    pub fn formula(&self, write: impl FnOnce(&Formula) -> Expr<'_>) -> Result<Var<'_>> {
        let traced = self.trace(None, write)?;
        let check = self.division_check(&traced)?;
        let result = self.split_sums(traced)?;
        match check {
            Some(check) => result.failing_where(check),
            None => Ok(result),
        }
    }

    /// Like [`formula`](Self::formula) with a result of `shape`, each of whose elements one thread computes alone.
    ///
    /// ```
    /// # use ferrule_graph::*;
    /// let g = Builder::new();
    /// let identity = g.formula_over([2, 2], |f| f.index(0).equal(f.index(1)).cast(DType::I32))?;
    /// assert_eq!(identity.fix_value()?.to_vec::<i32>()?, [1, 0, 0, 1]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn formula_over(
        &self,
        shape: impl IntoIterator<Item: Into<Size>>,
        write: impl FnOnce(&Formula) -> Expr<'_>,
    ) -> Result<Var<'_>> {
        let traced = self.trace(Some(self.checked_shape(sizes(shape))?), write)?;
        let result = self.formula_node(&traced, traced.program.outputs()[0])?;
        match self.division_check(&traced)? {
            Some(check) => result.failing_where(check),
            None => Ok(result),
        }
    }

    fn division_check<'g>(&'g self, traced: &Traced<'g>) -> Result<Option<Var<'g>>> {
        traced.divides_by_zero.map(|flag| self.formula_node(traced, flag)).transpose()
    }

    fn trace(&self, shape: Option<Shape<Size>>, write: impl FnOnce(&Formula) -> Expr<'_>) -> Result<Traced<'_>> {
        let f = Formula {
            owner: std::ptr::from_ref(self).addr(),
            program: RefCell::default(),
            operands: RefCell::default(),
            tables: RefCell::default(),
            depth: Cell::new(0),
            zero_divisors: RefCell::default(),
            error: RefCell::default(),
        };
        let result = f.own(write(&f));
        let flags = f.zero_divisors.take().into_iter().map(|reg| Expr { formula: &f, reg });
        let divides_by_zero = flags.reduce(Expr::maximum).map(|any| any.greater(0).reg);
        if let Some(error) = f.error.take() {
            return Err(error);
        }
        let mut program = f.program.take();
        ensure!(program.counters()[result.index()] == 0, "the counter of a sum is used outside it");
        program.push_output(result);

        let vars =
            |values: Vec<Value>| values.into_iter().map(|value| Var { builder: self, value }).collect::<Vec<_>>();
        let operands = vars(f.operands.take());
        let shapes: Vec<_> = shape.clone().into_iter().chain(operands.iter().map(|operand| operand.shape())).collect();
        let whole = self.broadcast_shapes(&shapes)?;
        let fits = shape.as_ref().is_none_or(|shape| self.simplify_shape(shape) == whole);
        ensure!(fits, "a formula over {} cannot read tensors of {whole}", shapes[0]);
        for (instr, _) in program.instrs() {
            ensure!(!matches!(instr, Instr::Index(axis) if *axis >= whole.rank()), "{whole} has no {instr:?}");
        }
        let operands = operands.iter().map(|operand| operand.ready_to_broadcast(&whole)).collect::<Result<_>>()?;
        Ok(Traced { program, operands, tables: vars(f.tables.take()), shape: whole, divides_by_zero })
    }

    /// The node that computes `result`, with only the inputs that it needs.
    fn formula_node<'g>(&'g self, traced: &Traced<'g>, result: Reg) -> Result<Var<'g>> {
        let (program, operands, tables) = traced.program.pruned(result);
        let mut inputs: Vec<_> = operands.into_iter().map(|operand| traced.operands[operand]).collect();
        match program.instr(program.outputs()[0]) {
            Instr::Operand(_) => return inputs[0].broadcast_to(&traced.shape),
            Instr::Const(value) => return self.full(traced.program.dtype(result), &traced.shape, *value),
            _ => inputs.extend(tables.iter().map(|&table| traced.tables[table])),
        }
        let ty = Type::new(traced.program.dtype(result), &traced.shape);
        let is_plain = tables.is_empty() && !program.has_loops();
        self.push(if is_plain { Op::Map(program) } else { Op::Formula { program, tables: tables.len() } }, &inputs, ty)
    }
}

impl Formula {
    /// The element of `tensor` at the index of the result's element, after broadcasting.
    pub fn each(&self, tensor: Var<'_>) -> Expr<'_> {
        match tensor.uniform_value() {
            Some(value) if tensor.rank() == 0 => self.number(tensor.dtype(), value),
            _ => self.push(Instr::Operand(self.position(&self.operands, tensor)), tensor.dtype()),
        }
    }

    /// A vector, which must not be empty, to look values up in.
    pub fn table(&self, vector: Var<'_>) -> Table<'_> {
        let len = vector.shape().first().cloned().unwrap_or(Size::ZERO);
        if vector.rank() != 1 || !vector.builder.assume_at_most(1, &len) {
            self.record_error(format!("a table must be a vector with an element, not {}", vector.display_shape()));
        }
        Table { formula: self, number: self.position(&self.tables, vector), dtype: vector.dtype(), len }
    }

    /// A constant.
    pub fn number(&self, dtype: DType, value: impl Into<Scalar>) -> Expr<'_> {
        self.push(Instr::Const(value.into().cast(dtype)), dtype)
    }

    /// The value of a size, as `I64`.
    pub fn size(&self, size: impl Into<Size>) -> Expr<'_> {
        let size = size.into();
        self.push(size.known().map_or(Instr::Size(size), |known| Instr::Const(known.into())), DType::I64)
    }

    /// The `I64` index of the result's element along an axis.
    pub fn index(&self, axis: usize) -> Expr<'_> {
        self.push(Instr::Index(axis), DType::I64)
    }

    /// The sum of `term(i)` for the `I64` counter `i` from 0 to `count − 1`, in the term's type. What does not depend
    /// on the counter is computed before the loop.
    pub fn sum<'f>(&'f self, count: impl Into<Size>, term: impl FnOnce(Expr<'f>) -> Expr<'f>) -> Expr<'f> {
        self.sums(count, |counter| vec![term(counter)])[0]
    }

    /// Several sums over one counter.
    pub fn sums<'f>(&'f self, count: impl Into<Size>, terms: impl FnOnce(Expr<'f>) -> Vec<Expr<'f>>) -> Vec<Expr<'f>> {
        let count = count.into();
        let depth = self.depth.get();
        if depth == MAX_LOOP_DEPTH {
            self.record_error(format!("sums are nested more than {MAX_LOOP_DEPTH} deep"));
        }
        let level = depth.min(MAX_LOOP_DEPTH - 1);
        self.depth.set(depth + 1);
        let terms = terms(self.push(Instr::Counter(level), DType::I64));
        self.depth.set(depth);
        for flag in self.zero_divisors.borrow_mut().iter_mut() {
            if self.program.borrow().counters()[flag.index()] >> level != 0 {
                *flag = self.push(Instr::Sum { level, count: count.clone(), term: *flag }, DType::I32).minimum(1).reg;
            }
        }
        let sum = |term: Expr<'f>| {
            let dtype = term.dtype();
            let term = self.own(term);
            if dtype == DType::Bool || dtype.is_half() {
                self.record_error(format!("a sum cannot accumulate in {dtype}: cast its terms"));
            }
            if self.program.borrow().counters()[term.index()] >> (level + 1) != 0 {
                self.record_error("the counter of a sum is used outside it".into());
            }
            self.push(Instr::Sum { level, count: count.clone(), term }, dtype)
        };
        terms.into_iter().map(sum).collect()
    }

    /// Makes a call fail if this integer divisor is 0.
    fn check_divisor(&self, divisor: Expr<'_>) {
        let is_safe = match self.program.borrow().instr(divisor.reg) {
            Instr::Const(value) => value.to_i64() != 0,
            Instr::Size(size) => *size.bounds().start() > 0,
            _ => false,
        };
        if !is_safe {
            let flag = divisor.equal(0).cast(DType::I32).reg;
            self.zero_divisors.borrow_mut().push(flag);
        }
    }

    fn push(&self, instr: Instr, dtype: DType) -> Expr<'_> {
        if dtype.is_storage() {
            self.record_error(format!("a formula is not defined for {dtype}, which must be cast first"));
        }
        Expr { formula: self, reg: self.program.borrow_mut().push(instr, dtype) }
    }

    fn position(&self, list: &RefCell<Vec<Value>>, var: Var<'_>) -> usize {
        if std::ptr::from_ref(var.builder).addr() != self.owner {
            self.record_error("a value belongs to another builder".into());
        }
        let mut list = list.borrow_mut();
        list.iter().position(|&known| known == var.value).unwrap_or_else(|| {
            list.push(var.value);
            list.len() - 1
        })
    }

    fn own(&self, expr: Expr<'_>) -> Reg {
        if std::ptr::eq(expr.formula, self) {
            return expr.reg;
        }
        self.record_error("an expression belongs to another formula".into());
        self.number(expr.dtype(), 0).reg
    }

    fn record_error(&self, error: String) {
        self.error.borrow_mut().get_or_insert(Error::Invalid(error));
    }
}
