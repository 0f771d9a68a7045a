//! The VJPs of elementwise maps and formulas. Each is another formula, with a forward sweep over the instructions and
//! then a reverse sweep that accumulates each register's gradient (its adjoint).
//!
//! The gradient of a sum is the sum of its terms' gradients, so it is a loop too, and stores no term. The gradient of a
//! table is a scatter-add, of one value for each element and for each iteration of the loops that the index depends on.

use std::cell::RefCell;

use ferrule_runtime::graph::{
    BinaryOp, DType, Error, Expr, Formula, Instr, Loop, Program, Reg, Result, Size, Statement, Var,
};

use super::{elementwise, unbroadcast, zeros_like};

/// The gradient of one input of `node`, or `None` if it is zero. The node's last `tables` inputs are tables.
pub(super) fn vjp<'g>(
    node: Var<'g>,
    program: &Program,
    tables: usize,
    input: usize,
    gradient: Var<'g>,
) -> Result<Option<Var<'g>>> {
    let statements = program.statements();
    let first_table = node.inputs().len() - tables;
    let vjp = FormulaVjp { node, program, statements: &statements, first_table, gradient };
    if input < first_table { vjp.of_operand(input) } else { vjp.of_table(input - first_table).map(Some) }
}

/// The instruction whose adjoint is wanted: one that reads an operand, or one that loads from a table.
struct Target<'p> {
    reg: Reg,
    /// The loops around it, from the outermost.
    loops: Vec<EnclosingLoop<'p>>,
}

struct EnclosingLoop<'p> {
    statement: &'p Loop,
    /// Whether the target depends on its counter, which then becomes an axis of the result.
    is_axis: bool,
}

/// All loads from `table` in a block that lies inside the loops `around`.
fn loads<'p>(program: &Program, block: &'p [Statement], table: usize, around: &[&'p Loop]) -> Vec<Target<'p>> {
    let mut targets = Vec::new();
    for statement in block {
        match statement {
            Statement::Loop(inner) => targets.extend(loads(program, &inner.body, table, &[around, &[inner]].concat())),
            &Statement::Instr(reg) => {
                if matches!(program.instr(reg), Instr::Load { table: loaded, .. } if *loaded == table) {
                    let counters = program.counters()[reg.index()];
                    let loops = around
                        .iter()
                        .map(|&statement| EnclosingLoop { statement, is_axis: counters >> statement.level & 1 == 1 })
                        .collect();
                    targets.push(Target { reg, loops });
                }
            }
        }
    }
    targets
}

struct FormulaVjp<'a, 'g> {
    node: Var<'g>,
    program: &'a Program,
    statements: &'a [Statement],
    /// The position of the first table among the node's inputs.
    first_table: usize,
    gradient: Var<'g>,
}

impl<'g> FormulaVjp<'_, 'g> {
    fn of_operand(&self, operand: usize) -> Result<Option<Var<'g>>> {
        let Some(reg) = self.program.regs().find(|&reg| *self.program.instr(reg) == Instr::Operand(operand)) else {
            return Ok(None);
        };
        let target = Target { reg, loops: Vec::new() };
        let Some(adjoint) = self.build(&target, |state| state.target_adjoint)? else { return Ok(None) };
        unbroadcast(adjoint, &self.node.inputs()[operand].shape()).map(Some)
    }

    fn of_table(&self, table: usize) -> Result<Var<'g>> {
        let input = self.node.inputs()[self.first_table + table];
        let mut total = zeros_like(input)?;
        for target in loads(self.program, self.statements, table, &[]) {
            let Some(adjoints) = self.build(&target, |state| state.target_adjoint)? else { continue };
            let last = input.size(0)? - 1;
            let Some(indices) = self.build(&target, |state| Some(state.target_index?.maximum(0).minimum(last)))? else {
                continue;
            };
            let len = [Size::product(&adjoints.shape())];
            total = total.scatter(0, indices.reshape(&len)?, adjoints.reshape(&len)?, Some(BinaryOp::Add))?;
        }
        Ok(total)
    }

    /// A formula that runs both sweeps towards `target` and gives what `pick` takes from them. `None` if that is
    /// nothing.
    fn build(
        &self,
        target: &Target<'_>,
        pick: impl for<'f> FnOnce(&SweepState<'f>) -> Option<Expr<'f>>,
    ) -> Result<Option<Var<'g>>> {
        let loop_axes = target.loops.iter().filter(|around| around.is_axis).map(|around| around.statement.count.max(0));
        let shape: Vec<_> = self.node.shape().into_iter().chain(loop_axes).collect();
        let with_loop_axes = |var: Var<'g>| (self.node.rank()..shape.len()).try_fold(var, |var, _| var.unsqueeze(-1));
        let mut inputs = self.node.inputs();
        for operand in &mut inputs[..self.first_table] {
            *operand = with_loop_axes(*operand)?;
        }
        let result = with_loop_axes(self.node)?;
        let gradient = with_loop_axes(self.gradient)?;

        let error = RefCell::new(None);
        let mut is_zero = false;
        let formula = self.node.builder().formula_over(&shape, |f| {
            let sweeps = Sweeps { f, vjp: self, inputs: &inputs, target, error: &error };
            let output = self.program.outputs()[0].index();
            let mut state = SweepState::new(vec![None; self.program.instrs().len()]);
            sweeps.forward(self.statements, None, &mut state.values);
            // The forward pass has stored its result, so read that rather than computing it again.
            state.values[output] = Some(f.each(result));
            state.adjoints[output] = Some(f.each(gradient));
            sweeps.reverse(self.statements, Some(0), &mut state);
            let picked = pick(&state);
            is_zero = picked.is_none();
            picked.unwrap_or(f.number(DType::F32, 0))
        })?;
        match error.into_inner() {
            Some(error) => Err(error),
            None if is_zero => Ok(None),
            None => Ok(Some(formula)),
        }
    }
}

