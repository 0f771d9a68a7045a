//! The host tensor.

use std::borrow::Cow;
use std::collections::HashSet;
use std::fmt;
use std::hash::{Hash, Hasher};

use bytes::Bytes;
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use crate::limits::{self, Charge};
use crate::{DType, Element, Error, HostBuffer, Layout, MappedFile, Result, Scalar, Shape};

const _: () = assert!(cfg!(target_endian = "little"), "tensors share their bytes with little-endian files");

/// An immutable, dense, row-major array in host memory. Clones share the data.
///
/// Tensors are equal when their types, shapes and bits are.
#[derive(Clone)]
pub struct Tensor {
    dtype: DType,
    shape: Shape,
    bytes: Bytes,
    backing: Backing,
}

/// Where a tensor's memory comes from.
#[derive(Clone)]
enum Backing {
    Heap { _charge: Charge },
    File(MappedFile),
}

impl Default for Backing {
    fn default() -> Self {
        Self::Heap { _charge: Charge::default() }
    }
}

/// The number of elements between two checks of the thread's [interrupts](limits::Interrupt).
const INTERRUPT_INTERVAL: usize = 4096;

/// Selects the instance of a const-generic function for a type's element width.
macro_rules! by_width {
    ($dtype:expr, $function:ident) => {
        [$function::<1>, $function::<2>, $function::<4>, $function::<8>][$dtype.bytes().ilog2() as usize]
    };
}

/// Lets [`Bytes`] own a typed vector.
struct Values<T>(Vec<T>);

impl<T: Element> AsRef<[u8]> for Values<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

impl Tensor {
    /// A tensor that takes over `values`.
    ///
    /// ```
    /// # use ferrule_tensor_core::*;
    /// let matrix = Tensor::new([2, 3], vec![1, 2, 3, 4, 5, 6])?;
    /// assert_eq!(matrix.dtype(), DType::I32);
    /// assert_eq!(*matrix.shape(), [2, 3]);
    /// assert!(Tensor::new([2, 3], vec![1, 2]).is_err());
    /// # Ok::<(), Error>(())
    /// ```
    pub fn new<T: Element>(shape: impl Into<Shape>, values: Vec<T>) -> Result<Self> {
        Self::from_bytes(T::DTYPE, shape, Bytes::from_owner(Values(values)))
    }

    /// A tensor with one axis.
    pub fn vector<T: Element>(values: Vec<T>) -> Self {
        Self {
            dtype: T::DTYPE,
            shape: [values.len()].into(),
            bytes: Bytes::from_owner(Values(values)),
            backing: Backing::default(),
        }
    }

    /// A tensor with no axes.
    pub fn scalar<T: Element>(value: T) -> Self {
        Self { shape: Shape::scalar(), ..Self::vector(vec![value]) }
    }

