#![no_main]

ferrule_fuzz::program!(gguf);
