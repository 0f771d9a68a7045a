//! Reads ONNX models into ferrule graphs.
