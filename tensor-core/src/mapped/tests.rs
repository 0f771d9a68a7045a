use std::fs;

use tempfile::{NamedTempFile, TempPath};

use super::*;

const LEN: usize = 500_000;

/// A file large enough to be mapped, and its floats, which are misaligned.
fn mapped() -> (TempPath, Vec<f32>, Tensor) {
    let path = NamedTempFile::new().unwrap().into_temp_path();
    let values: Vec<f32> = (0..LEN).map(|i| i as f32).collect();
    fs::write(&path, [&[7], bytemuck::cast_slice(&values)].concat()).unwrap();
    let file = MappedFile::open(&path).unwrap();
    let tensor = file.tensor(DType::F32, [LEN], file.bytes().slice(1..)).unwrap();
    (path, values, tensor)
}

#[cfg(unix)]
fn is_reported_as_changed(tensor: &Tensor) -> bool {
    tensor.check_unchanged().is_err_and(|error| error.to_string().contains("has changed since it was loaded"))
}

#[cfg(unix)]
#[test]
fn checking_many_tensors_looks_at_every_file() {
    let (_first_path, _, first) = mapped();
    let (second_path, _, second) = mapped();
    let all = [&first, &first, &Tensor::scalar(1i32), &second];
    Tensor::check_all_unchanged(all).unwrap();
    fs::write(&second_path, vec![0; 4 * LEN + 1]).unwrap();
    assert!(Tensor::check_all_unchanged(all).is_err());
}

#[test]
fn a_tensor_survives_eviction() {
    let (_path, values, tensor) = mapped();
    tensor.evict();
    assert_eq!(tensor.to_vec::<f32>().unwrap(), values);
}

#[cfg(unix)]
#[test]
fn a_detached_tensor_is_shared_and_outlives_a_write() {
    let (path, values, tensor) = mapped();
    let copy = tensor.detached().unwrap();
    assert_eq!(tensor.detached().unwrap().bytes().as_ptr(), copy.bytes().as_ptr());
    fs::write(&path, vec![0; 4 * LEN + 1]).unwrap();
    assert!(is_reported_as_changed(&tensor) && !is_reported_as_changed(&copy));
    assert_eq!(copy.to_vec::<f32>().unwrap(), values);
    drop(copy);
    assert!(tensor.detached().is_err());
}

#[cfg(unix)]
#[test]
fn reading_a_file_that_was_cut_short_is_an_error_and_no_signal() {
    let (path, _, tensor) = mapped();
    fs::write(&path, b"short").unwrap();
    assert_eq!(tensor.at(LEN - 1).to_f64(), 0.0);
    assert!(is_reported_as_changed(&tensor));
}

#[cfg(unix)]
#[test]
fn a_write_that_keeps_the_size_and_the_time_is_noticed() {
    let (path, _, tensor) = mapped();
    let modified = path.metadata().unwrap().modified().unwrap();
    fs::write(&path, vec![0; 4 * LEN + 1]).unwrap();
    File::options().write(true).open(&path).unwrap().set_modified(modified).unwrap();
    assert!(is_reported_as_changed(&tensor));
}

#[cfg(windows)]
#[test]
fn a_mapped_file_cannot_be_written_to() {
    let (path, _, tensor) = mapped();
    assert!(File::options().write(true).open(&path).is_err());
    drop(tensor);
    fs::write(&path, b"another").unwrap();
}

#[test]
fn a_mapped_file_can_be_replaced_again_and_again() {
    let (path, values, tensor) = mapped();
    let mut maps = Vec::new();
    for byte in [1, 2] {
        crate::replace_file(&path, |out| Ok(io::Write::write_all(out, &vec![byte; 4 * LEN])?)).unwrap();
        maps.push(MappedFile::open(&path).unwrap());
    }
    assert!(maps[0].bytes() == vec![1; 4 * LEN] && maps[1].bytes() == vec![2; 4 * LEN]);
    assert_eq!(tensor.detached().unwrap().to_vec::<f32>().unwrap(), values);
}

#[cfg(unix)]
#[test]
fn moving_replacing_and_deleting_are_harmless() {
    let (path, values, tensor) = mapped();
    let moved = NamedTempFile::new().unwrap().into_temp_path();
    fs::rename(&path, &moved).unwrap();
    fs::write(&path, b"another").unwrap();
    tensor.check_unchanged().unwrap();
    fs::rename(&path, &moved).unwrap();
    assert_eq!(tensor.detached().unwrap().to_vec::<f32>().unwrap(), values);
}
