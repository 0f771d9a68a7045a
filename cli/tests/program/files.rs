//! Inputs as people save them, and outputs whose writing fails.

use std::fs;

use ferrule_api::Tensor;
use ferrule_api::image::{self, Normalization};

use crate::{Folder, Ran, floats, onnx};

#[test]
fn floats_of_another_width_are_converted_with_a_note() {
    let folder = Folder::new();
    folder.save("x.npz", &[("arr_0", Tensor::vector(vec![-1.0f64, 0.1, 2.0]))]);
    let ran = folder.ferrule("run relu.onnx --input x.npz --output y.npy").succeeds();
    assert!(ran.stderr.contains("note: x.npz: converted from f64 to f32"), "{ran:#?}");
    assert_eq!(folder.load("y.npy"), [floats(&[3], &[0.0, 0.1, 2.0])]);

    folder.save("huge.npy", &[("", Tensor::vector(vec![0.0f64, 1e300, 0.0]))]);
    folder.ferrule("run relu.onnx --input huge.npy").fails_with(&["huge.npy", "takes f32", "cannot hold"]);
}

#[test]
fn paths_may_have_spaces_accents_and_capitals() {
    let folder = Folder::new();
    folder.write("mes modèles/Relu.ONNX", onnx::unary("Relu"));
    folder.save("Entrée 1.NPY", &[("", floats(&[3], &[-1.0, 0.0, 1.0]))]);
    let paths = ["mes modèles/Relu.ONNX", "--input", "x=Entrée 1.NPY", "--output", "résultat final.NPZ"];
    Ran::of(folder.command("run").args(paths)).succeeds();
    assert_eq!(folder.load("résultat final.NPZ"), [floats(&[3], &[0.0, 0.0, 1.0])]);
}

#[cfg(target_os = "linux")]
#[test]
fn a_path_need_not_be_unicode() {
    use std::{ffi::OsStr, os::unix::ffi::OsStrExt};

    let folder = Folder::new();
    folder.save("x.npy", &[("", floats(&[3], &[0.0; 3]))]);
    fs::rename(folder.path("x.npy"), folder.path("").join(OsStr::from_bytes(b"\xe9.npy"))).unwrap();
    Ran::of(folder.command("run relu.onnx --input").arg(OsStr::from_bytes(b"x=\xe9.npy"))).prints(&["y: f32 [3]"]);
}

#[test]
fn an_image_takes_the_order_of_axes_that_the_input_has() {
    let folder = Folder::new();
    folder.write("last.onnx", onnx::channels_last());
    let planes = floats(&[3, 1, 2], &[1.0, 0.0, 1.0, 0.0, 0.0, 1.0]);
    image::write(folder.path("x.png"), &planes, &Normalization::default()).unwrap();
    folder.ferrule("run last.onnx --input x.png --output y.npy").succeeds();
    assert_eq!(folder.load("y.npy"), [floats(&[1, 1, 2, 3], &[1.0, 1.0, 0.0, 0.0, 0.0, 1.0])]);
}

/// Past a limit on the size of files, the system kills a process in mid-write. One that ignores the signal gets an
/// error instead, as from a full disk.
#[cfg(unix)]
#[test]
fn a_full_disk_or_a_kill_leaves_the_old_file_whole() {
    let folder = Folder::new();
    let run = "run upscaler.onnx --shape 1,3,12,12 --device cpu --output";
    let writers = ["old.npy", "old.npz", "old.safetensors", "old.png"].map(|file| (run, file));
    for (command, file) in writers.into_iter().chain([("compile upscaler.onnx --output", "old.ferrule")]) {
        for (prelude, status) in [("trap '' XFSZ;", Some(1)), ("", None)] {
            folder.write(file, "old");
            let entries = fs::read_dir(&folder.0).unwrap().count();
            let script = format!("{prelude} ulimit -c 0; ulimit -f 1; exec \"$0\" {command} {file}");
            let mut shell = std::process::Command::new("sh");
            shell.args(["-c", &script, env!("CARGO_BIN_EXE_ferrule")]).env("FERRULE_CACHE_MB", "0");
            let ran = Ran::of(shell.current_dir(&folder.0));
            assert_eq!((ran.status, &*fs::read(folder.path(file)).unwrap()), (status, &b"old"[..]), "{ran:#?}");
            if status.is_some() {
                assert!(ran.stderr.contains(file) && ran.stderr.contains("too large"), "{ran:#?}");
                assert_eq!(fs::read_dir(&folder.0).unwrap().count(), entries);
            }
        }
    }
}

#[test]
fn no_output_takes_the_place_of_the_model() {
    let folder = Folder::new();
    let weights = crate::floats(&[3], &[1.0, 2.0, 3.0]);
    folder.write("model.npy", crate::onnx::external_weights());
    folder.write("weights.bin", weights.bytes());
    for command in [
        "run model.npy --shape 3 --output ./model.npy",
        "compile model.npy --output weights.bin",
        "profile model.npy --shape 3 --trace weights.bin",
    ] {
        folder.ferrule(&format!("{command} --device cpu")).fails_with(&["would be lost"]);
    }
    assert_eq!(std::fs::read(folder.path("weights.bin")).unwrap(), weights.bytes());
    folder.ferrule("compile model.npy --output model.ferrule").succeeds();
    folder.ferrule("compile model.ferrule --output model.ferrule").succeeds();
}
