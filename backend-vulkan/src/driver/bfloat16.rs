//! `VK_KHR_shader_bfloat16`, which is newer than ash.

use std::ffi::{CStr, c_void};

use ash::vk;

pub(super) const NAME: &CStr = c"VK_KHR_shader_bfloat16";

/// The extension's first value in every enumeration.
const FIRST_VALUE: i32 = 1_000_141_000;

pub(super) const COMPONENT_TYPE: vk::ComponentTypeKHR = vk::ComponentTypeKHR::from_raw(FIRST_VALUE);

/// `VkPhysicalDeviceShaderBfloat16FeaturesKHR`.
#[repr(C)]
pub(super) struct Features {
    structure_type: vk::StructureType,
    next: *mut c_void,
    pub(super) has_type: vk::Bool32,
    has_dot_product: vk::Bool32,
    pub(super) has_cooperative_matrix: vk::Bool32,
}

impl Features {
    pub(super) fn new(has_matrices: bool) -> Self {
        Self {
            structure_type: vk::StructureType::from_raw(FIRST_VALUE),
            next: std::ptr::null_mut(),
            has_type: has_matrices.into(),
            has_dot_product: vk::FALSE,
            has_cooperative_matrix: has_matrices.into(),
        }
    }
}

// SAFETY: it has the layout that the specification gives, which lets it extend both structures.
unsafe impl vk::ExtendsPhysicalDeviceFeatures2 for Features {}
// SAFETY: as above.
unsafe impl vk::ExtendsDeviceCreateInfo for Features {}
