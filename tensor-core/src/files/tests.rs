use std::fs;
use std::io::{Cursor, Write};

use zip::write::SimpleFileOptions;

use super::*;
use crate::DType;

/// An `.npy` file spelled out as NumPy's documentation gives it.
fn npy_file(descr: &str, fortran: &str, shape: &str, data: &[u8]) -> Vec<u8> {
    let header = format!("{{'descr': {descr}, 'fortran_order': {fortran}, 'shape': {shape}, }}\n");
    [b"\x93NUMPY\x01\x00", &(header.len() as u16).to_le_bytes()[..], header.as_bytes(), data].concat()
}

fn read_content(name: &str, content: &[u8]) -> Result<Vec<(String, Tensor)>> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(name), content).unwrap();
    read(folder.path().join(name))
}

fn named(name: &str, tensor: Tensor) -> [(String, Tensor); 1] {
    [(name.to_string(), tensor)]
}

#[test]
fn every_type_and_rank_survives_each_format() {
    let folder = tempfile::tempdir().unwrap();
    for (file, name) in [("t.npy", ""), ("t.npz", "layer/0"), ("t.safetensors", "layer/0")] {
        let path = folder.path().join(file);
        for &dtype in DType::ARITHMETIC.iter().filter(|&&dtype| dtype != DType::BF16 || file == "t.safetensors") {
            for shape in [&[][..], &[5], &[2, 0], &[2, 3, 4]] {
                let tensors = named(name, Tensor::from_fn(dtype, shape, |i| i as i64 % 7).unwrap());
                write(&path, &tensors).unwrap();
                assert_eq!(read(&path).unwrap(), tensors, "{file}");
            }
        }
    }
}

#[test]
fn safetensors_aligns_each_tensor_and_keeps_its_reserved_name() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("t.safetensors");
    let types = [DType::F8E4M3FNUZ, DType::F16, DType::F8E5M2FNUZ, DType::F64, DType::F32];
    let tensor = |dtype| Tensor::from_fn(dtype, [3], |i| i as i64).unwrap();
    let tensors: Vec<_> = types.into_iter().enumerate().map(|(i, dtype)| (i.to_string(), tensor(dtype))).collect();
    write(&path, &tensors).unwrap();
    let mapped = read(&path).unwrap();
    assert_eq!(mapped, tensors);
    assert!(mapped.iter().all(|(_, tensor)| tensor.bytes().as_ptr().addr() % tensor.dtype().bytes() == 0));

    let error = write(&path, &named("__metadata__", tensor(DType::F32))).unwrap_err().to_string();
    assert!(error.contains("keeps the name"), "{error}");
}

#[test]
fn fortran_order_and_big_endian_are_converted() {
    let file = npy_file("'>i2'", "True", "(2, 3)", &[0, 1, 0, 4, 0, 2, 0, 5, 0, 3, 1, 0]);
    let expected = Tensor::new([2, 3], vec![1i16, 2, 3, 4, 5, 256]).unwrap();
    assert_eq!(read_content("a.npy", &file).unwrap(), named("", expected));
}

#[test]
fn archives_may_be_compressed_and_their_checksums_count() {
    let archive = |method| {
        let mut archive = zip::ZipWriter::new(Cursor::new(Vec::new()));
        archive.start_file("a.npy", SimpleFileOptions::default().compression_method(method)).unwrap();
        archive.write_all(&npy_file("'|u1'", "False", "(4000,)", &[9; 4000])).unwrap();
        archive.finish().unwrap().into_inner()
    };
    let small = archive(zip::CompressionMethod::Deflated);
    assert!(small.len() < 1000);
    assert_eq!(read_content("a.npz", &small).unwrap(), named("a", Tensor::vector(vec![9u8; 4000])));

    let mut damaged = archive(zip::CompressionMethod::Stored);
    damaged[2000] ^= 1;
    let error = read_content("a.npz", &damaged).unwrap_err().to_string();
    assert!(error.contains("checksum"), "{error}");
}

#[test]
fn a_file_cut_anywhere_is_reported_as_truncated() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["t.npy", "t.npz", "t.safetensors"] {
        write(folder.path().join(name), &named("x", Tensor::vector(vec![1.5f32; 6]))).unwrap();
        let whole = fs::read(folder.path().join(name)).unwrap();
        for length in 1..whole.len() {
            let error = read_content(name, &whole[..length]).unwrap_err().to_string();
            assert!(error.contains(name) && error.contains("truncated"), "{length} bytes: {error}");
        }
    }
}

#[test]
fn bad_files_are_refused_with_the_cause() {
    let cases = [
        (Vec::new(), "empty"),
        (b"a,b\n1,2\n".to_vec(), "not a NumPy array"),
        (npy_file("'<c8'", "False", "(1,)", &[0; 8]), "<c8"),
        (npy_file("'|O'", "False", "(1,)", &[0; 8]), "|O"),
        (npy_file("[('a', '<f4')]", "False", "(1,)", &[0; 4]), "structured"),
        (npy_file("'<f4'", "False", &"(".repeat(50_000), &[]), "structured"),
        (npy_file("'<f4'", "False", "(-1,)", &[]), "damaged"),
        (npy_file("'<f4'", "False", "(4294967296, 4294967296)", &[]), "overflows"),
        (npy_file("'<f4'", "False", "(1000000000000,)", &[]), "truncated"),
    ];
    for (content, cause) in cases {
        let error = read_content("a.npy", &content).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_failed_write_keeps_the_old_file_and_leaves_no_other() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("t.npz");
    let old = named("x", Tensor::scalar(1i32));
    write(&path, &old).unwrap();
    let cases = [
        (named("x", Tensor::zeros(DType::BF16, [2]).unwrap()).to_vec(), "no type bf16"),
        ([old.clone(), old.clone()].concat(), "two tensors are named"),
    ];
    for (tensors, cause) in cases {
        let error = write(&path, &tensors).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
    assert_eq!(read(&path).unwrap(), old);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}
