//! The interface as a C caller meets it. Tests with `on_vulkan` in their name need a Vulkan driver.

#![allow(unsafe_code, reason = "the interface takes raw pointers")]
#![allow(clippy::undocumented_unsafe_blocks, reason = "each pointer here is null or borrows a local of its size")]

use std::ffi::{CStr, CString, c_char};
use std::ptr::{null, null_mut};

use ferrule_api::DType;
use ferrule_api::graph::{Builder, shape};
use ferrule_c::*;

const F32: i32 = Type::F32 as i32;

fn string(text: *const c_char) -> String {
    unsafe { CStr::from_ptr(text) }.to_str().unwrap().into()
}

#[track_caller]
fn ok(status: Status) {
    assert_eq!(status, Status::Ok, "{}", string(ferrule_message()));
}

#[track_caller]
fn fails(status: Status, expected: Status, phrase: &str) {
    let message = string(ferrule_message());
    assert!(status == expected && message.contains(phrase), "{status:?}: {message}");
}

#[track_caller]
fn made<T: Default>(call: impl FnOnce(*mut T) -> Status) -> T {
    let mut result = T::default();
    ok(call(&mut result));
    result
}

/// `pick` looks up `table[index]`, and `square` gives `x²` and its sum.
fn module_bytes() -> Vec<u8> {
    let mut module = ferrule_api::Module::default();
    let g = Builder::new();
    let x = g.input("x", DType::F32, shape![g.symbol("n"), 2]).unwrap();
    g.output("squares", (x * x).unwrap()).unwrap();
    g.output("total", (x * x).unwrap().sum(&[0, 1]).unwrap()).unwrap();
    module.insert("square", g.finish());
    let g = Builder::new();
    let table = g.input("table", DType::F32, shape![1, 2]);
    let index = g.input("index", DType::I32, shape![]);
    g.output("item", table.unwrap().gather(1, index.unwrap()).unwrap()).unwrap();
    module.insert("pick", g.finish());
    module.to_bytes().unwrap()
}

fn upload(device: *const Device, shape: &[i64], values: &[f32]) -> *mut Buffer {
    let data = values.as_ptr().cast();
    let bytes = size_of_val(values);
    made(|out| unsafe { ferrule_buffer_create(device, F32, shape.as_ptr(), shape.len(), data, bytes, out) })
}

fn read(buffer: *const Buffer) -> Vec<f32> {
    let info = made(|out| unsafe { ferrule_buffer_describe(buffer, out) });
    let mut values = vec![0.0f32; info.bytes / 4];
    ok(unsafe { ferrule_buffer_read(buffer, values.as_mut_ptr().cast(), info.bytes) });
    values
}

/// The first output of `square`.
fn square(function: *const Function, x: *mut Buffer) -> *mut Buffer {
    let mut outputs = [null_mut(); 2];
    ok(unsafe { ferrule_function_call(function, &x, 1, outputs.as_mut_ptr(), 2) });
    ok(ferrule_buffer_release(outputs[1]));
    outputs[0]
}

/// One handle of each kind, with `square` as the function and `[[2, 3]]` as the buffer.
struct Handles {
    device: *mut Device,
    session: *mut Session,
    module: *mut Module,
    function: *mut Function,
    x: *mut Buffer,
}

impl Handles {
    fn new(device: &CStr) -> Self {
        let bytes = module_bytes();
        let device = made(|out| unsafe { ferrule_device_create(device.as_ptr(), 2, out) });
        let session = made(|out| unsafe { ferrule_session_create(device, Flag::Strict as u32, out) });
        let module = made(|out| unsafe { ferrule_module_from_memory(bytes.as_ptr().cast(), bytes.len(), out) });
        let function = made(|out| unsafe { ferrule_function_find(session, module, c"square".as_ptr(), out) });
        Self { device, session, module, function, x: upload(device, &[1, 2], &[2.0, 3.0]) }
    }

    fn release(&self, kind: usize) -> Status {
        match kind {
            0 => ferrule_device_release(self.device),
            1 => ferrule_session_release(self.session),
            2 => ferrule_module_release(self.module),
            3 => ferrule_function_release(self.function),
            _ => ferrule_buffer_release(self.x),
        }
    }

