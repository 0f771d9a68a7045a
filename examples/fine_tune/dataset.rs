//! Labelled texts, from lines of a label, a tab and a text.

use std::path::Path;

use anyhow::{Context, Result, ensure};

/// Messages that a language model wrote and labelled for this example.
const MESSAGES: &[u8] = include_bytes!("messages.tsv");

#[derive(Debug, PartialEq)]
pub(crate) struct Sample {
    /// An index into the labels.
    pub(crate) class: usize,
    pub(crate) text: String,
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Dataset {
    /// The name of each class, in the order of first appearance.
    pub(crate) labels: Vec<String>,
    pub(crate) samples: Vec<Sample>,
}

impl Dataset {
    pub(crate) fn built_in() -> Result<Self> {
        Self::parse(MESSAGES)
    }

    pub(crate) fn read(path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
        Self::parse(&bytes).with_context(|| format!("cannot read {}", path.display()))
    }

    fn parse(bytes: &[u8]) -> Result<Self> {
        // This follows a byte order mark to UTF-16.
        let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
        ensure!(!is_malformed && !text.contains('\0'), "it is not valid {}: save it as UTF-8", encoding.name());
        let mut format = csv::ReaderBuilder::new();
        // Quotes are ordinary characters, or else a text that opens one would swallow the lines after it.
        format.delimiter(b'\t').has_headers(false).flexible(true).quoting(false).trim(csv::Trim::All);

        let mut dataset = Self::default();
        for record in format.from_reader(text.as_bytes()).records() {
            let record = record?;
            let cells: Vec<&str> = record.iter().collect();
            if cells.iter().all(|cell| cell.is_empty()) {
                continue;
            }
            ensure!(cells.len() > 1, "the line {:?} has no tab after its label", cells[0]);
            let class = dataset.class_of(cells[0]);
            dataset.samples.push(Sample { class, text: cells[1..].join("\t") });
        }
        Ok(dataset)
    }

    /// The index of a label, which is added if it is new.
    fn class_of(&mut self, label: &str) -> usize {
        if let Some(class) = self.labels.iter().position(|known| known == label) {
            return class;
        }
        self.labels.push(label.into());
        self.labels.len() - 1
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_come_in_many_forms() -> Result<()> {
        let plain = "late\t\"Tomorrow, you said\nprice\t3 €?\tReally?\nlate\tStill waiting";
        let expected = Dataset::parse(plain.as_bytes())?;
        assert_eq!(expected.labels, ["late", "price"]);
        assert_eq!(expected.samples[1], Sample { class: 1, text: "3 €?\tReally?".into() });

        let windows = format!("\u{feff}{}\r\n", plain.replace('\n', "\r\n\t\r\n"));
        let utf16: Vec<u8> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(Dataset::parse(windows.as_bytes())?, expected);
        assert_eq!(Dataset::parse(&utf16)?, expected);
        Ok(())
    }

    #[test]
    fn mistakes_are_named() {
        assert!(Dataset::parse(b"late,Still waiting").unwrap_err().to_string().contains("no tab"));
        assert!(Dataset::parse(b"price\t3 \xa3?").unwrap_err().to_string().contains("UTF-8"));
    }
}
