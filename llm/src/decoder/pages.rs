//! Handing out the slots of a KV cache, a page at a time. Sequences with a common prefix share its pages.

use std::collections::BTreeSet;

/// The slots of a page. They lie side by side, so that a sequence reads long runs of memory.
pub(super) const PAGE: usize = 32;

/// The pages of a cache. The first is never handed out, since slot 0 must stay zero.
pub(super) struct Pages {
    /// For each page, the sequences that hold it.
    holders: Vec<usize>,
    free: BTreeSet<usize>,
}

/// The slots of one sequence.
#[derive(Default)]
pub(super) struct Slots {
    /// One for each position.
    pub(super) all: Vec<i32>,
    /// The slots after the last one that it may write. A page that it has only shared has none.
    spare: usize,
}

impl Slots {
    fn pages(&self) -> impl Iterator<Item = usize> {
        self.all.chunk_by(|a, b| *a as usize / PAGE == *b as usize / PAGE).map(|run| run[0] as usize / PAGE)
    }

    /// The new pages that so many more positions need.
    pub(super) fn pages_for(&self, positions: usize) -> usize {
        positions.saturating_sub(self.spare).div_ceil(PAGE)
    }
}

impl Pages {
    pub(super) fn new() -> Self {
        Self { holders: vec![1], free: BTreeSet::new() }
    }

    pub(super) fn count(&self) -> usize {
        self.holders.len()
    }

    pub(super) fn free(&self) -> usize {
        self.free.len()
    }

    pub(super) fn grow_to(&mut self, count: usize) {
        self.free.extend(self.count()..count);
        self.holders.resize(count, 0);
    }

    /// Gives a sequence so many more positions. [Enough pages](Slots::pages_for) must be free.
    pub(super) fn extend(&mut self, slots: &mut Slots, positions: usize) {
        for _ in 0..positions {
            let next = match slots.all.last() {
                Some(last) if slots.spare > 0 => last + 1,
                _ => {
                    let page = self.free.pop_first().expect("the caller has made room");
                    self.holders[page] = 1;
                    slots.spare = PAGE;
                    (page * PAGE) as i32
                }
            };
            slots.all.push(next);
            slots.spare -= 1;
        }
    }

    /// The first `len` slots of a sequence, for another one to read.
    pub(super) fn share(&mut self, slots: &Slots, len: usize) -> Slots {
        let shared = Slots { all: slots.all[..len].to_vec(), spare: 0 };
        for page in shared.pages() {
            self.holders[page] += 1;
        }
        shared
    }

    pub(super) fn release(&mut self, slots: &Slots) {
        for page in slots.pages() {
            self.holders[page] -= 1;
            if self.holders[page] == 0 {
                self.free.insert(page);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shared_page_is_not_written_and_is_freed_with_its_last_holder() {
        let mut pages = Pages::new();
        pages.grow_to(5);
        let mut first = Slots::default();
        pages.extend(&mut first, 40);
        let mut second = pages.share(&first, 35);
        pages.extend(&mut second, 1);
        pages.extend(&mut first, 1);
        assert_eq!([first.all[40], second.all[34], second.all[35]], [72, 66, 96]);
        pages.release(&first);
        assert_eq!(pages.free(), 1);
        pages.release(&second);
        assert_eq!(pages.free(), 4);
    }
}