    /// Makes each call that takes a handle.
    fn use_all(&self, judge: impl Fn(Status)) {
        let Self { device, session, module, function, x } = *self;
        let mut count = 0;
        let mut values = [0.0f32; 2];
        let mut outputs = [null_mut(); 2];
        unsafe {
            judge(ferrule_device_describe(device, &mut std::mem::zeroed()));
            judge(ferrule_session_create(device, 0, &mut null_mut()));
            judge(ferrule_buffer_create(device, F32, null(), 0, values.as_ptr().cast(), 4, &mut null_mut()));
            judge(ferrule_module_count(module, &mut count));
            judge(ferrule_module_name(module, 0, &mut null()));
            judge(ferrule_function_find(session, module, c"pick".as_ptr(), &mut null_mut()));
            judge(ferrule_function_counts(function, &mut count, &mut 0));
            judge(ferrule_function_input(function, 0, &mut Port::default()));
            judge(ferrule_function_output(function, 0, &mut Port::default()));
            judge(ferrule_function_fallbacks(function, &mut count));
            judge(ferrule_function_call(function, &x, 1, outputs.as_mut_ptr(), 2));
            judge(ferrule_buffer_describe(x, &mut BufferInfo::default()));
            judge(ferrule_buffer_read(x, values.as_mut_ptr().cast(), 8));
        }
        for kind in 0..5 {
            judge(self.release(kind));
        }
    }
}

#[test]
fn null_and_released_handles_are_errors_in_every_call() {
    let nulls =
        Handles { device: null_mut(), session: null_mut(), module: null_mut(), function: null_mut(), x: null_mut() };
    nulls.use_all(|status| fails(status, Status::Argument, "is null"));
    let handles = Handles::new(c"cpu");
    handles.use_all(ok);
    handles.use_all(|status| fails(status, Status::Argument, "has been released"));
}

#[test]
fn a_handle_of_another_kind_is_refused_and_lives_on() {
    let Handles { device, x, .. } = Handles::new(c"cpu");
    fails(ferrule_device_release(x.cast()), Status::Argument, "not a valid device");
    fails(ferrule_buffer_release(device.cast()), Status::Argument, "not a valid buffer");
    assert_eq!(read(x), [2.0, 3.0]);
}

/// Releases the five handles in each of the numbered orders, and uses what is left after each.
fn release_in_orders(device: &CStr, orders: impl Iterator<Item = usize>) {
    for mut order in orders {
        let handles = Handles::new(device);
        let mut live: Vec<_> = (0..5).collect();
        let result = square(handles.function, handles.x);
        while !live.is_empty() {
            let choices = live.len();
            ok(handles.release(live.remove(order % choices)));
            order /= choices;
            if live.contains(&3) {
                let again = square(handles.function, result);
                assert_eq!(read(again), [16.0, 81.0]);
                ok(ferrule_buffer_release(again));
            }
            assert!(!live.contains(&4) || read(handles.x) == [2.0, 3.0]);
        }
        assert_eq!(read(result), [4.0, 9.0]);
        ok(ferrule_buffer_release(result));
    }
}

#[test]
fn handles_are_released_in_any_order() {
    release_in_orders(c"cpu", 0..120);
}

#[test]
#[cfg(feature = "vulkan")]
fn handles_are_released_in_any_order_on_vulkan() {
    release_in_orders(c"vulkan", (0..120).step_by(17));
}

#[test]
#[cfg(feature = "vulkan")]
fn buffers_cross_between_the_cpu_and_functions_on_vulkan() {
    let cpu = Handles::new(c"cpu");
    let gpu = Handles::new(c"vulkan");
    assert_eq!(read(square(cpu.function, square(gpu.function, cpu.x))), [16.0, 81.0]);
    assert_eq!(read(square(gpu.function, upload(gpu.device, &[0, 2], &[]))), [0.0; 0]);
}

#[test]
fn a_module_lists_its_functions_and_a_function_its_ports() {
    let Handles { module, function, .. } = Handles::new(c"cpu");
    let count = made(|out| unsafe { ferrule_module_count(module, out) });
    let names = (0..count).map(|index| string(made(|out| unsafe { ferrule_module_name(module, index, out) })));
    assert_eq!(Vec::from_iter(names), ["pick", "square"]);

    let mut inputs = 0;
    let mut outputs = 0;
    ok(unsafe { ferrule_function_counts(function, &mut inputs, &mut outputs) });
    assert_eq!((inputs, outputs), (1, 2));
    let x = made(|out| unsafe { ferrule_function_input(function, 0, out) });
    assert_eq!((&*string(x.name), x.element, x.rank, x.optional), ("x", Type::F32, 2, false));
    assert_eq!(unsafe { std::slice::from_raw_parts(x.shape, 2) }, [-1, 2]);
    let total = made(|out| unsafe { ferrule_function_output(function, 1, out) });
    assert_eq!((&*string(total.name), total.rank), ("total", 0));
    fails(unsafe { ferrule_function_input(function, 1, &mut Port::default()) }, Status::Argument, "inputs is 1");
}

