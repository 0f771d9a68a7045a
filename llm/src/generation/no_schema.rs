//! Stands in for `schema.rs` in a build without its feature, and refuses every schema.

use ferrule_runtime::{Error, Result};

use crate::Tokenizer;

pub(super) enum Grammars {}

pub(super) enum Constraint {}

impl Grammars {
    pub(super) fn new(_: &Tokenizer, _: usize) -> Result<Self> {
        Err(Error::Unsupported("a JSON schema needs a build with the feature `schema`".into()))
    }

    pub(super) fn constraint(&self, _: &str) -> Result<Constraint> {
        match *self {}
    }
}

impl Constraint {
    pub(super) fn allowed(&mut self) -> Result<Vec<u32>> {
        match *self {}
    }

    pub(super) fn push(&mut self, _: u32) -> Result<bool> {
        match *self {}
    }
}