    /// A tensor of zeros.
    ///
    /// ```
    /// # use ferrule_tensor_core::*;
    /// assert_eq!(Tensor::zeros(DType::F32, [2])?.to_vec::<f32>()?, [0.0, 0.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn zeros(dtype: DType, shape: impl Into<Shape>) -> Result<Self> {
        Self::build(dtype, shape.into(), |_| ())
    }

    /// A tensor whose element number `i`, in row-major order, is `element(i)` cast to `dtype`.
    ///
    /// ```
    /// # use ferrule_tensor_core::*;
    /// let squares = Tensor::from_fn(DType::U8, [2, 2], |i| (i * i) as i64)?;
    /// assert_eq!(squares.to_vec::<u8>()?, [0, 1, 4, 9]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn from_fn<S: Into<Scalar>>(
        dtype: DType,
        shape: impl Into<Shape>,
        mut element: impl FnMut(usize) -> S,
    ) -> Result<Self> {
        let unpacked = if dtype.is_storage() { DType::U8 } else { dtype };
        let shape = shape.into();
        let mut bytes = HostBuffer::zeroed(Self::bytes_needed(unpacked, &shape)?)?;
        for (i, slot) in bytes.chunks_exact_mut(dtype.bytes()).enumerate() {
            if (i + 1).is_multiple_of(INTERRUPT_INTERVAL) {
                limits::check()?;
            }
            element(i).into().store(dtype, slot);
        }
        Self::from_codes(dtype, &Self::from_buffer(unpacked, shape, bytes)?)
    }

    /// The inverse of [`codes`](Self::codes). Bits above the width of `dtype` are ignored.
    pub fn from_codes(dtype: DType, codes: &Tensor) -> Result<Self> {
        if !dtype.is_storage() {
            return Ok(codes.clone());
        }
        let bits = dtype.bits();
        let values = codes.values::<u8>()?;
        Self::build(dtype, codes.shape.clone(), |bytes| {
            for (byte, codes) in bytes.iter_mut().zip(values.chunks(8 / bits)) {
                *byte = codes.iter().enumerate().map(|(i, code)| code << (8 - bits) >> (8 - bits) << (i * bits)).sum();
            }
        })
    }

    /// For a [storage type](DType::STORAGE), each element's bits as a `U8`. Any other tensor is returned as it is.
    ///
    /// ```
    /// # use ferrule_tensor_core::*;
    /// let int4 = Tensor::vector(vec![1, -1]).cast(DType::I4)?;
    /// assert_eq!(int4.bytes(), [0xf1]);
    /// assert_eq!(int4.codes()?.to_vec::<u8>()?, [0x1, 0xf]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn codes(&self) -> Result<Self> {
        if !self.dtype.is_storage() {
            return Ok(self.clone());
        }
        Self::build(DType::U8, self.shape.clone(), |codes| {
            for (i, code) in codes.iter_mut().enumerate() {
                *code = self.code(i);
            }
        })
    }

    fn code(&self, index: usize) -> u8 {
        let bits = self.dtype.bits();
        let first = index * bits;
        self.bytes[first / 8] << (8 - bits - first % 8) >> (8 - bits)
    }

    /// A tensor over little-endian `bytes`, which need not be aligned. Any byte but zero is a true `Bool`.
    ///
    /// ```
    /// # use ferrule_tensor_core::*;
    /// let tensor = Tensor::from_bytes(DType::U16, [2], vec![1u8, 0, 0, 1])?;
    /// assert_eq!(tensor.to_vec::<u16>()?, [1, 256]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn from_bytes(dtype: DType, shape: impl Into<Shape>, bytes: impl Into<Bytes>) -> Result<Self> {
        let shape: Shape = shape.into();
        let bytes: Bytes = bytes.into();
        let needed = Self::bytes_needed(dtype, &shape)?;
        if needed != bytes.len() {
            return Err(Error::Length { dtype, shape, needed, given: bytes.len() });
        }
        if dtype == DType::Bool && bytes.iter().any(|&byte| byte > 1) {
            return Self::build(dtype, shape, |bools| {
                for (to, &from) in bools.iter_mut().zip(&bytes) {
                    *to = from.min(1);
                }
            });
        }
        Ok(Self { dtype, shape, bytes, backing: Backing::default() })
    }

    /// A tensor that takes over `buffer`.
    pub fn from_buffer(dtype: DType, shape: impl Into<Shape>, mut buffer: HostBuffer) -> Result<Self> {
        let backing = Backing::Heap { _charge: std::mem::take(&mut buffer.charge) };
        Ok(Self { backing, ..Self::from_bytes(dtype, shape, buffer)? })
    }

    /// The bytes that a tensor of this type and shape takes.
    ///
    /// It is an error if they overflow, even where another axis is empty: strides must be computable.
    pub fn bytes_needed(dtype: DType, shape: &Shape) -> Result<usize> {
        let extent = shape.iter().fold(1usize, |product, &size| product.saturating_mul(size.max(1)));
        (dtype.bytes_for(extent).and(dtype.bytes_for(shape.elements())))
            .ok_or_else(|| Error::TooLarge { dtype, shape: shape.clone() })
    }

    fn build(dtype: DType, shape: Shape, fill: impl FnOnce(&mut [u8])) -> Result<Self> {
        let mut buffer = HostBuffer::zeroed(Self::bytes_needed(dtype, &shape)?)?;
        fill(&mut buffer);
        Self::from_buffer(dtype, shape, buffer)
    }

    pub(crate) fn mapped_from(self, file: MappedFile) -> Self {
        Self { backing: Backing::File(file), ..self }
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each axis.
    pub fn shape(&self) -> &Shape {
        &self.shape
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.shape.elements()
    }

    /// Whether an axis has size 0.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The elements' bytes. Those of a mapped file may not be aligned.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Like [`bytes`](Self::bytes). If they came from a [`HostBuffer`] and nothing else shares them,
    /// [`Bytes::try_into_mut`] makes them writable without a copy. They no longer count against a budget.
    pub fn into_bytes(self) -> Bytes {
        self.bytes
    }

    /// The elements in row-major order, borrowed unless they are misaligned.
    ///
    /// ```
    /// # use ferrule_tensor_core::*;
    /// let tensor = Tensor::vector(vec![1.0f32, 2.0]);
    /// assert_eq!(tensor.values::<f32>()?.iter().sum::<f32>(), 3.0);
    /// assert!(tensor.values::<i32>().is_err());
    /// # Ok::<(), Error>(())
    /// ```
    pub fn values<T: Element>(&self) -> Result<Cow<'_, [T]>> {
        if T::DTYPE != self.dtype {
            return Err(Error::Type { wanted: T::DTYPE, actual: self.dtype });
        }
        match T::view(&self.bytes) {
            Some(values) => Ok(Cow::Borrowed(values)),
            None => self.copied().map(Cow::Owned),
        }
    }

    /// A copy of the elements in row-major order.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        match self.values()? {
            Cow::Borrowed(_) => self.copied(),
            Cow::Owned(values) => Ok(values),
        }
    }

    fn copied<T: Element>(&self) -> Result<Vec<T>> {
        let (mut values, _no_longer_ours) = limits::reserve(self.len())?;
        values.extend(self.bytes.chunks_exact(size_of::<T>()).map(T::read));
        Ok(values)
    }

    /// Element number `index` in row-major order, whatever the type.
    ///
    /// # Panics
    /// If the tensor has no such element.
    ///
    /// ```
    /// # use ferrule_tensor_core::*;
    /// let tensor = Tensor::new([2, 2], vec![1u8, 2, 3, 4])?;
    /// assert_eq!(tensor.at(2).to_f64(), 3.0);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn at(&self, index: usize) -> Scalar {
        if self.dtype.is_storage() {
            return Scalar::load(self.dtype, &[self.code(index)]);
        }
        let width = self.dtype.bytes();
        Scalar::load(self.dtype, &self.bytes[index * width..][..width])
    }

    /// The elements in row-major order, whatever the type.
    pub fn scalars(&self) -> impl ExactSizeIterator<Item = Scalar> + Clone + '_ {
        (0..self.len()).map(|index| self.at(index))
    }

    /// The same elements under another shape, without a copy.
    ///
    /// ```
    /// # use ferrule_tensor_core::*;
    /// let matrix = Tensor::vector(vec![1, 2, 3, 4]).reshape([2, 2])?;
    /// assert_eq!(*matrix.shape(), [2, 2]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn reshape(&self, shape: impl Into<Shape>) -> Result<Self> {
        let dtype = self.dtype;
        let shape = shape.into();
        if shape.elements() != self.len() {
            return Err(Error::Reshape { from: self.shape.clone(), to: shape });
        }
        Ok(Self { backing: self.backing.clone(), ..Self::from_bytes(dtype, shape, self.bytes.clone())? })
    }

    /// Each element converted as by [`Scalar::cast`].
    ///
    /// ```
    /// # use ferrule_tensor_core::*;
    /// let floats = Tensor::vector(vec![2.9f32, -1.0, 300.0]);
    /// assert_eq!(floats.cast(DType::U8)?.to_vec::<u8>()?, [2, 0, 255]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn cast(&self, dtype: DType) -> Result<Self> {
        match (self.dtype, dtype) {
            (from, to) if from == to => Ok(self.clone()),
            (DType::F16, DType::F32) if !self.is_empty() => {
                let values = self.values::<f16>()?;
                Self::build(dtype, self.shape.clone(), |out| values.convert_to_f32_slice(bytemuck::cast_slice_mut(out)))
            }
            (DType::BF16, DType::F32) => Self::build(dtype, self.shape.clone(), |out| {
                for (to, from) in out.as_chunks_mut::<4>().0.iter_mut().zip(self.bytes.as_chunks::<2>().0) {
                    *to = bf16::from_le_bytes(*from).to_f32().to_le_bytes();
                }
            }),
            (from, _) if from.bits() == 8 && !dtype.is_storage() && self.len() > 256 => {
                let table = Self::from_bytes(from, [256], (0..=u8::MAX).collect::<Vec<_>>())?.cast(dtype)?;
                Self::build(dtype, self.shape.clone(), |out| by_width!(dtype, look_up)(&table.bytes, &self.bytes, out))
            }
            _ => Self::from_fn(dtype, self.shape.clone(), |i| self.at(i)),
        }
    }

    /// The elements that `view` picks from this tensor's, as a dense tensor. A dense view shares the data.
    ///
    /// ```
    /// # use ferrule_tensor_core::*;
    /// let matrix = Tensor::new([2, 3], vec![1, 2, 3, 4, 5, 6])?;
    /// let last_column = Layout::dense(matrix.shape()).slice(1, 2, 1, 1);
    /// assert_eq!(matrix.select(&last_column)?.to_vec::<i32>()?, [3, 6]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn select(&self, view: &Layout) -> Result<Self> {
        if !view.is_valid() {
            return Err(Error::InvalidView { view: view.shape().clone() });
        }
        if self.dtype.bits() < 8 {
            return Self::from_codes(self.dtype, &self.codes()?.select(view)?);
        }
        let Some(span) = view.span().filter(|span| span.end <= self.len()) else {
            return Err(Error::OutOfBounds { view: view.shape().clone(), elements: self.len() });
        };
        let width = self.dtype.bytes();
        if view.is_dense() {
            let part =
                Self::from_bytes(self.dtype, view.shape(), self.bytes.slice(span.start * width..span.end * width));
            return Ok(Self { backing: self.backing.clone(), ..part? });
        }
        Self::build(self.dtype, view.shape().clone(), |out| by_width!(self.dtype, copy_strided)(&self.bytes, view, out))
    }

    /// Gives the pages of a [`MappedFile`]'s tensor back to the system, as a backend does once it has packed
    /// a weight. The tensor stays valid: reading it brings them back. Other tensors are left alone.
    pub fn evict(&self) {
        if let Backing::File(file) = &self.backing {
            file.evict(&self.bytes);
        }
    }

    /// The same tensor, independent of any file, for code that keeps it. Only a [`MappedFile`]'s tensor is copied.
    pub fn detached(&self) -> Result<Self> {
        match &self.backing {
            Backing::File(file) => Self::from_bytes(self.dtype, &self.shape, file.detach(&self.bytes)?),
            Backing::Heap { .. } => Ok(self.clone()),
        }
    }

    /// Fails if the tensor lies in a [`MappedFile`] that has changed, so that what was read of it may be wrong.
    pub fn check_unchanged(&self) -> Result<()> {
        match &self.backing {
            Backing::File(file) => file.check_unchanged(),
            Backing::Heap { .. } => Ok(()),
        }
    }

    /// Like [`check_unchanged`](Self::check_unchanged) for many tensors. It asks the file system once for each file.
    pub fn check_all_unchanged<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Result<()> {
        let mut checked = HashSet::new();
        for tensor in tensors {
            if let Backing::File(file) = &tensor.backing
                && checked.insert(file.id())
            {
                file.check_unchanged()?;
            }
        }
        Ok(())
    }

    /// Feeds `hasher` with what tells this tensor from all others of the process. For a [`MappedFile`]'s tensor that is
    /// its place in the file, so that it is not read. For any other it is all of its bytes.
    pub fn identify(&self, hasher: &mut impl Hasher) {
        let place = match &self.backing {
            Backing::File(file) => file.place_of(&self.bytes),
            Backing::Heap { .. } => None,
        };
        (self.dtype, &self.shape, &place).hash(hasher);
        if place.is_none() {
            hasher.write(&self.bytes);
        }
    }

    /// Passes all its bytes to `visit`, in order. Those of a [`MappedFile`] are evicted afterwards, and it is an error
    /// if the file has changed.
    pub fn scan_bytes(&self, mut visit: impl FnMut(&[u8])) -> Result<()> {
        match &self.backing {
            Backing::File(file) => return file.scan(&self.bytes, visit),
            Backing::Heap { .. } => visit(&self.bytes),
        }
        Ok(())
    }
}

