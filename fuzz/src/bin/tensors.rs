#![no_main]

ferrule_fuzz::program!(tensors);
