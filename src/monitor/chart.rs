//! Charts as inline SVG. They hold only numbers and fixed words, and take their colours from the
//! page's style sheet.

use std::fmt::Write;

use crate::ui::units;

const WIDTH: f64 = 520.0;
const HEIGHT: f64 = 170.0;
/// The edges of the plot, which leave space for the axes' labels.
const LEFT: f64 = 62.0;
const RIGHT: f64 = WIDTH - 18.0;
const TOP: f64 = 10.0;
const BOTTOM: f64 = HEIGHT - 22.0;
const LEVELS_MAX: f64 = 4.0;
const TICKS_MAX: f64 = 8.0;

/// Values at equal distances. The name is also its class in the style sheet.
pub(super) struct Series(pub(crate) &'static str, pub(crate) Vec<f64>);

#[derive(Clone, Copy)]
pub(super) enum Unit {
    Bytes,
    Number,
}

impl Unit {
    /// The least round step that is at least `least`.
    fn step(self, least: f64) -> f64 {
        match self {
            Unit::Bytes => least.max(1.0).log2().ceil().exp2(),
            Unit::Number => {
                let power = 10f64.powf(least.max(0.01).log10().floor());
                let mut steps = [1.0, 2.0, 5.0].into_iter().map(|step| step * power);
                steps.find(|step| *step >= least).unwrap_or(power * 10.0)
            }
        }
    }

    fn label(self, value: f64) -> String {
        match self {
            Unit::Bytes => units::size(value as u64).replace(".0 ", " "),
            Unit::Number if value < 1000.0 => ((value * 100.0).round() / 100.0).to_string(),
            Unit::Number => units::short_number(value as u64).replace(".0", ""),
        }
    }
}

struct Plot {
    svg: String,
    highest: f64,
}

impl Plot {
    fn new(series: &[Series], unit: Unit) -> Plot {
        let most = series.iter().flat_map(|series| &series.1).copied().fold(0.0, f64::max);
        let step = unit.step(most / LEVELS_MAX);
        let levels = (most / step).ceil().max(1.0);
        let mut plot = Plot { svg: String::new(), highest: levels * step };
        for value in (0..=levels as u32).map(|level| f64::from(level) * step) {
            let y = plot.y(value);
            let _ = write!(plot.svg, r#"<path class="grid" d="M{LEFT} {y:.1}H{RIGHT}"/>"#);
            plot.label(LEFT - 6.0, y + 4.0, "end", &unit.label(value));
        }
        plot
    }

    fn y(&self, value: f64) -> f64 {
        BOTTOM - (BOTTOM - TOP) * value / self.highest
    }

    fn label(&mut self, x: f64, y: f64, anchor: &str, text: &str) {
        let _ =
            write!(self.svg, r#"<text x="{x:.1}" y="{y:.1}" text-anchor="{anchor}">{text}</text>"#);
    }

    fn tick(&mut self, share: f64, text: &str) {
        self.label(x_at(share), HEIGHT - 6.0, "middle", text);
    }

    fn finish(self, title: &str, series: &[Series]) -> String {
        let key = |Series(name, _): &Series| format!(r#"<span class="key {name}">{name}</span>"#);
        let keys: String = series.iter().filter(|_| series.len() > 1).map(key).collect();
        format!(
            "<figure><figcaption><b>{title}</b>{keys}</figcaption><svg role=\"img\" \
             aria-label=\"{title}\" viewBox=\"0 0 {WIDTH} {HEIGHT}\">{}</svg></figure>\n",
            self.svg
        )
    }
}

fn x_at(share: f64) -> f64 {
    LEFT + (RIGHT - LEFT) * share
}

/// Draws each value as a level that lasts for its share of `seconds`.
pub(super) fn timeline(title: &str, seconds: f64, unit: Unit, series: &[Series]) -> String {
    let mut plot = Plot::new(series, unit);
    for Series(name, values) in series.iter().filter(|it| it.1.iter().any(|value| *value > 0.0)) {
        let mut path = format!("M{LEFT} {BOTTOM}");
        for (index, value) in values.iter().enumerate() {
            let end = x_at((index + 1) as f64 / values.len() as f64);
            let _ = write!(path, "V{:.1}H{end:.1}", plot.y(*value));
        }
        let _ = write!(plot.svg, r#"<path class="area {name}" d="{path}V{BOTTOM}"/>"#);
    }
    let (name, unit_seconds) = match seconds {
        ..600.0 => ("s", 1.0),
        ..36_000.0 => ("min", 60.0),
        _ => ("h", 3600.0),
    };
    let span = seconds / unit_seconds;
    let step = Unit::Number.step(span / TICKS_MAX);
    for time in (0..).map(|tick| f64::from(tick) * step).take_while(|time| *time < span) {
        plot.tick(time / span, &format!("{} {name}", Unit::Number.label(time)));
    }
    plot.finish(title, series)
}

/// Draws a group of bars for each node.
pub(super) fn by_node(title: &str, unit: Unit, series: &[Series]) -> String {
    let mut plot = Plot::new(series, unit);
    let nodes = series.iter().map(|series| series.1.len()).max().unwrap_or(0);
    let bar_share = 1.0 / (nodes * (series.len() + 1)) as f64;
    let width = (RIGHT - LEFT) * bar_share;
    for (place, Series(name, values)) in series.iter().enumerate() {
        let mut path = String::new();
        for (rank, value) in values.iter().enumerate() {
            let x = x_at(rank as f64 / nodes as f64 + (place as f64 + 0.5) * bar_share);
            let _ = write!(path, "M{x:.2} {BOTTOM}V{:.1}h{width:.2}V{BOTTOM}z", plot.y(*value));
        }
        let _ = write!(plot.svg, r#"<path class="bar {name}" d="{path}"/>"#);
    }
    let step = Unit::Number.step((nodes as f64 / TICKS_MAX).max(1.0)) as usize;
    for rank in (0..nodes).step_by(step) {
        plot.tick((rank as f64 + 0.5) / nodes as f64, &format!("node {rank}"));
    }
    plot.finish(title, series)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_figures_give_a_chart_with_finite_coordinates() {
        for values in [vec![], vec![0.0], vec![1e-9, 0.3], vec![u64::MAX as f64; 1250]] {
            for (unit, seconds) in [(Unit::Bytes, 0.0), (Unit::Number, 0.07), (Unit::Bytes, 3e7)] {
                let series = [Series("read", values.clone())];
                let svg = timeline("a", seconds, unit, &series) + &by_node("b", unit, &series);
                assert!(!svg.contains("NaN") && !svg.contains("inf"), "{svg}");
                assert!(svg.matches("<text").count() <= 30, "{svg}");
            }
        }
    }
}
