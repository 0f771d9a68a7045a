//! Scalar programs: the body of a map, and so of every fused prologue and epilogue.

use std::fmt;

use crate::{BinaryOp, DType, Scalar, Size, UnaryOp};

/// A virtual register: the result of one instruction of a [`Program`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Reg(usize);

impl Reg {
    /// The instruction's position.
    pub fn index(self) -> usize {
        self.0
    }
}

/// One instruction of a [`Program`]. Its operands are of the type of its result, unless it says otherwise.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Instr {
    /// The element of this input.
    Operand(usize),
    /// In an epilogue, the element that the kernel's own operation has produced.
    Produced,
    /// A value that the instruction's type holds exactly.
    Const(Scalar),
    /// The element's index along this axis, as `I64`.
    Index(usize),
    /// The value of a size, as `I64`.
    Size(Size),
    /// A value of any type, converted as by [`Scalar::cast`].
    Cast(Reg),
    /// A function of one value.
    Unary(UnaryOp, Reg),
    /// A function of two values of one type.
    Binary(BinaryOp, Reg, Reg),
    /// The second value where the first, a `Bool`, is true, and else the third.
    Select(Reg, Reg, Reg),
    /// In a formula, an element of one of its tables.
    Load {
        /// The table's position among them.
        table: usize,
        /// An `I64`. One that is out of range is clamped.
        index: Reg,
    },
    /// In a formula, the `I64` counter of the sum around it that has this level.
    Counter(usize),
    /// In a formula, the sum of a term over the values of a counter, in order.
    Sum {
        /// The term depends on no counter of a higher level.
        level: usize,
        /// The counter runs from 0 to one less than this.
        count: Size,
        /// Neither `Bool` nor of half precision.
        term: Reg,
    },
}

impl Instr {
    /// The registers that it reads.
    pub fn reads(&self) -> impl Iterator<Item = Reg> + use<> {
        let regs = match *self {
            Self::Cast(a) | Self::Unary(_, a) => [Some(a), None, None],
            Self::Load { index: a, .. } | Self::Sum { term: a, .. } => [Some(a), None, None],
            Self::Binary(_, a, b) => [Some(a), Some(b), None],
            Self::Select(a, b, c) => [Some(a), Some(b), Some(c)],
            _ => [None; 3],
        };
        regs.into_iter().flatten()
    }

    /// The same instruction in another program, where `regs` gives the register for each of this one's.
    pub fn renamed(&self, regs: &[Reg]) -> Self {
        match *self {
            Self::Cast(a) => Self::Cast(regs[a.0]),
            Self::Unary(op, a) => Self::Unary(op, regs[a.0]),
            Self::Binary(op, a, b) => Self::Binary(op, regs[a.0], regs[b.0]),
            Self::Select(a, b, c) => Self::Select(regs[a.0], regs[b.0], regs[c.0]),
            Self::Load { table, index } => Self::Load { table, index: regs[index.0] },
            Self::Sum { level, ref count, term } => Self::Sum { level, count: count.clone(), term: regs[term.0] },
            _ => self.clone(),
        }
    }
}

/// A scalar program in single-assignment form, run once for each element of a shape.
///
/// A backend may keep `F16` and `BF16` values in `F32` between instructions, but a `Cast` always takes effect.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Program {
    instrs: Vec<(Instr, DType)>,
    outputs: Vec<Reg>,
}

impl Program {
    /// The program whose only output is the result of `instr`, which reads no register.
    pub fn single(instr: Instr, dtype: DType) -> Self {
        Self { instrs: vec![(instr, dtype)], outputs: vec![Reg(0)] }
    }

    /// Appends an instruction whose result has the type `dtype`. If the program already has it, returns that register.
    pub fn push(&mut self, instr: Instr, dtype: DType) -> Reg {
        let step = (instr, dtype);
        Reg(self.instrs.iter().position(|known| *known == step).unwrap_or_else(|| {
            self.instrs.push(step);
            self.instrs.len() - 1
        }))
    }

    /// Appends the instructions of `other`, with its operand `i` replaced by `operands[i]`, and returns the registers
    /// of its outputs. This is how element-wise operations are fused.
    pub fn inline(&mut self, other: &Program, operands: &[Reg]) -> Vec<Reg> {
        self.inline_with_tables(other, operands, &[])
    }

    /// Like [`inline`](Self::inline), where table `i` of `other` is table number `tables[i]` here.
    pub fn inline_with_tables(&mut self, other: &Program, operands: &[Reg], tables: &[usize]) -> Vec<Reg> {
        let mut regs = Vec::with_capacity(other.instrs.len());
        for (instr, dtype) in other.instrs() {
            regs.push(match instr {
                Instr::Operand(i) => operands[*i],
                Instr::Load { table, index } => {
                    self.push(Instr::Load { table: tables[*table], index: regs[index.0] }, dtype)
                }
                _ => self.push(instr.renamed(&regs), dtype),
            });
        }
        other.outputs.iter().map(|output| regs[output.0]).collect()
    }

