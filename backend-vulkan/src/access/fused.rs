//! A scalar program bound to its operands and outputs.
//!
//! A kernel names an element only by its number in row-major order. A [`Fused`] handles the operands' strides, and the
//! prologue or epilogue that is computed on the way in or out. A plain load or store is its simplest case.

use std::cmp::Reverse;

use cubecl::prelude::*;
use ferrule_runtime::graph::{BinaryOp, DType, Instr, Program, Reg, Scalar as Number, Size, Statement, UnaryOp};
use ferrule_runtime::tensor_core::Layout;

use super::{Axes, Constant, Memory, Strides, View};
use crate::shader::argument;

/// An instruction of a [`Program`], without the values of its constants. Ops refer to each other by position.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum FusedOp {
    /// The value that the kernel hands in.
    Produced,
    Operand(usize),
    Constant(usize),
    /// The position that these strides give.
    Index(usize),
    Cast(usize),
    Unary(UnaryOp, usize),
    Binary(BinaryOp, usize, usize),
    Select(usize, usize, usize),
    /// The element of a table at an index.
    LookUp(usize, usize),
    /// Repeats the next `ops` ops as often as the entry `count` of the counts says. Its value is the counter.
    Loop {
        count: usize,
        ops: usize,
    },
    /// After a loop, the sum of one of its ops.
    Sum(usize),
}

/// The description of a [`Fused`], before its vector width is chosen.
#[derive(Clone)]
pub(crate) struct Fusion {
    shape: Vec<usize>,
    ops: Vec<(FusedOp, DType)>,
    results: Vec<usize>,
    constants: Vec<(Number, DType)>,
    indices: Vec<Layout>,
    operands: Vec<View>,
    outputs: Vec<View>,
    tables: Vec<View>,
    counts: Vec<usize>,
    emulates_subnormals: bool,
}

impl Fusion {
    /// `program` run over `shape`, which all the views have. `size` evaluates its sizes.
    pub(crate) fn new<E>(
        program: &Program,
        shape: &[usize],
        operands: Vec<View>,
        outputs: Vec<View>,
        size: impl Fn(&Size) -> Result<i64, E>,
    ) -> Result<Self, E> {
        let mut fusion = Self { operands, outputs, ..Self::empty(shape) };
        let mut positions = vec![0; program.instrs().len()];
        fusion.block(program, &program.statements(), 0, &mut positions, &size)?;
        Ok(Self { results: program.outputs().iter().map(|reg| positions[reg.index()]).collect(), ..fusion })
    }

    /// With the dense vectors that the program looks values up in.
    pub(crate) fn with_tables(self, tables: Vec<View>) -> Self {
        Self { tables, ..self }
    }

    /// With arithmetic that keeps [subnormal numbers](crate::subnormals) on any device, or without.
    pub(crate) fn emulating_subnormals(self, emulates_subnormals: bool) -> Self {
        Self { emulates_subnormals, ..self }
    }

    /// Adds the ops of `statements`, and notes the position of each. `counter` is the position of their loop's counter.
    fn block<E>(
        &mut self,
        program: &Program,
        statements: &[Statement],
        counter: usize,
        positions: &mut [usize],
        size: &impl Fn(&Size) -> Result<i64, E>,
    ) -> Result<(), E> {
        for statement in statements {
            let reg = match statement {
                Statement::Instr(reg) => *reg,
                Statement::Loop(inner) => {
                    let start = self.push(FusedOp::Produced, DType::I64);
                    let count = self.counts.len();
                    self.counts.push(size(&inner.count)?.max(0) as usize);
                    self.block(program, &inner.body, start, positions, size)?;
                    self.ops[start].0 = FusedOp::Loop { count, ops: self.ops.len() - start - 1 };
                    for &(sum, term) in &inner.sums {
                        positions[sum.index()] = self.push(FusedOp::Sum(positions[term.index()]), program.dtype(sum));
                    }
                    continue;
                }
            };
            let dtype = program.dtype(reg);
            let at = |reg: Reg| positions[reg.index()];
            positions[reg.index()] = match *program.instr(reg) {
                Instr::Const(value) => self.constant(value, dtype),
                Instr::Size(ref value) => self.constant(Number::Int(size(value)?), dtype),
                Instr::Index(axis) => self.index(axis, dtype),
                Instr::Counter(_) => counter,
                Instr::Operand(i) => self.push(FusedOp::Operand(i), dtype),
                Instr::Produced => self.push(FusedOp::Produced, dtype),
                Instr::Cast(a) => self.push(FusedOp::Cast(at(a)), dtype),
                Instr::Unary(op, a) => self.push(FusedOp::Unary(op, at(a)), dtype),
                Instr::Binary(op, a, b) => self.push(FusedOp::Binary(op, at(a), at(b)), dtype),
                Instr::Select(a, b, c) => self.push(FusedOp::Select(at(a), at(b), at(c)), dtype),
                Instr::Load { table, index } => self.push(FusedOp::LookUp(table, at(index)), dtype),
                ref instr => unreachable!("the backend does not claim a map with {instr:?}"),
            };
        }
        Ok(())
    }

