//! Reads q, I and dI from the text files that instruments and spreadsheets write.

use std::path::Path;

use anyhow::{Context, Result, ensure};

const COLUMNS: [&str; 3] = ["q", "i", "di"];

/// A measured scattering curve.
#[derive(Debug, Default, PartialEq)]
pub(crate) struct Measurement {
    pub(crate) q: Vec<f64>,
    pub(crate) intensity: Vec<f64>,
    /// The standard deviation dI of each intensity.
    pub(crate) error: Vec<f64>,
    /// The rows that cannot be used: those that are incomplete or not finite, or whose dI is not positive.
    pub(crate) skipped: usize,
}

impl Measurement {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        let measurement = Self::parse(&bytes).with_context(|| format!("cannot read {}", path.display()))?;
        ensure!(!measurement.q.is_empty(), "{} has no row that starts with q, I and a positive dI", path.display());
        Ok(measurement)
    }

    /// A line that starts with three numbers is a row. Headers and comments are passed over.
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self> {
        // This follows a byte order mark to UTF-16. Other encodings differ from UTF-8 only in headers and comments.
        let (text, ..) = encoding_rs::UTF_8.decode(bytes);
        let mut measurement = Self::default();
        for (number, line) in (1..).zip(text.lines().flat_map(|line| line.split('\r'))) {
            let line = line.split_once('#').map_or(line, |(before_comment, _)| before_comment);
            // Blanks come before commas, which may be decimal marks.
            let row = parse_row(line, b';')
                .or_else(|| parse_row(&line.split_whitespace().collect::<Vec<_>>().join(" "), b' '))
                .or_else(|| parse_row(line, b','));
            match row {
                Some([q, intensity, error]) if (q + intensity + error).is_finite() && error > 0.0 => {
                    measurement.q.push(q);
                    measurement.intensity.push(intensity);
                    measurement.error.push(error);
                }
                Some(_) => measurement.skipped += 1,
                None => {
                    if is_incomplete_row(line).with_context(|| format!("line {number} is {line:?}"))? {
                        measurement.skipped += 1;
                    }
                }
            }
        }
        Ok(measurement)
    }
}

/// The first three cells after any empty ones, if they are numbers with the same decimal mark.
fn parse_row(line: &str, delimiter: u8) -> Option<[f64; 3]> {
    let mut format = csv::ReaderBuilder::new();
    format.has_headers(false).delimiter(delimiter).trim(csv::Trim::All);
    let record = format.from_reader(line.as_bytes()).into_records().next()?.ok()?;
    let cells: Vec<&str> = record.iter().skip_while(|cell| cell.is_empty()).take(3).collect();
    let has_decimal_points = cells.iter().any(|cell| cell.contains('.'));
    let mut row = Vec::new();
    for cell in cells {
        let number = if has_decimal_points { cell.parse() } else { cell.replace(',', ".").parse() };
        row.push(number.ok()?);
    }
    row.try_into().ok()
}

/// Tells a row that lacks a number from a header, for a line that is not a row. Fails rather than guess at columns.
fn is_incomplete_row(line: &str) -> Result<bool> {
    let line = line.to_lowercase();
    let words = line.split(|c: char| c.is_whitespace() || ",;\"".contains(c));
    let words: Vec<&str> = words.filter(|word| !word.is_empty()).take(3).collect();
    let is_column_header = COLUMNS.iter().all(|name| words.contains(name));
    ensure!(!is_column_header || words == COLUMNS, "the columns must be in the order q, I, dI");
    let numbers = words.iter().filter(|word| word.parse::<f64>().is_ok()).count();
    ensure!(
        numbers < 3,
        "write q, I and dI with one delimiter and one decimal mark, and without empty cells or thousands separators"
    );
    Ok(numbers == 2)
}
