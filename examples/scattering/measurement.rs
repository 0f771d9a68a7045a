//! Reading q, I and dI from the text files that instruments and spreadsheets write.

use std::path::Path;

use anyhow::{Context, Result, ensure};

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Measurement {
    pub(crate) q: Vec<f64>,
    pub(crate) intensity: Vec<f64>,
    pub(crate) error: Vec<f64>,
    /// The rows of numbers that cannot be used: those that are not finite, or whose dI is not positive.
    pub(crate) skipped: usize,
}

impl Measurement {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        let measurement = Self::parse(&decode(&bytes));
        ensure!(!measurement.q.is_empty(), "{} has no row that starts with q, I and a positive dI", path.display());
        Ok(measurement)
    }

    /// A line that starts with three numbers is a row, and any other is a header or a comment.
    pub(crate) fn parse(text: &str) -> Self {
        let mut all = Self::default();
        for line in text.trim_start_matches('\u{feff}').split(['\n', '\r']).filter_map(|line| line.split('#').next()) {
            // Where commas do not separate the columns, they are decimal points.
            let Some([q, intensity, error]) =
                numbers(&line.replace(',', "."), &[';']).or_else(|| numbers(line, &[';', ',']))
            else {
                continue;
            };
            if (q + intensity + error).is_finite() && error > 0.0 {
                all.q.push(q);
                all.intensity.push(intensity);
                all.error.push(error);
            } else {
                all.skipped += 1;
            }
        }
        all
    }
}

fn numbers(line: &str, separators: &[char]) -> Option<[f64; 3]> {
    let mut fields =
        line.split(|c: char| c.is_whitespace() || separators.contains(&c)).filter(|field| !field.is_empty());
    // A comma that ends a field was a separator after all.
    let mut next = || {
        fields.next().filter(|field| !field.ends_with('.') || separators.contains(&','))?.trim_matches('"').parse().ok()
    };
    Some([next()?, next()?, next()?])
}

/// UTF-16 if it is marked so. Other encodings differ from UTF-8 only in the headers.
fn decode(bytes: &[u8]) -> String {
    let wide = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    match bytes {
        [0xff, 0xfe, ..] => wide(u16::from_le_bytes),
        [0xfe, 0xff, ..] => wide(u16::from_be_bytes),
        _ => String::from_utf8_lossy(bytes).into(),
    }
}
