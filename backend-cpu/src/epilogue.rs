//! What happens to an operation's results on their way to memory.
//!
//! The usual epilogue (a scale, a bias, a residual, a clamp, in that order) is applied to the accumulators while
//! they are still in registers. For any other, the operation writes a block to a staging area, and the program
//! runs over it while it is still in cache.

use std::ops::Range;

use ferrule_runtime::Result;
use ferrule_runtime::graph::{BinaryOp, DType, Instr, Program, Reg};

use crate::chain::is_power_of_two;
use crate::launch::{Binder, Frame, Place, View, Workspace};
use crate::map::{Grid, MapProgram};
use crate::memory::{Address, Plane};
use crate::simd::{Simd, math, prefetch};

/// A kernel's program over its results, seen as a matrix whose columns are the innermost axis in memory.
pub(crate) struct ProgramEpilogue {
    grid: Grid,
    /// `None` unless the program is the usual one.
    post_ops: Option<PostOps<usize>>,
    code: Option<MapProgram>,
    /// Where the staging areas start in a thread's workspace, and the bytes in each.
    staging: (usize, usize),
    /// The first few views that have an element in memory for each result.
    large: Vec<usize>,
}

/// The most planes whose lines a tile fetches.
const MAX_FETCHED: usize = 4;

/// How closely a program's divisions by a number are followed.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Division {
    Exact,
    /// A product with the inverse will do.
    Close,
}

/// `clamp(x · scale + terms[0] + terms[1])`, where each part may be absent.
#[derive(Clone, Copy, Default)]
struct PostOps<Operand> {
    scale: Option<Term<Operand>>,
    terms: [Option<Term<Operand>>; 2],
    bounds: Option<(f32, f32)>,
}

#[derive(Clone, Copy)]
enum Term<Operand> {
    Number(f32),
    Operand(Operand),
}

/// Where a block of results goes, with rows and columns counted from the block's corner.
#[derive(Clone, Copy)]
pub(crate) struct OutputBlock {
    pub(crate) plane: Plane,
    post_ops: PostOps<Plane>,
    /// Whether the block lies in a thread's own workspace.
    is_staged: bool,
    /// The planes that finishing the block touches, each with the bytes in an element; 0 after the last.
    prefetched: [(Plane, usize); MAX_FETCHED],
}

/// Some rows and columns of the results.
#[derive(Clone)]
pub(crate) struct Region {
    pub(crate) rows: Range<usize>,
    pub(crate) columns: Range<usize>,
}

impl ProgramEpilogue {
    /// `order` lists the kernel's axes with the columns last. Each thread may have `blocks` blocks of up to
    /// `elements` results open at once.
    pub(crate) fn bind(
        binder: Binder<'_>,
        order: &[usize],
        open: (usize, usize),
        workspace: &mut Workspace,
    ) -> Result<Self> {
        let views = MapProgram::views(binder, binder.outputs()?)?;
        let views: Vec<View> = views.iter().map(|view| view.with_layout(view.layout.permute(order))).collect();
        Self::new(
            (&binder.kernel.program, Division::Exact),
            &views,
            open,
            |workspace| MapProgram::new(binder, workspace),
            workspace,
        )
    }

    /// The same for any program, over views as [`MapProgram::views`] lists them. `code` compiles it if that is needed.
    pub(crate) fn new(
        (program, division): (&Program, Division),
        views: &[View],
        (blocks, elements): (usize, usize),
        code: impl FnOnce(&mut Workspace) -> Result<MapProgram>,
        workspace: &mut Workspace,
    ) -> Result<Self> {
        let grid = Grid::in_order(views.to_vec());
        let is_regular = |(index, view): (usize, &View)| view.dtype == DType::F32 && grid.has_adjacent_columns(index);
        let post_ops = PostOps::of(program, division).filter(|_| views.iter().enumerate().all(is_regular));
        // Even the usual program needs the general way for a block that spans planes.
        let code = (post_ops.is_none() || grid.planes > 1).then(|| code(workspace)).transpose()?;
        let bytes = if code.is_some() { elements * size_of::<f32>() } else { 0 };
        let is_large = |&view: &usize| {
            let View { place, layout, .. } = &views[view];
            *place != Place::Position && layout.axes().all(|(size, stride)| size == 1 || stride != 0)
        };
        let large = (0..views.len()).filter(is_large).take(MAX_FETCHED).collect();
        Ok(Self { grid, post_ops, code, staging: (workspace.local(blocks * bytes), bytes), large })
    }

