//! The register interpreter: scalar programs that run on tiles of SIMD registers.
//!
//! Most maps and epilogues are a *chain*: each operation takes the last one's result and perhaps one other value, as on
//! an accumulator machine. A tile of eight vectors goes through all of them without touching memory, so an operation
//! costs little more than its arithmetic. Lanes are `f32`, which also holds every `f16`, `bf16`, `Bool` and integer of up to 16
//! bits, or else the bits of an `i32`. A program or a block that does not fit is left to the
//! [block interpreter](crate::map).
//!
//! A program is simplified to an [`ir`], turned into operations by [`emit`], and run by the [`interpreter`].

mod emit;
mod functions;
mod interpreter;
mod ir;

use ferrule_cpu_kernels::SimdLevel;
use ferrule_cpu_kernels::memory::Plane;
use ferrule_cpu_kernels::simd::{KernelFn, MAX_LANES};
use ferrule_runtime::graph::{DType, Instr, Program};
use smallvec::SmallVec;

use self::emit::ChainOp;
use self::functions::VECTORS;
use self::interpreter::{ChainInterpreter, ChainPass, ViewCursor};
use self::ir::ChainIr;

pub(crate) struct Chain {
    steps: Vec<ChainOp>,
    /// The bytes in an element of each view, or 0 if the program does not use it. The outputs come first.
    widths: Vec<usize>,
    outputs: usize,
    lanes: usize,
    entry: KernelFn<ChainPass>,
}

impl Chain {
    /// The chain for views in the order of [`MapProgram::views`](crate::map::MapProgram::views), if the program is one.
    /// `stored` has the types in memory of its outputs and its operands.
    pub(crate) fn new(program: &Program, stored: &[DType], level: SimdLevel) -> Option<Self> {
        let outputs = program.outputs().len();
        let view = |instr: &Instr| match instr {
            Instr::Operand(operand) => Some(outputs + operand),
            Instr::Produced => Some(stored.len()),
            _ => None,
        };
        let steps = emit::steps(&ChainIr::of(program, stored, view)?, level)?;
        let mut widths: Vec<_> = stored[..outputs].iter().map(|dtype| dtype.bytes()).collect();
        widths.resize(stored.len() + 1, 0);
        for (view, dtype) in program.instrs().filter_map(|(instr, dtype)| Some((view(instr)?, dtype))) {
            widths[view] = stored.get(view).unwrap_or(&dtype).bytes();
        }
        let calls = steps.iter().any(|step| matches!(step, ChainOp::Call(_)));
        let entry = if calls {
            level.dispatch::<ChainInterpreter<true>>()
        } else {
            level.dispatch::<ChainInterpreter<false>>()
        };
        Some(Self { steps, widths, outputs, lanes: level.lanes(), entry })
    }

    /// Runs it as [`MapProgram::run`](crate::map::MapProgram::run) does, or does nothing and returns `false`.
    pub(crate) unsafe fn run(&self, planes: &[Plane], mut rows: usize, mut columns: usize) -> bool {
        let lanes = self.lanes;
        let tile = VECTORS * self.lanes;
        let used = || planes.iter().zip(&self.widths).filter(|(_, width)| **width > 0).map(|(plane, _)| plane);
        if used().all(|plane| plane.row_stride == plane.column_stride * columns as isize) {
            columns *= rows;
            rows = 1;
        }
        let (written, read) = planes.split_at(self.outputs);
        let has_tiles = columns >= tile || (columns >= lanes && rows >= VECTORS);
        let is_regular = used().all(|plane| matches!(plane.column_stride, 0 | 1));
        // Tiles at the edges overlap their neighbours, which must then have left the operands as they were.
        let is_in_place = written.iter().any(|output| read.iter().any(|operand| operand.start.0 == output.start.0));
        if !has_tiles || !is_regular || (is_in_place && !columns.is_multiple_of(tile)) {
            return false;
        }
        let varies_by_row = rows > 1 && used().any(|plane| plane.column_stride == 0 && plane.row_stride != 0);
        if varies_by_row && columns < tile {
            return false;
        }
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            if varies_by_row {
                for row in 0..rows {
                    self.block(planes, row, 1, columns);
                }
            } else {
                self.block(planes, 0, rows, columns);
            }
        }
        true
    }

    /// Runs `rows` rows from `first` on. A plane whose column stride is 0 must be one value in all of them.
    unsafe fn block(&self, planes: &[Plane], first: usize, rows: usize, columns: usize) {
        let lanes = self.lanes;
        let tile = VECTORS * self.lanes;
        let mut numbers: SmallVec<[[u32; MAX_LANES]; 12]> = SmallVec::with_capacity(planes.len());
        let mut ports: SmallVec<[ViewCursor; 12]> = SmallVec::new();
        for (plane, &width) in planes.iter().zip(&self.widths) {
            let mut start = plane.from(first, 0, width).start.0;
            let mut row_bytes = plane.row_stride * width as isize;
            let column_bytes = plane.column_stride * width as isize;
            if plane.column_stride == 0 && width > 0 {
                // SAFETY: it is an element of the caller's plane.
                numbers.push([unsafe { repeated(start, width) }; MAX_LANES]);
                start = numbers.as_mut_ptr().wrapping_add(numbers.len() - 1).cast();
                row_bytes = 0;
            }
            ports.push(ViewCursor { start, row_bytes, column_bytes, stride: column_bytes * lanes as isize });
        }
        // Horizontal tiles cover what they can of each row, and vertical tiles cover the remaining columns.
        let along = if rows < VECTORS { columns } else { columns - columns % tile };
        let pass = |ports: &[ViewCursor], span, tile| {
            // SAFETY: the tiles lie in the caller's planes.
            unsafe {
                (self.entry)(&ChainPass { steps: &*self.steps, ports: ports.as_ptr(), rows, columns: span, tile })
            }
        };
        if along > 0 {
            pass(&ports, 0..along, (1, tile));
        }
        if along < columns {
            for port in &mut ports {
                port.stride = port.row_bytes;
            }
            pass(&ports, along..columns, (VECTORS, lanes));
        }
    }
}

/// A 32-bit word filled with copies of the element of `width` bytes at `from`.
unsafe fn repeated(from: *const u8, width: usize) -> u32 {
    // SAFETY: the caller upholds this function's contract.
    unsafe {
        match width {
            1 => u32::from(from.read()) * 0x0101_0101,
            2 => u32::from(from.cast::<u16>().read_unaligned()) * 0x0001_0001,
            _ => from.cast::<u32>().read_unaligned(),
        }
    }
}
