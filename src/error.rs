//! The one error type of the library.

use std::any::Any;
use std::fmt;

/// The kind of a failure. The numbers are part of the C interface and never change.
#[repr(C)]
#[non_exhaustive]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorCode {
    /// A null pointer, an unknown key, a wrong size or an index out of range.
    InvalidArgument = 1,
    /// The handle is null, was freed, or never came from the library.
    InvalidHandle = 2,
    /// The model is damaged or incomplete, or does not fit the given shapes.
    InvalidModel = 3,
    /// The model is valid but uses something that the library does not run.
    Unsupported = 4,
    /// Host memory, device memory or a thread could not be had.
    OutOfMemory = 5,
    /// The device is missing, or its driver reported a failure.
    Device = 6,
    /// Every place in the handle's queue is taken.
    QueueFull = 7,
    /// The run was cancelled before it finished.
    Cancelled = 8,
    /// The call needs a run, and none was submitted.
    NoRun = 9,
    /// The run's data broke a rule of an operator, such as an index out of range.
    RunFailed = 10,
    /// A file could not be read or written.
    Io = 11,
    /// The model is past one of the documented limits.
    LimitExceeded = 12,
    /// A fault in the library.
    Internal = 13,
}

/// A failure, with a message that names its cause.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error(Box<Failure>);

/// Boxed, so that a result fits in registers.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Failure {
    code: ErrorCode,
    message: String,
}

/// The result of a call into the library.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    #[cold]
    #[inline(never)]
    pub(crate) fn formatted(code: ErrorCode, message: fmt::Arguments<'_>) -> Self {
        Self::new(code, fmt::format(message))
    }

    pub(crate) fn cancelled() -> Self {
        Self::new(ErrorCode::Cancelled, "the run was cancelled")
    }

    /// An error of the given kind.
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        Self(Box::new(Failure { code, message: message.into() }))
    }

    /// The kind of failure.
    pub fn code(&self) -> ErrorCode {
        self.0.code
    }

    /// The cause, in words.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// The same error, with the place where it arose before its message.
    #[must_use]
    pub fn context(self, place: impl fmt::Display) -> Self {
        Self::new(self.0.code, format!("{place}: {}", self.0.message))
    }

    /// The error for a caught panic.
    pub fn from_panic(payload: Box<dyn Any + Send>) -> Self {
        let text = payload.downcast_ref::<&str>().copied().or(payload.downcast_ref::<String>().map(String::as_str));
        Self::new(ErrorCode::Internal, format!("internal error: {}", text.unwrap_or("unknown panic")))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl std::error::Error for Error {}

/// `error!(InvalidModel, "axis {axis} is out of range")` makes an [`Error`].
macro_rules! error {
    ($code:ident, $($message:tt)+) => { $crate::Error::formatted($crate::ErrorCode::$code, format_args!($($message)+)) };
}

/// Returns the [`error!`].
macro_rules! bail {
    ($($error:tt)+) => { return Err(error!($($error)+)) };
}

/// Returns the [`error!`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            bail!($($error)+);
        }
    }};
}
