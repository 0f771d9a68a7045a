//! A scalar program, compiled to a list of loops over registers that each hold a block of elements.
//!
//! Moving data costs more than most loops do, so it is avoided: a register aliases a block that is dense in memory,
//! and constants and operands that are the same in every row are loaded once for many blocks.

use ferrule_cpu_kernels::context::Workspace;
use ferrule_cpu_kernels::memory::{Address, Plane};
use ferrule_runtime::Result;
use ferrule_runtime::graph::{DType, Instr, Program, Scalar};
use ferrule_runtime::schedule::Kernel;
use ferrule_runtime::tensor_core::Layout;
use smallvec::SmallVec;

use super::actions::{Action, RegisterAllocator, execute};
use super::block_ops::STRIDE;
use super::lanes::{self, BLOCK, Transfer, TransferArgs};
use crate::binder::Binder;
use crate::chain::Chain;
use crate::frame::Frame;
use crate::view::{Place, View};

/// The size of a block of the widest lanes. The extra cache line keeps registers from sharing cache sets.
const REGISTER_BYTES: usize = BLOCK * size_of::<u64>() + 64;

pub(crate) struct MapProgram {
    /// The register interpreter's form, for the programs and blocks that it takes.
    chain: Option<Chain>,
    /// Each constant with its type and its register.
    constants: Vec<(Scalar, DType, usize)>,
    loads: Vec<Binding>,
    actions: Vec<Action>,
    stores: Vec<Binding>,
    /// Where the registers start in a thread's workspace.
    registers: usize,
    register_count: usize,
    /// The most elements in a block. Of bytes, a register holds more.
    block: usize,
}

/// A view that a register is loaded from or stored to.
struct Binding {
    view: usize,
    register: usize,
    transfer: Transfer,
    /// The bytes in an element.
    width: usize,
    /// Whether the register may alias the view's memory.
    may_alias: bool,
}

impl Binding {
    /// The address of a block, if operations can use it in place.
    #[inline]
    fn in_place(&self, block: Plane, rows: usize, columns: usize) -> Option<Address> {
        let is_dense = block.column_stride == 1 && (rows == 1 || block.row_stride == columns as isize);
        let is_whole = (rows * columns).is_multiple_of(STRIDE) && block.start.0.addr() & (self.width - 1) == 0;
        if self.may_alias && is_dense && is_whole { Some(block.start) } else { None }
    }
}

