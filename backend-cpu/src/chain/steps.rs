//! Orders a formula's terms as steps on one tile of registers, and saves the values that are needed again.

use ferrule_runtime::graph::{BinaryOp, DType, UnaryOp};

use super::formula::{Binary, Formula, Id, Steps, Term, Unary};
use super::machine::{self, SLOTS, Tile};
use crate::SimdLevel;
use crate::simd::Entry;

/// A value that is not in the tile.
#[derive(Clone, Copy)]
pub(super) enum Source {
    Number(f32),
    /// A view whose elements are words.
    View(u8),
    Slot(u8),
}

/// What is done to the tile `x`. It is flat, so that a step is found with one jump.
#[derive(Clone, Copy)]
#[repr(u8)]
pub(super) enum Step {
    Load(Source),
    LoadU8(u8),
    LoadI8(u8),
    LoadI16(u8),
    LoadF16(u8),
    Save(u8),
    Store(u8),
    StoreBytes(u8),
    StoreI16(u8),
    StoreF16(u8),
    Add(Source),
    Sub(Source),
    /// `source − x`.
    SubFrom(Source),
    Mul(Source),
    Div(Source),
    /// `source / x`.
    DivInto(Source),
    Min(Source),
    Max(Source),
    Less(Source),
    AtMost(Source),
    AddWords(Source),
    SubWords(Source),
    Quantize(Source, f32, f32),
    Requantize(Steps),
    /// The first where `x` is not 0.
    Select(Source, Source),
    WordToFloat,
    ToHalf,
    ToInteger(f32, f32),
    Clamp(f32, f32),
    Leaky(f32),
    Abs,
    Round,
    Sqrt,
    /// Calls a long function, whose registers are then not in the way of the other steps'.
    Call(Entry<Tile>),
}

struct Writer<'a> {
    terms: &'a [Term],
    level: SimdLevel,
    steps: Vec<Step>,
    /// The term that the tile holds.
    held: Option<Id>,
    /// Where else each term is.
    homes: Vec<Option<Source>>,
    /// How often each term has yet to be read.
    uses: Vec<usize>,
    /// The term in each slot.
    slots: [Option<Id>; SLOTS],
}

/// `None` if too many values live at once.
pub(super) fn of(formula: &Formula, level: SimdLevel) -> Option<Vec<Step>> {
    let terms = &formula.terms[..];
    let mut uses = vec![0; terms.len()];
    formula.outputs.iter().for_each(|&(id, _)| uses[id] += 1);
    for (id, term) in terms.iter().enumerate().rev() {
        if uses[id] > 0 {
            term.reads().for_each(|read| uses[read] += 1);
        }
    }
    let home = |term: &Term| match *term {
        Term::Number(number) => Some(Source::Number(number)),
        Term::Read(view, DType::F32 | DType::I32) => Some(Source::View(view as u8)),
        _ => None,
    };
    if !terms.iter().all(|term| !matches!(term, Term::Read(256.., _))) {
        return None;
    }
    let homes = terms.iter().map(home).collect();
    let mut writer = Writer { terms, level, steps: Vec::new(), held: None, homes, uses, slots: [None; SLOTS] };
    for id in 0..terms.len() {
        if writer.uses[id] > 0 {
            writer.compute(id)?;
        }
    }
    // The stores come last, since an output may take the place of an operand. What the tile holds goes first.
    let mut outputs: Vec<_> = (0..=u8::MAX).zip(&formula.outputs).collect();
    outputs.sort_by_key(|(_, (id, _))| writer.held != Some(*id));
    for (view, &(id, dtype)) in outputs {
        writer.fetch(id)?;
        writer.uses[id] -= 1;
        writer.steps.push(match dtype {
            DType::F32 | DType::I32 => Step::Store(view),
            DType::F16 => Step::StoreF16(view),
            DType::I16 => Step::StoreI16(view),
            _ => Step::StoreBytes(view),
        });
    }
    Some(writer.steps)
}

