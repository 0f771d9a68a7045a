//! The limits on what a model may ask for. Each lies far above real use, and an error that meets one names it.
//!
//! They keep arithmetic on sizes from overflowing, recursion within the stack, and a small file from asking for endless
//! work. A later release may raise them.

use std::fmt::Display;

use crate::{Error, Result, Shape, Size, Window};

/// The most axes of a value, including those that an operator needs inside itself.
pub const MAX_RANK: usize = 64;

/// The most elements of a value. An empty axis counts as one of size 1, since the others still need strides. It is 2⁴⁸,
/// or 2³¹ − 1 where addresses have 32 bits, as in WebAssembly.
pub const MAX_ELEMENTS: i64 = if usize::BITS < 64 { i32::MAX as i64 } else { 1 << 48 };

/// The most elements of a range or a filled tensor whose size is a constant.
pub const MAX_FILLED_ELEMENTS: i64 = if usize::BITS < 64 { MAX_ELEMENTS } else { 1 << 42 };

/// The most elements of a constant that a few bytes describe, such as a sparse weight or a window function.
pub const MAX_TABLE_ELEMENTS: usize = 1 << 30;

/// The most nodes of a graph, and of a model with its functions inlined and its loops unrolled.
pub const MAX_NODES: usize = 4_000_000;

/// How deep subgraphs and calls of functions may be nested.
pub const MAX_NESTING: usize = 30;

/// The most iterations of a loop that has to be unrolled.
pub const MAX_UNROLLED_ITERATIONS: i64 = 10_000;

/// The most elements of an input that gives axes, sizes or scales.
pub const MAX_LIST_ELEMENTS: i64 = 1 << 16;

/// The most symbols and operations in the expression of one size.
pub const MAX_SIZE_COMPLEXITY: usize = 1 << 16;

/// How deep divisions, minima and maxima may be nested in one size.
pub const MAX_SIZE_NESTING: usize = 256;

/// The steps of arithmetic that a builder may spend on folding constants, besides [`FOLDING_BUDGET_PER_ELEMENT`]. Past
/// that there is no error: the rest is computed when the model runs.
pub const FOLDING_BUDGET: i64 = 1 << 28;

/// The further steps for each element of the constants that the builder is given.
pub const FOLDING_BUDGET_PER_ELEMENT: i64 = 32;

/// The [`Error::Unsupported`] for an exceeded limit. It reads "`what` is too large: the limit is `limit` `unit`".
pub fn exceeded(what: impl Display, limit: impl Display, unit: &str) -> Error {
    Error::Unsupported(format!("{what} is too large: the limit is {limit} {unit}"))
}

/// Checks a shape against [`MAX_RANK`], the limits on the expression of a size, and, as far as its sizes are known,
/// [`MAX_ELEMENTS`].
pub fn check_shape(shape: &Shape<Size>) -> Result<()> {
    if shape.rank() > MAX_RANK {
        return Err(exceeded(format_args!("a rank of {}", shape.rank()), MAX_RANK, "axes"));
    }
    for size in shape {
        check_size(size)?;
    }
    check_elements(shape.iter().filter_map(Size::known), format_args!("the shape {shape}"))
}

/// Checks a shape with the padding that `windows` give its last axes. That also bounds the taps of a window.
pub(crate) fn check_padded(shape: &[Size], windows: &[Window]) -> Result<()> {
    let mut padded = Shape::from(shape);
    for (size, window) in padded.iter_mut().rev().zip(windows.iter().rev()) {
        *size = &*size + &window.before + &window.after;
    }
    let least = padded.iter().map(|size| *size.bounds().start());
    check_elements(least, format_args!("the padded shape {padded}"))
}

/// Checks the product of `sizes`, which are those of `what`.
pub(crate) fn check_elements(sizes: impl IntoIterator<Item = i64>, what: impl Display) -> Result<()> {
    let elements = sizes.into_iter().fold(1i64, |product, size| product.saturating_mul(size.max(1)));
    if elements > MAX_ELEMENTS { Err(exceeded(what, MAX_ELEMENTS, "elements")) } else { Ok(()) }
}

pub(crate) fn check_size(size: &Size) -> Result<()> {
    const WHAT: &str = "the expression of a size";
    match size.complexity() {
        ..=MAX_SIZE_NESTING => Ok(()),
        length if length > MAX_SIZE_COMPLEXITY => Err(exceeded(WHAT, MAX_SIZE_COMPLEXITY, "symbols and operations")),
        _ if size.nesting() > MAX_SIZE_NESTING => Err(exceeded(WHAT, MAX_SIZE_NESTING, "levels")),
        _ => Ok(()),
    }
}

/// Checks the shape of a constant that an importer is about to generate against [`MAX_TABLE_ELEMENTS`]. Call it before
/// allocating.
pub fn check_table(shape: &Shape) -> Result<()> {
    check_shape(&shape.iter().map(Size::from).collect())?;
    let fits = shape.elements() <= MAX_TABLE_ELEMENTS;
    if fits { Ok(()) } else { Err(exceeded(format_args!("a table of shape {shape}"), MAX_TABLE_ELEMENTS, "elements")) }
}
