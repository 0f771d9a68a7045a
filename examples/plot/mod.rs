//! Line plots and heat maps as picture files, drawn with plotters.

#![allow(dead_code, reason = "each example uses a part")]

use std::ops::Range;
use std::path::Path;

use anyhow::{Result, anyhow};
use ferrule_api::image::{self, Normalization};
use ferrule_api::{DType, Tensor};
use plotters::coord::Shift;
use plotters::coord::ranged1d::{AsRangedCoord, ValueFormatter};
use plotters::prelude::*;
use plotters::style::register_font;

const WIDTH: usize = 720;
const HEIGHT: usize = 520;
const FONT: (&str, u32) = ("sans-serif", 16);
const LINE_COLOURS: [RGBColor; 2] = [RGBColor(31, 102, 191), RGBColor(217, 89, 26)];

/// The titles of a plot's axes.
pub(crate) struct Axes {
    pub(crate) x: &'static str,
    pub(crate) y: &'static str,
}

/// A line through `(x, y)` points, with its name in the legend.
pub(crate) struct Line {
    pub(crate) name: &'static str,
    pub(crate) points: Vec<(f64, f64)>,
}

/// Draws the loss of each training step, and its moving average.
pub(crate) fn losses(path: &Path, losses: &[f64]) -> Result<()> {
    let window = losses.len().div_ceil(50);
    let mut raw = Line { name: "loss", points: Vec::new() };
    let mut average = Line { name: "moving average", points: Vec::new() };
    for step in 1..=losses.len() {
        let recent = &losses[step.saturating_sub(window)..step];
        raw.points.push((step as f64, losses[step - 1]));
        average.points.push((step as f64, recent.iter().sum::<f64>() / recent.len() as f64));
    }
    let steps = 0.0..losses.len().max(1) as f64;
    line_plot(path, &Axes { x: "step", y: "loss" }, steps, vec![raw, average])
}

/// Draws lines on two logarithmic axes. Points that those cannot show are left out.
pub(crate) fn log_log(path: &Path, axes: &Axes, mut lines: Vec<Line>) -> Result<()> {
    for line in &mut lines {
        line.points.retain(|&(x, _)| fits_log_axis(x));
    }
    let x_range = decades(lines.iter().flat_map(|line| &line.points).map(|&(x, _)| x));
    line_plot(path, axes, x_range.log_scale(), lines)
}

/// Draws lines with a logarithmic y axis.
fn line_plot<X>(path: &Path, axes: &Axes, x_range: X, mut lines: Vec<Line>) -> Result<()>
where
    X: AsRangedCoord<Value = f64, CoordDescType: ValueFormatter<f64>>,
{
    for line in &mut lines {
        line.points.retain(|&(_, y)| fits_log_axis(y));
    }
    let y_range = decades(lines.iter().flat_map(|line| &line.points).map(|&(_, y)| y));
    render(path, |canvas| {
        let mut chart = layout(canvas).build_cartesian_2d(x_range, y_range.log_scale())?;
        draw_axes(&mut chart, axes)?;
        for (line, colour) in lines.into_iter().zip(LINE_COLOURS.iter().cycle()) {
            let style = colour.stroke_width(2);
            chart
                .draw_series(LineSeries::new(line.points, style))?
                .label(line.name)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
        }
        let mut legend = chart.configure_series_labels();
        Ok(legend.position(SeriesLabelPosition::UpperRight).background_style(WHITE).label_font(FONT).draw()?)
    })
}

