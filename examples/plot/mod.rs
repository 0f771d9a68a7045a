//! Line plots and heat maps as picture files, for the examples that draw.

#![allow(dead_code, reason = "each example uses a part")]

use std::path::Path;

use ferrule_api::image::{self, Normalization};
use ferrule_api::{Result, Tensor};

const WIDTH: usize = 720;
const HEIGHT: usize = 520;
/// The frame's left, right, top and bottom.
const FRAME: [f64; 4] = [80.0, 690.0, 30.0, 470.0];

type Colour = [f32; 3];

const INK: Colour = [0.1; 3];
const GRID: Colour = [0.88; 3];
const SERIES: [Colour; 2] = [[0.12, 0.40, 0.75], [0.85, 0.35, 0.10]];

/// One direction of a plot.
#[derive(Clone, Copy)]
pub(crate) struct Axis<'a> {
    pub(crate) label: &'a str,
    pub(crate) is_logarithmic: bool,
}

/// An axis with the range that it shows, after any logarithm.
struct Scale<'a> {
    axis: Axis<'a>,
    range: [f64; 2],
    pixels: [f64; 2],
}

impl<'a> Scale<'a> {
    fn new(axis: Axis<'a>, values: impl Iterator<Item = f64>, pixels: [f64; 2]) -> Self {
        let shown = values
            .map(|value| if axis.is_logarithmic { value.log10() } else { value })
            .filter(|value| value.is_finite());
        let [low, high] = shown.fold([f64::MAX, f64::MIN], |[low, high], value| [low.min(value), high.max(value)]);
        let range = if low < high {
            [low, high]
        } else if low == high {
            [low - 1.0, high + 1.0]
        } else {
            [0.0, 1.0]
        };
        Self { axis, range, pixels }
    }

    fn pixel(&self, value: f64) -> f64 {
        let shown = if self.axis.is_logarithmic { value.log10() } else { value };
        self.pixels[0] + (shown - self.range[0]) / (self.range[1] - self.range[0]) * (self.pixels[1] - self.pixels[0])
    }

    /// Round values in the range.
    fn ticks(&self) -> Vec<f64> {
        let by_decades = self.axis.is_logarithmic && self.range[1] - self.range[0] >= 1.5;
        let [low, high] =
            self.range.map(|end| if self.axis.is_logarithmic && !by_decades { 10f64.powf(end) } else { end });
        let rough = if by_decades { ((high - low) / 8.0).max(1.0) } else { (high - low) / 7.0 };
        let unit = 10f64.powf(rough.log10().floor());
        let step =
            [1.0, 2.0, 5.0].into_iter().map(|times| times * unit).find(|step| *step >= rough).unwrap_or(10.0 * unit);
        let ticks = ((low / step).ceil() as i64..=(high / step).floor() as i64).map(|count| count as f64 * step);
        ticks.map(|tick| if by_decades { 10f64.powf(tick) } else { tick }).collect()
    }
}

/// Planes of red, green and blue.
struct Canvas(Vec<f32>);

impl Canvas {
    fn new() -> Self {
        Self(vec![1.0; 3 * WIDTH * HEIGHT])
    }

    fn dot(&mut self, [x, y]: [f64; 2], colour: Colour) {
        if (0.0..WIDTH as f64).contains(&x) && (0.0..HEIGHT as f64).contains(&y) {
            for (plane, &value) in colour.iter().enumerate() {
                self.0[(plane * HEIGHT + y as usize) * WIDTH + x as usize] = value;
            }
        }
    }

    fn line(&mut self, from: [f64; 2], to: [f64; 2], colour: Colour) {
        let steps = (to[0] - from[0]).abs().max((to[1] - from[1]).abs()).ceil().clamp(1.0, WIDTH as f64);
        for share in (0..=steps as usize).map(|step| step as f64 / steps) {
            self.dot([0, 1].map(|axis| from[axis] + share * (to[axis] - from[axis])), colour);
        }
    }

    /// `before` is the share of the text that lies left of `x`.
    fn text(&mut self, text: &str, [x, y]: [f64; 2], before: f64) {
        for (place, letter) in text.bytes().enumerate() {
            let left = x + 8.0 * (place as f64 - before * text.len() as f64);
            for (row, bits) in (0..).zip(font8x8::legacy::BASIC_LEGACY[usize::from(letter & 127)]) {
                for column in (0..8).filter(|column| bits >> column & 1 == 1) {
                    self.dot([left + f64::from(column), y - 4.0 + f64::from(row)], INK);
                }
            }
        }
    }

