//! Compiled functions: their signatures, and calls.

use std::ffi::{CString, c_char};
use std::ptr::{null, null_mut};

use ferrule_api::graph::{self, Dim};

use crate::handle::Object;
use crate::pointer::{c_string, items, nth, slot, slots, text};
use crate::status::{Failure, Result, Status, guard};
use crate::{Buffer, Interrupt, Module, Session, Type};

/// A function of a module, compiled for a session's device.
pub struct Function {
    compiled: ferrule_api::Session,
    inputs: Vec<DeclaredPort>,
    outputs: Vec<DeclaredPort>,
}

impl Object for Function {
    const KIND: &str = "function";
}

/// An input or an output, as the model declares it. The pointers are valid until the function is released.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Port {
    /// Its name.
    pub name: *const c_char,
    /// The type of its elements.
    pub element: Type,
    /// The number of its axes, or -1 if that is not declared.
    pub rank: i32,
    /// The size of each axis, or -1 where it is dynamic.
    pub shape: *const i64,
    /// Whether it may be NULL in a call.
    pub optional: bool,
}

/// Owns the name and the shape that a [`Port`] points to.
struct DeclaredPort {
    port: graph::Port,
    name: CString,
    shape: Vec<i64>,
}

impl DeclaredPort {
    fn new(port: &graph::Port) -> Result<Self> {
        if port.sequence {
            let message = format!("{:?} is a sequence, which the C interface does not support", port.name);
            return Err(Failure(Status::Unsupported, message));
        }
        let size = |dim: &Dim| if let Dim::Fixed(size) = dim { *size as i64 } else { -1 };
        let shape = port.shape.iter().flatten().map(size).collect();
        Ok(Self { port: port.clone(), name: c_string(&port.name), shape })
    }

    fn describe(&self) -> Result<Port> {
        Ok(Port {
            name: self.name.as_ptr(),
            element: self.port.dtype.map_or(Ok(Type::Unknown), Type::of)?,
            rank: self.port.shape.as_ref().map_or(-1, |shape| shape.rank() as i32),
            shape: self.shape.as_ptr(),
            optional: self.port.optional,
        })
    }
}

impl Function {
    fn new(compiled: ferrule_api::Session) -> Result<Self> {
        let declare = |ports: &[graph::Port]| ports.iter().map(DeclaredPort::new).collect::<Result<Vec<_>>>();
        let mut inputs = declare(&compiled.signature().inputs)?;
        let outputs = declare(&compiled.signature().outputs)?;
        inputs.sort_by_key(|input| input.port.optional);
        Ok(Self { compiled, inputs, outputs })
    }

    fn call(&self, inputs: &[*mut Buffer], results: usize) -> Result<Vec<Option<Buffer>>> {
        if inputs.len() > self.inputs.len() || results != self.outputs.len() {
            return Err(Failure::argument(format!(
                "the function has {} inputs and {} outputs, not {} and {results}",
                self.inputs.len(),
                self.outputs.len(),
                inputs.len()
            )));
        }
        let mut arguments = Vec::with_capacity(inputs.len());
        for (DeclaredPort { port, .. }, &buffer) in self.inputs.iter().zip(inputs) {
            if port.optional && buffer.is_null() {
                continue;
            }
            match Buffer::get(buffer) {
                Ok(buffer) => arguments.push((&port.name, buffer.data.clone())),
                Err(Failure(status, message)) => {
                    return Err(Failure(status, format!("input {:?}: {message}", port.name)));
                }
            }
        }
        let names: Vec<_> = self.outputs.iter().map(|output| output.port.name.as_str()).collect();
        let outputs = self.compiled.run_keeping(arguments, &names)?;
        Ok(names.iter().map(|name| outputs.get(name).cloned().map(Buffer::new)).collect())
    }
}