    fn empty(shape: &[usize]) -> Self {
        Self {
            shape: shape.to_vec(),
            ops: Vec::new(),
            results: vec![0],
            constants: Vec::new(),
            indices: Vec::new(),
            operands: Vec::new(),
            outputs: Vec::new(),
            tables: Vec::new(),
            counts: Vec::new(),
            emulates_subnormals: false,
        }
    }

    /// Reads the elements of `view`.
    pub(crate) fn load(view: &View) -> Self {
        Self { ops: vec![(FusedOp::Operand(0), view.dtype)], operands: vec![view.clone()], ..Self::empty(view.shape()) }
    }

    /// Writes what the kernel produces to `view`.
    pub(crate) fn store(view: &View) -> Self {
        Self { ops: vec![(FusedOp::Produced, view.dtype)], ..Self::empty(view.shape()) }.stored_in(view)
    }

    /// Adds what the kernel produces to `view`.
    pub(crate) fn accumulate(view: &View) -> Self {
        let ops = [FusedOp::Produced, FusedOp::Operand(0), FusedOp::Binary(BinaryOp::Add, 1, 0)]
            .map(|fused_op| (fused_op, view.dtype));
        Self { ops: ops.into(), results: vec![2], operands: vec![view.clone()], ..Self::store(view) }
    }

    /// Writes `value` throughout `view`.
    pub(crate) fn fill(view: &View, value: Number) -> Self {
        let mut fusion = Self::empty(view.shape());
        fusion.constant(value.cast(view.dtype), view.dtype);
        fusion.stored_in(view)
    }

    /// Gives `value` wherever the only result is NaN.
    pub(crate) fn replacing_nan(mut self, value: Number) -> Self {
        let result = self.results[0];
        let dtype = self.dtype();
        let is_nan = self.push(FusedOp::Unary(UnaryOp::IsNan, result), DType::Bool);
        let value = self.constant(value, dtype);
        self.results = vec![self.push(FusedOp::Select(is_nan, value, result), dtype)];
        self
    }

    /// Stores the only result in `view`, converted to its type.
    pub(crate) fn stored_in(mut self, view: &View) -> Self {
        if self.dtype() != view.dtype {
            self.results = vec![self.push(FusedOp::Cast(self.results[0]), view.dtype)];
        }
        Self { outputs: vec![view.clone()], ..self }
    }

    /// Runs the axes in another order: axis `i` becomes what axis `order[i]` was.
    pub(crate) fn permute(mut self, order: &[usize]) -> Self {
        self.shape = order.iter().map(|&axis| self.shape[axis]).collect();
        let views = self.operands.iter_mut().chain(&mut self.outputs).map(|view| &mut view.layout);
        for layout in views.chain(&mut self.indices) {
            *layout = layout.permute(order);
        }
        self
    }

    /// Runs the axes in the order that they have in the first output's memory.
    pub(crate) fn in_order_of_output(self) -> Self {
        let mut order: Vec<_> = (0..self.shape.len()).collect();
        order.sort_by_key(|&axis| self.views().next().map(|view| Reverse(view.layout.strides()[axis].unsigned_abs())));
        self.permute(&order)
    }

    /// The program without its stores.
    pub(crate) fn unstored(self) -> Self {
        Self { outputs: Vec::new(), ..self }
    }

    pub(crate) fn shape(&self) -> &[usize] {
        &self.shape
    }

    pub(crate) fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    /// The type of the first result.
    pub(crate) fn dtype(&self) -> DType {
        self.ops[self.results[0]].1
    }

    /// The type of the value that the kernel hands to an epilogue.
    pub(crate) fn produced(&self) -> DType {
        self.ops.iter().find(|(fused_op, _)| *fused_op == FusedOp::Produced).expect("an epilogue takes a value").1
    }

    /// Roughly the instructions that an element takes.
    pub(crate) fn work(&self) -> usize {
        let work = |(fused_op, _): &(FusedOp, DType)| match fused_op {
            FusedOp::Produced | FusedOp::Constant(_) => 0,
            FusedOp::Unary(UnaryOp::Neg | UnaryOp::Abs, _) => 1,
            FusedOp::Unary(..) | FusedOp::Binary(BinaryOp::Div | BinaryOp::Pow, ..) => 25,
            FusedOp::Operand(_) | FusedOp::LookUp(..) => 4,
            _ => 1,
        };
        self.ops.iter().map(work).sum()
    }

    /// The outputs, then the operands.
    pub(crate) fn views(&self) -> impl Iterator<Item = &View> {
        self.outputs.iter().chain(&self.operands)
    }

