//! Typed buffers as kernels see them.
//!
//! In registers a boolean is a `u32` of zero or one, and a half-precision float is an `f32`, so that neither needs
//! more of a device than to load and store small integers.

use cubecl::ir::dialect::memory::{IndexOp, StoreOp};
use cubecl::ir::pliron::r#type::TypeHandle;
use cubecl::ir::pliron::value::Value;
use cubecl::ir::{ExpandValue, FloatKind, IntKind, UIntKind};
use cubecl::prelude::*;
use ferrule_runtime::graph::DType;
use ferrule_runtime::tensor_core::Layout;

use super::evaluate::{join, split, zero};
use crate::driver::Region;
use crate::scalar::{decode, encode};
use crate::shader::{Argument, Arguments, opaque_type};

/// The bits of [`CHUNK`] half-precision floats, which is the most that one instruction loads.
pub(crate) type Chunk = Vector<u32, Const<4>>;
pub(crate) const CHUNK: usize = 8;

/// A strided tensor in device memory.
#[derive(Clone, Debug)]
pub(crate) struct View {
    pub(crate) region: Region,
    pub(crate) dtype: DType,
    pub(crate) layout: Layout,
}

impl View {
    pub(crate) fn with(&self, layout: Layout) -> Self {
        Self { layout, ..*self }
    }

    pub(crate) fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    pub(crate) fn elements(&self) -> usize {
        self.layout.shape().elements()
    }

    /// Whether every four neighbours along `axis`, from a multiple of four on, are one aligned vector.
    pub(crate) fn has_vectors_along(&self, axis: usize) -> bool {
        self.has_runs_along(axis, 4)
    }

    /// Whether it can be read in [`Chunk`]s along `axis`.
    pub(crate) fn has_chunks_along(&self, axis: usize) -> bool {
        self.dtype.is_half() && self.has_runs_along(axis, CHUNK)
    }

    fn has_runs_along(&self, axis: usize, len: usize) -> bool {
        let aligned = |(i, (size, stride)): (usize, (usize, isize))| {
            if i == axis { stride == 1 && size % len == 0 } else { stride % len as isize == 0 || size == 1 }
        };
        self.layout.offset().is_multiple_of(len)
            && self.region.address.is_multiple_of((len * self.dtype.bytes()) as u64)
            && self.layout.axes().enumerate().all(aligned)
    }
}

/// A buffer that is accessed `width` elements at a time. Positions count elements whatever the width.
/// With a width of [`CHUNK`] it is only read, and its bits are not decoded.
#[derive(Clone)]
pub(crate) struct Memory {
    region: Region,
    dtype: DType,
    width: usize,
    written: bool,
}

impl Memory {
    pub(crate) fn reading(view: &View, width: usize) -> Self {
        Self { region: view.region, dtype: view.dtype, width, written: false }
    }

    pub(crate) fn writing(view: &View, width: usize) -> Self {
        Self { written: true, ..Self::reading(view, width) }
    }

    pub(crate) fn dtype(&self) -> DType {
        self.dtype
    }

    /// Limits the width, and gives it.
    pub(crate) fn narrow(&mut self, max_width: usize) -> usize {
        self.width = self.width.min(max_width);
        self.width
    }
}

#[derive(Clone, Copy)]
pub(crate) struct MemoryExpand {
    buffer: Value,
    /// The type of what one access moves.
    element: TypeHandle,
    pub(super) dtype: DType,
    pub(super) width: usize,
}

opaque_type!(Memory, MemoryExpand);

impl Argument for Memory {
    fn collect(&self, into: &mut Arguments) {
        into.specialise(&(self.dtype, self.width));
        into.region(self.region, self.written);
    }

    fn declare(&self, builder: &mut KernelBuilder) -> MemoryExpand {
        define_scalar!(Stored);
        define_size!(Width);
        let (dtype, width) = if self.width == CHUNK { (DType::U32, 4) } else { (self.dtype, self.width) };
        builder.register_type::<Stored>(stored_type(dtype));
        builder.register_size::<Width>(width);
        let element = Vector::<Stored, Width>::__expand_as_type(builder);
        MemoryExpand { buffer: builder.buffer(element), element, dtype: self.dtype, width: self.width }
    }
}

