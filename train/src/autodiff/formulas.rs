//! The gradients of maps and formulas: another formula, which runs the steps forwards and then backwards.
//!
//! The gradient of a sum is the sum of its terms' gradients, so it is a loop too, and stores no term. That of a table is
//! scattered from one value for each element and each turn of the loops that the index depends on.

use std::cell::RefCell;

use ferrule_runtime::graph::{
    BinaryOp, DType, Error, Expr, Formula, Instr, Loop, Program, Reg, Result, Size, Statement, Var,
};

use super::{elementwise, summed_to, zeros_like};

/// The share of one input of `node`, of which the last `tables` are tables.
pub(super) fn gradient<'g>(
    node: Var<'g>,
    program: &Program,
    tables: usize,
    input: usize,
    gradient: Var<'g>,
) -> Result<Option<Var<'g>>> {
    let inputs = node.inputs();
    let statements = program.statements();
    let job = Job { node, program, statements: &statements, tables: inputs.len() - tables, gradient };
    let Some(table) = input.checked_sub(job.tables) else {
        let Some(operand) = program.regs().find(|&reg| *program.instr(reg) == Instr::Operand(input)) else {
            return Ok(None);
        };
        let share = job.trace(&Site { reg: operand, path: Vec::new() }, |pass| pass.found[0])?;
        return share.map(|share| summed_to(share, &inputs[input].shape())).transpose();
    };
    let mut total = zeros_like(inputs[input])?;
    for site in look_ups(program, &statements, table, &[]) {
        let Some(shares) = job.trace(&site, |pass| pass.found[0])? else { continue };
        let last = inputs[input].size(0)? - 1;
        let Some(places) = job.trace(&site, |pass| Some(pass.found[1]?.maximum(0).minimum(last)))? else { continue };
        let len = [Size::product(&shares.shape())];
        total = total.scatter(0, places.reshape(&len)?, shares.reshape(&len)?, Some(BinaryOp::Add))?;
    }
    Ok(Some(total))
}

/// The step whose gradient is wanted.
struct Site<'p> {
    reg: Reg,
    /// The loops around it, each with whether its counter becomes an axis of the result.
    path: Vec<(&'p Loop, bool)>,
}

fn look_ups<'p>(program: &Program, block: &'p [Statement], table: usize, around: &[&'p Loop]) -> Vec<Site<'p>> {
    let sites = block.iter().flat_map(|statement| match statement {
        Statement::Loop(inner) => look_ups(program, &inner.body, table, &[around, &[inner]].concat()),
        &Statement::Instr(reg) if matches!(program.instr(reg), Instr::Load { table: own, .. } if *own == table) => {
            let counters = program.counters()[reg.index()];
            vec![Site { reg, path: around.iter().map(|&own| (own, counters >> own.level & 1 == 1)).collect() }]
        }
        Statement::Instr(_) => Vec::new(),
    });
    sites.collect()
}

struct Job<'a, 'g> {
    node: Var<'g>,
    program: &'a Program,
    statements: &'a [Statement],
    /// The position of the first table among the node's inputs.
    tables: usize,
    gradient: Var<'g>,
}

impl<'g> Job<'_, 'g> {
    /// The formula of what `pick` takes from a pass towards `site`, if that is anything.
    fn trace(
        &self,
        site: &Site<'_>,
        pick: impl for<'f> FnOnce(&Sweep<'f>) -> Option<Expr<'f>>,
    ) -> Result<Option<Var<'g>>> {
        let axes = site.path.iter().filter(|(_, is_axis)| *is_axis).map(|(own, _)| own.count.max(0));
        let shape: Vec<_> = self.node.shape().into_iter().chain(axes).collect();
        let widened = |var: Var<'g>| (self.node.rank()..shape.len()).try_fold(var, |var, _| var.unsqueeze(-1));
        let mut inputs = self.node.inputs();
        for operand in inputs[..self.tables].iter_mut() {
            widened(*operand).map(|wide| *operand = wide)?;
        }
        let result = widened(self.node)?;
        let gradient = widened(self.gradient)?;

        let mistake = RefCell::new(None);
        let mut is_zero = false;
        let formula = self.node.builder().formula_over(&shape, |f| {
            let pass = Pass { f, job: self, inputs: &inputs, site, mistake: &mistake };
            let steps = self.program.instrs().len();
            let output = self.program.outputs()[0].index();
            let mut sweep = Sweep { values: vec![None; steps], shares: vec![None; steps], found: [None; 2] };
            pass.forwards(self.statements, None, &mut sweep.values);
            (sweep.values[output], sweep.shares[output]) = (Some(f.each(result)), Some(f.each(gradient)));
            pass.backwards(self.statements, Some(0), &mut sweep);
            let picked = pick(&sweep);
            is_zero = picked.is_none();
            picked.unwrap_or(f.number(DType::F32, 0))
        })?;
        mistake.into_inner().map_or(Ok((!is_zero).then_some(formula)), Err)
    }
}

/// What is known of each step at one point of a pass.
struct Sweep<'f> {
    values: Vec<Option<Expr<'f>>>,
    shares: Vec<Option<Expr<'f>>>,
    /// The site's gradient, and its index if it is a look-up.
    found: [Option<Expr<'f>>; 2],
}

impl<'f> Sweep<'f> {
    fn add(&mut self, reg: usize, share: Expr<'f>) {
        self.shares[reg] = Some(self.shares[reg].map_or(share, |total| total + share));
    }
}

struct Pass<'a, 'f, 'g> {
    f: &'f Formula,
    job: &'a Job<'a, 'g>,
    inputs: &'a [Var<'g>],
    site: &'a Site<'a>,
    mistake: &'a RefCell<Option<Error>>,
}