fn look_up<const WIDTH: usize>(table: &[u8], indices: &[u8], to: &mut [u8]) {
    let table = table.as_chunks::<WIDTH>().0;
    for (slot, &index) in to.as_chunks_mut::<WIDTH>().0.iter_mut().zip(indices) {
        *slot = table[usize::from(index)];
    }
}

fn copy_strided<const WIDTH: usize>(from: &[u8], view: &Layout, to: &mut [u8]) {
    let mut view = [view.clone()];
    Layout::coalesce(&mut view);
    let [view] = view;
    let from = from.as_chunks::<WIDTH>().0;
    let to = to.as_chunks_mut::<WIDTH>().0;
    let (len, step) = view.axes().next_back().unwrap_or((1, 0));
    let rows = Layout::new(view.axes().take(view.shape().rank().saturating_sub(1)), view.offset());
    for (row, start) in to.chunks_exact_mut(len).zip(rows.positions()) {
        for (i, element) in row.iter_mut().enumerate() {
            *element = from[start.wrapping_add_signed(i as isize * step)];
        }
    }
}

impl PartialEq for Tensor {
    fn eq(&self, other: &Self) -> bool {
        self.dtype == other.dtype && self.shape == other.shape && self.bytes == other.bytes
    }
}

impl Eq for Tensor {}

