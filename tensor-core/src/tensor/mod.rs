//! The host tensor.

mod cast;
mod display;
mod join;
#[cfg(feature = "ndarray")]
mod ndarray;
mod ranking;
mod strings;

use std::any::Any;
use std::borrow::Cow;
use std::collections::HashSet;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use bytes::Bytes;

use crate::limits::{self, Charge};
use crate::{DType, Element, Error, HostBuffer, Index, Indices, Layout, MappedFile, Result, Scalar, Shape};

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
    Heap {
        _charge: Charge,
    },
    /// A `Vec` of elements, which [`Tensor::into_vec`] can give back.
    Vector(Arc<dyn Any + Send + Sync>),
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

use by_width;

/// Lets [`Bytes`] own a typed vector.
struct Values<T>(Arc<Vec<T>>);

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
        let Self { dtype, bytes, backing, .. } = Self::vector(values);
        Ok(Self { backing, ..Self::from_bytes(dtype, shape, bytes)? })
    }

    /// A tensor with one axis.
    pub fn vector<T: Element>(values: Vec<T>) -> Self {
        let values = Arc::new(values);
        Self {
            dtype: T::DTYPE,
            shape: [values.len()].into(),
            bytes: Bytes::from_owner(Values(values.clone())),
            backing: Backing::Vector(values),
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
        if dtype == DType::String {
            return Err(Error::Type { wanted: DType::F64, actual: dtype });
        }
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
        let per_byte = 8 / bits;
        self.bytes[index / per_byte] << (8 - bits - index % per_byte * bits) >> (8 - bits)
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
        if dtype == DType::String {
            strings::check(&bytes, shape.elements())?;
        } else if needed != bytes.len() {
            return Err(Error::Length { dtype, shape, needed, given: bytes.len() });
        }
        if dtype == DType::Bool && bytes.iter().fold(0, |bits, byte| bits | byte) > 1 {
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

    /// The elements in row-major order. A tensor that was made from a `Vec` gives it back without a copy, unless a clone
    /// or a part of it still shares that. Memory of any other origin is copied: borrow it with [`values`](Self::values).
    ///
    /// ```
    /// # use ferrule_tensor_core::*;
    /// let values = vec![1.0f32, 2.0, 3.0, 4.0];
    /// let start = values.as_ptr();
    /// let flat = Tensor::new([2, 2], values)?.reshape([4])?;
    /// let values = flat.into_vec::<f32>()?;
    /// assert_eq!(values.as_ptr(), start);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn into_vec<T: Element>(self) -> Result<Vec<T>> {
        let whole = match &self.backing {
            Backing::Vector(owner) => owner.clone().downcast::<Vec<T>>().ok().filter(|all| all.len() == self.len()),
            _ => None,
        };
        let Some(values) = whole else { return self.to_vec() };
        drop(self);
        Ok(Arc::unwrap_or_clone(values))
    }

    fn copied<T: Element>(&self) -> Result<Vec<T>> {
        let (mut values, _no_longer_ours) = limits::reserve(self.len())?;
        values.extend(self.bytes.chunks_exact(size_of::<T>()).map(T::read));
        Ok(values)
    }

    /// Element number `index` in row-major order, whatever the type. A string gives a hash, which tells it from others.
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
        if self.dtype == DType::String {
            return self.string_hash(index);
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
        let shape = shape.into();
        if shape.elements() != self.len() {
            return Err(Error::Reshape { from: self.shape.clone(), to: shape });
        }
        Self::bytes_needed(self.dtype, &shape)?;
        Ok(Self { shape, ..self.clone() })
    }

    /// The part that `indices` pick, as in NumPy: an integer takes one position and removes its axis, and a range is
    /// cut to the axis. Negative positions count from the end. A part without gaps shares the data.
    ///
    /// ```
    /// # use ferrule_tensor_core::*;
    /// let matrix = Tensor::new([2, 3], vec![1, 2, 3, 4, 5, 6])?;
    /// assert_eq!(matrix.i(-1)?.to_vec::<i32>()?, [4, 5, 6]);
    /// assert_eq!(matrix.i((.., 1..))?.to_vec::<i32>()?, [2, 3, 5, 6]);
    /// assert_eq!(matrix.i((Index::Rest, 0))?.to_vec::<i32>()?, [1, 4]);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias("index", "get"))]
    pub fn i(&self, indices: impl Indices) -> Result<Self> {
        let indices = indices.into_indices();
        let refuse = || Error::Index { indices: indices.clone(), shape: self.shape.clone() };
        let mut view = Layout::dense(&self.shape);
        let mut kept = Vec::new();
        for (axis, index) in Index::for_each_axis(&indices, self.shape.rank()).ok_or_else(refuse)?.iter().enumerate() {
            let size = self.shape[axis] as i64;
            let counted = |position: i64| if position < 0 { position + size } else { position };
            if let Index::Range { start, end, step } = *index {
                let start = counted(start).clamp(0, size) as usize;
                let end = counted(end).clamp(0, size) as usize;
                view = view.slice(axis, start, end.saturating_sub(start).div_ceil(step), step as isize);
                kept.push(axis);
            } else if let Index::At(position) = *index
                && (-size..size).contains(&position)
            {
                view = view.slice(axis, counted(position) as usize, 1, 1);
            } else {
                return Err(refuse());
            }
        }
        self.select(&view.permute(&kept))
    }

    /// The positions `range` along one axis, which are counted and cut as by [`i`](Self::i).
    ///
    /// ```
    /// # use ferrule_tensor_core::*;
    /// let matrix = Tensor::new([2, 3], vec![1, 2, 3, 4, 5, 6])?;
    /// assert_eq!(matrix.slice(-1, ..2)?, Tensor::new([2, 2], vec![1, 2, 4, 5])?);
    /// # Ok::<(), Error>(())
    /// ```
    #[doc(alias = "narrow")]
    pub fn slice(&self, axis: i64, range: impl Into<Index>) -> Result<Self> {
        let mut indices = vec![Index::from(..); self.axis(axis)?];
        indices.push(range.into());
        self.i(indices)
    }

    /// The position of `axis`, which may count from the end.
    fn axis(&self, axis: i64) -> Result<usize> {
        let rank = self.shape.rank() as i64;
        if !(-rank..rank).contains(&axis) {
            return Err(Error::Axis { axis, shape: self.shape.clone() });
        }
        Ok(axis.rem_euclid(rank) as usize)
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
        if self.dtype == DType::String {
            let (mut strings, _charge) = limits::reserve(view.shape().elements())?;
            strings.extend(view.positions().map(|position| self.string_at(position)));
            return Self::from_strings(view.shape(), &strings);
        }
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
            Backing::Heap { .. } | Backing::Vector(_) => Ok(self.clone()),
        }
    }

    /// Fails if the tensor lies in a [`MappedFile`] that has changed, so that what was read of it may be wrong.
    pub fn check_unchanged(&self) -> Result<()> {
        match &self.backing {
            Backing::File(file) => file.check_unchanged(),
            Backing::Heap { .. } | Backing::Vector(_) => Ok(()),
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
            Backing::Heap { .. } | Backing::Vector(_) => None,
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
            Backing::Heap { .. } | Backing::Vector(_) => visit(&self.bytes),
        }
        Ok(())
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

#[cfg(test)]
mod tests;
