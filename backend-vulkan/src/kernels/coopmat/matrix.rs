//! A cooperative matrix. Unlike cubecl's, it takes its type from a [`Fragment`], and lets a thread at its elements.

#![allow(unused_variables, reason = "the macro hides that the intrinsics read them")]

use cubecl::ir::dialect::matrix::{FillOp, LoadOp, MultiplyAccumulateOp, StoreOp as MatrixStoreOp};
use cubecl::ir::dialect::memory::StoreOp;
use cubecl::ir::pliron::r#type::TypeHandle;
use cubecl::ir::pliron::value::Value;
use cubecl::ir::types::MatrixScope;
use cubecl::ir::types::matrix::MatrixType;
use cubecl::ir::{ExpandValue, FloatKind};
use cubecl::prelude::cmma::{MatrixIdent, MatrixLayout};
use cubecl::prelude::*;
use ferrule_runtime::graph::DType;

use crate::access::Chunk;
use crate::driver::Fragment;
use crate::shader::{elements, opaque_type};

define_scalar!(Element);

/// The part that a fragment has in a product, and how it lies in shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Role {
    Left,
    Right,
    RightTransposed,
    Sums,
}

/// A variable, which changes through a shared reference as its subgroup works on it.
pub(super) struct Matrix;

#[derive(Clone, Copy)]
pub(super) struct MatrixExpand {
    variable: Value,
    dtype: DType,
    layout: MatrixLayout,
}

opaque_type!(Matrix, MatrixExpand);

#[cube]
impl Matrix {
    pub(super) fn zeros(#[comptime] role: Role, #[comptime] fragment: Fragment) -> Matrix {
        intrinsic!(|scope| MatrixExpand::zeros(scope, role, fragment))
    }

    /// The fragment that starts at chunk `at`, in rows that are `pitch` chunks apart.
    pub(super) fn load(
        shared: &Shared<[Chunk]>,
        at: usize,
        #[comptime] pitch: usize,
        #[comptime] role: Role,
        #[comptime] fragment: Fragment,
    ) -> Matrix {
        let matrix = Matrix::zeros(role, fragment);
        matrix.read(&shared[at..at + 1], comptime![4 * pitch as u32]);
        matrix
    }

    pub(super) fn store(&self, shared: &mut Shared<[Chunk]>, at: usize, #[comptime] pitch: usize) {
        self.write(&mut shared[at..at + 1], comptime![4 * pitch as u32]);
    }

    /// Adds a product to these sums.
    pub(super) fn add_product(&self, left: &Matrix, right: &Matrix) {
        intrinsic!(|scope| {
            let sums = self.variable;
            scope.register(&MultiplyAccumulateOp::new(scope.ctx_mut(), left.variable, right.variable, sums, sums));
        })
    }

    /// This thread's element number `index`.
    pub(super) fn get(&self, #[comptime] index: usize) -> f32 {
        intrinsic!(|scope| {
            let matrix = ExpandValue::from(self.variable).read_value(scope);
            let element = elements::extract(scope, matrix, index, element_type(scope, self.dtype));
            cast_value(scope, element, f32::__expand_as_type(scope)).into()
        })
    }

    /// Replaces that element of sums.
    pub(super) fn set(&self, #[comptime] index: usize, value: f32) {
        intrinsic!(|scope| self.insert(scope, index, value.read_value(scope)))
    }

    /// Replaces that element of an operand by the low (0) or the high (1) `half` of a word.
    pub(super) fn set_half(&self, #[comptime] index: usize, word: u32, #[comptime] half: usize) {
        intrinsic!(|scope| {
            element_type(scope, self.dtype);
            self.insert(scope, index, half_of::expand::<Element>(scope, word, half).read_value(scope));
        })
    }

    /// The `stride` counts words.
    fn read(&self, source: &[Chunk], stride: u32) {
        intrinsic!(|scope| {
            let start = start_of(scope, source);
            let stride = stride.read_value(scope);
            scope.register(&LoadOp::new(scope.ctx_mut(), self.variable, start, stride, self.layout));
        })
    }

    fn write(&self, destination: &mut [Chunk], stride: u32) {
        intrinsic!(|scope| {
            let start = start_of(scope, destination);
            let stride = stride.read_value(scope);
            scope.register(&MatrixStoreOp::new(scope.ctx_mut(), self.variable, start, stride, self.layout));
        })
    }
}

impl MatrixExpand {
    fn zeros(scope: &Scope, role: Role, fragment: Fragment) -> Self {
        let (ident, dtype) = match role {
            Role::Left => (MatrixIdent::A, fragment.operands),
            Role::Right | Role::RightTransposed => (MatrixIdent::B, fragment.operands),
            Role::Sums => (MatrixIdent::Accumulator, DType::F32),
        };
        let layout = if role == Role::RightTransposed { MatrixLayout::ColMajor } else { MatrixLayout::RowMajor };
        let shape = (fragment.rows, fragment.columns, fragment.k).into();
        let element = element_type(scope, dtype);
        let ty = MatrixType::get(scope.ctx(), ident, shape, element, layout, MatrixScope::Plane);
        let variable = scope.create_local_mut(ty, None);
        let zero = zero::expand::<Element>(scope).read_value(scope);
        scope.register(&FillOp::new(scope.ctx_mut(), variable, zero));
        Self { variable, dtype, layout }
    }

    fn insert(&self, scope: &Scope, index: usize, value: Value) {
        let matrix = elements::insert(scope, ExpandValue::from(self.variable).read_value(scope), index, value);
        scope.register(&StoreOp::new(scope.ctx_mut(), self.variable, matrix));
    }
}

/// Also registers it as [`Element`].
fn element_type(scope: &Scope, dtype: DType) -> TypeHandle {
    let kind = match dtype {
        DType::F16 => FloatKind::F16,
        DType::BF16 => FloatKind::BF16,
        _ => FloatKind::F32,
    };
    scope.register_type::<Element>(kind.into());
    Element::__expand_as_type(scope)
}

#[allow(unsafe_code, reason = "cubecl marks taking a pointer in a kernel so")]
fn start_of(scope: &Scope, slice: &SliceExpand<Chunk>) -> Value {
    // SAFETY: this only generates code. The kernel that gets the pointer keeps within its shared array.
    unsafe { *slice.__expand_as_ptr_method(scope) }.value(scope)
}

#[cube]
fn zero<F: Float>() -> F {
    F::from_int(0)
}

#[cube]
fn half_of<F: Float>(word: u32, #[comptime] half: usize) -> F {
    Vector::<F, Const<2>>::reinterpret(word).extract(half)
}