/// Finds a module's function by its name, and compiles it for the session's device. That takes time: keep the handle.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_function_find(
    session: *const Session,
    module: *const Module,
    name: *const c_char,
    function: *mut *mut Function,
) -> Status {
    guard(|| {
        // SAFETY: the header's rule for pointers.
        let function = unsafe { slot(function, null_mut(), "function") }?;
        // SAFETY: the header's rule for pointers.
        let name = unsafe { text(name, "name") }?;
        let session = Session::get(session)?;
        let source = Module::get(module)?.functions.function(name)?;
        let compiled = ferrule_api::Session::new(source, session.backends.clone(), session.options.clone());
        *function = Function::new(compiled.map_err(Failure::of_model)?)?.into_handle();
        Ok(())
    })
}

/// Gives the number of a function's inputs and of its outputs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_function_counts(
    function: *const Function,
    inputs: *mut usize,
    outputs: *mut usize,
) -> Status {
    guard(|| {
        let function = Function::get(function)?;
        // SAFETY: the header's rule for pointers.
        unsafe {
            slot(inputs, function.inputs.len(), "inputs")?;
            slot(outputs, function.outputs.len(), "outputs")?;
        }
        Ok(())
    })
}

/// Describes input number `index`. Inputs are in the model's order, except that the optional ones come last.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_function_input(function: *const Function, index: usize, port: *mut Port) -> Status {
    guard(|| {
        let described = nth(&Function::get(function)?.inputs, index, "inputs")?.describe()?;
        // SAFETY: the header's rule for pointers.
        unsafe { slot(port, described, "port") }?;
        Ok(())
    })
}

/// Describes output number `index`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_function_output(function: *const Function, index: usize, port: *mut Port) -> Status {
    guard(|| {
        let described = nth(&Function::get(function)?.outputs, index, "outputs")?.describe()?;
        // SAFETY: the header's rule for pointers.
        unsafe { slot(port, described, "port") }?;
        Ok(())
    })
}

/// Gives the number of the model's nodes that fall back from the session's device to the CPU.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_function_fallbacks(function: *const Function, nodes: *mut usize) -> Status {
    guard(|| {
        let report = Function::get(function)?.compiled.report().unwrap_or_default();
        // SAFETY: the header's rule for pointers.
        unsafe { slot(nodes, report.fallback_operators().values().sum(), "nodes") }?;
        Ok(())
    })
}

/// Calls a function, and waits for it. An optional input may be NULL, or lie beyond `input_count`.
///
/// Each output is a new buffer on the device, which the caller releases and may pass to later calls. An optional one
/// that is empty is NULL. The inputs stay as they are. The two arrays must not overlap.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_function_call(
    function: *const Function,
    inputs: *const *mut Buffer,
    input_count: usize,
    outputs: *mut *mut Buffer,
    output_count: usize,
) -> Status {
    // SAFETY: the header's rule for pointers.
    unsafe { ferrule_function_call_watched(function, null(), inputs, input_count, outputs, output_count) }
}

/// Like `ferrule_function_call`, but fails once `interrupt` fires, unless that is NULL. Other calls go on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrule_function_call_watched(
    function: *const Function,
    interrupt: *const Interrupt,
    inputs: *const *mut Buffer,
    input_count: usize,
    outputs: *mut *mut Buffer,
    output_count: usize,
) -> Status {
    guard(|| {
        // SAFETY: the header's rule for pointers.
        let outputs = unsafe { slots(outputs, output_count, "outputs") }?;
        let outputs: Vec<_> = outputs.iter_mut().map(|output| output.write(null_mut())).collect();
        let function = Function::get(function)?;
        // SAFETY: the caller promises that `inputs` points to `input_count` handles.
        let inputs = unsafe { items(inputs, input_count, "inputs") }?;
        let call = || function.call(inputs, output_count);
        let results = match Interrupt::optional(interrupt)? {
            Some(interrupt) => interrupt.watch(call)?,
            None => call()?,
        };
        for (output, result) in outputs.into_iter().zip(results) {
            *output = result.map_or(null_mut(), Buffer::into_handle);
        }
        Ok(())
    })
}

/// Releases a function.
#[unsafe(no_mangle)]
pub extern "C" fn ferrule_function_release(function: *mut Function) -> Status {
    Function::release(function)
}
