//! A session's log.

use ort_sys::{OrtLogger, OrtLoggingLevel, os_char};

use super::{api, c_string, check};

#[derive(Clone, Copy)]
pub(crate) struct Logger(&'static OrtLogger);

impl Logger {
    /// # Safety
    /// `logger` outlives the result and its copies, as that of a session does its providers.
    pub(crate) unsafe fn new(logger: *const OrtLogger) -> Self {
        // SAFETY: the caller's promise.
        Self(unsafe { &*logger })
    }

    pub(crate) fn info(self, message: &str) {
        self.log(OrtLoggingLevel::ORT_LOGGING_LEVEL_INFO, message);
    }

    pub(crate) fn warn(self, message: &str) {
        self.log(OrtLoggingLevel::ORT_LOGGING_LEVEL_WARNING, message);
    }

    fn log(self, level: OrtLoggingLevel, message: &str) {
        let file = b"ferrule\0".map(|byte| byte as os_char);
        let message = c_string(message);
        // SAFETY: the logger is alive, and the strings end with a zero.
        let status =
            unsafe { (api().Logger_LogMessage)(self.0, level, message.as_ptr(), file.as_ptr(), 0, c"".as_ptr()) };
        let _there_is_nowhere_else_to_say_so = check(status);
    }
}
