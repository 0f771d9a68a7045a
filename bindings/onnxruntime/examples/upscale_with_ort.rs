//! Runs the demo model through the crate `ort` with ferrule as its provider, and compares that with ONNX Runtime by
//! itself. It needs no crate of ferrule's, only the path of the provider library.
//!
//! ```sh
//! cargo run --release -p ferrule-onnxruntime --example upscale_with_ort -- \
//!     /path/to/libonnxruntime.so /path/to/libferrule_onnxruntime.so assets/upscaler.onnx auto
//! ```

use std::env;
use std::error::Error;

use ort::memory::DeviceType;
use ort::session::Session;
use ort::value::Tensor;

const PROVIDER: &str = "FerruleExecutionProvider";
const SHAPE: [usize; 4] = [1, 3, 20, 30];

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let [onnxruntime, provider, model, device] = &arguments[..] else {
        return Err("usage: upscale_with_ort ONNXRUNTIME_LIBRARY PROVIDER_LIBRARY MODEL DEVICE".into());
    };
    let environment = ort::init_from(onnxruntime)?.build()?;
    environment.register_ep_library("ferrule", provider)?;

    // With the provider's CPU selected, values pass in host memory, and the option says which device runs the model.
    let host = environment
        .devices()
        .filter(|own| own.ep().is_ok_and(|name| name == PROVIDER) && own.hardware_device().ty() == DeviceType::CPU);
    let ours = Session::builder(&environment)?
        .with_devices(host, Some(&[(format!("{PROVIDER}.device"), device.clone())]))?
        // It is to be an error if ferrule leaves any node.
        .with_config_entry("session.disable_cpu_ep_fallback", "1")?
        .commit_from_file(model)?;
    let theirs = Session::builder(&environment)?.commit_from_file(model)?;

    let ours = upscale(ours)?;
    let theirs = upscale(theirs)?;
    let agreeing = ours.iter().zip(&theirs).filter(|(a, b)| (*a - *b).abs() < 1e-4).count();
    let differing = theirs.len() - agreeing;
    println!("on {device}, {differing} of {} values differ from ONNX Runtime's", theirs.len());
    if differing == 0 { Ok(()) } else { Err("the results differ".into()) }
}

fn upscale(mut session: Session) -> ort::Result<Vec<f32>> {
    let image: Vec<f32> = (0..SHAPE.iter().product()).map(|at: usize| (at % 17) as f32 / 16.0).collect();
    let outputs = session.run(ort::inputs!["image" => Tensor::from_array((SHAPE, image))?])?;
    Ok(outputs["upscaled"].try_extract_tensor::<f32>()?.1.to_vec())
}