    /// Says where to put the results of `region`, as this thread's open block number `block`.
    pub(crate) fn open(&self, frame: &Frame<'_>, thread: usize, block: usize, region: &Region) -> OutputBlock {
        let plane = region.rows.start / self.grid.rows;
        let row = region.rows.start % self.grid.rows;
        let at = |view: usize| self.grid.plane_at(frame, view, plane, row, region.columns.start);
        let mut prefetched = [(Plane::default(), 0); MAX_FETCHED];
        prefetched.iter_mut().zip(&self.large).for_each(|(slot, &view)| *slot = (at(view), self.grid.width(view)));
        match &self.post_ops {
            Some(post_ops) if row + region.rows.len() <= self.grid.rows => {
                let bind = |term: Option<Term<usize>>| {
                    term.map(|term| match term {
                        Term::Number(number) => Term::Number(number),
                        Term::Operand(operand) => Term::Operand(at(1 + operand)),
                    })
                };
                let post_ops =
                    PostOps { scale: bind(post_ops.scale), terms: post_ops.terms.map(bind), bounds: post_ops.bounds };
                OutputBlock { plane: at(0), post_ops, is_staged: false, prefetched }
            }
            _ => {
                let start: Address = frame.local(thread, self.staging.0 + block * self.staging.1);
                OutputBlock {
                    prefetched,
                    ..OutputBlock::plain(Plane::of_rows(start.at(0), region.columns.len() as isize))
                }
            }
        }
    }

    /// Completes a region whose results have all been stored through `target`.
    ///
    /// # Safety
    /// `target` came from [`open`](Self::open) for this thread and region, which no other thread writes.
    pub(crate) unsafe fn close(&self, frame: &Frame<'_>, thread: usize, target: &OutputBlock, region: &Region) {
        // SAFETY: the caller upholds this function's contract.
        unsafe { self.run_staged(frame, thread, target, region, None) }
    }

    /// Lets `produce` fill a region, whose finished results go to `output` in place of the first view.
    ///
    /// # Safety
    /// `output` has adjacent columns, holds the region from its corner on, and is this thread's own.
    pub(crate) unsafe fn apply_into(
        &self,
        frame: &Frame<'_>,
        thread: usize,
        region: &Region,
        output: Plane,
        produce: impl FnOnce(&OutputBlock),
    ) {
        let target = self.open(frame, thread, 0, region);
        produce(&if target.is_staged { target } else { OutputBlock { plane: output, ..target } });
        // SAFETY: the caller upholds this function's contract.
        unsafe { self.run_staged(frame, thread, &target, region, Some(output)) }
    }

    unsafe fn run_staged(
        &self,
        frame: &Frame<'_>,
        thread: usize,
        target: &OutputBlock,
        region: &Region,
        output: Option<Plane>,
    ) {
        let Some(code) = self.code.as_ref().filter(|_| target.is_staged) else { return };
        for (plane, rows) in self.grid.runs(region.rows.clone()) {
            let mut planes = self.grid.planes_at(frame, plane, rows.start, region.columns.start);
            let done = plane * self.grid.rows + rows.start - region.rows.start;
            let from_here = |plane: Plane| plane.from(done, 0, size_of::<f32>());
            planes[0] = output.map_or(planes[0], from_here);
            planes.push(from_here(target.plane));
            // SAFETY: by the caller's contract; these rows lie in one plane of the grid.
            unsafe { code.run(frame, thread, &planes, rows.len(), region.columns.len()) };
        }
    }
}