impl Writer<'_> {
    fn compute(&mut self, id: Id) -> Option<()> {
        let (first, step) = match self.terms[id] {
            Term::Number(_) | Term::Read(..) => return Some(()),
            Term::Unary(op, a) => (a, unary(op, self.level)?),
            Term::Binary(op, a, b) => match reversed(op) {
                Some(step) if self.held == Some(b) || self.homes[b].is_none() => (b, step(self.source(a)?)),
                _ => (a, binary(op, self.source(b)?)?),
            },
            Term::Select(test, a, b) => (test, Step::Select(self.source(a)?, self.source(b)?)),
        };
        self.fetch(first)?;
        self.uses[first] -= 1;
        self.save_if_needed()?;
        self.terms[id].reads().for_each(|read| self.uses[read] -= usize::from(read != first));
        let repeats = self.terms[id].reads().filter(|&read| read == first).count();
        self.uses[first] -= repeats - 1;
        self.steps.push(step);
        self.held = Some(id);
        Some(())
    }

    /// Brings a term into the tile.
    fn fetch(&mut self, id: Id) -> Option<()> {
        if self.held != Some(id) {
            self.save_if_needed()?;
            self.steps.push(match (self.homes[id], self.terms[id]) {
                (Some(source), _) => Step::Load(source),
                (_, Term::Read(view, DType::F16)) => Step::LoadF16(view as u8),
                (_, Term::Read(view, DType::I16)) => Step::LoadI16(view as u8),
                (_, Term::Read(view, DType::I8)) => Step::LoadI8(view as u8),
                (_, Term::Read(view, _)) => Step::LoadU8(view as u8),
                _ => return None,
            });
            self.held = Some(id);
        }
        Some(())
    }

    /// Gives a term a place outside the tile.
    fn source(&mut self, id: Id) -> Option<Source> {
        if self.homes[id].is_none() {
            self.fetch(id)?;
            self.save_if_needed()?;
        }
        self.homes[id]
    }

    fn save_if_needed(&mut self) -> Option<()> {
        if let Some(id) = self.held.filter(|&id| self.uses[id] > 0 && self.homes[id].is_none()) {
            let slot = self.slots.iter().position(|slot| slot.is_none_or(|other| self.uses[other] == 0))?;
            (self.slots[slot], self.homes[id]) = (Some(id), Some(Source::Slot(slot as u8)));
            self.steps.push(Step::Save(slot as u8));
        }
        Some(())
    }
}

fn unary(op: Unary, level: SimdLevel) -> Option<Step> {
    Some(match op {
        Unary::WordToFloat => Step::WordToFloat,
        Unary::ToHalf => Step::ToHalf,
        Unary::ToInteger(low, high) => Step::ToInteger(low, high),
        Unary::Clamp(low, high) => Step::Clamp(low, high),
        Unary::Requantize(steps) => Step::Requantize(steps),
        Unary::Leaky(slope) => Step::Leaky(slope),
        Unary::Function(UnaryOp::Neg) => Step::Mul(Source::Number(-1.0)),
        Unary::Function(UnaryOp::Abs) => Step::Abs,
        Unary::Function(UnaryOp::Round) => Step::Round,
        Unary::Function(UnaryOp::Sqrt) => Step::Sqrt,
        Unary::Function(op) => Step::Call(machine::function(op, level)?),
    })
}

/// The step with the first operand in the tile.
fn binary(op: Binary, other: Source) -> Option<Step> {
    Some(match op {
        Binary::Function(BinaryOp::Sub) => Step::Sub(other),
        Binary::Function(BinaryOp::Div) => Step::Div(other),
        Binary::Function(BinaryOp::Less) => Step::Less(other),
        Binary::Function(BinaryOp::LessOrEqual) => Step::AtMost(other),
        Binary::SubWords => Step::SubWords(other),
        Binary::Quantize(low, high) => Step::Quantize(other, low, high),
        commutative => reversed(commutative)?(other),
    })
}

/// The step with the second operand in the tile, if there is one.
fn reversed(op: Binary) -> Option<fn(Source) -> Step> {
    Some(match op {
        Binary::Function(BinaryOp::Add) => Step::Add,
        Binary::Function(BinaryOp::Sub) => Step::SubFrom,
        Binary::Function(BinaryOp::Mul) => Step::Mul,
        Binary::Function(BinaryOp::Div) => Step::DivInto,
        Binary::Function(BinaryOp::Min) => Step::Min,
        Binary::Function(BinaryOp::Max) => Step::Max,
        Binary::AddWords => Step::AddWords,
        _ => return None,
    })
}