fn known<'f>(values: &[Option<Expr<'f>>], reg: Reg) -> Expr<'f> {
    values[reg.index()].expect("statements are in running order")
}

impl<'f> Pass<'_, 'f, '_> {
    fn forwards(&self, block: &[Statement], counter: Option<Expr<'f>>, values: &mut Vec<Option<Expr<'f>>>) {
        for statement in block {
            match statement {
                Statement::Instr(reg) => values[reg.index()] = self.value(*reg, counter, values),
                Statement::Loop(inner) => {
                    let totals = self.f.sums(&inner.count, |counter| {
                        self.forwards(&inner.body, Some(counter), values);
                        inner.sums.iter().map(|&(_, term)| known(values, term)).collect()
                    });
                    for ((sum, _), total) in inner.sums.iter().zip(totals) {
                        values[sum.index()] = Some(total);
                    }
                }
            }
        }
    }

    fn value(&self, reg: Reg, counter: Option<Expr<'f>>, values: &[Option<Expr<'f>>]) -> Option<Expr<'f>> {
        let f = self.f;
        let dtype = self.job.program.dtype(reg);
        let value = |reg| known(values, reg);
        Some(match *self.job.program.instr(reg) {
            Instr::Counter(_) => return counter,
            Instr::Operand(operand) => f.each(self.inputs[operand]),
            Instr::Const(number) => f.number(dtype, number),
            Instr::Index(axis) => f.index(axis),
            Instr::Size(ref size) => f.size(size),
            Instr::Cast(a) => value(a).cast(dtype),
            Instr::Unary(op, a) => value(a).unary(op),
            Instr::Binary(op, a, b) => value(a).binary(op, value(b)),
            Instr::Select(test, a, b) => value(test).select(value(a), value(b)),
            Instr::Load { table, index } => f.table(self.inputs[self.job.tables + table]).at(value(index)),
            ref other => {
                self.mistake.replace(Some(Error::Unsupported(format!("{other:?} has no gradient"))));
                f.number(dtype, 0)
            }
        })
    }

    /// Hands the shares of a block's steps on. `depth` is the number of loops around it, if those are the site's.
    fn backwards(&self, block: &[Statement], depth: Option<usize>, sweep: &mut Sweep<'f>) {
        for statement in block.iter().rev() {
            match statement {
                Statement::Loop(inner) => self.through(inner, depth, sweep),
                &Statement::Instr(reg) => {
                    let Some(share) = sweep.shares[reg.index()].take() else { continue };
                    if reg == self.site.reg && depth == Some(self.site.path.len()) {
                        let index = self.job.program.instr(reg).reads().next().map(|index| known(&sweep.values, index));
                        sweep.found = [Some(share), index];
                    }
                    self.step(reg, share, sweep).unwrap_or_else(|error| drop(self.mistake.replace(Some(error))));
                }
            }
        }
    }

    fn step(&self, reg: Reg, g: Expr<'f>, sweep: &mut Sweep<'f>) -> Result<()> {
        let program = self.job.program;
        let value = |reg| known(&sweep.values, reg);
        let shares = match *program.instr(reg) {
            Instr::Cast(a) => vec![(a, g.cast(program.dtype(a)))],
            Instr::Unary(op, a) => {
                elementwise::unary(op, value(a), value(reg), g)?.map(|share| (a, share)).into_iter().collect::<Vec<_>>()
            }
            Instr::Binary(op, a, b) => {
                let fixed = [a, b].map(|operand| matches!(program.instr(operand), Instr::Const(_)));
                [a, b].into_iter().zip(elementwise::binary(op, [value(a), value(b)], fixed, value(reg), g)?).collect()
            }
            Instr::Select(test, a, b) => vec![(a, value(test).select(g, 0)), (b, value(test).select(g.of(0), g))],
            _ => Vec::new(),
        };
        for (reg, share) in shares.into_iter().filter(|(reg, _)| program.dtype(*reg).is_float()) {
            sweep.add(reg.index(), share);
        }
        Ok(())
    }

    /// Goes backwards through a loop. What one turn leaves for the steps outside is summed.
    fn through(&self, inner: &Loop, depth: Option<usize>, outer: &mut Sweep<'f>) {
        let place = depth.and_then(|depth| self.site.path.get(depth)).filter(|(own, _)| std::ptr::eq(*own, inner));
        let mut turn = Sweep { values: outer.values.clone(), shares: vec![None; outer.shares.len()], found: [None; 2] };
        for &(sum, term) in &inner.sums {
            if let Some(share) = outer.shares[sum.index()].take() {
                turn.add(term.index(), share);
            }
        }
        let mut run = |counter: Expr<'f>| {
            self.forwards(&inner.body, Some(counter), &mut turn.values);
            self.backwards(&inner.body, place.and(depth).map(|depth| depth + 1), &mut turn);
            turn.found[0].iter().chain(turn.shares.iter().flatten()).copied().collect::<Vec<_>>()
        };
        let totals = match (place, depth) {
            (Some((_, true)), Some(depth)) => {
                let earlier = self.site.path[..depth].iter().filter(|(_, is_axis)| *is_axis).count();
                run(self.f.index(self.job.node.rank() + earlier))
            }
            _ => self.f.sums(&inner.count, run),
        };
        let mut totals = totals.into_iter();
        if turn.found[0].is_some() {
            outer.found = [totals.next(), turn.found[1]];
        }
        let left = turn.shares.iter().enumerate().filter(|(_, share)| share.is_some());
        for ((reg, _), total) in left.zip(totals) {
            outer.add(reg, total);
        }
    }
}
