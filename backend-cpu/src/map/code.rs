//! A program, compiled to a list of loops over registers that each hold a block of elements.

use ferrule_runtime::graph::{DType, Instr, Program, Scalar};
use ferrule_runtime::tensor_core::Layout;
use ferrule_runtime::{Error, Result};

use super::BLOCK;
use super::lanes::{self, Transfer};
use super::steps::{self, Step};
use crate::launch::{Binder, Frame, Place, View, Workspace};
use crate::memory::{Address, Plane};

/// Room for a block of the widest lanes. The extra line keeps registers from sharing cache sets.
const REGISTER_BYTES: usize = BLOCK * size_of::<u64>() + 64;

pub(crate) struct Code {
    /// Each constant with its type and its register, which is filled before the first block.
    constants: Vec<(Scalar, DType, usize)>,
    actions: Vec<Action>,
    /// Where the registers start in a thread's workspace.
    registers: usize,
}

enum Action {
    /// Moves a block between a view and a register.
    Transfer { transfer: Transfer, view: usize, width: usize, register: usize },
    /// Runs a step on its result and its operands.
    Compute { step: Step, registers: [usize; 4] },
}

impl Code {
    /// What a kernel's code writes and reads: `outputs`, then its operands, then one view for each axis whose
    /// index it takes. An epilogue gets one more plane after those, with what its operation produced.
    pub(crate) fn views(binder: Binder<'_>, mut views: Vec<View>) -> Result<Vec<View>> {
        let Binder { kernel, sizes, .. } = binder;
        for operand in 0..kernel.operands.len() {
            views.push(binder.operand(operand)?);
        }
        let shape = sizes.shape(&kernel.shape)?;
        views.extend(indexed_axes(&kernel.program).map(|indexed| {
            let axes = shape.iter().enumerate().map(|(axis, &size)| (size, isize::from(axis == indexed)));
            View { place: Place::Position, dtype: DType::I64, layout: Layout::new(axes, 0) }
        }));
        Ok(views)
    }

    pub(crate) fn new(binder: Binder<'_>, workspace: &mut Workspace) -> Result<Self> {
        let program = &binder.kernel.program;
        let (homes, count) = allocate(program);
        let first_index = program.outputs().len() + binder.kernel.operands.len();
        let indexed: Vec<usize> = indexed_axes(program).collect();
        let (mut constants, mut actions) = (Vec::new(), Vec::new());

        for (i, (instr, dtype)) in program.instrs().enumerate() {
            let register = homes[i];
            let transfer =
                |transfer: Transfer, view: usize, width: usize| Action::Transfer { transfer, view, width, register };
            match instr {
                Instr::Const(value) => constants.push((*value, dtype, register)),
                Instr::Size(size) => constants.push((binder.sizes.value(size)?.into(), dtype, register)),
                Instr::Operand(k) => {
                    actions.push(transfer(lanes::load(dtype), program.outputs().len() + k, dtype.bytes()))
                }
                Instr::Produced => {
                    actions.push(transfer(lanes::load(dtype), first_index + indexed.len(), dtype.bytes()))
                }
                Instr::Index(axis) => {
                    let view = first_index + indexed.iter().take_while(|&known| known != axis).count();
                    actions.push(transfer(lanes::load_positions, view, 1));
                }
                _ => {
                    let step = steps::select(program, instr, dtype, binder.engine.level);
                    let step =
                        step.ok_or_else(|| Error::Unsupported(format!("the CPU cannot compute {instr:?} as {dtype}")))?;
                    let mut registers = [register; 4];
                    registers[1..].iter_mut().zip(instr.reads()).for_each(|(slot, read)| *slot = homes[read.index()]);
                    actions.push(Action::Compute { step, registers });
                }
            }
            let outputs = program.outputs().iter().enumerate().filter(|(_, output)| output.index() == i);
            actions.extend(outputs.map(|(view, _)| transfer(lanes::store(dtype), view, dtype.bytes())));
        }
        Ok(Self { constants, actions, registers: workspace.local(count * REGISTER_BYTES) })
    }

    /// Runs the program on `rows` by `columns` elements of `planes`, which are in the order of [`Self::views`].
    ///
    /// # Safety
    /// The planes are valid for that many elements, and no other thread uses the outputs' or has this number.
    pub(crate) unsafe fn run(&self, frame: &Frame<'_>, thread: usize, planes: &[Plane], rows: usize, columns: usize) {
        let first = frame.local(thread, self.registers);
        let address = |register: usize| -> Address { first.plus(register * REGISTER_BYTES) };
        let width = columns.min(BLOCK);
        let height = rows.min(BLOCK / width);
        // SAFETY: blocks lie in the caller's planes and fit the registers, which are this thread's own.
        unsafe {
            for &(value, dtype, register) in &self.constants {
                lanes::fill(address(register), value, dtype, width * height);
            }
            for (row, column) in
                (0..rows).step_by(height).flat_map(|row| (0..columns).step_by(width).map(move |c| (row, c)))
            {
                let (rows, columns) = (height.min(rows - row), width.min(columns - column));
                for action in &self.actions {
                    match *action {
                        Action::Transfer { transfer, view, width, register } => {
                            transfer(planes[view].from(row, column, width), address(register), rows, columns);
                        }
                        Action::Compute { step, registers } => step.run(registers.map(address), rows * columns),
                    }
                }
            }
        }
    }
}

fn indexed_axes(program: &Program) -> impl Iterator<Item = usize> {
    program.instrs().filter_map(|(instr, _)| if let Instr::Index(axis) = instr { Some(*axis) } else { None })
}

/// A register for each instruction, never that of one of its operands, and the number of registers.
fn allocate(program: &Program) -> (Vec<usize>, usize) {
    let mut last_read: Vec<usize> = (0..program.instrs().len()).collect();
    for (i, (instr, _)) in program.instrs().enumerate() {
        instr.reads().for_each(|read| last_read[read.index()] = i);
    }
    // For each register, the last instruction that needs what it holds.
    let mut busy_until: Vec<usize> = Vec::new();
    let home = |(i, (instr, _)): (usize, (&Instr, DType))| {
        let is_constant = matches!(instr, Instr::Const(_) | Instr::Size(_));
        let free = busy_until.iter().position(|&until| until < i && !is_constant).unwrap_or(busy_until.len());
        busy_until.resize(busy_until.len().max(free + 1), 0);
        busy_until[free] = if is_constant { usize::MAX } else { last_read[i] };
        free
    };
    let homes = program.instrs().enumerate().map(home).collect();
    (homes, busy_until.len())
}
