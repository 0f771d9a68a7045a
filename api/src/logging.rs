//! The log on standard error, which `FERRULE_LOG` filters. It is for programs that have no logger of their own.

use std::sync::Once;

use log::LevelFilter;

/// A logger with that filter, for a program that chooses the format.
///
/// A bare level is for ferrule's own crates. Anything else is a filter as `env_logger` reads it.
pub fn builder() -> env_logger::Builder {
    let mut builder = env_logger::Builder::new();
    builder.filter_module("ferrule", LevelFilter::Warn);
    match std::env::var("FERRULE_LOG").unwrap_or_default().trim() {
        "" => &mut builder,
        "1" => builder.filter_module("ferrule", LevelFilter::Debug),
        filter => match filter.parse() {
            Ok(level) => builder.filter_module("ferrule", level),
            Err(_) => builder.parse_filters(filter),
        },
    };
    builder
}

/// Starts the log, unless there is a logger already.
pub fn start() {
    static START: Once = Once::new();
    START.call_once(|| {
        let _another_logger_has_the_lines = builder().try_init();
    });
}
