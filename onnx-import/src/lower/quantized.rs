//! A tensor that is dequantised only if something other than an integer product reads it.

use std::cell::OnceCell;

use ferrule_graph::tensor_core::{HostBuffer, Layout};
use ferrule_graph::{DType, Result, Size, Tensor, Var};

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

    /// Whether the codes are integers of at most a byte, with one scale along each of `axes`, counted from the end.
    pub(crate) fn suits_product(&self, axes: impl IntoIterator<Item = i64>) -> bool {
        let (dtype, mut sizes) = (self.codes.dtype(), axes.into_iter().filter_map(|axis| self.scale.size(axis).ok()));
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
    let is_stored = |bytes: Var<'_>| bytes.is_constant() && matches!(bytes.dtype(), DType::I8 | DType::U8);
    if dtype == DType::I16 && is_stored(codes) && zero.is_none_or(is_stored) {
        return centered_weights(codes, zero);
    }
    let is_zero =
        |zero: &Var<'_>| zero.is_constant() && zero.fix_value().is_ok_and(|z| z.bytes().iter().all(|&b| b == 0));
    let codes = codes.cast(dtype)?;
    zero.filter(|zero| !is_zero(zero)).map_or(Ok(codes), |zero| codes - zero.cast(dtype))
}

/// What the builder would fold, done as plain loops: a model has tens of millions of these.
fn centered_weights<'g>(codes: Var<'g>, zero: Option<Var<'g>>) -> Result<Var<'g>> {
    let stored = codes.fix_value()?;
    let zero = zero.map(|zero| zero.broadcast_to(codes.shape()).and_then(|_| zero.fix_value())).transpose()?;
    let zero = zero.unwrap_or(Tensor::scalar(0u8));
    // With its top bit flipped, a signed byte is an unsigned one that is 128 greater.
    let flip = if stored.dtype().is_signed() { 128 } else { 0 };
    let zeros: Vec<i16> = zero.scalars().map(|zero| zero.to_i64() as i16 + i16::from(flip)).collect();
    let set = |((to, &code), &zero): ((&mut [u8; 2], &u8), &i16)| *to = (i16::from(code ^ flip) - zero).to_ne_bytes();

    let mut values = HostBuffer::zeroed(Tensor::bytes_needed(DType::I16, stored.shape())?)?;
    let pairs = values.as_chunks_mut::<2>().0.iter_mut().zip(stored.bytes());
    if zeros.iter().all(|&zero| zero == zeros[0]) {
        let same = zeros.first().copied().unwrap_or_default();
        pairs.for_each(|pair| set((pair, &same)));
    } else {
        let spread = Layout::dense(zero.shape()).broadcast(stored.shape());
        pairs.zip(spread.positions().map(|position| &zeros[position])).for_each(set);
    }
    stored.evict();
    Ok(codes.builder().constant(Tensor::from_buffer(DType::I16, stored.shape(), values)?))
}
