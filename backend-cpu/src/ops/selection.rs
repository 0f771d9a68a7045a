//! Stream compaction, and the search for repeated rows in a hash table with linear probing.

use std::hash::{BuildHasher, RandomState};

use ferrule_runtime::Result;
use ferrule_runtime::tensor_core::limits;

use crate::binder::Binder;
use crate::frame::{Launch, launch};
use crate::number::{Number, with_number};

/// The flags that are turned into one mask.
const BLOCK: usize = 64;

pub(super) fn bind_compact(binder: Binder<'_>) -> Result<Box<dyn Launch>> {
    let input = binder.input(0)?;
    let output = binder.output()?;
    let (len, _) = binder.rows()?;
    Ok(launch(move |frame| {
        let flags = frame.values::<u8>(&input);
        frame.fill(&output, len, 1, |_, positions: &mut [i64]| {
            let mut slots = positions.iter_mut();
            for (number, block) in flags.chunks(BLOCK).enumerate() {
                if frame.should_stop(number, BLOCK) {
                    return Ok(());
                }
                let mut mask = bit_mask(block);
                while mask != 0
                    && let Some(slot) = slots.next()
                {
                    *slot = (number * BLOCK) as i64 + i64::from(mask.trailing_zeros());
                    mask &= mask - 1;
                }
            }
            slots.into_slice().fill(flags.len() as i64);
            Ok(())
        })
    }))
}

/// One bit for each flag. The product moves the lowest bit of each of eight bytes into the highest byte.
fn bit_mask(flags: &[u8]) -> u64 {
    let (words, rest) = flags.as_chunks::<8>();
    let last = rest.iter().rfold(0, |mask, &flag| mask << 1 | u64::from(flag));
    words
        .iter()
        .rfold(last, |mask, &word| mask << 8 | u64::from_le_bytes(word).wrapping_mul(0x0102_0408_1020_4080) >> 56)
}

pub(super) fn bind_first_occurrence(binder: Binder<'_>) -> Result<Box<dyn Launch>> {
    with_number!(binder.kernel.inputs[0].dtype, T => first_occurrence::<T>(binder)?)
}

fn first_occurrence<T: Number>(binder: Binder<'_>) -> Result<Box<dyn Launch>> {
    let input = binder.input(0)?;
    let output = binder.output()?;
    let [count, width, _] = input.around(1);
    // The seed keeps any input from colliding by design. It has no bearing on the result.
    let seed = RandomState::new().hash_one(0);
    Ok(launch(move |frame| {
        let values = frame.values::<T>(&input);
        let keys = |row: usize| values[row * width..][..width].iter().map(|value| value.sort_key());
        frame.fill(&output, count, 1, |_, firsts: &mut [i64]| {
            // Each slot has a row's number plus 1, or else 0. Pages that are never touched cost nothing.
            let capacity = (count + count / 2).next_power_of_two();
            let (mut slots, _charge) =
                limits::allocate(capacity * 8, || bytemuck::try_zeroed_vec::<usize>(capacity).ok())?;
            for (row, first) in firsts.iter_mut().enumerate() {
                if frame.should_stop(row, 16 + width) {
                    break;
                }
                let mut slot = keys(row).fold(seed, |hash, key| mix(hash ^ key)) as usize % capacity;
                while slots[slot] != 0 && !keys(slots[slot] - 1).eq(keys(row)) {
                    slot = (slot + 1) % capacity;
                }
                if slots[slot] == 0 {
                    slots[slot] = row + 1;
                }
                *first = slots[slot] as i64 - 1;
            }
            Ok(())
        })
    }))
}

/// Folds the two halves of a wide product with an odd constant.
fn mix(x: u64) -> u64 {
    let product = u128::from(x) * 0x9e37_79b9_7f4a_7c15;
    product as u64 ^ (product >> 64) as u64
}
