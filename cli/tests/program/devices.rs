//! Choosing devices, with and without a Vulkan driver, and in a build without GPU code.

use crate::Folder;

#[cfg(feature = "vulkan")]
fn without_driver(folder: &Folder, arguments: &str) -> crate::Ran {
    let none = folder.path("no-driver.json");
    crate::Ran::of(folder.command(arguments).env("VK_DRIVER_FILES", &none).env("VK_ICD_FILENAMES", &none))
}

#[cfg(feature = "vulkan")]
#[test]
fn without_a_driver_only_asking_for_vulkan_fails() {
    let folder = Folder::new();
    without_driver(&folder, "devices").prints(&["cpu: ", "Vulkan driver"]);
    let listed = without_driver(&folder, "devices --json").succeeds().json();
    assert_eq!(listed.iter().map(|device| &device["device"]).collect::<Vec<_>>(), ["cpu"]);
    without_driver(&folder, "run relu.onnx --shape 3").prints(&["ran on cpu"]);
    without_driver(&folder, "run relu.onnx --shape 3 --device vulkan").fails_with(&["Vulkan driver"]);
}

#[test]
fn a_check_reports_each_family_of_the_suite() {
    let folder = Folder::new();
    without_driver(&folder, "devices --check --only views,pools")
        .prints(&["ferrule ", "cpu: ", "views", "pools", " ok "]);
    let lines = folder.ferrule("devices --check --device cpu --only views --json").succeeds().json();
    assert_eq!((lines.len(), &lines[1]["family"]), (2, &"views".into()));
    assert_eq!(lines[1]["failures"].as_array().map(Vec::len), Some(0));
    without_driver(&folder, "devices --check --device vulkan --json").fails_with(&["Vulkan driver"]);
}

#[cfg(feature = "vulkan")]
#[test]
fn auto_settles_on_vulkan_only_with_a_real_gpu() {
    let folder = Folder::new();
    let listed = folder.ferrule("devices --json").succeeds().json();
    assert_eq!(listed[1]["device"], "vulkan:0");
    let has_real_gpu =
        listed.iter().any(|device| device["kind"] == "discrete GPU" || device["kind"] == "integrated GPU");
    folder.ferrule("run relu.onnx --shape 3").prints(&[if has_real_gpu { "ran on vulkan" } else { "ran on cpu" }]);
    folder.ferrule("run relu.onnx --shape 3 --device vulkan:0").prints(&["ran on vulkan:0"]);
    folder.ferrule("run relu.onnx --shape 3 --device vulkan:99").fails_with(&["vulkan:99"]);
}

#[cfg(not(feature = "vulkan"))]
#[test]
fn a_build_without_gpu_code_says_how_to_get_it() {
    let folder = Folder::new();
    folder.ferrule("run relu.onnx --shape 3").prints(&["ran on cpu"]);
    folder.ferrule("run relu.onnx --shape 3 --device vulkan").fails_with(&["--features vulkan"]);
    folder.ferrule("devices").prints(&["cpu: ", "--features vulkan"]);
}