/// What is known about each register at one point of the sweeps.
struct SweepState<'f> {
    values: Vec<Option<Expr<'f>>>,
    adjoints: Vec<Option<Expr<'f>>>,
    target_adjoint: Option<Expr<'f>>,
    /// The index that the target reads, if it is a load.
    target_index: Option<Expr<'f>>,
}

impl<'f> SweepState<'f> {
    fn new(values: Vec<Option<Expr<'f>>>) -> Self {
        Self { adjoints: vec![None; values.len()], values, target_adjoint: None, target_index: None }
    }

    fn accumulate(&mut self, reg: usize, term: Expr<'f>) {
        self.adjoints[reg] = Some(self.adjoints[reg].map_or(term, |total| total + term));
    }
}

/// Writes the forward and the reverse sweep into the formula `f`.
struct Sweeps<'a, 'f, 'g> {
    f: &'f Formula,
    vjp: &'a FormulaVjp<'a, 'g>,
    inputs: &'a [Var<'g>],
    target: &'a Target<'a>,
    /// The closures that build a formula cannot return an error, so it is kept here.
    error: &'a RefCell<Option<Error>>,
}

fn value_of<'f>(values: &[Option<Expr<'f>>], reg: Reg) -> Expr<'f> {
    values[reg.index()].expect("statements are in running order")
}

impl<'f> Sweeps<'_, 'f, '_> {
    fn forward(&self, block: &[Statement], counter: Option<Expr<'f>>, values: &mut Vec<Option<Expr<'f>>>) {
        for statement in block {
            match statement {
                Statement::Instr(reg) => values[reg.index()] = self.forward_instr(*reg, counter, values),
                Statement::Loop(inner) => {
                    let totals = self.f.sums(&inner.count, |counter| {
                        self.forward(&inner.body, Some(counter), values);
                        inner.sums.iter().map(|&(_, term)| value_of(values, term)).collect()
                    });
                    for ((sum, _), total) in inner.sums.iter().zip(totals) {
                        values[sum.index()] = Some(total);
                    }
                }
            }
        }
    }

