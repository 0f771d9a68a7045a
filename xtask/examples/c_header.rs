//! Prints the C header that `bindings/c/src` describes. `cargo xtask c-header` runs this.
//!
//! It is a program of its own so that xtask does not have to build cbindgen before it starts.

use std::io;
use std::path::Path;

use anyhow::{Error, Result};

fn main() -> Result<()> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../bindings/c");
    let config = cbindgen::Config::from_file(folder.join("cbindgen.toml")).map_err(Error::msg)?;
    let header = cbindgen::Builder::new().with_config(config).with_src(folder.join("src/lib.rs")).generate()?;
    header.write(io::stdout());
    Ok(())
}
