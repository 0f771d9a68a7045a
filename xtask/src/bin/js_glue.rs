//! `js_glue MODULE FOLDER`: writes a WebAssembly module's JavaScript interface, for `cargo xtask wasm`.
//!
//! This is wasm-bindgen's own library. The lock file keeps it at the version that the module was built with, which an
//! installed program would have to match.

use anyhow::{Result, bail};
use wasm_bindgen_cli_support::Bindgen;

fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let [module, folder] = &arguments[..] else { bail!("expected a module and a folder") };
    let mut bindgen = Bindgen::new();
    bindgen.input_path(module).out_name("ferrule").web(true)?.typescript(true).omit_default_module_path(false);
    bindgen.demangle(false).remove_name_section(true).generate(folder)
}
