//! Choices about how a model is compiled.

/// How a model is compiled. Start from the default and set fields.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Options {
    /// The accuracy that the user asks for.
    pub precision: Precision,
    /// Whether it is an error for any work to fall back from the first backend to another.
    pub strict: bool,
}

/// The accuracy of floating-point work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// The model's own types.
    #[default]
    F32,
    /// Matrix work may use half-precision operands. A backend is free to be more accurate.
    F16,
}
