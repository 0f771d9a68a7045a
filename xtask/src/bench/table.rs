//! The benchmark's figures as Markdown.

use anyhow::{Context, Result};

const START: &str = "<!-- cargo xtask bench: start -->";
const END: &str = "<!-- cargo xtask bench: end -->";

/// The peers of each column of speeds.
const COMPARISONS: [&[usize]; 3] = [&[1], &[2], &[1, 2]];

/// What one engine measured in one round.
#[derive(Clone, Copy)]
pub(super) struct Sample {
    pub(super) ms: f64,
    pub(super) memory_mib: Option<f64>,
}

/// An engine's samples, one for each round, or why it has none.
pub(super) enum Outcome {
    Timed(Vec<Sample>),
    Failed(String),
}

/// The outcomes of ferrule, ONNX Runtime and OpenVINO.
pub(super) struct Row {
    pub(super) model: String,
    pub(super) outcomes: [Outcome; 3],
}

impl Outcome {
    fn median(&self, figure: impl Fn(&Sample) -> Option<f64>) -> Option<f64> {
        let Self::Timed(samples) = self else { return None };
        median(samples.iter().filter_map(figure).collect())
    }

    fn ms(&self) -> Option<f64> {
        self.median(|sample| Some(sample.ms))
    }

    fn time_cell(&self) -> String {
        match self {
            Self::Failed(status) => status.clone(),
            Self::Timed(_) => {
                cell(self.ms(), |ms| format!("{ms:.*}", usize::from(ms < 100.0) + usize::from(ms < 10.0)))
            }
        }
    }
}

impl Row {
    /// ferrule's speed as a multiple of that of the fastest among some peers.
    fn ratio(&self, peers: &[usize]) -> Option<f64> {
        Some(peers.iter().filter_map(|&peer| self.outcomes[peer].ms()).reduce(f64::min)? / self.outcomes[0].ms()?)
    }

    pub(super) fn render(&self) -> String {
        let times = self.outcomes.each_ref().map(Outcome::time_cell).join(" | ");
        let ratios = COMPARISONS.map(|peers| cell(self.ratio(peers), |ratio| format!("{ratio:.2}×"))).join(" | ");
        let memory = |outcome: &Outcome| cell(outcome.median(|sample| sample.memory_mib), |mib| format!("{mib:.0}"));
        format!("| {} | {times} | {ratios} | {} |", self.model, self.outcomes.each_ref().map(memory).join(" / "))
    }
}

fn cell(figure: Option<f64>, show: impl Fn(f64) -> String) -> String {
    figure.map_or("–".into(), show)
}

fn median(mut figures: Vec<f64>) -> Option<f64> {
    figures.sort_by(f64::total_cmp);
    let upper = figures.get(figures.len() / 2)?;
    Some(f64::midpoint(figures[(figures.len() - 1) / 2], *upper))
}

fn geometric_mean(figures: Vec<f64>) -> Option<f64> {
    if figures.is_empty() {
        return None;
    }
    Some((figures.iter().map(|figure| figure.ln()).sum::<f64>() / figures.len() as f64).exp())
}

/// A row with an average of each column of speeds. A cell says so if some models have no figure.
fn summary_row(title: &str, rows: &[Row], average: fn(Vec<f64>) -> Option<f64>) -> String {
    let cells = COMPARISONS.map(|peers| {
        let ratios: Vec<f64> = rows.iter().filter_map(|row| row.ratio(peers)).collect();
        let count =
            if ratios.len() == rows.len() { String::new() } else { format!(" ({} of {})", ratios.len(), rows.len()) };
        cell(average(ratios), |ratio| format!("**{ratio:.2}×**{count}"))
    });
    format!("| **{title}** | | | | {} | |", cells.join(" | "))
}

pub(super) fn render(threads: u32, rows: &[Row]) -> String {
    let plural = if threads == 1 { "" } else { "s" };
    let mut lines = vec![
        format!(
            "| {threads} thread{plural} | ferrule, ms | ONNX Runtime, ms | OpenVINO, ms | Speed against ONNX Runtime \
             | Against OpenVINO | Against the faster | Peak MiB of the three |"
        ),
        format!("| --- |{}", " --: |".repeat(7)),
    ];
    lines.extend(rows.iter().map(Row::render));
    lines.push(summary_row("Geometric mean", rows, geometric_mean));
    lines.push(summary_row("Median", rows, median));
    lines.join("\n")
}

/// The page with `text` between its markers.
pub(super) fn splice(page: &str, text: &str) -> Result<String> {
    let (before, rest) = page.split_once(START).with_context(|| format!("the marker {START} is missing"))?;
    let (_, after) = rest.split_once(END).with_context(|| format!("the marker {END} is missing"))?;
    Ok(format!("{before}{START}\n\n{text}\n\n{END}{after}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn timed(rounds: &[f64]) -> Outcome {
        Outcome::Timed(rounds.iter().map(|&ms| Sample { ms, memory_mib: Some(2.0 * ms) }).collect())
    }

    #[test]
    fn ratios_use_medians_and_the_averages_leave_out_failures() {
        let failed = |status: &str| Outcome::Failed(status.into());
        let rows = [
            Row { model: "a".into(), outcomes: [timed(&[5.0, 90.0, 4.0]), timed(&[30.0, 50.0]), failed("wrong")] },
            Row { model: "b".into(), outcomes: [timed(&[200.0]), timed(&[100.0]), failed("error")] },
            Row { model: "c".into(), outcomes: [failed("unsupported"), timed(&[1.0]), timed(&[2.0])] },
        ];
        let table = render(2, &rows);
        let expected = [
            "| a | 5.00 | 40.0 | wrong | 8.00× | – | 8.00× | 10 / 80 / – |",
            "| b | 200 | 100 | error | 0.50× | – | 0.50× | 400 / 200 / – |",
            "| c | unsupported | 1.00 | 2.00 | – | – | – | – / 2 / 4 |",
            "| **Geometric mean** | | | | **2.00×** (2 of 3) | – | **2.00×** (2 of 3) | |",
            "| **Median** | | | | **4.25×** (2 of 3) | – | **4.25×** (2 of 3) | |",
        ];
        assert_eq!(table.lines().skip(2).collect::<Vec<_>>(), expected);
    }

    #[test]
    fn only_the_text_between_the_markers_changes() {
        let page = format!("above\n{START}\nold\n{END}\nbelow\n");
        assert_eq!(splice(&page, "new").unwrap(), format!("above\n{START}\n\nnew\n\n{END}\nbelow\n"));
        assert!(splice(&format!("{END}{START}"), "new").is_err());
    }
}
