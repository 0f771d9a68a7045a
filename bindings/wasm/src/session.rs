//! A compiled model, as a class of JavaScript.

use ferrule_api::graph::{Dim, Port};
use ferrule_api::onnx::{self, ExternalData};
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
    /** Whether a call may leave this input out. */
    optional: boolean;
}

export interface SessionOptions {
    /** The files that hold an ONNX model's weights, by the locations that the model gives. */
    externalData?: Record<string, ArrayBuffer | Uint8Array>;
}
"#;

/// Makes a panic an exception with its message. It would otherwise be a bare trap.
#[wasm_bindgen(start, private)]
fn start() {
    std::panic::set_hook(Box::new(|panic| wasm_bindgen::throw_str(&format!("ferrule has a bug: {panic}"))));
}

/// A model that is compiled for the CPU. `free` releases its memory.
#[wasm_bindgen]
pub struct Session(ferrule_api::Session);

#[wasm_bindgen]
impl Session {
    /// Compiles a module, or an ONNX model.
    #[wasm_bindgen(constructor)]
    pub fn new(
        #[wasm_bindgen(unchecked_param_type = "ArrayBuffer | Uint8Array")] model: &JsValue,
        #[wasm_bindgen(unchecked_optional_param_type = "SessionOptions")] options: Option<Object>,
    ) -> Result<Self, JsError> {
        let bytes = tensor::file_content(model, "a model")?;
        let external = external_data(&options.unwrap_or_default())?;
        let model = if external.files.is_empty() {
            Model::from_bytes(bytes)?
        } else {
            onnx::Model::from_bytes_with(bytes, external)?.into()
        };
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

/// The properties of `what`.
fn entries(value: &JsValue, what: &str) -> Result<Vec<(String, JsValue)>, JsError> {
    let Some(object) = Object::try_from(value).filter(|object| !object.is_array()) else {
        return Err(JsError::new(&format!("{what} must be an object")));
    };
    let names = Object::keys(object).into_iter().filter_map(|key| key.as_string());
    Ok(names.map(|name| (name.clone(), tensor::property(object, &name))).collect())
}

fn external_data(options: &JsValue) -> Result<ExternalData, JsError> {
    let mut external = ExternalData::default();
    for (option, files) in entries(options, "the options")? {
        if option != "externalData" {
            return Err(JsError::new(&format!("there is no option {option:?}: the only one is \"externalData\"")));
        }
        for (location, content) in entries(&files, "`externalData`")? {
            let content = tensor::file_content(&content, &format!("the external data {location:?}"))?;
            external.files.insert(location, content);
        }
    }
    Ok(external)
}

fn named_tensors(inputs: &JsValue) -> Result<Vec<(String, Tensor)>, JsError> {
    let mut tensors = Vec::new();
    for (name, value) in entries(inputs, "the inputs")? {
        match tensor::from_js(&value) {
            Ok(tensor) => tensors.push((name, tensor)),
            Err(reason) => return Err(JsError::new(&format!("the input {name:?} is not a tensor: {reason}"))),
        }
    }
    Ok(tensors)
}

fn describe(port: &Port) -> Object {
    let mut entries = vec![("name", JsValue::from(&port.name)), ("optional", port.optional.into())];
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
