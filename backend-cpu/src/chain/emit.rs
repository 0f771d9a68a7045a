//! Orders the terms of a [`ChainIr`] as operations on one tile of registers, and spills the values that are needed
//! again.

use ferrule_cpu_kernels::SimdLevel;
use ferrule_cpu_kernels::simd::KernelFn;
use ferrule_runtime::graph::{BinaryOp, DType, UnaryOp};

use super::functions::{self, Tile};
use super::ir::{Binary, ChainIr, Expr, Id, Quantization, Unary};

/// How many tiles can be spilled at once.
pub(super) const SLOTS: usize = 8;

/// A value that is not in the tile.
#[derive(Clone, Copy)]
pub(super) enum ChainOperand {
    Number(f32),
    /// A view of 32-bit elements.
    View(u8),
    Slot(u8),
}

/// An operation on the tile `x`. The enum is flat, so that dispatching one takes a single jump.
#[derive(Clone, Copy)]
#[repr(u8)]
pub(super) enum ChainOp {
    Load(ChainOperand),
    LoadU8(u8),
    LoadI8(u8),
    LoadI16(u8),
    LoadF16(u8),
    LoadBf16(u8),
    Save(u8),
    Store(u8),
    Store8Bit(u8),
    StoreI16(u8),
    StoreF16(u8),
    StoreBf16(u8),
    /// Rounds an `f32` that a kernel of `bf16` will read, with the processor's own instruction.
    StoreRounded(u8),
    Add(ChainOperand),
    Sub(ChainOperand),
    /// `source − x`.
    SubFrom(ChainOperand),
    Mul(ChainOperand),
    Div(ChainOperand),
    /// `source / x`.
    DivInto(ChainOperand),
    Min(ChainOperand),
    Max(ChainOperand),
    Less(ChainOperand),
    LessOrEqual(ChainOperand),
    AddI32(ChainOperand),
    SubI32(ChainOperand),
    Quantize(ChainOperand, f32, f32),
    Requantize(Quantization),
    /// The first where `x` is not 0.
    Select(ChainOperand, ChainOperand),
    I32ToF32,
    ToF16,
    ToBf16,
    ToInteger(f32, f32),
    Clamp(f32, f32),
    LeakyRelu(f32),
    Abs,
    Round,
    Sqrt,
    /// Calls a long function out of line, so that it does not compete with the other operations for registers.
    Call(KernelFn<Tile>),
}

struct Emitter<'a> {
    terms: &'a [Expr],
    level: SimdLevel,
    steps: Vec<ChainOp>,
    /// The term that the tile holds.
    current: Option<Id>,
    /// Where else each term is.
    locations: Vec<Option<ChainOperand>>,
    /// How often each term has yet to be read.
    uses: Vec<usize>,
    /// The term in each slot.
    slots: [Option<Id>; SLOTS],
}

/// The operations that compute the outputs; `None` if too many values live at once.
pub(super) fn steps(ir: &ChainIr, level: SimdLevel) -> Option<Vec<ChainOp>> {
    let terms = &ir.terms[..];
    let mut uses = vec![0; terms.len()];
    for &(id, _) in &ir.outputs {
        uses[id] += 1;
    }
    for (id, term) in terms.iter().enumerate().rev() {
        if uses[id] > 0 {
            for read in term.reads() {
                uses[read] += 1;
            }
        }
    }
    let location = |term: &Expr| match *term {
        Expr::Number(number) => Some(ChainOperand::Number(number)),
        Expr::Read(view, DType::F32 | DType::I32) => Some(ChainOperand::View(view as u8)),
        _ => None,
    };
    if terms.iter().any(|term| matches!(term, Expr::Read(256.., _))) {
        return None;
    }
    let locations = terms.iter().map(location).collect();
    let mut emitter = Emitter { terms, level, steps: Vec::new(), current: None, locations, uses, slots: [None; SLOTS] };
    for id in 0..terms.len() {
        if emitter.uses[id] > 0 {
            emitter.compute(id)?;
        }
    }
    // The stores come last, since an output may take the place of an operand. What the tile holds goes first.
    let mut outputs: Vec<_> = (0..=u8::MAX).zip(&ir.outputs).collect();
    outputs.sort_by_key(|(_, (id, _))| emitter.current != Some(*id));
    for (view, &(id, dtype)) in outputs {
        emitter.fetch(id)?;
        emitter.uses[id] -= 1;
        emitter.steps.push(match dtype {
            DType::F32 | DType::I32 => ChainOp::Store(view),
            DType::F16 => ChainOp::StoreF16(view),
            DType::BF16 if terms[id].is_bf16() => ChainOp::StoreBf16(view),
            DType::BF16 if level.has_bf16() => ChainOp::StoreRounded(view),
            DType::BF16 => return None,
            DType::I16 => ChainOp::StoreI16(view),
            _ => ChainOp::Store8Bit(view),
        });
    }
    Some(emitter.steps)
}

