#![no_main]

ferrule_fuzz::program!(onnx);