impl MapProgram {
    /// What a kernel's program writes and reads: `outputs`, then its operands, then one view for each axis whose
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
        let Kernel { program, operands, outputs, op, .. } = binder.kernel;
        // What the program of a reduction gives is folded, and not stored.
        let mut stored: Vec<DType> = match op {
            None => outputs.iter().map(|output| output.dtype).collect(),
            Some(_) => program.outputs().iter().map(|&output| program.dtype(output)).collect(),
        };
        stored.extend(operands.iter().map(|operand| operand.dtype));
        Self::of(binder, program, &stored, workspace)
    }

    /// Compiles a program, which need not be the kernel's own. `stored` has the types in memory of its outputs and then
    /// of its operands: their own, or `BF16` for `F32`.
    pub(crate) fn of(
        binder: Binder<'_>,
        program: &Program,
        stored: &[DType],
        workspace: &mut Workspace,
    ) -> Result<Self> {
        let mut allocator = RegisterAllocator::new(binder, program);
        let level = binder.engine.level();
        let actions = allocator.block(&program.statements(), &[])?;
        let RegisterAllocator { assigned, count, .. } = allocator;
        let first_index = stored.len();
        let indexed: Vec<usize> = indexed_axes(program).collect();
        let registers = workspace.local(count * REGISTER_BYTES);
        let chain = Chain::new(program, stored, level);
        let mut code = Self {
            chain,
            constants: Vec::new(),
            loads: Vec::new(),
            actions,
            stores: Vec::new(),
            registers,
            register_count: count,
            block: if program.instrs().all(|(_, dtype)| dtype.bytes() == 1) { BLOCK * size_of::<u64>() } else { BLOCK },
        };

        for ((instr, dtype), &register) in program.instrs().zip(&assigned) {
            let load = |view: usize| {
                let dtype = stored.get(view).copied().unwrap_or(dtype);
                let may_alias = lanes::lane(dtype) == dtype;
                Binding { view, register, transfer: lanes::load(dtype, level), width: dtype.bytes(), may_alias }
            };
            match instr {
                Instr::Const(value) => code.constants.push((*value, dtype, register)),
                Instr::Size(size) => code.constants.push((binder.sizes.value(size)?.into(), dtype, register)),
                Instr::Operand(operand) => code.loads.push(load(program.outputs().len() + operand)),
                Instr::Produced => code.loads.push(load(first_index + indexed.len())),
                Instr::Index(axis) => {
                    let view = first_index + indexed.iter().take_while(|&known| known != axis).count();
                    code.loads.push(Binding {
                        view,
                        register,
                        transfer: level.dispatch::<lanes::Positions>(),
                        width: 1,
                        may_alias: false,
                    });
                }
                _ => {}
            }
        }
        for (view, &output) in program.outputs().iter().enumerate() {
            let dtype = stored[view];
            let register = assigned[output.index()];
            let is_computed =
                program.instr(output).reads().next().is_some() && !program.outputs()[..view].contains(&output);
            let may_alias = is_computed && lanes::lane(dtype) == dtype;
            code.stores.push(Binding {
                view,
                register,
                transfer: lanes::store(dtype, level),
                width: dtype.bytes(),
                may_alias,
            });
        }
        Ok(code)
    }

    /// Runs the program on `rows` by `columns` elements of `planes`, which are in the order of [`Self::views`].
    ///
    /// # Safety
    /// The planes are valid for that many elements. No other thread uses the output planes or has this thread's number.
    pub(crate) unsafe fn run(&self, frame: &Frame<'_>, thread: usize, planes: &[Plane], rows: usize, columns: usize) {
        // SAFETY: the caller upholds this function's contract.
        if self.chain.as_ref().is_some_and(|chain| unsafe { chain.run(planes, rows, columns) }) {
            return;
        }
        let first = frame.context.local(thread, self.registers);
        let own = |register: usize| first.plus(register * REGISTER_BYTES);
        let mut registers: SmallVec<[Address; 32]> = (0..self.register_count).map(own).collect();
        let width = columns.min(self.block);
        let height = rows.min(self.block / width);
        // An output that overwrites an operand must wait in its register until all operations have read that operand.
        let is_loaded =
            |store: &Binding| self.loads.iter().any(|load| planes[load.view].start.0 == planes[store.view].start.0);
        let overwrites = self.stores.iter().any(is_loaded);
        // SAFETY: blocks lie in the caller's planes and fit the registers, which are this thread's own.
        unsafe {
            for &(value, dtype, register) in &self.constants {
                lanes::fill(frame.context.engine.level(), own(register), value, dtype, width * height);
            }
            for column in (0..columns).step_by(width) {
                for row in (0..rows).step_by(height) {
                    let rows = height.min(rows - row);
                    let columns = width.min(columns - column);
                    let block = |port: &Binding| planes[port.view].from(row, column, port.width);
                    let stale = self.loads.iter().filter(|port| row == 0 || planes[port.view].row_stride != 0);
                    for port in stale {
                        if let Some(address) = port.in_place(block(port), rows, columns) {
                            registers[port.register] = address;
                        } else {
                            let register = own(port.register);
                            (port.transfer)(&TransferArgs { plane: block(port), register, rows, columns });
                            registers[port.register] = register;
                        }
                    }
                    for port in self.stores.iter().filter(|port| port.may_alias && !overwrites) {
                        registers[port.register] =
                            port.in_place(block(port), rows, columns).unwrap_or(own(port.register));
                    }
                    execute(&self.actions, frame, &registers, rows * columns, 0);
                    for port in self.stores.iter().filter(|port| registers[port.register].0 != block(port).start.0) {
                        (port.transfer)(&TransferArgs {
                            plane: block(port),
                            register: registers[port.register],
                            rows,
                            columns,
                        });
                    }
                }
            }
        }
    }
}

fn indexed_axes(program: &Program) -> impl Iterator<Item = usize> {
    program.instrs().filter_map(|(instr, _)| if let Instr::Index(axis) = instr { Some(*axis) } else { None })
}
