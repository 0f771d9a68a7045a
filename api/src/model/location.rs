//! From a model's name to its file.

use std::path::{Path, PathBuf};

use crate::{Error, HUB_PREFIX, Result};

/// Where a repository of the hub has its ONNX model, in the order of preference.
pub(crate) const DEFAULT_FILES: &[&str] = &["onnx/model.onnx", "model.onnx"];

impl super::Model {
    /// The ONNX model in `folder`: `onnx/model.onnx`, or else `model.onnx`, or else the only `.onnx` file in these two places.
    pub fn file_in(folder: impl AsRef<Path>) -> Option<PathBuf> {
        let folder = folder.as_ref();
        let usual = DEFAULT_FILES.iter().map(|file| folder.join(file)).find(|path| path.is_file());
        usual.or_else(|| <[PathBuf; 1]>::try_from(onnx_files(folder)).ok().map(|[only]| only))
    }
}

pub(crate) fn locate(name: &Path) -> Result<PathBuf> {
    match name.to_str().filter(|name| name.starts_with(HUB_PREFIX)) {
        #[cfg(feature = "hub")]
        Some(name) => crate::hub::download(name, |_| ()),
        #[cfg(not(feature = "hub"))]
        Some(name) => {
            Err(Error::Hub { name: name.into(), reason: "ferrule-api was built without its feature `hub`".into() })
        }
        None if name.is_dir() => super::Model::file_in(name).ok_or_else(|| no_single_model(name)),
        None => Ok(name.into()),
    }
}

fn no_single_model(folder: &Path) -> Error {
    let files = onnx_files(folder);
    let names: Vec<_> = files.iter().filter_map(|path| path.strip_prefix(folder).ok()?.to_str()).collect();
    if names.is_empty() {
        Error::file(folder, "it is a folder with no .onnx file")
    } else {
        Error::file(folder, format!("it is a folder with several models; name one of {}", names.join(", ")))
    }
}

fn onnx_files(folder: &Path) -> Vec<PathBuf> {
    let entries = [folder.to_owned(), folder.join("onnx")].into_iter().flat_map(std::fs::read_dir).flatten().flatten();
    let is_onnx = |path: &PathBuf| path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("onnx"));
    let mut files: Vec<PathBuf> = entries.map(|entry| entry.path()).filter(is_onnx).collect();
    files.sort();
    files
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_stands_for_its_usual_or_only_model() {
        let folder = tempfile::tempdir().unwrap();
        let folder = folder.path();
        std::fs::create_dir(folder.join("onnx")).unwrap();
        let add = |file: &str| std::fs::write(folder.join(file), []).unwrap();
        let error = || locate(folder).unwrap_err().to_string();

        assert!(error().contains("no .onnx file"));
        add("onnx/encoder.onnx");
        assert_eq!(locate(folder).unwrap(), folder.join("onnx/encoder.onnx"));
        add("decoder.onnx");
        assert!(error().contains("several models; name one of decoder.onnx, onnx"));
        add("onnx/model.onnx");
        assert_eq!(locate(folder).unwrap(), folder.join("onnx/model.onnx"));
    }
}
