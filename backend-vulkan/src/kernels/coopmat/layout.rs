//! Which thread holds which element of a fragment.
//!
//! Vulkan does not say, so a [probe](super::probe) asks the device. A kernel that knows can keep values in registers
//! between two GEMMs. It handles the layouts in which each bit of a thread's
//! number, and of an element's number in that thread, stands for one bit of a row or of a column. See Zhou et al., "Linear
//! Layouts" (2025).

use cubecl::prelude::*;

pub(crate) const ROWS: usize = 0;
pub(crate) const COLUMNS: usize = 1;

/// A fragment has at most 256 elements.
const MAX_BITS: usize = 8;

/// The layouts of a product's left operand and of its sums.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Layouts {
    pub(crate) left: FragmentLayout,
    pub(crate) sums: FragmentLayout,
}

/// What each bit adds to the row and to the column. The unused bits at the end add nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct FragmentLayout {
    lanes: [[u8; 2]; MAX_BITS],
    elements: [[u8; 2]; MAX_BITS],
}

impl FragmentLayout {
    /// From the row-major place of each element of each thread, in a fragment with so many `columns`. It is `None`
    /// unless the layout is linear, and holds each place once.
    pub(crate) fn new(places: &[usize], subgroup: usize, columns: usize) -> Option<Self> {
        let len = places.len() / subgroup;
        let step = |number: usize| [places[number] / columns, places[number] % columns].map(|step| step as u8);
        let steps = |count: usize, stride: usize| {
            std::array::from_fn(|bit| if (1 << bit) < count { step(stride << bit) } else { [0; 2] })
        };
        let layout = Self { lanes: steps(subgroup, len), elements: steps(len, 1) };
        let place = |number: usize| {
            let [row, column] = [ROWS, COLUMNS]
                .map(|axis| offset(&layout.lanes, number / len, axis) + offset(&layout.elements, number % len, axis));
            row * columns + column
        };
        let mut sorted = places.to_vec();
        sorted.sort_unstable();
        let is_linear = places.iter().enumerate().all(|(number, &own)| place(number) == own);
        (is_linear && sorted.into_iter().eq(0..places.len())).then_some(layout)
    }

    /// The elements of a thread.
    pub(crate) fn len(self) -> usize {
        1 << self.elements.iter().filter(|step| **step != [0; 2]).count()
    }

    /// How far an element lies from its thread's first along an axis.
    pub(crate) fn element(self, index: usize, axis: usize) -> usize {
        offset(&self.elements, index, axis)
    }

    /// The element that lies so far from its thread's first.
    pub(crate) fn index(self, row: usize, column: usize) -> Option<usize> {
        (0..self.len()).find(|&index| self.element(index, ROWS) == row && self.element(index, COLUMNS) == column)
    }

    /// The distinct such distances along an axis, in ascending order.
    pub(crate) fn offsets(self, axis: usize) -> Vec<usize> {
        let mut offsets: Vec<_> = (0..self.len()).map(|index| self.element(index, axis)).collect();
        offsets.sort_unstable();
        offsets.dedup();
        offsets
    }

    /// What each bit of a thread's number adds along an axis.
    pub(crate) fn lane_steps(self, axis: usize) -> [usize; MAX_BITS] {
        self.lanes.map(|step| step[axis].into())
    }

    /// Whether each thread holds the same places in both.
    pub(crate) fn matches(self, other: Self) -> bool {
        self.lanes == other.lanes && [ROWS, COLUMNS].iter().all(|&axis| self.offsets(axis) == other.offsets(axis))
    }
}

fn offset(steps: &[[u8; 2]; MAX_BITS], number: usize, axis: usize) -> usize {
    (0..MAX_BITS).map(|bit| (number >> bit & 1) * usize::from(steps[bit][axis])).sum()
}

/// A renumbering of a fragment's columns, after which each thread's own are neighbours.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ColumnOrder {
    layout: FragmentLayout,
}

impl ColumnOrder {
    pub(crate) fn new(layout: FragmentLayout) -> Self {
        Self { layout }
    }

    /// The columns of a thread.
    pub(crate) fn run(self) -> usize {
        self.layout.offsets(COLUMNS).len()
    }

    /// The new number of a `column`.
    fn of(self, column: usize) -> usize {
        let own_bits = self.layout.element(self.layout.len() - 1, COLUMNS);
        gathered(column, !own_bits) * self.run() + gathered(column, own_bits)
    }

    /// What each bit of a column adds to its new number. The higher bits of an index add what they did.
    pub(crate) fn steps(self) -> [usize; MAX_BITS] {
        std::array::from_fn(|bit| self.of(1 << bit))
    }

    /// What each bit of a thread's number adds to it.
    pub(crate) fn lane_steps(self) -> [usize; MAX_BITS] {
        self.layout.lane_steps(COLUMNS).map(|step| self.of(step))
    }
}

/// The bits of `index` that are in `mask`, moved together.
fn gathered(index: usize, mask: usize) -> usize {
    (0..MAX_BITS).rev().filter(|bit| mask >> bit & 1 == 1).fold(0, |bits, bit| bits << 1 | index >> bit & 1)
}

/// The sum of the `steps` of the bits that are set in `number`.
#[cube]
#[allow(clippy::needless_range_loop, reason = "a kernel unrolls only ranges")]
pub(super) fn spread(number: usize, #[comptime] steps: [usize; MAX_BITS]) -> usize {
    let mut sum = 0usize;
    #[unroll]
    for bit in 0..MAX_BITS {
        if comptime![steps[bit] > 0] {
            sum += ((number >> bit) & 1) * comptime![steps[bit]];
        }
    }
    crate::access::snapshot::<usize>(sum)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The sums of `mma.m16n8k16` twice, as the PTX manual gives them.
    fn pairs() -> Vec<usize> {
        let place =
            |lane: usize, index: usize| 16 * (lane / 4 + index / 2 % 2 * 8) + lane % 4 * 2 + index % 2 + index / 4 * 8;
        (0..256).map(|number| place(number / 8, number % 8)).collect()
    }

    #[test]
    fn only_linear_layouts_without_repeats_are_taken() {
        let mut places = pairs();
        let layout = FragmentLayout::new(&places, 32, 16).unwrap();
        assert_eq!((layout.offsets(ROWS), layout.offsets(COLUMNS)), (vec![0, 8], vec![0, 1, 8, 9]));
        places.swap(27, 99);
        assert_eq!(FragmentLayout::new(&places, 32, 16), None);
        let repeated: Vec<_> = (0..256).map(|number| number % 128).collect();
        assert_eq!(FragmentLayout::new(&repeated, 32, 16), None);
    }

    #[test]
    fn the_order_of_columns_is_a_permutation_that_gives_each_thread_a_run() {
        let order = ColumnOrder::new(FragmentLayout::new(&pairs(), 32, 16).unwrap());
        assert_eq!([2, 3, 10, 11, 18].map(|column| order.of(column)), [4, 5, 6, 7, 20]);
        let mut all: Vec<_> = (0..64).map(|column| order.of(column)).collect();
        all.sort_unstable();
        assert!(all.into_iter().eq(0..64));
    }
}
