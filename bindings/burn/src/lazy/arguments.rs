//! How each type of argument is recorded, and what it becomes when its operation is lowered.
//!
//! | Burn passes | A lowering gets |
//! | --- | --- |
//! | A tensor, or an `Option` or a `Vec` of them | `Var`s |
//! | A `Scalar` | A `Var` with no axes, of the first tensor's type |
//! | An element type | A `DType` |
//! | A shape or a list | A `Vec` |
//! | Anything else | The same |

use std::any::TypeId;
use std::fmt::Debug;
use std::hash::{Hash, Hasher};

use burn_backend::ops::{
    AttentionModuleOptions, ConvOptions, ConvTransposeOptions, DeformConvOptions, InterpolateOptions, UnfoldOptions,
};
use burn_backend::tensor::IndexingUpdateOp;
use burn_backend::{BoolDType, FloatDType, IntDType, Scalar, Shape, Slice};
use ferrule_api::DType;
use ferrule_api::graph::Var;

use super::{FerruleTensor, OpRecorder};
use crate::convert;

/// A type that Burn passes to operations.
pub(crate) trait Argument {
    type Recorded: Recorded;

    fn record(self, recorder: &mut OpRecorder) -> Self::Recorded;
}

/// An argument in which tensors are replaced by their positions. Its hash covers everything that a lowering can see of
/// it.
pub(crate) trait Recorded: Hash + Send + Sync + 'static {
    type Lowered<'g>;

    fn lower<'g>(&self, inputs: &[Var<'g>]) -> Self::Lowered<'g>;
}

/// A position among the operation's inputs.
#[derive(Hash)]
pub(crate) struct InputIndex(usize);

impl Recorded for InputIndex {
    type Lowered<'g> = Var<'g>;

    fn lower<'g>(&self, inputs: &[Var<'g>]) -> Var<'g> {
        inputs[self.0]
    }
}

impl Argument for FerruleTensor {
    type Recorded = InputIndex;

    fn record(self, recorder: &mut OpRecorder) -> InputIndex {
        InputIndex(recorder.push(self))
    }
}

impl Argument for Scalar {
    type Recorded = InputIndex;

    fn record(self, recorder: &mut OpRecorder) -> InputIndex {
        InputIndex(recorder.push_scalar(convert::scalar(self)))
    }
}

impl<T: Argument> Argument for Option<T> {
    type Recorded = Option<T::Recorded>;

    fn record(self, recorder: &mut OpRecorder) -> Self::Recorded {
        self.map(|argument| argument.record(recorder))
    }
}

impl<T: Recorded> Recorded for Option<T> {
    type Lowered<'g> = Option<T::Lowered<'g>>;

    fn lower<'g>(&self, inputs: &[Var<'g>]) -> Self::Lowered<'g> {
        self.as_ref().map(|recorded| recorded.lower(inputs))
    }
}

impl<T: Argument> Argument for Vec<T> {
    type Recorded = Vec<T::Recorded>;

    fn record(self, recorder: &mut OpRecorder) -> Self::Recorded {
        self.into_iter().map(|argument| argument.record(recorder)).collect()
    }
}

impl<T: Recorded> Recorded for Vec<T> {
    type Lowered<'g> = Vec<T::Lowered<'g>>;

    fn lower<'g>(&self, inputs: &[Var<'g>]) -> Self::Lowered<'g> {
        self.iter().map(|recorded| recorded.lower(inputs)).collect()
    }
}

/// A value that a lowering gets as it is.
#[derive(Hash)]
pub(crate) struct Plain<T>(T);

impl<T: Clone + Hash + Send + Sync + 'static> Recorded for Plain<T> {
    type Lowered<'g> = T;

    fn lower(&self, _: &[Var<'_>]) -> T {
        self.0.clone()
    }
}

/// A value of a type without `Hash`. Its `Debug` output is hashed instead.
pub(crate) struct DebugHashed<T>(T);

impl<T: Debug + 'static> Hash for DebugHashed<T> {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (TypeId::of::<T>(), format!("{:?}", self.0)).hash(state);
    }
}

impl<T: Clone + Debug + Send + Sync + 'static> Recorded for DebugHashed<T> {
    type Lowered<'g> = T;

    fn lower(&self, _: &[Var<'_>]) -> T {
        self.0.clone()
    }
}

macro_rules! values {
    ($wrapper:ident: $($given:ty),*) => {
        values!($($given => $wrapper<$given>, |value| value;)*);
    };
    ($($given:ty => $wrapper:ident<$kept:ty>, |$value:ident| $convert:expr;)*) => {$(
        impl Argument for $given {
            type Recorded = $wrapper<$kept>;

            fn record(self, _: &mut OpRecorder) -> Self::Recorded {
                let $value = self;
                $wrapper($convert)
            }
        }
    )*};
}

values!(Plain: bool, usize, [usize; 2], DeformConvOptions<2>);
values!(Plain: ConvOptions<1>, ConvOptions<2>, ConvOptions<3>, ConvTransposeOptions<2>, ConvTransposeOptions<3>);
values!(DebugHashed: f64, AttentionModuleOptions, IndexingUpdateOp, InterpolateOptions, UnfoldOptions);
values! {
    &[usize] => Plain<Vec<usize>>, |list| list.to_vec();
    &[Slice] => Plain<Vec<Slice>>, |list| list.to_vec();
    Shape => Plain<Vec<usize>>, |shape| shape.to_vec();
    FloatDType => Plain<DType>, |dtype| convert::dtype(dtype);
    IntDType => Plain<DType>, |dtype| convert::dtype(dtype);
    BoolDType => Plain<DType>, |dtype| convert::dtype(dtype);
}