#[test]
fn devices_are_counted_and_listed() {
    let count = made(|out| unsafe { ferrule_devices(null_mut(), 0, out) });
    let mut first: DeviceInfo = unsafe { std::mem::zeroed() };
    assert_eq!(made(|out| unsafe { ferrule_devices(&mut first, 1, out) }), count);
    assert_eq!((&*string(first.id.as_ptr()), first.is_gpu, first.has_f64), ("cpu", false, true));
}

#[test]
#[cfg(feature = "onnx")]
fn an_onnx_model_is_the_function_main_from_a_file_and_from_memory() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../../assets/upscaler.onnx");
    let Handles { device, session, .. } = Handles::new(c"cpu");
    let bytes = std::fs::read(path).unwrap();
    let pixels: Vec<_> = (0..12).map(|i| i as f32 / 12.0).collect();
    let image = ferrule_api::Tensor::new([1, 3, 2, 2], pixels.clone()).unwrap();
    let expected = ferrule_api::Model::load(path).unwrap().session("cpu").unwrap().run([("image", image)]).unwrap();

    let path = CString::new(path).unwrap();
    for module in [
        made(|out| unsafe { ferrule_module_from_file(path.as_ptr(), out) }),
        made(|out| unsafe { ferrule_module_from_memory(bytes.as_ptr().cast(), bytes.len(), out) }),
    ] {
        let main = made(|out| unsafe { ferrule_function_find(session, module, c"main".as_ptr(), out) });
        let image = upload(device, &[1, 3, 2, 2], &pixels);
        let upscaled = made(|out| unsafe { ferrule_function_call(main, &image, 1, out, 1) });
        assert_eq!(read(upscaled), expected[0].to_vec::<f32>().unwrap());
    }
}

#[test]
fn bad_models_and_names_are_errors() {
    let Handles { device, session, module, .. } = Handles::new(c"cpu");
    let bytes = module_bytes();
    let folder = tempfile::tempdir().unwrap();
    let cut = folder.path().join("cut.ferrule");
    std::fs::write(&cut, &bytes[..bytes.len() / 2]).unwrap();
    let cut = CString::new(cut.to_str().unwrap()).unwrap();
    let mut new = module;
    unsafe {
        fails(ferrule_module_from_file(cut.as_ptr(), &mut new), Status::Model, "cut.ferrule");
        assert!(new.is_null());
        fails(ferrule_module_from_file(c"absent.onnx".as_ptr(), &mut new), Status::Model, "absent.onnx");
        fails(ferrule_module_from_file(null(), &mut new), Status::Argument, "`path` is null");
        fails(ferrule_module_from_file(c"\xff".as_ptr(), &mut new), Status::Argument, "UTF-8");
        fails(ferrule_module_from_memory(null(), 8, &mut new), Status::Argument, "`data` is null");
        for len in 0..bytes.len() {
            assert_eq!(ferrule_module_from_memory(bytes.as_ptr().cast(), len, &mut new), Status::Model, "{len}");
        }
        fails(ferrule_function_find(session, module, c"cube".as_ptr(), &mut null_mut()), Status::Argument, "\"pick\"");
        fails(ferrule_device_create(c"tpu".as_ptr(), 0, &mut null_mut()), Status::Device, "\"tpu\"");
        fails(ferrule_device_create(c"cpu".as_ptr(), usize::MAX, &mut null_mut()), Status::Device, "threads");
        fails(ferrule_device_create(c"cpu".as_ptr(), 0, null_mut()), Status::Argument, "`device` is null");
        fails(ferrule_session_create(device, 64, &mut null_mut()), Status::Argument, "0x40");
        let both = Flag::Half as u32 | Flag::Bf16 as u32;
        fails(ferrule_session_create(device, both, &mut null_mut()), Status::Argument, "both f16 and bf16");
    }
}

#[test]
fn bad_buffers_are_errors() {
    let Handles { device, x, .. } = Handles::new(c"cpu");
    let mut values = [0.0f32; 4];
    let cases: [(i32, &[i64], usize, &str); 6] = [
        (8, &[4], 16, "8 is not an element type"),
        (Type::Unknown as i32, &[4], 16, "0 is not an element type"),
        (F32, &[-1, 4], 16, "negative"),
        (F32, &[3], 16, "needs 12 bytes, but 16"),
        (F32, &[i64::MAX, i64::MAX, 0], 0, "overflows"),
        (F32, &[4], usize::MAX, "impossible length"),
    ];
    for (element, shape, bytes, phrase) in cases {
        let sizes = shape.as_ptr();
        let data = values.as_ptr().cast();
        let status =
            unsafe { ferrule_buffer_create(device, element, sizes, shape.len(), data, bytes, &mut null_mut()) };
        fails(status, Status::Argument, phrase);
    }
    fails(unsafe { ferrule_buffer_read(x, values.as_mut_ptr().cast(), 4) }, Status::Argument, "8 bytes, not 4");
    fails(unsafe { ferrule_buffer_read(x, null_mut(), 8) }, Status::Argument, "`data` is null");
}

