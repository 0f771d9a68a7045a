//! The content of an entry's file: the XXH3 of all that follows, the key's length, the key and the value.

use xxhash_rust::xxh3::xxh3_64;

/// The caller's key behind ferrule's version, since another version compiles other kernels.
pub(super) fn full_key(key: &[u8]) -> Vec<u8> {
    [concat!("ferrule ", env!("CARGO_PKG_VERSION"), "\0").as_bytes(), key].concat()
}

pub(super) fn content(key: &[u8], value: &[u8]) -> Vec<u8> {
    let mut content = [&[0; 8], &(key.len() as u64).to_le_bytes(), key, value].concat();
    let checksum = xxh3_64(&content[8..]);
    content[..8].copy_from_slice(&checksum.to_le_bytes());
    content
}

/// The value, if the content is whole and has this very key.
pub(super) fn value(mut content: Vec<u8>, key: &[u8]) -> Option<Vec<u8>> {
    let (checksum, checked) = content.split_first_chunk()?;
    let value = checked.strip_prefix(&(key.len() as u64).to_le_bytes())?.strip_prefix(key)?;
    let start = content.len() - value.len();
    (u64::from_le_bytes(*checksum) == xxh3_64(checked)).then(|| content.split_off(start))
}