impl Emitter<'_> {
    fn compute(&mut self, id: Id) -> Option<()> {
        let (first, step) = match self.terms[id] {
            Expr::Number(_) | Expr::Read(..) => return Some(()),
            Expr::Unary(op, a) => (a, unary(op, self.level)?),
            Expr::Binary(op, a, b) => match reversed(op) {
                Some(step) if self.current == Some(b) || self.locations[b].is_none() => (b, step(self.source(a)?)),
                _ => (a, binary(op, self.source(b)?)?),
            },
            Expr::Select(test, a, b) => (test, ChainOp::Select(self.source(a)?, self.source(b)?)),
        };
        self.fetch(first)?;
        self.uses[first] -= 1;
        self.save_if_needed()?;
        // The loop counts every use, so the one that was counted above is put back first.
        self.uses[first] += 1;
        for read in self.terms[id].reads() {
            self.uses[read] -= 1;
        }
        self.steps.push(step);
        self.current = Some(id);
        Some(())
    }

    /// Brings a term into the tile.
    fn fetch(&mut self, id: Id) -> Option<()> {
        if self.current != Some(id) {
            self.save_if_needed()?;
            self.steps.push(match (self.locations[id], self.terms[id]) {
                (Some(source), _) => ChainOp::Load(source),
                (_, Expr::Read(view, DType::F16)) => ChainOp::LoadF16(view as u8),
                (_, Expr::Read(view, DType::BF16)) => ChainOp::LoadBf16(view as u8),
                (_, Expr::Read(view, DType::I16)) => ChainOp::LoadI16(view as u8),
                (_, Expr::Read(view, DType::I8)) => ChainOp::LoadI8(view as u8),
                (_, Expr::Read(view, _)) => ChainOp::LoadU8(view as u8),
                _ => return None,
            });
            self.current = Some(id);
        }
        Some(())
    }

    /// Gives a term a location outside the tile.
    fn source(&mut self, id: Id) -> Option<ChainOperand> {
        if self.locations[id].is_none() {
            self.fetch(id)?;
            self.save_if_needed()?;
        }
        self.locations[id]
    }

    fn save_if_needed(&mut self) -> Option<()> {
        if let Some(id) = self.current.filter(|&id| self.uses[id] > 0 && self.locations[id].is_none()) {
            let slot = self.slots.iter().position(|slot| slot.is_none_or(|other| self.uses[other] == 0))?;
            self.slots[slot] = Some(id);
            self.locations[id] = Some(ChainOperand::Slot(slot as u8));
            self.steps.push(ChainOp::Save(slot as u8));
        }
        Some(())
    }
}

fn unary(op: Unary, level: SimdLevel) -> Option<ChainOp> {
    Some(match op {
        Unary::I32ToF32 => ChainOp::I32ToF32,
        Unary::ToF16 => ChainOp::ToF16,
        Unary::ToBf16 => ChainOp::ToBf16,
        Unary::ToInteger(low, high) => ChainOp::ToInteger(low, high),
        Unary::Clamp(low, high) => ChainOp::Clamp(low, high),
        Unary::Requantize(steps) => ChainOp::Requantize(steps),
        Unary::LeakyRelu(slope) => ChainOp::LeakyRelu(slope),
        Unary::Function(UnaryOp::Neg) => ChainOp::Mul(ChainOperand::Number(-1.0)),
        Unary::Function(UnaryOp::Abs) => ChainOp::Abs,
        Unary::Function(UnaryOp::Round) => ChainOp::Round,
        Unary::Function(UnaryOp::Sqrt) => ChainOp::Sqrt,
        Unary::Function(_) | Unary::Silu => ChainOp::Call(functions::function(op, level)?),
    })
}

/// The step with the first operand in the tile.
fn binary(op: Binary, other: ChainOperand) -> Option<ChainOp> {
    Some(match op {
        Binary::Function(BinaryOp::Sub) => ChainOp::Sub(other),
        Binary::Function(BinaryOp::Div) => ChainOp::Div(other),
        Binary::Function(BinaryOp::Less) => ChainOp::Less(other),
        Binary::Function(BinaryOp::LessOrEqual) => ChainOp::LessOrEqual(other),
        Binary::SubI32 => ChainOp::SubI32(other),
        Binary::Quantize(low, high) => ChainOp::Quantize(other, low, high),
        commutative => reversed(commutative)?(other),
    })
}

/// The step with the second operand in the tile, if there is one.
fn reversed(op: Binary) -> Option<fn(ChainOperand) -> ChainOp> {
    Some(match op {
        Binary::Function(BinaryOp::Add) => ChainOp::Add,
        Binary::Function(BinaryOp::Sub) => ChainOp::SubFrom,
        Binary::Function(BinaryOp::Mul) => ChainOp::Mul,
        Binary::Function(BinaryOp::Div) => ChainOp::DivInto,
        Binary::Function(BinaryOp::Min) => ChainOp::Min,
        Binary::Function(BinaryOp::Max) => ChainOp::Max,
        Binary::AddI32 => ChainOp::AddI32,
        _ => return None,
    })
}