/// Draws a value for each point of a plane, as one cell of a square grid, on a logarithmic colour scale.
pub(crate) fn heat_map(path: &Path, axes: &Axes, points: &[[f64; 2]], values: &[f64]) -> Result<()> {
    let x_range = extent(points.iter().map(|point| point[0]));
    let y_range = extent(points.iter().map(|point| point[1]));
    let levels = extent(values.iter().filter(|&&value| value > 0.0).map(|value| value.log10()));
    // A few scattered points still get small cells.
    let intervals = ((points.len() as f64).sqrt() - 1.0).max(4.0);
    let half_width = (x_range.end - x_range.start) / intervals / 2.0;
    let half_height = (y_range.end - y_range.start) / intervals / 2.0;
    let cells = points.iter().zip(values).map(|(&[x, y], value)| {
        let colour = ViridisRGB::get_color_normalized(value.log10().max(levels.start), levels.start, levels.end);
        Rectangle::new([(x - half_width, y - half_height), (x + half_width, y + half_height)], colour.filled())
    });
    render(path, |canvas| {
        // These margins leave a square for the cells.
        let mut chart = layout(canvas).margin_left(80).margin_right(130).build_cartesian_2d(
            x_range.start - half_width..x_range.end + half_width,
            y_range.start - half_height..y_range.end + half_height,
        )?;
        draw_axes(&mut chart, axes)?;
        chart.draw_series(cells)?;
        Ok(())
    })
}

/// Lets `draw` fill a white canvas, and saves that in the format of the path's extension.
fn render(path: &Path, draw: impl FnOnce(&DrawingArea<BitMapBackend<'_>, Shift>) -> Result<()>) -> Result<()> {
    // The font is compiled in, so the machine needs none of its own.
    register_font(FONT.0, FontStyle::Normal, dejavu::sans::regular()).map_err(|_| anyhow!("the font is invalid"))?;
    let mut rgb = vec![u8::MAX; 3 * WIDTH * HEIGHT];
    draw(&BitMapBackend::with_buffer(&mut rgb, (WIDTH as u32, HEIGHT as u32)).into_drawing_area())?;
    let planes = Tensor::from_fn(DType::F32, [3, HEIGHT, WIDTH], |i| {
        let channel = i / (WIDTH * HEIGHT);
        let pixel = i % (WIDTH * HEIGHT);
        f64::from(rgb[3 * pixel + channel]) / 255.0
    })?;
    Ok(image::write(path, &planes, &Normalization::default())?)
}

fn layout<'a, B: DrawingBackend>(canvas: &'a DrawingArea<B, Shift>) -> ChartBuilder<'a, 'static, B> {
    let mut builder = ChartBuilder::on(canvas);
    builder.margin(20).x_label_area_size(50).y_label_area_size(80);
    builder
}

fn draw_axes<X, Y>(chart: &mut ChartContext<'_, BitMapBackend<'_>, Cartesian2d<X, Y>>, axes: &Axes) -> Result<()>
where
    X: Ranged<ValueType = f64> + ValueFormatter<f64>,
    Y: Ranged<ValueType = f64> + ValueFormatter<f64>,
{
    let mut mesh = chart.configure_mesh();
    mesh.x_desc(axes.x).x_labels(8).x_label_formatter(&tick_label);
    mesh.y_desc(axes.y).y_label_formatter(&tick_label);
    Ok(mesh.label_style(FONT).light_line_style(BLACK.mix(0.05)).draw()?)
}

/// Rounds away the error that ticks gather, so that 0.30000000000000004 reads 0.3 and 1.4e-17 reads 0.
fn tick_label(&tick: &f64) -> String {
    let rounded = tick as f32;
    if rounded.abs() < 5e-16 {
        "0".into()
    } else if (1e-3..1e6).contains(&rounded.abs()) {
        format!("{rounded}")
    } else {
        format!("{rounded:e}")
    }
}

fn fits_log_axis(value: f64) -> bool {
    value > 0.0 && (value as f32).is_normal()
}

/// From the least value to the greatest, but never empty.
fn extent(values: impl Iterator<Item = f64>) -> Range<f64> {
    let mut low = f64::MAX;
    let mut high = f64::MIN;
    for value in values {
        low = low.min(value);
        high = high.max(value);
    }
    if low < high {
        low..high
    } else if low == high {
        low - 1.0..high + 1.0
    } else {
        0.0..1.0
    }
}

/// A range of whole powers of ten around positive values, as plotters puts no ticks on a narrower logarithmic axis.
fn decades(values: impl Iterator<Item = f64>) -> Range<f64> {
    let exponents = extent(values.map(f64::log10));
    // The slack keeps rounding from losing the ticks at both ends.
    0.999 * 10f64.powf(exponents.start.floor())..1.001 * 10f64.powf(exponents.end.ceil())
}