#[test]
fn a_bad_call_gives_no_outputs_and_spoils_nothing() {
    let Handles { device, session, module, function, x } = Handles::new(c"cpu");
    let pick = made(|out| unsafe { ferrule_function_find(session, module, c"pick".as_ptr(), out) });
    let seven = made(|out| unsafe {
        ferrule_buffer_create(device, Type::I32 as i32, null(), 0, std::ptr::from_ref(&7).cast(), 4, out)
    });
    let cases: [(_, &[*mut Buffer], usize, &str); 7] = [
        (function, &[], 2, "input \"x\" (f32 [n, 2]) is missing"),
        (function, &[x, x], 2, "1 inputs and 2 outputs, not 2 and 2"),
        (function, &[x], 1, "not 1 and 1"),
        (function, &[null_mut()], 2, "input \"x\": the buffer is null"),
        (function, &[seven], 2, "not i32"),
        (function, &[upload(device, &[1, 3], &[0.0; 3])], 2, "[1, 3]"),
        (pick, &[x, seven], 1, "out of range"),
    ];
    for (callee, inputs, count, phrase) in cases {
        let mut outputs = vec![x; count];
        let status =
            unsafe { ferrule_function_call(callee, inputs.as_ptr(), inputs.len(), outputs.as_mut_ptr(), count) };
        fails(status, Status::Argument, phrase);
        assert!(outputs.iter().all(|output| output.is_null()));
    }
    assert_eq!(read(square(function, x)), [4.0, 9.0]);
}

#[test]
fn threads_share_handles_but_not_messages() {
    let Handles { device, function, .. } = Handles::new(c"cpu");
    let device = device.addr();
    let function = function.addr();
    fails(ferrule_module_release(null_mut()), Status::Argument, "module");
    let caller = move |rows: usize| {
        assert_eq!(string(ferrule_message()), "");
        for round in 0..50 {
            let x = upload(device as _, &[rows as i64, 2], &vec![round as f32; 2 * rows]);
            assert_eq!(read(square(function as _, x)), vec![(round * round) as f32; 2 * rows]);
            fails(ferrule_buffer_release(null_mut()), Status::Argument, "buffer");
        }
    };
    std::thread::scope(|scope| (1..5).for_each(|rows| drop(scope.spawn(move || caller(rows)))));
    assert_eq!(string(ferrule_message()), "the module is null");
}

#[test]
fn limits_have_statuses_of_their_own() {
    let bytes = module_bytes();
    let device = made(|out| unsafe { ferrule_device_create(c"cpu".as_ptr(), 1, out) });
    let module = made(|out| unsafe { ferrule_module_from_memory(bytes.as_ptr().cast(), bytes.len(), out) });
    let [shutdown, request, hurried] =
        [0, 0, 1].map(|timeout| made(|out| unsafe { ferrule_interrupt_create(timeout, out) }));
    let session = made(|out| unsafe { ferrule_session_create(device, 0, out) });
    let limited = made(|out| unsafe { ferrule_session_with_limits(session, 100_000, 600_000, shutdown, out) });
    let square = made(|out| unsafe { ferrule_function_find(limited, module, c"square".as_ptr(), out) });
    let small = upload(device, &[1, 2], &[2.0, 3.0]);
    let large = upload(device, &[20_000, 2], &[0.0; 40_000]);
    let call = |interrupt: *const Interrupt, input: *mut Buffer| unsafe {
        ferrule_function_call_watched(square, interrupt, &input, 1, [null_mut(); 2].as_mut_ptr(), 2)
    };

    fails(call(null(), large), Status::OverBudget, "budget of 100000 bytes");
    std::thread::sleep(std::time::Duration::from_millis(2));
    fails(call(hurried, small), Status::DeadlinePassed, "deadline");
    ok(call(request, small));
    ok(ferrule_interrupt_cancel(request));
    fails(call(request, small), Status::Cancelled, "cancelled");
    ok(ferrule_interrupt_release(request));
    fails(call(request, small), Status::Argument, "not a valid interrupt");
    ok(call(null(), small));
    ok(ferrule_interrupt_cancel(shutdown));
    fails(call(null(), small), Status::Cancelled, "cancelled");
}
