//! What a run of the benchmark found.

use serde_json::{Value, json};

/// Who is measured.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Column {
    /// The stock kubelet, on containerd
    Stock,
    /// ferrolet on containerd
    Containerd,
    /// ferrolet on its own runtime
    Builtin,
}

impl Column {
    pub const ALL: [Self; 3] = [Self::Stock, Self::Containerd, Self::Builtin];

    pub fn title(self) -> &'static str {
        match self {
            Self::Stock => "kubelet",
            Self::Containerd => "ferrolet",
            Self::Builtin => "Built-in runtime",
        }
    }
}

/// One or more measurements of one thing, in ascending order.
#[derive(Clone, Debug)]
pub struct Samples(Vec<f64>);

impl Samples {
    pub fn new(mut values: Vec<f64>) -> Option<Self> {
        values.sort_by(f64::total_cmp);
        (!values.is_empty()).then_some(Self(values))
    }

    pub fn median(&self) -> f64 {
        f64::midpoint(self.0[(self.0.len() - 1) / 2], self.0[self.0.len() / 2])
    }

    /// The 99th percentile by nearest rank, which is the worst of fewer than 100. A lone figure has none.
    pub fn p99(&self) -> Option<f64> {
        (self.0.len() > 1).then(|| self.0[(self.0.len() * 99).div_ceil(100) - 1])
    }
}

/// What one agent gave for one row.
#[derive(Clone, Debug)]
pub struct Figure {
    pub name: String,
    pub unit: &'static str,
    pub samples: Samples,
    /// The same work without the agent.
    pub floor: Option<Samples>,
}

/// One measurement of every agent that had a share in it.
pub struct Row {
    pub section: &'static str,
    pub name: String,
    pub unit: &'static str,
    figures: [Option<Figure>; 3],
}

impl Row {
    pub fn of(&self, column: Column) -> Option<&Figure> {
        self.figures[column as usize].as_ref()
    }

    pub fn median(&self, column: Column) -> Option<f64> {
        self.of(column).map(|figure| figure.samples.median())
    }

    /// How many times better than the stock kubelet's median this column's is.
    pub fn ratio(&self, column: Column) -> Option<f64> {
        let (stock, ours) = (self.median(Column::Stock)?, self.median(column)?);
        (stock > 0.0 && ours > 0.0).then(|| stock / ours)
    }

    pub fn json(&self) -> Value {
        let each = |value: &dyn Fn(&Figure) -> Value| {
            let [stock, agent, builtin] = Column::ALL.map(|column| self.of(column).map(value));
            json!({"stock": stock, "agent": agent, "builtin": builtin})
        };
        let mut row = each(&|figure| figure.samples.median().into());
        row["name"] = self.name.as_str().into();
        row["unit"] = self.unit.into();
        row["p99"] = each(&|figure| figure.samples.p99().into());
        row["samples"] = each(&|figure| figure.samples.0.len().into());
        row["floor"] = each(&|figure| figure.floor.as_ref().map(Samples::median).into());
        row
    }
}

/// Adds a figure to the row of its name, or starts that row.
pub fn add(rows: &mut Vec<Row>, section: &'static str, column: Column, figure: Figure) {
    let at = rows.iter().position(|row| row.section == section && row.name == figure.name).unwrap_or_else(|| {
        rows.push(Row { section, name: figure.name.clone(), unit: figure.unit, figures: Default::default() });
        rows.len() - 1
    });
    rows[at].figures[column as usize] = Some(figure);
}

/// Three significant digits, with commas between thousands.
pub fn rounded(value: f64) -> String {
    match value.abs() {
        ..0.005 => "0".into(),
        ..9.995 => format!("{value:.2}"),
        ..99.95 => format!("{value:.1}"),
        ..999.5 => format!("{value:.0}"),
        _ => format!("{:.0},{:03.0}", (value.round() / 1000.0).trunc(), value.round().abs() % 1000.0),
    }
}

/// A whole number for a row's name, such as `5,000`.
pub fn counted(count: usize) -> String {
    if count < 1000 { count.to_string() } else { format!("{},{:03}", counted(count / 1000), count % 1000) }
}

/// A ratio, such as `4.7x` or `25x`.
pub fn times(ratio: f64) -> String {
    if ratio < 99.5 { format!("{ratio:.*}x", usize::from(ratio < 9.95)) } else { format!("{}x", rounded(ratio)) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_by_nearest_rank() {
        let of =
            |count: u32| Samples::new((1..=count).rev().map(f64::from).collect()).map(|it| (it.median(), it.p99()));
        assert_eq!(of(0), None);
        assert_eq!(of(1), Some((1.0, None)));
        assert_eq!(of(9), Some((5.0, Some(9.0))));
        assert_eq!(of(100), Some((50.5, Some(99.0))));
        assert_eq!(of(250), Some((125.5, Some(248.0))));
    }

    #[test]
    fn figures_keep_three_digits() {
        let values = [0.0, 0.786, 9.996, 32.84, 822.4, 999.6, 2004.2, 83_436.0, -1.5];
        assert_eq!(values.map(rounded), ["0", "0.79", "10.0", "32.8", "822", "1,000", "2,004", "83,436", "-1.50"]);
        assert_eq!([0.94, 9.96, 25.2, 14_818.0].map(times), ["0.9x", "10x", "25x", "14,818x"]);
    }
}