impl PostOps<usize> {
    /// The program in this form, if it has it.
    fn of(program: &Program, division: Division) -> Option<Self> {
        let term = |reg: Reg| match program.instr(reg) {
            Instr::Const(value) => Some(Term::Number(value.to_f64() as f32)),
            Instr::Operand(operand) => Some(Term::Operand(*operand)),
            _ => None,
        };
        // The steps from the output back to the operation, each with its other operand.
        let &[mut reg] = program.outputs().as_array::<1>()?;
        let mut steps = Vec::new();
        while *program.instr(reg) != Instr::Produced {
            let Instr::Binary(op, a, b) = *program.instr(reg) else { return None };
            let commuted = || term(a).filter(|_| !matches!(op, BinaryOp::Sub | BinaryOp::Div)).map(|other| (b, other));
            let (inner, other) = term(b).map(|other| (a, other)).or_else(commuted)?;
            steps.push(match (op, other) {
                (BinaryOp::Div, Term::Number(n))
                    if is_power_of_two(n) || (division == Division::Close && (1.0 / n).is_normal()) =>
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
            Some(Term::Number(number)) => Some(number).filter(|number| !number.is_nan()),
            Some(Term::Operand(_)) => None,
            None => Some(absent),
        };
        let bounds = (bound(take(BinaryOp::Max), f32::NEG_INFINITY)?, bound(take(BinaryOp::Min), f32::INFINITY)?);
        let bounds = Some(bounds).filter(|&bounds| bounds != (f32::NEG_INFINITY, f32::INFINITY));
        steps.is_empty().then_some(Self { scale, terms, bounds })
    }
}

/// Where a tile of accumulators lies in a block.
#[derive(Clone, Copy)]
pub(crate) struct TileOrigin {
    pub(crate) row: usize,
    pub(crate) column: usize,
    /// The columns that exist in the tile's last vector; all of them if it is more than a vector has.
    pub(crate) last_lanes: usize,
}

impl TileOrigin {
    /// The address of one vector of a tile in `plane`, whose columns are adjacent, and the lanes that it has.
    #[inline(always)]
    fn vector<S: Simd>(self, plane: Plane, row: usize, vector: usize, vectors: usize) -> (*mut f32, usize) {
        let address = plane.at::<f32>(self.row + row, 0).wrapping_add(self.column + vector * S::LANES);
        (address, if vector + 1 == vectors { self.last_lanes } else { S::LANES })
    }

    /// Combines each vector of a tile with that of a plane.
    #[inline(always)]
    pub(crate) unsafe fn combine<S: Simd, const ROWS: usize, const VECTORS: usize>(
        self,
        tile: &mut [[S; VECTORS]; ROWS],
        plane: Plane,
        op: impl Fn(S, S) -> S,
    ) {
        for (row, values) in tile.iter_mut().enumerate() {
            for (vector, value) in values.iter_mut().enumerate() {
                let (address, lanes) = self.vector::<S>(plane, row, vector, VECTORS);
                // SAFETY: the caller's plane holds the tile.
                *value = op(*value, unsafe { S::load_up_to(address, lanes) });
            }
        }
    }

    /// Stores a tile as it is.
    #[inline(always)]
    pub(crate) unsafe fn store<S: Simd, const ROWS: usize, const VECTORS: usize>(
        self,
        tile: &[[S; VECTORS]; ROWS],
        plane: Plane,
    ) {
        for (row, values) in tile.iter().enumerate() {
            for (vector, value) in values.iter().enumerate() {
                let (address, lanes) = self.vector::<S>(plane, row, vector, VECTORS);
                // SAFETY: the caller's plane holds the tile.
                unsafe { value.store_up_to(address, lanes) };
            }
        }
    }
}

impl OutputBlock {
    /// A target in a thread's own workspace, which stores results as they are.
    pub(crate) fn plain(plane: Plane) -> Self {
        Self { plane, post_ops: PostOps::default(), is_staged: true, prefetched: Default::default() }
    }

    /// Whether it stores results as they are.
    pub(crate) fn is_plain(&self) -> bool {
        self.is_staged
    }

    /// Starts fetching the memory that finishing a tile of `rows` by `columns` will touch.
    #[inline(always)]
    pub(crate) fn prefetch(&self, origin: TileOrigin, rows: usize, columns: usize) {
        for &(plane, width) in &self.prefetched {
            if width == 0 {
                break;
            }
            let start = plane.from(origin.row, origin.column, width).start.0;
            // A line of narrow elements is fetched by the first of the tiles that share it.
            let mut line = (origin.column * width).wrapping_neg() % 64;
            while line < columns * width {
                for row in 0..rows as isize {
                    prefetch(start.wrapping_offset(row * plane.row_stride * width as isize).wrapping_add(line).cast());
                }
                line += 64;
            }
        }
    }

    /// Finishes a tile of results and stores it.
    ///
    /// # Safety
    /// The tile lies in the target's block.
    #[inline(always)]
    pub(crate) unsafe fn store<S: Simd, const ROWS: usize, const VECTORS: usize>(
        &self,
        mut tile: [[S; VECTORS]; ROWS],
        origin: TileOrigin,
    ) {
        // SAFETY: the operands' planes cover the block as the output's does.
        unsafe {
            Self::apply(
                &mut tile,
                origin,
                &self.post_ops.scale,
                #[inline(always)]
                |a, b| a * b,
            );
            for term in &self.post_ops.terms {
                Self::apply(
                    &mut tile,
                    origin,
                    term,
                    #[inline(always)]
                    |a, b| a + b,
                );
            }
            if let Some((low, high)) = self.post_ops.bounds {
                for value in tile.as_flattened_mut() {
                    *value = math::clamp(*value, low, high);
                }
            }
            origin.store(&tile, self.plane);
        }
    }

    #[inline(always)]
    unsafe fn apply<S: Simd, const ROWS: usize, const VECTORS: usize>(
        tile: &mut [[S; VECTORS]; ROWS],
        origin: TileOrigin,
        term: &Option<Term<Plane>>,
        op: impl Fn(S, S) -> S,
    ) {
        match *term {
            Some(Term::Number(number)) => {
                for value in tile.as_flattened_mut() {
                    *value = op(*value, value.of(number));
                }
            }
            // SAFETY: the caller upholds this function's contract.
            Some(Term::Operand(plane)) => unsafe { origin.combine(tile, plane, op) },
            None => {}
        }
    }
}