#[cube]
impl Memory {
    pub(crate) fn width(&self) -> comptime_type!(usize) {
        intrinsic!(|_| self.width)
    }

    /// The element or vector at `position`, converted to `T`.
    pub(crate) fn read<T: CubePrimitive>(&self, position: usize) -> T {
        self.decode_raw::<T>(self.load_raw::<T>(position))
    }

    /// The same, or zero unless `is_valid`. Only the load is conditional, so that the next need not wait for its conversion.
    pub(crate) fn read_if<T: CubePrimitive>(&self, position: usize, is_valid: bool) -> T {
        self.decode_raw::<T>(self.load_raw_if::<T>(position, is_valid))
    }

    fn load_raw_if<T: CubePrimitive>(&self, position: usize, is_valid: bool) -> T {
        intrinsic!(|scope| {
            let variable = scope.create_local_mut(self.element, None);
            let zero = cast_value(scope, zero::expand(scope).read_value(scope), self.element);
            scope.register(&StoreOp::new(scope.ctx_mut(), variable, zero));
            if_expand(scope, is_valid, |scope| {
                let bits = self.load(scope, position);
                scope.register(&StoreOp::new(scope.ctx_mut(), variable, bits));
            });
            ExpandValue::from(variable).read_value(scope).into()
        })
    }

    /// Issues a load without waiting for it. The result is good only for [`decode_raw`](Self::decode_raw).
    pub(crate) fn load_raw<T: CubePrimitive>(&self, position: usize) -> T {
        intrinsic!(|scope| self.load(scope, position).into())
    }

    pub(crate) fn decode_raw<T: CubePrimitive>(&self, raw: T) -> T {
        intrinsic!(|scope| {
            let lanes = split(scope, raw.read_value(scope), self.width);
            let value = join(scope, lanes.into_iter().map(|bits| decode(scope, bits, self.dtype)).collect());
            cast_value(scope, value, T::__expand_as_type(scope)).into()
        })
    }

    pub(crate) fn chunk(&self, position: usize) -> Chunk {
        intrinsic!(|scope| self.load(scope, position).into())
    }

    pub(crate) fn write<T: CubePrimitive>(&self, position: usize, value: T) {
        intrinsic!(|scope| self.store(scope, position, encode(scope, value.read_value(scope), self.dtype)))
    }
}

impl MemoryExpand {
    fn pointer(&self, scope: &Scope, position: NativeExpand<usize>) -> Value {
        let index = position.__expand_div_method(scope, self.width.into()).read_value(scope);
        scope.register_with_result(&IndexOp::maybe_checked(scope.ctx_mut(), self.buffer, index, false))
    }

    /// The stored bits, not yet decoded.
    pub(super) fn load(&self, scope: &Scope, position: NativeExpand<usize>) -> Value {
        ExpandValue::from(self.pointer(scope, position)).read_value(scope)
    }

    pub(super) fn store(&self, scope: &Scope, position: NativeExpand<usize>, bits: Value) {
        let pointer = self.pointer(scope, position);
        scope.register(&StoreOp::new(scope.ctx_mut(), pointer, bits));
    }
}

/// The type that elements of `dtype` have in registers.
pub(crate) fn register_type(dtype: DType) -> ElemType {
    match dtype {
        DType::F16 | DType::BF16 => FloatKind::F32.into(),
        DType::Bool => UIntKind::U32.into(),
        _ => stored_type(dtype),
    }
}

/// The type that elements of `dtype` have in memory.
pub(crate) fn stored_type(dtype: DType) -> ElemType {
    match (dtype, dtype.bits()) {
        (DType::F64, _) => FloatKind::F64.into(),
        (DType::F32, _) => FloatKind::F32.into(),
        (DType::I64, _) => IntKind::I64.into(),
        (DType::I32, _) => IntKind::I32.into(),
        (DType::I16, _) => IntKind::I16.into(),
        (DType::I8, _) => IntKind::I8.into(),
        (_, 64) => UIntKind::U64.into(),
        (_, 32) => UIntKind::U32.into(),
        (_, 16) => UIntKind::U16.into(),
        _ => UIntKind::U8.into(),
    }
}
