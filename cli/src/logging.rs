//! The log on standard error, which `FERRULE_LOG` filters.

use std::io::Write;
use std::time::Instant;

use log::{Level, LevelFilter};

/// A bare level is for ferrule's own crates. Anything else is a filter as `env_logger` reads it.
pub(crate) fn start() {
    let mut builder = env_logger::Builder::new();
    let started = Instant::now();
    builder.filter_module("ferrule", LevelFilter::Warn);
    match std::env::var("FERRULE_LOG").unwrap_or_default().trim() {
        "" => &mut builder,
        "1" => builder.filter_module("ferrule", LevelFilter::Debug),
        filter => match filter.parse() {
            Ok(level) => builder.filter_module("ferrule", level),
            Err(_) => builder.parse_filters(filter),
        },
    };
    builder.format(move |out, record| {
        if record.level() == Level::Warn {
            crate::text::eprint_line(format_args!("note: {}", record.args()));
            return Ok(());
        }
        let seconds = started.elapsed().as_secs_f64();
        let level = record.level().as_str().to_lowercase();
        crate::text::write_line(
            &mut *out,
            format_args!("[{seconds:8.3} {level:5} {}] {}", record.target(), record.args()),
        )?;
        out.flush()
    });
    builder.init();
}
