//! Structure-aware mutators: they change a file's content, and keep its framing and checksums valid.
//!
//! Each mutator takes a file and a donor for crossover, which is the file itself or another of the corpus. It returns
//! `None` for a file that it cannot parse, and libFuzzer then mutates raw bytes.

mod edges;
mod json;
pub mod protobuf;
mod text;

use std::io::{Cursor, Read, Write};

use fastrand::Rng;
use xxhash_rust::xxh3::xxh3_64;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

/// The form of each mutator.
pub type Mutator = fn(file: &[u8], donor: &[u8], &mut Rng) -> Option<Vec<u8>>;

/// What `mutator` makes of `file`. Now and then it gives nothing, so that the framing is tried too.
pub fn apply(mutator: Mutator, file: &[u8], donor: Option<&[u8]>, seed: u32) -> Option<Vec<u8>> {
    let mut rng = Rng::with_seed(seed.into());
    if donor.is_none() && rng.u8(..12) == 0 { None } else { mutator(file, donor.unwrap_or(file), &mut rng) }
}

/// Puts a file into libFuzzer's buffer if it fits, and gives its length.
pub fn store(file: Option<Vec<u8>>, buffer: &mut [u8]) -> Option<usize> {
    let file = file?;
    buffer.get_mut(..file.len())?.copy_from_slice(&file);
    Some(file.len())
}

/// Changes an ONNX model or its inputs.
pub fn onnx(file: &[u8], donor: &[u8], rng: &mut Rng) -> Option<Vec<u8>> {
    protobuf::mutate(protobuf::MessageKind::Model, file, donor, rng)
}

/// Gives one of the numbers in a GGUF file's header another value. A file that keeps its length keeps its framing.
pub fn gguf(file: &[u8], _donor: &[u8], rng: &mut Rng) -> Option<Vec<u8>> {
    let is_small_number = |&place: &usize| file[place] != 0 && file[place + 1..place + 4] == [0; 3];
    let places: Vec<usize> = (0..file.len().saturating_sub(4)).filter(is_small_number).collect();
    let place = rng.choice(places)?;
    let old = u32::from(file[place]);
    let new = rng.choice([0, 1, old - 1, old + 1, old * 2, old / 2, 1 << 16, 1 << 31, u32::MAX])?;
    Some([&file[..place], &new.to_le_bytes(), &file[place + 4..]].concat())
}

/// Changes a module's manifest or its weights, and recomputes its checksum.
pub fn module(file: &[u8], donor: &[u8], rng: &mut Rng) -> Option<Vec<u8>> {
    let (manifest, weights) = sections(file)?;
    let (other_manifest, other_weights) = sections(donor)?;
    let (manifest, weights) = match rng.u8(..8) {
        0 => (manifest.into(), safetensors(weights, other_weights, rng)?),
        _ => (json::mutate(manifest, other_manifest, rng)?, weights.into()),
    };
    let lengths = [&manifest, &weights].map(|section: &Vec<u8>| (section.len() as u64).to_le_bytes());
    let sealed = [&file[..16], lengths.as_flattened(), &manifest, &weights].concat();
    Some([&sealed[..], &xxh3_64(&sealed).to_le_bytes()].concat())
}

fn sections(module: &[u8]) -> Option<(&[u8], &[u8])> {
    let (lengths, rest) = module.get(16..module.len().checked_sub(8)?)?.split_at_checked(16)?;
    rest.split_at_checked(usize::from_le_bytes(*lengths.first_chunk()?))
}

/// The formats of tensor files.
#[derive(Clone, Copy)]
pub(crate) enum TensorFormat {
    Npy,
    Npz,
    Safetensors,
    Protobuf,
}

impl TensorFormat {
    pub(crate) fn of(file: &[u8]) -> Self {
        match file {
            [0x93, ..] => Self::Npy,
            [b'P', b'K', ..] => Self::Npz,
            [_, _, _, _, _, _, _, _, b'{', ..] => Self::Safetensors,
            _ => Self::Protobuf,
        }
    }

    pub(crate) fn extension(self) -> &'static str {
        ["npy", "npz", "safetensors", "pb"][self as usize]
    }
}

/// Changes a file of tensors. A zip archive's own fields are left to the changes of bytes, so those are more common.
pub fn tensors(file: &[u8], donor: &[u8], rng: &mut Rng) -> Option<Vec<u8>> {
    match TensorFormat::of(file) {
        _ if rng.u8(..3) == 0 => None,
        TensorFormat::Npy => npy(file, donor, rng),
        TensorFormat::Npz => npz(file, donor, rng),
        TensorFormat::Safetensors => safetensors(file, donor, rng),
        TensorFormat::Protobuf if file.starts_with(b"\n") => {
            protobuf::mutate(protobuf::MessageKind::Sequence, file, donor, rng)
        }
        TensorFormat::Protobuf => protobuf::mutate(protobuf::MessageKind::Tensor, file, donor, rng),
    }
}

fn npy(file: &[u8], donor: &[u8], rng: &mut Rng) -> Option<Vec<u8>> {
    let (start, rest) = file.split_at_checked(10)?;
    let (header, elements) = rest.split_at_checked(u16::from_le_bytes(*start.last_chunk()?).into())?;
    let header = text::mutate(header, &donor[..donor.len().min(128)], rng)?;
    Some([&start[..8], &u16::try_from(header.len()).ok()?.to_le_bytes(), &header, elements].concat())
}

fn npz(file: &[u8], donor: &[u8], rng: &mut Rng) -> Option<Vec<u8>> {
    let mut old = ZipArchive::new(Cursor::new(file)).ok()?;
    let mut new = ZipWriter::new(Cursor::new(Vec::new()));
    let method = *rng.choice(&[CompressionMethod::Stored, CompressionMethod::Deflated])?;
    for index in 0..old.len() {
        let member = old.by_index(index).ok()?;
        let mut content = Vec::new();
        let options = SimpleFileOptions::default().compression_method(method).large_file(rng.bool());
        new.start_file(member.name().ok()?, options).ok()?;
        member.take(1 << 16).read_to_end(&mut content).ok()?;
        new.write_all(&if rng.bool() { npy(&content, donor, rng)? } else { content }).ok()?;
    }
    Some(new.finish().ok()?.into_inner())
}

fn safetensors(file: &[u8], donor: &[u8], rng: &mut Rng) -> Option<Vec<u8>> {
    fn parts(file: &[u8]) -> Option<(&[u8], &[u8])> {
        let (length, rest) = file.split_first_chunk()?;
        rest.split_at_checked(usize::from_le_bytes(*length))
    }
    let (header, mut elements) = parts(file).map(|(header, elements)| (header, elements.to_vec()))?;
    if rng.bool() {
        edges::overwrite(&mut elements, 1 << rng.u8(..4), false, rng);
        return Some([&file[..8], header, &elements].concat());
    }
    let header = json::mutate(header, parts(donor).map_or(header, |(other, _)| other), rng)?;
    Some([&(header.len() as u64).to_le_bytes()[..], &header, &elements].concat())
}

/// Changes the words and numbers of a tuning result.
pub fn cache(file: &[u8], donor: &[u8], rng: &mut Rng) -> Option<Vec<u8>> {
    if rng.bool() { text::mutate(file, donor, rng) } else { None }
}

/// Changes the words and numbers of a cluster's description.
pub fn cluster(file: &[u8], donor: &[u8], rng: &mut Rng) -> Option<Vec<u8>> {
    if rng.u8(..4) > 0 { text::mutate(file, donor, rng) } else { None }
}
