//! Values that cross from the host into a kernel.

use std::hash::{Hash, Hasher};

use cubecl::prelude::*;

use crate::driver::Region;

/// The fields of a kernel, flattened.
#[derive(Clone, Default)]
pub(crate) struct Arguments {
    /// Everything that the shader's code depends on.
    pub(super) key: Vec<u8>,
    /// The buffers, each with whether it is written.
    pub(super) regions: Vec<(Region, bool)>,
    pub(super) words: Vec<u32>,
}

impl Arguments {
    pub(crate) fn specialise(&mut self, on: &impl Hash) {
        on.hash(self);
    }

    pub(crate) fn region(&mut self, region: Region, written: bool) {
        self.regions.push((region, written));
    }
}

/// Keeps the bytes instead of mixing them, so that keys never collide.
impl Hasher for Arguments {
    fn write(&mut self, bytes: &[u8]) {
        self.key.extend_from_slice(bytes);
    }

    fn finish(&self) -> u64 {
        self.key.len() as u64
    }
}

/// Part of a kernel. Both methods must visit the same words and buffers in the same order.
pub(crate) trait Argument: CubeType {
    fn collect(&self, into: &mut Arguments);
    fn declare(&self, builder: &mut KernelBuilder) -> Self::ExpandType;
}

impl Argument for u32 {
    fn collect(&self, into: &mut Arguments) {
        into.words.push(*self);
    }

    fn declare(&self, builder: &mut KernelBuilder) -> NativeExpand<u32> {
        u32::expand_scalar(builder)
    }
}

impl Argument for f32 {
    fn collect(&self, into: &mut Arguments) {
        self.to_bits().collect(into);
    }

    fn declare(&self, builder: &mut KernelBuilder) -> NativeExpand<f32> {
        let bits = u32::expand_scalar(builder);
        f32::__expand_reinterpret(builder, bits)
    }
}

/// In a kernel a `usize` has 32 bits and wraps, so a negative stride may be passed as one.
impl Argument for usize {
    fn collect(&self, into: &mut Arguments) {
        (*self as u32).collect(into);
    }

    fn declare(&self, builder: &mut KernelBuilder) -> NativeExpand<usize> {
        let word = u32::expand_scalar(builder);
        usize::__expand_cast_from(builder, word)
    }
}

impl<T: Argument> Argument for Vec<T> {
    fn collect(&self, into: &mut Arguments) {
        into.specialise(&self.len());
        for item in self {
            item.collect(into);
        }
    }

    fn declare(&self, builder: &mut KernelBuilder) -> Vec<T::ExpandType> {
        self.iter().map(|item| item.declare(builder)).collect()
    }
}

impl<T: Argument> Argument for Sequence<T> {
    fn collect(&self, into: &mut Arguments) {
        into.specialise(&self.len());
        for item in self.iter() {
            item.collect(into);
        }
    }

    fn declare(&self, builder: &mut KernelBuilder) -> SequenceExpand<T> {
        let mut sequence = Self::__expand_new(builder);
        for item in self.iter() {
            let item = item.declare(builder);
            sequence.__expand_push_method(builder, item);
        }
        sequence
    }
}

impl<T: Argument> Argument for ComptimeOption<T> {
    fn collect(&self, into: &mut Arguments) {
        into.specialise(&matches!(self, Self::Some(_)));
        if let Self::Some(value) = self {
            value.collect(into);
        }
    }

    fn declare(&self, builder: &mut KernelBuilder) -> ComptimeOptionExpand<T> {
        match self {
            Self::Some(value) => ComptimeOptionExpand::Some(value.declare(builder)),
            Self::None => ComptimeOptionExpand::None,
        }
    }
}

/// Defines a struct that is an [`Argument`]. The fields after `comptime` specialise the shader.
macro_rules! argument {
    (
        $(#[$doc:meta])* struct $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty),* $(,)? }
        $(comptime { $($(#[$fixed_doc:meta])* $fixed:ident: $fixed_type:ty),* $(,)? })?
    ) => {
        $(#[$doc])*
        #[derive(Clone, CubeType)]
        pub(crate) struct $name {
            $($(#[$field_doc])* pub(crate) $field: $type,)*
            $($($(#[$fixed_doc])* #[cube(comptime)] pub(crate) $fixed: $fixed_type,)*)?
        }

        impl $crate::shader::Argument for $name {
            fn collect(&self, into: &mut $crate::shader::Arguments) {
                $(self.$field.collect(into);)*
                $($(into.specialise(&self.$fixed);)*)?
            }

            fn declare(&self, builder: &mut KernelBuilder) -> Self::ExpandType {
                Self::ExpandType {
                    $($field: self.$field.declare(builder),)*
                    $($($fixed: self.$fixed.clone(),)*)?
                }
            }
        }
    };
}
pub(crate) use argument;

/// What `derive(CubeType)` would give, were the expanded type not our own.
macro_rules! opaque_type {
    ($name:ident, $expand:ident) => {
        impl CubeType for $name {
            type ExpandType = $expand;
        }

        impl CubeDebug for $expand {}

        impl IntoExpand for $expand {
            type Expand = Self;

            fn into_expand(self, _: &Scope) -> Self {
                self
            }
        }

        impl ExpandTypeClone for $expand {
            fn clone_unchecked(&self) -> Self {
                *self
            }
        }

        impl IntoMut for $expand {
            fn into_mut(self, _: &Scope) -> Self {
                self
            }
        }

        impl AsRefExpand for $expand {
            fn __expand_ref_method(&self, _: &Scope) -> &Self {
                self
            }
        }

        impl AsMutExpand for $expand {
            fn __expand_ref_mut_method(&mut self, _: &Scope) -> &mut Self {
                self
            }
        }
    };
}
pub(crate) use opaque_type;
