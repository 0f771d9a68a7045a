//! Serialising a model, and the content hash under which a device caches its program.

use std::hash::Hash;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de, ser};
use xxhash_rust::xxh3::Xxh3;

use super::{Format, Model};
use crate::Result;
use crate::graph::module::Module;
use crate::tensor_core::Bytes;

impl Model {
    /// Reads a module, as [`load`](Self::load) does, or an ONNX model without external data. Its weights share `bytes`.
    pub fn from_bytes(bytes: impl Into<Bytes>) -> Result<Self> {
        let bytes = bytes.into();
        #[cfg(feature = "onnx")]
        if !crate::graph::module::has_module_header(&bytes) {
            return Ok(crate::onnx::Model::from_bytes(bytes).map_err(crate::onnx_error)?.into());
        }
        Self::from_module_or_default(&Module::from_bytes(bytes)?, None)
    }

    /// What [`save`](Self::save) would write.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        Ok(self.to_module()?.to_bytes()?)
    }

    /// The same for models of equal content, element types included, and for no others.
    pub(crate) fn key(&self) -> u128 {
        if let Some(key) = self.key.get() {
            return *key;
        }
        // Computed outside the cell, so that the child of a fork never finds the cell locked.
        let key = self.hash_content();
        *self.key.get_or_init(|| key)
    }

    fn hash_content(&self) -> u128 {
        let mut hasher = Xxh3::new();
        match &self.format {
            #[cfg(feature = "onnx")]
            Format::Onnx(onnx) => onnx.hash(&mut hasher),
            Format::Module(function) => {
                let mut module = Module::default();
                module.insert(Module::MAIN, function.clone());
                // A function that holds a custom operator is equal only to its clones.
                match module.to_bytes() {
                    Ok(bytes) if !function.has_custom_operators() => bytes.hash(&mut hasher),
                    _ => function.identity().hash(&mut hasher),
                }
            }
        }
        hasher.digest128()
    }
}

/// As [`Model::to_bytes`].
impl Serialize for Model {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.to_bytes().map_err(ser::Error::custom)?.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Model {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_bytes(Vec::<u8>::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}
