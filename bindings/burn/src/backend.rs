//! The type that Burn programs name.

use burn_backend::{Backend, BackendTypes, DType, DTypeUsage, DTypeUsageSet, DeviceId, ExecutionError};

use crate::lazy::{self, Engine};
use crate::{FerruleDevice, FerruleTensor, NoQuantizedTensor, convert, random};

/// The Burn backend. Its default types are `f32` and `i32`; `burn_tensor::set_default_dtypes` selects others.
#[derive(Clone, Copy, Debug, Default)]
pub struct Ferrule;

impl BackendTypes for Ferrule {
    type Device = FerruleDevice;
    type FloatTensorPrimitive = FerruleTensor;
    type FloatElem = f32;
    type IntTensorPrimitive = FerruleTensor;
    type IntElem = i32;
    type BoolTensorPrimitive = FerruleTensor;
    type BoolElem = bool;
    type QuantizedTensorPrimitive = NoQuantizedTensor;
}

impl Backend for Ferrule {
    fn name(device: &FerruleDevice) -> String {
        format!("ferrule<{device}>")
    }

    fn seed(_: &FerruleDevice, seed: u64) {
        random::seed(seed);
    }

    fn sync(device: &FerruleDevice) -> Result<(), ExecutionError> {
        lazy::sync(*device).map_err(convert::execution_error)
    }

    fn memory_cleanup(device: &FerruleDevice) {
        if let Ok(engine) = Engine::of(*device) {
            engine.clear_cache();
        }
    }

    fn dtype_usage(device: &FerruleDevice, dtype: DType) -> DTypeUsageSet {
        let has_f64 = || Engine::of(*device).is_ok_and(|engine| engine.info.f64);
        let is_supported = convert::supported(dtype).is_some() && (dtype != DType::F64 || has_f64());
        if is_supported { DTypeUsage::general() } else { DTypeUsageSet::empty() }
    }

    fn device_count(type_id: u16) -> usize {
        let present = ferrule_api::devices().into_iter().flatten();
        let ids = present.filter_map(|(info, _)| FerruleDevice::from_name(&info.id)).map(DeviceId::from);
        ids.filter(|id| id.type_id == type_id).count()
    }
}
