//! `ferrule cache`, and the tuning results that it keeps.

use ferrule_api::runtime::cache::{Cache, Kind};

use crate::{Folder, Ran};

#[test]
fn tuning_is_done_once_and_goes_into_modules() {
    let folder = Folder::new();
    let searches = |command: &str| {
        let mut command = folder.command(&format!("{command} --shape 1x3x20x20 --device cpu"));
        Ran::of(command.env("FERRULE_LOG", "info")).succeeds().stderr.contains(" takes ")
    };
    assert!(!searches("run upscaler.onnx"));
    assert!(searches("run upscaler.onnx --tune quick"));
    assert!(!searches("compile upscaler.onnx --tune quick --output tuned.ferrule"));
    folder.ferrule("cache clear").succeeds();
    assert!(!searches("run tuned.ferrule --tune quick"));
    assert!(searches("run tuned.ferrule --tune exhaustive"));
}

#[test]
fn the_cache_is_shown_and_cleared() {
    let folder = Folder::new();
    assert_eq!(folder.ferrule("cache --json").succeeds().json()[0]["entries"], 0);
    assert!(!folder.path("cache").exists());

    let cache = Cache::at(folder.path("cache"));
    for kind in [Kind::Kernel, Kind::Tuning] {
        cache.put(kind, b"key", b"value");
    }
    folder.ferrule("cache").prints(&[folder.path("cache").to_str().unwrap(), "kernels", "of at most 512"]);
    assert_eq!(folder.ferrule("cache --json").json()[0]["kinds"]["tuning"]["entries"], 1);
    folder.ferrule("cache clear").prints(&["removed 2 entries"]);
    assert_eq!(cache.get(Kind::Kernel, b"key"), None);
}
