//! A small least-recently-used (LRU) cache.

use std::collections::VecDeque;

/// A few items, the most recently used first.
pub(super) struct Lru<T> {
    items: VecDeque<T>,
    capacity: usize,
}

impl<T> Lru<T> {
    pub(super) fn new(capacity: usize) -> Self {
        Self { items: VecDeque::new(), capacity }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &T> {
        self.items.iter()
    }

    /// Gives the item that is evicted, if one has.
    pub(super) fn insert(&mut self, item: T) -> Option<T> {
        self.items.push_front(item);
        if self.items.len() > self.capacity { self.items.pop_back() } else { None }
    }

    /// Removes the first item that is `wanted`.
    pub(super) fn take(&mut self, wanted: impl Fn(&T) -> bool) -> Option<T> {
        self.items.remove(self.items.iter().position(wanted)?)
    }

    /// The first answer that an item gives, which counts as a use of it.
    pub(super) fn find_map<U>(&mut self, ask: impl Fn(&T) -> Option<U>) -> Option<U> {
        let (position, answer) = self.items.iter().enumerate().find_map(|(i, item)| Some((i, ask(item)?)))?;
        let item = self.items.remove(position)?;
        self.items.push_front(item);
        Some(answer)
    }

    /// Removes every item that is `unwanted`.
    pub(super) fn remove(&mut self, unwanted: impl Fn(&T) -> bool) -> VecDeque<T> {
        let (removed, kept) = std::mem::take(&mut self.items).into_iter().partition(unwanted);
        self.items = kept;
        removed
    }
}
