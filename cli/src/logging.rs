//! The format of the log on standard error.

use std::io::Write;
use std::time::Instant;

use log::Level;

pub(crate) fn start() {
    let mut builder = ferrule_api::logging::builder();
    let started = Instant::now();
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
