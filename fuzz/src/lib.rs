//! Fuzz targets for all that ferrule reads from files. `cargo xtask fuzz` seeds and runs them.
//!
//! A [target](targets) takes a file's bytes, and may refuse them but not panic, abort or hang. Its [mutator](mutate)
//! changes what a file says and keeps its framing and checksums right, so that most inputs get past the parser.
//!
//! ```
//! ferrule_fuzz::targets::cluster(b"devices_per_node = 0");
//! ```

mod inputs;
pub mod mutate;
pub mod targets;
mod work_limit;

/// Makes a program of the target and the mutator that are called `$name`.
#[macro_export]
macro_rules! program {
    ($name:ident) => {
        libfuzzer_sys::fuzz_target!(|file: &[u8]| -> libfuzzer_sys::Corpus { $crate::targets::$name(file).into() });
        libfuzzer_sys::fuzz_mutator!(|buffer: &mut [u8], size: usize, capacity: usize, seed: u32| {
            let changed = $crate::mutate::apply($crate::mutate::$name, &buffer[..size], None, seed);
            $crate::mutate::store(changed, &mut buffer[..capacity])
                .unwrap_or_else(|| libfuzzer_sys::fuzzer_mutate(buffer, size, capacity))
        });
        libfuzzer_sys::fuzz_crossover!(|file: &[u8], donor: &[u8], buffer: &mut [u8], seed: u32| {
            let changed = $crate::mutate::apply($crate::mutate::$name, file, Some(donor), seed);
            $crate::mutate::store(changed, buffer).unwrap_or(0)
        });
    };
}
