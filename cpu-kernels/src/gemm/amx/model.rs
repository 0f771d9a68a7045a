//! A software model of the tile instructions, so that the tile kernel is tested on processors without AMX too.

use super::tiles::Tiles;
use super::{TILE_ROWS, TILE_WORDS};

type Tile = [[u32; TILE_WORDS]; TILE_ROWS];

pub(super) struct Model([Tile; 8]);

/// The instructions take subnormal numbers for zero.
fn flushed(x: f32) -> f32 {
    if x.is_subnormal() { 0f32.copysign(x) } else { x }
}

/// The products of the even and of the odd elements are summed apart, and then added to `sum`.
fn dot_bf16(sum: u32, words: impl Iterator<Item = (u32, u32)>) -> u32 {
    let halves = |word: u32| [word << 16, word & 0xffff_0000].map(|bits| flushed(f32::from_bits(bits)));
    let mut sums = [0.0; 2];
    for (left, right) in words {
        for ((sum, left), right) in sums.iter_mut().zip(halves(left)).zip(halves(right)) {
            *sum = flushed(left.mul_add(right, *sum));
        }
    }
    flushed(f32::from_bits(sum) + flushed(sums[0] + sums[1])).to_bits()
}

fn dot_int8(sum: u32, words: impl Iterator<Item = (u32, u32)>) -> u32 {
    let bytes = words.flat_map(|(left, right)| left.to_le_bytes().into_iter().zip(right.to_le_bytes()));
    bytes.fold(sum, |sum, (left, right)| sum.wrapping_add_signed(i32::from(left) * i32::from(right as i8)))
}

impl Tiles for Model {
    unsafe fn configure() -> Self {
        Self(Default::default())
    }

    fn zero<const TILE: u8>(&mut self) {
        self.0[usize::from(TILE)] = Tile::default();
    }

    unsafe fn load<const TILE: u8>(&mut self, from: *const f32, stride: usize) {
        for (index, row) in self.0[usize::from(TILE)].iter_mut().enumerate() {
            // SAFETY: the caller upholds this function's contract.
            *row = unsafe { from.byte_add(index * stride).cast::<[u32; TILE_WORDS]>().read_unaligned() };
        }
    }

    unsafe fn stream<const TILE: u8>(&mut self, from: *const f32, stride: usize) {
        // SAFETY: the caller upholds this function's contract.
        unsafe { self.load::<TILE>(from, stride) }
    }

    unsafe fn store<const TILE: u8>(&mut self, to: *mut f32, stride: isize) {
        for (index, &row) in (0..).zip(&self.0[usize::from(TILE)]) {
            // SAFETY: the caller upholds this function's contract.
            unsafe { to.byte_offset(index * stride).cast::<[u32; TILE_WORDS]>().write_unaligned(row) };
        }
    }

    fn multiply<const INT8: bool, const SUMS: u8, const LEFT: u8, const RIGHT: u8>(&mut self) {
        let left = self.0[usize::from(LEFT)];
        let right = self.0[usize::from(RIGHT)];
        for (sums, row) in self.0[usize::from(SUMS)].iter_mut().zip(left) {
            for (column, sum) in sums.iter_mut().enumerate() {
                let words = row.into_iter().zip(right.iter().map(|row| row[column]));
                *sum = if INT8 { dot_int8(*sum, words) } else { dot_bf16(*sum, words) };
            }
        }
    }
}