    /// The instructions that `result` needs, and which of the old operands and tables are the new program's.
    pub(crate) fn pruned(&self, result: Reg) -> (Self, Vec<usize>, Vec<usize>) {
        let mut needed = vec![false; self.instrs.len()];
        needed[result.0] = true;
        for (position, (instr, _)) in self.instrs.iter().enumerate().rev() {
            for read in instr.reads() {
                needed[read.0] |= needed[position];
            }
        }
        let mut new = Self::default();
        let mut regs = Vec::new();
        let mut operands = Vec::new();
        let mut tables = Vec::new();
        let renumbered = |list: &mut Vec<usize>, old: usize| {
            list.iter().position(|&known| known == old).unwrap_or_else(|| {
                list.push(old);
                list.len() - 1
            })
        };
        for ((instr, dtype), needed) in self.instrs().zip(needed) {
            regs.push(match instr.renamed(&regs) {
                _ if !needed => Reg(0),
                Instr::Operand(old) => new.push(Instr::Operand(renumbered(&mut operands, old)), dtype),
                Instr::Load { table, index } => {
                    new.push(Instr::Load { table: renumbered(&mut tables, table), index }, dtype)
                }
                instr => new.push(instr, dtype),
            });
        }
        new.push_output(regs[result.0]);
        (new, operands, tables)
    }

    pub(crate) fn replace(&mut self, reg: Reg, instr: Instr) {
        self.instrs[reg.0].0 = instr;
    }

    /// The register of each instruction so far.
    pub fn regs(&self) -> impl DoubleEndedIterator<Item = Reg> + use<> {
        (0..self.instrs.len()).map(Reg)
    }

    /// Makes `reg` the next output.
    pub fn push_output(&mut self, reg: Reg) {
        self.outputs.push(reg);
    }

    /// The instructions in order, each with the type of its result.
    pub fn instrs(&self) -> impl DoubleEndedIterator<Item = (&Instr, DType)> + ExactSizeIterator {
        self.instrs.iter().map(|(instr, dtype)| (instr, *dtype))
    }

    /// The instruction that sets `reg`.
    pub fn instr(&self, reg: Reg) -> &Instr {
        &self.instrs[reg.0].0
    }

    /// The type of `reg`.
    pub fn dtype(&self, reg: Reg) -> DType {
        self.instrs[reg.0].1
    }

    /// The registers that are stored, in order.
    pub fn outputs(&self) -> &[Reg] {
        &self.outputs
    }

    /// The program with `F32` for each half-precision value, its operands' too. A cast to such a type still rounds.
    pub fn in_single_precision(&self) -> Self {
        let mut wide = Self::default();
        let mut regs = Vec::new();
        for (instr, dtype) in self.instrs() {
            let single = if dtype.is_half() { DType::F32 } else { dtype };
            regs.push(match instr.renamed(&regs) {
                Instr::Cast(a) if wide.dtype(a) == dtype => a,
                cast @ Instr::Cast(_) if dtype.is_half() => {
                    let rounded = wide.push(cast, dtype);
                    wide.push(Instr::Cast(rounded), single)
                }
                instr => wide.push(instr, single),
            });
        }
        Self { outputs: self.outputs.iter().map(|output| regs[output.0]).collect(), ..wide }
    }

    pub(crate) fn sizes_mut(&mut self) -> impl Iterator<Item = &mut Size> {
        self.instrs.iter_mut().filter_map(|(instr, _)| match instr {
            Instr::Size(size) | Instr::Sum { count: size, .. } => Some(size),
            _ => None,
        })
    }
}

/// For example `r2 = Add($0, 1.0); r4 = Max(r2, 0.0) -> r4`.
impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = |reg: Reg| match self.instr(reg) {
            Instr::Operand(i) => format!("${i}"),
            Instr::Produced => "$".into(),
            Instr::Const(value) => value.to_string(),
            Instr::Index(axis) => format!("index({axis})"),
            Instr::Size(size) => format!("size({size})"),
            Instr::Counter(level) => format!("i{level}"),
            _ => format!("r{}", reg.0),
        };
        let list = |regs: &mut dyn Iterator<Item = Reg>| regs.map(name).collect::<Vec<_>>().join(", ");
        let steps = self.instrs().enumerate().filter_map(|(i, (instr, dtype))| {
            let function = match instr {
                Instr::Cast(_) => dtype.to_string(),
                Instr::Unary(op, _) => format!("{op:?}"),
                Instr::Binary(op, ..) => format!("{op:?}"),
                Instr::Select(..) => "Select".into(),
                Instr::Load { table, .. } => format!("table{table}"),
                Instr::Sum { level, count, .. } => format!("Sum[i{level} < {count}]"),
                _ => return None,
            };
            Some(format!("r{i} = {function}({})", list(&mut instr.reads())))
        });
        write!(f, "{} -> {}", steps.collect::<Vec<_>>().join("; "), list(&mut self.outputs.iter().copied()))
    }
}
