//! The README's chart: a few rows as bars, each group on a scale of its own.

use anyhow::{Context, Result};

use super::figures::{Column, Row, rounded, times};

const HEADLINES: [&str; 6] = [
    "Start a pod",
    "Run a Job's pod",
    "110 pods: all Ready",
    "110 pods: agent memory",
    "110 pods: node memory",
    "110 pods: node CPU at rest",
];
/// A legend and a colour for each [`Column`], distinct to the colour-blind too.
const BARS: [(&str, &str); 3] =
    [("kubelet and containerd", "#9aa0a6"), ("ferrolet and containerd", "#2f6fb7"), ("ferrolet alone", "#d9622b")];

const GROUP_WIDTH: usize = 400;
const GROUP_HEIGHT: usize = 92;
const BAR_PITCH: usize = 18;
const LONGEST_BAR: f64 = 250.0;
const MARGIN: usize = 20;
const LEGEND_HEIGHT: usize = 62;

pub fn svg(rows: &[Row]) -> Result<String> {
    let (width, height) = (2 * GROUP_WIDTH + MARGIN, LEGEND_HEIGHT + HEADLINES.len().div_ceil(2) * GROUP_HEIGHT);
    let mut lines = vec![
        format!(
            r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}" font-family="sans-serif" font-size="13" fill="#202124">"##
        ),
        "<title>ferrolet beside the stock kubelet; shorter bars are better</title>".into(),
        r#"<rect width="100%" height="100%" rx="6" fill="white"/>"#.into(),
    ];
    for (at, (legend, colour)) in BARS.into_iter().enumerate() {
        lines.push(bar(MARGIN + at * width / 4, MARGIN, 14.0, colour, legend));
    }
    for (at, name) in HEADLINES.into_iter().enumerate() {
        let (x, y) = (MARGIN + at % 2 * GROUP_WIDTH, LEGEND_HEIGHT + at / 2 * GROUP_HEIGHT);
        let group = rows.iter().find(|row| row.name == name).and_then(|row| group(row, x, y));
        lines.extend(group.with_context(|| format!("the chart needs {name:?} of all three agents"))?);
    }
    Ok(lines.join("\n") + "\n</svg>\n")
}

fn group(row: &Row, x: usize, y: usize) -> Option<Vec<String>> {
    let medians: Vec<f64> = Column::ALL.into_iter().map(|column| row.median(column)).collect::<Option<_>>()?;
    let largest = medians.iter().copied().fold(f64::MIN_POSITIVE, f64::max);
    let mut lines = vec![format!(r#"<text x="{x}" y="{y}" font-weight="bold">{}</text>"#, row.name)];
    for (at, (column, median)) in Column::ALL.into_iter().zip(medians).enumerate() {
        let ratio = row.ratio(column).filter(|_| column != Column::Stock).map(|it| format!(" ({})", times(it)));
        let label = format!("{} {}{}", rounded(median), row.unit, ratio.unwrap_or_default());
        lines.push(bar(x, y + 8 + at * BAR_PITCH, LONGEST_BAR * median / largest, BARS[at].1, &label));
    }
    Some(lines)
}

fn bar(x: usize, y: usize, length: f64, colour: &str, label: &str) -> String {
    format!(
        r#"<rect x="{x}" y="{y}" width="{length:.1}" height="14" fill="{colour}"/><text x="{x}" dx="{:.1}" y="{y}" dy="12">{label}</text>"#,
        length + 6.0
    )
}

#[cfg(test)]
mod tests {
    use super::super::figures::{Figure, Samples, add};
    use super::*;

    #[test]
    fn bars_are_scaled_to_the_longest_and_every_agent_is_needed() {
        let mut rows = Vec::new();
        for (column, value) in Column::ALL.into_iter().zip([800.0, 200.0, 32.0]) {
            assert!(svg(&rows).is_err());
            for name in HEADLINES {
                let samples = Samples::new(vec![value]).unwrap();
                add(&mut rows, "", column, Figure { name: name.into(), unit: "ms", samples, floor: None });
            }
        }
        let chart = svg(&rows).unwrap();
        for (width, label) in [("250.0", ">800 ms<"), ("62.5", ">200 ms (4.0x)<"), ("10.0", ">32.0 ms (25x)<")] {
            let bars =
                chart.lines().filter(|line| line.contains(&format!("width=\"{width}\"")) && line.contains(label));
            assert_eq!(bars.count(), HEADLINES.len(), "{label}");
        }
    }
}
