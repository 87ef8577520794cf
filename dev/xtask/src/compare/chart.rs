//! A bar chart in SVG: panels in two columns, each with a linear scale of its own.

use super::targets::Figure;

const PANEL_WIDTH: usize = 460;
const PANEL_HEIGHT: usize = 180;
const NAME_WIDTH: usize = 150;
const LONGEST_BAR: f64 = 220.0;
const LINE: usize = 26;
const HEADING: usize = 44;

pub(super) struct Panel {
    pub(super) title: String,
    /// Ours comes first.
    pub(super) bars: Vec<Bar>,
}

pub(super) struct Bar {
    pub(super) name: &'static str,
    pub(super) seconds: f64,
}

pub(super) fn draw(panels: &[Panel]) -> String {
    let (width, height) = (2 * PANEL_WIDTH, HEADING + panels.len().div_ceil(2) * PANEL_HEIGHT);
    let panels: String = panels.iter().enumerate().map(draw_panel).collect();
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="13" fill="#1f2328">
<rect width="{width}" height="{height}" fill="#fff"/>
<text x="16" y="26" font-size="15">CPU tensors from one actor to another: median time, shorter is better. Each panel has its own scale.</text>
{panels}</svg>
"##
    )
}

fn draw_panel((index, Panel { title, bars }): (usize, &Panel)) -> String {
    let (left, top) = (index % 2 * PANEL_WIDTH, HEADING + index / 2 * PANEL_HEIGHT);
    let slowest = bars.iter().map(|bar| bar.seconds).fold(0.0, f64::max);
    let draw_bar = |(line, &Bar { name, seconds }): (usize, &Bar)| {
        let (x, y) = (left + NAME_WIDTH, top + 32 + line * LINE);
        let length = (LONGEST_BAR * seconds / slowest).max(1.0);
        let colour = if line == 0 { "#0969da" } else { "#afb8c1" };
        let (name_x, time_x, text_y) = (left + 16, x as f64 + length + 6.0, y + 14);
        format!(
            r#"<text x="{name_x}" y="{text_y}">{name}</text>
<rect x="{x}" y="{y}" width="{length:.1}" height="18" fill="{colour}"/>
<text x="{time_x:.1}" y="{text_y}">{}</text>
"#,
            Figure::Seconds(seconds)
        )
    };
    let bars: String = bars.iter().enumerate().map(draw_bar).collect();
    let (x, y) = (left + 16, top + 20);
    format!("<text x=\"{x}\" y=\"{y}\" font-weight=\"bold\">{title}</text>\n{bars}")
}
