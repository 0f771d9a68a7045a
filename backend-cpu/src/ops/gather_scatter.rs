//! Gather and scatter. Every index is checked before any is used.

use ferrule_runtime::Result;
use ferrule_runtime::graph::{BinaryOp, DType, Error};

use crate::binder::Binder;
use crate::frame::{Frame, Launch, launch};
use crate::number::{Number, with_number};
use crate::view::View;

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
        let shape = data.layout.shape();
        let outer = shape[..axis].iter().product();
        let size = shape[axis];
        let inner = shape[axis + 1..].iter().product();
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
        let size = self.size as i64;
        for number in 0..self.count {
            let index = self.index(frame, number);
            if !(-size..size).contains(&index) {
                return Err(Error::Invalid(format!("index {index} is out of range for a size of {size}")).into());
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

pub(crate) fn bind_gather(binder: Binder<'_>, axis: usize) -> Result<Box<dyn Launch>> {
    let table = IndexedTensor::new(binder.input(0)?, binder.input(1)?, axis);
    let output = binder.output()?;
    let gather = match output.dtype.bytes() {
        1 => gather::<u8>,
        2 => gather::<u16>,
        4 => gather::<u32>,
        _ => gather::<u64>,
    };
    Ok(launch(move |frame| {
        table.check(frame)?;
        gather(&table, &output, frame);
        Ok(())
    }))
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
            unsafe {
                match inner {
                    1 => to.write(from.read_unaligned()),
                    _ => from.cast::<u8>().copy_to_nonoverlapping(to.cast(), inner * size_of::<T>()),
                }
            }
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
