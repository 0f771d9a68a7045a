//! Stream compaction and the search for repeated rows, by scans and sorts.

use crate::{BinaryOp, DType, Result, Size, Var};

/// Result `j` is where the running count first exceeds `j`.
pub(super) fn compact<'g>(flags: Var<'g>, len: &Size) -> Result<Var<'g>> {
    if flags.size(0)? == 0 {
        return flags.builder().iota(len);
    }
    let counts = flags.cast(DType::I64)?.scan(BinaryOp::Add, 0)?;
    counts.search_sorted((flags.builder().iota(len)? + 1)?)
}

/// A stable sort puts equal rows in one run, which starts with the first of them.
pub(super) fn first_occurrence(rows: Var<'_>) -> Result<Var<'_>> {
    let all = rows.builder().iota(rows.size(0)?)?;
    let order = rows.argsort_rows()?;
    let sorted = rows.gather(0, order)?;
    let previous = sorted.gather(0, (all - 1)?.relu()?)?;
    let are_numbers = sorted.equal(sorted)?.or(previous.equal(previous))?;
    let starts_run = (!sorted.equal(previous)?)?.and(are_numbers)?.max(&[1])?;
    let run_starts = starts_run.select(all, 0)?.scan(BinaryOp::Max, 0)?;
    all.scatter(0, order, order.gather(0, run_starts)?, None)
}
