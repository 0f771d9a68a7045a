//! Gather and scatter. A scatter checks every index before it writes, since it may update state in place.

use ferrule_cpu_kernels::memory::Address;
use ferrule_runtime::Result;
use ferrule_runtime::graph::{BinaryOp, DType, Error};

use crate::binder::Binder;
use crate::frame::{Frame, Launch, launch};
use crate::number::{Number, with_bits, with_number};
use crate::view::View;

/// The indices that are checked together, before they are used.
const CHUNK: usize = 1024;

/// A tensor as `[outer, size, inner]`, and indices into its middle axis.
struct IndexedTensor {
    data: View,
    indices: View,
    count: usize,
    outer: usize,
    size: usize,
    inner: usize,
}

impl IndexedTensor {
    fn new(data: View, indices: View, axis: usize) -> Self {
        let [outer, size, inner] = data.around(axis);
        Self { count: indices.layout.shape().elements(), data, indices, outer, size, inner }
    }

    #[inline]
    fn index(&self, frame: &Frame<'_>, number: usize) -> i64 {
        let indices = frame.start(&self.indices);
        // SAFETY: the indices are dense, and callers stay below their count.
        unsafe {
            match self.indices.dtype {
                DType::I32 => indices.at::<i32>(number).read_unaligned().into(),
                _ => indices.at::<i64>(number).read_unaligned(),
            }
        }
    }

    fn check(&self, frame: &Frame<'_>) -> Result<()> {
        if self.indices.dtype == DType::I64 && are_plain(frame, &frame.values::<i64>(&self.indices), self.size) {
            return Ok(());
        }
        let size = self.size as i64;
        for number in 0..self.count {
            let index = self.index(frame, number);
            if !(-size..size).contains(&index) {
                return Err(out_of_range(index, self.size));
            }
        }
        Ok(())
    }

    /// Where the slice starts, in the data, that index `number` names. The indices must have been checked.
    #[inline]
    fn position(&self, frame: &Frame<'_>, outer: usize, number: usize) -> usize {
        let index = self.index(frame, number);
        (outer * self.size + if index < 0 { index + self.size as i64 } else { index } as usize) * self.inner
    }
}

#[cold]
fn out_of_range(index: i64, size: usize) -> ferrule_runtime::Error {
    Error::Invalid(format!("index {index} is out of range for a size of {size}")).into()
}

/// The position that an index stands for, which may count from the end.
#[inline(always)]
fn resolve(index: impl Into<i64>, size: usize) -> Result<usize> {
    let index = index.into();
    let position = if index < 0 { index + size as i64 } else { index } as u64;
    if position < size as u64 { Ok(position as usize) } else { Err(out_of_range(index, size)) }
}

pub(crate) fn bind_gather(binder: Binder<'_>, axis: usize) -> Result<Box<dyn Launch>> {
    let table = IndexedTensor::new(binder.input(0)?, binder.input(1)?, axis);
    let output = binder.output()?;
    if table.inner == 1 {
        return bind_elements(table, output, true);
    }
    with_bits!(output.dtype, T => launch(move |frame| {
        table.check(frame)?;
        gather::<T>(&table, &output, frame);
        Ok(())
    }))
}

pub(crate) fn bind_gather_elements(binder: Binder<'_>, axis: usize) -> Result<Box<dyn Launch>> {
    bind_elements(IndexedTensor::new(binder.input(0)?, binder.input(1)?, axis), binder.output()?, false)
}

fn bind_elements(table: IndexedTensor, output: View, shares_indices: bool) -> Result<Box<dyn Launch>> {
    with_bits!(output.dtype, T => launch(move |frame| match table.indices.dtype {
        DType::I32 => gather_elements::<T, i32>(&table, &output, shares_indices, frame),
        _ => gather_elements::<T, i64>(&table, &output, shares_indices, frame),
    }))
}

/// Gathers with an index for each result, or with the same indices for each outer position.
fn gather_elements<T: Number, Index: Number + Into<i64>>(
    table: &IndexedTensor,
    output: &View,
    shares_indices: bool,
    frame: &Frame<'_>,
) -> Result<()> {
    let &IndexedTensor { size, inner, outer, .. } = table;
    let indices = frame.values::<Index>(&table.indices);
    let data = frame.start(&table.data);
    let len = output.layout.shape().elements() / outer;
    let are_shared_plain = shares_indices && are_plain(frame, &indices, size);
    frame.fill(output, inner, 2 * inner, |first, mut results: &mut [T]| {
        let mut slice = first * inner / len;
        let mut skipped = first * inner % len;
        while !results.is_empty() {
            let (own, rest) = results.split_at_mut(results.len().min(len - skipped).min(CHUNK * inner));
            let indices = &indices[skipped + if shares_indices { 0 } else { slice * len }..][..own.len()];
            let data = data.at::<T>(slice * size * inner);
            if inner == 1 && (are_shared_plain || are_plain(frame, indices, size)) {
                for (result, &index) in own.iter_mut().zip(indices) {
                    // SAFETY: the data is dense, and the index is checked.
                    *result = unsafe { data.add(index.into() as usize).read_unaligned() };
                }
            } else {
                for (results, indices) in own.chunks_mut(inner).zip(indices.chunks(inner)) {
                    for (column, (result, &index)) in results.iter_mut().zip(indices).enumerate() {
                        // SAFETY: as above.
                        *result = unsafe { data.add(resolve(index, size)? * inner + column).read_unaligned() };
                    }
                }
            }
            skipped += own.len();
            if skipped == len {
                skipped = 0;
                slice += 1;
            }
            results = rest;
        }
        Ok(())
    })
}

