//! Handles. Each is a serial number cast to a pointer, so a stale or mistaken one is an error, not a crash.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use ferrule_api::tensor_core::sync::Mutex;

use crate::status::{Failure, Result, Status, guard};

static OBJECTS: Mutex<BTreeMap<usize, Arc<dyn Any + Send + Sync>>> = Mutex::new(BTreeMap::new());
static NEXT_SERIAL: AtomicUsize = AtomicUsize::new(1);

/// Something that C holds by a handle.
pub(crate) trait Object: Any + Send + Sync + Sized {
    /// What messages call it.
    const KIND: &str;

    fn into_handle(self) -> *mut Self {
        // Aligned, as C assumes of any pointer.
        let address = NEXT_SERIAL.fetch_add(1, Ordering::Relaxed).wrapping_mul(align_of::<u128>());
        OBJECTS.lock().insert(address, Arc::new(self));
        std::ptr::without_provenance_mut(address)
    }

    /// The object, which outlives its handle for as long as the caller keeps it.
    fn get(handle: *const Self) -> Result<Arc<Self>> {
        let object = OBJECTS.lock().get(&handle.addr()).cloned();
        object.and_then(|object| object.downcast().ok()).ok_or_else(|| {
            if handle.is_null() {
                Failure::argument(format!("the {} is null", Self::KIND))
            } else {
                Failure::argument(format!("the handle is not a valid {}, or has been released", Self::KIND))
            }
        })
    }

    fn release(handle: *const Self) -> Status {
        guard(|| {
            // Dropped after the lock, since that may wait for a device.
            let _object = Self::get(handle)?;
            let mut objects = OBJECTS.lock();
            objects.remove(&handle.addr());
            if objects.is_empty() {
                // Frees the root node, which leak checkers would report.
                objects.clear();
            }
            Ok(())
        })
    }
}