    fn axes(&mut self, x: &Scale<'_>, y: &Scale<'_>) {
        let [left, right] = x.pixels;
        let [bottom, top] = y.pixels;
        let label = |tick: f64| {
            if tick == 0.0 || (1e-3..1e6).contains(&tick.abs()) {
                (tick as f32).to_string()
            } else {
                format!("{:e}", tick as f32)
            }
        };
        for tick in x.ticks() {
            self.line([x.pixel(tick), top], [x.pixel(tick), bottom], GRID);
            self.text(&label(tick), [x.pixel(tick), bottom + 12.0], 0.5);
        }
        for tick in y.ticks() {
            self.line([left, y.pixel(tick)], [right, y.pixel(tick)], GRID);
            self.text(&label(tick), [left - 6.0, y.pixel(tick)], 1.0);
        }
        self.line([left, top], [left, bottom], INK);
        self.line([left, bottom], [right, bottom], INK);
        self.text(x.axis.label, [left.midpoint(right), bottom + 34.0], 0.5);
        self.text(y.axis.label, [8.0, top - 16.0], 0.0);
    }

    fn save(self, path: &Path) -> Result<()> {
        image::write(path, &Tensor::new([3, HEIGHT, WIDTH], self.0)?, &Normalization::default())
    }
}

/// Draws each series of points as a line. Points that a logarithmic axis cannot show are left out.
pub(crate) fn lines(path: &Path, [x, y]: [Axis<'_>; 2], series: &[Vec<[f64; 2]>]) -> Result<()> {
    let x = Scale::new(x, series.iter().flatten().map(|point| point[0]), [FRAME[0], FRAME[1]]);
    let y = Scale::new(y, series.iter().flatten().map(|point| point[1]), [FRAME[3], FRAME[2]]);
    let mut canvas = Canvas::new();
    canvas.axes(&x, &y);
    for (points, &colour) in series.iter().zip(SERIES.iter().cycle()) {
        let pixels = points.iter().map(|point| [x.pixel(point[0]), y.pixel(point[1])]);
        let pixels: Vec<_> = pixels.filter(|pixel| pixel.iter().all(|at| at.is_finite())).collect();
        for (&from, &to) in pixels.iter().zip(pixels.iter().skip(1).chain(pixels.last())) {
            canvas.line(from, to, colour);
            canvas.line([from[0], from[1] + 1.0], [to[0], to[1] + 1.0], colour);
        }
    }
    canvas.save(path)
}

/// Draws values at points of a plane on a logarithmic scale of colours, each as a cell of a square grid.
pub(crate) fn heat_map(path: &Path, axes: [Axis<'_>; 2], points: &[[f64; 2]], values: &[f64]) -> Result<()> {
    const COLOURS: [Colour; 4] = [[0.05, 0.03, 0.25], [0.55, 0.1, 0.5], [0.95, 0.5, 0.15], [1.0, 1.0, 0.7]];
    let side = FRAME[3] - FRAME[2];
    let left = 150.0;
    let x = Scale::new(axes[0], points.iter().map(|point| point[0]), [left, left + side]);
    let y = Scale::new(axes[1], points.iter().map(|point| point[1]), [FRAME[3], FRAME[2]]);
    let shade = Scale::new(Axis { label: "", is_logarithmic: true }, values.iter().copied(), [0.0, 2.999]);
    let mut canvas = Canvas::new();
    let reach = (side / (2.0 * (points.len() as f64).sqrt() - 2.0).max(8.0)).ceil() as i32;
    canvas.axes(&x, &y);
    for (point, &value) in points.iter().zip(values) {
        let level = shade.pixel(value).clamp(0.0, 2.999);
        let from = COLOURS[level as usize];
        let to = COLOURS[level as usize + 1];
        let colour = [0, 1, 2].map(|plane| from[plane] + (to[plane] - from[plane]) * level.fract() as f32);
        for row in -reach..=reach {
            let at = (y.pixel(point[1]) + f64::from(row)).clamp(FRAME[2], FRAME[3]);
            let [first, last] =
                [-reach, reach].map(|end| [(x.pixel(point[0]) + f64::from(end)).clamp(left, left + side), at]);
            canvas.line(first, last, colour);
        }
    }
    canvas.save(path)
}

/// Draws the loss of each step, and its running mean.
pub(crate) fn losses(path: &Path, losses: &[f64]) -> Result<()> {
    let window = losses.len().div_ceil(50);
    let mean = |step: usize| {
        let recent = &losses[(step + 1).saturating_sub(window)..=step];
        recent.iter().sum::<f64>() / recent.len() as f64
    };
    let curve = |value: &dyn Fn(usize) -> f64| {
        (0..losses.len()).map(|step| [step as f64 + 1.0, value(step)]).collect::<Vec<_>>()
    };
    let axes = [Axis { label: "step", is_logarithmic: false }, Axis { label: "loss", is_logarithmic: true }];
    lines(path, axes, &[curve(&|step| losses[step]), curve(&mean)])
}
