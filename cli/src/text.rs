//! Writing to the terminal: lines, tables and numbers.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{self, Write};
use std::time::Duration;

use ferrule_api::Shape;
use ferrule_api::graph::Origin;

use crate::ranks;

/// Like `println!`, but a closed pipe is an error for `main` instead of a panic.
macro_rules! say {
    ($($format:tt)*) => { $crate::text::print_line(format_args!($($format)*))? };
}

pub(crate) use say;

/// Whether a terminal would obey a character instead of showing it. Some reverse the order of the text.
pub(crate) fn controls_terminal(c: char) -> bool {
    c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

/// Names come from the model, so nothing in a line may control the terminal or start another line.
pub(crate) fn write_line(mut out: impl Write, line: impl Display) -> io::Result<()> {
    // In one piece, since several ranks may share the terminal.
    out.write_all((line.to_string().replace(controls_terminal, "\u{fffd}") + "\n").as_bytes())
}

/// A heading, after an empty line.
pub(crate) fn section(title: impl Display) -> io::Result<()> {
    print_line("")?;
    print_line(title)
}

/// A line on standard output, unless this is an MPI rank other than 0.
pub(crate) fn print_line(line: impl Display) -> io::Result<()> {
    if ranks::is_root() { write_line(io::stdout(), line) } else { Ok(()) }
}

/// The same on standard error.
pub(crate) fn eprint_line(line: impl Display) {
    if ranks::is_root() {
        // If standard error is closed, there is nowhere to report that.
        let _ = write_line(io::stderr(), line);
    }
}

/// Prints indented rows in columns. `alignment` has `<` (left) or `>` (right) for each column.
pub(crate) fn table<const N: usize>(alignment: &str, rows: impl IntoIterator<Item = [String; N]>) -> io::Result<()> {
    let rows: Vec<_> = rows.into_iter().collect();
    let widths = (0..N).map(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    let columns: Vec<(usize, char)> = widths.zip(alignment.chars()).collect();
    for row in &rows {
        let cells = row.iter().zip(&columns).map(|(cell, &(width, side))| {
            let padding = " ".repeat(width - cell.chars().count());
            if side == '<' { format!("  {cell}{padding}") } else { format!("  {padding}{cell}") }
        });
        say!("{}", cells.collect::<String>().trim_end());
    }
    Ok(())
}

/// The same table under a row of headings.
pub(crate) fn headed_table<const N: usize>(
    alignment: &str,
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    table(alignment, std::iter::once(headings.map(String::from)).chain(rows))
}

pub(crate) fn milliseconds(time: Duration) -> f64 {
    time.as_nanos() as f64 / 1e6
}

/// Milliseconds, without the unit.
pub(crate) fn ms(time: Duration) -> String {
    format!("{:.3}", milliseconds(time))
}

pub(crate) fn bytes(count: impl Into<Option<u64>>) -> String {
    count.into().map_or("unknown".into(), |count| indicatif::HumanBytes(count).to_string())
}

/// Such as `1 variant` or `2 variants`.
pub(crate) fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// As `--shape` takes it.
pub(crate) fn shape(shape: &Shape) -> String {
    shape.iter().map(usize::to_string).collect::<Vec<_>>().join("x")
}

/// The first few items, and how many more there are.
pub(crate) fn abridged(items: impl ExactSizeIterator<Item = String>, shown: usize) -> String {
    let more = items.len().saturating_sub(shown);
    let mut parts: Vec<_> = items.take(shown).collect();
    if more > 0 {
        parts.push(format!("and {more} more"));
    }
    parts.join(", ")
}

pub(crate) fn named_shapes(shapes: &[(String, Shape)]) -> String {
    abridged(shapes.iter().map(|(name, shape)| format!("{name} {shape}")), 3)
}

pub(crate) fn nodes(origins: &[Origin]) -> String {
    let name = |node: &Origin| match node.name() {
        name if name.to_lowercase().contains(&node.operator().to_lowercase()) => name.into(),
        name => format!("{name} ({})", node.operator()),
    };
    abridged(origins.iter().map(name), 3)
}

pub(crate) fn operators(counts: &BTreeMap<String, usize>) -> String {
    let counts: Vec<String> = counts.iter().map(|(operator, count)| format!("{operator} ×{count}")).collect();
    if counts.is_empty() { "none".into() } else { counts.join(", ") }
}
