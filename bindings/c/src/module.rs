//! Model files, as named functions.

use std::ffi::{CString, c_char, c_void};
use std::ptr::{null, null_mut};

use ferrule_api::Model;
use ferrule_api::graph::module::{self, has_module_header, is_module};
use ferrule_api::tensor_core::HostBuffer;

use crate::handle::Object;
use crate::pointer::{c_string, items, nth, slot, text};
use crate::status::{Failure, Status, guard};

/// Named functions that are not compiled for any device: a `.ferrule` module, or an ONNX model as the function "main".
pub struct Module {
    pub(crate) functions: module::Module,
    names: Vec<CString>,
}

impl Object for Module {
    const KIND: &str = "module";
}

impl From<module::Module> for Module {
    fn from(functions: module::Module) -> Self {
        Self { names: functions.names().map(c_string).collect(), functions }
    }
}

impl From<Model> for Module {
    fn from(model: Model) -> Self {
        let mut functions = module::Module::default();
        functions.insert(module::Module::MAIN, model);
        functions.into()
    }
}

/// Loads a `.ferrule` or `.onnx` file. If it is then written to in place, functions keep their answers, and whatever
/// needs the file again is an error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_module_from_file(path: *const c_char, module: *mut *mut Module) -> Status {
    guard(|| {
        // SAFETY: the header's rule for pointers.
        let module = unsafe { slot(module, null_mut(), "module") }?;
        // SAFETY: the header's rule for pointers.
        let path = unsafe { text(path, "path") }?;
        let loaded = if is_module(path) {
            Module::from(module::Module::open(path).map_err(Failure::of_model)?)
        } else {
            Model::load(path).map_err(Failure::of_model)?.into()
        };
        *module = loaded.into_handle();
        Ok(())
    })
}

/// Loads the content of a `.ferrule` file, or of an `.onnx` file without external data. The bytes are copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_module_from_memory(
    data: *const c_void,
    bytes: usize,
    module: *mut *mut Module,
) -> Status {
    guard(|| {
        // SAFETY: the header's rule for pointers.
        let module = unsafe { slot(module, null_mut(), "module") }?;
        // SAFETY: the header's rule for pointers.
        let data = unsafe { items(data.cast::<u8>(), bytes, "data") }?;
        let copy = HostBuffer::copy_of(data)?;
        let loaded = if has_module_header(&copy) {
            Module::from(module::Module::from_bytes(copy).map_err(Failure::of_model)?)
        } else {
            Model::from_bytes(copy).map_err(Failure::of_model)?.into()
        };
        *module = loaded.into_handle();
        Ok(())
    })
}

/// Gives the number of a module's functions.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_module_count(module: *const Module, count: *mut usize) -> Status {
    guard(|| {
        // SAFETY: the header's rule for pointers.
        let count = unsafe { slot(count, 0, "count") }?;
        *count = Module::get(module)?.names.len();
        Ok(())
    })
}

/// Gives the name of function number `index`, in alphabetical order. It is valid until the module is released.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_module_name(module: *const Module, index: usize, name: *mut *const c_char) -> Status {
    guard(|| {
        // SAFETY: the header's rule for pointers.
        let name = unsafe { slot(name, null(), "name") }?;
        *name = nth(&Module::get(module)?.names, index, "functions")?.as_ptr();
        Ok(())
    })
}

/// Releases a module.
#[unsafe(no_mangle)]
pub extern "C" fn ferrule_module_release(module: *mut Module) -> Status {
    Module::release(module)
}
