//! The loader and the instance, with or without the validation layer.

use std::ffi::{CStr, c_void};
use std::sync::OnceLock;

use ash::vk;
use parking_lot::Mutex;

use super::Adapter;
use crate::error::{Error, Result};

const VALIDATION_LAYER: &CStr = c"VK_LAYER_KHRONOS_validation";

/// The validation layer's first message. It is never cleared, so no fault goes unseen.
static VALIDATION_ERROR: Mutex<Option<String>> = Mutex::new(None);

/// Held while devices are listed, opened or destroyed. Vulkan allows those side by side, but the loader and some
/// drivers then crash or hang.
pub(super) static DEVICES: Mutex<()> = Mutex::new(());

/// A connection to the machine's drivers.
///
/// It lasts as long as the process: destroying an instance unloads the drivers, which some do
/// not survive while their threads or exit handlers are about.
pub(crate) struct Instance {
    pub(super) entry: ash::Entry,
    pub(super) raw: ash::Instance,
    pub(crate) validates: bool,
}

impl Instance {
    pub(crate) fn get(validate: bool) -> Result<&'static Self> {
        static INSTANCES: [OnceLock<Result<Instance>>; 2] = [const { OnceLock::new() }; 2];
        let instance = INSTANCES[usize::from(validate)].get_or_init(|| Self::new(validate));
        instance.as_ref().map_err(Clone::clone)
    }

    fn new(validates: bool) -> Result<Self> {
        let entry = super::loader::load()?;
        let application = vk::ApplicationInfo::default().engine_name(c"ferrule").api_version(vk::API_VERSION_1_2);
        let layers = [VALIDATION_LAYER.as_ptr()];
        let mut extensions = Vec::new();
        let checks = [vk::ValidationFeatureEnableEXT::SYNCHRONIZATION_VALIDATION];
        let mut checks = vk::ValidationFeaturesEXT::default().enabled_validation_features(&checks);
        let mut info = vk::InstanceCreateInfo::default().application_info(&application);
        if validates {
            extensions.extend([ash::ext::debug_utils::NAME.as_ptr(), ash::ext::validation_features::NAME.as_ptr()]);
            info = info.enabled_layer_names(&layers).push_next(&mut checks);
        }
        // The loader hides a driver that is layered over another interface, such as Metal, unless it is asked for.
        let portability = ash::khr::portability_enumeration::NAME;
        // SAFETY: the call has no demands on its caller.
        let offered = unsafe { entry.enumerate_instance_extension_properties(None) }.unwrap_or_default();
        if offered.iter().any(|extension| extension.extension_name_as_c_str() == Ok(portability)) {
            extensions.push(portability.as_ptr());
            info = info.flags(vk::InstanceCreateFlags::ENUMERATE_PORTABILITY_KHR);
        }
        let info = info.enabled_extension_names(&extensions);
        // SAFETY: `info` and all that it points to outlive the call.
        let raw = unsafe { entry.create_instance(&info, None) }.map_err(|code| match code {
            vk::Result::ERROR_LAYER_NOT_PRESENT => Error::NoValidationLayer,
            _ => Error::NoDriver(format!("the loader answered {code:?}")),
        })?;
        let instance = Self { entry, raw, validates };
        if validates {
            instance.listen()?;
        }
        Ok(instance)
    }

    fn listen(&self) -> Result<()> {
        use vk::DebugUtilsMessageSeverityFlagsEXT as Severity;
        let info = vk::DebugUtilsMessengerCreateInfoEXT::default()
            .message_severity(Severity::WARNING | Severity::ERROR)
            .message_type(vk::DebugUtilsMessageTypeFlagsEXT::VALIDATION)
            .pfn_user_callback(Some(on_validation_message));
        let debug = ash::ext::debug_utils::Instance::new(&self.entry, &self.raw);
        // SAFETY: the extension is enabled, and the messenger lives as long as the instance.
        unsafe { debug.create_debug_utils_messenger(&info, None) }?;
        Ok(())
    }

    /// The devices, in the loader's order. There is at least one.
    pub(crate) fn adapters(&'static self) -> Result<Vec<Adapter>> {
        let _guard = DEVICES.lock();
        // SAFETY: the instance is never destroyed.
        match unsafe { self.raw.enumerate_physical_devices() } {
            Ok(found) if !found.is_empty() => found.into_iter().map(|raw| Adapter::new(self, raw)).collect(),
            _ => Err(Error::NoDriver("the loader lists no device".into())),
        }
    }

    /// Fails if the validation layer has reported a fault.
    pub(crate) fn check(&self) -> Result<()> {
        if self.validates
            && let Some(message) = VALIDATION_ERROR.lock().clone()
        {
            return Err(Error::Validation(message));
        }
        Ok(())
    }
}

unsafe extern "system" fn on_validation_message(
    _: vk::DebugUtilsMessageSeverityFlagsEXT,
    _: vk::DebugUtilsMessageTypeFlagsEXT,
    data: *const vk::DebugUtilsMessengerCallbackDataEXT<'_>,
    _: *mut c_void,
) -> vk::Bool32 {
    // SAFETY: the layer passes valid data, whose message ends in a NUL, for the length of the call.
    let message = unsafe { (*data).message_as_c_str() }.unwrap_or_default();
    VALIDATION_ERROR.lock().get_or_insert_with(|| message.to_string_lossy().into_owned());
    vk::FALSE
}