    fn forward_instr(&self, reg: Reg, counter: Option<Expr<'f>>, values: &[Option<Expr<'f>>]) -> Option<Expr<'f>> {
        let f = self.f;
        let dtype = self.vjp.program.dtype(reg);
        let value = |reg| value_of(values, reg);
        Some(match *self.vjp.program.instr(reg) {
            Instr::Counter(_) => return counter,
            Instr::Operand(operand) => f.each(self.inputs[operand]),
            Instr::Const(number) => f.number(dtype, number),
            Instr::Index(axis) => f.index(axis),
            Instr::Size(ref size) => f.size(size),
            Instr::Cast(a) => value(a).cast(dtype),
            Instr::Unary(op, a) => value(a).unary(op),
            Instr::Binary(op, a, b) => value(a).binary(op, value(b)),
            Instr::Select(test, a, b) => value(test).select(value(a), value(b)),
            Instr::Load { table, index } => f.table(self.inputs[self.vjp.first_table + table]).at(value(index)),
            ref other => {
                self.error.replace(Some(Error::Unsupported(format!("{other:?} has no gradient"))));
                f.number(dtype, 0)
            }
        })
    }

    /// Propagates adjoints backwards through a block. `depth` is the number of loops around the block if all of them
    /// enclose the target, and `None` otherwise.
    fn reverse(&self, block: &[Statement], depth: Option<usize>, state: &mut SweepState<'f>) {
        for statement in block.iter().rev() {
            match statement {
                Statement::Loop(inner) => self.reverse_loop(inner, depth, state),
                &Statement::Instr(reg) => {
                    let Some(adjoint) = state.adjoints[reg.index()].take() else { continue };
                    if reg == self.target.reg && depth == Some(self.target.loops.len()) {
                        let index = self.vjp.program.instr(reg).reads().next();
                        state.target_adjoint = Some(adjoint);
                        state.target_index = index.map(|index| value_of(&state.values, index));
                    }
                    if let Err(error) = self.reverse_instr(reg, adjoint, state) {
                        self.error.replace(Some(error));
                    }
                }
            }
        }
    }

    fn reverse_instr(&self, reg: Reg, g: Expr<'f>, state: &mut SweepState<'f>) -> Result<()> {
        let program = self.vjp.program;
        let value = |reg| value_of(&state.values, reg);
        let terms = match *program.instr(reg) {
            Instr::Cast(a) => vec![(a, g.cast(program.dtype(a)))],
            Instr::Unary(op, a) => match elementwise::unary(op, value(a), value(reg), g)? {
                Some(term) => vec![(a, term)],
                None => Vec::new(),
            },
            Instr::Binary(op, a, b) => {
                let is_constant = [a, b].map(|operand| matches!(program.instr(operand), Instr::Const(_)));
                let [for_a, for_b] = elementwise::binary(op, [value(a), value(b)], is_constant, value(reg), g)?;
                vec![(a, for_a), (b, for_b)]
            }
            Instr::Select(test, a, b) => vec![(a, value(test).select(g, 0)), (b, value(test).select(g.of(0), g))],
            _ => Vec::new(),
        };
        for (operand, term) in terms {
            if program.dtype(operand).is_float() {
                state.accumulate(operand.index(), term);
            }
        }
        Ok(())
    }

    /// Propagates adjoints backwards through a loop. Those that reach registers outside it are summed over its
    /// iterations.
    fn reverse_loop(&self, inner: &Loop, depth: Option<usize>, outer: &mut SweepState<'f>) {
        // The loop's position among those around the target, if it is one of them.
        let position = depth
            .filter(|&depth| self.target.loops.get(depth).is_some_and(|around| std::ptr::eq(around.statement, inner)));
        let mut iteration = SweepState::new(outer.values.clone());
        for &(sum, term) in &inner.sums {
            if let Some(adjoint) = outer.adjoints[sum.index()].take() {
                iteration.accumulate(term.index(), adjoint);
            }
        }
        // Gives the target's adjoint, if it has one here, and then the adjoints that are left for outer registers.
        let mut run_iteration = |counter: Expr<'f>| {
            self.forward(&inner.body, Some(counter), &mut iteration.values);
            self.reverse(&inner.body, position.map(|position| position + 1), &mut iteration);
            iteration.target_adjoint.iter().chain(iteration.adjoints.iter().flatten()).copied().collect::<Vec<_>>()
        };
        let totals = match position {
            Some(position) if self.target.loops[position].is_axis => {
                let earlier_axes = self.target.loops[..position].iter().filter(|around| around.is_axis).count();
                run_iteration(self.f.index(self.vjp.node.rank() + earlier_axes))
            }
            _ => self.f.sums(&inner.count, run_iteration),
        };
        let mut totals = totals.into_iter();
        if iteration.target_adjoint.is_some() {
            outer.target_adjoint = totals.next();
            outer.target_index = iteration.target_index;
        }
        let outer_regs = (0..iteration.adjoints.len()).filter(|&reg| iteration.adjoints[reg].is_some());
        for (reg, total) in outer_regs.zip(totals) {
            outer.accumulate(reg, total);
        }
    }
}
