//! A compiled model, as a class of JavaScript.

use ferrule_api::graph::{Dim, Port};
use ferrule_api::{Model, Tensor};
use js_sys::{Array, Object};
use wasm_bindgen::prelude::*;

use crate::tensor::{self, object};

#[wasm_bindgen(typescript_custom_section)]
const TYPES: &str = r#"
/** An input or an output of a model. A size that is free is given by its label. */
export interface Port {
    name: string;
    type?: string;
    shape?: (number | string)[];
}
"#;

/// Makes a panic an exception with its message. It would otherwise be a bare trap.
#[wasm_bindgen(start)]
fn start() {
    std::panic::set_hook(Box::new(|panic| wasm_bindgen::throw_str(&format!("ferrule has a bug: {panic}"))));
}

/// A model that is compiled for the CPU. `free` releases its memory.
#[wasm_bindgen]
pub struct Session(ferrule_api::Session);

#[wasm_bindgen]
impl Session {
    /// Compiles a module, or an ONNX model without external data.
    #[wasm_bindgen(constructor)]
    pub fn new(
        #[wasm_bindgen(unchecked_param_type = "ArrayBuffer | Uint8Array")] model: &JsValue,
    ) -> Result<Self, JsError> {
        let model = Model::from_bytes(tensor::file_content(model, "a model")?)?;
        Ok(Self(model.session("cpu")?))
    }

    /// The model's inputs.
    #[wasm_bindgen(getter, unchecked_return_type = "Port[]")]
    pub fn inputs(&self) -> Array {
        self.0.signature().inputs.iter().map(describe).collect()
    }

    /// The model's outputs.
    #[wasm_bindgen(getter, unchecked_return_type = "Port[]")]
    pub fn outputs(&self) -> Array {
        self.0.signature().outputs.iter().map(describe).collect()
    }

    /// Runs the model on inputs by name, and gives its outputs by name. It keeps no input, and no output is shared.
    #[wasm_bindgen(unchecked_return_type = "Record<string, Required<Tensor>>")]
    pub fn run(
        &self,
        #[wasm_bindgen(unchecked_param_type = "Record<string, Tensor>")] inputs: &JsValue,
    ) -> Result<Object, JsError> {
        let outputs = self.0.run(named_tensors(inputs)?)?;
        let mut entries = Vec::new();
        for (name, output) in outputs.iter() {
            entries.push((name, tensor::to_js(output)?.into()));
        }
        Ok(object(entries))
    }
}

fn named_tensors(inputs: &JsValue) -> Result<Vec<(String, Tensor)>, JsError> {
    let Some(inputs) = Object::try_from(inputs).filter(|inputs| !inputs.is_array()) else {
        return Err(JsError::new("the inputs must be an object with a tensor for each name"));
    };
    let mut tensors = Vec::new();
    for key in Object::keys(inputs) {
        let name = key.as_string().unwrap_or_default();
        match tensor::from_js(&tensor::property(inputs, &name)) {
            Ok(tensor) => tensors.push((name, tensor)),
            Err(reason) => return Err(JsError::new(&format!("the input {name:?} is not a tensor: {reason}"))),
        }
    }
    Ok(tensors)
}

fn describe(port: &Port) -> Object {
    let mut entries = vec![("name", JsValue::from(&port.name))];
    if let Some(dtype) = port.dtype {
        entries.push(("type", dtype.to_string().into()));
    }
    if let Some(shape) = &port.shape {
        let size = |dim: &Dim| match dim {
            Dim::Fixed(size) => JsValue::from(*size),
            Dim::Free(label) => JsValue::from(label),
        };
        entries.push(("shape", shape.iter().map(size).collect::<Array>().into()));
    }
    object(entries)
}
