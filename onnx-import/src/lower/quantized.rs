//! The lazy result of DequantizeLinear. It is dequantised only if something other than a matmul or a convolution reads
//! it, so QDQ models run on int8 kernels.

use std::cell::OnceCell;

use ferrule_graph::{BinaryOp, DType, Instr, Op, Program, Result, Size, Var};

/// `(codes − zero) · scale`, as `dtype`. The parameters broadcast against the codes.
#[derive(Clone)]
pub(crate) struct Quantized<'g> {
    pub(crate) codes: Var<'g>,
    pub(crate) scale: Var<'g>,
    pub(crate) dtype: DType,
    zero: Option<Var<'g>>,
    real: OnceCell<Var<'g>>,
}

impl<'g> Quantized<'g> {
    pub(crate) fn new(codes: Var<'g>, zero: Option<Var<'g>>, scale: Var<'g>, dtype: DType) -> Self {
        Self { codes, scale, dtype, zero, real: OnceCell::new() }
    }

    /// The codes minus their zero point, as `dtype`.
    pub(crate) fn centered(&self, dtype: DType) -> Result<Var<'g>> {
        centered(self.codes, self.zero, dtype)
    }

    pub(crate) fn real(&self) -> Result<Var<'g>> {
        if let Some(real) = self.real.get() {
            return Ok(*real);
        }
        let exact = if self.codes.dtype() == DType::I32 { DType::I32 } else { self.scale.dtype() };
        let real = (self.centered(exact)?.cast(self.scale.dtype())? * self.scale)?.cast(self.dtype)?;
        Ok(*self.real.get_or_init(|| real))
    }

    /// Whether the codes are integers of at most 8 bits, with one scale along each of `axes`, counted from the end.
    pub(crate) fn suits_int8_matmul(&self, axes: impl IntoIterator<Item = i64>) -> bool {
        let dtype = self.codes.dtype();
        let mut sizes = axes.into_iter().filter_map(|axis| self.scale.size(axis).ok());
        dtype.is_integer() && dtype.bits() <= 8 && self.codes.rank() >= 2 && sizes.all(|size| size == 1)
    }

    /// Whether the parameters suit any arrangement of the codes.
    pub(crate) fn is_uniform(&self) -> bool {
        self.zero.iter().chain([&self.scale]).all(|parameter| parameter.rank() == 0)
    }

    pub(crate) fn with_codes(&self, codes: Var<'g>) -> Self {
        Self::new(codes, self.zero, self.scale, self.dtype)
    }

    pub(crate) fn permute(&self, order: &[usize]) -> Result<Self> {
        let permute = |x: Var<'g>| match x.rank() {
            0 => Ok(x),
            rank => {
                x.reshape([&vec![Size::ONE; order.len().saturating_sub(rank)][..], &x.shape()].concat())?.permute(order)
            }
        };
        Ok(Self::new(self.codes.permute(order)?, self.zero.map(permute).transpose()?, permute(self.scale)?, self.dtype))
    }
}

/// `codes` minus their zero point, as `dtype`.
pub(crate) fn centered<'g>(codes: Var<'g>, zero: Option<Var<'g>>, dtype: DType) -> Result<Var<'g>> {
    let is_int8_weight = |codes: Var<'_>| codes.is_constant() && matches!(codes.dtype(), DType::I8 | DType::U8);
    if dtype == DType::I16 && is_int8_weight(codes) && zero.is_none_or(is_int8_weight) {
        return centered_weights(codes, zero);
    }
    let is_zero =
        |zero: &Var<'_>| zero.is_constant() && zero.fix_value().is_ok_and(|z| z.bytes().iter().all(|&b| b == 0));
    let codes = codes.cast(dtype)?;
    match zero {
        Some(zero) if !is_zero(&zero) => codes - zero.cast(dtype),
        _ => Ok(codes),
    }
}

/// A single map from the int8 weights, which stays in the graph until a backend packs it.
fn centered_weights<'g>(codes: Var<'g>, zero: Option<Var<'g>>) -> Result<Var<'g>> {
    let g = codes.builder();
    let mut program = Program::default();
    let inputs = [codes, zero.map_or_else(|| g.scalar(codes.dtype(), 0), Ok)?];
    let mut widened = |i: usize| {
        let int8 = program.push(Instr::Operand(i), inputs[i].dtype());
        program.push(Instr::Cast(int8), DType::I16)
    };
    let wide = widened(0);
    let zero = widened(1);
    let difference = program.push(Instr::Binary(BinaryOp::Sub, wide, zero), DType::I16);
    program.push_output(difference);
    g.node(Op::Map(program), &inputs, DType::I16, codes.shape())
}