    fn push(&mut self, fused_op: FusedOp, dtype: DType) -> usize {
        self.ops.push((fused_op, dtype));
        self.ops.len() - 1
    }

    fn constant(&mut self, value: Number, dtype: DType) -> usize {
        self.constants.push((value, dtype));
        self.push(FusedOp::Constant(self.constants.len() - 1), dtype)
    }

    fn index(&mut self, axis: usize, dtype: DType) -> usize {
        let axes = self.shape.iter().enumerate().map(|(i, &size)| (size, isize::from(i == axis)));
        self.indices.push(Layout::new(axes, 0));
        self.push(FusedOp::Index(self.indices.len() - 1), dtype)
    }

    /// The layouts of the outputs, operands and indices.
    fn layouts(&self) -> Vec<Layout> {
        let views = self.views().map(|view| view.layout.clone());
        views.chain(self.indices.iter().cloned()).chain([Layout::dense(&self.shape)]).collect()
    }

    /// The widest vector: four if the innermost axis is a multiple of that, and else one. A program with loops gets
    /// one, and so the most threads.
    pub(crate) fn widest(&self) -> usize {
        let mut layouts = self.layouts();
        Axes::coalesce(&mut layouts);
        if layouts[0].shape().last().is_some_and(|size| size % 4 == 0) && self.counts.is_empty() { 4 } else { 1 }
    }

    /// The form for a kernel that handles `width` elements at a time: one, or [`widest`](Self::widest).
    pub(crate) fn build(&self, width: usize) -> Fused {
        let mut layouts = self.layouts();
        let axes = Axes::coalesce(&mut layouts);
        self.build_with(axes, layouts, width)
    }

    /// The same for a kernel that names an element by its [row](Fused::row) and its place along the last axis, which
    /// `width` must divide.
    pub(crate) fn build_by_rows(&self, width: usize) -> Fused {
        let last = self.shape.len() - 1;
        let whole = self.layouts();
        let mut rows: Vec<_> =
            whole.iter().map(|layout| Layout::new(layout.axes().take(last), layout.offset())).collect();
        let axes = Axes::coalesce(&mut rows);
        let joined =
            |(row, whole): (&Layout, &Layout)| Layout::new(row.axes().chain(whole.axes().skip(last)), row.offset());
        self.build_with(axes, rows.iter().zip(&whole).map(joined).collect(), width)
    }

    fn build_with(&self, axes: Axes, layouts: Vec<Layout>, width: usize) -> Fused {
        let mut layouts = layouts.into_iter();
        let mut bind = |views: &[View], open: fn(&View, usize) -> Memory| {
            views
                .iter()
                .zip(&mut layouts)
                .map(|(view, layout)| FusedOperand::new(&view.with(layout), width, open))
                .collect()
        };
        Fused {
            axes,
            outputs: bind(&self.outputs, Memory::writing),
            operands: bind(&self.operands, Memory::reading),
            indices: layouts.take(self.indices.len()).map(|layout| Strides::new(&layout)).collect(),
            constants: self.constants.iter().map(|&(value, dtype)| Constant::new(value, dtype)).collect(),
            tables: self.tables.iter().map(Table::new).collect(),
            counts: self.counts.clone(),
            ops: self.ops.clone(),
            results: self.results.clone(),
            width,
            emulates_subnormals: self.emulates_subnormals,
            is_rounded: !self.outputs.is_empty() && self.outputs.iter().all(|output| output.dtype.is_half()),
        }
    }
}

argument! {
    /// An operand or an output.
    struct FusedOperand {
        memory: Memory,
        strides: Strides,
    }
    comptime {
        /// Whether the lanes of a vector are all one element.
        is_broadcast: bool,
    }
}

impl FusedOperand {
    fn new(view: &View, width: usize, open: fn(&View, usize) -> Memory) -> Self {
        let last = view.shape().len() - 1;
        let memory = open(view, if view.has_vectors_along(last) { width } else { 1 });
        Self {
            memory,
            strides: Strides::new(&view.layout),
            is_broadcast: width > 1 && view.layout.strides()[last] == 0,
        }
    }
}

argument! {
    /// A dense vector that is not empty.
    struct Table {
        memory: Memory,
        offset: usize,
        last: usize,
    }
}

impl Table {
    fn new(view: &View) -> Self {
        Self { memory: Memory::reading(view, 1), offset: view.layout.offset(), last: view.elements() - 1 }
    }
}

argument! {
    struct Fused {
        axes: Axes,
        outputs: Vec<FusedOperand>,
        operands: Vec<FusedOperand>,
        indices: Vec<Strides>,
        constants: Vec<Constant>,
        tables: Vec<Table>,
        counts: Vec<usize>,
    }
    comptime {
        ops: Vec<(FusedOp, DType)>,
        results: Vec<usize>,
        width: usize,
        emulates_subnormals: bool,
        /// Whether all its results are stored in half precision.
        is_rounded: bool,
    }
}
