//! Strided copies and transposes.

use crate::memory::Plane;

/// Copies `rows` by `columns` elements of `width` bytes, which is 1, 2, 4 or 8.
///
/// # Safety
/// Both planes are valid for that many elements, and do not overlap.
pub unsafe fn copy_plane(from: Plane, to: Plane, rows: usize, columns: usize, width: usize) {
    let copy = match width {
        1 => copy::<u8>,
        2 => copy::<u16>,
        4 => copy::<u32>,
        _ => copy::<u64>,
    };
    // SAFETY: the caller upholds this function's contract.
    unsafe { copy(from, to, rows, columns) }
}

unsafe fn copy<T: Copy>(from: Plane, to: Plane, rows: usize, columns: usize) {
    let both_adjacent = from.column_stride == 1 && to.column_stride == 1;
    // SAFETY: every access is to an element of the caller's planes.
    unsafe {
        if both_adjacent && from.row_stride == columns as isize && to.row_stride == columns as isize {
            from.start.0.copy_to_nonoverlapping(to.start.0, rows * columns * size_of::<T>());
        } else if both_adjacent && columns >= 8 {
            for row in 0..rows {
                from.at::<T>(row, 0)
                    .cast::<u8>()
                    .copy_to_nonoverlapping(to.at::<T>(row, 0).cast(), columns * size_of::<T>());
            }
        } else if size_of::<T>() == 4 && from.row_stride == 1 && to.column_stride == 1 && rows >= 4 && columns >= 4 {
            transpose(from, to, rows, columns);
        } else if columns < 8 && rows > columns {
            one_by_one::<T>(from.transposed(), to.transposed(), columns, rows);
        } else {
            one_by_one::<T>(from, to, rows, columns);
        }
    }
}

unsafe fn one_by_one<T: Copy>(from: Plane, to: Plane, rows: usize, columns: usize) {
    for row in 0..rows {
        // SAFETY: the caller upholds this function's contract.
        unsafe {
            if from.column_stride == 0 && to.column_stride == 1 {
                let value = from.at::<T>(row, 0).read_unaligned();
                let start = to.at::<T>(row, 0);
                let mut filled = columns.min(64);
                for column in 0..filled {
                    start.add(column).write_unaligned(value);
                }
                // The library's copy has the processor's widest stores.
                while filled < columns {
                    let count = filled.min(columns - filled);
                    start.cast::<u8>().copy_to_nonoverlapping(start.add(filled).cast(), count * size_of::<T>());
                    filled += count;
                }
            } else {
                for column in 0..columns {
                    to.at::<T>(row, column).write_unaligned(from.at::<T>(row, column).read_unaligned());
                }
            }
        }
    }
}

/// Copies a column-major plane of 32-bit elements to a row-major one, in blocks of 4 × 4. The last block of each
/// direction overlaps the one before, so there is no remainder.
///
/// A band of 16 rows reads whole cache lines. Rows that are a multiple of a page apart share a cache set, which holds fewer.
unsafe fn transpose(from: Plane, to: Plane, rows: usize, columns: usize) {
    let band = if to.row_stride % 1024 == 0 { 4 } else { 16 };
    for first in (0..rows).step_by(band) {
        for column in (0..columns).step_by(4).map(|column| column.min(columns - 4)) {
            for row in (first..rows.min(first + band)).step_by(4).map(|row| row.min(rows - 4)) {
                // SAFETY: the block lies in the caller's planes.
                unsafe {
                    let block =
                        [0, 1, 2, 3].map(|i| from.at::<f32>(row, column + i).cast::<[f32; 4]>().read_unaligned());
                    for (i, line) in transposed(block).into_iter().enumerate() {
                        to.at::<f32>(row + i, column).cast::<[f32; 4]>().write_unaligned(line);
                    }
                }
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn transposed(block: [[f32; 4]; 4]) -> [[f32; 4]; 4] {
    let [mut a, mut b, mut c, mut d] = bytemuck::cast(block);
    // SAFETY: SSE is part of x86-64.
    unsafe { std::arch::x86_64::_MM_TRANSPOSE4_PS(&mut a, &mut b, &mut c, &mut d) };
    bytemuck::cast([a, b, c, d])
}

#[cfg(not(target_arch = "x86_64"))]
#[inline(always)]
fn transposed(block: [[f32; 4]; 4]) -> [[f32; 4]; 4] {
    [0, 1, 2, 3].map(|i| block.map(|line| line[i]))
}
