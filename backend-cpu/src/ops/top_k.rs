//! Top-k and sorting, one row at a time.
//!
//! Candidates collect in a buffer. When it is full, quickselect (Hoare, 1961) keeps the best `k`, the worst of which is
//! from then on a threshold that most elements fail, a vector at a time. A sort is a top-k whose buffer never fills.

use ferrule_runtime::Result;
use ferrule_runtime::tensor_core::limits;

use crate::binder::Binder;
use crate::frame::{Frame, Launch, launch};
use crate::number::{Number, with_number};

/// The elements that are compared with the threshold at once.
const BLOCK: usize = 64;

/// The most entries that are sorted between two polls for an interrupt.
const MAX_RUN: usize = 1 << 18;

/// A sort key above an index, so that equal elements keep their order.
trait Entry: Ord + Copy {
    fn new(key: u64, index: usize) -> Self;
    fn index(self) -> usize;
}

impl Entry for u64 {
    fn new(key: u64, index: usize) -> Self {
        key << 32 | index as u64
    }

    fn index(self) -> usize {
        self as u32 as usize
    }
}

impl Entry for u128 {
    fn new(key: u64, index: usize) -> Self {
        u128::from(key) << 64 | index as u128
    }

    fn index(self) -> usize {
        self as usize
    }
}

pub(super) fn bind(binder: Binder<'_>, descending: bool) -> Result<Box<dyn Launch>> {
    let input = binder.input(0)?;
    let is_short = input.layout.shape().last().is_some_and(|&len| u32::try_from(len).is_ok());
    with_number!(input.dtype, T => if size_of::<T>() <= 4 && is_short {
        bind_as::<T, u64>(binder, descending)?
    } else {
        bind_as::<T, u128>(binder, descending)?
    })
}

fn bind_as<T: Number, E: Entry>(binder: Binder<'_>, descending: bool) -> Result<Box<dyn Launch>> {
    let input = binder.input(0)?;
    let output = binder.output()?;
    let (k, _) = binder.rows()?;
    let len = input.layout.shape().last().copied().unwrap_or(1);
    Ok(launch(move |frame| {
        let values = frame.values::<T>(&input);
        frame.fill(&output, k, len + 32 * k, |first, results: &mut [i64]| {
            let (mut entries, _charge) = limits::reserve::<E>(len.min(2 * k + 2 * BLOCK))?;
            for (row, indices) in values[first * len..].chunks(len).zip(results.chunks_mut(k)) {
                entries.clear();
                collect(frame, row, k, descending, &mut entries);
                keep_best(&mut entries, k);
                sort(frame, &mut entries);
                for (index, entry) in indices.iter_mut().zip(&entries) {
                    *index = entry.index() as i64;
                }
            }
            Ok(())
        })
    }))
}

/// Adds candidates, among which are the best `k` of the row.
fn collect<T: Number, E: Entry>(frame: &Frame<'_>, row: &[T], k: usize, descending: bool, entries: &mut Vec<E>) {
    let flip = if descending { u64::MAX } else { 0 };
    let mut threshold = None::<T>;
    for (number, block) in row.chunks(BLOCK).enumerate() {
        if frame.should_stop(number, BLOCK) {
            return;
        }
        let entry = |(i, value): (usize, &T)| E::new(value.sort_key() ^ flip, number * BLOCK + i);
        match threshold {
            None => entries.extend(block.iter().enumerate().map(entry)),
            Some(threshold) => {
                let fails = |value: T| if descending { value <= threshold } else { value >= threshold };
                if block.iter().fold(true, |all, &value| all & fails(value)) {
                    continue;
                }
                entries.extend(block.iter().enumerate().filter(|(_, value)| !fails(**value)).map(entry));
            }
        }
        if entries.len() >= 2 * k + BLOCK / 2 {
            keep_best(entries, k);
            threshold = Some(row[entries[k - 1].index()]);
        }
    }
}

/// Keeps the least `k` entries, with the greatest of them last.
fn keep_best<E: Entry>(entries: &mut Vec<E>, k: usize) {
    if entries.len() > k {
        entries.select_nth_unstable(k - 1);
        entries.truncate(k);
    }
}

/// Splits at medians until the pieces are short, so that an interrupt need not wait for the whole.
fn sort<E: Entry>(frame: &Frame<'_>, entries: &mut [E]) {
    if entries.len() <= MAX_RUN {
        return entries.sort_unstable();
    }
    frame.context.poller.poll();
    if !frame.should_stop(0, 1) {
        let (less, _, greater) = entries.select_nth_unstable(entries.len() / 2);
        sort(frame, less);
        sort(frame, greater);
    }
}
