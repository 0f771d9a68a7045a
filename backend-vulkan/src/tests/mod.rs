//! Tests that need a Vulkan device. They run under the validation layer and `spirv-val`.

mod suite;
