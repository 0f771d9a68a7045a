//! SIMD kernels for ferrule graphs.