/// Hashes only the first bytes, so that a large weight is not read for it.
impl Hash for Tensor {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.dtype, &self.shape, &self.bytes[..self.bytes.len().min(64)]).hash(state);
    }
}

/// The type, the shape and the first few elements.
impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const SHOWN: usize = 8;
        let first: Vec<String> = self.scalars().take(SHOWN).map(|value| value.to_string()).collect();
        let more = if self.len() > SHOWN { ", …" } else { "" };
        write!(f, "{} {} {{{}{more}}}", self.dtype, self.shape, first.join(", "))
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bad_sizes_are_errors() {
        let matrix = Tensor::zeros(DType::U8, [2, 3]).unwrap();
        let rows = Layout::dense(matrix.shape());
        let cases = [
            (Tensor::new([2, 2], vec![1.0f32; 3]), "needs 16 bytes, but 12"),
            (Tensor::zeros(DType::F32, [1 << 62, 4]), "overflows"),
            (Tensor::zeros(DType::F32, [0, 1 << 62, 4]), "overflows"),
            (Tensor::zeros(DType::U8, [1 << 60]), "out of memory"),
            (Tensor::vector(vec![1u8; 4]).select(&Layout::new([(3, 2)], 0)), "outside"),
            (matrix.select(&rows.slice(1, 2, 2, 1)), "beyond the ends"),
            (matrix.select(&rows.slice(1, 0, 2, -1).slice(0, 1, 1, 1)), "beyond the ends"),
            (matrix.select(&rows.slice(1, 4, 0, 1)), "beyond the ends"),
            (matrix.select(&rows.slice(2, 0, 1, 1).permute(&[1, 0])), "beyond the ends"),
            (matrix.select(&rows.broadcast(&[2, 2])), "does not fit"),
            (matrix.select(&rows.broadcast(&[3])), "does not fit"),
        ];
        for (result, message) in cases {
            let error = result.unwrap_err().to_string();
            assert!(error.contains(message), "{error}");
        }
    }

    #[test]
    fn only_the_last_owner_may_write_to_a_buffer() {
        let tensor = Tensor::zeros(DType::F32, [5]).unwrap();
        let start = tensor.bytes().as_ptr();
        assert!(tensor.clone().into_bytes().try_into_mut().is_err());
        assert_eq!(tensor.into_bytes().try_into_mut().unwrap().as_ptr(), start);
    }

    #[test]
    fn narrow_elements_are_packed() {
        let tensor = Tensor::from_fn(DType::I4, [3], |i| [1, -2, 7][i]).unwrap();
        assert_eq!(tensor.bytes(), [0xe1, 0x07]);
        let reversed = tensor.select(&Layout::dense(&[3]).slice(0, 2, 3, -1)).unwrap();
        assert_eq!(reversed.cast(DType::I8).unwrap(), Tensor::vector(vec![7i8, -2, 1]));
        assert!(tensor.reshape([4]).is_err());
    }

    #[test]
    fn table_casts_of_8_bit_types_agree_with_scalar_casts() {
        for dtype in [DType::I8, DType::Bool, DType::F8E5M2] {
            let bytes = Tensor::from_fn(dtype, [300], |i| i as i64 - 150).unwrap();
            assert!(bytes.cast(DType::F32).unwrap().scalars().eq(bytes.scalars().map(|x| x.cast(DType::F32))));
        }
    }

    #[test]
    fn views_reverse_and_repeat() {
        let tensor = Tensor::vector(vec![1i16, 2, 3]);
        let view = Layout::dense(&[3]).slice(0, 2, 2, -2).broadcast(&[2, 2]);
        assert_eq!(tensor.select(&view).unwrap(), Tensor::new([2, 2], vec![3i16, 1, 3, 1]).unwrap());
    }
}
