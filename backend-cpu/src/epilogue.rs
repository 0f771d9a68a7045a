//! A kernel's scalar program as the epilogue of a GEMM, a convolution, attention or a normalisation.
//!
//! A program that is a scale, a bias, a residual and a clamp, in that order, becomes [`PostOps`], which the kernel
//! applies in registers. For any other, the kernel writes a block to a staging area, and the program runs over it while
//! it is still in cache.

use ferrule_cpu_kernels::attention::ScoreMod;
use ferrule_cpu_kernels::context::Workspace;
use ferrule_cpu_kernels::epilogue::{BlockLimits, MAX_PREFETCHED, OutputBlock, PostOps, RawEpilogue, Region, Term};
use ferrule_cpu_kernels::memory::Plane;
use ferrule_runtime::Result;
use ferrule_runtime::graph::{BinaryOp, DType, Instr, Program, Reg};

use crate::binder::Binder;
use crate::frame::Frame;
use crate::map::{Grid, MapProgram};
use crate::program::is_power_of_two;
use crate::view::{Place, View};

/// A kernel's program over its results, seen as a matrix whose columns are the innermost axis in memory.
pub(crate) struct ProgramEpilogue {
    grid: Grid,
    /// The program as post-ops, if it has that form. Their operands are numbered as the program's are.
    post_ops: Option<PostOps<usize>>,
    /// Whether the post-ops store `bf16`. Partial sums then go to the staging area.
    rounds: bool,
    /// The program for staged blocks, if there can be any.
    program: Option<MapProgram>,
    /// Where the staging areas start in a thread's workspace.
    staging: usize,
    /// The bytes in each staging area.
    slot_bytes: usize,
    /// The first few views that have an element in memory for each result, and so are worth prefetching.
    prefetched: Vec<usize>,
}

/// An epilogue with the memory of one run.
pub(crate) struct FrameEpilogue<'a> {
    epilogue: &'a ProgramEpilogue,
    frame: &'a Frame<'a>,
}

/// How a program's divisions by a constant may be computed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Division {
    Exact,
    /// Multiplying by the reciprocal will do.
    ByReciprocal,
}

impl ProgramEpilogue {
    /// The kernel's own program, for results that lie in memory in the order of the kernel's axes.
    pub(crate) fn bind(binder: Binder<'_>, limits: BlockLimits, workspace: &mut Workspace) -> Result<Self> {
        let order: Vec<usize> = (0..binder.kernel.shape.rank()).collect();
        Self::bind_permuted(binder, &order, limits, workspace)
    }

    /// The same, where `order` lists the kernel's axes with the columns last.
    pub(crate) fn bind_permuted(
        binder: Binder<'_>,
        order: &[usize],
        limits: BlockLimits,
        workspace: &mut Workspace,
    ) -> Result<Self> {
        let views = MapProgram::views(binder, binder.outputs()?)?;
        let views: Vec<View> = views.iter().map(|view| view.with_layout(view.layout.permute(order))).collect();
        let kernel = binder.kernel;
        Self::new(binder, &kernel.program, kernel.operands.len(), Division::Exact, &views, limits, workspace)
    }

    /// The same for any program with so many operands, over views as [`MapProgram::views`] lists them.
    pub(crate) fn new(
        binder: Binder<'_>,
        program: &Program,
        operands: usize,
        division: Division,
        views: &[View],
        limits: BlockLimits,
        workspace: &mut Workspace,
    ) -> Result<Self> {
        let grid = Grid::in_order(views.to_vec());
        let is_regular = |(index, view): (usize, &View)| {
            matches!(view.dtype, DType::F32 | DType::BF16) && grid.has_adjacent_columns(index)
        };
        let is_f32 = program.instrs().all(|(_, dtype)| dtype == DType::F32);
        let has_post_ops = is_f32 && views.iter().enumerate().all(is_regular);
        let post_ops = if has_post_ops { as_post_ops(program, division, &views[1..]) } else { None };
        let rounds = views[0].dtype == DType::BF16;
        // Even post-ops need the staged path for a block that spans planes.
        let may_stage = post_ops.is_none() || grid.planes > 1;
        let stored: Vec<DType> = views[..program.outputs().len() + operands].iter().map(|view| view.dtype).collect();
        let program = if may_stage { Some(MapProgram::of(binder, program, &stored, workspace)?) } else { None };
        let slot_bytes = if may_stage || rounds { limits.elements * size_of::<f32>() } else { 0 };
        let is_large = |&view: &usize| views[view].place != Place::Position && views[view].has_no_broadcast();
        let prefetched = (0..views.len()).filter(is_large).take(MAX_PREFETCHED).collect();
        Ok(Self {
            grid,
            post_ops,
            rounds,
            program,
            staging: workspace.local(limits.slots * slot_bytes),
            slot_bytes,
            prefetched,
        })
    }

    pub(crate) fn on<'a>(&'a self, frame: &'a Frame<'a>) -> FrameEpilogue<'a> {
        FrameEpilogue { epilogue: self, frame }
    }
}

