//! The container of a module's file: a header, the manifest, the weights, and a checksum of all three.

use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;

use ferrule_tensor_core::{Bytes, MappedFile, Tensor};
use xxhash_rust::xxh3::Xxh3;

use super::Reason;

/// The format of the modules that this release writes. It reads that and all earlier ones.
pub const FORMAT_VERSION: u64 = 3;

/// The sections start at multiples of this: a cache line, and the widest SIMD vector.
pub(super) const ALIGNMENT: usize = 64;

const MAGIC: &[u8; 8] = b"\x89FERRULE";
/// The magic bytes, the version, and the lengths of the manifest and the weights.
const HEADER: usize = 32;
const CHECKSUM: usize = 8;

/// Whether the file at `path` starts as a module does, or is named as one.
pub fn is_module(path: impl AsRef<Path>) -> bool {
    let path = path.as_ref();
    let mut start = [0; MAGIC.len()];
    // Opening a named pipe would wait for ever.
    let is_read = path.is_file() && File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok();
    is_read && start == *MAGIC || path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("ferrule"))
}

/// Whether `bytes` start as a module does.
pub fn has_module_header(bytes: &[u8]) -> bool {
    bytes.starts_with(MAGIC)
}

/// The weights are `weights_header` and then the bytes of `tensors`.
pub(super) fn write(
    out: &mut dyn Write,
    mut manifest: Vec<u8>,
    weights_header: &[u8],
    tensors: &[&Tensor],
) -> Result<(), Reason> {
    manifest.resize((HEADER + manifest.len()).next_multiple_of(ALIGNMENT) - HEADER, b' ');
    let weights = weights_header.len() + tensors.iter().map(|tensor| tensor.bytes().len()).sum::<usize>();
    let numbers = [FORMAT_VERSION, manifest.len() as u64, weights as u64].map(u64::to_le_bytes);
    let mut checksum = Xxh3::new();
    let mut put = |bytes: &[u8]| {
        checksum.update(bytes);
        out.write_all(bytes)
    };
    for section in [MAGIC, numbers.as_flattened(), &manifest, weights_header] {
        put(section)?;
    }
    for tensor in tensors {
        let written = put(tensor.bytes());
        tensor.check_unchanged()?;
        written?;
        tensor.evict();
    }
    Ok(out.write_all(&checksum.digest().to_le_bytes())?)
}

/// The manifest and the weights of a file, after checking its length and checksum.
pub(super) fn read(bytes: &Bytes, file: Option<&MappedFile>) -> Result<(Bytes, Bytes), Reason> {
    if bytes.is_empty() {
        return Err("the file is empty".into());
    }
    if !bytes.starts_with(&MAGIC[..bytes.len().min(MAGIC.len())]) {
        return Err("it is not a ferrule module".into());
    }
    let &[_, version, manifest, weights, ..] = bytes.as_chunks::<8>().0 else {
        return Err("the module is cut short inside its header".into());
    };
    let [version, manifest, weights] = [version, manifest, weights].map(u64::from_le_bytes);
    match version {
        0 => return Err("the module is damaged: its format version is 0".into()),
        1..=FORMAT_VERSION => {}
        _ => {
            let newest = format!("ferrule {} reads up to version {FORMAT_VERSION}", env!("CARGO_PKG_VERSION"));
            return Err(format!("the module has the newer format version {version}, and {newest}").into());
        }
    }
    let stated = u128::from(manifest) + u128::from(weights) + (HEADER + CHECKSUM) as u128;
    let actual = bytes.len();
    if stated != actual as u128 {
        return Err(format!("the module is cut short or damaged: it has {actual} bytes instead of {stated}").into());
    }
    let middle = HEADER + manifest as usize;
    let end = actual - CHECKSUM;
    let mut checksum = Xxh3::new();
    match file {
        Some(file) => file.scan(&bytes[..end], |chunk| checksum.update(chunk))?,
        None => checksum.update(&bytes[..end]),
    }
    if bytes[end..] != checksum.digest().to_le_bytes() {
        return Err("the module is damaged: its checksum does not match".into());
    }
    Ok((bytes.slice(HEADER..middle), bytes.slice(middle..end)))
}
