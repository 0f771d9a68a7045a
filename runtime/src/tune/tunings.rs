//! The results of tuning, in memory.

use std::collections::BTreeMap;
use std::sync::Arc;

use ferrule_tensor_core::sync::Mutex;

/// The most results that searches keep in memory, as a server may see ever new sizes. Later ones are only on disk.
const MAX_ENTRIES: usize = 1 << 16;

/// The winner for each problem, as text that a module can store. Clones share their entries.
///
/// A key holds the device, its driver and ferrule's version, so an entry from elsewhere is never used.
#[derive(Clone, Debug, Default)]
pub struct Tunings(Arc<Mutex<BTreeMap<String, String>>>);

impl Tunings {
    /// All keys with their results, in order.
    pub fn entries(&self) -> Vec<(String, String)> {
        self.0.lock().clone().into_iter().collect()
    }

    /// Adds entries that [`entries`](Self::entries) gave.
    pub fn extend(&self, entries: impl IntoIterator<Item = (String, String)>) {
        self.0.lock().extend(entries);
    }

    /// Whether there is no entry.
    pub fn is_empty(&self) -> bool {
        self.0.lock().is_empty()
    }

    pub(super) fn store(&self, key: &str, entry: String) {
        let mut entries = self.0.lock();
        if entries.len() < MAX_ENTRIES {
            entries.insert(key.into(), entry);
        }
    }

    pub(super) fn get(&self, key: &str) -> Option<String> {
        self.0.lock().get(key).cloned()
    }
}
