//! Errors, with the code under which ONNX Runtime is to report them.

use std::fmt;

use ferrule_api::{ErrorKind, graph, onnx, tensor_core};
use ort_sys::OrtErrorCode;

pub(crate) type Result<T, E = Error> = std::result::Result<T, E>;

/// Its code is never `ORT_EP_FAIL`, on which ONNX Runtime's Python package would move the session to another device.
#[derive(Debug)]
pub(crate) struct Error {
    pub(crate) code: OrtErrorCode,
    message: String,
}

impl Error {
    pub(crate) fn failure(message: impl Into<String>) -> Self {
        Self { code: OrtErrorCode::ORT_FAIL, message: message.into() }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self { code: OrtErrorCode::ORT_INVALID_ARGUMENT, message: message.into() }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl From<ferrule_api::Error> for Error {
    fn from(error: ferrule_api::Error) -> Self {
        let code = match error.kind() {
            ErrorKind::Invalid => OrtErrorCode::ORT_INVALID_ARGUMENT,
            ErrorKind::Unsupported => OrtErrorCode::ORT_NOT_IMPLEMENTED,
            _ => OrtErrorCode::ORT_FAIL,
        };
        Self { code, message: error.to_string() }
    }
}

impl From<graph::Error> for Error {
    fn from(error: graph::Error) -> Self {
        ferrule_api::Error::from(error).into()
    }
}

impl From<tensor_core::Error> for Error {
    fn from(error: tensor_core::Error) -> Self {
        ferrule_api::Error::from(error).into()
    }
}

impl From<onnx::Error> for Error {
    fn from(error: onnx::Error) -> Self {
        ferrule_api::onnx_error(error).into()
    }
}
