//! Training has the runtime's error type.

pub use ferrule_runtime::{Error, Result};

/// Returns `graph::Error::Invalid` with a formatted message unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            return Err(ferrule_runtime::graph::Error::Invalid(format!($($message)*)).into());
        }
    };
}

pub(crate) use ensure;
