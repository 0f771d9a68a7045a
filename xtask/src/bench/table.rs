//! The benchmark's figures as Markdown.

use anyhow::{Context, Result};

/// What the engines compute in. Each precision has tables of its own.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(super) enum Precision {
    F32,
    Bf16,
}

impl Precision {
    pub(super) fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::Bf16 => "bf16",
        }
    }

    /// The command that makes its tables, which also names their markers.
    pub(super) fn command(self) -> &'static str {
        match self {
            Self::F32 => "cargo xtask bench",
            Self::Bf16 => "cargo xtask bench --precision bf16",
        }
    }
}

/// The peers of each column of speeds.
const COMPARISONS: [&[usize]; 3] = [&[1], &[2], &[1, 2]];

/// What one engine measured in one round.
#[derive(Clone, Copy)]
pub(super) struct Sample {
    pub(super) ms: f64,
    pub(super) memory_mib: Option<f64>,
    /// As a share of an output's norm.
    pub(super) error: Option<f64>,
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

    pub(super) fn render(&self, precision: Precision) -> String {
        let times = self.outcomes.each_ref().map(Outcome::time_cell).join(" | ");
        let ratios = COMPARISONS.map(|peers| cell(self.ratio(peers), |ratio| format!("{ratio:.2}×"))).join(" | ");
        let last = |outcome: &Outcome| match precision {
            Precision::F32 => cell(outcome.median(|sample| sample.memory_mib), |mib| format!("{mib:.0}")),
            Precision::Bf16 => cell(outcome.median(|sample| sample.error), |error| format!("{:.2}", 100.0 * error)),
        };
        format!("| {} | {times} | {ratios} | {} |", self.model, self.outcomes.each_ref().map(last).join(" / "))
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

pub(super) fn render(threads: u32, rows: &[Row], precision: Precision) -> String {
    let last = if precision == Precision::F32 { "Peak MiB of the three" } else { "Errors of the three, %" };
    let plural = if threads == 1 { "" } else { "s" };
    let mut lines = vec![
        format!(
            "| {threads} thread{plural} | ferrule, ms | ONNX Runtime, ms | OpenVINO, ms | Speed against ONNX Runtime \
             | Against OpenVINO | Against the faster | {last} |"
        ),
        format!("| --- |{}", " --: |".repeat(7)),
    ];
    lines.extend(rows.iter().map(|row| row.render(precision)));
    lines.push(summary_row("Geometric mean", rows, geometric_mean));
    lines.push(summary_row("Median", rows, median));
    lines.join("\n")
}

/// The page with `text` between the markers of a precision.
pub(super) fn splice(page: &str, text: &str, precision: Precision) -> Result<String> {
    let [start, end] = ["start", "end"].map(|side| format!("<!-- {}: {side} -->", precision.command()));
    let (before, rest) = page.split_once(&start).with_context(|| format!("the marker {start} is missing"))?;
    let (_, after) = rest.split_once(&end).with_context(|| format!("the marker {end} is missing"))?;
    Ok(format!("{before}{start}\n\n{text}\n\n{end}{after}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn timed(rounds: &[f64]) -> Outcome {
        Outcome::Timed(
            rounds.iter().map(|&ms| Sample { ms, memory_mib: Some(2.0 * ms), error: Some(ms / 1e4) }).collect(),
        )
    }

    #[test]
    fn ratios_use_medians_and_the_averages_leave_out_failures() {
        let failed = |status: &str| Outcome::Failed(status.into());
        let rows = [
            Row { model: "a".into(), outcomes: [timed(&[5.0, 90.0, 4.0]), timed(&[30.0, 50.0]), failed("wrong")] },
            Row { model: "b".into(), outcomes: [timed(&[200.0]), timed(&[100.0]), failed("error")] },
            Row { model: "c".into(), outcomes: [failed("unsupported"), timed(&[1.0]), timed(&[2.0])] },
        ];
        let table = render(2, &rows, Precision::F32);
        let expected = [
            "| a | 5.00 | 40.0 | wrong | 8.00× | – | 8.00× | 10 / 80 / – |",
            "| b | 200 | 100 | error | 0.50× | – | 0.50× | 400 / 200 / – |",
            "| c | unsupported | 1.00 | 2.00 | – | – | – | – / 2 / 4 |",
            "| **Geometric mean** | | | | **2.00×** (2 of 3) | – | **2.00×** (2 of 3) | |",
            "| **Median** | | | | **4.25×** (2 of 3) | – | **4.25×** (2 of 3) | |",
        ];
        assert_eq!(table.lines().skip(2).collect::<Vec<_>>(), expected);
        assert!(rows[0].render(Precision::Bf16).ends_with("| 8.00× | 0.05 / 0.40 / – |"));
    }

    #[test]
    fn only_the_text_between_the_markers_changes() {
        const START: &str = "<!-- cargo xtask bench: start -->";
        const END: &str = "<!-- cargo xtask bench: end -->";
        let page = format!("above\n{START}\nold\n{END}\nbelow\n");
        assert_eq!(splice(&page, "new", Precision::F32).unwrap(), format!("above\n{START}\n\nnew\n\n{END}\nbelow\n"));
        assert!(splice(&format!("{END}{START}"), "new", Precision::F32).is_err());
        assert!(splice(&page, "new", Precision::Bf16).is_err());
    }
}
