//! 128-bit hashes, which are wide enough to serve as cache keys without comparing what they hash.

use std::hash::{Hash, Hasher};

use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Fingerprint(u128);

/// Buffers bytes, since hashing them all at once is much faster.
pub(super) struct Fingerprinter(Vec<u8>);

impl Fingerprinter {
    pub(super) fn new() -> Self {
        Self(Vec::with_capacity(256))
    }

    pub(super) fn add(&mut self, value: impl Hash) {
        value.hash(self);
    }

    pub(super) fn fingerprint(&self) -> Fingerprint {
        Fingerprint(xxh3_128(&self.0))
    }
}

impl Hasher for Fingerprinter {
    fn write(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    fn finish(&self) -> u64 {
        xxh3_64(&self.0)
    }
}
