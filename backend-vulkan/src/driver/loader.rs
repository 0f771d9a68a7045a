//! Finding the Vulkan loader.
//!
//! macOS has none of its own, and does not search the folders into which the Vulkan SDK and the package managers put it.

use std::env;
use std::path::{Path, PathBuf};

use crate::error::{Error, Result};

/// Those of Homebrew on Apple's processors, of the SDK's global installation and Homebrew on Intel's, and of MacPorts.
const MACOS_PREFIXES: [&str; 3] = ["/opt/homebrew", "/usr/local", "/opt/local"];
/// The loader, and else the driver itself, which has the same entry point.
const MACOS_LIBRARIES: [&str; 2] = ["libvulkan.1.dylib", "libMoltenVK.dylib"];

/// Loads the library of the system's usual name, or on macOS the first that there is in the usual places.
pub(super) fn load() -> Result<ash::Entry> {
    // SAFETY: this loads the system's Vulkan loader, which has no demands on its caller.
    let error = match unsafe { ash::Entry::load() } {
        Ok(entry) => return Ok(entry),
        Err(error) => error,
    };
    if !cfg!(target_os = "macos") {
        return Err(Error::NoDriver(error.to_string()));
    }
    let sdk = env::var_os("VULKAN_SDK").map(PathBuf::from);
    // SAFETY: as above.
    let found = macos_paths(sdk.as_deref()).into_iter().find_map(|path| unsafe { ash::Entry::load_from(path) }.ok());
    found.ok_or_else(|| Error::NoDriver("install the Vulkan SDK, or run `brew install molten-vk`".into()))
}

fn macos_paths(sdk: Option<&Path>) -> Vec<PathBuf> {
    let prefixes: Vec<&Path> =
        sdk.filter(|sdk| sdk.is_absolute()).into_iter().chain(MACOS_PREFIXES.map(Path::new)).collect();
    let mut paths = Vec::new();
    for library in MACOS_LIBRARIES {
        paths.push(library.into());
        paths.extend(prefixes.iter().map(|prefix| prefix.join("lib").join(library)));
    }
    paths
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn the_sdk_goes_before_homebrew_and_any_loader_before_the_bare_driver() {
        let paths = macos_paths(Some(Path::new("/sdk/macOS")));
        let places = [
            "/sdk/macOS/lib/libvulkan.1.dylib",
            "/opt/homebrew/lib/libvulkan.1.dylib",
            "/sdk/macOS/lib/libMoltenVK.dylib",
        ]
        .map(|wanted| paths.iter().position(|path| path == Path::new(wanted)).unwrap());
        assert!(places.is_sorted(), "{paths:?}");
        assert_eq!(macos_paths(Some(Path::new(""))), macos_paths(None));
    }
}