/// Whether all `indices` are in range without counting from the end.
#[inline]
fn are_plain<Index: Number + Into<i64>>(frame: &Frame<'_>, indices: &[Index], size: usize) -> bool {
    let mut greatest = 0;
    frame.vectorized::<f32, _>(
        #[inline(always)]
        || greatest = indices.iter().fold(0, |greatest: u64, &index| greatest.max(index.into() as u64)),
    );
    greatest < size as u64
}

fn gather<T: Copy>(table: &IndexedTensor, output: &View, frame: &Frame<'_>) {
    let data = frame.start(&table.data);
    let output = frame.start(output);
    let inner = table.inner;
    frame.context.split(table.outer * table.count, inner + 4, |slices, _| {
        let mut outer = slices.start / table.count;
        let mut number = slices.start % table.count;
        for slice in slices {
            let from = data.at::<T>(table.position(frame, outer, number));
            let to = output.at::<T>(slice * inner);
            // SAFETY: the index is checked, both tensors are dense, and each task has slices of its own.
            unsafe { from.cast::<u8>().copy_to_nonoverlapping(to.cast(), inner * size_of::<T>()) };
            number += 1;
            if number == table.count {
                outer += 1;
                number = 0;
            }
        }
    });
}

pub(crate) fn bind_scatter(binder: Binder<'_>, axis: usize, combine: Option<BinaryOp>) -> Result<Box<dyn Launch>> {
    let table = IndexedTensor::new(binder.output()?, binder.input(0)?, axis);
    let updates = binder.input(1)?;
    // Replacing only moves bits.
    let dtype = if combine.is_none() && updates.dtype.is_half() { DType::U16 } else { updates.dtype };
    let scatter = with_number!(dtype, T => scatter::<T> as fn(&IndexedTensor, &View, _, _, &Frame<'_>))?;
    let strides = match axis {
        1 => [updates.layout.strides()[0], updates.layout.strides()[1]],
        _ => [(table.count * table.inner) as isize, table.inner as isize],
    };
    Ok(launch(move |frame| {
        table.check(frame)?;
        scatter(&table, &updates, strides, combine, frame);
        Ok(())
    }))
}

/// `strides` are the updates' along the outer axes and along the indices.
fn scatter<T: Number>(
    table: &IndexedTensor,
    updates: &View,
    strides: [isize; 2],
    combine: Option<BinaryOp>,
    frame: &Frame<'_>,
) {
    let data = frame.start(&table.data);
    let updates = frame.start(updates);
    let inner = table.inner;
    if inner == 1 && table.indices.dtype == DType::I64 {
        return match combine {
            None => scatter_elements(table, updates, strides, frame, |_, new: T| new),
            Some(BinaryOp::Add) => scatter_elements(table, updates, strides, frame, T::plus),
            Some(op) => scatter_elements(table, updates, strides, frame, |old: T, new| old.fold(op, new)),
        };
    }
    // Indices may repeat, so only the outer axis is split among the threads.
    frame.context.split(table.outer, table.count * inner, |outers, _| {
        for (outer, number) in outers.flat_map(|outer| (0..table.count).map(move |number| (outer, number))) {
            let to = table.position(frame, outer, number);
            let from = updates.at::<T>(0).wrapping_offset(outer as isize * strides[0] + number as isize * strides[1]);
            if combine.is_none() && inner > 1 {
                // SAFETY: the index is checked, both rows are dense, and each task has a part of its own.
                unsafe { from.cast::<u8>().copy_to_nonoverlapping(data.at::<T>(to).cast(), inner * size_of::<T>()) };
                continue;
            }
            for i in 0..inner {
                // SAFETY: the index is checked, both rows are dense, and each task has a part of its own.
                unsafe {
                    let slot = data.at::<T>(to + i);
                    let update = from.add(i).read_unaligned();
                    slot.write(combine.map_or(update, |op| slot.read().fold(op, update)));
                }
            }
        }
    });
}

/// A scatter whose slices are single elements, and whose indices are `I64`.
fn scatter_elements<T: Number>(
    table: &IndexedTensor,
    updates: Address,
    strides: [isize; 2],
    frame: &Frame<'_>,
    combine: impl Fn(T, T) -> T + Sync,
) {
    let data = frame.start(&table.data);
    let indices = frame.values::<i64>(&table.indices);
    let size = table.size;
    frame.context.split(table.outer, table.count, |outers, _| {
        for outer in outers {
            let row = data.at::<T>(outer * size);
            let mut update = updates.at::<T>(0).wrapping_offset(outer as isize * strides[0]);
            for &index in indices.iter() {
                // SAFETY: the index is checked, and each task has rows of its own.
                unsafe {
                    let slot = row.add(if index < 0 { index + size as i64 } else { index } as usize);
                    slot.write(combine(slot.read(), update.read_unaligned()));
                }
                update = update.wrapping_offset(strides[1]);
            }
        }
    });
}