impl RawEpilogue for FrameEpilogue<'_> {
    fn open(&self, thread: usize, slot: usize, region: &Region) -> OutputBlock {
        let Self { epilogue, frame } = *self;
        let grid = &epilogue.grid;
        let plane = region.rows.start / grid.rows;
        let row = region.rows.start % grid.rows;
        let at = |view: usize| grid.plane_at(frame, view, plane, row, region.columns.start);
        let mut prefetched = [(Plane::default(), 0); MAX_PREFETCHED];
        for (entry, &view) in prefetched.iter_mut().zip(&epilogue.prefetched) {
            *entry = (at(view), grid.width(view));
        }
        let staging = frame.context.local(thread, epilogue.staging + slot * epilogue.slot_bytes);
        let staging = Plane::of_rows(staging.at(0), region.columns.len() as isize);
        match &epilogue.post_ops {
            Some(post_ops) if row + region.rows.len() <= grid.rows => {
                let bind = |term: Option<Term<usize>>| {
                    term.map(|term| match term {
                        Term::Number(number) => Term::Number(number),
                        Term::Operand(operand) => Term::Operand(at(1 + operand)),
                        Term::Bf16(operand) => Term::Bf16(at(1 + operand)),
                    })
                };
                let post_ops =
                    PostOps { scale: bind(post_ops.scale), terms: post_ops.terms.map(bind), bounds: post_ops.bounds };
                let (plane, rounded) = if epilogue.rounds { (staging, Some(at(0))) } else { (at(0), None) };
                OutputBlock { plane, rounded, post_ops, is_staged: false, prefetched }
            }
            _ => OutputBlock { prefetched, ..OutputBlock::staged(staging) },
        }
    }

    unsafe fn close(&self, thread: usize, block: &OutputBlock, region: &Region) {
        if block.is_staged {
            // SAFETY: the caller upholds this function's contract.
            unsafe { self.run_staged(thread, block.plane, region, None) }
        }
    }
}

/// The scores take the place of the first view.
impl ScoreMod for FrameEpilogue<'_> {
    unsafe fn apply(&self, thread: usize, region: &Region, scores: Plane, multiply: &dyn Fn(&OutputBlock)) {
        let block = self.open(thread, 0, region);
        if block.is_staged {
            multiply(&block);
            // SAFETY: the caller upholds this function's contract.
            unsafe { self.run_staged(thread, block.plane, region, Some(scores)) }
        } else {
            multiply(&OutputBlock { plane: scores, ..block });
        }
    }
}

impl FrameEpilogue<'_> {
    /// Runs the program on the `staged` results of a region. It writes to `output`, if given, in place of the first
    /// view.
    unsafe fn run_staged(&self, thread: usize, staged: Plane, region: &Region, output: Option<Plane>) {
        let ProgramEpilogue { grid, program: Some(program), .. } = self.epilogue else { return };
        for (plane, rows) in grid.runs(region.rows.clone()) {
            let mut planes = grid.planes_at(self.frame, plane, rows.start, region.columns.start);
            let done = plane * grid.rows + rows.start - region.rows.start;
            if let Some(output) = output {
                planes[0] = output.from(done, 0, size_of::<f32>());
            }
            planes.push(staged.from(done, 0, size_of::<f32>()));
            // SAFETY: by the caller's contract; these rows lie in one plane of the grid.
            unsafe { program.run(self.frame, thread, &planes, rows.len(), region.columns.len()) };
        }
    }
}

/// The program as post-ops, if it has that form.
fn as_post_ops(program: &Program, division: Division, operands: &[View]) -> Option<PostOps<usize>> {
    let term = |reg: Reg| match program.instr(reg) {
        Instr::Const(value) => Some(Term::Number(value.to_f64() as f32)),
        Instr::Operand(operand) if operands[*operand].dtype == DType::BF16 => Some(Term::Bf16(*operand)),
        Instr::Operand(operand) => Some(Term::Operand(*operand)),
        _ => None,
    };
    // The operations from the output back to the kernel's result, each with its other operand.
    let &[mut reg] = program.outputs().as_array::<1>()?;
    let mut steps = Vec::new();
    while *program.instr(reg) != Instr::Produced {
        let Instr::Binary(op, a, b) = *program.instr(reg) else { return None };
        let (inner, other) = match term(b) {
            Some(other) => (a, other),
            None if matches!(op, BinaryOp::Sub | BinaryOp::Div) => return None,
            None => (b, term(a)?),
        };
        steps.push(match (op, other) {
            (BinaryOp::Div, Term::Number(n))
                if is_power_of_two(n) || (division == Division::ByReciprocal && (1.0 / n).is_normal()) =>
            {
                (BinaryOp::Mul, Term::Number(1.0 / n))
            }
            step => step,
        });
        reg = inner;
    }
    let mut take = |wanted: BinaryOp| steps.pop_if(|(op, _)| *op == wanted).map(|(_, term)| term);
    let scale = take(BinaryOp::Mul);
    let terms = [take(BinaryOp::Add), take(BinaryOp::Add)];
    let bound = |term: Option<Term<usize>>, absent: f32| match term {
        Some(Term::Number(number)) if !number.is_nan() => Some(number),
        Some(_) => None,
        None => Some(absent),
    };
    let low = bound(take(BinaryOp::Max), f32::NEG_INFINITY)?;
    let high = bound(take(BinaryOp::Min), f32::INFINITY)?;
    if !steps.is_empty() || matches!(scale, Some(Term::Bf16(_))) {
        return None;
    }
    let bounds = if low == f32::NEG_INFINITY && high == f32::INFINITY { None } else { Some((low, high)) };
    Some(PostOps { scale, terms, bounds })
}
