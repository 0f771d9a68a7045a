//! The ONNX importer's errors as the facade's.

use crate::{Error, ErrorKind, onnx};

/// Converts an error of the ONNX importer, for `map_err` after a direct call into [`onnx`].
///
/// The importer and the runtime do not depend on each other, so `?` cannot do this by itself.
pub fn onnx_error(error: onnx::Error) -> Error {
    let kind = match error {
        onnx::Error::Exhausted(cause) => return cause.into(),
        onnx::Error::Unsupported { .. } => ErrorKind::Unsupported,
        onnx::Error::Broken { .. } => ErrorKind::File,
        _ => ErrorKind::Invalid,
    };
    Error::Import { kind, cause: Box::new(error) }
}
